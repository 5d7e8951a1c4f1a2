"""How a rank's tokens travel to one block's group, and back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.parallel.links import Links


@dataclass(frozen=True)
class Route:
    """Gathering and scattering are each other's backward.

    Stock modules cannot take an empty tensor, so a rank that owns no token carries one row of zeros between blocks.
    That row is never gathered, so it reaches no loss and adds nothing to any gradient.
    """

    links: Links
    group: range
    counts: list[int]
    span: range  # The group's tokens in the micro-batch.
    dtype: torch.dtype  # The precision of compute, in which tokens travel.

    @property
    def owned(self) -> int:
        return self.counts[self.links.rank - self.group.start]

    def gather(self, own_NH: Tensor) -> Tensor:
        own_NH = (own_NH if self.owned else own_NH[:0]).to(self.dtype)
        return _Exchange.apply(own_NH, self, True) if len(self.group) > 1 and self.span else own_NH

    def scatter(self, partial_TH: Tensor) -> Tensor:
        own_NH = partial_TH
        if len(self.group) > 1 and self.span:
            own_NH = _Exchange.apply(partial_TH.to(self.dtype), self, False)
        return own_NH if self.owned else torch.nn.functional.pad(own_NH, (0, 0, 0, 1))

    def total(self, partial: Tensor) -> Tensor:
        """The sum of the members' small tensors, on each of them. It is its own backward."""
        return _Total.apply(partial, self)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, route: Route) -> Tensor:
        ctx.route = route
        parts = route.links.all_gather(partial.reshape(1, -1), route.group, [1] * len(route.group))
        return parts.sum(0).view_as(partial)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.route.total(grad), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, gather: bool) -> Tensor:
        ctx.route, ctx.gather = route, gather
        collective = route.links.all_gather if gather else route.links.reduce_scatter
        return collective(rows, route.group, route.counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        route = ctx.route
        collective = route.links.reduce_scatter if ctx.gather else route.links.all_gather
        return collective(grad, route.group, route.counts), None, None
