"""Attention where no kernel takes the rows as they are: some queries at a time, against the keys that they can see.

R counts rows, A heads, D a head's size, C the queries of a tile, and K its keys.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from trainer.blocks.attention.flex import Scoring
from trainer.blocks.attention.visibility import Visibility

# These are all kernels but cuDNN's, which builds a plan for each new shape, in about half a second.
ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_in_tiles(query_RASD: Tensor, key: Tensor, value: Tensor, seen: Visibility, scoring: Scoring) -> Tensor:
    outputs = []
    for queries, keys in seen.tiles:
        tile = partial(_attend_tile, seen, queries, keys, scoring)
        if len(seen.tiles) > 1:  # Kept, the tiles' masks would add up to the dense one.
            tile = partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=bool(scoring.dropout))
        outputs.append(tile(query_RASD[:, :, queries], key[:, :, keys], value[:, :, keys]))
    return torch.cat(outputs, 1)


def _attend_tile(
    seen: Visibility, queries: slice, keys: slice, scoring: Scoring, query_RACD: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    query_C1 = torch.arange(queries.start + seen.before, queries.stop + seen.before, device=key.device)[:, None]
    key_K = torch.arange(keys.start, keys.stop, device=key.device)
    mask_RCK = (key_K <= query_C1) & (key_K >= seen.first_RS[:, queries, None])
    if seen.keys_RS is not None:
        mask_RCK &= seen.keys_RS[:, None, keys]
    size, (scale, dropout, cap, sinks_A) = value.shape[-1], scoring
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
        with sdpa_kernel(ANY_SHAPE):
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
