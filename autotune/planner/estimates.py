"""Quick and hopeful estimates of a pipeline's time and memory, from each class's choice and with no layout.

They take every layer to be the model's mean layer. Dividing the real layers and acting a schedule out take hundreds of
times as long, so the planner does that only for the pipelines that these estimates leave a chance. They are not
strict bounds: where stages or layers are unequal, an estimate can be a few percent too high.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, reduce
from itertools import pairwise, starmap

import numpy as np

from autotune.cost.blocks import GRADIENT, ONCE, Part, Priced
from autotune.cost.model import CostModel
from autotune.planner.solver import weighted_s
from autotune.planner.space import Offer, Space
from autotune.planner.stages import fewest_layers
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of
from trainer.layout.schedule import Schedule
from trainer.layout.shape import ModelShape

ALIKE = 0.9  # Layers count as alike if the smallest has this share of the largest's weights.
GRAIN = 4  # Where layers differ, a stage may lose less to rounding, so a mean layer is dealt out in so many parts.
PLACES = {"embed": 1, "head": 2}  # These are in the first and the last stage. The blocks of the layers have place 0.

Weights = frozenset[tuple[Part, float]]  # These are the planner's factors, in a form that a cache takes.
Choices = tuple[BlockStrategy, ...]  # It has one for each class.


def bubble_share(schedule: Schedule, parts: int) -> float:
    """Returns the idle time over a stage's work, if the passes are equal, sends are free and the pipeline fills."""
    return (schedule.stages - 1) / schedule.rounds / parts / (3 if schedule.zero_bubble else 1)


@lru_cache(maxsize=1024)
def held_counts(schedule: Schedule, parts: int, most_waiting: float) -> np.ndarray:
    """Returns how many times a mean block holds each field of BlockBytes, by stage and at two moments.

    A stage is fullest when most micro-batches wait for their backward, or else near the end, when most wait for their
    weights' pass. Schedule.held has every moment, but must act the schedule out.
    """
    held = np.minimum([schedule.room(stage, parts) / schedule.rounds for stage in range(schedule.stages)], parts)
    found = np.zeros((schedule.stages, 2, 4))
    found[..., 0], found[..., 2] = 1, held[:, None] - 1
    if schedule.zero_bubble:
        found[:, 0, 3] = held[0] - held
        found[:, 1, 2], found[:, 1, 3] = 1 / schedule.rounds - 1, held[0] - held + held[-1] - 1 / schedule.rounds
    found[..., 2:] *= np.minimum(most_waiting / np.maximum(found[..., 2:].sum(-1, keepdims=True), 1e-9), 1)
    return found


@lru_cache(maxsize=4)
def _grain(shape: ModelShape) -> int:
    sizes = [sum(param.elements(param.whole) for block in layer for param in block.matrices) for layer in shape.layers]
    return 1 if min(sizes) >= ALIKE * max(sizes) else GRAIN


class StageCosts:
    """What each choice of a class adds to a mean layer, to the embedding and to the head, on a stage's ranks."""

    def __init__(self, space: Space, model: CostModel, ranks: range, micro_batches: int, degree: int) -> None:
        self._space, self._costs, self._hosts = space, model.of_stage(ranks), hosts_of(space.hosts, ranks)
        self._passes = self._costs.passes([degree_groups(self._hosts, degree)], micro_batches)
        self._tightness = model.topology.part(ranks).tightness
        self.blocks, self.times_s, self.bytes = cache(self._blocks), cache(self._times_s), cache(self._bytes)

    def _blocks(self, index: int, choice: BlockStrategy) -> list[tuple[int, float, Priced]]:
        """Lists the blocks of a class's first member, each with its place, its weight there, and the best chunks."""
        cls, groups, found = self._space.classes[index], degree_groups(self._hosts, choice.tp), []
        for name in cls.members[0]:
            place = PLACES.get(name, 0)
            options = self._costs.with_fastest_chunks(name, groups, choice.options, self._passes)
            weight = 1 if place else len(cls.members) / len(self._space.shape.layers)
            found.append((place, weight, (name, groups, options, self._passes)))
        return found

    def _times_s(self, index: int, choice: BlockStrategy, weights: Weights) -> np.ndarray:
        """Returns the time that comes with the micro-batches and the time that comes once, each by place."""
        found, factors = np.zeros((2, 3)), dict(weights)
        for place, weight, block in self.blocks(index, choice):
            cost = self._costs.of(*block)
            once_s = weighted_s({part: cost.parts_s[part] for part in ONCE}, factors)
            backlog_s = factors.get(GRADIENT, 1) * cost.backlog_s[0]
            found[:, place] = weight * (weighted_s(cost.parts_s, factors) - once_s), weight * (once_s + backlog_s)
        return found

    def _bytes(self, index: int, choice: BlockStrategy) -> np.ndarray:
        """The axes are the place, the fields of BlockBytes, the moment and the rank."""
        found = np.zeros((3, 4, len(self._tightness), sum(self._hosts)))
        for place, weight, block in self.blocks(index, choice):
            found[place] = weight * self._tightness * np.array(self._costs.bytes_of(*block))
        return found


class Estimates:
    """These are for so many stages and micro-batches, and one degree of the mixers, which divides the tokens."""

    def __init__(self, space: Space, model: CostModel, stages: int, micro_batches: int, degree: int) -> None:
        self._space, self._model, self._stages, self._micro_batches = space, model, stages, micro_batches
        self._ranks, self._layers = space.stage_ranks(stages), len(space.shape.layers)
        self._costs_on = cache(lambda ranks: StageCosts(space, model, ranks, micro_batches, degree))
        self._widest = max(self._ranks, key=model.topology.count)
        self._grain = _grain(space.shape)
        self.per_model = np.array([self._layers, 1, 1])  # The model has each place so many times.

    @cached_property
    def widest(self) -> StageCosts:
        return self._costs_on(self._widest)

    @cached_property
    def _alike(self) -> list[tuple[StageCosts, list[int]]]:
        """This groups the stages that have the same costs."""
        found: dict[object, list[int]] = {}
        for stage, ranks in sorted(enumerate(self._ranks), key=lambda entry: entry[1] != self._widest):
            found.setdefault(self._model.of_stage(ranks), []).append(stage)
        return [(self._costs_on(self._ranks[stages[0]]), stages) for stages in found.values()]

    @cached_property
    def room(self) -> float:
        """This is the memory of all stages, in units of the widest's."""
        room = self._model.topology.room or [1.0] * self._ranks[-1].stop
        return sum(max(room[rank] for rank in own) for own in self._ranks) / min(room[rank] for rank in self._widest)

    @cached_property
    def _round_s(self) -> float:
        """A further round takes each micro-batch over both of a stage's links, in both directions."""
        ring = [(self._ranks[0], self._ranks[-1]), *pairwise(self._ranks)]
        sends_s = np.array([self._model.crossing_s(*ends, self._micro_batches) for ends in ring])
        taken = 2 * self._micro_batches * (1 - self._model.topology.costs.send_overlap)
        return float(taken * (sends_s + np.roll(sends_s, 1)).min())

    def counts(self, schedule: Schedule) -> np.ndarray:
        return held_counts(schedule, self._micro_batches, self._model.most_waiting(self._micro_batches))

    def most_layers(self, choices: Choices, schedule: Schedule, limit_bytes: float) -> np.ndarray | None:
        """Returns how many layers each stage has memory for, or None if those are too few."""
        counts, most = self.counts(schedule), np.empty(self._stages)
        for costs, stages in self._alike:
            layer, embed, head = np.reshape(sum(starmap(costs.bytes, enumerate(choices))), (3, 4, -1))
            room = np.full((len(stages), 2, layer.shape[1]), limit_bytes) - layer[1]
            if 0 in stages:
                room[stages.index(0)] -= counts[0] @ embed
            if (last := self._stages - 1) in stages:
                room[stages.index(last)] -= head[0]
            most[stages] = (room / np.maximum(counts[stages] @ layer, 1)).min((1, 2))
        parts = np.floor(np.minimum(most, self._layers) * self._grain)
        if parts.sum() < self._layers * self._grain or (parts < fewest_layers(self._stages, schedule.rounds)).any():
            return None
        return np.asarray(parts / self._grain)

    def of_offer_s(self, offer: Offer, weights: Weights, schedules: Sequence[Schedule]) -> list[float]:
        """It prices only the plain shardings, with no limit of memory."""
        passes_s = np.empty((self._stages, 3))
        for costs, stages in self._alike:
            by_class = ([costs.times_s(index, each, weights) for each in own] for index, own in enumerate(offer))
            passes_s[stages] = sum(reduce(np.minimum, own)[0] for own in by_class)
        (dealt_s,) = self._dealt_s(passes_s)
        return [self._by_place_s(schedule, passes_s.min(0), dealt_s) for schedule in schedules]

    def of_choices_s(self, choices: Choices, weights: Weights, schedule: Schedule, most: np.ndarray) -> list[float]:
        """Returns the time if each stage holds no more layers than `most`, and the time with no such limit."""
        times_s = np.empty((self._stages, 2, 3))
        for costs, stages in self._alike:
            times_s[stages] = sum(costs.times_s(index, choice, weights) for index, choice in enumerate(choices))
        passes_s, once_s = times_s.min(0)
        once_s = float(once_s @ self.per_model) / self._stages
        return [
            self._by_place_s(schedule, passes_s, dealt_s) + once_s for dealt_s in self._dealt_s(times_s[:, 0], most)
        ]

    def of_plan_s(self, strategy: Strategy, weights: Weights, schedule: Schedule) -> float:
        """It has each stage's true time, and estimates only what the schedule adds."""
        factors, stages = dict(weights), self._model.stage_parts_s(self._space.layout(strategy))
        gradient_s, optimizer_s = ([factors.get(part, 1) * own[part] for own in stages] for part in ONCE)
        passes_s = np.array([weighted_s(own, factors) for own in stages]) - gradient_s - optimizer_s
        once_s = max(optimizer_s) + min(gradient_s[0], gradient_s[passes_s.argmax()])
        head_s = weighted_s({part: time_s for part, time_s in stages[-1].items() if "head" in part}, factors)
        return self._step_s(schedule, passes_s.sum(), passes_s.max(), head_s) + once_s

    def _dealt_s(self, passes_s: np.ndarray, *limits: np.ndarray) -> list[float]:
        """Deals each layer to the stage that then ends first, within each of the limits and last within none.

        It returns the slowest stage's time for each of those.
        """
        ends_s = np.zeros(self._stages)
        ends_s[0], ends_s[-1] = passes_s[0, 1], passes_s[-1, 2]
        counts = np.arange(1, self._layers * self._grain + 1) / self._grain
        loads_s, last = ends_s[:, None] + passes_s[:, :1] * counts, len(counts) - 1
        within = [*(loads_s[counts <= most[:, None]] for most in limits), loads_s.ravel()]
        return [float(np.partition(each, last)[last]) for each in within]

    def _by_place_s(self, schedule: Schedule, passes_s: np.ndarray, dealt_s: float) -> float:
        layer_s, *ends_s = passes_s.tolist()
        end_s = max(ends_s) + max(schedule.rounds - 1, 1) / self._grain * layer_s
        return self._step_s(schedule, self._layers * layer_s + sum(ends_s), max(dealt_s, end_s), ends_s[1])

    def _step_s(self, schedule: Schedule, total_s: float, slowest_s: float, head_s: float) -> float:
        bubble_s = max(total_s - slowest_s, 0) / (self._stages - 1) * bubble_share(schedule, self._micro_batches)
        # The head runs for each micro-batch, after the first has gone through all stages and before the last goes back.
        through_s = head_s + (total_s - head_s) / self._micro_batches * (2 / 3 if schedule.zero_bubble else 1)
        return float(max(slowest_s + bubble_s, through_s) + (schedule.rounds - 1) * self._round_s)
