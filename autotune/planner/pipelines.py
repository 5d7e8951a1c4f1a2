"""The pipelines worth a trial: for each number of stages and each way to run a stage, the best cut of the layers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, product
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from autotune.cost.blocks import ONCE
from autotune.cost.footprint import LOSS
from autotune.cost.model import CostModel, Prediction
from autotune.planner.chunks import chunked_options
from autotune.planner.space import BlockClass, Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of, world_degrees
from trainer.layout.schedule import in_flight
from trainer.plan import BlockOptions, Recompute

MOST_STAGES = 16
WORTH_MIXING = 0.99  # Blocks of one class recompute in different ways only for so much less time.


def best_cut(layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int]) -> tuple[int, ...] | None:
    """The layers of each stage that make the slowest the fastest. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    for stage in range(stages):
        before_s, sizes = np.append(0, np.cumsum(layer_s[stage])), ends[None] - ends[:, None]  # By start and end.
        own_s = before_s[None] - before_s[:, None] + (first_s if stage == 0 else 0)
        own_s += last_s if stage == stages - 1 else 0
        both_s = np.where((sizes > 0) & (sizes <= most[stage]), np.maximum(own_s, slowest[:, None]), np.inf)
        slowest = both_s.min(0)
        back.append(both_s.argmin(0))
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def pipelines(space: Space, model: CostModel, limit_bytes: float) -> Iterator[Strategy]:
    """The best of each PipelineSet. Each fits the limit."""
    found: dict[Strategy, None] = {}
    for stages in sorted({*world_degrees((space.world_size,)), len(space.hosts)}):
        if 1 < stages <= min(len(space.shape.layers), MOST_STAGES) and space.shape.pipelines:
            for each in pipeline_sets(space, model, stages):
                fitting = (each.fitted(way, limit_bytes) for _, way in each.frontier(limit_bytes))
                found |= dict.fromkeys(islice(filter(None, fitting), 1))
    return iter(found)


def pipeline_sets(space: Space, model: CostModel, stages: int) -> Iterator["PipelineSet"]:
    own_hosts = {hosts_of(space.hosts, ranks) for ranks in space.stage_ranks(stages)}
    smallest, offered = min(model.topology.count(ranks) for ranks in space.stage_ranks(stages)), []
    for cls in space.classes:
        # A smaller stage takes smaller groups, which the profile and the correction must know too.
        sizes = {way: {max(map(len, degree_groups(hosts, way.tp))) for hosts in own_hosts} for way in cls.ways}
        known = {way.tp for way in cls.ways}
        ways = [way for way, found in sizes.items() if way.tp in found and found <= known]
        offered.append([way for way in ways if way.tp < smallest or way.options.split == "cp" or not space.surviving])
    mixing = [cls.kind == "attn" for cls in space.classes]
    degrees = sorted({way.tp for ways, mixes in zip(offered, mixing, strict=True) if mixes for way in ways})
    for micro_batches, degree in product(space.micro_batch_options, degrees):
        free = [
            [way for way in own if way.tp == degree or not mixes] for own, mixes in zip(offered, mixing, strict=True)
        ]
        uniform = [[way for way in own if way == BlockStrategy(degree)] for own in offered]
        for allowed in (uniform, free) if free != uniform else (uniform,):
            if micro_batches > 1 and all(allowed):
                yield PipelineSet(space, model, stages, micro_batches, degree, allowed, allowed is uniform)


class PipelineSet:
    """The pipelines with so many stages and micro-batches, and one degree of the mixers, which cuts the tokens.

    Each class of blocks takes one of its `ways`, and its own recomputation and ZeRO.
    """

    def __init__(
        self,
        space: Space,
        model: CostModel,
        stages: int,
        micro_batches: int,
        degree: int,
        ways: list[list[BlockStrategy]],
        uniform: bool,
    ) -> None:
        self.space, self.model, self.uniform, self._ways = space, model, uniform, ways
        self._stages, self._micro_batches = stages, micro_batches
        ranks = max(space.stage_ranks(stages), key=len)
        self._costs, self._hosts = model.of_stage(ranks), hosts_of(space.hosts, ranks)
        self._passes = self._costs.passes([degree_groups(self._hosts, degree)], micro_batches)

    def _options(self, block: str, choice: BlockStrategy) -> BlockOptions:
        """With the chunks that suit the largest stage."""
        groups = degree_groups(self._hosts, choice.tp)
        return chunked_options(self.space, self._costs, block, groups, choice.options, self._passes)

    def _column(self, cls: BlockClass, choice: BlockStrategy) -> "_Column":
        """What a class adds to the mean stage, if the layers could be cut at will."""
        groups, stages, parts = degree_groups(self._hosts, choice.tp), self._stages, self._micro_batches
        costs = [self._costs.of(name, groups, self._options(name, choice), self._passes) for name in cls.members[0]]
        waiting = fmean(in_flight(stage, stages, parts) - 1 for stage in range(stages))
        passes_s = sum(s for cost in costs for part, s in cost.parts_s.items() if part not in ONCE)
        once_s = sum(cost.backlog_s.max() + sum(cost.parts_s[part] for part in ONCE) for cost in costs)
        held = sum(cost.held_bytes[LOSS] + waiting * cost.saved_bytes for cost in costs)
        share, passes_s = len(cls.members) / stages, passes_s * (1 + (stages - 1) / parts)
        return _Column(share * float(np.max(held)), share * (passes_s + once_s), share * passes_s, choice)

    def at_least_s(self) -> float:
        """With no memory limit."""
        classes = zip(self.space.classes, self._ways, strict=True)
        return sum(min(self._column(cls, way).passes_s for way in ways) for cls, ways in classes)

    def frontier(self, limit_bytes: float) -> Iterator[tuple[float, Strategy]]:
        """From the fastest to the smallest, those whose mean stage fits, each with a bound on its fitted time.

        Each step changes the one class that saves the most memory for its time.
        """
        space, ranks, columns = self.space, min(map(len, self.space.stage_ranks(self._stages))), []
        for cls, ways in zip(space.classes, self._ways, strict=True):
            own = (c for c in space.choices(cls) if c.way in ways and c.options.zero != 3)
            own = (c for c in own if not c.options.zero or space.has_replicas(cls, c, ranks))
            own = (c for c in own if not (c.options.zero and cls.members[0][1:]))  # ZeRO leaves out a tied matrix.
            columns.append([self._column(cls, choice) for choice in own])
        chosen = [min(own, key=attrgetter("time_s")) for own in columns]
        bound_s = self.at_least_s()
        while True:
            if sum(column.bytes for column in chosen) <= limit_bytes:
                yield bound_s, space.by_class((column.choice for column in chosen), self._micro_batches)
            bound_s = sum(column.passes_s for column in chosen)  # fitted() may undo some of the next step.
            steps = [
                ((other.time_s - now.time_s) / (now.bytes - other.bytes), index, place)
                for index, now in enumerate(chosen)
                for place, other in enumerate(columns[index])
                if other.bytes < now.bytes
            ]
            if not steps:
                return
            _, index, place = min(steps)
            chosen[index] = columns[index][place]

    def fitted(self, way: Strategy, limit_bytes: float) -> Strategy | None:
        """With its layers cut, and no more recomputation in each stage than its memory needs."""
        way = way.with_chunks({name: self._options(name, own).chunks for name, own in way.blocks.items()})
        cut = with_cut(self.space, self.model, way, self._stages, limit_bytes)
        return cut and relaxed(self.space, self.model, cut, limit_bytes)


class _Column(NamedTuple):
    bytes: float
    time_s: float
    passes_s: float  # The part of it that comes with the micro-batches.
    choice: BlockStrategy


def relaxed(space: Space, model: CostModel, strategy: Strategy, limit_bytes: float) -> Strategy:
    """A later stage holds fewer micro-batches. Each stage's blocks give up recomputation in turn, while it fits."""
    steps: list[list[tuple[str, Recompute]]] = []
    for stop, count in zip(accumulate(strategy.stages), strategy.stages, strict=True):
        blocks = [block for layer in space.shape.layers[stop - count : stop] for block in layer][::-1]
        blocks = [b for b in sorted(blocks, key=attrgetter("kind")) if strategy.blocks[b.name].options.recompute]
        lighter = (b for b in blocks if b.keeps_matmuls and strategy.blocks[b.name].options.recompute is True)
        steps.append([(block.name, "light") for block in lighter])
        steps[-1] += [(block.name, False) for block in blocks]

    def after(counts: Sequence[int]) -> tuple[Strategy, Prediction]:
        blocks = dict(strategy.blocks)
        for name, way in (step for own, count in zip(steps, counts, strict=True) for step in own[:count]):
            blocks[name] = blocks[name]._replace(options=blocks[name].options._replace(recompute=way))
        return (changed := replace(strategy, blocks=blocks)), model.predict(space.layout(changed))

    low, high = np.zeros(len(steps), int), np.array(list(map(len, steps)))
    if not high.any():
        return strategy
    before_s = after(low.tolist())[1].step_time_s
    while (low < high).any():  # A bisection in every stage at once.
        middle = (low + high + 1) // 2
        fits = np.array(after(middle.tolist())[1].stage_peaks_bytes) <= limit_bytes
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    changed, prediction = after(low.tolist())
    return changed if prediction.step_time_s < WORTH_MIXING * before_s else strategy


def stage_times_s(space: Space, model: CostModel, way: Strategy, stages: int) -> tuple[np.ndarray, float, float]:
    """What best_cut() takes."""
    times_s = model.pass_times_s(way, space.stage_ranks(stages))
    firsts = np.cumsum([0, *map(len, space.shape.layers[:-1])])
    return np.add.reduceat(times_s[:, 1:-1], firsts, axis=1), times_s[0, 0], times_s[-1, -1]


def with_cut(space: Space, model: CostModel, way: Strategy, stages: int, limit_bytes: float) -> Strategy | None:
    """A stage that is over the limit is allowed fewer layers, until all fit."""
    times_s, most = stage_times_s(space, model, way, stages), [len(space.shape.layers)] * stages
    while cut := best_cut(*times_s, most):
        peaks = model.predict(space.layout(strategy := replace(way, stages=cut))).stage_peaks_bytes
        if max(peaks) <= limit_bytes:
            return strategy
        for stage, peak in enumerate(peaks):
            if peak > limit_bytes:
                most[stage] = min(cut[stage] - 1, math.ceil(cut[stage] * limit_bytes / peak))
    return None
