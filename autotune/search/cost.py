"""Predicts a layout's step time and peak memory from a profile. See docs/search.md."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np

from profiles.format import BlockSample, Profile
from trainer.layout.order import BUCKET_ELEMENTS, COMMIT_ELEMENTS, Phase, block_exchanges
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import STATE_BYTES, Groups, Layout, holdings, pieces, shard_units, zero_stage
from trainer.layout.tokens import TokenCut, layout_cut, micro_batch_rows

PHASES: tuple[Phase, Phase] = ("forward", "backward")


@dataclass(frozen=True)
class Prediction:
    compute_s: float
    exchange_s: float  # Tokens inside the blocks' groups, and weights under ZeRO.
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
        world, blocks = layout.world_size, self._shape.blocks
        keys = [(self._class[b.name], layout.groups[b.name], b.name in layout.recomputed) for b in blocks]
        stages = np.array([layout.zero.get(block.name, 0) for block in blocks])
        weights = np.array([self._weight_cost(*key[:2], stage) for key, stage in zip(keys, stages, strict=True)])
        (sums_s, scatters_s, gathers_s), (whole, cut_held, cut_owned) = weights[:, :3].T, np.split(weights[:, 3:], 3, 1)
        passes = micro_batch_rows(self._rows, layout.micro_batches)
        state, passing = self._state_bytes(stages[:, None], whole, cut_held, cut_owned, len(passes) > 1)
        # ZeRO-3 gathers a block for its forward and its backward. The vocabulary's backward needs no gather.
        fetches = np.array([2 if block.layer is not None else 1 + self._shape.tied for block in blocks]) * (stages == 3)

        compute_s = exchange_s = gradient_s = 0.0
        activations = np.zeros(world)
        for rows, count in Counter(map(len, passes)).items():
            cut = layout_cut(layout, rows, self._seq_len)
            distinct = {key: self._pass_cost(*key, cut) for key in set(keys)}
            costs = np.array([distinct[key] for key in keys])
            # With an auxiliary loss, all passes but the first have a second forward, with no head.
            recounts = count - (rows == len(passes[0])) if self._shape.balanced_experts else 0
            compute_s += count * costs[:, :2].sum() + recounts * costs[:-1, 0].sum()
            exchange_s += (count + recounts / 2) * (costs[:, 2].sum() + fetches @ gathers_s)
            last = rows == len(passes[-1])
            gradient_s += (count - last) * self._exposed_s(scatters_s * (stages == 3), costs[:, 1])
            gradient_s += last * self._exposed_s(sums_s + scatters_s, costs[:, 1])
            saved, peaks = costs[:, 3 : 3 + world], costs[:, 3 + world :]
            activations = np.maximum(activations, (saved.cumsum(0) - saved + peaks + passing).max(0))

        return Prediction(
            float(compute_s),
            float(exchange_s + gathers_s @ (stages == 1)),
            float(gradient_s + self.collective_s("all_reduce", world, 1, 8 * COMMIT_ELEMENTS)),
            float((whole + cut_owned).sum(0).max() * self._element_s),
            int((state + activations).max()),
        )

    def _exposed_s(self, sums_s: np.ndarray, backward_s: np.ndarray) -> float:
        # A block's sum starts when its backward ends, and has the backward of the blocks before it to hide behind.
        backlog_s = max((sums_s.cumsum() - (backward_s.cumsum() - backward_s)).max(), 0.0)
        return backlog_s + (1 - self._profile.overlap) * (sums_s.sum() - backlog_s)

    def _state_bytes(
        self, stages: np.ndarray, whole: np.ndarray, held: np.ndarray, owned: np.ndarray, accumulating: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """By rank: what lasts through a step, and what ZeRO adds during each block's backward.

        The arguments count elements by block and rank: those outside ZeRO, and those held and owned under it.
        """
        first, third = stages == 1, stages == 3
        kept = 4 * held * first * accumulating  # Stage 1's gradients, between passes.
        lasting = STATE_BYTES * (whole + owned * third) + (4 * held + 8 * owned) * first + kept
        landed = np.maximum(8 * owned * first - kept, 0)  # Its masters return, block by block.
        passing = landed[::-1].cumsum(0)[::-1] - landed
        # A block has its gradient, and at stage 3 its weights, while the next one's scatter has two buffers.
        own = held * (4 * first + (4 + self._token_bytes) * third) - kept
        passing += own
        passing[:-1] += 8 * held[1:]
        if self._shape.tied:  # The head makes the embedding's gradient, which then waits for the whole backward.
            passing[1:-1] += 4 * held[0] - kept[0]
            passing[-1] += own[0]
        return lasting.sum(0), passing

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

    def _measure_weights(self, name: str, groups: Groups, stage: int) -> np.ndarray:
        """The busiest rank's times to sum, scatter and gather one block, then the three counts of _state_bytes."""
        block, world = self._shape.classes[name][0], groups[-1].stop
        by_holders: dict[tuple[tuple[int, ...], bool], int] = defaultdict(int)
        for param in block.params:
            for span, holders in pieces(holdings(block, param, groups)):
                by_holders[holders, bool(zero_stage(param, groups, stage))] += param.elements(span)
        times, elements = np.zeros((3, world)), np.zeros((3, world))
        gathered_bytes = self._token_bytes if stage == 3 and block.layer is not None else 4
        for (holders, cut), count in by_holders.items():
            ranks, among = list(holders), (len(holders), holders[1] - holders[0] if holders[1:] else 1)
            if cut:
                elements[1:, ranks] += np.array([[count], [count / len(holders)]])
                times[1, ranks] += self.collective_s("reduce_scatter", *among, 4 * count)
                times[2, ranks] += self.collective_s("all_gather", *among, gathered_bytes * count)
            else:
                elements[0, ranks] += count
                bucket = max(count, BUCKET_ELEMENTS)  # Small pieces share a bucket, and its latency.
                times[0, ranks] += self.collective_s("all_reduce", *among, 4 * bucket) * count / bucket
        return np.concatenate([times.max(1), elements.ravel()])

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
