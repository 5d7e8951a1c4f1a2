"""Finds the fastest plan by real trials. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.tuner import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    if name == "tune":  # Imported late, so that --help does not import torch.
        from autotune.tuner import tune

        return tune
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
