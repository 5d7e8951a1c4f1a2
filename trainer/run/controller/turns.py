"""Gives the tuner's plans their turns on a run's own steps, so that none of them can harm it. See docs/tuning.md."""

from trainer.checks.arguments import MEND_TABLE
from trainer.errors import RunError
from trainer.plan import Plan
from trainer.run.controller.orders import Abort, Ask, CheckPlan, Note, Orders, TellTuner
from trainer.run.controller.state import RunState
from trainer.run.protocol import StepReport, StepTried, TryStep
from trainer.workers.messages import Fault, Faulted, FaultKind

UNSAVED_S = 60.0  # A new plan may kill its workers, so more work than this is saved before it is tried.
STRIKES = 2  # Crashes or hangs that rule out a plan that has made steps. One may have another cause.
TABLE_CHECKED = "table_checked"  # A key of a run's identity: its table is held to the check against one process.


def wants_a_save(run: RunState) -> bool:
    return bool(run.assigned and run.assigned.trial not in run.sound) and run.now - run.saved_at > UNSAVED_S


def vet_plan(run: RunState) -> Orders[None]:
    """Checks the plan of a new world, which still keeps its old state. A new plan of the tuner also tries a step.

    If a user's table fails under a fallback, the run saves and ends. A built-in or an inferred table is proved
    already, so its recovery does not wait for a check.
    """
    if not run.assigned:
        if run.checks_fallbacks and run.chosen != run.checked:
            preface = f"The model's own table or code fails under the plan that is left. {MEND_TABLE} "
            yield from _check(run.chosen, "stop", preface)
    elif run.meter and run.assigned.trial not in run.sound and run.steps != run.job.settings.steps:
        yield run.turn_to("tuning")
        start, run.checking = run.now, True
        yield from _check(run.assigned.plan, "crash")
        run.checking = False
        if run.switched_at is not None:  # A check is made only once, so it is no part of what a switch costs.
            run.switched_at += run.now - start
        yield run.turn_to("tuning")
        run.tried = yield Ask(TryStep(run.meter), StepTried)


def _check(plan: Plan, kind: FaultKind, preface: str = "") -> Orders[None]:
    try:
        yield CheckPlan(plan)
    except RunError as error:
        if type(error) is not RunError:
            raise
        yield Abort(Fault(kind, f"{preface}{error}"))
        raise Faulted from None


def last_step_of_turn(run: RunState) -> int | None:
    """Returns the step after which the world is to pause, or None if its plan keeps the rest of the run."""
    if not (run.assigned and run.assigned.steps):
        return None
    return run.steps + max(run.assigned.steps - len(run.timed), 1) + run.warming


def take_step(run: RunState, report: StepReport, typical: bool) -> None:
    """A step that is not typical neither warms a plan up nor is timed, so the turn goes on for one more."""
    counts = typical and run.in_a_turn
    if counts and not run.warming:
        run.timed.append(report)
    elif run.switched_at is not None:
        run.lead_s, run.switched_at = run.now - run.switched_at, None
    run.warming &= not counts


def blame(run: RunState, fault: Fault) -> Orders[bool]:
    """Returns whether the fault is put down to the tuner's plan, which is then ruled out."""
    checking, run.checking, run.switched_at = run.checking, False, None
    if not (assigned := run.assigned) or fault.kind in ("stop", "corrupt"):
        return False
    if assigned.trial not in run.sound:  # The run's own faults show again under the plan that it goes back to.
        guilty = bool(run.holders) or checking or fault.kind not in ("diverged", "fatal")
    elif fault.kind in ("crash", "hang"):
        run.strikes[assigned.trial] += 1
        guilty = run.strikes[assigned.trial] >= STRIKES
    else:
        guilty = fault.kind == "oom"
    if guilty:
        yield TellTuner("failed", (fault.kind == "oom", fault.message))
        yield Note("trial_failed", f"Trial {assigned.trial} is ruled out: {fault.message}")
        run.assigned = None
        for worker in run.members.world:
            if worker in run.missing and worker in run.startable:
                run.missing[worker] = run.now  # The plan may have killed it, so it is started again at once.
        if fault.kind != "lost":
            yield run.turn_to("tuning", backdated=True)
    return guilty
