"""A run's optimizer, whose copies of one element must come out equal in every bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim.adamw import adamw

from trainer.layout.state import MOMENT_SLOTS
from trainer.private.pytorch import copy_each
from trainer.run.config.settings import Settings
from trainer.state.muon import MuonAdamW, adamw_settings

LANES = 16  # The floats in a CPU's widest vector.


def make_optimizer(params: list[nn.Parameter], settings: Settings) -> torch.optim.Optimizer:
    """Matrices decay. Norms and biases do not."""
    groups = [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [param for param in params if param.ndim <= 1], "weight_decay": 0.0},
    ]
    first, second = map(float, settings.betas.split(","))
    if settings.optimizer == "muon":
        return MuonAdamW(groups, betas=(first, second), eps=settings.eps)
    return torch.optim.AdamW(groups, betas=(first, second), eps=settings.eps, fused=True)


def _update(values: Tensor, grad: Tensor, done: Tensor, group: dict[str, Any]) -> None:
    """`values` has rows of weights and of their two moments, which have had `done` updates."""
    adamw([values[0]], [grad], [values[1]], [values[2]], [], [done], fused=True, **adamw_settings(group))


@contextmanager
def equal_tails(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Wraps an update. On the CPU, the fused kernel rounds differently where a tensor's end fills no whole vector.

    A copy in another shard may have those elements anywhere. So they are updated again, as part of whole vectors.
    """

    def tail(tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)[-(tensor.numel() % LANES) :]

    def joined(tensors: list[Tensor]) -> Tensor:
        flat = torch.cat(list(map(tail, tensors)))
        return pad(flat, (0, -len(flat) % LANES))

    def rows(tensors: list[Tensor]) -> list[list[Tensor]]:
        states = [(tensor, optimizer.state.get(tensor)) for tensor in tensors]
        return [tensors, *([own[key] if own else torch.zeros_like(t) for t, own in states] for key in MOMENT_SLOTS)]

    hidden = getattr(optimizer, "hidden", None) or ()
    before = [
        (group, odd, torch.stack(list(map(joined, rows(odd)))))
        for group in optimizer.param_groups
        if (odd := [t for t in group["params"] if t.is_cpu and t.numel() % LANES and t not in hidden])
    ]
    yield
    for group, odd, values in before:  # The step has left the gradients clipped.
        _update(values, joined([tensor.grad for tensor in odd]), optimizer.state[odd[0]]["step"] - 1, group)
        for tensors, row in zip(rows(odd), values, strict=True):
            sizes = [len(tail(tensor)) for tensor in tensors]
            copy_each(list(map(tail, tensors)), row[: sum(sizes)].split(sizes))


def sample_update(device: torch.device) -> Tensor:
    """Makes a small update, whose result is the same on devices that round alike."""
    values = torch.rand(4, 4096, generator=torch.Generator().manual_seed(0)).to(device)
    group = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-8, "betas": (0.9, 0.999)}
    _update(values[:3], values[3], torch.full((), 3.0, device=device), group)
    return values
