"""What the supervisor and its workers tell each other. A message is a kind and a value.

| order | value | answer |
|---|---|---|
| | | "hello", once the worker's device works |
| "join" | Join | "ready": it is in the new world, has its part of the state, and still keeps its old part |
| "go" | Go | it drops the old part, sends each "step", and ends with "paused" |
| "pause", "save" | | none: they are rank 0's votes at the next commit |
| "probe" | links, each with its best time | "probed", with the times of those that it is an end of |
| "settle" | | "settled", once no save is being written |
| "companions" | the files to save with the model | none: it goes to rank 0, before "finish" |
| "finish" | whether to save | "done", with what could not be saved |
| "fence", then "break" | | "fenced", then "standing", with the step of the state that it holds |
"""

from dataclasses import dataclass
from pathlib import Path

from trainer.plan import Plan


@dataclass(frozen=True)
class Source:
    """The state that the survivors hold."""

    plan: Plan
    ranks: list[int | None]  # Each member's rank under that plan. None for one that holds nothing.


@dataclass(frozen=True)
class Join:
    generation: int
    workers: list[int]  # By rank.
    connect_s: float
    plan: Plan | None  # None: only save the state that is held, and answer "done".
    source: Source | Path | None  # The peers, a checkpoint, or the start weights.
    last: "StepReport | None"  # A member that has this step's gradient and has not applied it does so first.
    checkpoints: Path  # For a save with no plan: the run's folder may have moved.


@dataclass(frozen=True)
class Go:
    shares: tuple[float, ...] | None
    evaluate: bool  # First: the last step's evaluation was cut short.


@dataclass(frozen=True)
class StepReport:
    """Sent past the commit point, before the update. So any report proves that every rank has its whole gradient."""

    step: int
    loss: float
    grad_norm: float
    step_time_s: float
    # The device's time since the commit before: "work" is forward and backward, "wait" is for collectives, and the
    # rest are "update", "data", "checkpoint" and "evaluation".
    laps_s: dict[str, float]
