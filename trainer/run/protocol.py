"""A training run's orders and answers, beyond those of workers/messages.py."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.engine.engine import Engine
from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.run.worker.integrity import Finding
from trainer.workers.messages import Answer, Message

# "work" is the forward and the backward, and "wait" is for collectives.
LAPS = "work", "wait", "update", "data", "checkpoint", "evaluation", "checks"
REPORT = np.dtype(
    [
        *[("zero", "<i8"), ("step", "<i8"), ("loss", "<f8"), ("grad_norm", "<f8"), ("step_time_s", "<f8")],
        *[("laps_s", "<f8", len(LAPS)), ("tokens", "<i8"), ("labels", "<i8")],
    ]
)
# Runs a step's forward and backward, which it is given, and returns the peak memory. It raises past the limit.
PeakMeter = Callable[[Engine, Callable[[], None]], int]


@dataclass(frozen=True)
class Source:
    """The state that the survivors hold."""

    plan: Plan
    ranks: list[int | None]  # Each member's rank under that plan. None for one that holds nothing.


@dataclass(frozen=True)
class Briefing:
    plan: Plan | None  # None: only save the state that is held, and answer Done.
    source: Source | Path | None  # The peers, a checkpoint, or the start weights.
    checkpoints: Path  # For a save with no plan: the run's folder may have moved.


class Join(Message):
    """Answered by Ready: it is in the new world, has its part of the state, and still keeps its old part."""

    generation: int
    rank: int
    world_size: int
    connect_s: float
    holds: bool  # Whether its old part is wanted.
    last: tuple[int, float, float] | None  # A step, its loss and its norm. One that has not applied it does so first.
    briefing: Briefing | None  # It grows with the world, so only rank 0 gets it, and relays it.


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


class Reshare(Message):
    """Answered by Done. Only rank 0 gets the shares, and relays them."""

    shares: tuple[float, ...] | None


class Go(Message):
    """It drops the old part, sends a StepReport for each step, and ends with Paused."""

    evaluate: bool  # First: the last step was a TryStep, or its evaluation was cut short.
    save: bool = False  # Then: the last step is to be saved.
    until: int | None = None  # The step after which to pause.


class StepReport(Message):
    """Sent past the commit point, before the update. So any report proves that every rank has its whole gradient."""

    step: int
    loss: float
    grad_norm: float
    step_time_s: float
    laps_s: dict[str, float]  # Those of LAPS that it had since the commit before, in the device's time.
    tokens: int  # Without padding.
    labels: int

    def packed(self) -> bytes:
        """As it travels: one of the supervisor's Readings."""
        laps_s = [self.laps_s.get(lap, 0.0) for lap in LAPS]
        row = 0, self.step, self.loss, self.grad_norm, self.step_time_s, laps_s, self.tokens, self.labels
        return np.array(row, REPORT).tobytes()

    @classmethod
    def unpacked(cls, row: np.void) -> "StepReport":
        _, step, loss, grad_norm, step_time_s, _, tokens, labels = row.item()
        laps = {lap: lap_s for lap, lap_s in zip(LAPS, row["laps_s"].tolist(), strict=True) if lap_s}
        return cls(step, loss, grad_norm, step_time_s, laps, tokens, labels)


class Mismatch(Message):
    """From rank 0. Every rank has found it, and waits to be halted, unless it is only that the devices are UNALIKE."""

    finding: Finding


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


class Signalled(Message):
    """From a worker that has had a signal to stop, and whose world was halted before it could say so with Paused."""


class TimeLinks(Message):
    best_s: dict[Link, float | None]


class LinkTimes(Answer):
    times_s: dict[Link, float]  # Of those that it is an end of.


class Settle(Message):
    """Answered by Done, once no save is being written."""


class Finish(Message):
    save: bool


class Done(Answer):
    problem: str | None = None  # What could not be saved.
