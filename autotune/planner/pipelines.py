"""Searches the pipelines: each class's choice and the schedule, from the fastest that might fit to the smallest."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product, takewhile
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from autotune.cost.footprint import LOSS
from autotune.cost.model import CostModel
from autotune.planner.estimates import PLACES, Choices, Estimates, Weights, bubble_share
from autotune.planner.space import Offer, PlanFamily, Space
from autotune.planner.stages import can_relax, relaxed, with_stages
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of
from trainer.layout.schedule import Schedule
from trainer.layout.shape import ModelShape

ROUNDS = 1, 2, 4, 8  # A stage may have so many virtual stages.
WORTH_A_SCHEDULE = 0.005  # Twice the virtual stages, or zero-bubble, must shrink the bubble by this share of a step.
WORTH_MIXING = 0.99  # Blocks of one class get different recomputation only if that takes so much less time.
SHORT, SLACK = 4, 1.06  # With so few stages a plan is quick to predict, and its estimate has been this much too high.
STAYING = [0, 2, 3]  # These fields of BlockBytes add up over a stage's blocks.

Point = tuple[Choices, float]  # It also has the bytes that all stages hold at the loss.
Search = Iterator[tuple[float, Strategy | None]]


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


class _Rung(NamedTuple):
    rate: float  # This is the time that the step to it costs, for each byte that it saves.
    size_bytes: float
    choice: BlockStrategy


@cache
def _not_recomputed(choice: BlockStrategy) -> BlockStrategy:
    return choice._replace(options=choice.options._replace(recompute=False)) if can_relax(choice) else choice


class PipelineSet:
    """The pipelines with so many stages and micro-batches, and one degree of the mixers."""

    def __init__(self, space: Space, model: CostModel, stages: int, micro_batches: int, degree: int) -> None:
        self._space, self._model, self._stages, self._micro_batches = space, model, stages, micro_batches
        self._estimates = Estimates(space, model, stages, micro_batches, degree)
        self._schedules = schedules(space.shape, stages, micro_batches)
        self._options, self._ladder = cache(self._class_options), cache(self._class_ladder)
        self._staged, self._relaxed = cache(self._with_stages), cache(partial(relaxed, space, model))

    def searches(
        self, limit_bytes: float, weights: Weights, offer: Offer, above: int
    ) -> Iterator[tuple[float, Search]]:
        """Yields a search for each schedule, with a hopeful time. Its plans have a degree that is `above` this."""
        hopes_s = self._estimates.of_offer_s(offer, weights, self._schedules)
        for schedule, hoped_s in zip(self._schedules, hopes_s, strict=True):
            yield hoped_s, self._search(limit_bytes, weights, offer, schedule, above)

    def fits(self, limit_bytes: float, offer: Offer) -> bool:
        """Tries 1F1B, which needs the least memory, with the smallest choices that the estimates allow."""
        plain = self._schedules[0]
        for choices, held_bytes in reversed(list(self._frontier(Weights(), offer, plain))):
            if held_bytes > limit_bytes * self._estimates.room:
                break
            if self._estimates.most_layers(choices, plain, limit_bytes) is not None:
                return bool(self._staged(choices, plain, limit_bytes))
        return False

    def _search(self, limit_bytes: float, weights: Weights, offer: Offer, schedule: Schedule, above: int) -> Search:
        """Yields plans, each with a hopeful time. Before it works one out it yields a time alone, to wait its turn."""
        enough = math.inf  # Past a point at which memory does not bind, there is no need to save more.
        points = takewhile(lambda point: point[0] < enough, enumerate(self._frontier(weights, offer, schedule)))
        for hoped_s, place, choices in self._by_hope(points, limit_bytes, weights, schedule, above):
            yield hoped_s, None
            if not (choices and place < enough and (staged := self._staged(choices, schedule, limit_bytes))):
                continue
            strategy, squeezed = staged
            lighter = self._relaxed(strategy, limit_bytes)
            times_s = {each: self._estimates.of_plan_s(each, weights, schedule) for each in {strategy, lighter}}
            strategy = lighter if times_s[lighter] < WORTH_MIXING * times_s[strategy] else strategy
            yield times_s[strategy] / (SLACK if self._stages <= SHORT else 1), strategy
            enough = enough if squeezed else place

    def _by_hope(
        self, points: Iterator[tuple[int, Point]], limit_bytes: float, weights: Weights, schedule: Schedule, above: int
    ) -> Iterator[tuple[float, int, Choices]]:
        """Yields the frontier's points that may fit, each after its hopeful time and its place, the most hopeful first.

        An early point may fit only if the layers are divided badly, so this is not the frontier's order. Between the
        points it yields a time with no choices, which no later point can beat.
        """
        estimates, before, found = self._estimates, Choices(), list[tuple[float, int, Choices]]()
        for place, (choices, held_bytes) in points:
            # A stage with memory to spare gives up some recomputation, which undoes no more than the last step.
            kept = tuple(map(_not_recomputed, choices))
            bounds, before = {kept, before} if before and kept != choices else {choices}, choices
            if held_bytes > limit_bytes * estimates.room or max(each.tp for each in choices) <= above:
                continue
            if (most := estimates.most_layers(choices, schedule, limit_bytes)) is None:
                continue
            hoped_s, free_s = np.max([estimates.of_choices_s(each, weights, schedule, most) for each in bounds], 0)
            heapq.heappush(found, (hoped_s, place, choices))
            while found and found[0][0] <= free_s:
                yield heapq.heappop(found)
            yield free_s, place, ()
        yield from sorted(found)

    def _frontier(self, weights: Weights, offer: Offer, schedule: Schedule) -> Iterator[Point]:
        """Yields choices from the fastest to the smallest.

        Each step changes the one class that saves the most memory for its time.
        """
        ladders = [self._ladder(index, shardings, weights, schedule) for index, shardings in enumerate(offer)]
        chosen, sizes = [own[0].choice for own in ladders], [own[0].size_bytes for own in ladders]
        yield tuple(chosen), sum(sizes)
        steps = ([(rung, index) for rung in own[1:]] for index, own in enumerate(ladders))
        for rung, index in heapq.merge(*steps, key=lambda step: step[0].rate):
            chosen[index], sizes[index] = rung.choice, rung.size_bytes
            yield tuple(chosen), sum(sizes)

    def _class_ladder(
        self, index: int, shardings: tuple[BlockStrategy, ...], weights: Weights, schedule: Schedule
    ) -> list[_Rung]:
        """Returns one class's own frontier."""
        choices, times_s, sizes = self._options(index, shardings, weights)
        times_s = times_s @ [1 + bubble_share(schedule, self._micro_batches), 1]
        sizes = (sizes @ self._estimates.counts(schedule).mean(0)[:, STAYING].T).max(1)
        left = list(zip(times_s.tolist(), sizes.tolist(), choices, strict=True))
        time_s, size, choice = min(left, key=itemgetter(0))
        found = [_Rung(0, size, choice)]
        while left := [other for other in left if other[1] < size]:
            rates = [(other_s - time_s) / (size - other_bytes) for other_s, other_bytes, _ in left]
            time_s, size, choice = left[rates.index(rate := min(rates))]
            found.append(_Rung(rate, size, choice))
        return found

    def _class_options(
        self, index: int, shardings: tuple[BlockStrategy, ...], weights: Weights
    ) -> tuple[list[BlockStrategy], np.ndarray, np.ndarray]:
        """Returns a class's choices, with their times and their bytes, both summed over the model."""
        cls, costs, per_model = self._space.classes[index], self._estimates.widest, self._estimates.per_model
        fewest = min(map(len, self._space.stage_ranks(self._stages)))
        choices = self._space.choices(replace(cls, shardings=shardings), fewest)
        if len(cls.members[0]) > 1:  # ZeRO leaves out a matrix that two stages share.
            choices = [choice for choice in choices if not choice.options.zero_stage]
        times_s = np.array([costs.times_s(index, choice, weights) for choice in choices])
        sizes = np.array([costs.bytes(index, choice)[:, :, LOSS] for choice in choices])[:, :, STAYING].max(-1)
        sizes[:, PLACES["head"], 1:] = 0  # No micro-batch waits at the head.
        return choices, times_s @ per_model, per_model @ sizes

    def _with_stages(self, choices: Choices, schedule: Schedule, limit_bytes: float) -> tuple[Strategy, bool] | None:
        """Divides the layers among the stages, with the chunks that suit the widest."""
        blocks: dict[str, BlockStrategy] = {}
        for index, (cls, choice) in enumerate(zip(self._space.classes, choices, strict=True)):
            chunked = [choice._replace(options=block[2]) for *_, block in self._estimates.widest.blocks(index, choice)]
            blocks.update(pair for member in cls.members for pair in zip(member, chunked, strict=True))
        strategy = self._space.by_name(blocks, self._micro_batches)
        return with_stages(self._space, self._model, strategy, schedule, limit_bytes)
