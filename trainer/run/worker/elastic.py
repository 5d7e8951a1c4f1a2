"""A trainer whose state outlives its world, and can be handed to the trainers of the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.api import StepResult, Trainer
from trainer.checkpoint.state import ParamState
from trainer.comm.groups import Transport
from trainer.comm.move import move_across
from trainer.layout.ranges import local_offset
from trainer.layout.shards import Layout
from trainer.models.weights import Weights
from trainer.run.worker.adamw import equal_tails
from trainer.run.worker.integrity import Part

ROOM = 0.8  # Of a GPU, for the old state and the new together.


@dataclass(frozen=True)
class SurvivingState:
    """One rank's weights and optimizer state, second copies included, from a world that has ended."""

    state: list[ParamState]
    header: dict[str, Any]

    def make_room(self, new_bytes: int, device: torch.device) -> None:
        """Moves it to host memory if the device has no room for the new state too."""
        if device.type == "cuda" and torch.cuda.memory_allocated() + new_bytes > ROOM * torch.cuda.mem_get_info()[1]:
            self.to_host()

    def to_host(self) -> None:
        for kept in self.state:
            kept.slots.update({slot: tensor.cpu() for slot, tensor in kept.slots.items()})


class ElasticTrainer(Trainer):
    """It starts with no weights: call start_fresh(), restore() or take_over()."""

    _keeps_copies = True
    _checks_batches = False  # Each rank reads only the rows that it needs, of data that is checked as it is read.

    def __init__(self, transport: Transport, *args: Any, **options: Any) -> None:
        self._transport = transport
        super().__init__(*args, **options)

    def _find_device(self) -> torch.device:
        """It must not make a world of its own, if an abort has just ended the one that it is for."""
        return (
            torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")
        )

    def _load(self, weights: Weights, from_rank_zero: bool) -> None:
        self._start_weights = weights

    def start_fresh(self) -> None:
        super()._load(self._start_weights, from_rank_zero=False)

    def restore(self, checkpoint: Path) -> None:
        index = self._checkpoints.restore(checkpoint)
        self._steps, self._seed = index.step, index.seed

    def take_over(self, held: SurvivingState | None, before: Layout, ranks: Sequence[int | None]) -> None:
        """Fetches what this rank lacks from whoever holds it. `ranks` has each member's rank under `before`.

        `held` is not changed, so this can be done again after another fault.
        """
        mine = {kept.param.name: kept for kept in held.state} if held else {}
        shared: list[Any] = [None, None]
        if held:
            contents = {name: (dict.fromkeys(k.slots, torch.float32), _on_host(k.others)) for name, k in mine.items()}
            shared = [held.header["step"], contents]
        dist.broadcast_object_list(shared, next(rank for rank, old in enumerate(ranks) if old is not None))

        def read(name: str, slot: str, target: Tensor) -> None:
            source, owners = mine[name].slots[slot] if mine else target, before.owners_among(name, ranks)
            dims = before.params[name][1].dim, self._layout.params[name][1].dim
            move_across(self._comm.transport, source, owners, target, self._layout.owners(name), dims)

        self._steps = shared[0]
        self._state.fill(shared[1], read)

    def reshare(self, shares: tuple[float, ...] | None) -> None:
        self._layout = self._model.layout = replace(self._layout, shares=shares)

    def result(self) -> dict[str, Tensor]:
        """On rank 0: the whole model's state_dict, or under LoRA the adapters alone."""
        if not (adapters := self._layout.shape.adapters):
            return self.full_state_dict()
        torch.cuda.empty_cache()
        whole = self._state.collect({param.name: self._state.masters[param.name] for param in adapters})
        return {} if self._comm.rank else whole

    def filled(self) -> None:
        del self._start_weights
        if self._second:
            self._second.fill()

    def _apply(self, result: StepResult) -> None:
        with equal_tails(self.optimizer):
            super()._apply(result)

    def parts(self) -> list[Part]:
        """Its own state, and then its second copies."""
        rank, custody, seconds = self._comm.rank, self._layout.custody, self._second.tensors if self._second else {}
        own = [(kept, kept.owners[rank]) for kept in self._state.kept()]
        return own + [(kept, custody(kept.param.name).seconds[rank]) for kept in self._state.kept(seconds)]

    def into_held(self) -> SurvivingState:
        """Frees all else. The process groups are gone by now."""
        parts, header = self.parts(), self._checkpoints.header(self._steps, self._seed)
        self._release()
        del self._comm
        own: dict[str, Part] = {}
        while parts:
            name = (part := parts.pop(0))[0].param.name
            if own.setdefault(name, part) is not part:
                _add_copy(own[name], part)
        return SurvivingState([kept for kept, _ in own.values()], header)


def _add_copy(own: Part, second: Part) -> None:
    """Joins their tensors in the first, with the spans in order."""
    dim = own[0].param.dim
    for slot in own[0].slots:
        views = {
            span.start: kept.slots[slot].narrow(dim, local_offset(spans, span), len(span))
            for kept, spans in (own, second)
            for span in spans
            if span
        }
        own[0].slots[slot] = torch.cat([views[start] for start in sorted(views)], dim)


def _on_host(others: dict[str, Any]) -> dict[str, Any]:
    return {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in others.items()}
