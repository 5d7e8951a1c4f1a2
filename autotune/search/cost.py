"""Predicts a layout's step time and peak memory from a profile. See docs/search.md."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np

from profiles.format import BlockSample, Profile
from trainer.layout.order import BUCKET_ELEMENTS, Phase, block_exchanges
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import STATE_BYTES, Groups, Layout, holdings, pieces, shard_units
from trainer.layout.tokens import TokenCut, layout_cut, micro_batch_rows

PHASES: tuple[Phase, Phase] = ("forward", "backward")


@dataclass(frozen=True)
class Prediction:
    compute_s: float
    exchange_s: float  # Tokens, inside the blocks' groups.
    gradient_s: float  # The part of the gradient sums that the backward does not hide.
    optimizer_s: float
    peak_memory_bytes: int

    @property
    def parts_s(self) -> tuple[float, ...]:
        return self.compute_s, self.exchange_s, self.gradient_s, self.optimizer_s

    @property
    def step_time_s(self) -> float:
        return sum(self.parts_s)


class CostModel:
    def __init__(self, profile: Profile, shape: ModelShape, rows: int, seq_len: int) -> None:
        self._profile, self._shape, self._rows, self._seq_len = profile, shape, rows, seq_len
        self._class = {block.name: name for name, blocks in shape.classes.items() for block in blocks}
        self._token_bytes = 2 if profile.precision == "bf16" else 4
        self._element_s = median(sample.time_s / sample.elements for sample in profile.optimizer)
        # Identical blocks under identical groups are costed once.
        self._pass_cost = cache(self._measure_pass)
        self._weight_cost = cache(self._measure_weights)

    def predict(self, layout: Layout) -> Prediction:
        world = layout.world_size
        keys = [(self._class[b.name], layout.groups[b.name], b.name in layout.recomputed) for b in self._shape.blocks]
        weights = np.array([self._weight_cost(name, groups) for name, groups, _ in keys])
        sums_s, elements = weights[:, 0], weights[:, 1:].sum(0)

        compute_s = exchange_s = 0.0
        activations = np.zeros(world)
        passes = micro_batch_rows(self._rows, layout.micro_batches)
        for rows, count in Counter(map(len, passes)).items():
            cut = layout_cut(layout, rows, self._seq_len)
            distinct = {key: self._pass_cost(*key, cut) for key in set(keys)}
            costs = np.array([distinct[key] for key in keys])
            compute_s += count * costs[:, :2].sum()
            exchange_s += count * costs[:, 2].sum()
            if self._shape.balanced_experts:  # All passes but the first have a second forward, with no head.
                recounts = count - (rows == len(passes[0]))
                compute_s += recounts * costs[:-1, 0].sum()
                exchange_s += recounts * costs[:-1, 2].sum() / 2
            saved, peaks = costs[:, 3 : 3 + world], costs[:, 3 + world :]
            activations = np.maximum(activations, (saved.cumsum(0) - saved + peaks).max(0))
            if rows == len(passes[-1]):
                backward_s = costs[:, 1]

        # A block's sum starts when its backward ends, and has the backward of the blocks before it to hide behind.
        backlog_s = max((sums_s.cumsum() - (backward_s.cumsum() - backward_s)).max(), 0.0)
        gradient_s = backlog_s + (1 - self._profile.overlap) * (sums_s.sum() - backlog_s)
        commit_s = self.collective_s("all_reduce", world, 1, 16)
        return Prediction(
            float(compute_s),
            float(exchange_s),
            float(gradient_s + commit_s),
            float(elements.max() * self._element_s),
            int((STATE_BYTES * elements + activations).max()),
        )

    def _measure_pass(self, name: str, groups: Groups, recompute: bool, cut: TokenCut) -> np.ndarray:
        """The slowest group's forward, backward and exchange times, then each rank's saved and peak bytes."""
        block, hidden = self._shape.classes[name][0], self._shape.hidden
        times, memory = [], []
        for group in groups:
            tokens = len(cut.span(group))
            shards = np.array(
                [self._shard(block, recompute, len(group), len(u), tokens) for u in shard_units(block, len(group))]
            )
            exchange_s = sum(
                self.collective_s(op, len(group), 1, size * self._token_bytes)
                for phase in PHASES
                for op, size in block_exchanges(block, phase, recompute, len(group), tokens, hidden)
            )
            times.append((*shards[:, :2].max(0), exchange_s))
            memory.append(shards[:, 2:])
        return np.concatenate([max(times, key=sum), np.concatenate(memory).T.ravel()])

    def _shard(self, block: Block, recompute: bool, degree: int, units: int, tokens: int) -> list[float]:
        """Forward and backward time, saved and peak bytes: from the nearest width, interpolated in tokens."""

        def distance(sample: BlockSample) -> tuple[bool, float, int]:
            return sample.recompute != recompute, abs(math.log(sample.units / units)), abs(sample.degree - degree)

        samples = [sample for sample in self._profile.blocks if sample.block == block.name]
        near = min(samples, key=distance)
        curve = sorted(
            (s.tokens, s.forward_s, s.backward_s, s.saved_bytes, s.peak_bytes)
            for s in samples
            if (s.recompute, s.units, s.degree) == (near.recompute, near.units, near.degree)
        )
        counts, *columns = zip((0,) * 5, *curve, strict=True)
        return [_interpolate(tokens, counts, column) * units / near.units for column in columns]

    def _measure_weights(self, name: str, groups: Groups) -> np.ndarray:
        """The busiest rank's time to sum one block's gradients, then each rank's elements."""
        block = self._shape.classes[name][0]
        by_holders: dict[tuple[int, ...], int] = defaultdict(int)
        for param in block.params:
            for span, holders in pieces(holdings(block, param, groups)):
                by_holders[holders] += param.elements(span)
        times, elements = np.zeros(groups[-1].stop), np.zeros(groups[-1].stop)
        for holders, count in by_holders.items():
            elements[list(holders)] += count
            if len(holders) > 1:
                bucket = max(count, BUCKET_ELEMENTS)  # Small pieces share a bucket, and its latency.
                bucket_s = self.collective_s("all_reduce", len(holders), holders[1] - holders[0], 4 * bucket)
                times[list(holders)] += bucket_s * count / bucket
        return np.concatenate([[times.max()], elements])

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: int) -> float:
        """From the sweep with the nearest group, interpolated in bytes."""
        if ranks == 1:
            return 0.0
        samples = [sample for sample in self._profile.collectives if sample.op == op]
        near = min(samples, key=lambda sample: (abs(sample.ranks - ranks), abs(sample.stride - stride)))
        curve = sorted((s.bytes, s.time_s) for s in samples if (s.ranks, s.stride) == (near.ranks, near.stride))
        return _interpolate(size_bytes, *zip(*curve, strict=True))


def _interpolate(x: float, xs: tuple[float, ...], ys: tuple[float, ...]) -> float:
    return ys[-1] * x / xs[-1] if x > xs[-1] else float(np.interp(x, xs, ys))
