"""A training run's orders and answers, beyond those of workers/messages.py."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.run.companions import Companions
from trainer.step import Trainer
from trainer.workers.messages import Answer, Message

# Runs a step's forward and backward, which it is given, and returns the peak memory. It raises past the limit.
PeakMeter = Callable[[Trainer, Callable[[], None]], int]


@dataclass(frozen=True)
class Source:
    """The state that the survivors hold."""

    plan: Plan
    ranks: list[int | None]  # Each member's rank under that plan. None for one that holds nothing.


class Join(Message):
    """Answered by Ready: it is in the new world, has its part of the state, and still keeps its old part."""

    generation: int
    workers: list[int]  # By rank.
    connect_s: float
    plan: Plan | None  # None: only save the state that is held, and answer Done.
    source: Source | Path | None  # The peers, a checkpoint, or the start weights.
    last: "StepReport | None"  # A member that has this step's gradient and has not applied it does so first.
    checkpoints: Path  # For a save with no plan: the run's folder may have moved.


class Ready(Answer):
    pass


class Call(Message):
    """Answered by Result, with function(worker, *args)."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class TryStep(Message):
    """After Ready: it makes the next step under the new plan, and still keeps its old part. Answered by StepTried.

    The step counts only once all have answered. Until then a fault leaves the state as it was before the Join.
    """

    meter: PeakMeter


class StepTried(Answer):
    report: "StepReport"
    peak_bytes: int


class Go(Message):
    """It drops the old part, sends a StepReport for each step, and ends with Paused."""

    shares: tuple[float, ...] | None
    evaluate: bool  # First: the last step was a TryStep, or its evaluation was cut short.
    save: bool = False  # Then: the last step is to be saved.
    until: int | None = None  # The step after which to pause.


class StepReport(Message):
    """Sent past the commit point, before the update. So any report proves that every rank has its whole gradient."""

    step: int
    loss: float
    grad_norm: float
    step_time_s: float
    # The device's time since the commit before: "work" is forward and backward, "wait" is for collectives, and the
    # rest are "update", "data", "checkpoint" and "evaluation".
    laps_s: dict[str, float]
    tokens: int  # Without padding.
    labels: int


class Evaluated(Message):
    step: int
    loss: float


class Saving(Message):
    """Rank 0 waits for this to be sent back, once the step's line and the ledger are written."""


class Saved(Message):
    from_thread = True
    step: int
    stall_s: float
    write_s: float
    problem: str | None


class Paused(Answer):
    signalled: bool
    laps_s: dict[str, float]  # Since the last commit.


class TimeLinks(Message):
    best_s: dict[Link, float | None]


class LinkTimes(Answer):
    times_s: dict[Link, float]  # Of those that it is an end of.


class Settle(Message):
    """Answered by Done, once no save is being written."""


class ModelFiles(Message):
    """To rank 0, before Finish."""

    files: Companions


class Finish(Message):
    save: bool


class Done(Answer):
    problem: str | None = None  # What could not be saved.
