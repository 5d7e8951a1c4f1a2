"""What a mixture of experts needs beyond an MLP: a shard that its kernel takes, and the router's auxiliary loss."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.blocks.fusion import fuse
from trainer.blocks.matrix import ALIGNMENT_BYTES
from trainer.comm.groups import ProcessGroups
from trainer.layout.shape import Block, Param
from trainer.models.lora.experts import require_no_adapter
from trainer.private.hf import GATE, set_experts_kernel


def fit_experts(experts: Any, block: Block, dtype: torch.dtype, fused: bool) -> None:
    """Prepares a module that runs its own forward on some channels of every expert."""
    require_no_adapter(experts, block.name)
    down = block.params[0]
    if block.expert_width * dtype.itemsize % ALIGNMENT_BYTES:
        experts.config = copy.copy(experts.config)
        set_experts_kernel(experts.config, "eager")
    elif fused and hasattr(experts, GATE):
        setattr(experts, GATE, fuse(getattr(experts, GATE)))
    stem = down.name.rpartition(".")[0]
    sharded = {p.name.rpartition(".")[2]: p for p in block.params if p.segments and p.name.rpartition(".")[0] == stem}
    experts.forward = partial(_run_experts, experts, experts.forward, sharded, dtype)


def keep_routers_exact(model: Any) -> None:
    """Routers such as DeepSeek's cast their input to fp32, which autocast would undo."""
    for module in model.modules():
        routes = hasattr(module, "routed_scaling_factor") and type(module).__name__.endswith("Router")
        if routes and all(weight.dtype == torch.float32 for weight in module.parameters()):
            module.forward = partial(_in_fp32, module.forward)


def _in_fp32(stock: Callable[..., Any], tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(tokens.device.type, enabled=False):
        return stock(tokens.float(), *args, **kwargs)


def _run_experts(
    experts: Any, stock: Callable[..., Tensor], sharded: dict[str, Param], dtype: torch.dtype, *args: Any, **kwargs: Any
) -> Tensor:
    """`sharded` starts with the output's matrix."""
    weights = {name: getattr(experts, name) for name in sharded}
    output, down = next(iter(sharded.items()))
    extra = -weights[output].shape[down.dim] % (ALIGNMENT_BYTES // dtype.itemsize)
    if extra:  # Channels of zeros add nothing.
        for name, param in sharded.items():
            sections = weights[name].unflatten(param.dim, (len(param.segments), -1))
            widths = (0, 0) * (len(param.shape) - 1 - param.dim) + (0, extra * param.segments[0].size)
            weights[name] = pad(sections, widths).flatten(param.dim, param.dim + 1)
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

    def settle(self) -> None:
        """Ends the counting. Every rank calls it at the same place, before the first take_loss()."""
        self._comm.total(self._choices_E)
        routed = (self._choices_E.sum() / self._top_k).clamp(min=1)
        self._slope_E = (self._weight * self._choices_E / routed**2).float()

    def take_loss(self) -> Tensor | None:
        """Returns this rank's share of the loss for the forward that has just ended. Its stage may have none."""
        slope_E, sums, self._sums = self._slope_E, self._sums, []
        assert slope_E is not None
        return (torch.stack(sums) * slope_E).sum() if sums else None
