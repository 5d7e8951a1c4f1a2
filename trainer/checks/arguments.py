"""Refuses the arguments that `Trainer` cannot train with."""

from typing import Any

from trainer.blocks.projections import is_stock
from trainer.comm.world import DTYPES
from trainer.engine.start import ModelObject
from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.models.source import ModelSource
from trainer.models.tiers import proof_of
from trainer.plan import Plan

MEND_TABLE = "Mend the table, or write one for this code: see docs/reference/families.md."


def check_arguments(plan: object, max_grad_norm: float | None, precision: str | None) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"plan is a {type(plan).__name__}. Pass what load_plan(path) returns.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InputError(f"max_grad_norm is {max_grad_norm}. Use a positive number, or None for no clipping.")
    if precision is not None and precision not in DTYPES:
        raise InputError(f"precision is {precision!r}. Use 'fp32' or 'bf16'.")


def check_trainable(source: ModelSource | ModelObject, plan: Plan) -> None:
    if isinstance(source, ModelObject) and plan.lora and not source.shape.adapters:
        raise InputError(f"{plan.origin}: is for LoRA, but the model has no adapter. Pass a peft model.")
    if not source.shape.trained_elements:
        raise InputError("Every parameter of the model is frozen, so there is nothing to train.")


def is_unproved(model_class: type, shape: ModelShape) -> bool:
    """Nothing has shown yet that a table fits the code if it is a registered one, or if the code is the user's."""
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
