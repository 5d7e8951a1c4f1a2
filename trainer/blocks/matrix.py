"""Every matmul that the trainer makes on a weight, outside autograd.

T counts tokens, I inputs, O outputs, E experts, R an adapter's rank, and V a head's rows.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from trainer.comm.route import cast
from trainer.models.lora.experts import ExpertAdapter
from trainer.models.lora.projections import Adapted
from trainer.state.gradients import WeightGradients

ALIGNMENT_BYTES = 16  # grouped_mm refuses any other width, and cuBLAS's fast kernels need it too.
ALIGNED_ROWS = ALIGNMENT_BYTES // torch.bfloat16.itemsize
READABLE = ("cpu",)  # On these devices the host can read a count without waiting.


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False, factor: float = 1) -> None:
    """Adds a product in the precision of compute to a gradient in fp32."""
    if left.dtype is torch.float32:
        total.addmm_(left, right, beta=int(not overwrite), alpha=factor)
    elif left.is_cuda:  # cuBLAS adds its fp32 accumulators to the gradient, with no rounding to bf16 between.
        torch.addmm(total, left, right, torch.float32, beta=int(not overwrite), alpha=factor, out=total)
    else:
        (total.zero_() if overwrite else total).add_(left @ right, alpha=factor)


class Matrix:
    """A shard of a weight, with its three matmuls. `rows` says which of the group's tokens they get, for an adapter."""

    def __init__(self, weight: Tensor, bias: Tensor | None, inputs_first: bool, grads: WeightGradients) -> None:
        self.weight, self.bias, self.grads, self._inputs_first = weight, bias, grads, inputs_first
        grads.weights.add(weight)

    @cached_property
    def _views(self) -> tuple[Tensor, Tensor]:
        """ZeRO frees and refills a weight's memory in place, so these stay good."""
        weight = self.weight.detach()
        return (weight, weight.mT) if self._inputs_first else (weight.mT, weight)

    def operand(self, backward: bool = False) -> Tensor:
        """Returns the values as the right side of a product: inputs by outputs, or the reverse for a backward."""
        return self._views[backward]

    @cached_property
    def outputs(self) -> int:
        return self.weight.shape[-1 if self._inputs_first else -2]

    def forward(self, rows: slice, inputs: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """The caller casts the `bias`, once for all of its calls."""
        if bias is None:
            torch.mm(inputs, self.operand(), out=out)
        else:
            torch.addmm(bias, inputs, self.operand(), out=out)

    def backward(self, rows: slice, grads: Tensor, out: Tensor, add: bool = False) -> None:
        out.addmm_(grads, self.operand(True), beta=int(add))

    def accumulate(self, rows: slice, inputs: Tensor, grads: Tensor) -> None:
        """Adds to the gradients of the weight and of the bias."""

        def add() -> None:
            total, first = self.grads.target(self.weight)
            add_product(total, *((inputs.t(), grads) if self._inputs_first else (grads.t(), inputs)), first)

        if self.weight.requires_grad:
            self.grads.submit(add)
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad.add_(grads.sum(0, dtype=self.bias.dtype))


class LowRank:
    """A matrix with its LoRA adapter, for one call of a block. `kept_TI` is the mask of the adapter's dropout."""

    def __init__(self, matrix: Matrix, module: Adapted, kept_TI: Tensor | None, dtype: torch.dtype) -> None:
        self._matrix, self._kept_TI = matrix, kept_TI
        self._a, self._b, self._factor = module.lora_A, module.lora_B, module.factor
        self._a_RI, self._b_OR = cast(self._a, dtype), cast(self._b, dtype)
        self._low_grads: dict[tuple[int, int], Tensor] = {}  # backward() leaves these for accumulate().

    def _kept(self, rows: slice, inputs: Tensor) -> Tensor:
        return inputs if self._kept_TI is None else inputs * self._kept_TI[rows]

    def forward(self, rows: slice, inputs: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        self._matrix.forward(rows, inputs, out, bias)
        out.addmm_(linear(self._kept(rows, inputs), self._a_RI), self._b_OR.t(), alpha=self._factor)

    def backward(self, rows: slice, grads: Tensor, out: Tensor, add: bool = False) -> None:
        self._matrix.backward(rows, grads, out, add)
        self._low_grads[rows.start, rows.stop] = low = torch.mm(grads, self._b_OR)
        if self._kept_TI is None:
            out.addmm_(low, self._a_RI, alpha=self._factor)
        else:
            out.add_(self._kept(rows, torch.mm(low, self._a_RI)), alpha=self._factor)

    def accumulate(self, rows: slice, inputs: Tensor, grads: Tensor) -> None:
        self._matrix.accumulate(rows, inputs, grads)
        inputs, low = self._kept(rows, inputs), self._low_grads.pop((rows.start, rows.stop), None)
        if self._a.grad is not None:
            low = torch.mm(grads, self._b_OR) if low is None else low
            add_product(self._a.grad, low.t(), inputs, factor=self._factor)
        if self._b.grad is not None:
            add_product(self._b.grad, grads.t(), linear(inputs, self._a_RI), factor=self._factor)


class AlignedHead:
    """The head's matrix, for one chunk of the loss, with logits whose rows are aligned.

    A vocabulary such as GPT-2's 50,257 would keep them from cuBLAS's fast kernels, so they get up to seven more
    columns, of zeros. Only the weight's last few rows are copied and padded, and the others are used where they lie.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, weight_VI, rows = matrix, matrix.operand(backward=True), matrix.outputs
        body, self._columns = rows - rows % ALIGNED_ROWS, rows + -rows % ALIGNED_ROWS
        self._parts = [(slice(0, body), weight_VI[:body])] if body else []  # Each has its columns of the logits.
        if body < rows:
            self._parts.append((slice(body, self._columns), pad(weight_VI[body:], (0, 0, 0, self._columns - rows))))

    def logits(self, hidden_TI: Tensor) -> Tensor:
        logits_TV, bias_V = hidden_TI.new_empty(len(hidden_TI), self._columns), self._matrix.bias
        if bias_V is not None:
            logits_TV.copy_(pad(bias_V, (0, self._columns - len(bias_V))))
        for columns, part in self._parts:
            logits_TV[:, columns].addmm_(hidden_TI, part.T, beta=int(bias_V is not None))
        return logits_TV

    def backward(self, grad_TV: Tensor, out_TI: Tensor) -> Tensor:
        for index, (columns, part) in enumerate(self._parts):
            out_TI.addmm_(grad_TV[:, columns], part, beta=index)
        return out_TI

    def accumulate(self, hidden_TI: Tensor, grad_TV: Tensor) -> None:
        matrix, rows = self._matrix, self._matrix.outputs
        if matrix.bias is not None and matrix.bias.grad is not None:
            matrix.bias.grad += grad_TV[:, :rows].sum(0, dtype=torch.float32)
        if not matrix.weight.requires_grad:
            return
        total_VI, first = matrix.grads.target(matrix.weight)
        for columns, part in self._parts:
            if columns.stop <= rows:
                add_product(total_VI[columns], grad_TV[:, columns].T, hidden_TI, first)
                continue
            add_product(padded := total_VI.new_empty(part.shape), grad_TV[:, columns].T, hidden_TI, overwrite=True)
            (total_VI[columns].copy_ if first else total_VI[columns].add_)(padded[: rows - columns.start])


class ExpertMatrices(Matrix):
    """One projection of every expert that the rank holds. With `ends_E` on the host, each expert takes a matmul."""

    def times(self, rows: Tensor, ends_E: Tensor, backward: bool = False) -> Tensor:
        return _times_each(rows, self.operand(backward), ends_E)

    def accumulate_each(self, inputs: Callable[[], Tensor], grads: Tensor, ends_E: Tensor) -> None:
        def add() -> None:
            left, right = (inputs(), grads)[:: 1 if self._inputs_first else -1]
            _add_each(*self.grads.target(self.weight), left, right, ends_E)

        if self.weight.requires_grad:
            self.grads.submit(add)


class LowRankExperts(ExpertMatrices):
    """The same with a LoRA adapter for each expert. The sum of a matrix and its adapter is never made."""

    def __init__(self, weight: Tensor, adapter: ExpertAdapter, inputs_first: bool, grads: WeightGradients) -> None:
        super().__init__(weight, None, inputs_first, grads)
        self._a, self._b, self._scale = adapter.lora_A, adapter.lora_B, adapter.lora_scale

    def _low(self, rows: Tensor, ends_E: Tensor, backward: bool) -> Tensor:
        factor = self._b.detach() if backward else self._a.detach().mT
        return _times_each(rows, cast(factor, rows.dtype), ends_E) * self._scale

    def times(self, rows: Tensor, ends_E: Tensor, backward: bool = False) -> Tensor:
        factor = cast(self._a.detach() if backward else self._b.detach().mT, rows.dtype)
        return (
            super().times(rows, ends_E, backward).add_(_times_each(self._low(rows, ends_E, backward), factor, ends_E))
        )

    def accumulate_each(self, inputs: Callable[[], Tensor], grads: Tensor, ends_E: Tensor) -> None:
        rows = inputs()
        super().accumulate_each(lambda: rows, grads, ends_E)
        if self._a.grad is not None:
            _add_each(self._a.grad, False, self._low(grads, ends_E, backward=True), rows, ends_E)
        if self._b.grad is not None:
            _add_each(self._b.grad, False, grads, self._low(rows, ends_E, backward=False), ends_E)


def _times_each(rows: Tensor, matrices: Tensor, ends_E: Tensor) -> Tensor:
    if ends_E.device == rows.device:
        return _grouped(rows.contiguous(), matrices, ends_E)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, own, place in zip(matrices, _by_expert(rows, ends_E), _by_expert(out, ends_E), strict=True):
        if own.shape[0]:
            torch.mm(own, matrix, out=place)
    return out


def _add_each(total: Tensor, overwrite: bool, left: Tensor, right: Tensor, ends_E: Tensor) -> None:
    """Adds to each expert's gradient the product of its rows of `left`, transposed, and of `right`."""
    left, right = left.contiguous(), right.contiguous()
    if ends_E.device == left.device and not (is_readable(left) and left.dtype == torch.float32):
        (total.copy_ if overwrite else total.add_)(_grouped(left, right, ends_E))
        return
    for own, lefts, rights in zip(total, _by_expert(left.T, ends_E, 1), _by_expert(right, ends_E), strict=True):
        add_product(own, lefts, rights, overwrite)


def is_readable(tensor: Tensor) -> bool:
    return tensor.device.type in READABLE


def _grouped(left: Tensor, right: Tensor, ends_E: Tensor) -> Tensor:
    """Runs grouped_mm at any widths. A 2-D `right` is for a weight's gradient, and the sum is then over the rows."""
    inner, outer = (-each.shape[-1] % (ALIGNMENT_BYTES // left.element_size()) for each in (left, right))
    padded = (pad(left, (0, inner)), pad(right, (0, outer, 0, inner * (right.ndim == 3)))) if inner or outer else ()
    first, second = padded or (left, right)
    if right.ndim == 3:
        return grouped_mm(first, second, offs=ends_E)[:, : right.shape[2]]
    return grouped_mm(first.T, second, offs=ends_E)[:, : left.shape[1], : right.shape[1]]


def _by_expert(pairs: Tensor, ends_E: Tensor, dim: int = 0) -> Sequence[Tensor]:
    sizes = [stop - start for start, stop in pairwise([0, *ends_E.tolist(), pairs.shape[dim]])]
    return pairs.split_with_sizes(sizes, dim)[:-1]
