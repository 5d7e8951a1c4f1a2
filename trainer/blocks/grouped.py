"""Runs a rank's experts as grouped matmuls, with no token dropped.

T counts tokens, K a token's experts, P the pairs of a token and an expert, E experts, and W an expert's channels.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from trainer.blocks.fusion import fuse
from trainer.blocks.matrix import ExpertMatrices, LowRankExperts, is_readable
from trainer.blocks.recompute import keeping_inputs
from trainer.models.lora.experts import adapter_of
from trainer.private.hf import GATE
from trainer.state.gradients import WeightGradients


class Selection:
    """Sorts the wanted pairs by their keys. Spreading and collecting are each other's backward.

    It has a spare row at the end, so that it is never empty. No sum reads that row, or any other that is not wanted, so
    a kernel may leave those unset.
    """

    def __init__(self, keys_TK: Tensor, limit: int, rows: int) -> None:
        """A key of `limit` is not wanted. `rows` is at least the number of the others."""
        keys, order = keys_TK.flatten().sort(stable=True)
        self.keys_P, self.pairs_P = pad(keys[:rows], (0, 1), value=limit), pad(order[:rows], (0, 1))
        self._tokens_P, self._spare = self.pairs_P // keys_TK.shape[1], rows
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        # An aborted all-to-all leaves garbage, with any number of keys. An index out of range would end CUDA's context.
        self._places_TK = places.view_as(keys_TK).masked_fill(keys_TK == limit, rows).clamp_(max=rows)

    def spread(self, values_TH: Tensor) -> Tensor:
        return _Spread.apply(values_TH, self, True)

    def collect(self, values_PH: Tensor) -> Tensor:
        """Sums each token's rows. Unlike index_add, it rounds once and in a fixed order."""
        return _Spread.apply(values_PH, self, False)

    def _move(self, values: Tensor, spreading: bool) -> Tensor:
        if spreading:
            return values.index_select(0, self._tokens_P)
        return embedding_bag(self._places_TK, values.detach(), mode="sum", padding_idx=self._spare)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, selection: Selection, spreading: bool) -> Tensor:
        ctx.selection, ctx.spreading = selection, spreading
        return selection._move(values, spreading)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.selection._move(grad, not ctx.spreading), None, None


@cache
def _groups_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether grouped_mm is one kernel. Elsewhere it is a loop on the host, with a matmul for each expert."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class _Enter(torch.autograd.Function):
    """It keeps the tokens, and not their copies for each expert."""

    @staticmethod
    def forward(ctx: Any, tokens_TH: Tensor, matrices: ExpertMatrices, pairs: Selection, ends_E: Tensor) -> Tensor:
        ctx.rest = matrices, pairs, ends_E
        ctx.save_for_backward(tokens_TH)
        return matrices.times(pairs.spread(tokens_TH), ends_E)

    @staticmethod
    def backward(ctx: Any, grad_PW: Tensor) -> tuple[Tensor, None, None, None]:
        (matrices, pairs, ends_E), (tokens_TH,) = ctx.rest, ctx.saved_tensors
        matrices.accumulate_each(lambda: pairs.spread(tokens_TH), grad_PW, ends_E)
        return pairs.collect(matrices.times(grad_PW, ends_E, backward=True)), None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inner_PW: Tensor, matrices: ExpertMatrices, pairs: Selection, ends_E: Tensor, again: bool
    ) -> Tensor:
        """`again` is for a recomputation, which wants only the tensors that are saved."""
        ctx.rest = matrices, pairs, ends_E
        ctx.save_for_backward(inner_PW)
        return inner_PW.new_empty(0) if again else pairs.collect(matrices.times(inner_PW, ends_E))

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> tuple[Tensor, None, None, None, None]:
        (matrices, pairs, ends_E), (inner_PW,) = ctx.rest, ctx.saved_tensors
        grad_PH = pairs.spread(grad_TH)
        matrices.accumulate_each(lambda: inner_PW, grad_PH, ends_E)
        return matrices.times(grad_PH, ends_E, backward=True), None, None, None, None


def _activate(activation: Callable[[Tensor], Tensor], products_PW: Tensor, weights_P: Tensor) -> Tensor:
    """The router's weight goes on before the output projection, so that no result of that need be kept."""
    return (activation(products_PW) * weights_P[:, None]).to(products_PW.dtype)


def _matrices(experts: Any, name: str, grads: WeightGradients) -> ExpertMatrices:
    if adapter := adapter_of(experts, name):
        return LowRankExperts(getattr(experts, name), adapter, experts.is_transposed, grads)
    return ExpertMatrices(getattr(experts, name), None, experts.is_transposed, grads)


class GroupedExperts:
    """Computes what transformers' experts interface does, for the experts `held`. Others add nothing."""

    def __init__(self, experts: Any, held: range, grads: WeightGradients, fused: bool) -> None:
        self._experts, self._held = experts, held
        self._name = "gate_up_proj" if experts.has_gate else "up_proj"
        self._first, self._last = (_matrices(experts, name, grads) for name in (self._name, "down_proj"))
        self._activation = getattr(experts, GATE) if experts.has_gate else experts.act_fn
        self._activate = fuse(_activate) if fused else _activate

    def start(
        self, tokens_TH: Tensor, chosen_TK: Tensor, weights_TK: Tensor, light: bool, count: int | None = None
    ) -> Callable[[], Tensor]:
        """Runs the input projections, and returns the rest. `count` is the pairs of the experts held, if known."""
        experts, held, dtype = self._experts, self._held, self._experts.down_proj.dtype
        here_TK = (chosen_TK >= held.start) & (chosen_TK < held.stop)
        keys_TK = torch.where(here_TK, chosen_TK - held.start, len(held))
        if count is None and is_readable(tokens_TH):
            count = int(here_TK.sum())
        elif count is None:  # To read it would be to wait, so the buffers get room for any routing.
            count = len(chosen_TK) * min(chosen_TK.shape[1], len(held))
        pairs = Selection(keys_TK, len(held), count)
        each_E = torch.arange(len(held), device=keys_TK.device)
        ends_E = torch.searchsorted(pairs.keys_P, each_E, right=True, out_int32=True)
        if not _groups_on_device(ends_E.device, dtype):  # grouped_mm would read them in each of its six calls.
            ends_E = ends_E.cpu()
        # An unset row's gradient may be NaN, and must reach neither the router nor a bias.
        weights_P = torch.where(pairs.keys_P < len(held), weights_TK.flatten().index_select(0, pairs.pairs_P), 0)
        products_PW = _Enter.apply(tokens_TH.to(dtype), self._first, pairs, ends_E)
        if experts.has_bias:
            biases = pad(getattr(experts, f"{self._name}_bias"), (0, 0, 0, 1)).float()  # Their gradient sums in fp32.
            products_PW = products_PW + biases.index_select(0, pairs.keys_P).to(dtype)
        done: list[bool] = []

        def leave(products_PW: Tensor, weights_P: Tensor) -> Tensor:
            again, done[:] = bool(done), [True]
            inner_PW = self._activate(self._activation, products_PW, weights_P)
            return _Leave.apply(inner_PW, self._last, pairs, ends_E, again)

        def finish() -> Tensor:
            sum_TH: Tensor = keeping_inputs(leave, products_PW, weights_P) if light else leave(products_PW, weights_P)
            if not experts.has_bias:
                return sum_TH
            shares_TE = weights_TK.new_zeros(len(keys_TK), len(held) + 1).scatter_add(1, keys_TK, weights_TK)[:, :-1]
            return sum_TH + shares_TE.to(dtype) @ experts.down_proj_bias[held.start : held.stop].to(dtype)

        return finish
