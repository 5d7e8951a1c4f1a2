"""Uneven widths and degrees, on ranks with fixed shares of a core: python -m benchmarks.faults.uneven [CASE...]

It needs root, and the cpu controller of cgroup v1.
"""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch.distributed as dist

from benchmarks.faults.goodput import endless, events, loss_error, steps
from benchmarks.faults.long_run import train, workers
from benchmarks.report import AUTOTUNE, MODELS, Figures, paired_ratio, report
from trainer import Plan, Trainer
from trainer.data.order import random_batches
from trainer.run.records.ledger import load_account
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

PERIOD_US = 10_000
SLOWED, ROUNDS = (0.9, 0.45), 20
FOUR = {"world_size": 4, "default": {"tp": 2}, "global_batch": 12, "seq_len": 128}
FOUR |= {"fallbacks": [{"world_size": 2, "default": {"tp": 2}}]}
SHARE = 0.4  # Of a core, for each of those.
RUN_S, FAULTS = 150, ((1, 20, 65), (2, 85, 130))  # Each has a worker, and the times of its loss and its repair.


@contextmanager
def quotas() -> Iterator[Callable[[int, float], None]]:
    """Yields a function that holds a process to a share of a core."""
    made: set[Path] = set()

    def hold(pid: int, share: float) -> None:
        made.add(group := Path(f"/sys/fs/cgroup/cpu/tp-autotune-{pid}"))
        group.mkdir(exist_ok=True)
        for name, value in (
            ("cpu.cfs_period_us", PERIOD_US),
            ("cpu.cfs_quota_us", share * PERIOD_US),
            ("cgroup.procs", pid),
        ):
            (group / name).write_text(str(int(value)))

    try:
        yield hold
    finally:
        time.sleep(1)
        for group in made:
            with suppress(OSError):
                group.rmdir()


def _race(worker: Worker, plans: list[Plan]) -> list[list[float]]:
    """The plans' steps take turns, since the machine's speed drifts between runs."""
    trainers, times_s = [Trainer(plan.model, plan) for plan in plans], [[] for _ in plans]
    batches = random_batches(16384, plans[0].global_batch, plans[0].seq_len, 0)
    for _, ids in zip(range(ROUNDS + 1), batches, strict=False):
        for trainer, own_s in zip(trainers, times_s, strict=True):
            dist.barrier()
            start = time.perf_counter()
            trainer.step({"input_ids": ids})
            dist.barrier()
            own_s.append(time.perf_counter() - start)
    return [own_s[1:] for own_s in times_s]


def _pid(worker: Worker) -> int:
    return os.getpid()


def widths(model: str, size: tuple[int, int], out: Path) -> Figures:
    """Two ranks at degree 2 have 0.9 of a core each, and then one has 0.45. The run finds the widths."""
    from benchmarks.faults import uneven  # Workers cannot import the running script.

    fields = {"model": model, "world_size": 2, "default": {"tp": 2}, "global_batch": size[0], "seq_len": size[1]}
    folder = out / "slowed"
    with quotas() as hold, endless(out, folder.name, fields) as wait:
        for pid, share in zip(workers(folder), SLOWED, strict=True):
            hold(pid, share)
        slowed_at = len(steps(folder))
        wait(lambda: events(folder, "regrouped"))
        wait(20)
        cut, freed_at = events(folder, "rebalanced")[-1], len(steps(folder))
        hold(workers(folder)[1], SLOWED[0])
        wait(30)
    yield "steps until the widths change", cut["step"] - slowed_at, "", True
    yield "the slow rank's width, over the other's", cut["widths"][1] / cut["widths"][0], "", True
    times_s = [line["step_time_s"] for line in steps(folder)]
    gain = median(times_s[slowed_at + 1 : cut["step"]]) / median(times_s[cut["step"] + 1 : freed_at])
    yield "the run's throughput after that, over that before", gain, "", True
    plans = [Plan(**fields), Plan(**fields, widths=cut["widths"], shares=cut["tokens"])]
    with quotas() as hold, Supervisor() as supervisor:
        call = partial(supervisor.call, world_size=2, device_type="cpu", log=out / "race.log")
        for pid, share in zip(call(uneven._pid), SLOWED, strict=True):
            hold(pid, share)
        gain, error = paired_ratio(*call(uneven._race, plans)[0])
    yield f"throughput over that of even widths, in turns (± {gain * error:.2f})", gain, "1.3 or more", gain >= 1.3
    back = [event["step"] - freed_at for event in events(folder, "rebalanced") if event.get("widths") == [1, 1]]
    yield "steps until they are even again", min(back, default=float("inf")), "", bool(back)
    if train(out, "unbroken", fields | {"world_size": 1, "default": {}}, "--steps", len(steps(folder))).wait():
        raise RuntimeError("The unbroken run failed.")
    yield (
        "largest relative error of a loss",
        (error := loss_error(folder, out / "unbroken")),
        "under 1e-4",
        error < 1e-4,
    )


def _under_faults(out: Path, name: str, lost: Callable[[int], set[int]]) -> dict[str, float]:
    """The ledger's shares of RUN_S seconds."""
    folder = out / name
    with quotas() as hold, endless(out, name, FOUR) as wait:
        held: set[int] = set()

        def until(at_s: float) -> None:
            """A worker that returns is held from its first step on."""
            while time.monotonic() < start + at_s:
                for pid in set(workers(folder)) - held:
                    hold(pid, SHARE)
                    held.add(pid)
                time.sleep(0.05)

        start = time.monotonic()
        until(1)
        wait(4)
        first, start = load_account(folder), time.monotonic()
        for worker, lost_s, repaired_s in FAULTS:
            until(lost_s)
            for pid in [workers(folder)[each] for each in lost(worker)]:
                os.kill(pid, signal.SIGKILL)
            until(repaired_s)
            for each in lost(worker):
                (folder / f".rejoin-{each}").touch()
        until(RUN_S)
        last = load_account(folder)
    return {cause: (s - first.seconds[cause]) / (last.wall_s - first.wall_s) for cause, s in last.seconds.items()}


def _simulated(out: Path, regroup_s: float) -> dict[str, dict[str, float]]:
    listed = [
        {"node_id": node, "event_time": at_s / 86400, "event_type": kind}
        for node, *times_s in (*FAULTS, (3, RUN_S, RUN_S))  # The last has no length, and marks the end.
        for kind, at_s in zip(("fault_start", "fault_end"), times_s, strict=True)
    ]
    (trace := out / "trace.json").write_text(json.dumps(listed))
    options = ["--trace", trace, "--node-size", 1, "--regroup", f"{regroup_s}s", "--rollback-share", 0, "--json"]
    ended = subprocess.run(
        list(map(str, [*AUTOTUNE, "goodput", "--gpus", 4, "--tp", 2, *options])), capture_output=True, check=True
    )
    return {policy: found["shares"] for policy, found in json.loads(ended.stdout)["policies"].items()}


def degrees(out: Path) -> Figures:
    """Twice, a rank of 2 + 2 is lost for 45 s. The simulation gets that schedule, and a fixed second to regroup."""
    policies = {"ntp": lambda worker: {worker}, "drop-replica": lambda worker: {worker, worker ^ 1}}
    measured = {name: _under_faults(out, name, lost) for name, lost in policies.items()}
    simulated, rates = _simulated(out, 1.0), {}
    for name, ranks in zip(policies, (3, 2), strict=True):
        lines = steps(out / name)[8:]
        full, rates[name] = (median(x["tokens_per_s"] for x in lines if x["world_size"] == n) for n in (4, ranks))
        yield f"{name}: tokens a second on {ranks} ranks", rates[name], "", True
        yield f"{name}: those, over its own on 4 ranks", rates[name] / full, "", True
        yield f"{name}: the ledger's goodput", measured[name]["productive"], "", True
        gap = simulated[name]["productive"] - measured[name]["productive"]
        yield f"{name}: the simulated goodput", simulated[name]["productive"], "within 0.03", abs(gap) <= 0.03
        for cause in ("lost_capacity", "recovery", "repeated_work", "straggler_waits"):
            yield (
                f"{name}: the ledger's {cause} (simulated: {simulated[name][cause]:.3f})",
                measured[name][cause],
                "",
                True,
            )
    yield "2 + 1 over dropping the replica, in those two runs", rates["ntp"] / rates["drop-replica"], "", True


def in_turns(out: Path) -> Figures:
    """Rank 3 is lost, and rank 2 then leaves and returns in each round. Two runs' speeds can differ by a fifth."""
    folder = out / "turns"
    with quotas() as hold, endless(out, folder.name, FOUR) as wait:

        def rate(ranks: int) -> float:
            wait(lambda: steps(folder)[-1]["world_size"] == ranks)
            for pid in workers(folder)[:ranks]:
                hold(pid, SHARE)
            wait(7)
            return median(line["tokens_per_s"] for line in steps(folder)[-5:])

        os.kill(workers(folder)[3], signal.SIGKILL)
        rates = []
        for _ in range(ROUNDS):
            uneven = rate(3)
            os.kill(workers(folder)[2], signal.SIGKILL)
            rates.append((uneven, rate(2)))
            (folder / ".rejoin-2").touch()
    gain, error = paired_ratio(*np.transpose(rates))
    for name, each in zip(("2 + 1", "one replica"), np.median(rates, axis=0), strict=True):
        yield f"{name}: tokens a second", each, "", True
    yield f"2 + 1 over dropping the replica (± {gain * error:.2f})", gain, "1.3 or more", gain >= 1.3


if __name__ == "__main__":
    smol = partial(widths, str(MODELS / "small-llama.json"), (4, 128))
    report({"widths": partial(widths, "demo", (12, 128)), "widths-llama": smol, "degrees": degrees, "turns": in_turns})
