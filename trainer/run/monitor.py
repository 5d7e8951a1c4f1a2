"""The supervisor's ear: waits for the workers' answers, and meanwhile takes in all else that they say."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from trainer.layout.traffic import Link
from trainer.resilience.congestion import Congestion
from trainer.run.journal import Journal
from trainer.run.timing import StepTiming
from trainer.workers.group import PATIENT_S, WorkerGroup
from trainer.workers.membership import Membership

LEAST_TIMEOUT_S, TIMEOUT_STEPS = 60.0, 10


@dataclass(frozen=True)
class Fault:
    # After "diverged" and "fatal" the run ends with no save, since the weights may be the cause. After "stop" it saves.
    kind: Literal["lost", "hang", "crash", "oom", "stop", "fatal", "diverged"]
    message: str


class Faulted(Exception):
    """The world cannot go on. `Watch.faults` says why."""


class Watch:
    def __init__(
        self,
        crew: WorkerGroup,
        membership: Membership,
        journal: Journal,
        timeout_s: float | None,
        diagnose: Callable[[int], str],
    ) -> None:
        self._crew, self._membership, self._journal = crew, membership, journal
        self._timeout_s, self._diagnose = timeout_s, diagnose
        self._step_times_s = deque[float](maxlen=100)
        self._answers: dict[str, dict[int, Any]] = {}
        self.faults: list[Fault] = []
        self.signals: list[int] = []  # Those that have asked the run to stop.
        self._stopping = False
        self.timing: StepTiming | None = None
        self.save_wanted = False  # A save is asked for, or has begun and not ended.
        self.save_due = False  # A fault has cut one short.
        self.congestion = Congestion()
        self.saved_at = time.monotonic()

    def describe(self, worker: int, what: str) -> str:
        return f"{self._membership.name(worker)} {what.removesuffix('.')}. {self._diagnose(worker)}".rstrip()

    @property
    def timeout_s(self) -> float:
        if self._timeout_s or not self._step_times_s:
            return self._timeout_s or PATIENT_S
        return max(LEAST_TIMEOUT_S, TIMEOUT_STEPS * max(self._step_times_s))

    def ask(self, kind: str, value: Any, answer: str, meanwhile: Callable[[], None] = lambda: None) -> dict[int, Any]:
        """Gives the world an order, and returns each worker's answer. Raises Faulted at the first fault."""
        self._answers.pop(answer, None)
        self._crew.tell(self._membership.alive, kind, value)
        while not self.faults and (awaited := self._awaited(answer)):
            if self._crew.silent(awaited, self.timeout_s) == awaited:
                self.faults.append(Fault("hang", f"no rank made progress for {self.timeout_s:.4g} s."))
                self._journal.event("hang", self.faults[-1].message)
            else:
                self.listen()
                meanwhile()
        if self.faults:
            raise Faulted
        return self._answers[answer]

    def call_roll(self, kind: str | None, answer: str, least_s: float = 0) -> dict[int, Any]:
        """The same, but it goes on through faults, and ends the workers that do not answer.

        After a hang, this is what tells the guilty from those that only waited for them.
        """
        self._answers[answer], timeout_s = {}, max(self.timeout_s, least_s)
        if kind:
            self._crew.tell(self._membership.alive, kind)
        while awaited := self._awaited(answer):
            for worker in self._crew.silent(awaited, timeout_s):
                self._crew.end(worker, f"hung: it did not answer for {timeout_s:.4g} s", hung=True)
            self.listen()
        return self._answers[answer]

    def probe(self, links: list[Link]) -> None:
        """Times the links between these workers, and names those that have changed."""
        world, start = self._membership.world, time.monotonic()
        ranks, best_s = {worker: rank for rank, worker in enumerate(world)}, self.congestion.best_s
        present = {(ranks[a], ranks[b]): best_s.get((a, b)) for a, b in links if a in ranks and b in ranks}
        answers = self.ask("probe", present, "probed").values()
        # The end that came later has not waited for the other, so the lesser time stands.
        timed = sorted((entry for answer in answers for entry in answer.items()), key=lambda entry: -entry[1])
        times_s = {(world[a], world[b]): time_s for (a, b), time_s in timed}
        named, recovered = self.congestion.judge(times_s, time.monotonic() - start)
        for link in (*named, *recovered):
            ratio, ends = self.congestion.slow.get(link), " and ".join(map(self._membership.name, link))
            what = f"is slow: it takes {ratio:.1f}× as long as it did" if ratio else "is up to speed again"
            kind = "slow_link" if ratio else "link_recovered"
            self._journal.event(kind, f"The link between {ends} {what}.", workers=list(link))

    def _awaited(self, answer: str) -> list[int]:
        return [worker for worker in self._membership.alive if worker not in self._answers.get(answer, ())]

    def listen(self) -> None:
        messages = self._crew.listen()
        if displaced := self._journal.lease.follow():
            self.faults.append(Fault("stop", displaced))
        self._journal.lease.require()
        for worker, kind, value in messages:
            self._take(worker, kind, value)
        for worker in self._crew.silent(self._membership.starting, self.timeout_s):
            self._crew.end(worker, "hung as it started", hung=True)
        if self._membership.start_repaired():
            self._note_missing()
        if self.signals and not self._stopping:
            self._stopping = True
            self._journal.listen("stopping", None)
        self._journal.tick()

    def _note_missing(self) -> None:
        self._journal.missing = sorted(self._membership.missing)
        self._journal.write()

    def _take(self, worker: int, kind: str, value: Any) -> None:
        journal, membership = self._journal, self._membership
        if kind == "lost":
            message = self.describe(worker, value)
            self.faults += [Fault("lost", message)] * (worker in membership.alive)
            membership.lose(worker)
            self._note_missing()
            membership.write()
            journal.event("lost", message, worker=worker)
        elif kind == "error":
            self.faults.append(Fault(value[0], self.describe(worker, value[1])))
        elif kind == "hello" and worker not in membership.alive:
            membership.waiting.add(worker)
        elif kind == "step" and self.timing:
            self._step_times_s.append(value.step_time_s)
            journal.step(value, len(membership.world))
            self.timing.take(membership.world.index(worker), value, time.monotonic())
        elif kind == "evaluated":
            journal.evaluated(*value)
        elif kind == "saving":
            self.save_wanted, self.saved_at = True, time.monotonic()
            journal.saving()
            self._crew.tell([worker], "logged")
        elif kind == "saved":
            self.save_wanted = False
            step, stall_s, write_s, problem = value
            if problem and not self.faults:
                journal.event("save_failed", f"{problem} The training goes on.", problem=problem)
            elif not problem:
                journal.event("checkpoint", f"Saved step {step}.", stall_s=round(stall_s, 6), write_s=round(write_s, 6))
        else:
            self._answers.setdefault(kind, {})[worker] = value
