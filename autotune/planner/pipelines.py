"""Plans pipelines: each class's choice, the schedule, and each stage's layers and recomputation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autotune.cost.blocks import GRADIENT, ONCE, Part
from autotune.cost.footprint import LOSS
from autotune.cost.model import CostModel
from autotune.planner.solver import Factors, weighted_s
from autotune.planner.space import Offer, PlanFamily, Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of
from trainer.layout.schedule import Schedule
from trainer.layout.shape import ModelShape
from trainer.plan import BlockOptions, Recompute

WORTH_MIXING = 0.99  # Blocks of one class get different recomputation only if that takes so much less time.
ROUNDS = 1, 2, 4, 8  # A stage may have so many virtual stages.
WORTH_A_SCHEDULE = 0.005  # Twice the virtual stages, or zero-bubble, must shrink the bubble by this share of a step.


def best_cut(
    layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int], rounds: int = 1
) -> tuple[int, ...] | None:
    """Divides the layers so that the slowest stage is as fast as it can be. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`. It has one
    for each of its `rounds`, but the embedding or the head may have a round to itself.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    sizes = ends[None] - ends[:, None]  # By start and end.
    bounds = [(max(rounds - (stage in (0, stages - 1)), 1), count) for stage, count in enumerate(most)]
    barred = {(low, high): np.where((sizes >= low) & (sizes <= high), 0, np.inf) for low, high in set(bounds)}
    for stage in range(stages):
        before_s = np.append(0, np.cumsum(layer_s[stage]))
        own_s = before_s[None] - before_s[:, None] + (first_s if stage == 0 else 0)
        own_s += last_s if stage == stages - 1 else 0
        both_s = np.maximum(own_s, slowest[:, None], out=own_s) + barred[bounds[stage]]
        back.append(both_s.argmin(0))
        slowest = both_s[back[-1], ends]
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def in_rounds(layers: Sequence[int], rounds: int, head: float) -> tuple[int, ...]:
    """Divides each stage's layers among its virtual stages. The last of all has the `head`, worth so many layers.

    The stages work through a round in step, so their larger virtual stages are in the same rounds.
    """

    def evenly(count: int, parts: int) -> list[int]:
        return [count // parts + (place < count % parts) for place in range(parts)]

    last = min(max(round((layers[-1] + head) / rounds - head), 0), layers[-1] - rounds + 1)
    by_stage = [*(evenly(count, rounds) for count in layers[:-1]), [*evenly(layers[-1] - last, rounds - 1), last]]
    by_stage[0].sort(key=bool)  # Only its first may be empty.
    return tuple(chain(*zip(*by_stage, strict=True)))


def bubble_share(schedule: Schedule, parts: int) -> float:
    """Returns the idle time over a stage's work, if the passes are equal, sends are free and the pipeline fills."""
    return (schedule.stages - 1) * schedule.stages / len(schedule.owners) / parts / (3 if schedule.zero_bubble else 1)


def schedules(shape: ModelShape, stages: int, parts: int) -> list[Schedule]:
    """Lists 1F1B, and the others that could gain enough over a simpler one."""
    able = (False, True) if parts > 1 and any(own[0].deferred_matrices for own in shape.classes.values()) else (False,)
    most = (len(shape.layers) + 2) // stages if parts >= stages else 1
    rounds = sorted({min(count, most) for count in ROUNDS})
    plain, *others = (Schedule(tuple(range(stages)) * count, split) for count in rounds for split in able)
    return [plain, *(each for each in others if bubble_share(each, parts) * (1 + each.zero_bubble) > WORTH_A_SCHEDULE)]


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
    bytes: tuple[float, float, float]  # They are held, and added by a micro-batch in each of its two ways to wait.
    passes_s: dict[Part, float]  # This time comes with the micro-batches.
    once_s: dict[Part, float]


class PipelineSet:
    """The pipelines with so many stages and micro-batches, and one degree of the mixers, which divides the tokens."""

    def __init__(self, space: Space, model: CostModel, stages: int, micro_batches: int, degree: int) -> None:
        self._space, self._model, self._stages, self._micro_batches = space, model, stages, micro_batches
        ranks = max(space.stage_ranks(stages), key=len)
        self._costs, self._hosts = model.of_stage(ranks), hosts_of(space.hosts, ranks)
        self._passes = self._costs.passes([degree_groups(self._hosts, degree)], micro_batches)
        self.schedules = schedules(space.shape, stages, micro_batches)
        sends_s = micro_batches * model.crossing_s(*space.stage_ranks(stages)[:2], micro_batches)
        self._round_s = 2 * sends_s * (1 - model.topology.costs.send_overlap)  # Each further round adds this at least.
        self._room = sum(np.mean(model.topology.part(own).room or 1) for own in space.stage_ranks(stages))
        self._column, self._columns, self.fitted = cache(self._cost), cache(self._class_columns), cache(self._fit)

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
        sizes = np.sum([(cost.held_bytes, cost.saved_bytes, cost.deferred_bytes) for cost in costs], 0)[:, LOSS]
        return _Column(choice, tuple((len(members) * sizes.max(1)).tolist()), passes_s, once_s)

    def _class_columns(self, index: int, shardings: tuple[BlockStrategy, ...]) -> list[_Column]:
        cls, ranks = self._space.classes[index], min(map(len, self._space.stage_ranks(self._stages)))
        tied = len(cls.members[0]) > 1  # ZeRO leaves out a matrix that two stages share.
        choices = self._space.choices(replace(cls, shardings=shardings), ranks)
        return [self._column(index, choice) for choice in choices if not (tied and choice.options.zero_stage)]

    def _estimate_s(self, schedule: Schedule, passes_s: Sequence[float], once_s: float) -> float:
        """Returns a hopeful step time from each class's time. The slowest stage has a whole number of layers."""
        layers, total_s, stages = len(self._space.shape.layers), sum(passes_s), self._stages
        layers_s = sum(s for cls, s in zip(self._space.classes, passes_s, strict=True) if cls.kind in ("attn", "mlp"))
        slowest_s = max(total_s / stages, layers_s * math.ceil(layers / stages) / layers)
        bubble_s = (total_s - slowest_s) / (stages - 1) * bubble_share(schedule, self._micro_batches)
        through_s = total_s / self._micro_batches * (2 / 3 if schedule.zero_bubble else 1)  # One passes all stages.
        sends_s = (len(schedule.owners) // stages - 1) * self._round_s
        return max(slowest_s + bubble_s, through_s) + sends_s + once_s / stages

    def at_least_s(self, factors: Factors, offer: Offer) -> dict[Schedule, float]:
        """It prices only the plain shardings, which is quick."""
        columns = ((self._column(index, sharding) for sharding in own) for index, own in enumerate(offer))
        passes_s = [min(weighted_s(each.passes_s, factors) for each in own) for own in columns]
        return {schedule: self._estimate_s(schedule, passes_s, 0) for schedule in self.schedules}

    def frontier(
        self, limit_bytes: float, factors: Factors, offer: Offer, schedule: Schedule
    ) -> Iterator[tuple[float, Strategy]]:
        """Yields the choices whose mean stage fits, from the fastest to the smallest, each with a hopeful time.

        Each step changes the one class that saves the most memory for its time.
        """
        space, columns = self._space, []
        bubble, (waiting, deferred) = (
            1 + bubble_share(schedule, self._micro_batches),
            _mean_held(schedule, self._micro_batches),
        )
        for index, shardings in enumerate(offer):
            own = []
            for column in self._columns(index, shardings):
                time_s = bubble * weighted_s(column.passes_s, factors) + weighted_s(column.once_s, factors)
                own.append((time_s, column.bytes[0] + waiting * column.bytes[1] + deferred * column.bytes[2], column))
            columns.append(own)

        def estimate_s() -> float:
            once_s = sum(weighted_s(column.once_s, factors) for *_, column in chosen)
            return self._estimate_s(schedule, [weighted_s(column.passes_s, factors) for *_, column in chosen], once_s)

        chosen = [min(own, key=lambda entry: entry[0]) for own in columns]
        hoped_s = estimate_s()
        while True:
            if sum(size for _, size, _ in chosen) <= limit_bytes * self._room:
                yield hoped_s, space.by_class((column.choice for *_, column in chosen), self._micro_batches)
            hoped_s = estimate_s()  # fitted() may undo some of the next step.
            steps = [
                ((other_s - now_s) / (now_bytes - other_bytes), index, place)
                for index, (now_s, now_bytes, _) in enumerate(chosen)
                for place, (other_s, other_bytes, _) in enumerate(columns[index])
                if other_bytes < now_bytes
            ]
            if not steps:
                return
            _, index, place = min(steps)
            chosen[index] = columns[index][place]

    def _fit(self, choices: Strategy, schedule: Schedule, limit_bytes: float) -> Strategy | None:
        """Divides the layers among the stages, and keeps no more recomputation in each than its memory needs."""
        choices = choices.with_chunks({name: self._options(name, own).chunks for name, own in choices.blocks.items()})
        staged = with_stages(self._space, self._model, choices, schedule, limit_bytes)
        return staged and relaxed(self._space, self._model, staged, limit_bytes)


@lru_cache(maxsize=1024)
def _mean_held(schedule: Schedule, parts: int) -> tuple[float, float]:
    """Counts the further micro-batches that wait at a mean block, in each of the two ways, in a full stage."""
    rounds = len(schedule.owners) // schedule.stages
    held = np.minimum([schedule.room(stage, parts) / rounds for stage in range(schedule.stages)], parts)
    return float(held.mean() - 1), float(held.max() - held.mean()) * schedule.zero_bubble


def relaxed(space: Space, model: CostModel, strategy: Strategy, limit_bytes: float) -> Strategy:
    """A later stage holds fewer micro-batches. Each stage's blocks give up recomputation in turn, while it fits."""
    steps: list[list[tuple[str, Recompute]]] = []
    for own in space.layout(strategy).stage_blocks.values():
        blocks = [block for block in reversed(own) if block.layer is not None]
        blocks = [b for b in sorted(blocks, key=attrgetter("kind")) if strategy.blocks[b.name].options.recompute]
        lighter = (b for b in blocks if b.keeps_matmuls and strategy.blocks[b.name].options.recompute is True)
        steps.append([(block.name, "light") for block in lighter])
        steps[-1] += [(block.name, False) for block in blocks]

    def after(counts: Sequence[int]) -> Strategy:
        blocks = dict(strategy.blocks)
        for name, recompute in (step for own, count in zip(steps, counts, strict=True) for step in own[:count]):
            blocks[name] = blocks[name]._replace(options=blocks[name].options._replace(recompute=recompute))
        return replace(strategy, blocks=blocks)

    low, high = np.zeros(len(steps), int), np.array(list(map(len, steps)))
    if not high.any():
        return strategy
    while (low < high).any():  # This bisects in every stage at once.
        middle = (low + high + 1) // 2
        fits = np.array(model.stage_peaks_bytes(space.layout(after(middle.tolist())))) <= limit_bytes
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    changed = after(low.tolist())
    before_s, after_s = (model.predict(space.layout(each)).step_time_s for each in (strategy, changed))
    return changed if after_s < WORTH_MIXING * before_s else strategy


def with_stages(
    space: Space, model: CostModel, choices: Strategy, schedule: Schedule, limit_bytes: float
) -> Strategy | None:
    """A stage that is over the limit is allowed fewer layers, until all fit."""
    stages, rounds = schedule.stages, len(schedule.owners) // schedule.stages
    times_s = model.pass_times_s(choices, space.stage_ranks(stages))
    firsts, most = np.cumsum([0, *map(len, space.shape.layers[:-1])]), [len(space.shape.layers)] * stages
    layer_s = np.add.reduceat(times_s[:, 1:-1], firsts, axis=1)
    choices = replace(choices, owners=schedule.owners * schedule.interleaved).with_step(schedule=schedule.name)
    while layers := best_cut(layer_s, times_s[0, 0], times_s[-1, -1], most, rounds):
        strategy = replace(choices, stages=in_rounds(layers, rounds, times_s[-1, -1] / layer_s[-1].mean()))
        if max(peaks := model.stage_peaks_bytes(space.layout(strategy))) <= limit_bytes:
            return strategy
        for stage, peak in enumerate(peaks):
            if peak > limit_bytes:
                most[stage] = min(layers[stage] - 1, math.ceil(layers[stage] * limit_bytes / peak))
    return None
