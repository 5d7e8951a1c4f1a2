"""What a run asks of a tuner, which picks its plans as it goes. autotune has the one that `autotune train` uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.run.protocol import PeakMeter, StepReport

Tell = Callable[[str, str], None]  # Records an event: its kind, and its message.


@dataclass(frozen=True)
class ClusterState:
    """The workers and the links that a run has now, which are all that decides which plan is best."""

    workers: tuple[int, ...]  # A spare counts as the worker whose slot it has taken.
    slow_links: tuple[Link, ...]  # Each is a pair of those workers.
    byte_s: float = field(default=0.0, compare=False)  # The time for a byte on the slowest of those links.


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    trial: int
    steps: int | None  # The steps to time. With None, the plan stays until the cluster state changes.


class Tuner(Protocol):
    meter: PeakMeter
    profiling_s: float  # The time that the tuner has taken before the run began.
    links_s: dict[Link, float]  # Each link's best probe, over all starts of the run.

    @property
    def out_of_memory(self) -> bool:
        """Whether any plan has run out of memory in this cluster state."""

    def assign(self, cluster: ClusterState, steps_left: int, held_as: Plan | None, tell: Tell) -> Assignment | None:
        """Returns what runs next, or None to leave that to the run. The state is under `held_as`, or else on disk."""

    def measured(self, peak_bytes: int) -> None:
        """Takes the peak memory of the assigned plan's first step."""

    def timed(self, reports: Sequence[StepReport], lead_s: float | None, tell: Tell) -> None:
        """Takes a finished turn. If it began with a switch, `lead_s` ran from there to the end of its first step."""

    def failed(self, oom: bool, reason: str) -> None:
        """Rules out the assigned plan."""

    def take_excess_s(self) -> float:
        """Returns the time that slower plans have lost against the best since the last call."""

    def close(self, tell: Tell) -> None: ...
