"""Keeps a rank's state when its world ends, and hands it to the engines of the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.checkpoint.format import Base
from trainer.checkpoint.state import ParamState
from trainer.comm.move import move
from trainer.engine.engine import Engine
from trainer.layout.ranges import local_offset
from trainer.layout.shards import Layout
from trainer.run.worker.integrity import Part

ROOM = 0.8  # Of a GPU, for the old state and the new together.


@dataclass(frozen=True)
class SurvivingState:
    """One rank's weights and optimizer state, replicas included, from a world that has ended."""

    state: list[ParamState]
    header: dict[str, Any]

    def make_room(self, new_bytes: int, device: torch.device) -> None:
        """Moves it to host memory if the device has no room for the new state too."""
        if device.type == "cuda" and torch.cuda.memory_allocated() + new_bytes > ROOM * torch.cuda.mem_get_info()[1]:
            self.to_host()

    def to_host(self) -> None:
        for kept in self.state:
            kept.slots.update({slot: tensor.cpu() for slot, tensor in kept.slots.items()})


def take_over(engine: Engine, held: SurvivingState | None, before: Layout, ranks: Sequence[int | None]) -> None:
    """Fills an engine's state from the ranks that hold it. `ranks` has each member's rank under `before`.

    `held` is not changed, so this can be done again after another fault.
    """
    mine = {kept.param.name: kept for kept in held.state} if held else {}
    shared: list[Any] = [None, None, None]
    if held:
        contents = {name: (dict.fromkeys(k.slots, torch.float32), _on_host(k.others)) for name, k in mine.items()}
        shared = [held.header["step"], contents, held.header["base"] and held.header["base"].model_dump()]
    dist.broadcast_object_list(shared, next(rank for rank, old in enumerate(ranks) if old is not None))

    def read(name: str, slot: str, target: Tensor) -> None:
        source, owners = mine[name].slots[slot] if mine else target, before.owners_among(name, ranks)
        dims = before.params[name][1].dim, engine.layout.params[name][1].dim
        move(engine.comm.transport, source, owners, target, engine.layout.owners(name), dims)

    engine.steps, engine.checkpoints.base = shared[0], shared[2] and Base.model_validate(shared[2])
    engine.state.fill(shared[1], read)


def state_parts(engine: Engine) -> list[Part]:
    """Returns the state that this rank owns, and then its replicas of other ranks' state."""
    rank, placement, state = engine.comm.rank, engine.layout.placement, engine.state
    replicas = state.kept(engine.replica.tensors) if engine.replica else []
    own = [(kept, kept.owners[rank]) for kept in state.kept()]
    return own + [(kept, placement(kept.param.name).replicas[rank]) for kept in replicas]


def into_held(engine: Engine) -> SurvivingState:
    """Keeps an engine's state and frees all else, once its process groups are gone."""
    parts, header = state_parts(engine), engine.checkpoints.header(engine.steps, engine.seed)
    engine.release()
    del engine.comm  # One reference to an old process group would delay the next world until its timeout.
    own: dict[str, Part] = {}
    while parts:
        name = (part := parts.pop(0))[0].param.name
        if own.setdefault(name, part) is not part:
            _add_replica(own[name], part)
    return SurvivingState([kept for kept, _ in own.values()], header)


def _add_replica(own: Part, replica: Part) -> None:
    """Joins their tensors in the first, with the spans in order."""
    dim = own[0].param.dim
    for slot in own[0].slots:
        views = {
            span.start: kept.slots[slot].narrow(dim, local_offset(spans, span), len(span))
            for kept, spans in (own, replica)
            for span in spans
            if span
        }
        own[0].slots[slot] = torch.cat([views[start] for start in sorted(views)], dim)


def _on_host(others: dict[str, Any]) -> dict[str, Any]:
    return {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in others.items()}
