"""Finds the fastest plan by real trials. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.commands.verify.command import verify
    from autotune.tuner.tune import tune

__all__ = ["tune", "verify"]


def __getattr__(name: str) -> Any:
    if module := {"tune": "tuner.tune", "verify": "commands.verify.command"}.get(name):  # --help must not need torch.
        return getattr(import_module(f"autotune.{module}"), name)
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
