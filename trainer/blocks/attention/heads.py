"""Tells a stock attention module which heads it has left, once its weights are sharded."""

import copy
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from trainer.private.hf import attention_kernel, set_attention_kernel
from trainer.tables import Attention, Recurrent

UNEVEN_KV = "tp_autotune_uneven_kv"


def kv_heads_of(attention: Any, heads: range) -> list[int]:
    return [head // getattr(attention, "num_key_value_groups", 1) for head in heads]


def keep_heads(attention: Any, table: Attention, heads: range, device: torch.device) -> None:
    attention.config = copy.copy(attention.config)
    sizes = {
        table.heads: len(heads),
        table.kv_heads: len(set(kv_heads_of(attention, heads))),
        table.width: len(heads) * attrgetter(table.head_size)(attention),
    }
    for path, size in sizes.items():
        if path:
            owner, _, name = path.rpartition(".")
            setattr(attrgetter(owner)(attention) if owner else attention, name, size)
    group_heads(attention, heads, device)


def kernel_of(attention: Any) -> Callable[..., Any]:
    eager = sys.modules[type(attention).forward.__module__].eager_attention_forward
    kernel: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS.get_interface(attention_kernel(attention.config), eager)
    return kernel


def group_heads(attention: Any, heads: range, device: torch.device) -> None:
    """Tells its kernel which of these heads read which KV head."""
    kv_heads = kv_heads_of(attention, heads)
    readers = set(Counter(kv_heads).values())
    if len(readers) == 1:
        attention.num_key_value_groups = readers.pop()
        return
    # The shard's KV heads serve unequal numbers of heads, which no kernel takes: give each head its own copy.
    attention.num_key_value_groups = 1
    attention.kv_of_head = torch.tensor(kv_heads, device=device) - kv_heads[0]
    attention.stock_kernel = kernel_of(attention)
    attention.stock_config, attention.config = attention.config, copy.copy(attention.config)
    set_attention_kernel(attention.config, UNEVEN_KV)


def keep_states(mixer: Any, table: Recurrent, units: int) -> None:
    """Tells a recurrent mixer that it has so many of its units left."""
    total = getattr(mixer, table.units)
    for name in (table.units, *table.sizes):
        setattr(mixer, name, getattr(mixer, name) // total * units)
    for convolution in (module for module in mixer.modules() if isinstance(module, nn.Conv1d)):
        convolution.in_channels = convolution.out_channels = convolution.groups = len(convolution.weight)


def _uneven_kv(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    key, value = key.index_select(1, module.kv_of_head), value.index_select(1, module.kv_of_head)
    ours, module.config = module.config, module.stock_config  # Flash attention reads its kernel's name from there.
    try:
        return module.stock_kernel(module, query, key, value, *args, **kwargs)
    finally:
        module.config = ours


AttentionInterface.register(UNEVEN_KV, _uneven_kv)


def span_norm(
    norm: Any, width: int, heads: range, all_heads: int, size: int, total: Callable[[Tensor], Tensor]
) -> None:
    """Makes an RMS norm that is `width` wide in all take its mean over the whole group, by the sum `total`."""
    # A KV head that several ranks hold is counted by the one with the first of its heads.
    uncounted = size if heads.start * (width // size) % all_heads else 0
    norm.forward = partial(_spanning_norm, norm, width, uncounted, total)


def _spanning_norm(norm: Any, width: int, uncounted: int, total: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    exact = states.float()
    variance = total(exact[..., uncounted:].square().sum(-1, keepdim=True)) / width
    return (norm.weight * (exact * torch.rsqrt(variance + norm.variance_epsilon))).to(states.dtype)
