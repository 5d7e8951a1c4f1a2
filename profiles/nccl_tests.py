"""Reads the logs of nccl-tests. Each pattern is searched for inside a line, so a scheduler's prefix does no harm."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from profiles.format import CollectiveOp, CollectiveSample, LinkProfile
from profiles.network import bus_factor
from trainer.errors import InputError

MAX_LOG_BYTES = 256 * 2**20
OPS: dict[str, CollectiveOp] = {op.replace("_", ""): op for op in get_args(CollectiveOp)}

NAMED = re.compile(r"Collective test starting: (\S+)")
SETTINGS = re.compile(r"#\s+nThread\s+\d+\s+nGpus")
DEVICE = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[\S+\]\s+(.*\S)")
# A row's start is printed before its run and its figures after, so a debug line can come between them.
ROW = re.compile(
    r"(?<![\w.])(\d{1,18})\s+\d+\s+(?:u?int\d+|half|float|double|bfloat16|f8\w+)(\s+(?:[a-z]+\s+)?\d+\s+(?=[\d.e+]+\s+\d+\.\d+\s+\d+\.\d+\s))?"
)
FIGURES = re.compile(
    r"(?<![\w.-])(\d+(?:\.\d+)?(?:e\+\d+)?)\s+(\d+\.\d+)\s+(\d+\.\d+)\s+(?:N/A|\d+(?:e[+-]\d+)?)(?![\d.])"
)
DEBUG = re.compile(r"NCCL (?:INFO|WARN|TRACE)")
FAILURE = re.compile(r"Test (?:\w+ )?failure.*|Out of bounds values\s*:.*FAILED|Test timeout.*")
ERROR = re.compile(r"error|fail|fatal|abort|unable|cannot|could not|not found|no such|denied|not enough", re.IGNORECASE)


@dataclass
class _Test:
    """One run of one collective."""

    where: str
    name: str | None = None
    begun: bool = False
    ended: bool = False
    rooted: bool = False
    failure: str | None = None
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)  # Each rank's host and GPU.
    rows: list[tuple[int, float, float, float]] = field(default_factory=list)  # Bytes, µs, algbw and busbw.


def parse_op(name: str) -> CollectiveOp | None:
    return OPS.get(re.sub(r"[-_]|perf.*", "", name.rpartition("/")[2].lower()))


def _lines(path: Path) -> Iterator[str]:
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise InputError(f"{path}: is larger than the limit of {MAX_LOG_BYTES >> 20} MiB.")
        with path.open(encoding="utf-8", errors="replace") as log:
            yield from (line[:1000] for line in log)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error


def _tests(path: Path) -> list[_Test]:
    tests: list[_Test] = []
    size, test, error = None, _Test(str(path)), None
    for number, line in enumerate(_lines(path), 1):
        if not (tests or error or "NCCL INFO" in line) and ERROR.search(line):  # Such as a launcher's.
            error = "".join(filter(str.isprintable, line)).strip().rstrip(".")[:300]
        if named := NAMED.search(line):
            tests.append(test := _Test(f"{path}, line {number}", named[1]))
        elif SETTINGS.search(line):
            if test.begun or not tests:
                tests.append(test := _Test(f"{path}, line {number}"))
            size, test.begun = None, True
        elif failure := FAILURE.search(line):
            test.failure = test.failure or failure[0].strip()
        elif device := DEVICE.search(line):
            if not int(device[2] or 0):  # When the ranks are split, each group runs the same test.
                test.devices[int(device[1])] = device[3], device[4]
        elif "Avg bus bandwidth" in line:
            test.ended = True
        elif re.search(r"#\s+size\s.*\scputime\s", line):
            test.failure = "it has the host's times (-C 1), and not the GPUs'"
        elif not test.ended:
            line = DEBUG.split(line)[0]
            if row := ROW.search(line):
                size, test.rooted = int(row[1]), test.rooted or bool(row[2])
            if size and (figures := FIGURES.search(line, row.end() if row else 0)):
                test.rows.append((size, float(figures[1]), float(figures[2]), float(figures[3])))
                size = None
    if not tests:
        error = test.failure or error
        cause = f"is of a run that failed: {error}" if error else "has no '# nThread' line of nccl-tests"
        raise InputError(f"{path}: {cause}. Give the whole standard output of a run, as UTF-8.")
    return tests


def _fault(test: _Test) -> str | None:
    what = test.name or "the test"
    if test.failure:
        return f"{test.where}: {what} failed: {test.failure}."
    if not test.ended:
        return f"{test.where}: {what} is cut off after {len(test.rows)} sizes, with no 'Avg bus bandwidth' line."
    if len(test.devices) < 2:
        return f"{test.where}: {what} lists {len(test.devices)} ranks under 'Using devices'. It needs 2 or more."
    return None if test.rows else f"{test.where}: {what} has no row of figures."


def _samples(test: _Test, op: CollectiveOp) -> Iterator[CollectiveSample]:
    """A row's bandwidths follow from its size, time, ranks and collective, so they show that those are right."""
    ranks, hosts = len(test.devices), len({host for host, _ in test.devices.values()})
    for size, time_us, algbw, busbw in test.rows:
        if not time_us or abs(size / time_us / 1000 - algbw) > 0.011 + 0.05 * algbw:
            raise InputError(f"{test.where}: {size} bytes in {time_us:g} µs is not the {algbw} GB/s of its row.")
        if abs(algbw * (factor := bus_factor(op, ranks)) - busbw) > 0.02 + 0.002 * busbw:
            raise InputError(
                f"{test.where}: is not {op} on {ranks} ranks, whose busbw is {factor:.3f} times its algbw. "
                f"Here they are {busbw} and {algbw}. Check --op, and that every rank's line is there."
            )
        between, time_s = hosts > 1 or None, round(time_us / 1e6, 12)
        yield CollectiveSample(op=op, ranks=ranks, between_hosts=between, hosts=hosts, bytes=size, time_s=time_s)


def read_logs(paths: Sequence[Path], ops: Sequence[str] = (), skip_failed: bool = False) -> LinkProfile:
    """`ops` is for the tests that do not name their collective: one for all, or one for each in order."""
    for name in ops:
        if not parse_op(name):
            raise InputError(f"--op is {name!r}. Use one of {', '.join(OPS.values())}.")
    tests = [test for path in paths for test in _tests(path)]
    faults = list(filter(None, map(_fault, tests)))
    tests = [test for test in tests if not _fault(test)]
    if faults and not (skip_failed and tests):
        more = f" And {len(faults) - 5} more." if len(faults) > 5 else ""
        raise InputError(
            " ".join(faults[:5]) + more + (" With --skip-failed, the whole tests are kept." if tests else "")
        )
    for test in [test for test in tests if test.rooted or (test.name and not parse_op(test.name))]:
        faults.append(f"{test.where}: is of {test.name or 'broadcast or reduce'}, which training does not use.")
        tests.remove(test)
    if not tests:
        raise InputError(f"{' '.join(faults[:5])} Give logs of {', '.join(OPS.values())}.")
    unnamed = [test for test in tests if not test.name]
    if unnamed and len(ops) not in (1, len(unnamed)):
        each = f", or once for each of the {len(unnamed)} such tests, in order" if len(unnamed) > 1 else ""
        raise InputError(f"{unnamed[0].where}: does not name its collective. Give --op, such as --op all_reduce{each}.")
    for test, name in zip(unnamed, ops if ops[1:] else [*ops] * len(unnamed), strict=False):
        test.name = name
    if len(devices := sorted({gpu for test in tests for _, gpu in test.devices.values()})) > 1:
        raise InputError(f"The logs are of different GPUs: {' and '.join(devices)}. Make a profile for each.")
    samples = [sample for test in tests if (op := parse_op(test.name or "")) for sample in _samples(test, op)]
    for fault in faults:
        warnings.warn(f"{fault} It is left out.", stacklevel=2)
    return LinkProfile(source="nccl-tests", device=devices[0], logs=[path.name for path in paths], collectives=samples)
