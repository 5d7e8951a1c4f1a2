"""The optimizer's step, with the clipping of the gradients."""

import torch

from trainer.private.pytorch import PRE_STEP_HOOKS, scale_each
from trainer.state.gradients import Gradients
from trainer.state.muon import MuonAdamW
from trainer.state.zero import Zero


def update(optimizer: torch.optim.Optimizer, factor: float, gradients: Gradients, zero: Zero) -> None:
    """Multiplies the gradients by `factor`, and updates the masters."""
    if factor < 1 and _scales_gradients(optimizer):
        # The fused kernel divides by this as it reads each gradient, which saves a pass over them all.
        # torch copies it to each device without a wait, which is safe only from the host.
        vars(optimizer)["grad_scale"] = torch.full((), 1 / factor, device="cpu" if zero.uploaded else zero.device)
    elif factor < 1:
        scale_each([*gradients.buffers, *zero.grads.values()], factor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)
    zero.publish()


def _scales_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass or a hook may read the gradients before the kernel does, and must find them clipped."""
    stock = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, MuonAdamW)
    return stock and not getattr(optimizer, PRE_STEP_HOOKS) and all(group["fused"] for group in optimizer.param_groups)
