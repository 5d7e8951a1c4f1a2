"""A training run's orders and answers, beyond those of workers/messages.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.engine.engine import FIGURES, Engine
from trainer.engine.micro_batches import Spread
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
        *[("documents", "<i8"), ("longest", "<i8"), ("imbalance", "<f8"), ("work", "<f8")],
        ("figures", "<f8", len(FIGURES)),  # NaN stands for one that the step lacks.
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
    """Has a worker enter a new world. It answers Ready once it has its part of the state, and keeps its old part."""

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
    """Has a worker answer with the Result of function(worker, *args)."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class TryStep(Message):
    """Has a worker that is Ready make the next step, and answer StepTried. It still keeps its old part.

    The step counts only once all have answered. Until then a fault leaves the state as it was before the Join.
    """

    meter: PeakMeter


class StepTried(Answer):
    report: "StepReport"
    peak_bytes: int


class Reshare(Message):
    """Gives the ranks new shares of the tokens, and is answered by Done. Only rank 0 gets them, and relays them."""

    shares: tuple[float, ...] | None


class Go(Message):
    """Has a worker drop its old part and train. It sends a StepReport for each step, and ends with Paused."""

    evaluate: bool  # It first evaluates the last step, which was a TryStep, or whose evaluation was cut short.
    save: bool = False  # It then saves the last step.
    until: int | None = None  # The step after which to pause.


class StepReport(Message):
    """A worker sends this between the commit and the update, so it proves that every rank has its whole gradient."""

    step: int
    loss: float
    grad_norm: float
    step_time_s: float
    laps_s: dict[str, float]  # Those of LAPS that it had since the commit before, in the device's time.
    tokens: int  # Without padding.
    labels: int
    spread: Spread = Spread()
    figures: dict[str, float] = field(default_factory=dict)

    def packed(self) -> bytes:
        """Returns the report as it travels, which is as one of the supervisor's Readings."""
        laps_s = [self.laps_s.get(lap, 0.0) for lap in LAPS]
        row = 0, self.step, self.loss, self.grad_norm, self.step_time_s, laps_s, self.tokens, self.labels
        figures = [self.figures.get(name, math.nan) for name in FIGURES]
        return np.array((*row, *self.spread, figures), REPORT).tobytes()

    @classmethod
    def unpacked(cls, row: np.void) -> "StepReport":
        _, step, loss, grad_norm, step_time_s, _, tokens, labels, *spread, _ = row.item()
        laps = {lap: lap_s for lap, lap_s in zip(LAPS, row["laps_s"].tolist(), strict=True) if lap_s}
        figures = {name: own for name, own in zip(FIGURES, row["figures"].tolist(), strict=True) if not math.isnan(own)}
        return cls(step, loss, grad_norm, step_time_s, laps, tokens, labels, Spread(*spread), figures)


def read_reports(records: list[bytes]) -> np.ndarray:
    """Returns a REPORT for each packed StepReport."""
    return np.frombuffer(b"".join(records), REPORT)


class Mismatch(Message):
    """Rank 0 sends what every rank has found. They wait to be halted, unless the devices are only UNALIKE."""

    finding: Finding


class Evaluated(Message):
    step: int  # It is 0 for the start weights.
    loss: float
    by_set: dict[str, float] = field(default_factory=dict)


class BestUnsaved(Message):
    from_thread = True
    problem: str


class Referenced(Message):
    done: float  # DPO's reference is known for this share of the batches.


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
    """A worker has had a signal to stop, and its world was halted before it could say so with Paused."""


class TimeLinks(Message):
    best_s: dict[Link, float | None]


class LinkTimes(Answer):
    times_s: dict[Link, float]  # The worker times the links that it is an end of.


class Settle(Message):
    """Has a worker answer Done once no save is being written."""


class Finish(Message):
    save: bool


class Done(Answer):
    problem: str | None = None  # What could not be saved.
