"""Pipeline schedules: the order of every stage's passes, sends and receives.

A *stage* is a set of ranks, and a *virtual stage* is a run of layers. Under 1F1B each stage has one virtual stage, and
when interleaved it has several. A zero-bubble schedule also puts off the matmuls for the weights' gradients, which no
other stage waits for, to fill the time in which a stage would be idle.

All three come from acting out one rule, with passes of equal length. The result is a single order for all stages, in
which a pass comes after all that it needs. Each stage keeps to that order, so none can wait for another for ever.
"""

from collections import Counter, defaultdict, deque
from functools import cache, lru_cache
from itertools import count, pairwise
from typing import Literal, NamedTuple

import numpy as np

from trainer.layout.ranges import partition
from trainer.plan import ScheduleName

Work = Literal["forward", "backward", "weights"]
WORKS: tuple[Work, ...] = "forward", "backward", "weights"
STEADY_ROUNDS = 4  # A schedule repeats itself before so many rounds of micro-batches have entered it.


class Compute(NamedTuple):
    work: Work
    part: int  # The micro-batch's number.
    virtual: int

    @property
    def following(self) -> "Compute":
        """This is the pass that takes its result, if the pipeline has that virtual stage."""
        return Compute(self.work, self.part, self.virtual + (1 if self.work == "forward" else -1))


class Swap(NamedTuple):
    """Sends and receives that two stages launch together. Each goes on, and waits only when it needs what comes."""

    ends: tuple[int, int]  # The lower stage comes first.
    carried: tuple[Compute, ...]  # The results of these passes travel.


class Schedule(NamedTuple):
    owners: tuple[int, ...] = (0,)  # This has each virtual stage's stage. Neighbours differ.
    zero_bubble: bool = False

    @property
    def stages(self) -> int:
        return max(self.owners) + 1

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
        self.forwards = deque(Compute("forward", p, v) for each in rounds for v in own for p in each)
        self._backwards = deque(
            Compute("backward", p, v) for each in rounds for v in own[::-1] for p in each if backward
        )
        self._weights, self._splits, self._running = deque[Compute](), schedule.zero_bubble, 0
        self.room = schedule.room(stage, parts) if backward else len(self.forwards)

    def __bool__(self) -> bool:
        return bool(self.forwards or self._backwards or self._weights)

    def take(self, ready: set[Compute], most: int) -> Compute | None:
        """Counting those that wait for their weights' pass, it holds no more micro-batches than `most`."""
        if self.forwards and self.forwards[0] in ready and self._running < self.room:
            if self._running + len(self._weights) >= most:
                return self._weights.popleft()
            self._running += 1
            return self.forwards.popleft()
        if self._backwards and self._backwards[0] in ready:
            self._running -= 1
            self._weights += [self._backwards[0]._replace(work="weights")] * self._splits
            return self._backwards.popleft()
        return self._weights.popleft() if self._weights else None


@lru_cache(maxsize=256)
def _order(schedule: Schedule, parts: int, backward: bool) -> tuple[Compute | Swap, ...]:
    owners, order = schedule.owners, list[Compute | Swap]()
    queues = [_StageQueues(schedule, stage, parts, backward) for stage in range(schedule.stages)]
    ready, running = {Compute("forward", part, 0) for part in range(parts)}, dict[int, tuple[int, Compute]]()
    # An interleaved stage runs far enough ahead to hide its sends, but only if the order leaves them time to travel.
    lag, travelling = schedule.interleaved and not schedule.zero_bubble, list[Compute]()
    for tick in count():
        most = max(queue.room for queue in queues)
        for stage, queue in enumerate(queues):
            if stage not in running and (taken := queue.take(ready, most)):
                running[stage] = tick + (taken.work == "backward" and not schedule.zero_bubble), taken
        idle = not (running or travelling)
        ready.update(travelling)
        travelling.clear()
        if idle and not any(queues):
            break
        for queue in queues if idle else ():  # Stages in an unusual order may need more room.
            queue.room += bool(queue.forwards) and queue.forwards[0] in ready
        sent = defaultdict(list)
        for stage in sorted(stage for stage, (end, _) in running.items() if end == tick):
            order.append(done := running.pop(stage)[1])
            if done.work == "weights" or (following := done.following).virtual < 0:
                continue
            if following.virtual == len(owners):
                ready.add(done._replace(work="backward"))
            else:
                (travelling.append if lag else ready.add)(following)
                sent[min(stage, other := owners[following.virtual]), max(stage, other)].append(done)
        order += (Swap(ends, tuple(carried)) for ends, carried in sorted(sent.items()))
    return tuple(order)


@lru_cache(maxsize=256)
def _held(schedule: Schedule, parts: int) -> list[np.ndarray]:
    own = [schedule.virtual_of(stage) for stage in range(schedule.stages)]
    done, found = Counter[tuple[Work, int]](), [set[tuple[int, ...]]() for _ in own]
    for work, _, virtual in (each for each in schedule.order(parts) if isinstance(each, Compute)):
        if work == "backward":
            stage = schedule.owners[virtual]
            waiting = (done["forward", v] - done["backward", v] for v in own[stage])
            deferred = ((done["backward", v] - done["weights", v]) * schedule.zero_bubble for v in own[stage])
            found[stage].add((*waiting, *deferred))
        done[work, virtual] += 1
    return [np.array(sorted(moments)).reshape(len(moments), 2, -1) for moments in found]
