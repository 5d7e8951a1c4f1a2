"""How a rank's tokens travel to one block's group, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.layout.shards import Layout
from trainer.layout.splits.base import own_rows_first
from trainer.parallel.groups import Pending, ProcessGroups

RowWork = Callable[[slice, Tensor], None]  # Gets some of the group's rows, and a tensor that has those rows.


@dataclass(frozen=True)
class Route:
    """Gathering and scattering are each other's backward.

    Stock modules cannot take an empty tensor, so a rank that owns no token carries one row of zeros between blocks.
    That row is never gathered, so it reaches no loss and adds nothing to any gradient.
    """

    comm: ProcessGroups
    group: range
    counts: list[int]
    span: range  # The group's tokens in the micro-batch.
    dtype: torch.dtype  # The precision of compute, in which tokens travel.

    @property
    def owned(self) -> int:
        return self.counts[self.comm.rank - self.group.start]

    @property
    def own(self) -> slice:
        """This rank's rows among the group's."""
        start = sum(self.counts[: self.comm.rank - self.group.start])
        return slice(start, start + self.owned)

    def alone(self) -> "Route":
        """For a block whose module runs on this rank's own tokens, or on its row of zeros."""
        rank, rows = self.comm.rank, max(self.owned, 1)
        return Route(self.comm, range(rank, rank + 1), [rows], range(rows), self.dtype)

    def start_all_to_all(
        self, sends: list[int], receives: list[int], *tensors: Tensor, spare: int = 0
    ) -> Callable[[], tuple[Tensor, ...]]:
        """Each tensor has `spare` more rows than it sends, and each result as many more than it gets.

        Its backward is the same exchange, the other way. What runs before the wait runs beside it there too.
        """
        flight = _Flight(self, sends, receives, spare)
        ticket = _Depart.apply(flight, *tensors)
        return lambda: _Arrive.apply(flight, ticket)

    def sendable(self, own_NH: Tensor) -> Tensor:
        return (own_NH if self.owned else own_NH[:0]).to(self.dtype)

    def padded(self, own_NH: Tensor) -> Tensor:
        return own_NH if self.owned else torch.nn.functional.pad(own_NH, (0, 0, 0, 1))

    def gather(self, own_NH: Tensor) -> Tensor:
        own_NH = self.sendable(own_NH)
        return _Exchange.apply(own_NH, self, True) if len(self.group) > 1 and self.span else own_NH

    def scatter(self, partial_TH: Tensor) -> Tensor:
        own_NH = partial_TH
        if len(self.group) > 1 and self.span:
            own_NH = _Exchange.apply(partial_TH.to(self.dtype), self, False)
        return self.padded(own_NH)

    def _parts(self) -> tuple[slice | None, list[slice]]:
        """The rows to work on while an exchange runs, and the rest."""
        if len(self.group) == 1 or not own_rows_first(self.owned):
            return None, [slice(None)]
        around = slice(0, self.own.start), slice(self.own.stop, len(self.span))
        return self.own, [rows for rows in around if rows.start < rows.stop]

    def start_gather(self, own_NH: Tensor) -> Pending:
        """Outside autograd."""
        return self.comm.start_gather(own_NH, self.group, self.counts) if len(self.group) > 1 else lambda: own_NH

    def gather_into(self, use: RowWork, own_NH: Tensor) -> Tensor:
        """A gather outside autograd, which gives each row to `use` once."""
        own, rest = self._parts()
        finish = self.start_gather(own_NH)
        if own:
            use(own, own_NH)
        tokens_TH = finish()
        for rows in rest:
            use(rows, tokens_TH[rows])
        return tokens_TH

    def scatter_from(self, fill: RowWork, hidden: int, device: torch.device) -> Pending:
        """A scatter outside autograd, of the rows that `fill` writes."""
        own, rest = self._parts()
        partial_TH = torch.empty(len(self.span), hidden, dtype=self.dtype, device=device)
        for rows in rest:
            fill(rows, partial_TH[rows])
        if len(self.group) == 1:
            return lambda: partial_TH
        finish = self.comm.start_scatter(partial_TH, self.group, self.counts, own=not own)
        if not own:
            return finish
        fill(own, own_NH := partial_TH.new_empty(self.owned, hidden))
        return lambda: own_NH.add_(finish())

    def total(self, partial: Tensor) -> Tensor:
        """The sum of the members' small tensors, on each of them. It is its own backward."""
        return _Total.apply(partial, self)


def connect_all_to_all(layout: Layout, comm: ProcessGroups, device: torch.device) -> None:
    """NCCL connects two ranks at their first send, and an all-to-all is sends."""
    blocks = (block for block in layout.blocks_of(comm.rank) if layout.split(block).local)
    for group in sorted({tuple(layout.group(block, comm.rank)) for block in blocks}):
        if len(ones := [1] * len(group)) > 1:
            comm.start_all_to_all(torch.zeros(len(group), device=device), group, ones, ones)()


class _Flight:
    """An all-to-all, and then its backward."""

    def __init__(self, route: Route, sends: list[int], receives: list[int], spare: int) -> None:
        self._route, self._sizes, self._spare = route, (sends, receives), spare
        self._pending: list[Pending] = []

    def start(self, tensors: tuple[Tensor, ...], backward: bool) -> Tensor:
        """Returns an empty tensor, by which autograd knows the order."""
        route, (sends, receives) = self._route, self._sizes[:: -1 if backward else 1]
        self._pending = [route.comm.start_all_to_all(t, route.group, sends, receives, self._spare) for t in tensors]
        return torch.empty(0, device=tensors[0].device)

    def finish(self) -> tuple[Tensor, ...]:
        pending, self._pending = self._pending, []
        return tuple(finish() for finish in pending)


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, *tensors: Tensor) -> Tensor:
        ctx.flight = flight
        return flight.start(tensors, backward=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flight.finish()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, _: Tensor) -> tuple[Tensor, ...]:
        ctx.flight = flight
        return flight.finish()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, ctx.flight.start(grads, backward=True)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, route: Route) -> Tensor:
        ctx.route = route
        parts = route.comm.all_gather(partial.reshape(1, -1), route.group, [1] * len(route.group))
        return parts.sum(0).view_as(partial)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.total(grad), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, gather: bool) -> Tensor:
        ctx.route, ctx.gather = route, gather
        start = route.comm.start_gather if gather else route.comm.start_scatter
        return start(rows, route.group, route.counts)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        route = ctx.route
        start = route.comm.start_scatter if ctx.gather else route.comm.start_gather
        return start(grad, route.group, route.counts)(), None, None
