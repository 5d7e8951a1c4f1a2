"""Refuses a model that no plan could fit in the ranks' memory."""

from contextlib import suppress

import psutil
import pynvml

from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.units import format_bytes


def require_room(source: ModelSource, world_size: int, rank_bytes: float, limit_bytes: int | None = None) -> None:
    """A user's `limit_bytes` above `rank_bytes` is taken at its word."""
    if (least := source.shape.least_state_bytes // world_size) > max(rank_bytes, limit_bytes or 0):
        raise InputError(
            f"{source.name} has {source.shape.elements:,} parameters. Even cut over all {world_size} ranks, "
            f"its weights, gradients and optimizer state take {format_bytes(least)} a rank, and a rank has "
            f"{format_bytes(int(rank_bytes))}. Use more memory, or a smaller model."
        )


def most_rank_bytes(device_type: str, local_ranks: int) -> float:
    """The most that a rank of this host can have. It needs no worker and no CUDA, so it can come before a download."""
    if device_type == "cpu":
        return psutil.virtual_memory().total / local_ranks
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return max((pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles), default=float("inf"))
        finally:
            pynvml.nvmlShutdown()
    return float("inf")
