"""Finds the fastest plan by real trials. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.tuner import tune
    from autotune.verification import verify

__all__ = ["tune", "verify"]


def __getattr__(name: str) -> Any:
    if module := {"tune": "tuner", "verify": "verification"}.get(name):
        return getattr(import_module(f"autotune.{module}"), name)  # Late, so that --help does not import torch.
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
