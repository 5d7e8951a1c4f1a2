"""The one supervisor of profiles, trials, checks and training. It starts workers, gives them orders and ends them."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainer.errors import RunError
from trainer.workers.cluster import Cluster
from trainer.workers.group import TICK_S, WorkerGroup
from trainer.workers.launcher import Launcher
from trainer.workers.membership import Membership
from trainer.workers.messages import (
    Answer,
    Break,
    Failed,
    Fault,
    Faulted,
    FaultKind,
    Fence,
    Fenced,
    Hello,
    Launch,
    Lost,
    Message,
    Progress,
    Result,
    Standing,
    Task,
    main_cause,
)

A = TypeVar("A", bound=Answer)
STOPPED_S = 5.0
SILENCES_PER_S = 10_000  # The most workers that are looked at for silence.
Order = Message | Callable[[int], Message] | None  # One message for all ranks, or a function that makes each rank's.
BLAME_S = 0.3  # After an error, the death that caused it may still be on its way.


class WorkerFailure(RunError):
    def __init__(self, cause: Literal["oom", "crash", "hang"], reason: str, log: Path) -> None:
        super().__init__(f"{reason} (log: {log})")
        self.cause, self.reason, self.log = cause, reason, log


class Monitor:
    """Hears every message that is not an answer. This one serves call(), and a training run has its own."""

    def __init__(self, timeout_s: float, on_report: Callable[[Any], None] = lambda _: None) -> None:
        self.timeout_s, self._on_report = timeout_s, on_report  # A world has hung when it is silent for so long.

    def describe(self, worker: int, words: str) -> str:
        """Returns the words about a worker, with whatever else is known of its device."""
        return words

    def take(self, worker: int, message: Message) -> None:
        if not isinstance(message, Progress):
            raise TypeError(f"Worker {worker} sent {message!r}, which nothing expects.")
        if message.value is not None:
            self._on_report(message.value)

    def note_fault(self, fault: Fault) -> None:
        """Hears that the world cannot go on."""

    def note_loss(self, fault: Fault, had_joined: bool) -> None:
        """Hears that a worker is gone, whether or not it was in the world."""

    def check(self) -> None:
        """Runs before each round of messages."""

    def tick(self) -> None:
        """Runs after each round of messages."""


class Supervisor(ExitStack):
    """It owns a command's workers, and no worker outlives it."""

    group: WorkerGroup  # These three exist while there are workers.
    members: Membership
    monitor: Monitor

    def __init__(self, cluster: Cluster | None = None) -> None:
        super().__init__()
        self.cluster, self.has_workers = cluster, False
        self.faults: list[Fault] = []  # While there are any, the world takes no orders.
        self.preload: Sequence[str] = ()  # Modules that the workers would otherwise each import.
        self._launcher = self.enter_context(Launcher(cluster))
        self._answer: type = Answer  # The last order asks for this kind of answer.
        self._answers: dict[int, Any] = {}
        self._awaited: set[int] = set()  # These workers still owe theirs.
        self._counted_at = 0.0
        self._started_for: object = None
        self.callback(self.dismiss)

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        world_size: int,
        device_type: str,
        log: Path,
        silence_s: float = math.inf,
        deadline: float = math.inf,
        on_report: Callable[[Any], None] = lambda _: None,
    ) -> list[Any]:
        """Returns each rank's function(worker, *args). The ranks stay for the next call, unless this one fails."""
        task, needs = Task(function, args, log), (world_size, device_type, tuple(self.preload), os.getcwd(), *sys.path)

        def keep_time() -> None:
            if time.monotonic() >= deadline:
                raise WorkerFailure("hang", "ran past its deadline", log)

        log.parent.mkdir(parents=True, exist_ok=True)
        with self.guarding():
            if self.has_workers and not self.faults:
                self.listen(0)  # A worker that has died since the last call is not this one's fault.
            if not (alive := self.has_workers and not self.faults and self._started_for == needs):
                self.start(task, world_size, device_type)
            self._started_for, self.monitor = needs, Monitor(silence_s, on_report)
            with suppress(Faulted):
                results = self.ask(task if alive else None, Result, keep_time)
                return [results[rank].value for rank in range(world_size)]
            raise self._failure(log)

    def _failure(self, log: Path) -> RunError:
        if self.faults[0].kind == "hang":
            self.group.log_stacks(self.group.pids)
            return WorkerFailure("hang", f"hung: no rank made progress for {self.monitor.timeout_s:.0f} s", log)
        until = time.monotonic() + BLAME_S
        while not any(fault.kind in ("lost", "oom") for fault in self.faults) and time.monotonic() < until:
            self.listen()
        fault = main_cause(self.faults)
        if self.group.is_remote(fault.worker) and fault.worker not in self.group.startable:
            host = self.group.hostname(fault.worker)
            return RunError(f"Rank {fault.worker}, on {host}, is lost with its host or its link.")
        return WorkerFailure("oom" if fault.kind == "oom" else "crash", fault.message, log)

    def start(self, task: Task, world_size: int, device_type: str) -> None:
        """Starts new workers, which begin with `task`."""
        self.dismiss()
        task.log.parent.mkdir(parents=True, exist_ok=True)
        launch = Launch(task, world_size, device_type, tuple(self.preload), STOPPED_S)
        self.group = WorkerGroup(self._launcher, launch, self.cluster)
        self.members, self.has_workers = Membership(sorted(self.group.startable)), True
        for worker in self.members.world:
            self.group.start(worker)

    def dismiss(self) -> None:
        if self.has_workers:
            self.group.close()
        self.has_workers, self.faults = False, []

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Ends the workers if an error is raised inside."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, RunError):  # It may have come in the middle of an exchange with a server.
                self.has_workers = False
                self._launcher.close()
            self.dismiss()
            raise

    def fail(self, fault: Fault) -> None:
        self.faults.append(fault)
        self.monitor.note_fault(fault)

    def take_faults(self) -> list[Fault]:
        """Hands the faults to a caller that deals with them. The workers then take orders again."""
        faults, self.faults = self.faults, []
        return faults

    def ask(self, order: Order, answer: type[A], meanwhile: Callable[[], None] = lambda: None) -> dict[int, A]:
        """Gives the world an order, and returns each worker's answer. Raises Faulted at the first fault."""
        if not self.faults:
            self._tell_all(order, answer)
        while self._awaited and not self.faults:
            if len(self._silent(self.monitor.timeout_s)) == len(self._awaited):
                self.fail(Fault("hang", f"no rank made progress for {self.monitor.timeout_s:.4g} s."))
            else:
                self.listen()
                meanwhile()
        if self.faults:
            raise Faulted
        answers, self._answers = self._answers, {}
        return answers

    def call_roll(self, order: Message | None, answer: type[A], least_s: float = 0) -> dict[int, A]:
        """Asks like ask(), but goes on through faults, and ends the workers that do not answer.

        After a hang, this is what tells the guilty from those that only waited for them.
        """
        self._tell_all(order, answer)
        timeout_s = max(self.monitor.timeout_s, least_s)
        while self._awaited:
            self.group.log_stacks(hung := self._silent(timeout_s))
            for worker in hung:
                self.group.end(worker, f"hung: it did not answer for {timeout_s:.4g} s")
            self.listen()
        return self._answers

    def halt(self, least_s: float) -> dict[int, Standing]:
        """Ends the world of a lasting task, and keeps its workers. worker.py says why that takes two phases."""
        self.call_roll(Fence(), Fenced)
        return self.call_roll(Break(), Standing, least_s)

    def _tell_all(self, order: Order, answer: type) -> None:
        self._answer, self._answers, self._awaited = answer, {}, set(self.members.alive)
        if callable(order):
            for worker, rank in self.members.alive.items():
                self.group.tell([worker], order(rank))
        elif order:
            self.group.tell(self.members.alive, order)

    def _silent(self, timeout_s: float) -> list[int]:
        """Returns the awaited workers that are silent. That looks at each one, so it is done only now and then."""
        if time.monotonic() - self._counted_at < max(TICK_S, len(self._awaited) / SILENCES_PER_S):
            return []
        self._counted_at = time.monotonic()
        return self.group.silent(self._awaited, timeout_s)

    def _fault(self, kind: FaultKind, worker: int, what: str) -> Fault:
        return Fault(kind, self.monitor.describe(worker, f"{self.members.name(worker)} {what}"), worker)

    def listen(self, wait_s: float = TICK_S) -> None:
        messages = self.group.listen(wait_s)
        self.monitor.check()
        for worker, message in messages:
            match message:
                case Lost(what):
                    fault = self._fault("lost", worker, what)
                    if had_joined := worker in self.members.alive:
                        self.fail(fault)
                    self.members.lose(worker)
                    self._awaited.discard(worker)
                    self.monitor.note_loss(fault, had_joined)
                case Failed(kind, what):
                    self.fail(self._fault(kind, worker, what))
                case Hello() if worker not in self.members.alive:
                    self.members.waiting.add(worker)
                case Answer():
                    if type(message) is self._answer:  # Any other is to an order that a fault has cut short.
                        self._answers[worker] = message
                        self._awaited.discard(worker)
                case _:
                    self.monitor.take(worker, message)
        self.monitor.tick()
