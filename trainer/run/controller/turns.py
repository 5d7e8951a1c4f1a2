"""Gives the tuner's plans their turns on a run's own steps, so that none of them can harm it. See docs/tuning.md."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from trainer.capacity import most_rank_bytes
from trainer.checks.arguments import MEND_TABLE, is_unproved
from trainer.errors import RunError
from trainer.layout.shards import resolve
from trainer.plan import Plan
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.monitor import RunMonitor
from trainer.run.controller.tuner import Assignment, Situation, Tuner
from trainer.run.controller.typical import TypicalSteps
from trainer.run.protocol import Call, StepReport, StepTried, TryStep
from trainer.run.records.journal import Journal
from trainer.run.records.ledger import Cause
from trainer.run.worker.probe import PROBE_BYTES
from trainer.verify.shards import ShardingChecks
from trainer.workers.messages import FaultKind, Readings, Result
from trainer.workers.supervisor import Fault, Faulted, Supervisor

UNSAVED_S = 60.0  # A new plan may kill its workers, so more work than this is saved before it is tried.
STRIKES = 2  # Crashes or hangs that rule out a plan that has made steps. One may have another cause.
TABLE_CHECKED = "table_checked"  # A key of a run's identity: its table is held to the check against one process.


class Turns:
    """With no tuner, it has no plan, and only checks those that a recovery takes."""

    def __init__(
        self,
        tuner: Tuner | None,
        job: TrainingJob,
        device_type: str,
        supervisor: Supervisor,
        monitor: RunMonitor,
        journal: Journal,
    ) -> None:
        self._tuner, self._job, self._device_type = tuner, job, device_type
        self._supervisor, self._monitor, self._journal = supervisor, monitor, journal
        self._checks = ShardingChecks(job.source, partial(most_rank_bytes, device_type, job.workers))
        # The plan that was checked before the run began, which took all of its ranks.
        self._checked = job.plan if len(supervisor.members.world) >= job.plan.world_size else None
        self._typical = TypicalSteps(batches) if tuner and (batches := job.data.batches()) else None
        self._assigned: Assignment | None = None
        self._situation: Situation | None = None
        self._sound: set[int] = set()  # The trials that have made a whole step in this start of the run.
        self._strikes = Counter[int]()
        self._tried: dict[int, StepTried] = {}
        self._reports: list[StepReport] = []  # The timed steps of this turn.
        self._warming, self._checking, self._repairing = False, False, False
        self._switched_at: float | None = None
        self._lead_s: float | None = None
        if tuner:
            monitor.on_step, monitor.congestion.best_s = self._take, dict(tuner.links_s)
            monitor.congestion.unwatched = bool(tuner.links_s)
            journal.ledger.book("start_up", None, {"tuning": tuner.profiling_s})

    @property
    def in_a_turn(self) -> bool:
        return bool(self._assigned and self._assigned.steps)

    @property
    def cause(self) -> Cause | None:
        """For the time between two turns."""
        return "tuning" if self._tuner else None

    @property
    def outdated(self) -> bool:
        """Whether it has put off a search for a repair that is no longer coming."""
        return self._repairing and not self._monitor.repairing

    @property
    def nothing_fits(self) -> bool:
        """Whether the tuner has no plan left for all the ranks, for lack of memory."""
        whole = len(self._supervisor.members.world) == self._job.plan.world_size
        return bool(self._tuner and whole and self._tuner.out_of_memory)

    @property
    def wants_a_save(self) -> bool:
        is_new = self._assigned and self._assigned.trial not in self._sound
        return bool(is_new) and time.monotonic() - self._monitor.saved_at > UNSAVED_S

    def plan(self, held_as: Plan | None) -> Plan | None:
        """For the world as it is now. A turn that is over is handed in, and another begins."""
        if not (tuner := self._tuner) or not self._supervisor.members.world:
            return None
        situation, before, journal = self._find_situation(), self._assigned, self._journal
        if before and situation == self._situation:
            over = len(self._reports) >= before.steps if before.steps else self.outdated
            if not over:
                return before.plan
            if self._reports:
                tuner.timed(self._reports, self._lead_s, journal.event)
        paused_at, tuner.links_s = time.monotonic(), dict(self._monitor.congestion.best_s)
        # A world that is about to grow again is not worth a search.
        self._repairing = self._monitor.repairing
        steps_left = 0 if self._repairing else self._job.settings.steps - journal.steps
        self._assigned = assigned = tuner.assign(situation, steps_left, held_as, journal.event)
        self._situation, self._reports, self._lead_s = situation, [], None
        self._switched_at = paused_at if assigned and before and assigned.trial != before.trial else None
        if self._switched_at:
            self._monitor.congestion.unwatched = True
        if not self.in_a_turn:
            journal.ledger.move(tuner.take_excess_s(), "tuning")
        journal.trial = assigned.trial if assigned else None
        return assigned.plan if assigned else None

    def _find_situation(self) -> Situation:
        workers, times_s = tuple(self._supervisor.members.seats.values()), self._monitor.slow_links()
        byte_s = max(times_s.values(), default=0) / PROBE_BYTES[self._device_type]
        return Situation(workers, tuple(sorted(times_s)), byte_s)

    def try_out(self) -> None:
        """In a new world, which still keeps its old state. A plan that is new is checked, and then makes one step."""
        assigned, job, journal = self._assigned, self._job, self._journal
        if not (assigned and self._tuner) or assigned.trial in self._sound or journal.steps == job.settings.steps:
            return
        journal.turn_to("tuning")
        start, self._checking = time.monotonic(), True
        self._check(assigned.plan, "crash")
        self._checking, self._switched_at = False, self._switched_at and self._switched_at + time.monotonic() - start
        journal.turn_to("tuning")
        self._tried = self._supervisor.ask(TryStep(self._tuner.meter), StepTried)

    def check_fallback(self, plan: Plan) -> None:
        """In a new world, of a plan that is not the tuner's. If a user's table fails under it, the run saves and ends.

        A built-in or an inferred table is proved already, so its recovery does not wait for a check.
        """
        job = self._job
        unproved = is_unproved(job.source.model_class, job.source.shape) and job.identity.get(TABLE_CHECKED)
        if unproved and not self._assigned and plan != self._checked:
            self._check(plan, "stop", f"The model's own table or code fails under the plan that is left. {MEND_TABLE} ")

    def _check(self, plan: Plan, kind: FaultKind, preface: str = "") -> None:
        try:
            self._checks.require_sound(resolve(plan, self._job.source.shape), self._call, self._job.settings.seed)
        except RunError as error:
            if type(error) is not RunError:
                raise
            self._supervisor.fail(Fault(kind, f"{preface}{error}"))
            raise Faulted from None

    def _call(self, function: Callable[..., Any], *args: Any, world_size: int) -> list[Any]:
        return [result.value for result in self._supervisor.ask(Call(function, args), Result).values()]

    def commit_tried(self) -> bool:
        """Makes that step count, if there is one. The next order must be Go."""
        tried, self._tried = self._tried, {}
        if tried and self._assigned and self._tuner:
            self._warming = True
            self._monitor.take(0, Readings(list(tried), [answer.report.packed() for answer in tried.values()]))
            self._sound.add(self._assigned.trial)
            self._tuner.measured(max(answer.peak_bytes for answer in tried.values()))
        return bool(tried)

    def go(self, warm: bool) -> int | None:
        """The step at which the turn ends. The first step in a new world makes its buffers, and is not timed."""
        self._warming = not warm
        if not (self._assigned and self._assigned.steps):
            return None
        return self._journal.steps + max(self._assigned.steps - len(self._reports), 1) + self._warming

    def _take(self, report: StepReport) -> None:
        """A step that is not typical neither warms a plan up nor is timed, so the turn goes on for one more."""
        typical = self.in_a_turn and (not self._typical or report.step - 1 in self._typical)
        if typical and not self._warming:
            self._reports.append(report)
        elif self._switched_at:
            self._lead_s, self._switched_at = time.monotonic() - self._switched_at, None
        self._warming &= not typical

    def blame(self, fault: Fault, held: bool) -> bool:
        """Returns whether the fault is put down to the plan, which is then ruled out."""
        checking, self._checking, self._switched_at = self._checking, False, None
        if not (self._tuner and (assigned := self._assigned)) or fault.kind in ("stop", "corrupt"):
            return False
        if assigned.trial not in self._sound:  # The run's own faults show again under the plan that it goes back to.
            guilty = held or checking or fault.kind not in ("diverged", "fatal")
        else:
            self._strikes[assigned.trial] += fault.kind in ("crash", "hang")
            guilty = fault.kind == "oom" or (
                fault.kind in ("crash", "hang") and self._strikes[assigned.trial] >= STRIKES
            )
        if guilty:
            self._tuner.failed(fault.kind == "oom", fault.message)
            self._journal.event("trial_failed", f"Trial {assigned.trial} is ruled out: {fault.message}")
            self._assigned = None
            for worker in set(self._supervisor.members.world) - set(self._supervisor.members.alive):
                self._monitor.repairs.start_now(worker)  # The plan may have killed it.
            if fault.kind != "lost":
                self._journal.doing = "tuning"
        return guilty

    def close(self) -> None:
        if self._tuner and self._job.lease.held:
            if self._assigned and self._reports:
                self._tuner.timed(self._reports, self._lead_s, self._journal.event)
            self._tuner.links_s = dict(self._monitor.congestion.best_s)
            self._journal.ledger.move(self._tuner.take_excess_s(), "tuning")
            self._tuner.close(self._journal.event)
