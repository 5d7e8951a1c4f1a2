"""Decides which GPUs are out, and when. Faults are drawn at a steady rate, or replayed from a trace."""

import math
import unicodedata
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.goodput.options import FailureModel
from trainer.errors import InputError
from trainer.files import read_any_json
from trainer.units import SECONDS, format_span

DAY_S = SECONDS["d"]
FAULTS = 20_000  # A drawn history lasts for so many faults, which puts its means within about 1%.
MOST_FAULTS = 500_000
LLAMA_3_RATE = 419 / 54 / 16_384  # These are the interruptions per GPU and day in arXiv 2407.21783.
STRAGGLER_S = 6 * 3600.0
# As in arXiv 2504.06095, a hardware failure takes 3 to 5 days, and any other 3 hours.
HARDWARE_SHARE, HARDWARE_S, OTHER_S = 0.78, (3 * DAY_S, 5 * DAY_S), 3 * 3600
USUAL_REPAIR_S = HARDWARE_SHARE * sum(HARDWARE_S) / 2 + (1 - HARDWARE_SHARE) * OTHER_S


@dataclass(frozen=True)
class Faults:
    """Fault i takes `sizes[i]` GPUs, from `firsts[i]` on. One that starts before 0 is there when the run begins."""

    starts_s: np.ndarray
    ends_s: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    span_s: float

    @property
    def count(self) -> int:
        return int((self.starts_s >= 0).sum())


def require_few(count: float, what: str, remedy: str) -> None:
    if count > MOST_FAULTS:
        raise InputError(f"That makes {count:,.0f} {what} to simulate, and the limit is {MOST_FAULTS:,}. {remedy}")


def rate_for(fraction: float, gpus: int, repair_s: float) -> float:
    """Returns the faults per second that keep this share of the GPUs out. One may strike a GPU that is out already."""
    return -math.log1p(-fraction) * gpus / repair_s


def drawn(rng: np.random.Generator, gpus: int, per_s: float, repair_s: float | None, span_s: float) -> Faults:
    """Draws exactly the expected number of faults, which makes the means steadier than a Poisson count would."""
    lead_s = repair_s or HARDWARE_S[1]
    require_few(per_s * (span_s + lead_s), "faults", "Check the rate and --repair.")
    starts_s = rng.uniform(-lead_s, span_s, count := round(per_s * (span_s + lead_s)))
    usual_s = np.where(rng.random(count) < HARDWARE_SHARE, rng.uniform(*HARDWARE_S, count), OTHER_S)
    return Faults(
        starts_s, starts_s + (repair_s or usual_s), rng.integers(gpus, size=count), np.ones(count, int), span_s
    )


def _plain(label: object) -> str:
    return unicodedata.normalize("NFKC", str(label)).strip(" .\t").casefold()


def read_trace(path: Path) -> list[tuple[str, float, float, bool]]:
    """Returns each fault's node, its start and end in seconds, and whether it takes only one GPU."""
    events, timed = read_any_json(path), []
    if not isinstance(events, list) or not events:
        raise InputError(f"{path}: must hold a JSON list of events, each with node_id, event_time and event_type.")
    for number, event in enumerate(events, 1):
        fields = event if isinstance(event, dict) else {}
        node, days, kind = (fields.get(key) for key in ("node_id", "event_time", "event_type"))
        if not isinstance(node, str | int) or kind not in ("fault_start", "fault_end"):
            raise InputError(f"{path}: event {number} needs a node_id, and an event_type of fault_start or fault_end.")
        if type(days) not in (int, float) or not 0 <= days <= 36_500:  # type: ignore[operator]
            raise InputError(
                f"{path}: event {number} has the event_time {days!r:.40}. Give days since the start, as a number."
            )
        one_gpu = isinstance(about := fields.get("fault_type"), dict) and _plain(about.get("Class")) == "gpu"
        timed.append((days * DAY_S, kind == "fault_end", str(node), one_gpu, number))  # type: ignore[operator]
    faults, unended = [], defaultdict(list)
    for at_s, ending, node, one_gpu, number in sorted(timed):
        if not ending:
            unended[node].append((at_s, one_gpu))
        elif not unended[node]:
            raise InputError(f"{path}: event {number} ends a fault of the node {node!r:.60}, which has none then.")
        else:  # If several faults overlap, this ends the oldest of its class.
            unended[node].remove(begun := min(unended[node], key=lambda fault: fault[1] != one_gpu))
            faults.append((node, begun[0], at_s, begun[1]))
    return faults + [(node, at_s, math.inf, one) for node, left in unended.items() for at_s, one in left]


def replayed(rng: np.random.Generator, path: Path, gpus: int, node_size: int, traced_nodes: int | None) -> Faults:
    """Replays a trace. A larger cluster repeats it, each time rotated in time, and a smaller one takes some nodes."""
    names, starts_s, ends_s, one_gpu = map(np.array, zip(*read_trace(path), strict=True))
    named, nodes = np.unique(names, return_inverse=True)
    ours, span_s = -(-gpus // node_size), float(max(starts_s.max(), ends_s[np.isfinite(ends_s)].max(initial=0)))
    if not span_s:
        raise InputError(f"{path}: has every event at time 0, so it spans no time.")
    if traced_nodes is None:
        traced_nodes = max(ours, len(named))
        if ours != len(named):
            warnings.warn(
                f"{path} names {len(named)} nodes, and cannot say how many never failed. It is taken to be of "
                f"{traced_nodes:,} nodes. If it is not, give --trace-nodes.",
                stacklevel=2,
            )
    elif not len(named) <= traced_nodes <= 10**6:
        raise InputError(f"--trace-nodes is {traced_nodes}. {path} names {len(named)} nodes, so use that to 1000000.")
    repeats = -(-ours // traced_nodes)
    require_few(repeats * len(nodes), "faults", "Check --trace-nodes.")
    places = rng.permutation(repeats * traced_nodes)[np.add.outer(np.arange(repeats) * traced_nodes, nodes)]
    shifts_s = np.append(0, rng.uniform(0, span_s, repeats - 1))[:, None]
    firsts = places * node_size + one_gpu * rng.integers(node_size, size=places.shape)
    sizes = np.minimum(np.where(one_gpu, 1, node_size), gpus - firsts)
    starts_s, ends_s = starts_s + shifts_s, np.minimum(ends_s, span_s) + shifts_s
    turned = (sizes > 0) & (ends_s > span_s)  # What passes the end comes round at the start.
    kept = (sizes > 0) & (starts_s <= span_s)
    both = ((starts_s, span_s), (ends_s, span_s), (firsts, 0), (sizes, 0))
    starts_s, ends_s, firsts, sizes = (np.append(values[kept], values[turned] - back) for values, back in both)
    return Faults(starts_s, ends_s, firsts, sizes, span_s)


def draw_faults(failures: FailureModel, gpus: int, node_size: int, seed: int) -> tuple[Faults, Faults, str]:
    """Returns the faults, the stragglers, and the words for where the faults come from."""
    rng, slow_rng = np.random.default_rng(seed).spawn(2)
    slow_per_s = rate_for(failures.straggler_fraction, gpus, STRAGGLER_S)
    if failures.trace:
        faults = replayed(rng, failures.trace, gpus, node_size, failures.trace_nodes)
        source = str(failures.trace)
    else:
        if failures.failed_fraction is not None:
            per_s = rate_for(failures.failed_fraction, gpus, failures.repair_s or USUAL_REPAIR_S)
        else:
            rate = LLAMA_3_RATE if failures.failure_rate is None else failures.failure_rate
            per_s = 1 / failures.mtbf_s if failures.mtbf_s else rate * gpus / DAY_S
        span_s = min(FAULTS / max(per_s, slow_per_s / 5, 1e-9) if per_s or slow_per_s else 0, 1e12) or 365 * DAY_S
        faults = drawn(rng, gpus, per_s, failures.repair_s, span_s)
        source = f"a failure every {format_span(1 / per_s)}" if per_s else "no failure"
        if not failures.given_rates:
            source += ", the rate of Llama 3's training"
    return faults, drawn(slow_rng, gpus, slow_per_s, STRAGGLER_S, faults.span_s), source
