"""What `Trainer` refuses."""

from typing import Any

import torch
import torch.distributed as dist

from trainer.blocks.fusion import check_compiler
from trainer.blocks.projections import is_stock
from trainer.comm.world import DTYPES, Precision, has_bf16
from trainer.engine.agreement import alike
from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.models.tiers import proof_of
from trainer.plan import Plan

MEND_TABLE = "Mend the table, or write one for this code: see docs/how-to/add-a-family.md."


def check_arguments(plan: object, max_grad_norm: float | None, precision: str | None) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"plan is a {type(plan).__name__}. Pass what load_plan(path) returns.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InputError(f"max_grad_norm is {max_grad_norm}. Use a positive number, or None for no clipping.")
    if precision is not None and precision not in DTYPES:
        raise InputError(f"precision is {precision!r}. Use 'fp32' or 'bf16'.")


def agreed_dtype(precision: Precision | None, device: torch.device) -> torch.dtype:
    """That of compute. It is fp32 on every rank if any has a GPU that cannot train in bf16."""
    able = alike([has_bf16(device)], device)[0] and has_bf16(device)
    if precision == "bf16" and not able:
        raise InputError(
            "precision is 'bf16', but a rank's GPU is older than Ampere (compute capability 8.0). Use 'fp32', or "
            "leave precision out."
        )
    return DTYPES[precision or ("bf16" if able and device.type == "cuda" else "fp32")]


def check_world(plan: Plan, layout: Layout, device: torch.device, **arguments: object) -> None:
    if plan.world_size != dist.get_world_size():
        raise InputError(
            f"{plan._origin}: is for {plan.world_size} ranks, but this world has {dist.get_world_size()}. "
            f"Launch {plan.world_size}, or tune a plan for {dist.get_world_size()}."
        )
    if plan.compile:
        check_compiler(device.type, 'remove "compile" from the plan')
    mine = {"models": layout.shape, "plans": (layout.groups, layout.options, layout.step, layout.shares, layout.widths)}
    mine |= arguments
    for name, same in zip(mine, alike([repr(value) for value in mine.values()], device), strict=True):
        if not same:
            raise InputError(f"The ranks were given different {name.replace('_', ' ')}. Give every rank the same.")


def is_unproved(model_class: type, shape: ModelShape) -> bool:
    """Whether nothing has shown yet that the table fits the code: it is a registered one, or the code is the user's."""
    return not (shape.table.found or (shape.built_in and model_class.__module__.startswith("transformers.")))


def require_proved(skeleton: Any, layout: Layout) -> None:
    """Proves such a table on a shrunken copy, as an inferred one is. Every rank raises, or none."""
    shape, name = layout.shape, type(skeleton).__name__
    if not is_unproved(type(skeleton), shape) or (shape.built_in and all(map(is_stock, skeleton.modules()))):
        return
    proof = proof_of(type(skeleton), skeleton.config, shape.table)
    if not (proof.table and (found := proof.table.found)):
        raise InputError(
            f"{name} is not known to train rightly under the table of the family {shape.family!r}. "
            f"{proof.failures[-1]} {MEND_TABLE}"
        )
    options = {"stages": len(layout.stages) > 1 and not found.pipelines}
    options["chunks"] = bool(layout.having("chunks")) and not found.chunks
    if failed := [option for option, fails in options.items() if fails]:
        raise InputError(
            f"With {failed[0]}, a shrunken copy of {name} does not train the same model as one process. Use a plan "
            "without them."
        )
