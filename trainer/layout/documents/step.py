"""Places a step's documents: on micro-batches, then on pools of ranks, and last on each pool's ranks.

Every rank works this out alike. A split document is folded in the middle, and each of its ranks gets a stretch of the
first half with the matching one of the second. So a rank's share of its attention is its share of its tokens.
"""

import math
from functools import cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from trainer.layout.documents.dealing import SLACK, deal
from trainer.layout.documents.pieces import Pieces
from trainer.layout.documents.work import Documents, Rates
from trainer.layout.ranges import Groups, partition, partition_by
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.tokens import TokenShards, sequence_owners

POOL_RANKS = 64  # A document spans no more than about so many ranks. NCCL keeps buffers for each pair of a pool.
Pools = tuple[Groups, ...]  # Each pool has its runs of ranks, which no group of a mixer divides.


def mixer_groups(layout: Layout, block: Block) -> Groups:
    """Under cp each rank has all of a mixer's weights, so it keeps its own documents, as under tp 1."""
    ranks = layout.ranks(block)
    return partition(ranks, len(ranks)) if layout.split(block).local else layout.groups[block.name]


def stage_pools(layout: Layout, ranks: range) -> Pools:
    """Divides a stage's ranks into pools, at edges that all of its mixers' groups have."""
    mixers = {(layout.groups[b.name], layout.split(b)): b for b in layout.stage_blocks[ranks] if b.mixes_sequence}
    found = {mixer_groups(layout, block) for block in mixers.values()} or {partition(ranks, len(ranks))}
    common = sorted(set.intersection(*({group.stop for group in groups} for groups in found)))
    wanted = partition(ranks, math.ceil(len(ranks) / POOL_RANKS))
    edges = sorted({common[np.searchsorted(common, each.stop)] for each in wanted})
    runs = [run for run in sequence_owners([*found, (range(ranks.start),)]) if run.start >= ranks.start]
    return tuple(tuple(r for r in runs if start <= r.start < stop) for start, stop in pairwise([ranks.start, *edges]))


def exchanging_pools(layout: Layout) -> list[range]:
    """Lists the ranks of each pool in which a split document's keys may have to travel."""
    pools = (pool for ranks in layout.stages if layout.places for pool in stage_pools(layout, ranks))
    return [range(pool[0].start, pool[-1].stop) for pool in pools if pool[1:]]


def crossing_pairs(layout: Layout, edge: tuple[int, int]) -> set[tuple[int, int]]:
    """Lists the ranks of two neighbouring stages between which placed documents usually travel."""
    earlier, later = stages = [layout.stages[stage] for stage in edge]
    if not layout.places:
        return set()
    sizes = ([list(map(len, pool)) for pool in stage_pools(layout, ranks)] for ranks in stages)
    if next(sizes) == next(sizes) and not layout.shares:  # The two place the documents alike.
        return set(zip(earlier, later, strict=True))
    return set(product(earlier, later)) if len(earlier) * len(later) <= POOL_RANKS**2 else set()


class PlacedStage(NamedTuple):
    """One micro-batch on one stage."""

    pieces: Pieces
    slowest: float  # This is the cost of the busiest rank, over its share.


class Placer:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.rates = layout, Rates.of(layout.shape)
        self.pools = cache(lambda stage: stage_pools(layout, layout.stages[stage]))
        self._shares = np.array(layout.shares or [1.0] * layout.world_size)

    def micro_batches(self, documents: Documents, planned_tokens: int) -> list[np.ndarray]:
        """Lists each one's documents. The plan's micro-batches are made for a step of `planned_tokens`.

        There are more of them if one would otherwise pass both its share of those and the longest document.
        """
        lengths, costs = documents.lengths, self.rates.costs(documents.lengths, documents.scored)
        most = max(planned_tokens / self.layout.micro_batches * (1 + SLACK), lengths.max())
        count = min(max(self.layout.micro_batches, math.ceil(lengths.sum() / most)), len(lengths))
        while (dealt := deal(lengths, costs, np.ones(count), splitting=False)).tokens.max() > most:
            count += 1 + count // 16
        # In a pipeline, micro-batches of similar cost must be neighbours, or each long one would stall it anew.
        by_bin = _by_bin(dealt.bins, count)
        return [by_bin[part] for part in np.argsort(-dealt.costs, kind="stable") if len(by_bin[part])]

    def place(self, documents: Documents, chosen: np.ndarray, stage: int, turned: bool = False) -> PlacedStage:
        """Places the `chosen` documents on a stage. If `turned`, each rank gets its neighbour's usual ones."""
        pools, lengths = self.pools(stage), documents.lengths[chosen]
        costs = self.rates.costs(lengths, documents.scored[chosen])
        weights = [np.array([self._shares[run.start : run.stop].sum() for run in pool]) for pool in pools]
        totals, by_pool = np.array(list(map(np.sum, weights))), []
        in_pools = _by_bin(deal(lengths, costs, totals, splitting=False).bins, len(pools))
        counts, slowest = list[int](), 0.0
        for own, shares in zip(in_pools, weights, strict=True):
            dealt = deal(lengths[own], costs[own], rolled := np.roll(shares, -turned), splitting=True)
            whole = np.flatnonzero(dealt.bins >= 0)
            rows = [np.stack([dealt.bins[whole], chosen[own[whole]], 0 * whole, lengths[own[whole]]], 1)]
            rows += [_folded(chosen[own[document]], parts) for document, parts in dealt.parts.items()]
            table = np.concatenate(rows)
            by_pool.append(table[np.argsort((table[:, 0] + turned) % len(shares), kind="stable")])
            counts += np.roll(dealt.tokens, turned).astype(int).tolist()
            slowest = max(slowest, float((dealt.costs / rolled).max() * totals.sum()))
        owned = [range(0)] * self.layout.world_size
        runs = (run for pool in pools for run in pool)
        for run, ends in zip(runs, pairwise(accumulate(counts, initial=0)), strict=True):
            owned[run.start : run.stop] = partition_by(range(*ends), self._shares[run.start : run.stop].tolist())
        _, numbers, offsets, sizes = np.concatenate(by_pool).T
        pieces = Pieces(numbers, offsets, sizes, sizes == documents.lengths[numbers], TokenShards(tuple(owned)))
        return PlacedStage(pieces, slowest)


def _by_bin(bins: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(bins, kind="stable"), np.bincount(bins, minlength=count).cumsum()[:-1])


def _folded(document: int, parts: list[tuple[int, int]]) -> np.ndarray:
    """Returns a row for each piece, with its bin, document, offset and size. The last bin has the middle."""
    rows, front, back = [], 0, sum(count for _, count in parts)
    for place, count in parts[:-1]:
        early, late = count // 2, count - count // 2
        rows += [(place, document, front, early), (place, document, back - late, late)]
        front, back = front + early, back - late
    rows.append((parts[-1][0], document, front, back - front))
    return np.array([row for row in rows if row[3]])
