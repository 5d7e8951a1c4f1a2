"""Causal attention on the CPU, for queries that come after some keys. S counts queries, A heads, and D a head's size.

SDPA would need a mask for that, and compute every pair. Here the earlier keys and the queries' own are two calls of its
kernel, whose results are joined by their log-normalisers.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.private.pytorch import CPU_ATTENTION, CPU_ATTENTION_BACKWARD


def _halves(query_1ASD: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    """Returns the earlier keys and values, and the queries' own, each with whether it is causal."""
    sizes = [key.shape[2] - query_1ASD.shape[2], query_1ASD.shape[2]]
    return list(zip(key.split(sizes, 2), value.split(sizes, 2), (False, True), strict=True))


class OffsetAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query_1ASD: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (early, early_1AS), (own, own_1AS) = (
            CPU_ATTENTION(query_1ASD, keys, values, 0.0, causal, scale=scale)
            for keys, values, causal in _halves(query_1ASD, key, value)
        )
        total_1AS = torch.logaddexp(early_1AS, own_1AS)
        output: Tensor = early.lerp_(own, (own_1AS - total_1AS).exp()[..., None].to(own.dtype))
        ctx.scale = scale
        ctx.save_for_backward(query_1ASD, key, value, output, total_1AS)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *results = ctx.saved_tensors
        early, own = (
            CPU_ATTENTION_BACKWARD(grad, query, keys, values, *results, 0.0, causal, scale=ctx.scale)
            for keys, values, causal in _halves(query, key, value)
        )
        return early[0].add_(own[0]), torch.cat([early[1], own[1]], 2), torch.cat([early[2], own[2]], 2), None
