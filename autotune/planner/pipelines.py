"""Plans pipelines: each class's choice, the layers of each stage, and the recomputation that each stage needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autotune.cost.blocks import GRADIENT, ONCE, Part
from autotune.cost.footprint import LOSS
from autotune.cost.model import CostModel, Prediction
from autotune.planner.solver import Factors, weighted_s
from autotune.planner.space import Offer, PlanFamily, Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of
from trainer.layout.schedule import in_flight
from trainer.plan import BlockOptions, Recompute

WORTH_MIXING = 0.99  # Blocks of one class get different recomputation only if that takes so much less time.


def best_cut(layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int]) -> tuple[int, ...] | None:
    """Divides the layers so that the slowest stage is as fast as it can be. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    sizes = ends[None] - ends[:, None]  # By start and end.
    barred = {count: np.where((sizes > 0) & (sizes <= count), 0, np.inf) for count in set(most)}
    for stage in range(stages):
        before_s = np.append(0, np.cumsum(layer_s[stage]))
        own_s = before_s[None] - before_s[:, None] + (first_s if stage == 0 else 0)
        own_s += last_s if stage == stages - 1 else 0
        both_s = np.maximum(own_s, slowest[:, None], out=own_s) + barred[most[stage]]
        back.append(both_s.argmin(0))
        slowest = both_s[back[-1], ends]
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def pipeline_offers(space: Space, model: CostModel, stages: int) -> Iterator[tuple[PlanFamily, Offer, "PipelineSet"]]:
    """Narrows each offer to what a stage can run, for each degree of the mixers and each number of micro-batches."""
    own_hosts = {hosts_of(space.hosts, ranks) for ranks in space.stage_ranks(stages)}
    smallest, able = min(model.topology.count(ranks) for ranks in space.stage_ranks(stages)), []
    for cls in space.classes:
        # A smaller stage takes smaller groups, which the profile must know too.
        sizes = {own: {max(map(len, degree_groups(hosts, own.tp))) for hosts in own_hosts} for own in cls.shardings}
        known = [own for own, found in sizes.items() if own.tp in found and found <= {other.tp for other in sizes}]
        able.append(
            {own for own in known if own.tp < smallest or own.options.split == "cp" or not space.asked.surviving}
        )
    mixing = [cls.kind == "attn" for cls in space.classes]
    # One micro-batch keeps only one stage busy, but it may be the only plan that fits a single long sequence.
    counts = [] if space.asked.degrees_only else [n for n in space.micro_batch_options if n > 1] or [1]
    for degree in sorted({each.tp for own, mixes in zip(able, mixing, strict=True) if mixes for each in own}):
        allowed = [{s for s in own if s.tp == degree or not mixes} for own, mixes in zip(able, mixing, strict=True)]
        sets = [PipelineSet(space, model, stages, micro_batches, degree) for micro_batches in counts]
        for (family, offer), each in product(space.offers, sets):
            narrowed = tuple(tuple(s for s in own if s in kept) for own, kept in zip(offer, allowed, strict=True))
            if all(narrowed):
                yield family._replace(stages=stages), narrowed, each


class _Column(NamedTuple):
    """What one choice of a class costs, summed over all stages."""

    choice: BlockStrategy
    bytes: float
    passes_s: dict[Part, float]  # This time comes with the micro-batches.
    once_s: dict[Part, float]


class PipelineSet:
    """The pipelines with so many stages and micro-batches, and one degree of the mixers, which divides the tokens."""

    def __init__(self, space: Space, model: CostModel, stages: int, micro_batches: int, degree: int) -> None:
        self._space, self._model, self._stages, self._micro_batches = space, model, stages, micro_batches
        ranks = max(space.stage_ranks(stages), key=len)
        self._costs, self._hosts = model.of_stage(ranks), hosts_of(space.hosts, ranks)
        self._passes = self._costs.passes([degree_groups(self._hosts, degree)], micro_batches)
        self._waiting = sum(in_flight(stage, stages, micro_batches) - 1 for stage in range(stages)) / stages
        self._room = sum(np.mean(model.topology.part(own).room or 1) for own in space.stage_ranks(stages))
        self._column, self.fitted = cache(self._cost), cache(self._fit)

    def _options(self, block: str, choice: BlockStrategy) -> BlockOptions:
        """Adds the chunks that suit the largest stage."""
        return self._costs.with_fastest_chunks(
            block, degree_groups(self._hosts, choice.tp), choice.options, self._passes
        )

    def _cost(self, index: int, choice: BlockStrategy) -> _Column:
        members, groups = self._space.classes[index].members, degree_groups(self._hosts, choice.tp)
        costs = [self._costs.of(name, groups, self._options(name, choice), self._passes) for name in members[0]]
        parts = dict.fromkeys(part for cost in costs for part in cost.parts_s)
        passes_s = {part: len(members) * sum(cost.parts_s.get(part, 0) for cost in costs) for part in parts}
        once_s = {part: passes_s.pop(part) for part in ONCE}
        once_s[GRADIENT] += len(members) * sum(cost.backlog_s[0] for cost in costs)
        held = sum((cost.held_bytes + self._waiting * cost.saved_bytes)[LOSS] for cost in costs)
        return _Column(choice, len(members) * float(np.max(held)), passes_s, once_s)

    def _estimate_s(self, passes_s: Sequence[float], once_s: float) -> float:
        """Returns a hopeful step time from each class's time. The slowest stage has a whole number of layers."""
        layers, total_s = len(self._space.shape.layers), sum(passes_s)
        layers_s = sum(s for cls, s in zip(self._space.classes, passes_s, strict=True) if cls.kind in ("attn", "mlp"))
        slowest_s = max(total_s / self._stages, layers_s * math.ceil(layers / self._stages) / layers)
        return slowest_s + (total_s - slowest_s) / self._micro_batches + once_s / self._stages

    def at_least_s(self, factors: Factors, offer: Offer) -> float:
        """It prices only the plain shardings, which is quick."""
        columns = ((self._column(index, sharding) for sharding in own) for index, own in enumerate(offer))
        return self._estimate_s([min(weighted_s(each.passes_s, factors) for each in own) for own in columns], 0)

    def frontier(self, limit_bytes: float, factors: Factors, offer: Offer) -> Iterator[tuple[float, Strategy]]:
        """Yields the choices whose mean stage fits, from the fastest to the smallest, each with a hopeful time.

        Each step changes the one class that saves the most memory for its time.
        """
        space, ranks, columns = self._space, min(map(len, self._space.stage_ranks(self._stages))), []
        bubble = 1 + (self._stages - 1) / self._micro_batches
        for index, (cls, shardings) in enumerate(zip(space.classes, offer, strict=True)):
            tied = len(cls.members[0]) > 1  # ZeRO leaves out a matrix that two stages share.
            choices = (
                c for c in space.choices(cls, ranks) if c.sharding in shardings and not (tied and c.options.zero_stage)
            )
            own = (self._column(index, choice) for choice in choices)
            columns.append([(bubble * weighted_s(c.passes_s, factors) + weighted_s(c.once_s, factors), c) for c in own])

        def estimate_s() -> float:
            once_s = sum(weighted_s(column.once_s, factors) for _, column in chosen)
            return self._estimate_s([weighted_s(column.passes_s, factors) for _, column in chosen], once_s)

        chosen = [min(own, key=lambda entry: entry[0]) for own in columns]
        hoped_s = estimate_s()
        while True:
            if sum(column.bytes for _, column in chosen) <= limit_bytes * self._room:
                yield hoped_s, space.by_class((column.choice for _, column in chosen), self._micro_batches)
            hoped_s = estimate_s()  # fitted() may undo some of the next step.
            steps = [
                ((other_s - now_s) / (now.bytes - other.bytes), index, place)
                for index, (now_s, now) in enumerate(chosen)
                for place, (other_s, other) in enumerate(columns[index])
                if other.bytes < now.bytes
            ]
            if not steps:
                return
            _, index, place = min(steps)
            chosen[index] = columns[index][place]

    def _fit(self, choices: Strategy, limit_bytes: float) -> Strategy | None:
        """Divides the layers among the stages, and keeps no more recomputation in each than its memory needs."""
        choices = choices.with_chunks({name: self._options(name, own).chunks for name, own in choices.blocks.items()})
        staged = with_stages(self._space, self._model, choices, self._stages, limit_bytes)
        return staged and relaxed(self._space, self._model, staged, limit_bytes)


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
        for name, recompute in (step for own, count in zip(steps, counts, strict=True) for step in own[:count]):
            blocks[name] = blocks[name]._replace(options=blocks[name].options._replace(recompute=recompute))
        return (changed := replace(strategy, blocks=blocks)), model.predict(space.layout(changed))

    low, high = np.zeros(len(steps), int), np.array(list(map(len, steps)))
    if not high.any():
        return strategy
    before_s = after(low.tolist())[1].step_time_s
    while (low < high).any():  # This bisects in every stage at once.
        middle = (low + high + 1) // 2
        fits = np.array(after(middle.tolist())[1].stage_peaks_bytes) <= limit_bytes
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    changed, prediction = after(low.tolist())
    return changed if prediction.step_time_s < WORTH_MIXING * before_s else strategy


def with_stages(space: Space, model: CostModel, choices: Strategy, stages: int, limit_bytes: float) -> Strategy | None:
    """A stage that is over the limit is allowed fewer layers, until all fit."""
    times_s = model.pass_times_s(choices, space.stage_ranks(stages))
    firsts, most = np.cumsum([0, *map(len, space.shape.layers[:-1])]), [len(space.shape.layers)] * stages
    layer_s = np.add.reduceat(times_s[:, 1:-1], firsts, axis=1)
    while layers := best_cut(layer_s, times_s[0, 0], times_s[-1, -1], most):
        peaks = model.predict(space.layout(strategy := replace(choices, stages=layers))).stage_peaks_bytes
        if max(peaks) <= limit_bytes:
            return strategy
        for stage, peak in enumerate(peaks):
            if peak > limit_bytes:
                most[stage] = min(layers[stage] - 1, math.ceil(layers[stage] * limit_bytes / peak))
    return None
