"""The default size of a step on a job's own data, whose longest example must fit."""

from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.gpu.roofline import Roofline
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.strategy import Strategy
from profiles.known import KNOWN
from trainer.data.batches import LENGTH_STEP
from trainer.data.corpus import Bar
from trainer.data.workload import Workload
from trainer.errors import InputError
from trainer.layout.documents.load import DocumentLoad
from trainer.layout.resolving import resolve
from trainer.limits import MemoryLimits
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, Plan
from trainer.run.config.data import labelled_examples, longest_text
from trainer.run.config.finding import DataSources
from trainer.run.config.prepare import TrainingJob
from trainer.step_size import StepSize

Holds = Callable[[int], bool]  # It says whether any plan has the memory for a row of this length.
AMPLE = 0.8  # A formula may be wrong by the rest of the memory.


def fitted_length(
    usual: int, source: ModelSource, sources: DataSources, out: Path, holds: Holds, bar: Bar, in_tokens: bool = False
) -> int:
    """Returns `usual`, or more if an example needs it and the model and the memory allow it.

    Text counts too if the step is sized `in_tokens`. In rows it is split in any case.
    """
    if not sources.training:
        return usual
    examples = labelled_examples(sources, source, out, bar, in_tokens)
    longest = max((each.longest for each in examples.values()), default=0)
    if in_tokens and not any(part.name in examples for part in sources.parts):
        longest = max(longest, longest_text(sources, source, out, bar))
    if longest <= usual:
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


def sized_in_tokens(source: ModelSource, sources: DataSources | None, rows: int | None, tokens: int | None) -> bool:
    """Says whether a new job's step is sized in tokens. `rows` and `tokens` are what was asked for."""
    if sources and sources.pairs:
        if not source.shape.built_in:
            raise InputError(
                f"DPO needs a built-in family. {source.shape.tier_words} Use a loss of your own in Trainer."
            )
        return True
    if tokens is not None and not source.shape.built_in:
        raise InputError(f"--batch-tokens needs a built-in family. {source.shape.tier_words} Use --global-batch.")
    if tokens is not None or rows is not None or not sources:
        return tokens is not None
    return source.shape.built_in and sources.has_documents and sources.settings.separate_documents is not False


def fitted_rows(rows: int, usual: int, seq_len: int, source: ModelSource) -> int:
    """A step keeps its tokens. Where each chat has a row of its own, it has as many at any length."""
    return max(round(rows * usual / seq_len), 1) if source.shape.packs and not source.shape.recurrent else rows


class _InFp32(Roofline):
    token_bytes = 4

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        return 2 * super().shard_bytes(block, options, degree, units, tokens)


def _by_formula(
    source: ModelSource,
    hosts: tuple[int, ...],
    device_type: str,
    limits: MemoryLimits,
    seq_len: int,
    workload: Workload,
) -> Topology:
    """It needs no profile. A plan's memory does not depend on the card, so any known one stands in."""
    gpu, costs = KNOWN["h100-sxm"], Roofline if device_type == "cuda" else _InFp32
    return Topology(costs(gpu, gpu.network, Arithmetic(source, seq_len, workload)), hosts).within(limits)


def memory_holds(
    source: ModelSource, hosts: tuple[int, ...], device_type: str, limits: MemoryLimits, in_tokens: bool = False
) -> Holds:
    def holds(seq_len: int) -> bool:
        size = StepSize(None, seq_len, seq_len).in_rows(sum(hosts), in_tokens)
        load = DocumentLoad(((seq_len, 1),), seq_len) if in_tokens else None
        topology = _by_formula(
            source, hosts, device_type, limits, seq_len, Workload(size[1], ((seq_len, 1),), load=load)
        )
        return Planner(topology, source.shape, *size, limits.most).fits()

    return holds


def holds_untuned(job: TrainingJob, hosts: tuple[int, ...], device_type: str, limits: MemoryLimits) -> bool:
    """Says whether each rank has ample room for the whole model, and for its share of a step at once."""
    seq_len, shape = job.plan.seq_len or job.seq_len, job.source.shape
    rows = max(job.rows * job.seq_len // seq_len, sum(hosts))
    topology = _by_formula(job.source, hosts, device_type, limits, seq_len, Workload(seq_len, ((seq_len, 1),)))
    whole = Strategy.of(resolve(Plan(world_size=sum(hosts)), shape))
    return Planner(topology, shape, rows, seq_len, limits.most).predict(whole).peak_memory_bytes < AMPLE * limits.most
