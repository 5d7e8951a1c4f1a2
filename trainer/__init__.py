"""Trains a transformers model under a plan. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, RunError
from trainer.families import register_family
from trainer.plan import Plan, load_plan
from trainer.tables import Attention, Experts, Family, Mlp

if TYPE_CHECKING:
    from trainer.api import Trainer

__all__ = [
    "Attention",
    "Experts",
    "Family",
    "InputError",
    "Mlp",
    "Plan",
    "RunError",
    "Trainer",
    "load_plan",
    "register_family",
]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # Imported late, so that reading a plan does not import torch.
        from trainer.api import Trainer

        return Trainer
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
