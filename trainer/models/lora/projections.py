"""Implements LoRA on the stock model, by giving some of its projections two more parameters."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.models.lora.experts import ExpertAdapter, attach_to_experts, expert_targets, rank_factor, routed_matrices
from trainer.models.parts import part_at, pattern_of
from trainer.models.weights import derive_seed
from trainer.plan import Lora

ROUTED = re.compile(r"\.(mlp|ffn|feed_forward|\w*moe|\w*experts?)\.")


class Adapted(nn.Module):
    """Adds scale × B A dropout(x) to a projection of x."""

    lora_A: nn.Parameter
    lora_B: nn.Parameter
    lora_scale: float
    lora_dropout: float
    draw_kept: Callable[[int], Tensor]  # For so many tokens, the inputs that dropout keeps. The trainer sets it.

    @property
    def drops(self) -> bool:
        return self.training and self.lora_dropout > 0

    @property
    def factor(self) -> float:
        return self.lora_scale / (1 - self.lora_dropout) if self.drops else self.lora_scale

    def forward(self, inputs: Tensor) -> Tensor:
        kept = inputs * self.draw_kept(inputs.shape[:-1].numel()).view_as(inputs) if self.drops else inputs
        return super().forward(inputs) + linear(linear(kept, self.lora_A), self.lora_B * self.factor)


class AdaptedLinear(Adapted, nn.Linear):
    pass


class AdaptedConv1D(Adapted, Conv1D):
    pass


ADAPTED: dict[type, type[Adapted]] = {nn.Linear: AdaptedLinear, Conv1D: AdaptedConv1D}


def attach(module: Any, a: Any, b: Any, scale: float, dropout: float = 0.0) -> None:
    module.__class__ = ADAPTED[type(module)]
    module.lora_A, module.lora_B, module.lora_scale, module.lora_dropout = a, b, scale, dropout


def projections(model: Any, shape: ModelShape, by_default: bool = False) -> dict[str, Any]:
    """Returns the linear modules that can have an adapter, by path.

    In a model with experts, only the mixers' have one `by_default`. Without a built-in table, only those can.
    """
    routed, found = shape.routed and (by_default or not shape.built_in), {}
    uncalled = shape.table.found.uncalled if shape.table.found else ()
    for block in (block for block in shape.layer_blocks if block.mixes_sequence or not routed):
        for path in (param.name.removesuffix(".weight") for param in block.matrices):
            parent, module = part_at(model, path.rpartition(".")[0]), part_at(model, path)
            scanned = hasattr(parent, "D") and not path.endswith("in_proj")  # Mamba's kernel reads the other weights.
            if type(module) in ADAPTED and not (
                scanned or pattern_of(path) in uncalled or (routed and ROUTED.search(path))
            ):
                found[path] = module
    return found


def completed(lora: Lora, model: Any, shape: ModelShape) -> Lora:
    """Checks the targets, and returns the settings with their defaults filled in."""
    usual, known = ({path.rpartition(".")[2] for path in projections(model, shape, each)} for each in (True, False))
    known |= expert_targets({name for _, name in routed_matrices(model, shape)}, shape).keys()
    targets = sorted(usual if lora.targets in (None, ["all-linear"]) else set(lora.targets or ()))
    if unknown := [name for name in targets if name not in known]:
        listed = ", ".join(sorted(known))
        raise InputError(f"LoRA cannot target {unknown[0]!r} in this model. The targets are {listed}.")
    if not targets:
        raise InputError(f"{type(model).__name__} has no linear projection that LoRA could target.")
    return Lora(rank=lora.rank, alpha=lora.alpha or 2.0 * lora.rank, targets=targets)


def add_adapters(skeleton: Any, shape: ModelShape, lora: Lora, dropout: float = 0.0) -> None:
    """Freezes the skeleton, and gives it adapters with no values. `lora` must come from completed()."""
    assert lora.alpha and lora.targets
    skeleton.requires_grad_(False)

    def empty(rank: int, outputs: int, inputs: int, *experts: int) -> list[nn.Parameter]:
        return [nn.Parameter(torch.empty(*experts, *size, device="meta")) for size in ((rank, inputs), (outputs, rank))]

    for path, module in projections(skeleton, shape).items():
        if path.rpartition(".")[2] in lora.targets:
            a, b = empty(lora.rank, *module.weight.shape[:: 1 if isinstance(module, nn.Linear) else -1])
            attach(module, a, b, lora.alpha / lora.rank, dropout)
    matrices = routed_matrices(skeleton, shape)
    meant = {usual for name, usual in expert_targets({n for _, n in matrices}, shape).items() if name in lora.targets}
    for experts, name in matrices:
        if factor := rank_factor(name, meant):
            count, *size = getattr(experts, name).shape
            outputs, inputs = size[:: -1 if experts.is_transposed else 1]
            a, b = empty(factor * lora.rank, outputs, inputs, count)
            attach_to_experts(experts, name, ExpertAdapter(a, b, lora.alpha / lora.rank))


def new_adapters(shape: ModelShape, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Initialises the adapters as peft does: A as nn.Linear draws it, and B at zero."""
    for param in (param for param in shape.adapters if not param.token_ids):
        values, bound = torch.zeros(param.shape), 1 / math.sqrt(param.shape[-1])
        if param.name.endswith(".lora_A"):
            values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, param.name)))
        yield param.name, values
