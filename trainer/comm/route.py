"""How a rank's tokens travel to one block's group, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.comm.groups import Pending, ProcessGroups
from trainer.layout.documents.step import exchanging_pools
from trainer.layout.shards import Layout

Launch = Callable[[Tensor], Pending]


@dataclass(frozen=True)
class Route:
    """The launch methods and total() run under autograd, where gathering and scattering are each other's backward.

    Stock modules cannot take an empty tensor, so a rank that owns no token carries one row of zeros between blocks.
    That row is never gathered, so it reaches no loss and adds nothing to any gradient.
    """

    comm: ProcessGroups
    group: range
    counts: list[int]
    span: range  # The group's tokens in the micro-batch.
    dtype: torch.dtype  # The precision of compute, in which tokens travel.
    chunks: int = 1  # For those who run an exchange in chunks. The methods here send all tokens at once.

    @cached_property
    def exchanges(self) -> bool:
        return len(self.group) > 1 and bool(self.span)

    @cached_property
    def owned(self) -> int:
        return self.counts[self.comm.rank - self.group.start]

    @cached_property
    def own(self) -> slice:
        """These are this rank's rows among the group's."""
        start = sum(self.counts[: self.comm.rank - self.group.start])
        return slice(start, start + self.owned)

    def alone(self) -> "Route":
        """Returns the route of a block whose module runs on this rank's own tokens, or on its row of zeros."""
        rank, rows = self.comm.rank, max(self.owned, 1)
        return Route(self.comm, range(rank, rank + 1), [rows], range(rows), self.dtype)

    def launch_all_to_all(
        self, sends: list[int], receives: list[int], *tensors: Tensor, spares: tuple[int, int] = (0, 0)
    ) -> Callable[[], tuple[Tensor, ...]]:
        """`spares` counts the rows that each tensor has past those it sends, and each result past those it gets."""
        return launch(
            lambda rows: self.comm.start_all_to_all(rows, self.group, sends, receives, spares[1]),
            lambda rows: self.comm.start_all_to_all(rows, self.group, receives, sends, spares[0]),
            *tensors,
        )

    def launch_gather(self, own_NH: Tensor) -> Pending:
        arrive = launch(self.start_gather, self.start_scatter, own_NH)
        return lambda: arrive()[0]

    def launch_scatter(self, partial_TH: Tensor) -> Pending:
        arrive = launch(self.start_scatter, self.start_gather, partial_TH)
        return lambda: arrive()[0]

    def sendable(self, own_NH: Tensor) -> Tensor:
        return cast(own_NH if self.owned else own_NH[:0], self.dtype)

    def padded(self, own_NH: Tensor) -> Tensor:
        return own_NH if self.owned else torch.nn.functional.pad(own_NH, (0, 0, 0, 1))

    def gather(self, own_NH: Tensor) -> Tensor:
        return self.start_gather(self.sendable(own_NH))()

    def start_gather(self, own_NH: Tensor) -> Pending:
        return self.comm.start_gather(own_NH, self.group, self.counts) if self.exchanges else lambda: own_NH

    def start_scatter(self, partial_TH: Tensor, own: bool = True) -> Pending:
        if not self.exchanges:
            return lambda: partial_TH
        return self.comm.start_scatter(partial_TH, self.group, self.counts, own=own)

    def total(self, values: Tensor) -> Tensor:
        """Sums the members' small tensors, on each of them. It is its own backward."""
        return _Total.apply(values, self)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to() takes the host a microsecond to find that it has nothing to do."""
    return values if values.dtype is dtype else values.to(dtype)


def connect_all_to_all(layout: Layout, comm: ProcessGroups, device: torch.device) -> None:
    """NCCL connects two ranks at their first send, and an all-to-all is sends."""
    blocks = (block for block in layout.blocks_of(comm.rank) if layout.split(block).local)
    pools = {tuple(pool) for pool in exchanging_pools(layout) if comm.rank in pool and comm.native}
    for group in sorted({tuple(layout.group(block, comm.rank)) for block in blocks} | pools):
        if len(ones := [1] * len(group)) > 1:
            comm.start_all_to_all(torch.zeros(len(group), device=device), group, ones, ones)()


def launch(there: Launch, back: Launch, *tensors: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Starts an exchange whose backward is `back`. What runs between its launch and its wait overlaps `back` too."""
    flight = _Flight(there, back)
    ticket = _Depart.apply(flight, *tensors)
    return lambda: _Arrive.apply(flight, ticket)


class _Flight:
    def __init__(self, there: Launch, back: Launch) -> None:
        self._there, self._back = there, back
        self._pending: list[Pending] = []

    def start(self, tensors: tuple[Tensor, ...], backward: bool) -> Tensor:
        """Returns an empty tensor, by which autograd knows the order."""
        self._pending = list(map(self._back if backward else self._there, tensors))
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
    def forward(ctx: Any, values: Tensor, route: Route) -> Tensor:
        ctx.route = route
        parts = route.comm.all_gather(values.reshape(1, -1), route.group, [1] * len(route.group))
        return parts.sum(0).view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.total(grad), None
