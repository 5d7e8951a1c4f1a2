"""An adapter's share of a projection's products, outside autograd. I counts inputs, O outputs, and R the rank."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.models.lora import Adapted
from trainer.models.weights import fork_rng, seed_device


class LowRank:
    """For one call of a block. `rows` says which of the group's tokens the tensors have."""

    def __init__(self, module: Adapted, tokens: int, dtype: torch.dtype) -> None:
        self._module, self._kept_TI = module, module.draw_kept(tokens) if module.drops else None
        self._a_RI, self._b_OR = module.lora_A.detach().to(dtype), (module.lora_B.detach() * module.factor).to(dtype)

    def _kept(self, rows: slice, inputs: Tensor) -> Tensor:
        return inputs if self._kept_TI is None else inputs * self._kept_TI[rows]

    def forward(self, rows: slice, inputs: Tensor, out: Tensor) -> None:
        out.addmm_(self._kept(rows, inputs) @ self._a_RI.T, self._b_OR.T)

    def backward(self, rows: slice, grads: Tensor, out: Tensor) -> None:
        if self._kept_TI is None:
            out.addmm_(grads @ self._b_OR, self._a_RI)
        else:
            out.add_(self._kept(rows, grads @ self._b_OR @ self._a_RI))

    def accumulate(self, rows: slice, inputs: Tensor, grads: Tensor) -> None:
        a, b, inputs = self._module.lora_A, self._module.lora_B, self._kept(rows, inputs)
        if a.grad is not None:
            a.grad.add_((grads @ self._b_OR).T @ inputs)
        if b.grad is not None:
            b.grad.add_(grads.T @ (inputs @ self._a_RI.T), alpha=self._module.factor)


@torch.compiler.disable
def draw_kept(module: Adapted, seed: Callable[[], int], tokens: int) -> Tensor:
    """It depends on the seed alone. So ranks with the same input drop the same, and the backward draws again."""
    device = module.lora_A.device
    with fork_rng(device):
        seed_device(device, seed())
        kept_TI = torch.empty(tokens, module.lora_A.shape[1], dtype=torch.bool, device=device)
        return kept_TI.bernoulli_(1 - module.lora_dropout)
