"""Says how much memory a job lacks, and whether it would fit in 4 bits."""

from contextlib import suppress

from autotune.planner.length import memory_holds
from autotune.planner.planner import Planner
from trainer.capacity import in_four_bits
from trainer.errors import InputError
from trainer.limits import MemoryLimits
from trainer.models.source import ModelSource
from trainer.units import format_bytes


def shortfall_words(planner: Planner, limits: MemoryLimits) -> str:
    """`limits` are those that the planner was given."""
    hosts = planner.topology.hosts
    if (missing := planner.space.shape.least_state_bytes - planner.total_bytes) > 0:
        return f"Its state alone needs {format_bytes(missing)} more than all of the memory."
    least = planner.predict(planner.smallest()[0])
    on_device = max(peak - limits.at(rank) for rank, peak in enumerate(least.rank_peaks_bytes))
    on_host = (max(least.offloaded_bytes) - limits.host_bytes) * max(hosts)
    parts = [
        f"{format_bytes(size)} {place}"
        for size, place in ((on_device, "on a rank"), (on_host, "on a host"))
        if size > 0
    ]
    return f"The smallest plan with no pipeline lacks {' and '.join(parts)}." if parts else ""


def four_bit_words(
    source: ModelSource, hosts: tuple[int, ...], device_type: str, limits: MemoryLimits, seq_len: int
) -> str:
    """Quantizing changes the model, so it is only ever suggested."""
    with suppress(InputError):
        quantized, options = in_four_bits(source)
        fits = memory_holds(quantized, hosts, device_type, limits)(seq_len)
        return f"With {options} it is predicted {'to fit' if fits else 'not to fit either'}."
    return ""
