"""Each rank's arithmetic for given shares of the tokens, and the shares that suit ranks of unequal speed."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from trainer.layout.ranges import Groups
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.splits import CONTEXT_PARALLEL
from trainer.layout.splits.base import Members, Split, members_of
from trainer.layout.tokens import attention_groups, micro_batch_rows, sequence_owners, shard_tokens

Shares = tuple[float, ...] | None


class Loads:
    """A load counts multiplications by weights."""

    def __init__(self, layout: Layout, rows: int, seq_len: int) -> None:
        self._attention, self._seq_len, shape = attention_groups(layout), seq_len, layout.shape
        self._stages, self._planned = layout.stages, layout.shares
        self._passes = Counter(len(part) for part in micro_batch_rows(rows, layout.micro_batches))
        totals = Counter[tuple[str, Split, Groups]]()
        for first, blocks in shape.classes.items():
            for block in blocks if blocks[0].kind != "embed" else ():
                weights = sum(param.elements(param.whole) for param in block.params)
                weights = shape.vocabulary * shape.hidden if block.kind == "head" else weights
                weights *= 4 if layout.options_of(block.name).recompute is True else 3
                totals[first, layout.split(block), layout.groups[block.name]] += weights
        # Each has some ranks, the first and the end of those whose tokens each of them computes, and its load for one.
        self._terms: list[tuple[slice, np.ndarray, np.ndarray]] = []
        for (first, split, groups), weights in totals.items():
            ranks = np.arange(groups[0].start, groups[-1].stop)
            ends, parts = np.array([ranks, ranks + 1]), np.ones(len(ranks))
            if split is not CONTEXT_PARALLEL:
                ends = np.repeat([(group.start, group.stop) for group in groups], list(map(len, groups)), 0).T
                parts = _parts(split, shape.classes[first][0], groups, layout.widths)
            self._terms.append((slice(groups[0].start, groups[-1].stop), ends, weights * parts))

    def of(self, shares: Shares) -> np.ndarray:
        shards = {rows: shard_tokens(self._attention, rows, self._seq_len, shares).owned for rows in self._passes}
        return self._for(np.sum([n * np.array(list(map(len, shards[rows]))) for rows, n in self._passes.items()], 0))

    def _for(self, tokens: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
        """Each rank owns `tokens`. With `runs`, which has each rank's, groups that leave their run are left out."""
        loads, before = np.zeros(len(tokens)), np.append(0, np.cumsum(tokens))
        for ranks, (first, stop), weights in self._terms:
            loads[ranks] += weights * (before[stop] - before[first]) * (runs is None or runs[first] == runs[stop - 1])
        return loads

    def balanced(self, speeds: np.ndarray) -> Shares:
        """Returns None if there are too few sequences. Every rank keeps some work, so that its recovery shows."""
        found, rows = sequence_owners(self._attention), max(self._passes)
        firsts, runs = [run.start for run in found], np.repeat(range(len(found)), list(map(len, found)))
        stages = [slice(runs[ranks[0]], runs[ranks[-1]] + 1) for ranks in self._stages]
        if rows < max(stage.stop - stage.start for stage in stages):
            return None
        spread = speeds / np.add.reduceat(speeds, firsts)[runs]  # Of a sequence, among the ranks that own it.
        # A group that spans runs is taken to keep its tokens, as one that spans its stage does.
        planned = np.array(list(map(len, shard_tokens(self._attention, rows, 2**20, self._planned).owned))) / 2**20
        fixed = (self._for(planned) - self._for(planned, runs)) / speeds
        each = self._for(spread, runs) / speeds + 1e-6 * self._for(spread) / speeds
        counts = np.ones(len(found))
        for stage in stages:
            counts[stage] = _fill(rows, fixed, each, firsts, stage)
        return tuple((spread * counts[runs]).tolist())


def _parts(split: Split, block: Block, groups: Groups, widths: Shares) -> np.ndarray:
    """Returns each rank's fraction of the block."""

    @cache
    def of(members: Members) -> list[int]:
        return list(map(len, split.units(block, members)))

    return np.array([units for group in groups for units in of(members_of(group, widths))]) / split.total(block)


def _fill(rows: int, fixed: np.ndarray, each: np.ndarray, firsts: list[int], stage: slice) -> np.ndarray:
    """Deals rows to a stage's runs so that they end soonest. A rank takes `fixed`, and `each` a row of its run."""

    def within(time: float) -> np.ndarray:
        return np.maximum(np.minimum.reduceat((time - fixed) // each, firsts)[stage], 1)

    low, high = 0.0, float((fixed + each * (rows + 1)).max())
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if within(middle).sum() >= rows else (middle, high)
    counts = within(low)
    tied = np.flatnonzero(within(high) > counts)
    counts[tied[: max(rows - int(counts.sum()), 0)]] += 1
    return counts


def shares_by_speed(speeds: Sequence[float] | None) -> Shares:
    """These shares serve for the tokens and for the widths alike."""
    return tuple(round(speed, 4) for speed in speeds) if speeds else None


def shares_by_room(limits: Sequence[float], speeds: Sequence[float] | None, state_bytes: float) -> Shares:
    """Returns shares of the state that are as even as the limits allow, and leave each rank room for its work.

    What the state does not take, up to half of all memory, is left free in proportion to the ranks' speeds.
    """
    room, work = np.array(limits, float), np.array(speeds or [1.0] * len(limits))
    free = min(max(room.sum() - state_bytes, 0), room.sum() / 2)
    most = np.maximum(room - free * work / work.sum(), room / 50)
    levels = (state_bytes - np.append(0, np.cumsum(ordered := np.sort(most))[:-1])) / np.arange(len(most), 0, -1)
    shares = np.minimum(most, next((level for level, own in zip(levels, ordered, strict=True) if level <= own), np.inf))
    return tuple((shares / shares.max()).round(4).clip(1e-4).tolist()) if np.ptp(shares) else None
