"""The 1F1B schedule: what each pipeline stage does in a step, in order.

A stage runs one forward for each stage after it, and then takes turns at one forward and one backward. So it never
holds the activations of more micro-batches than there are stages from it to the last.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Compute(NamedTuple):
    phase: Literal["forward", "backward"]
    part: int  # The micro-batch.


class Swap(NamedTuple):
    """Both stages of an edge make the same one. Sending and receiving at once is what keeps them from a deadlock."""

    edge: int  # Between this stage and the next.
    forward: int | None = None  # The micro-batch whose activations go to the later stage.
    backward: int | None = None  # The one whose gradients go to the earlier.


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


def in_flight(stage: int, stages: int, parts: int) -> int:
    return min(stages - stage, parts)


def interleaved(stages: int, parts: int, backward: bool = True) -> Iterator[tuple[int, Compute | Swap]]:
    """All the stages' programs in one order that keeps each of them, with each swap once."""
    programs = [program(stage, stages, parts, backward)[::-1] for stage in range(stages)]
    while left := sum(map(len, programs)):
        for stage, actions in enumerate(programs):
            while actions and isinstance(actions[-1], Compute):
                yield stage, actions.pop()
            if actions and stage + 1 < stages and programs[stage + 1][-1:] == actions[-1:]:
                programs[stage + 1].pop()
                yield stage, actions.pop()
        assert sum(map(len, programs)) < left, "The stages wait for each other."
