"""Carries out the transfers of one parameter. Every rank of the world calls it, for the same parameters in order."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.comm.groups import Transport, exchange
from trainer.comm.world import wire_device
from trainer.layout.ranges import Holdings, local_offset, pieces
from trainer.layout.transfers import transfers
from trainer.models.files.stored import StoredTensor
from trainer.models.lora.quantized import Packed


def _parts(before: Holdings, after: Holdings, crossing: bool, rank: int) -> Iterator[tuple[int, int, range, range]]:
    """Yields each part's giver and taker, and its spans in the old and in the new sharded dimension."""
    if not crossing:
        yield from ((source, target, span, span) for source, target, span in transfers(before, after))
    for piece, holders in pieces(before) if crossing else ():  # A rank then needs some of every old piece.
        for taker in range(len(after)) if rank in holders else [rank]:
            giver = taker if taker in holders else holders[taker % len(holders)]
            yield from ((giver, taker, piece, span) for span in after[taker])


@torch.no_grad()
def move(
    transport: Transport, source: Tensor, before: Holdings, target: Tensor, after: Holdings, dims: tuple[int, int]
) -> None:
    """Fills `target`, this rank's part of the layout `after`, from the ranks' parts of `before`. They shard `dims`."""

    @cache
    def outgoing(piece: range, span: range) -> Tensor:
        values = source.narrow(old, local_offset(before[rank], piece), len(piece))
        return (
            (values if old == new else values.narrow(new, span.start, len(span))).to(device, target.dtype).contiguous()
        )

    (old, new), rank, device = dims, dist.get_rank(), wire_device()
    sends, receives, copies = [], [], []
    for giver, taker, piece, span in _parts(before, after, old != new, rank):
        if taker == rank:
            place = target.narrow(new, local_offset(after[rank], span), len(span))
            place = place if old == new else place.narrow(old, piece.start, len(piece))
            values = outgoing(piece, span) if giver == rank else place.new_empty(place.shape, device=device)
            copies.append((place, values))
            receives += [] if giver == rank else [(giver, values)]
        elif giver == rank:
            sends.append((taker, outgoing(piece, span)))
    exchange(transport, sends, receives)
    for place, values in copies:
        place.copy_(values)


@torch.no_grad()
def take(whole: Tensor | StoredTensor | Packed, target: Tensor, held: tuple[range, ...], dim: int) -> None:
    """Fills `target` with the spans `held` of a tensor that this rank can read whole."""
    for span in held:
        target.narrow(dim, local_offset(held, span), len(span)).copy_(whole.narrow(dim, span.start, len(span)))
