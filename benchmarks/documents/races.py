"""Races placed documents against fixed plans, other trainers and a step that is balanced and sends nothing."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks import race
from benchmarks.documents.lengths import Packed, packed
from benchmarks.link import CACHING
from benchmarks.recipes import equal_shares
from profiles.blocks import MutedGroups
from trainer import Plan, Trainer
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

Steps = list[list[list[int]]]  # Each step has its rows, and each row its documents' lengths.


@dataclass(frozen=True)
class Floor:
    """Every rank runs the whole step, all at once, and sends nothing. The floor is that time over the ranks."""


def _build(worker: Worker, source: ModelSource, contender: Any) -> Callable[[Packed], float]:
    if callable(contender):
        return contender(race.stock_model(source, worker.device))
    if isinstance(contender, Plan):
        trainer = Trainer(source, contender)
        return lambda batch: trainer.step(batch).loss
    trainer = Trainer(source, Plan(world_size=worker.world_size, placement="rows"))
    trainer._engine.comm.all_reduce = MutedGroups(worker.rank).all_reduce

    def whole_step(batch: Packed) -> float:
        everyone = {key: rows.view(1, -1).repeat(dist.get_world_size(), 1) for key, rows in batch.items()}
        return trainer.step(everyone).loss

    return whole_step


def _race(worker: Worker, source: ModelSource, contenders: dict[str, Any], steps: Steps) -> dict[str, race.Timing]:
    built = {name: _build(worker, source, contender) for name, contender in contenders.items()}
    batches = (packed(step, source.shape.vocabulary, seed) for seed, step in enumerate(steps))
    return race.take_turns(worker, built, batches)


def run(model: str, ranks: int, contenders: dict[str, Any], steps: Steps) -> dict[str, list[float]]:
    """Returns each contender's times, without the steps that warm it up."""
    os.environ.update(CACHING)
    source = find_model(model)
    with equal_shares(ranks), Supervisor() as supervisor, tempfile.TemporaryDirectory() as scratch:
        supervisor.preload, log = [source.module, __name__], Path(scratch, "log")
        try:
            timings = supervisor.call(_race, source, contenders, steps, world_size=ranks, device_type="cpu", log=log)[0]
        except Exception:
            print(log.read_text())
            raise
    floors = {name for name, contender in contenders.items() if isinstance(contender, Floor)}
    race.require_same_losses({name: timing for name, timing in timings.items() if name not in floors})
    return {
        name: [s / (ranks if name in floors else 1) for s in own.times_s[race.WARM_UP :]]
        for name, own in timings.items()
    }
