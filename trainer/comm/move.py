"""Carries out the transfers of one parameter. Every rank of the world calls it, for the same parameters in order."""

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.comm.groups import Transport, exchange
from trainer.layout.ranges import Holdings, local_offset, pieces
from trainer.layout.transfers import transfers
from trainer.models.files.stored import StoredTensor


class _Delivery:
    """One rank's sends and receives, which all run at once."""

    def __init__(self) -> None:
        self.sends: list[tuple[int, Tensor]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # Each place in the target, with its values.
        self._receives: list[tuple[int, Tensor]] = []

    def receive(self, giver: int, place: Tensor) -> None:
        self._receives.append((giver, values := place.new_empty(place.shape)))
        self.copies.append((place, values))

    def run(self, transport: Transport) -> None:
        exchange(transport, self.sends, self._receives)
        for place, values in self.copies:
            place.copy_(values)


@torch.no_grad()
def move(transport: Transport, source: Tensor, before: Holdings, target: Tensor, after: Holdings, dim: int) -> None:
    """Fills `target`, this rank's part of the layout `after`, from the ranks' parts of `before`."""
    rank, delivery = dist.get_rank(), _Delivery()
    outgoing: dict[range, Tensor] = {}
    for transfer in transfers(before, after):
        span = transfer.span
        if transfer.source == rank and span not in outgoing:
            outgoing[span] = source.narrow(dim, local_offset(before[rank], span), len(span)).to(target).contiguous()
        if transfer.target == rank:
            place = target.narrow(dim, local_offset(after[rank], span), len(span))
            if transfer.source == rank:
                delivery.copies.append((place, outgoing[span]))
            else:
                delivery.receive(transfer.source, place)
        elif transfer.source == rank:
            delivery.sends.append((transfer.target, outgoing[span]))
    delivery.run(transport)


@torch.no_grad()
def move_across(
    transport: Transport, source: Tensor, before: Holdings, target: Tensor, after: Holdings, dims: tuple[int, int]
) -> None:
    """Does what move() does, where the layouts may shard different dimensions, so a rank needs every old piece."""
    (old, new), rank, delivery = dims, dist.get_rank(), _Delivery()
    if old == new:
        return move(transport, source, before, target, after, old)
    for piece, holders in pieces(before):
        for taker in range(len(after)) if rank in holders else [rank]:
            giver = taker if taker in holders else holders[taker % len(holders)]
            for span in after[taker] if rank in (giver, taker) else ():
                if giver == rank:
                    values = source.narrow(old, local_offset(before[rank], piece), len(piece))
                    values = values.narrow(new, span.start, len(span)).to(target).contiguous()
                if taker != rank:
                    delivery.sends.append((taker, values))
                    continue
                place = target.narrow(new, local_offset(after[rank], span), len(span))
                place = place.narrow(old, piece.start, len(piece))
                if giver == rank:
                    delivery.copies.append((place, values))
                else:
                    delivery.receive(giver, place)
    delivery.run(transport)


@torch.no_grad()
def take(whole: Tensor | StoredTensor, target: Tensor, held: tuple[range, ...], dim: int) -> None:
    """Fills `target` with the spans `held` of a tensor that this rank can read whole."""
    for span in held:
        target.narrow(dim, local_offset(held, span), len(span)).copy_(whole.narrow(dim, span.start, len(span)))
