"""What a rank has of the training's state, and how that is filled from a checkpoint of any plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.format import WEIGHT, Index, rank_file, tensor_key
from trainer.errors import InputError
from trainer.layout.shape import ModelShape, Param
from trainer.layout.shards import Holdings, Layout
from trainer.models.stored import Part, StoredTensor
from trainer.parallel.move import take


@dataclass(frozen=True)
class Kept:
    """What a rank keeps of one parameter."""

    param: Param
    owners: Holdings
    slots: dict[str, Tensor]  # Its spans of the weight, and of each of the optimizer's tensors that is shaped like it.
    others: dict[str, Any]  # The rest of the optimizer's state: numbers, and tensors of one element.


@dataclass(frozen=True)
class State:
    layout: Layout
    masters: dict[str, nn.Parameter]
    owned: dict[str, tuple[range, ...]]
    optimizer: torch.optim.Optimizer

    @cached_property
    def _owners(self) -> dict[str, Holdings]:
        return {name: self.layout.owners(name) for name in self.masters}

    def kept(self) -> list[Kept]:
        """The live tensors, and not copies."""
        found = []
        for name, master in self.masters.items():
            found.append(kept := Kept(self.layout.params[name][1], self._owners[name], {WEIGHT: master.detach()}, {}))
            for key, value in self.optimizer.state.get(master, {}).items():
                if isinstance(value, Tensor) and value.shape == master.shape:
                    kept.slots[key] = value
                elif isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim):
                    kept.others[key] = value
                elif value is not None:
                    raise InputError(f"The optimizer's state {key!r} is neither a number nor shaped like its weight.")
        return found

    def fill(
        self, contents: dict[str, tuple[list[str], dict[str, Any]]], read: Callable[[str, str, Tensor], None]
    ) -> None:
        """`contents` has each parameter's slots and others. read(name, slot, target) fills this rank's spans of one."""
        optimizer = self.optimizer
        optimizer.state.clear()
        numbering = {t: n for n, t in enumerate(t for group in optimizer.param_groups for t in group["params"])}
        loaded: dict[int, dict[str, Any]] = {}
        for name, master in self.masters.items():
            slots, kept = contents[name]
            for slot in slots if master in numbering else [WEIGHT]:
                read(name, slot, master if slot == WEIGHT else kept.setdefault(slot, torch.empty_like(master)))
            if master in numbering and kept:
                loaded[numbering[master]] = kept
        optimizer.load_state_dict({**optimizer.state_dict(), "state": loaded})


def require_compatible(checkpoint: Path, index: Index, shape: ModelShape, optimizer: str) -> None:
    params = {param.name: [list(param.shape), param.dim] for block in shape.blocks for param in block.params}
    stored = {name: [param.shape, param.dim] for name, param in index.params.items()}
    if index.model_fingerprint != shape.fingerprint or stored != params:
        raise InputError(f"{checkpoint} is of another model: ({index.model}) there, and ({shape.summary}) here.")
    if index.optimizer != optimizer:
        raise InputError(f"{checkpoint} holds the state of {index.optimizer}, but the optimizer here is {optimizer}.")


def restore(state: State, checkpoint: Path, index: Index) -> None:
    """Each rank reads only its own spans. The optimizer keeps its settings, but for a rate that a scheduler drives."""
    optimizer = state.optimizer
    require_compatible(checkpoint, index, state.layout.shape, type(optimizer).__name__)

    def read(name: str, slot: str, target: Tensor) -> None:
        param, spans = state.layout.params[name][1], index.params[name].spans
        parts = tuple(Part(checkpoint / rank_file(r), tensor_key(name, slot, a), range(a, b)) for r, a, b in spans)
        take(StoredTensor(param, parts), target, state.owned[name], param.dim)

    contents = {
        name: (stored.slots, stored.numbers | {key: torch.tensor(value) for key, value in stored.scalars.items()})
        for name, stored in index.params.items()
    }
    state.fill(contents, read)
    for group, rate in zip(optimizer.param_groups, index.learning_rates or (), strict=False):
        if "initial_lr" in group:  # Most schedulers compute each rate from the one before.
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
