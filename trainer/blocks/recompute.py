"""Activation checkpointing: what a block drops after its forward, and makes again in its backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trainer.blocks.fusion import fuse
from trainer.private.pytorch import MATMULS_AND_ATTENTION


def keeping_inputs(function: Callable[..., Any], *inputs: Tensor, early_stop: bool = True) -> Any:
    return checkpoint(function, *inputs, use_reentrant=False, early_stop=early_stop)


def keeping_matmuls(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Checkpoints a module whose inside is not known. It costs the host more, since it watches every operation."""
    contexts = partial(create_selective_checkpoint_contexts, MATMULS_AND_ATTENTION)
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def _normalize(stock: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    output = stock(hidden, *args, **kwargs)
    return output.to(hidden.dtype) if isinstance(output, Tensor) else output  # Its fp32 weight would widen the stream.


def norm_function(norm: nn.Module, fused: bool) -> Callable[..., Any]:
    return partial(fuse(_normalize) if fused else _normalize, norm.forward)


def wrap_norm(norm: nn.Module, fused: bool, recomputed: Callable[[], bool]) -> None:
    """While `recomputed` says so, the norm keeps only its input."""
    normalize = norm_function(norm, fused)

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if recomputed():
            return keeping_inputs(lambda kept: normalize(kept, *args, **kwargs), hidden)
        return normalize(hidden, *args, **kwargs)

    norm.forward = forward
