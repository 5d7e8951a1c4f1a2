"""Causal attention over packed rows, padding and sliding windows, with no mask of a row's length squared.

R counts rows, S a row's tokens, A heads, D a head's size, C the queries of a tile, and K the keys that it can see.
"""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainer.parallel.batch import Batch
from trainer.parallel.vocabulary import IGNORED
from trainer.parallel.world import upload

MASKLESS = "tp_autotune_maskless"
TILE = {"cpu": 128, "cuda": 512}
LEAST_DOCUMENT = 8  # Of a mean length in tokens, below which tiles are faster than a call for each document.
# torch 2.11's kernel takes grouped heads too, without being told.
GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def can_go_maskless(module: Any) -> bool:
    """Whether this computes what a built-in family's attention module would. Another kernel is the user's choice."""
    config = module.config
    # Only eager caps the scores, or has sinks.
    kernel = "eager" if getattr(config, "attn_logit_softcapping", None) or hasattr(module, "sinks") else "sdpa"
    return bool(config._attn_implementation == kernel and module.is_causal and getattr(config, "is_causal", True))


@dataclass(frozen=True)
class Window:
    """What the stock model is given when it asks for a mask. InputRecorder puts a Visibility in its place."""

    size: int | None


class Visibility:
    """The keys that each query sees. It is worked out on the host, so that no kernel makes the host wait."""

    def __init__(
        self, batch: Batch, window: int | None, capped: bool, device: torch.device, sinks: bool = False
    ) -> None:
        rows, length = batch.ids.shape
        index_S, self.window = torch.arange(length), window if window and window < length else None
        starts_RS, keys_RS = _documents(batch, capped)
        first_RS = (starts_RS * index_S).cummax(1).values.maximum(index_S + 1 - (self.window or length))
        blind_RS = torch.zeros_like(starts_RS)  # Padding that sees no key at all. It matters only if it is scored.
        if batch.mask is not None:
            before_RS = F.pad((batch.mask != 0).cumsum(1), (1, 0))
            blind_RS = before_RS[:, 1:] == before_RS.gather(1, first_RS)
        if not (blind_RS & (batch.targets != IGNORED)).any():
            blind_RS = torch.zeros_like(blind_RS)
        self.causal = not (capped or sinks or first_RS.any() or blind_RS.any()) and keys_RS is None
        if self.causal:
            return

        edges = F.pad(starts_RS.flatten().nonzero()[:, 0], (0, 1), value=rows * length).int()
        self.edges, self.lengths = upload(edges, device), edges.diff().tolist()
        self.longest = max(self.lengths)
        self.first_RS = upload(first_RS, device)
        self.keys_RS = None if keys_RS is None else upload(keys_RS, device)
        self.blind_RS = upload(blind_RS, device) if blind_RS.any() else None
        self.tiles = []  # The queries of each, and the keys that any of them sees.
        for start in range(0, length, TILE[device.type]):
            queries = slice(start, min(start + TILE[device.type], length))
            # In transformers' eager kernel, a query that sees no key attends to its whole row.
            whole = capped and self.blind_RS is not None
            keys = slice(0, length) if whole else slice(int(first_RS[:, queries].min()), queries.stop)
            self.tiles.append((queries, keys))


def _documents(batch: Batch, capped: bool) -> tuple[Tensor, Tensor | None]:
    """Where a document starts, and which tokens are keys, if the starts do not say it all.

    As in transformers, positions that do not follow on start a document only in a batch with no attention mask.
    """
    starts_RS = torch.zeros(batch.ids.shape, dtype=torch.bool)
    starts_RS[:, 0] = True
    if batch.mask is None:
        if batch.positions is not None:
            starts_RS[:, 1:] = batch.positions.diff() != 1
        return starts_RS, None
    real_RS = batch.mask != 0
    count_RS = real_RS.cumsum(1)
    after_gap_RS = (~real_RS & (count_RS > 0)).cumsum(1) > 0
    if capped or (after_gap_RS & (real_RS | (batch.targets != IGNORED))).any():
        return starts_RS, real_RS
    # Padding on the left is a document of its own. That on the right comes after every token that counts.
    return starts_RS | (real_RS & (count_RS == 1)), None


def attend(
    module: Any,
    query_RASD: Tensor,
    key_RASD: Tensor,
    value_RASD: Tensor,
    seen: Visibility | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`s_aux` has each head's sink: the score of one more key, whose value is zero."""
    if (
        narrower := query_RASD.shape[-1] - value_RASD.shape[-1]
    ) > 0:  # Latent attention's. The fast kernels need one size.
        output, _none = attend(module, query_RASD, key_RASD, F.pad(value_RASD, (0, narrower)), seen, dropout, scaling)
        return output[..., :-narrower], None
    query_RASD, key_RASD = query_RASD.to(value_RASD.dtype), key_RASD.to(value_RASD.dtype)
    if seen is None and query_RASD.is_cuda and query_RASD.dtype == torch.float32:
        # In fp32, the only CUDA kernel that takes grouped heads is the one that keeps every score.
        groups = query_RASD.shape[1] // key_RASD.shape[1]
        key_RASD, value_RASD = (tensor.repeat_interleave(groups, 1) for tensor in (key_RASD, value_RASD))
        output = F.scaled_dot_product_attention(query_RASD, key_RASD, value_RASD, None, dropout, True, scale=scaling)
        return output.transpose(1, 2).contiguous(), None
    if seen is None:
        return sdpa_attention_forward(module, query_RASD, key_RASD, value_RASD, None, dropout, scaling)
    scale = query_RASD.shape[-1] ** -0.5 if scaling is None else scaling
    return _attend_to_some(query_RASD, key_RASD, value_RASD, seen, dropout, scale, softcap, s_aux), None


@torch.compiler.disable  # Each batch has other documents, and would get a graph of its own.
def _attend_to_some(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Visibility,
    dropout: float,
    scale: float,
    cap: float | None,
    sinks_A: Tensor | None,
) -> Tensor:
    plain = seen.keys_RS is None and sinks_A is None and not (dropout or cap) and query.shape[-1] == value.shape[-1]
    if plain and has_flash(query):
        inputs: list[Any] = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
        inputs += [seen.edges, seen.edges, seen.longest, seen.longest]
        window = ((seen.window or 0) - 1, 0)  # The keys before and after the query's own, or -1 for all.
        flat_output: Any = varlen_attn(*inputs, scale=scale, window_size=window, **GROUPED)
        output_RSAD = flat_output.unflatten(0, (len(query), -1))
    elif plain and _by_document(query, seen):
        documents = (tensor.transpose(1, 2).flatten(0, 1).split(seen.lengths) for tensor in (query, key, value))
        outputs = [_attend_within(scale, *document) for document in zip(*documents, strict=True)]
        output_RSAD = torch.cat(outputs).unflatten(0, (len(query), -1))
    else:
        outputs = []
        for queries, keys in seen.tiles:
            tile = partial(_attend_tile, seen, queries, keys, dropout, scale, cap, sinks_A)
            if len(seen.tiles) > 1:  # Kept, the tiles' masks would add up to the dense one.
                tile = partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=bool(dropout))
            outputs.append(tile(query[:, :, queries], key[:, :, keys], value[:, :, keys]))
        output_RSAD = torch.cat(outputs, 1)
    if seen.blind_RS is not None and not cap:  # As from SDPA.
        return output_RSAD.masked_fill(seen.blind_RS[:, :, None, None], 0)
    return output_RSAD


def _by_document(query: Tensor, seen: Visibility) -> bool:
    """On a CPU a call costs little, and the causal kernel needs no mask."""
    few = sum(seen.lengths) >= LEAST_DOCUMENT * len(seen.lengths)
    return query.device.type == "cpu" and few and seen.longest <= (seen.window or seen.longest)


def _attend_within(scale: float, *inputs_SAD: Tensor) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs_SAD)
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def has_flash(query: Tensor) -> bool:
    fits = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _attend_tile(
    seen: Visibility,
    queries: slice,
    keys: slice,
    dropout: float,
    scale: float,
    cap: float | None,
    sinks_A: Tensor | None,
    query_RACD: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    query_C1 = torch.arange(queries.start, queries.stop, device=key.device)[:, None]
    key_K = torch.arange(keys.start, keys.stop, device=key.device)
    mask_RCK = (key_K <= query_C1) & (key_K >= seen.first_RS[:, queries, None])
    if seen.keys_RS is not None:
        mask_RCK &= seen.keys_RS[:, None, keys]
    size = value.shape[-1]
    if sinks_A is not None:
        query_RACD, key, value = _with_sinks(query_RACD, key, value, sinks_A / scale)
        mask_RCK = F.pad(mask_RCK, (0, 1), value=True)
    elif not cap:
        mask_RCK |= ~mask_RCK.any(2, keepdim=True)  # Some kernels give NaN for a query that sees nothing.
    # The heads that share a KV head go in as more queries, so that it need not be copied.
    groups = query_RACD.shape[1] // key.shape[1]
    query, mask = query_RACD.unflatten(1, (-1, groups)).flatten(2, 3), mask_RCK.repeat(1, groups, 1)[:, None]
    if cap:
        scores = (query @ key.mT * (scale / cap)).tanh() * cap
        scores = scores + torch.where(mask, 0.0, torch.finfo(scores.dtype).min).to(scores.dtype)
        output = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return output.reshape(*query_RACD.shape[:-1], -1)[..., :size].transpose(1, 2)


def _with_sinks(query_RACD: Tensor, key: Tensor, value: Tensor, scores_A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a key that only reads new columns of the queries, so the kernel need not keep its scores.

    The columns are 8, which keeps the kernel's alignment. Two hold the score, for more digits than bf16 has.
    """
    rounded_A = scores_A.to(query_RACD.dtype)
    columns_AD = F.pad(torch.stack([rounded_A, (scores_A - rounded_A).to(rounded_A.dtype)], 1), (0, 6))
    query_RACD = torch.cat([query_RACD, columns_AD[:, None].expand(*query_RACD.shape[:-1], -1)], -1)
    sink = F.pad(key.new_ones(*key.shape[:2], 1, 8), (key.shape[-1], 0))
    return query_RACD, torch.cat([F.pad(key, (0, 8)), sink], 2), F.pad(value, (0, 8, 0, 1))


AttentionInterface.register(MASKLESS, attend)
AttentionMaskInterface.register(MASKLESS, lambda local_size=None, **_: Window(local_size))
