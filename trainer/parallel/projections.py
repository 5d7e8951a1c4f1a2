"""A block's first and last matrix products, which run beside its exchanges (W is a shard's width).

A rank multiplies the tokens that it has while the rest are on their way in, and again while the first results are on
their way out. In the backward, the weights' gradients fill those waits too, and go straight into their buckets.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.models.lora import ADAPTED, Adapted
from trainer.parallel.chunks import Chunks
from trainer.parallel.gradients import WeightGradients
from trainer.parallel.low_rank import LowRank
from trainer.parallel.route import Route


def is_stock(module: nn.Module) -> bool:
    """Whether its forward is torch's or transformers' own, and not a subclass's or a patch."""
    homes = []
    function: object = module.forward
    while function:  # transformers wraps the forward of a layer's subclass in a function of its own.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.startswith("kernels."):  # That package's decorator hides the forward, so its class must be stock.
            home = next(kind for kind in type(module).__mro__ if "forward" in vars(kind)).__module__
        homes.append(home)
        function = getattr(function, "__wrapped__", None)
    return all(home.startswith(("torch.nn.", "transformers.")) for home in homes) and "forward" not in vars(module)


def is_untouched(module: nn.Module) -> bool:
    """Whether it is stock, and no hook sees what goes in or out."""
    return is_stock(module) and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in kinds)


def is_plain(module: nn.Module) -> bool:
    """Whether a product with its weight, and with its adapter, is all that the module does."""
    if type(module) in ADAPTED.values():
        return "forward" not in vars(module) and not _is_hooked(module)
    return type(module) in (nn.Linear, Conv1D) and is_untouched(module)


class Handover(nn.Module):
    """Stands in for an input projection of a stock module, and gives it the product that is already made."""

    product: Tensor | None = None

    def forward(self, _: Tensor) -> Tensor | None:
        return self.product


class Projection:
    def __init__(self, module: Any, weight_grads: WeightGradients) -> None:
        self.weight, self._weight_grads = module.weight, weight_grads
        self.bias = module.bias if isinstance(module.bias, nn.Parameter) else None
        self._outputs_first = isinstance(module, nn.Linear)
        self.adapted = module if isinstance(module, Adapted) else None

    def low_rank(self, route: Route) -> LowRank | None:
        return LowRank(self.adapted, len(route.span), route.dtype) if self.adapted else None

    @property
    def matrix(self) -> Tensor:
        """Inputs by outputs."""
        weight = self.weight.detach()
        return weight.T if self._outputs_first else weight

    def accumulate(self, inputs: Tensor, grads: Tensor) -> None:
        self._weight_grads.add(self.weight, *((grads.T, inputs) if self._outputs_first else (inputs.T, grads)))
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad.add_(grads.sum(0, dtype=self.bias.dtype))


class GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own_NH: Tensor, route: Route, projections: Sequence[Projection], regather: bool, again: bool
    ) -> tuple[Tensor, ...]:
        """With `regather` it keeps only its own tokens, and so a recomputation (`again`) has nothing more to do."""
        ctx.route, ctx.projections, ctx.regather = route, projections, regather
        if regather and again:
            ctx.save_for_backward(own_NH)
            return tuple(own_NH.new_empty(0) for _ in projections)
        matrices_HW = [projection.matrix for projection in projections]
        outputs_TW = [own_NH.new_empty(len(route.span), matrix.shape[1]) for matrix in matrices_HW]
        adapters = [projection.low_rank(route) for projection in projections]

        def project(rows: slice, tokens: Tensor) -> None:
            for projection, matrix, adapter, output in zip(projections, matrices_HW, adapters, outputs_TW, strict=True):
                if projection.bias is None:
                    torch.mm(tokens, matrix, out=output[rows])
                else:
                    torch.addmm(projection.bias.to(route.dtype), tokens, matrix, out=output[rows])
                if adapter:
                    adapter.forward(rows, tokens, output[rows])

        gathered = Chunks(route).gather_into(project, own_NH, keep=not regather)
        ctx.save_for_backward(*([own_NH] if regather else gathered))
        return tuple(outputs_TW)

    @staticmethod
    def backward(ctx: Any, *grads_TW: Tensor) -> tuple[Tensor, None, None, None, None]:
        kept, chunks = ctx.saved_tensors, Chunks(ctx.route)
        gathered = chunks.start_gather(kept[0]) if ctx.regather else kept  # Beside the input's gradient.
        matrices_HW = [projection.matrix for projection in ctx.projections]
        adapters = [projection.low_rank(ctx.route) for projection in ctx.projections]

        def project_back(rows: slice, out: Tensor) -> None:
            for index, (grad, matrix, adapter) in enumerate(zip(grads_TW, matrices_HW, adapters, strict=True)):
                out.addmm_(grad[rows], matrix.T, beta=min(index, 1))
                if adapter:
                    adapter.backward(rows, grad[rows], out)

        finish = chunks.scatter_from(project_back, kept[0].shape[1], kept[0].device, backward=True)
        for rows, tokens in chunks.runs(gathered):
            for projection, adapter, grad in zip(ctx.projections, adapters, grads_TW, strict=True):
                projection.accumulate(tokens, grad[rows])
                if adapter:
                    adapter.accumulate(rows, tokens, grad[rows])
        return finish(), None, None, None, None


class ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner_TW: Tensor, route: Route, projection: Projection, again: bool) -> Tensor:
        """`again` is for a recomputation, which wants only the tensors that are saved."""
        ctx.route, ctx.projection, ctx.size = route, projection, inner_TW.shape
        ctx.save_for_backward(inner_TW)
        if again:
            return inner_TW.new_empty(0)
        matrix_WH, adapter = projection.matrix, projection.low_rank(route)

        def project(rows: slice, out: Tensor) -> None:
            torch.mm(inner_TW[rows], matrix_WH, out=out)
            if adapter:
                adapter.forward(rows, inner_TW[rows], out)

        return Chunks(route).scatter_from(project, matrix_WH.shape[1], inner_TW.device)()

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor, None, None, None]:
        saved = cache(lambda: ctx.saved_tensors)  # This may recompute the block, so the gather starts first.
        grad_TW, matrix_WH = grad_NH.new_empty(ctx.size), ctx.projection.matrix
        adapter = ctx.projection.low_rank(ctx.route)

        def project_back(rows: slice, grads: Tensor) -> None:
            (inner_TW,) = saved()
            torch.mm(grads, matrix_WH.T, out=grad_TW[rows])
            ctx.projection.accumulate(inner_TW[rows], grads)
            if adapter:
                adapter.backward(rows, grads, grad_TW[rows])
                adapter.accumulate(rows, inner_TW[rows], grads)

        Chunks(ctx.route).gather_into(project_back, grad_NH, backward=True)
        return grad_TW, None, None, None
