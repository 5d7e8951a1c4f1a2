"""Tells a stock attention module which heads it has left, once its weights are cut."""

import copy
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

UNEVEN_KV = "tp_autotune_uneven_kv"


def keep_heads(attention: Any, heads: range, device: torch.device) -> None:
    kv_heads = [head // attention.num_key_value_groups for head in heads]
    readers = set(Counter(kv_heads).values())
    if len(readers) == 1:
        attention.num_key_value_groups = readers.pop()
        return
    # The shard's KV heads serve unequal numbers of heads, which no kernel takes: give each head its own copy.
    attention.num_key_value_groups = 1
    attention.kv_of_head = torch.tensor(kv_heads, device=device) - kv_heads[0]
    eager = sys.modules[type(attention).__module__].eager_attention_forward
    attention.stock_kernel = ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, eager)
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = UNEVEN_KV


def _uneven_kv(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    key, value = key.index_select(1, module.kv_of_head), value.index_select(1, module.kv_of_head)
    return module.stock_kernel(module, query, key, value, *args, **kwargs)


AttentionInterface.register(UNEVEN_KV, _uneven_kv)
