"""Each rank's arithmetic under a cut of the tokens, and the shares that suit ranks of unequal speed."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from trainer.layout.ranges import Groups
from trainer.layout.shards import Layout
from trainer.layout.splits import CONTEXT_PARALLEL
from trainer.layout.tokens import attention_groups, cut_tokens, micro_batch_rows, sequence_owners

Shares = tuple[float, ...] | None


class Loads:
    """A load counts multiplications by weights."""

    def __init__(self, layout: Layout, rows: int, seq_len: int) -> None:
        self._attention, self._seq_len, shape = attention_groups(layout), seq_len, layout.shape
        self._stages = layout.stages
        self._passes = Counter(len(part) for part in micro_batch_rows(rows, layout.micro_batches))
        self._per_token = np.zeros((layout.world_size,) * 2)  # By the rank that computes, and the token's owner.
        for block in shape.blocks[1:]:
            weights = sum(param.elements(param.whole) for param in block.params)
            weights = shape.vocabulary * shape.hidden if block.kind == "head" else weights
            weights *= 4 if layout.options_of(block.name).recompute is True else 3
            split = layout.split(block)
            for group in layout.groups[block.name]:
                widths = np.array(list(map(len, split.units(block, len(group))))) / split.total(block)
                work = np.eye(len(group)) if split is CONTEXT_PARALLEL else widths[:, None]
                self._per_token[group.start : group.stop, group.start : group.stop] += weights * work

    def of(self, shares: Shares) -> np.ndarray:
        cuts = ((cut_tokens(self._attention, rows, self._seq_len, shares), n) for rows, n in self._passes.items())
        return self._per_token @ np.sum([[n * len(part) for part in cut.owned] for cut, n in cuts], 0)

    def balanced(self, speeds: np.ndarray) -> Shares:
        """Every rank keeps some work, or its recovery could not be seen. None if there are too few sequences."""
        runs, rows = sequence_owners(self._attention), max(self._passes)
        by_stage = [[run for run in runs if run[0] in ranks] for ranks in self._stages]
        if rows < max(map(len, by_stage)):
            return None
        return tuple(map(float, np.sum([self._within_stage(own, rows, speeds) for own in by_stage], 0)))

    def _within_stage(self, runs: list[range], rows: int, speeds: np.ndarray) -> np.ndarray:
        spread = np.zeros((len(speeds), len(runs)))  # Of a sequence, among the ranks that own it.
        for index, run in enumerate(runs):
            spread[run, index] = speeds[run] / speeds[run].sum()
        row_time = self._per_token @ spread / speeds[:, None]
        row_time /= row_time.max() * rows
        counts = np.ones(len(runs))
        while left := rows - counts.sum():
            more = max(left // 64 // len(runs), 1)
            # A high power stands for the maximum, and also tells apart choices that leave the maximum as it is.
            counts[np.argmin((((row_time @ counts)[:, None] + more * row_time) ** 16).sum(0))] += more
        return spread @ counts


def shares_by_speed(attention: Iterable[Groups], speeds: Sequence[float] | None) -> Shares:
    """Shares that depend on the attention groups alone, as the solver needs. A group has its slowest rank's speed."""
    if not speeds:
        return None
    shares: list[float] = []
    for run in sequence_owners(attention):
        own = speeds[run.start : run.stop]
        shares += [round(len(run) * min(own) * speed / sum(own), 4) for speed in own]
    return tuple(shares)
