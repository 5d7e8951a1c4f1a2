"""What a training run makes of all that its workers say, beside their answers."""

import json
import math
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from trainer.files import write_text
from trainer.layout.traffic import Link
from trainer.resilience.congestion import Congestion
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.repairs import Repairs
from trainer.run.controller.timing import StepTiming
from trainer.run.protocol import REPORT, Evaluated, LinkTimes, Mismatch, Saved, Saving, Signalled, StepReport, TimeLinks
from trainer.run.records.journal import Journal
from trainer.run.worker.integrity import UNALIKE, Finding
from trainer.workers.group import PATIENT_S
from trainer.workers.messages import Message, Readings
from trainer.workers.supervisor import Fault, Monitor, Supervisor

LEAST_TIMEOUT_S, TIMEOUT_STEPS = 60.0, 10
MOST_NAMED = 4


class RunMonitor(Monitor):
    def __init__(
        self, supervisor: Supervisor, job: TrainingJob, journal: Journal, diagnose: Callable[[int], str]
    ) -> None:
        super().__init__(job.settings.hang_timeout_s or PATIENT_S)
        self._supervisor, self._group, self._members = supervisor, supervisor.group, supervisor.members
        self._job, self._journal, self._diagnose = job, journal, diagnose
        self.repairs = Repairs(self._group, job.lease.anchor, job.workers, job.settings.rejoin_after_s)
        self._step_times_s = deque[float](maxlen=100)
        self.signals: list[int] = []  # Those that have asked the run to stop.
        self._stopping, self._lost, self._unalike = False, False, False
        self._suspected: list[set[int]] = []  # The workers, for each finding.
        self.timing: StepTiming | None = None
        self.on_step: Callable[[StepReport], None] = lambda _: None  # Told of rank 0's.
        self.save_wanted = False  # A save is asked for, or has begun and not ended.
        self.save_due = False  # A fault has cut one short.
        self.congestion = Congestion()
        self.saved_at = time.monotonic()
        journal.missing = sorted(self.repairs.missing)

    @property
    def starting(self) -> set[int]:
        started = self.repairs.started
        started -= {worker for worker in started if self._members.is_present(worker) or not self._group.runs(worker)}
        return started

    @property
    def repairing(self) -> bool:
        """Whether a worker that is not here yet is on its way."""
        return bool(self.starting) or min(self.repairs.missing.values(), default=math.inf) < math.inf

    def describe(self, worker: int, name: str, what: str) -> str:
        return f"{name} {what.removesuffix('.')}. {self._diagnose(worker)}".rstrip()

    def write_workers(self, ended: bool = False) -> None:
        pids, host = {} if ended else self._group.pids, self._group.hostname
        ranks = {**self._members.alive, **dict.fromkeys(sorted(self._members.spares))}
        listed = [
            {"rank": rank, "pid": pids[w], "host": host(w), "worker": w} for w, rank in ranks.items() if w in pids
        ]
        with suppress(OSError):  # A full disk must not hide the message about it.
            write_text(self._job.lease.anchor / "workers.json", json.dumps(listed) + "\n")

    def probe(self, links: list[Link]) -> None:
        """Times the links between these workers, and names those that have changed."""
        world, start = self._members.world, time.monotonic()
        ranks, best_s = self._members.alive, self.congestion.best_s
        present = {(ranks[a], ranks[b]): best_s.get((a, b)) for a, b in links if a in ranks and b in ranks}
        answers = self._supervisor.ask(TimeLinks(present), LinkTimes).values()
        # The end that came later has not waited for the other, so the lesser time stands.
        timed = sorted((entry for answer in answers for entry in answer.times_s.items()), key=lambda entry: -entry[1])
        times_s = {(world[a], world[b]): time_s for (a, b), time_s in timed}
        named, recovered = self.congestion.judge(times_s, time.monotonic() - start)
        for link in (*named, *recovered):
            ratio, ends = self.congestion.slow.get(link), " and ".join(map(self._members.name, link))
            what = f"is slow: it takes {ratio:.1f}× as long as it did" if ratio else "is up to speed again"
            kind = "slow_link" if ratio else "link_recovered"
            self._journal.event(kind, f"The link between {ends} {what}.", workers=list(link))

    def slow_links(self) -> dict[Link, float]:
        """Of the world, between its workers' seats, each with the time that a probe takes now."""
        seats, best_s = self._members.seats, self.congestion.best_s
        slow = self.congestion.slow.items() if self._job.settings.rebalance else ()
        found = [(sorted(seats.get(end, -1) for end in link), ratio * best_s[link]) for link, ratio in slow]
        return {(a, b): time_s for (a, b), time_s in found if a >= 0}

    def take_signal(self, worker: int) -> None:
        """A signal to any rank stops the run, as one to the supervisor does."""
        if not self.signals:
            message = f"{self._members.name(worker)} got a signal to stop, so the run saves and stops."
            self._journal.event("signal", message)
            self.signals.append(signal.SIGTERM)

    def check(self) -> None:
        if displaced := self._job.lease.follow():
            self._supervisor.fail(Fault("stop", displaced))
        self._job.lease.require()

    def tick(self) -> None:
        for worker in self._group.silent(self.starting, self.timeout_s):
            self._group.log_stacks([worker])
            self._group.end(worker, "hung as it started")
        if self.repairs.start_repaired() or self._lost:
            self._journal.missing = sorted(self.repairs.missing)
            self._journal.write()
        if self._lost:  # Once for all that a round has brought.
            self._lost = False
            self.write_workers()
        if self.signals and not self._stopping:
            self._stopping = True
            self._journal.listen("stopping", None)
        self._journal.tick()

    def note(self, fault: Fault, had_joined: bool = True) -> None:
        if fault.kind == "hang":
            return self._journal.event("hang", fault.message)
        self.repairs.lose(fault.worker, had_joined)
        self._lost = True
        self._journal.event("lost", fault.message, worker=fault.worker)

    def take(self, worker: int, message: Message) -> None:
        journal = self._journal
        match message:
            case Readings(workers, records):
                if self.timing:  # Or they are the last words of a world that has been halted.
                    self._take_reports(self.timing, workers, np.frombuffer(b"".join(records), REPORT))
            case Mismatch(finding) if finding != UNALIKE:
                self._take_finding(finding)
            case Mismatch(finding):
                if not self._unalike:
                    journal.event("unchecked", f"The copies of the state cannot be compared: {finding.what}.")
                self._unalike = True
            case Signalled():
                self.take_signal(worker)
            case Evaluated(step, loss):
                journal.evaluated(step, loss)
            case Saving():
                self.save_wanted, self.saved_at = True, time.monotonic()
                journal.saving()
                self._group.tell([worker], message)
            case Saved(step, stall_s, write_s, problem):
                self.save_wanted = False
                if problem and not self._supervisor.faults:
                    journal.event("save_failed", f"{problem} The training goes on.", problem=problem)
                elif not problem:
                    times_s = {"stall_s": round(stall_s, 6), "write_s": round(write_s, 6)}
                    journal.event("checkpoint", f"Saved step {step}.", **times_s)
            case _:
                super().take(worker, message)

    def _take_reports(self, timing: StepTiming, workers: list[int], reports: np.ndarray) -> None:
        world = self._members.world
        for index in np.unique(reports["step"], return_index=True)[1]:
            if reports["step"][index] > self._journal.steps:
                self._journal.step(report := StepReport.unpacked(reports[index]), len(world))
                self._step_times_s.append(report.step_time_s)
                usual_s = max(LEAST_TIMEOUT_S, TIMEOUT_STEPS * max(self._step_times_s))
                self.timeout_s = self._job.settings.hang_timeout_s or usual_s
        if world[0] in workers:
            self.on_step(StepReport.unpacked(reports[workers.index(world[0])]))
        timing.take(workers, reports, time.monotonic())

    def _take_finding(self, finding: Finding) -> None:
        """A worker that is the only suspect of two findings is sent away."""
        suspects = {self._members.world[rank] for rank in finding.suspects}
        names = " or ".join(map(self._members.name, sorted(suspects)[:MOST_NAMED]))
        where = f"The fault is on {names}" if 0 < len(suspects) <= MOST_NAMED else "The rank cannot be told"
        words = f"Silent corruption after step {self._journal.steps}: {finding.what}. {where}."
        self._journal.event("corruption", words, workers=sorted(suspects))
        self._supervisor.fail(Fault("corrupt", words))
        for worker in set().union(*(both for earlier in self._suspected if len(both := earlier & suspects) == 1)):
            if self._group.runs(worker):
                self._group.end(worker, "was sent away: its state has been corrupt twice")
        self._suspected.append(suspects)
