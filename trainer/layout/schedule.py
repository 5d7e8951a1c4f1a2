"""Pipeline schedules: the order of every stage's passes, sends and receives.

A *stage* is a set of ranks, and a *virtual stage* is a run of layers. Under 1F1B each stage has one virtual stage, and
when interleaved it has several. A zero-bubble schedule also puts off the matmuls for the weights' gradients, which no
other stage waits for, to fill the time in which a stage would be idle.

All three come from acting out one rule, with passes of equal length. The result is a single order for all stages, in
which a pass comes after all that it needs. Each stage keeps to that order, so none can wait for another for ever.
"""

from collections import defaultdict, deque
from functools import cache, lru_cache
from itertools import pairwise, starmap
from typing import Literal, NamedTuple

import numpy as np

from trainer.layout.ranges import partition
from trainer.plan import ScheduleName

Work = Literal["forward", "backward", "weights"]
WORKS: tuple[Work, ...] = "forward", "backward", "weights"
STEADY_ROUNDS = 4  # A schedule repeats itself before so many rounds of micro-batches have entered it.


# These are a Compute and a Swap as plain tuples, which are several times as quick to make. The planner needs millions.
Pass = tuple[Work, int, int]
Step = Pass | tuple[tuple[int, int], list[Pass]]


def following(done: Pass) -> Pass:
    work, part, virtual = done
    return work, part, virtual + (1 if work == "forward" else -1)


class Compute(NamedTuple):
    work: Work
    part: int  # The micro-batch's number.
    virtual: int

    @property
    def following(self) -> "Compute":
        """This is the pass that takes its result, if the pipeline has that virtual stage."""
        return Compute(*following(self))


class Swap(NamedTuple):
    """Sends and receives that two stages launch together. Each goes on, and waits only when it needs what comes."""

    ends: tuple[int, int]  # The lower stage comes first.
    carried: tuple[Compute, ...]  # The results of these passes travel.


class Schedule(NamedTuple):
    owners: tuple[int, ...] = (0,)  # This has each virtual stage's stage. Neighbours differ.
    zero_bubble: bool = False

    @property
    @cache  # noqa: B019
    def stages(self) -> int:
        return max(self.owners) + 1

    @property
    def rounds(self) -> int:
        """This counts a stage's virtual stages, if all stages have the same number."""
        return len(self.owners) // self.stages

    @property
    def interleaved(self) -> bool:
        return len(self.owners) > self.stages

    @property
    def name(self) -> ScheduleName | None:
        """This is what a plan calls it. A plan for 1F1B need say nothing."""
        return "zero-bubble" if self.zero_bubble else "interleaved" if self.interleaved else None

    @property
    def links(self) -> list[tuple[int, int]]:
        return sorted({(min(pair), max(pair)) for pair in pairwise(self.owners)})

    def virtual_of(self, stage: int) -> list[int]:
        return [virtual for virtual, owner in enumerate(self.owners) if owner == stage]

    @property
    @cache  # noqa: B019
    def round(self) -> int:
        """So many micro-batches keep a stage busy until the first of them comes back to it."""
        gaps = (b - a for stage in range(self.stages) for a, b in pairwise(self.virtual_of(stage)))
        return max(gaps) if self.interleaved else self.stages

    def room(self, stage: int, parts: int) -> int:
        """Counts the forwards that a stage may run ahead of its backwards."""
        own, largest = self.virtual_of(stage), -(-parts // max(parts // self.round, 1))
        # As in Megatron, an interleaved stage runs twice as far ahead of the next one, which hides the sends.
        return (1 + self.interleaved) * (len(self.owners) - 1 - own[-1]) + (len(own) - 1) * largest + 1

    def order(self, parts: int, backward: bool = True) -> tuple[Compute | Swap, ...]:
        """Lists the passes as they end, each followed by its send.

        A stage so launches a receive before the pass that it is running when the other stage sends.
        """
        return _order(self, parts, backward)

    def steps(self, parts: int) -> list[Step]:
        """Returns the same order as plain tuples."""
        return _steps(self, parts, True)

    def program(self, stage: int, parts: int, backward: bool = True) -> list[Compute | Swap]:
        """Returns one stage's part of the order."""
        return [
            each
            for each in self.order(parts, backward)
            if (stage in each.ends if isinstance(each, Swap) else self.owners[each.virtual] == stage)
        ]

    def held(self, parts: int) -> list[np.ndarray]:
        """For each stage, counts the micro-batches that it holds at each moment at which a backward begins.

        The axes are the moment, whether they wait for their backward or their weights' pass, and the virtual stage.
        """
        if (rounds := parts // self.round) >= STEADY_ROUNDS:  # Fewer rounds serve, if the largest is as large.
            more = (-(-parts // rounds) - self.round) * self.interleaved
            parts = (STEADY_ROUNDS - 1) * self.round + min((STEADY_ROUNDS - 1) * more, self.round - 1)
        return _held(self, parts)


class _StageQueues:
    """A stage runs a forward if it has room for one, or else a backward, or else a weights' pass."""

    def __init__(self, schedule: Schedule, stage: int, parts: int, backward: bool) -> None:
        own = schedule.virtual_of(stage)
        rounds = partition(range(parts), max(parts // schedule.round, 1))
        self.forwards = deque[Pass](("forward", p, v) for each in rounds for v in own for p in each)
        self._backwards = deque[Pass](
            ("backward", p, v) for each in rounds for v in own[::-1] for p in each if backward
        )
        self._weights, self._splits, self._running = deque[Pass](), schedule.zero_bubble, 0
        self.room = schedule.room(stage, parts) if backward else len(self.forwards)

    def __bool__(self) -> bool:
        return bool(self.forwards or self._backwards or self._weights)

    def take(self, ready: set[Pass], most: int) -> Pass | None:
        """Counting those that wait for their weights' pass, it holds no more micro-batches than `most`."""
        if self.forwards and self.forwards[0] in ready and self._running < self.room:
            if self._running + len(self._weights) >= most:
                return self._weights.popleft()
            self._running += 1
            return self.forwards.popleft()
        if self._backwards and self._backwards[0] in ready:
            self._running -= 1
            _, part, virtual = taken = self._backwards.popleft()
            if self._splits:
                self._weights.append(("weights", part, virtual))
            return taken
        return self._weights.popleft() if self._weights else None


@lru_cache(maxsize=256)
def _order(schedule: Schedule, parts: int, backward: bool) -> tuple[Compute | Swap, ...]:
    return tuple(
        Compute(*step) if len(step) == 3 else Swap(step[0], tuple(starmap(Compute, step[1])))
        for step in _steps(schedule, parts, backward)
    )


@lru_cache(maxsize=256)
def _steps(schedule: Schedule, parts: int, backward: bool) -> list[Step]:
    owners, steps = schedule.owners, list[Step]()
    queues = [_StageQueues(schedule, stage, parts, backward) for stage in range(schedule.stages)]
    ready: set[Pass] = {("forward", part, 0) for part in range(parts)}
    running, most = dict[int, Pass](), max(queue.room for queue in queues)
    # An interleaved stage runs far enough ahead to hide its sends, but only if the order leaves them time to travel.
    lag, travelling = schedule.interleaved and not schedule.zero_bubble, list[Pass]()
    while True:  # Each turn is a tick. A whole backward takes two, and any other pass one.
        ending, busy = list[tuple[int, Pass]](), bool(running)
        for stage, queue in enumerate(queues):
            if stage in running:
                ending.append((stage, running.pop(stage)))
            elif taken := queue.take(ready, most):
                busy = True
                if taken[0] == "backward" and not schedule.zero_bubble:
                    running[stage] = taken
                else:
                    ending.append((stage, taken))
        if not (busy or travelling):
            if not any(queues):
                return steps
            for queue in queues:  # Stages in an unusual order may need more room.
                queue.room += bool(queue.forwards) and queue.forwards[0] in ready
                most = max(most, queue.room)
        ready.update(travelling)
        travelling.clear()
        sent = defaultdict(list)
        for stage, done in ending:
            steps.append(done)
            work, part, virtual = later = following(done)
            if virtual == len(owners):
                ready.add(("backward", part, virtual - 1))
            elif work != "weights" and virtual >= 0:
                (travelling.append if lag else ready.add)(later)
                other = owners[virtual]
                sent[(stage, other) if stage < other else (other, stage)].append(done)
        steps += sorted(sent.items())


@lru_cache(maxsize=256)
def _held(schedule: Schedule, parts: int) -> list[np.ndarray]:
    own = [schedule.virtual_of(stage) for stage in range(schedule.stages)]
    counts, found = [[0] * 2 * len(each) for each in own], [set[tuple[int, ...]]() for _ in own]
    places = [(stage, own[stage].index(virtual), len(own[stage])) for virtual, stage in enumerate(schedule.owners)]
    for work, _, virtual in (step for step in schedule.steps(parts) if len(step) == 3):
        stage, place, rounds = places[virtual]
        held = counts[stage]
        if work == "forward":
            held[place] += 1
        elif work == "backward":
            found[stage].add(tuple(held))
            held[place] -= 1
            held[rounds + place] += schedule.zero_bubble
        else:
            held[rounds + place] -= 1
    return [np.array(sorted(moments)).reshape(len(moments), 2, -1) for moments in found]
