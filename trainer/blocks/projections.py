"""A block's first and last matrix products, which run beside its exchanges (W is a shard's width).

A rank multiplies the tokens that it has while the rest are on their way in, and again while the first results are on
their way out. In the backward, the weights' gradients fill those waits too, and go straight into their buckets.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.blocks.matrix import LowRank, Matrix
from trainer.comm.chunks import Chunks, rows_at
from trainer.models.lora.projections import ADAPTED, Adapted
from trainer.models.weights import fork_rng, seed_device
from trainer.private.pytorch import GLOBAL_MODULE_HOOKS, MODULE_HOOKS
from trainer.state.gradients import WeightGradients


def is_stock(module: nn.Module) -> bool:
    """Says whether its forward is torch's or transformers' own, and not a subclass's or a patch."""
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
    """Says whether it is stock, and no hook sees what goes in or out."""
    return is_stock(module) and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    return any(GLOBAL_MODULE_HOOKS) or any(getattr(module, kind) for kind in MODULE_HOOKS)


def is_plain(module: nn.Module) -> bool:
    """Says whether a product with its weight, and with its adapter, is all that the module does."""
    if type(module) in ADAPTED.values():
        return "forward" not in vars(module) and not _is_hooked(module)
    return type(module) in (nn.Linear, Conv1D) and is_untouched(module)


@torch.compiler.disable
def draw_kept(module: Adapted, seed: Callable[[], int], tokens: int) -> Tensor:
    """Draws an adapter's dropout from the seed alone, so that the backward and ranks with the same input agree."""
    device = module.lora_A.device
    with fork_rng(device):
        seed_device(device, seed())
        kept_TI = torch.empty(tokens, module.lora_A.shape[1], dtype=torch.bool, device=device)
        return kept_TI.bernoulli_(1 - module.lora_dropout)


class Handover(nn.Module):
    """Stands in for an input projection of a stock module, and gives it the product that is already made."""

    product: Tensor | None = None

    def forward(self, _: Tensor) -> Tensor | None:
        return self.product


class Projection(Matrix):
    """With `mixing`, its block mixes tokens, so the module between the projections needs them in the group's order."""

    def __init__(self, module: Any, weight_grads: WeightGradients, mixing: bool) -> None:
        bias = module.bias if isinstance(module.bias, nn.Parameter) else None
        super().__init__(module.weight, bias, not isinstance(module, nn.Linear), weight_grads)
        self._adapted, self._mixing = module if isinstance(module, Adapted) else None, mixing

    def for_call(self, chunks: Chunks) -> Matrix | LowRank:
        if not (adapted := self._adapted):
            return self
        kept_TI = chunks.for_work(adapted.draw_kept(len(chunks.route.span))) if adapted.drops else None
        return LowRank(self, adapted, kept_TI, chunks.route.dtype)

    def for_work(self, chunks: Chunks, values_TW: Tensor) -> Tensor:
        return chunks.for_work(values_TW) if self._mixing else values_TW

    def from_work(self, chunks: Chunks, values_TW: Tensor) -> Tensor:
        return chunks.from_work(values_TW) if self._mixing else values_TW


class GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        own_NH: Tensor,
        chunks: Chunks,
        projections: Sequence[Projection],
        rows: int,
        regather: bool,
        again: bool,
    ) -> tuple[Tensor, ...]:
        """Returns each product in so many `rows`.

        With `regather` it keeps only its own tokens, and so a recomputation (`again`) has nothing more to do.
        """
        ctx.chunks, ctx.projections, ctx.regather = chunks, projections, regather
        if regather and again:
            ctx.save_for_backward(own_NH)
            return tuple(own_NH.new_empty(0) for _ in projections)
        outputs_TW = [own_NH.new_empty(len(chunks.route.span), each.outputs) for each in projections]
        matrices = [projection.for_call(chunks) for projection in projections]
        biases = [None if each.bias is None else each.bias.to(own_NH.dtype) for each in projections]

        def project(rows: slice, tokens: Tensor) -> None:
            for matrix, bias, output in zip(matrices, biases, outputs_TW, strict=True):
                matrix.forward(rows, tokens, rows_at(output, rows), bias)

        gathered = chunks.gather_into(project, own_NH, keep=not regather)
        ctx.save_for_backward(*([own_NH] if regather else gathered))
        products = (each.from_work(chunks, output) for each, output in zip(projections, outputs_TW, strict=True))
        # In place, since a module could not change a view that was made here.
        return tuple(each.resize_(rows, each.shape[0] // rows, each.shape[1]) for each in products)

    @staticmethod
    def backward(ctx: Any, *in_rows: Tensor) -> tuple[Tensor, None, None, None, None, None]:
        kept, chunks = ctx.saved_tensors, ctx.chunks
        gathered = chunks.start_gather(kept[0]) if ctx.regather else kept  # It runs beside the input's gradient.
        pairs = zip(ctx.projections, in_rows, strict=True)
        parts = [(each.for_call(chunks), each.for_work(chunks, grad.flatten(0, 1))) for each, grad in pairs]

        def project_back(rows: slice, out: Tensor) -> None:
            for index, (matrix, grad_TW) in enumerate(parts):
                matrix.backward(rows, rows_at(grad_TW, rows), out, index > 0)

        finish = chunks.scatter_from(project_back, kept[0].shape[1], backward=True)
        for rows, tokens in chunks.runs(gathered):
            for matrix, grad_TW in parts:
                matrix.accumulate(rows, tokens, rows_at(grad_TW, rows))
        return finish(), None, None, None, None, None


class ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_rows: Tensor, chunks: Chunks, projection: Projection, again: bool) -> Tensor:
        """`again` is for a recomputation, which wants only the tensors that are saved."""
        ctx.chunks, ctx.projection, ctx.size = chunks, projection, in_rows.shape
        ctx.save_for_backward(in_rows)
        if again:
            return in_rows.new_empty(0)
        inner_TW, matrix = projection.for_work(chunks, in_rows.flatten(0, -2)), projection.for_call(chunks)

        def project(rows: slice, out: Tensor) -> None:
            matrix.forward(rows, rows_at(inner_TW, rows), out)

        return chunks.scatter_from(project, projection.outputs)()

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor, None, None, None]:
        chunks, projection, saved = ctx.chunks, ctx.projection, list[Tensor]()
        grad_TW, matrix = grad_NH.new_empty(len(chunks.route.span), ctx.size[-1]), projection.for_call(chunks)

        def project_back(rows: slice, grads: Tensor) -> None:
            if not saved:  # This may recompute the block, so the gather starts first.
                saved.append(projection.for_work(chunks, ctx.saved_tensors[0].flatten(0, -2)))
            matrix.backward(rows, grads, rows_at(grad_TW, rows))
            matrix.accumulate(rows, rows_at(saved[0], rows), grads)

        chunks.gather_into(project_back, grad_NH, backward=True)
        return projection.from_work(chunks, grad_TW).resize_(ctx.size), None, None, None
