"""What a run asks of a tuner, which picks its plans as it goes. autotune has the one that `autotune train` uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.run.protocol import PeakMeter, StepReport

Tell = Callable[[str, str], None]  # Records an event: its kind, and its message.


@dataclass(frozen=True)
class Situation:
    """All that decides which plan is best."""

    workers: tuple[int, ...]  # A spare counts as the worker whose seat it has.
    slow_links: tuple[Link, ...]  # Between workers.
    byte_s: float = field(default=0.0, compare=False)  # The time for a byte on the slowest of those.


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    trial: int
    steps: int | None  # To time. None: the plan keeps the rest of the run, unless the situation changes.


class Tuner(Protocol):
    meter: PeakMeter
    profiling_s: float  # What it has taken before the run began.
    links_s: dict[Link, float]  # Each link's best probe, over all starts of the run.

    @property
    def out_of_memory(self) -> bool:
        """Whether any plan has run out of memory in this situation."""

    def assign(self, situation: Situation, steps_left: int, held_as: Plan | None, tell: Tell) -> Assignment | None:
        """What runs next. None leaves that to the run. The state is under `held_as`, or else stored."""

    def measured(self, peak_bytes: int) -> None:
        """The assigned plan has made its first step."""

    def timed(self, reports: Sequence[StepReport], lead_s: float | None, tell: Tell) -> None:
        """Its turn has ended. If it began with a switch, `lead_s` is the time from there until its first step ended."""

    def failed(self, oom: bool, reason: str) -> None:
        """It is not to be assigned again."""

    def take_excess_s(self) -> float:
        """What slower plans have lost against the best, since the last call."""

    def close(self, tell: Tell) -> None: ...
