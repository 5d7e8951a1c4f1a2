"""Times several trainers of one model in turn, a step each, in the same processes."""

import copy
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from benchmarks.peers.trainers import Step
from profiles.blocks import MutedGroups
from profiles.memory import CpuMeter
from trainer import Plan, Trainer
from trainer.comm.move import take
from trainer.comm.world import synchronize
from trainer.data.order import random_batches
from trainer.models.source import ModelSource
from trainer.workers.worker import Worker

WARM_UP = 2  # DDP lays its buckets out again in its second step.


@dataclass(frozen=True)
class ComputeOnly:
    """This baseline is our trainer on each rank's share of the batch, with no communication."""


Contender = Plan | ComputeOnly | Callable[[Any], Step]


@dataclass
class Timing:
    times_s: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # Each is the mean over the ranks.
    sent_bytes: int = 0  # The last step sent so much over loopback.


def stock_model(source: ModelSource, device: torch.device) -> Any:
    """Returns the stock model, with the weights that our trainer starts from."""
    skeleton, weights = source.start(0, device)
    params, filled = {param.name: param for block in source.shape.blocks for param in block.params}, {}
    for name, stored in weights:
        take(stored, weight := torch.empty(params[name].shape, device=device), (params[name].whole,), params[name].dim)
        filled[id(skeleton.get_parameter(name))] = nn.Parameter(weight)
    return copy.deepcopy(skeleton, filled).to(device).train()


def build(worker: Worker, source: ModelSource, contender: Contender) -> Step:
    if callable(contender):
        return contender(stock_model(source, worker.device))
    trainer = Trainer(source, contender if isinstance(contender, Plan) else Plan(world_size=worker.world_size))
    if isinstance(contender, ComputeOnly):
        trainer._engine.comm.all_reduce = MutedGroups(worker.rank).all_reduce
    return lambda ids: trainer.step({"input_ids": ids}).loss


def _sent_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def race(
    worker: Worker,
    source: ModelSource,
    size: tuple[int, int],
    contenders: dict[Any, Contender],
    rounds: int,
    hopeless_s: float = float("inf"),
) -> dict[Any, Timing]:
    """The warm-up is in the result. It ends there if its last step was slower than `hopeless_s`."""
    steps = {name: build(worker, source, contender) for name, contender in contenders.items()}
    batches = islice(random_batches(source.shape.vocabulary, *size, 0), WARM_UP + rounds)
    return take_turns(worker, steps, map(torch.from_numpy, batches), hopeless_s)


def take_turns(
    worker: Worker, steps: dict[Any, Any], batches: Iterable[Any], hopeless_s: float = float("inf")
) -> dict[Any, Timing]:
    timings = {name: Timing() for name in steps}
    for turn, batch in enumerate(batches):
        for name in random.Random(turn).sample(list(steps), len(steps)):
            dist.barrier()
            sent, start = _sent_bytes(), time.perf_counter()
            loss = steps[name](batch)
            synchronize(worker.device)
            mine = torch.tensor([time.perf_counter() - start, loss], dtype=torch.float64, device=worker.device)
            dist.all_gather(every := [torch.empty_like(mine) for _ in range(worker.world_size)], mine)
            timings[name].times_s.append(torch.stack(every)[:, 0].max().item())
            timings[name].losses.append(torch.stack(every)[:, 1].mean().item())
            timings[name].sent_bytes = _sent_bytes() - sent
        if turn == WARM_UP - 1 and min(timing.times_s[-1] for timing in timings.values()) > hopeless_s:
            break
    return timings


def require_same_losses(timings: dict[str, Timing]) -> None:
    """A contender that trains another model than the first has no place in a race."""
    first = next(iter(timings.values()))
    for name, timing in timings.items():
        if not np.allclose(timing.losses[:3], first.losses[:3], rtol=2e-3):
            raise RuntimeError(f"{name} trains another model: {timing.losses} against {first.losses}")


class _LocalMeter(CpuMeter):
    """Counts what a DTensor holds on this rank."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented if DTensor in types else super().__torch_dispatch__(func, types, args, kwargs)

    def _count(self, tensor: Tensor) -> None:
        if type(tensor) in (Tensor, nn.Parameter):
            super()._count(tensor)


def peak_bytes(worker: Worker, source: ModelSource, size: tuple[int, int], contender: Contender) -> int:
    """Returns the peak of live tensor bytes in the second step, on the CPU."""
    ids = torch.from_numpy(next(random_batches(source.shape.vocabulary, *size, 0)))
    with _LocalMeter([], 2**60) as memory:
        step = build(worker, source, contender)
        step(ids)
        memory.read()
        step(ids)
        return memory.read()[1]
