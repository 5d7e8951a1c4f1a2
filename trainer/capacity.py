"""Refuses a model that no plan could fit in the ranks' memory."""

from collections.abc import Sequence
from contextlib import suppress

import psutil
import pynvml

from trainer.errors import InputError
from trainer.limits import MemoryLimits, Sizes
from trainer.models.source import ModelSource
from trainer.plan import Lora
from trainer.units import counted, format_bytes

SUGGESTED = Lora(rank=16)


def require_room(source: ModelSource, world_size: int, limits: MemoryLimits) -> None:
    if (least := source.shape.least_state_bytes) <= (total := limits.total(world_size)):
        return
    words = [
        f"{source.name} has {source.shape.elements:,} parameters. Its weights, gradients and optimizer state take "
        f"{format_bytes(least)}, which is {format_bytes(least - total)} more than {counted(world_size, 'rank')} can "
        f"hold{', even with offloading' if limits.host_bytes else ''}. Use more memory, or a smaller model."
    ]
    with suppress(InputError):
        quantized, options = in_four_bits(source)
        verdict = "fits" if (needed := quantized.shape.least_state_bytes) <= total else "is still too much"
        words.append(f"With {options} they take {format_bytes(needed)}, which {verdict}.")
    raise InputError(" ".join(words))


def in_four_bits(source: ModelSource) -> tuple[ModelSource, str]:
    """Returns the job on 4-bit matrices, and the options for that. Raises InputError if it is so, or cannot be."""
    if source.shape.quantized:
        raise InputError(f"{source.name} is in 4 bits already.")
    lora, options = source.lora or SUGGESTED, [] if source.lora else [f"--lora-rank {SUGGESTED.rank}"]
    if not source.lora and (adapted := source.with_lora(lora)).shape.quantized:
        return adapted, options[0]
    return source.with_lora(lora, "nf4"), " ".join([*options, "--quantize nf4"])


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


def hoped_limits(
    hosts: Sequence[int], device_type: str, asked: Sizes | None, host_bytes: int | None, share: float = 1
) -> MemoryLimits:
    """Stands in for the limits until the workers have measured them. It takes a `share` of what is not given."""
    if host_bytes is None:
        host_bytes = int(share * psutil.virtual_memory().total) if device_type == "cuda" else 0
    return MemoryLimits.of(asked or int(share * min(most_rank_bytes(device_type, hosts[0]), 2**50)), hosts, host_bytes)
