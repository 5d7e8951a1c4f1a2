"""The 1F1B schedule: the order of each pipeline stage's forwards, backwards, sends and receives.

A stage runs one forward for each stage after it, and then takes turns at one forward and one backward. So it never
holds the activations of more micro-batches than there are stages from it to the last.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

from trainer.layout.splits.base import Phase


class Compute(NamedTuple):
    phase: Phase
    part: int  # The micro-batch's number.


class Swap(NamedTuple):
    """A send and a receive that both stages of an edge make together. Doing both at once prevents a deadlock."""

    edge: int  # It lies between the stage of this number and the next.
    forward: int | None = None  # The micro-batch whose activations go to the later stage.
    backward: int | None = None  # The micro-batch whose gradients go to the earlier stage.

    @property
    def carried(self) -> list[Compute]:
        both: list[tuple[Phase, int | None]] = [("forward", self.forward), ("backward", self.backward)]
        return [Compute(phase, part) for phase, part in both if part is not None]


def program(stage: int, stages: int, parts: int, backward: bool = True) -> list[Compute | Swap]:
    before, after, ahead = stage - 1, stage, min(stages - 1 - stage, parts) if backward else parts
    actions: list[Compute | Swap] = []
    for part in range(ahead):
        actions += [Swap(before, part), Compute("forward", part), Swap(after, part)]
    if ahead < parts:
        actions.append(Swap(before, ahead))
    for part in range(parts if backward else 0):
        now, following = (n if n < parts else None for n in (part + ahead, part + ahead + 1))
        actions += [] if now is None else [Compute("forward", now)]
        actions += [Swap(after, now, part), Compute("backward", part), Swap(before, following, part)]
    return [action for action in actions if isinstance(action, Compute) or 0 <= action.edge < stages - 1]


@cache
def in_flight(stage: int, stages: int, parts: int) -> int:
    """Counts the most micro-batches whose activations a stage holds at once."""
    if parts > 2 * stages:  # The schedule is in its steady state by then.
        return in_flight(stage, stages, 2 * stages)
    passes = (action for action in program(stage, stages, parts) if isinstance(action, Compute))
    return max(accumulate(1 if action.phase == "forward" else -1 for action in passes))
