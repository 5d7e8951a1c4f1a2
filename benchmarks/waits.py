"""Where a plan loses time against the floor, on 2 ranks of the capped link: python -m benchmarks.waits [PLAN...]

The floor, the plan with its collectives left out, and the plan itself take steps in turn. docs/performance.md says what
each part of the difference is. It needs root.

A plan needs a model and a batch. With none, it takes Small Llama at 8 × 256.
"""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.link import over
from benchmarks.race import WARM_UP
from benchmarks.report import MODELS
from profiles.blocks import MutedGroups
from trainer import Plan, Trainer, load_plan
from trainer.comm.groups import Pending
from trainer.data.order import random_batches
from trainer.layout.shards import resolve
from trainer.models.source import ModelSource, find_model
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

ROUNDS = 10
LAUNCHES = "start_gather", "start_scatter", "start_all_to_all", "all_reduce"
JOB = {"model": str(MODELS / "small-llama.json"), "world_size": 2, "global_batch": 8, "seq_len": 256}
CUT = {"tp": 2, "chunks": 4}
PLANS = {
    "uniform tp 2": JOB | {"default": CUT},
    "whole attention": JOB | {"default": CUT, "blocks": {"layers.*.attn": {"tp": 1}}},
}


class _Trace:
    """One step's collectives, on the clock that a machine's ranks share. Both ranks launch them in one order."""

    def __init__(self, comm: Any) -> None:
        self.rows: list[dict[str, Any]] = []
        self._unnamed: list[dict[str, Any]] = []
        for name in LAUNCHES:
            setattr(comm, name, self._traced(getattr(comm, name), "gradients" if name == "all_reduce" else None))
        comm.watch = self

    def _traced(self, launch: Callable[..., Pending], cause: str | None) -> Callable[..., Pending]:
        def start(*args: Any, **options: Any) -> Pending:
            pending, row = launch(*args, **options), {"launched": time.perf_counter(), "cause": cause}
            self.rows.append(row)

            def finish() -> Tensor:
                self._unnamed.append(row)
                return pending()

            return finish

        return start

    def mark(self, lap: str, block: str = "") -> None:
        """As a Stopwatch's: a wait lies between two marks, and a block's name follows its waits."""
        if block:
            for row in self._unnamed:
                row["cause"] = row["cause"] or block.rpartition(".")[2]
            self._unnamed = []
        elif self._unnamed:
            self._unnamed[-1].setdefault("began" if lap == "work" else "ended", time.perf_counter())


class _Silent(MutedGroups):
    def start_scatter(self, partial: Tensor, ranks: Sequence[int], counts: list[int], own: bool = True) -> Pending:
        """A token of another rank's vocabulary must not stay 0, or each norm would multiply its gradient by 300."""
        mine = partial.split(counts)[ranks.index(self.rank)]
        received = mine + 0.01 if own else torch.full_like(mine, 0.01)
        return lambda: received


def _muted(source: ModelSource, plan: Plan) -> Trainer:
    trainer = Trainer(source, plan)
    for name in LAUNCHES:
        setattr(trainer._engine.comm, name, getattr(_Silent(dist.get_rank()), name))
    return trainer


def _steps(worker: Worker, source: ModelSource, plan: Plan) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each step's seconds, and the collectives of the real ones."""
    trainers = {
        "floor": _muted(source, Plan(world_size=2)),
        "muted": _muted(source, plan),
        "step": Trainer(source, plan),
    }
    trace, times_s = _Trace(trainers["step"]._comm), defaultdict(list)
    assert plan.global_batch and plan.seq_len
    batches = random_batches(source.shape.vocabulary, plan.global_batch, plan.seq_len, 0)
    for turn, ids in enumerate(islice(batches, WARM_UP + ROUNDS)):
        if turn == WARM_UP:
            trace.rows.clear()
            times_s.clear()
        for name in random.Random(turn).sample(list(trainers), len(trainers)):
            dist.barrier()
            start = time.perf_counter()
            trainers[name].step({"input_ids": torch.from_numpy(ids)})
            times_s[name].append(time.perf_counter() - start)
    return pd.DataFrame(times_s), pd.DataFrame(trace.rows)


def measure(plan: Plan) -> pd.Series:
    """Milliseconds a step, as the mean over the ranks and the steps."""
    assert plan.model
    source, log = find_model(plan.model), Path("runs/waits.log")
    with Supervisor() as supervisor:
        supervisor.preload = [source.module, "benchmarks.waits"]
        steps, traces = zip(
            *supervisor.call(_steps, source, plan, world_size=2, device_type="cpu", log=log), strict=True
        )
    for own, other in (traces, traces[::-1]):
        own["skew"] = other["launched"].clip(own["began"], own["ended"]) - own["began"]
        own["wire"] = own["ended"] - own["began"] - own["skew"]
    step_s, waits_s = pd.concat(steps).mean(), pd.concat(traces).groupby("cause")[["skew", "wire"]].sum() / (2 * ROUNDS)
    parts_s = {
        "floor": step_s["floor"],
        "cutting": step_s["muted"] - step_s["floor"],
        "slower compute": step_s["step"] - step_s["muted"] - waits_s.to_numpy().sum(),
        "skew": waits_s["skew"].sum(),
        **waits_s["wire"].add_prefix("wire, "),
        "step": step_s["step"],
    }
    return 1000 * pd.Series(parts_s)


def _require_fit(name: str, plan: Plan) -> None:
    if not (plan.model and plan.global_batch and plan.seq_len and plan.world_size == 2):
        sys.exit(f"{name} must be for 2 ranks, and have a model, a global_batch and a seq_len.")
    layout = resolve(plan, find_model(plan.model).shape)
    if layout.stages[1:] or layout.having("zero") or layout.shape.routed:
        sys.exit(f"{name} has stages, ZeRO or experts. Their work cannot be done without their traffic.")


if __name__ == "__main__":
    chosen = {path: load_plan(path) for path in sys.argv[1:]} or {name: Plan(**own) for name, own in PLANS.items()}
    for name, plan in chosen.items():
        _require_fit(name, plan)
    Path("runs").mkdir(exist_ok=True)
    columns = [over("1gbit", "benchmarks.waits.measure", plan).rename(name) for name, plan in chosen.items()]
    print(pd.concat(columns, axis=1).rename_axis(columns="ms").to_string(float_format="{:.0f}".format, na_rep="-"))
