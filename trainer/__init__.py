"""Trains a transformers model under a plan. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, RunError
from trainer.families import register_family
from trainer.plan import Plan, load_plan
from trainer.tables import Attention, Experts, Family, Mlp

if TYPE_CHECKING:
    from trainer.api import Trainer
    from trainer.inside.subclass import with_plan
    from trainer.state.muon import MuonAdamW

__all__ = [
    "Attention",
    "Experts",
    "Family",
    "InputError",
    "Mlp",
    "MuonAdamW",
    "Plan",
    "RunError",
    "Trainer",
    "load_plan",
    "register_family",
    "with_plan",
]


def __getattr__(name: str) -> Any:
    modules = {"Trainer": "api", "MuonAdamW": "state.muon", "with_plan": "inside.subclass"}
    if module := modules.get(name):  # Reading a plan must not need torch.
        return getattr(import_module(f"trainer.{module}"), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
