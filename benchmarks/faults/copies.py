"""What a state replica saves and costs, on 4 CPU ranks: python -m benchmarks.faults.copies [CASE...]. It needs root."""

import json
import os
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch.distributed as dist

from benchmarks.faults.chaos import SECONDED
from benchmarks.faults.goodput import endless, events, loss_error, model_for, steps
from benchmarks.faults.hosts import TwoHosts, kill_tree
from benchmarks.faults.long_run import train, wait_for, workers
from benchmarks.link import LINKS, over
from benchmarks.report import Figures, paired_ratio, report
from trainer import Plan
from trainer.data.order import random_batches
from trainer.engine.engine import Engine
from trainer.models.finding import find_model
from trainer.run.records.ledger import load_account
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

SIZE = {"global_batch": 12, "seq_len": 32}
LARGE = 64, 256
ROUNDS = 12


def _strike(folder: Path, wait: Callable[..., None], rng: random.Random, fail: Callable[[], None]) -> float:
    """Returns the time from the fault to the end of the new world's second step, less two usual steps there."""
    before, start = steps(folder)[-1], time.monotonic()
    time.sleep(rng.uniform(0, before["step_time_s"]))
    fail()

    def later() -> list[float]:
        return [line["step_time_s"] for line in steps(folder) if line["world_size"] < before["world_size"]]

    wait(lambda: len(later()) >= 2)
    taken_s = time.monotonic() - start
    old = [
        line["step_time_s"] for line in steps(folder)[before["step"] :] if line["world_size"] == before["world_size"]
    ]
    wait(lambda: len(later()) >= 4)
    return taken_s - sum(old) - 2 * median(later()[1:])


def kill_costs_s(folder: Path, fields: dict[str, Any], rng: random.Random) -> list[float]:
    """Starts a run, and kills two of its ranks, one after the other. A cost includes the step that was interrupted."""
    costs_s = []
    with endless(folder.parent, folder.name, fields) as wait:
        for _ in range(2):
            victim = rng.choice(workers(folder))
            wait(1)
            costs_s.append(_strike(folder, wait, rng, partial(os.kill, victim, signal.SIGKILL)))
    return costs_s


def losses(plan: str, out: Path) -> Figures:
    """Ranks and then a host are lost, in runs that have no checkpoint."""
    fields, rng = {"model": model_for(plan, out), **SIZE, **SECONDED[plan](4)}, random.Random(plan)
    folders = [out / f"killed-{run}" for run in range(2)]
    costs_s = [cost_s for folder in folders for cost_s in kill_costs_s(folder, fields, rng)]
    (file := out / "hosts.json").write_text(json.dumps(fields))
    folders.append(folder := out / "host")
    with TwoHosts("10gbit") as hosts:
        runs = hosts.torchrun((2, 2), out, "-m", "autotune", "train", "--plan", file, "--steps", 10**6, "--out", folder)
        wait = partial(wait_for, runs[0], poll_s=0.02)
        wait(lambda: len(steps(folder)) >= 5)
        host_s = _strike(folder, wait, rng, partial(kill_tree, runs[1]))
        time.sleep(2.5)  # For the ledger to be written.
    if train(
        out,
        "unbroken",
        {"model": fields["model"], "world_size": 1, **SIZE},
        "--steps",
        max(len(steps(f)) for f in folders),
    ).wait():
        raise RuntimeError("The unbroken run failed.")
    yield "a step on 4 ranks, s", (step_s := median(line["step_time_s"] for line in steps(folders[0])[1:4])), "", True
    yield "largest cost of 4 kills, s", max(costs_s), "under 2", max(costs_s) < 2
    yield "cost of a host, s", host_s, "under 2", host_s < 2
    back = sum(len(events(folder, "went_back")) + len(events(folder, "corruption")) for folder in folders)
    yield "returns to a checkpoint or to the start", back, "0", not back
    repeated = sum(load_account(folder).seconds["repeated_work"] for folder in folders) / 5 / step_s
    yield "repeated work for each loss, in such steps", repeated, "", True
    error = max(loss_error(folder, out / "unbroken") for folder in folders)
    yield "largest relative error of a loss", error, "under 1e-4", error < 1e-4


def _race(worker: Worker, fields: dict[str, Any], out: Path) -> dict[str, list[float]]:
    """A save counts until it is written. Nothing would hide that if every step had one."""
    source = find_model(fields["model"])
    plain, replicated = (Engine(source, Plan(**fields | {"copies": copies})) for copies in (1, 2))
    replicated.fill_replica()
    found: dict[str, list[float]] = {"plain": [], "copied": [], "saving": [], "sending": []}
    send, batches = replicated.replica.take_gradients, random_batches(16384, *LARGE, 0)

    def timed(name: str, action: Callable[[], Any]) -> None:
        dist.barrier()
        start = time.perf_counter()
        action()
        dist.barrier()
        found[name].append(time.perf_counter() - start)
        worker.report()

    for turn in range(ROUNDS + 1):
        batch = {"input_ids": next(batches)}
        for name, trainer in [("plain", plain), ("copied", replicated)][:: (-1) ** turn]:
            timed(name, partial(trainer.step, batch))
    for turn in range(5):  # Only now: more updates would give the two trainers different routing.
        timed(
            "saving", lambda turn=turn: plain.checkpoints.save(out / f"saved-{turn}", plain.steps, 0, 1, None).result()
        )
        timed("sending", lambda: (send(), replicated.optimizer.step()))
    return {name: times_s[1:] for name, times_s in found.items()}


def _cost(plan: str, out: Path) -> dict[str, list[float]]:
    from benchmarks.faults import copies  # Workers cannot import the running script.

    fields = {"model": model_for(plan, out), **SECONDED[plan](4), "micro_batches": 4}
    with Supervisor() as supervisor:
        return supervisor.call(copies._race, fields, out, world_size=4, device_type="cpu", log=out / "ranks.log")[0]


def cost(link: str, out: Path) -> Figures:
    """Steps of 64 × 256 tokens take turns with and without the copy."""
    for plan in SECONDED:
        (folder := out / plan).mkdir()
        found = {
            name: np.array(times_s)
            for name, times_s in over(link, "benchmarks.faults.copies._cost", plan, folder).items()
        }
        ratio, error = paired_ratio(found["copied"], found["plain"])
        step_s, extra = np.median(found["plain"]), ratio - 1
        bound, target = np.median(found["sending"]) / step_s, "0.05 at most" if link == "loopback" else ""
        yield f"{plan}: a step, s", step_s, "", True
        yield f"{plan}: the copy, in steps (± {error:.3f})", extra, target, extra <= 0.05 or not target
        yield f"{plan}: its exchange and a whole update, timed alone", bound, target, bound <= 0.05 or not target
        yield f"{plan}: a checkpoint, in steps", np.median(found["saving"]) / step_s, "", True


if __name__ == "__main__":
    report({plan: partial(losses, plan) for plan in SECONDED} | {link: partial(cost, link) for link in LINKS})
