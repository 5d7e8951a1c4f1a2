"""The default size of a step on chats: rows that hold the longest one, and fewer of them."""

from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autotune.cost.roofline import Arithmetic, Roofline
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from profiles.known import KNOWN
from trainer.data.batches import LENGTH_STEP
from trainer.data.corpus import Bar
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions
from trainer.run.config.data import DataSources, labelled_examples

Holds = Callable[[int], bool]  # It says whether any plan has the memory for a row of this length.


def fitted_length(usual: int, source: ModelSource, sources: DataSources, out: Path, holds: Holds, bar: Bar) -> int:
    """Returns `usual`, or more if an example needs it and the model and the memory allow it."""
    if not sources.training:
        return usual
    examples = labelled_examples(sources, source, out, bar)
    if (longest := max((each.longest for each in examples.values()), default=0)) <= usual:
        return usual
    wanted = -(-longest // LENGTH_STEP) * LENGTH_STEP
    wanted = min(wanted, source.longest or wanted)
    if wanted <= usual or holds(wanted) or not holds(usual):  # In the last case, the length is not what is too much.
        return max(wanted, usual)
    lengths = range(usual, wanted, LENGTH_STEP)
    length = lengths[bisect_left(lengths, True, key=lambda each: not holds(each)) - 1]
    for name, tokens in examples.items() if not sources.settings.overlong else ():
        bound = f"the {length:,} tokens that any plan is predicted to hold in memory"
        tokens.require_within(name, length, bound, "Use more ranks or more memory")
    return length


def fitted_rows(rows: int, usual: int, seq_len: int, source: ModelSource) -> int:
    """A step keeps its tokens. Where each chat has a row of its own, it has as many at any length."""
    return max(round(rows * usual / seq_len), 1) if source.shape.packs and not source.shape.recurrent else rows


class _InFp32(Roofline):
    token_bytes = 4

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        return 2 * super().shard_bytes(block, options, degree, units, tokens)


def memory_holds(source: ModelSource, hosts: tuple[int, ...], device_type: str, limit_bytes: int) -> Holds:
    """It needs no profile. A plan's memory does not depend on the card, so any known one stands in."""
    gpu, costs = KNOWN["h100-sxm"], Roofline if device_type == "cuda" else _InFp32

    def holds(seq_len: int) -> bool:
        topology = Topology(costs(gpu, gpu.network, Arithmetic(source, seq_len)), hosts)
        return Planner(topology, source.shape, 1, seq_len, limit_bytes).fits()

    return holds
