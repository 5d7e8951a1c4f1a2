"""The events that a run's policy is told of, and the orders that it gives.

A Fault is an event too, and so is each message that a worker sends unasked (see protocol.py).
"""

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import field
from typing import Any, Literal, TypeVar

import numpy as np

from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.run.controller.tuner import ClusterState
from trainer.workers.messages import Fault, Message

T = TypeVar("T")
Orders = Generator["RunOrder", Any, T]  # A part of the policy. It yields orders, and is sent the result of each.


class OrderResult(Message):
    """The order that the policy was waiting for has given `value`, or has raised `error`. The first starts the run."""

    value: Any = None
    error: Exception | None = None


class Reported(Message):
    """These workers have each sent a REPORT. `typical` says whether rank 0's step is one to time a plan by."""

    workers: list[int]
    reports: np.ndarray
    typical: bool = True


class WorkerLost(Message):
    """A rank, a spare or a starting worker is gone. `startable` has the workers whose hosts still answer."""

    fault: Fault
    had_joined: bool
    startable: Collection[int]


class StopSignal(Message):
    number: int


class Tick(Message):
    """A round of messages has ended. `autotune rejoin` has asked for the workers in `requested`."""

    requested: Collection[int] = ()


class Closing(Message):
    """The run is ending, in whatever way."""


class RunOrder(Message):
    """Something for the driver to do. Where the policy waits for a result, the docstring says what that gives."""


class AwaitWorkers(RunOrder):
    """Waits for the first workers to start, and gives the faults on the way."""


class Ask(RunOrder):
    """Sends the world a message, or one for each rank. It gives each worker's answer, or raises Faulted."""

    message: Message | Callable[[int], Message]
    answer: type


class Halt(RunOrder):
    """Ends the world. It gives each survivor's Standing, and the faults since the last halt."""

    least_s: float


class Listen(RunOrder):
    """Waits for one round of messages."""


class CatchUp(RunOrder):
    """Does nothing. After a long computation, it lets the policy learn the time and hear of a signal."""


class Notify(RunOrder):
    workers: Collection[int]
    message: Message


class StartWorker(RunOrder):
    worker: int


class EndWorker(RunOrder):
    worker: int
    reason: str


class Abort(RunOrder):
    """Makes the world fail, for a fault that the policy has found."""

    fault: Fault


class CatchSignals(RunOrder):
    """Until this order there is nothing to save, and a signal ends the run at once."""


class CheckPlan(RunOrder):
    """Has the world compare a plan's sharding with one process. It raises RunError if they differ."""

    plan: Plan


class ListSaved(RunOrder):
    """Gives the checkpoints on the disk, by step."""


class FindSaved(RunOrder):
    """Gives the newest good checkpoint and its step, or None. It raises InputError if all are damaged."""


class PublishWorkers(RunOrder):
    """Writes workers.json."""


class Note(RunOrder):
    """Adds a line to events.jsonl."""

    kind: str
    message: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    diagnose: int | None = None  # The message ends with what the GPU's driver says of this worker's device.


class Write(RunOrder):
    """Calls the Journal's method of that name."""

    method: Literal[
        "turn_to", "begin_world", "step", "evaluated", "saving", "go_back", "set_aside_diverged", "set_missing",
        "stopping", "book_step", "book_pause", "book_fault", "referenced",
    ]  # fmt: skip
    args: tuple[Any, ...] = ()


class AskTuner(RunOrder):
    """Gives the tuner's next Assignment, and if it has none, whether a plan has run out of memory."""

    cluster: ClusterState
    steps_left: int
    held_as: Plan | None
    links_s: dict[Link, float]


class TellTuner(RunOrder):
    """Calls the Tuner's method of that name."""

    method: Literal["measured", "timed", "failed"]
    args: tuple[Any, ...]


class BookExcess(RunOrder):
    """Books as tuning the time that slower plans have lost against the best."""
