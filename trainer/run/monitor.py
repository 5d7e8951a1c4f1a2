"""What a training run makes of all that its workers say, beside their answers."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from trainer.files import write_text
from trainer.layout.traffic import Link
from trainer.resilience.congestion import Congestion
from trainer.run.journal import Journal
from trainer.run.prepare import TrainingJob
from trainer.run.protocol import Evaluated, LinkTimes, Saved, Saving, StepReport, TimeLinks
from trainer.run.repairs import Repairs
from trainer.run.timing import StepTiming
from trainer.workers.group import PATIENT_S
from trainer.workers.messages import Message
from trainer.workers.supervisor import Fault, Monitor, Supervisor

LEAST_TIMEOUT_S, TIMEOUT_STEPS = 60.0, 10


class RunMonitor(Monitor):
    def __init__(
        self, supervisor: Supervisor, job: TrainingJob, journal: Journal, diagnose: Callable[[int], str]
    ) -> None:
        super().__init__(job.settings.hang_timeout_s or PATIENT_S)
        self._supervisor, self._group, self._members = supervisor, supervisor.group, supervisor.members
        self._job, self._journal, self._diagnose = job, journal, diagnose
        self.repairs = Repairs(self._group, job.lease.anchor, job.plan.world_size, job.settings.rejoin_after_s)
        self._step_times_s = deque[float](maxlen=100)
        self.signals: list[int] = []  # Those that have asked the run to stop.
        self._stopping = False
        self.timing: StepTiming | None = None
        self.on_step: Callable[[StepReport], None] = lambda _: None  # Told of rank 0's.
        self.save_wanted = False  # A save is asked for, or has begun and not ended.
        self.save_due = False  # A fault has cut one short.
        self.congestion = Congestion()
        self.saved_at = time.monotonic()
        journal.missing = sorted(self.repairs.missing)

    @property
    def starting(self) -> set[int]:
        return self._group.pids.keys() - set(self._members.alive) - self._members.waiting

    @property
    def repairing(self) -> bool:
        """Whether a worker that is not here yet is on its way."""
        return bool(self.starting) or min(self.repairs.missing.values(), default=math.inf) < math.inf

    def describe(self, worker: int, name: str, what: str) -> str:
        return f"{name} {what.removesuffix('.')}. {self._diagnose(worker)}".rstrip()

    def write_workers(self, ended: bool = False) -> None:
        pids, host, alive = self._group.pids, self._group.hostname, () if ended else self._members.alive
        live = [(rank, worker) for rank, worker in enumerate(self._members.world) if worker in alive and worker in pids]
        listed = [{"rank": rank, "pid": pids[worker], "host": host(worker), "worker": worker} for rank, worker in live]
        with suppress(OSError):  # A full disk must not hide the message about it.
            write_text(self._job.lease.anchor / "workers.json", json.dumps(listed) + "\n")

    def probe(self, links: list[Link]) -> None:
        """Times the links between these workers, and names those that have changed."""
        world, start = self._members.world, time.monotonic()
        ranks, best_s = {worker: rank for rank, worker in enumerate(world)}, self.congestion.best_s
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

    def check(self) -> None:
        if displaced := self._job.lease.follow():
            self._supervisor.fail(Fault("stop", displaced))
        self._job.lease.require()

    def tick(self) -> None:
        for worker in self._group.silent(self.starting, self.timeout_s):
            self._group.log_stacks([worker])
            self._group.end(worker, "hung as it started")
        if self.repairs.start_repaired():
            self._note_missing()
        if self.signals and not self._stopping:
            self._stopping = True
            self._journal.listen("stopping", None)
        self._journal.tick()

    def _note_missing(self) -> None:
        self._journal.missing = sorted(self.repairs.missing)
        self._journal.write()

    def note(self, fault: Fault, had_joined: bool = True) -> None:
        if fault.kind == "hang":
            return self._journal.event("hang", fault.message)
        self.repairs.lose(fault.worker, had_joined)
        self._note_missing()
        self.write_workers()
        self._journal.event("lost", fault.message, worker=fault.worker)

    def take(self, worker: int, message: Message) -> None:
        journal, world = self._journal, self._members.world
        match message:
            case StepReport() if self.timing:
                self._step_times_s.append(message.step_time_s)
                usual_s = max(LEAST_TIMEOUT_S, TIMEOUT_STEPS * max(self._step_times_s))
                self.timeout_s = self._job.settings.hang_timeout_s or usual_s
                journal.step(message, len(world))
                if worker == world[0]:
                    self.on_step(message)
                self.timing.take(world.index(worker), message, time.monotonic())
            case StepReport():  # The last words of a worker whose world has been halted.
                pass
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
