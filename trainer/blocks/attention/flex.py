"""Flex attention, for what the flash kernel does not take: capped scores, sinks, wide heads and masks with holes.

The rows lie end to end. T counts their tokens, B the blocks of those, A heads, and D a head's size.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from trainer.blocks.fusion import fuse

BLOCK = 128
WIDE_HEADS_BYTES = 160 * 2**10  # An A100's shared memory is 163 KiB, and an L40S's or a consumer card's 99.


class Scoring(NamedTuple):
    """How the products of queries and keys become attention's weights."""

    scale: float
    dropout: float
    cap: float | None
    sinks_A: Tensor | None  # Each head's sink is the score of one more key, whose value is zero.


def takes_heads_of(size: int, device: torch.device) -> bool:
    """Says whether its Triton kernels compile for such heads, and fit in this GPU's shared memory."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return 16 <= size <= (512 if gpu.shared_memory_per_block_optin >= WIDE_HEADS_BYTES else 128)


def block_mask(first_RS: Tensor, keys_RS: Tensor | None, before: int = 0) -> BlockMask:
    """A query sees the keys from its `first_RS` up to itself, which lies `before` keys later than its own place.

    torch's own function would test every pair. The tokens are filled up to whole blocks, and to two at least, since one
    block would get a graph of its own.
    """
    tokens, device = first_RS.numel(), first_RS.device
    queries = max(-(-tokens // BLOCK), 2) * BLOCK
    index_T = torch.arange(queries + -(-before // BLOCK) * BLOCK, dtype=torch.int32, device=device)
    last_T = index_T[:queries] + before
    first_T = torch.cat([(first_RS + index_T[: tokens : first_RS.shape[1], None]).flatten().int(), last_T[tokens:]])
    keys_T = index_T >= 0 if keys_RS is None else pad(keys_RS.flatten(), (0, len(index_T) - tokens), value=True)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last_T[query]) & (key >= first_T[query]) & keys_T[key]

    start_B, firsts, lasts = index_T[::BLOCK], first_T.view(-1, BLOCK), last_T.view(-1, BLOCK)  # Neither ever falls.
    some_BB = (start_B <= lasts[:, -1:]) & (start_B + BLOCK > firsts[:, :1])
    all_BB = (start_B + BLOCK <= lasts[:, :1]) & (start_B >= firsts[:, -1:]) & keys_T.view(-1, BLOCK).all(1)
    return BlockMask.from_kv_blocks(*_listed(some_BB & ~all_BB), *_listed(all_BB), BLOCK, sees)


def _listed(chosen_BB: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the count of chosen blocks of keys for each block of queries, and their numbers, which come first."""
    chosen = chosen_BB.int()[None, None]
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


def attend_in_blocks(inputs_TAD: Sequence[Tensor], blocks: BlockMask, scoring: Scoring) -> Tensor:
    """`inputs_TAD` is the queries, the keys and the values. All are copied, so that their strides never change."""
    sized = zip(inputs_TAD, (*blocks.shape[-2:], blocks.shape[-1]), strict=True)
    filled = (torch.cat([each, each.new_zeros(size - len(each), *each.shape[1:])]) for each, size in sized)
    return _fused()(*(each.contiguous() for each in filled), blocks, scoring)[: len(inputs_TAD[0])]


@cache
def _fused() -> Callable[..., Tensor]:
    return fuse(_attend)


def _attend(query_TAD: Tensor, key: Tensor, value: Tensor, blocks: BlockMask, scoring: Scoring) -> Tensor:
    scale, _, cap, sinks_A = scoring

    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert cap
        return (score / cap).tanh() * cap

    query, key, value = (each.transpose(0, 1)[None] for each in (query_TAD, key, value))
    wanted = AuxRequest(lse=sinks_A is not None)
    output, more = flex_attention(
        query, key, value, capped if cap else None, blocks, scale, enable_gqa=True, return_aux=wanted
    )
    if sinks_A is not None:  # A sink takes its share of the softmax, and adds no value.
        assert more.lse is not None
        output = (output * (more.lse - sinks_A[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output[0].transpose(0, 1)
