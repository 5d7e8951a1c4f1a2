"""Chooses the kernel of causal attention, so that no mask has a row's length squared. docs/gpu.md has the table.

R counts rows, S a row's tokens, T the tokens of all rows, A heads, and D a head's size.
"""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainer.blocks.attention.flex import Scoring, attend_in_blocks, takes_heads_of
from trainer.blocks.attention.offset import OffsetAttention
from trainer.blocks.attention.tiles import ANY_SHAPE, attend_in_tiles
from trainer.blocks.attention.visibility import SplitVisibility, Visibility, Window
from trainer.private.hf import attention_kernel
from trainer.private.pytorch import is_in_torch_dispatch_mode

Inputs = tuple[Tensor, Tensor, Tensor]  # The queries, the keys and the values.
MASKLESS = "tp_autotune_maskless"
LEAST_DOCUMENT = 8  # Below this mean length in tokens, tiles are faster than a call for each document.
# torch 2.11's kernel takes grouped heads too, without being told.
GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def can_go_maskless(module: Any) -> bool:
    """Says whether attend() computes what a built-in family's module would. Another kernel is the user's choice."""
    config = module.config
    # Only eager caps the scores, or has sinks.
    kernel = "eager" if getattr(config, "attn_logit_softcapping", None) or hasattr(module, "sinks") else "sdpa"
    return bool(attention_kernel(config) == kernel and module.is_causal and getattr(config, "is_causal", True))


def attend(
    module: Any,
    query_RASD: Tensor,
    key_RASD: Tensor,
    value_RASD: Tensor,
    seen: Visibility | SplitVisibility | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """This is the kernel that the stock modules call. `s_aux` has the heads' sinks."""
    if isinstance(seen, SplitVisibility):
        return module.split_attention(module, query_RASD, key_RASD, value_RASD, seen, dropout, scaling, softcap, s_aux)
    inputs, scale = (query_RASD, key_RASD, value_RASD), query_RASD.shape[-1] ** -0.5 if scaling is None else scaling
    if seen is None:
        return _attend_causally(module, *_alike(inputs), dropout, scale)[..., : value_RASD.shape[-1]], None
    if seen.has_holes or dropout or softcap or s_aux is not None or not has_flash(query_RASD, value_RASD, seen):
        return _attend_to_some(module, inputs, seen, Scoring(scale, dropout, softcap, s_aux)), None
    # With more keys than queries, the flash kernel aligns the last of each.
    key_edges, most_keys = (seen.key_edges, seen.longest + seen.before) if seen.before else (seen.edges, seen.longest)
    arguments: list[Any] = [*_end_to_end(_alike(inputs)), seen.edges, key_edges, seen.longest, most_keys]
    window = ((seen.window or 0) - 1, 0)  # The keys before and after the query's own, or -1 for all.
    output_TAD: Any = varlen_attn(*arguments, scale=scale, window_size=window, **GROUPED)
    return _as_given(output_TAD, value_RASD, seen.blind_RS), None


def has_flash(query: Tensor, value: Tensor, seen: Visibility) -> bool:
    return seen.on_ampere and value.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256


def has_flex(query: Tensor, seen: Visibility) -> bool:
    """Under selective checkpointing nothing is compiled, and flex attention would then keep every score."""
    fits = seen.on_ampere and query.dtype == torch.bfloat16 and takes_heads_of(query.shape[-1], query.device)
    return fits and seen.fused and not is_in_torch_dispatch_mode()


def _alike(inputs: Inputs) -> Inputs:
    """The kernels need one dtype, and the fast ones one size. Latent attention's values are narrower than its keys."""
    query, key, value = inputs
    narrower = query.shape[-1] - value.shape[-1]
    return query.to(value.dtype), key.to(value.dtype), F.pad(value, (0, narrower)) if narrower > 0 else value


def _end_to_end(inputs_RASD: Inputs) -> Inputs:
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in inputs_RASD)
    return query, key, value


def _as_given(output_TAD: Tensor, value_RASD: Tensor, blind_RS: Tensor | None) -> Tensor:
    """Restores the values' rows and size. As from SDPA, a query that sees no key gets zeros."""
    if blind_RS is not None:
        output_TAD = output_TAD.masked_fill(blind_RS.view(-1, 1, 1), 0)
    return output_TAD.unflatten(0, (len(value_RASD), -1))[..., : value_RASD.shape[-1]]


def _attend_causally(module: Any, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
    if query.is_cuda and query.dtype == torch.float32:
        # In fp32, the only CUDA kernel that takes grouped heads is the one that keeps every score.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        output = F.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale)
        return output.transpose(1, 2).contiguous()
    return sdpa_attention_forward(module, query, key, value, None, dropout, scale)[0]


@torch.compiler.disable  # Each batch has other documents, and would get a graph of its own.
def _attend_to_some(module: Any, inputs_RASD: Inputs, seen: Visibility, scoring: Scoring) -> Tensor:
    inputs_TAD, (scale, dropout, cap, sinks_A) = _end_to_end(_alike(inputs_RASD)), scoring
    plain = not (seen.causal or seen.has_holes or dropout or cap) and sinks_A is None
    if not (dropout or (cap and seen.blind_RS is not None)) and has_flex(inputs_TAD[0], seen):
        output_TAD = attend_in_blocks(inputs_TAD, seen.blocks, scoring)
    elif plain and seen.before and _by_document(inputs_TAD[0], seen):
        output_TAD = OffsetAttention.apply(*(each.transpose(0, 1)[None] for each in inputs_TAD), scale)[0].transpose(
            0, 1
        )
    elif plain and _by_document(inputs_TAD[0], seen):
        documents = zip(*(each.split(seen.lengths) for each in inputs_TAD), strict=True)
        output_TAD = torch.cat([_attend_within(scale, *document) for document in documents])
    else:
        query, key, value = (each.unflatten(0, (seen.size[0], -1)).transpose(1, 2) for each in inputs_TAD)
        if seen.causal:
            with sdpa_kernel(ANY_SHAPE):
                output_TAD = _attend_causally(module, query, key, value, dropout, scale).flatten(0, 1)
        else:
            output_TAD = attend_in_tiles(query, key, value, seen, scoring).flatten(0, 1)
    return _as_given(output_TAD, inputs_RASD[2], None if cap else seen.blind_RS)


def _by_document(query: Tensor, seen: Visibility) -> bool:
    """On a CPU a call costs little, and the causal kernel needs no mask."""
    few = sum(seen.lengths) >= LEAST_DOCUMENT * len(seen.lengths)
    return query.device.type == "cpu" and few and seen.before + seen.longest <= (seen.window or math.inf)


def _attend_within(scale: float, *inputs_SAD: Tensor) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs_SAD)
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


AttentionInterface.register(MASKLESS, attend)
AttentionMaskInterface.register(MASKLESS, lambda local_size=None, **_: Window(local_size))
