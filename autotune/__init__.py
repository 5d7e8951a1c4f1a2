"""Finds the fastest plan by real trials. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.commands.run.command import tune
    from autotune.commands.verify.command import verify

__all__ = ["tune", "verify"]


def __getattr__(name: str) -> Any:
    if command := {"tune": "run", "verify": "verify"}.get(name):  # Imported late, so that --help needs no torch.
        return getattr(import_module(f"autotune.commands.{command}.command"), name)
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
