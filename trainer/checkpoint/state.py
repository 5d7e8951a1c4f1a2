"""What a rank has of the training's state, and how that is filled from a checkpoint of any plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.format import WEIGHT, Index, rank_file, tensor_key
from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.models.stored import Part, StoredTensor
from trainer.parallel.move import take


@dataclass(frozen=True)
class State:
    layout: Layout
    masters: dict[str, nn.Parameter]
    owned: dict[str, tuple[range, ...]]
    optimizer: torch.optim.Optimizer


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
    optimizer.state.clear()
    numbering = {tensor: n for n, tensor in enumerate(t for group in optimizer.param_groups for t in group["params"])}
    loaded: dict[int, dict[str, Any]] = {}
    for name, master in state.masters.items():
        stored, param = index.params[name], state.layout.params[name][1]
        kept: dict[str, Any] = stored.numbers | {key: torch.tensor(value) for key, value in stored.scalars.items()}
        for slot in stored.slots if master in numbering else [WEIGHT]:
            parts = [
                Part(checkpoint / rank_file(r), tensor_key(name, slot, a), range(a, b)) for r, a, b in stored.spans
            ]
            target = master if slot == WEIGHT else kept.setdefault(slot, torch.empty_like(master))
            take(StoredTensor(param, tuple(parts)), target, state.owned[name], param.dim)
        if master in numbering and kept:
            loaded[numbering[master]] = kept
    optimizer.load_state_dict({**optimizer.state_dict(), "state": loaded})
    for group, rate in zip(optimizer.param_groups, index.learning_rates or (), strict=False):
        if "initial_lr" in group:  # Most schedulers compute each rate from the one before.
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
