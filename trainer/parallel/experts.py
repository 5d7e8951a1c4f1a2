"""What a mixture of experts needs beyond an MLP: a shard that its kernel takes, and the router's auxiliary loss."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.families import Experts
from trainer.parallel.fusion import fuse
from trainer.parallel.groups import ProcessGroups

ALIGNMENT_BYTES = 16  # grouped_mm refuses any other width.


def fit_experts(module: Any, table: Experts, hidden: int, dtype: torch.dtype, fused: bool) -> None:
    path, _, down = table.output.rpartition(".")
    experts = module.get_submodule(path)
    if hidden * dtype.itemsize % ALIGNMENT_BYTES:
        experts.config = copy.copy(experts.config)
        experts.config._experts_implementation = "eager"
    elif fused and hasattr(experts, "_apply_gate"):
        experts._apply_gate = fuse(experts._apply_gate)
    experts.forward = partial(_run_experts, experts, experts.forward, table.inputs[0].rpartition(".")[2], down, dtype)


def _run_experts(
    experts: Any, stock: Callable[..., Tensor], gate_up: str, down: str, dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Tensor:
    weights = {name: getattr(experts, name) for name in (gate_up, down)}
    if extra := -weights[down].shape[-1] % (ALIGNMENT_BYTES // dtype.itemsize):  # Channels of zeros add nothing.
        weights[gate_up] = pad(weights[gate_up].unflatten(1, (2, -1)), (0, 0, 0, extra)).flatten(1, 2)
        weights[down] = pad(weights[down], (0, extra))
    vars(experts).update(weights)  # They hide the parameters for this call.
    try:
        return stock(*args, **kwargs)
    finally:
        for name in weights:
            del vars(experts)[name]


class Balance:
    """One step's auxiliary loss: over the experts (E), the share of choices times the mean probability.

    Both means run over every layer and the whole batch. The loss is linear in the probabilities once the choices are
    counted, so those are counted first: in the first micro-batch's forward, and in forwards of the others before it.
    """

    def __init__(self, experts: int, coefficient: float, comm: ProcessGroups, device: torch.device) -> None:
        self._weight, self._comm = experts * coefficient, comm
        self._choices_E = torch.zeros(experts, dtype=torch.float64, device=device)
        self._top_k = 1
        self._slope_E: Tensor | None = None
        self._sums: list[Tensor] = []

    def observe(self, logits_NE: Tensor, chosen_NK: Tensor, counted_N: Tensor) -> None:
        """`counted_N` is 0 for padding, and 1 for other tokens."""
        if self._slope_E is None:
            self._top_k = chosen_NK.shape[1]
            self._choices_E.index_add_(0, chosen_NK.flatten(), counted_N.double().repeat_interleave(self._top_k))
        if torch.is_grad_enabled():
            self._sums.append((logits_NE.float().softmax(-1) * counted_N[:, None]).sum(0))

    def settle(self) -> Tensor:
        """Ends the counting. Every rank calls it at the same place."""
        if self._slope_E is None:
            self._comm.total(self._choices_E)
            routed = (self._choices_E.sum() / self._top_k).clamp(min=1)
            self._slope_E = (self._weight * self._choices_E / routed**2).float()
        return self._slope_E

    def take_loss(self) -> Tensor | None:
        """This rank's share of the loss, for the micro-batch whose forward has just ended. Its stage may have none."""
        slope_E, sums, self._sums = self.settle(), self._sums, []
        return (torch.stack(sums) * slope_E).sum() if sums else None
