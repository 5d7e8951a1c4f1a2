"""An adapter's share of a projection's products, outside autograd. I counts inputs, O outputs, and R the rank."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from trainer.comm.chunks import Chunks
from trainer.comm.route import cast
from trainer.models.lora.projections import Adapted
from trainer.models.weights import fork_rng, seed_device
from trainer.state.gradients import add_product


class LowRank:
    """For one call of a block. `rows` says which of the group's tokens the tensors have, as for a RowWork."""

    def __init__(self, module: Adapted, chunks: Chunks) -> None:
        route, self._a, self._b, self._factor = chunks.route, module.lora_A, module.lora_B, module.factor
        self._kept_TI = chunks.for_work(module.draw_kept(len(route.span))) if module.drops else None
        self._a_RI, self._b_OR = cast(self._a, route.dtype), cast(self._b, route.dtype)
        self._low_grads: dict[tuple[int, int], Tensor] = {}  # From backward(), for accumulate() on the same rows.

    def _kept(self, rows: slice, inputs: Tensor) -> Tensor:
        return inputs if self._kept_TI is None else inputs * self._kept_TI[rows]

    def forward(self, rows: slice, inputs: Tensor, out: Tensor) -> None:
        out.addmm_(linear(self._kept(rows, inputs), self._a_RI), self._b_OR.t(), alpha=self._factor)

    def backward(self, rows: slice, grads: Tensor, out: Tensor) -> None:
        self._low_grads[rows.start, rows.stop] = low = torch.mm(grads, self._b_OR)
        if self._kept_TI is None:
            out.addmm_(low, self._a_RI, alpha=self._factor)
        else:
            out.add_(self._kept(rows, torch.mm(low, self._a_RI)), alpha=self._factor)

    def accumulate(self, rows: slice, inputs: Tensor, grads: Tensor) -> None:
        inputs, low = self._kept(rows, inputs), self._low_grads.pop((rows.start, rows.stop), None)
        if self._a.grad is not None:
            low = torch.mm(grads, self._b_OR) if low is None else low
            add_product(self._a.grad, low.t(), inputs, factor=self._factor)
        if self._b.grad is not None:
            add_product(self._b.grad, grads.t(), linear(inputs, self._a_RI), factor=self._factor)


@torch.compiler.disable
def draw_kept(module: Adapted, seed: Callable[[], int], tokens: int) -> Tensor:
    """It depends on the seed alone. So ranks with the same input drop the same, and the backward draws again."""
    device = module.lora_A.device
    with fork_rng(device):
        seed_device(device, seed())
        kept_TI = torch.empty(tokens, module.lora_A.shape[1], dtype=torch.bool, device=device)
        return kept_TI.bernoulli_(1 - module.lora_dropout)
