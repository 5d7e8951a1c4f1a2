"""What a run's policy does about the events that come unasked: reports, losses, saves, signals and ticks."""

import math
from collections.abc import Collection
from signal import SIGTERM

import numpy as np

from trainer.resilience.stragglers import WELL
from trainer.run.controller import turns
from trainer.run.controller.orders import (
    Abort,
    Closing,
    EndWorker,
    Note,
    Notify,
    Orders,
    PublishWorkers,
    Reported,
    StartWorker,
    StopSignal,
    TellTuner,
    Tick,
    WorkerLost,
    Write,
)
from trainer.run.controller.state import RunState, WorldReports
from trainer.run.protocol import (
    LAPS,
    BestUnsaved,
    Evaluated,
    Mismatch,
    Referenced,
    Saved,
    Saving,
    Signalled,
    StepReport,
)
from trainer.run.worker.integrity import UNALIKE, Finding
from trainer.workers.messages import Fault, Message

LEAST_TIMEOUT_S, TIMEOUT_STEPS = 60.0, 10
LONGEST_BACK_OFF_S = 600.0
MOST_NAMED = 4
Event = Message | Fault | tuple[int, Message]  # The last is a worker, and a message that it has sent.


def react(run: RunState, event: Event) -> Orders[None]:
    match event:
        case Reported():
            yield from take_reports(run, event)
        case Tick(requested):
            yield from _tick(run, requested)
        case Fault(kind, message):
            run.faulted = True
            if kind == "hang":
                yield Note("hang", message)
        case WorkerLost(fault, had_joined, startable):
            run.startable = startable
            _schedule_restart(run, fault.worker, had_joined)
            yield Note("lost", fault.message, {"worker": fault.worker})
        case StopSignal(number):
            yield from take_signal(run, number)
        case Closing():
            if run.assigned and run.timed:
                yield TellTuner("timed", (run.timed, run.lead_s))
        case (worker, message):
            yield from _take_message(run, worker, message)


def _take_message(run: RunState, worker: int, message: Message) -> Orders[None]:
    match message:
        case Mismatch(finding) if finding != UNALIKE:
            yield from _take_finding(run, finding)
        case Mismatch(finding):
            if not run.incomparable:
                yield Note("unchecked", f"The replicas of the state cannot be compared: {finding.what}.")
            run.incomparable = True
        case Signalled():
            yield from take_signal(run, SIGTERM, worker)
        case Evaluated(step, loss, by_set):
            run.unevaluated &= step != run.steps
            yield Write("evaluated", (step, loss, by_set))
        case Referenced(done):
            yield Write("referenced", (done,))
        case BestUnsaved(problem):
            if not run.faulted:
                yield Note("save_failed", f"{problem} The training goes on.", {"problem": problem})
        case Saving():
            run.save_wanted, run.saved_at = True, run.now
            yield Write("saving")
            yield Notify([worker], message)
        case Saved(step, stall_s, write_s, problem):
            run.save_wanted = False
            if not problem:
                times_s = {"stall_s": round(stall_s, 6), "write_s": round(write_s, 6)}
                yield Note("checkpoint", f"Saved step {step}.", times_s)
            elif not run.faulted:
                yield Note("save_failed", f"{problem} The training goes on.", {"problem": problem})
        case _:
            raise TypeError(f"Worker {worker} sent {message!r}, which nothing expects.")


def take_signal(run: RunState, number: int, worker: int | None = None) -> Orders[None]:
    """A signal to any rank stops the run, as one to the supervisor does."""
    if run.signal:
        return
    run.signal = number
    if worker is not None:
        yield Note("signal", f"{run.members.name(worker)} got a signal to stop, so the run saves and stops.")
    yield Write("stopping")


def _schedule_restart(run: RunState, worker: int, had_joined: bool) -> None:
    """A worker that keeps failing before it joins a world waits twice as long each time."""
    after_s = run.job.settings.rejoin_after_s
    delay_s = math.inf if after_s is None or worker not in run.startable else after_s
    run.failed_starts[worker] = failures = 0 if had_joined else run.failed_starts[worker] + 1
    if failures:
        delay_s = max(delay_s, min(2.0 ** min(failures, 20), LONGEST_BACK_OFF_S))
    run.missing[worker], run.losses_unpublished = run.now + delay_s, True
    run.starting.discard(worker)


def _tick(run: RunState, requested: Collection[int]) -> Orders[None]:
    due = [worker for worker, at in run.missing.items() if at <= run.now or worker in requested]
    run.starting = {worker for worker in run.starting if not run.members.is_present(worker)}.union(due)
    for worker in due:
        del run.missing[worker]
        yield StartWorker(worker)
    if due or run.losses_unpublished:
        yield Write("set_missing", (sorted(run.missing),))
    if run.losses_unpublished:  # The file is written once for all the losses that a round has brought.
        run.losses_unpublished = False
        yield PublishWorkers()
    if run.meanwhile:
        yield from run.meanwhile(run)


def _take_finding(run: RunState, finding: Finding) -> Orders[None]:
    """Ends the world. A worker that is the only suspect that two findings share is sent away."""
    suspects = {run.members.world[rank] for rank in finding.suspects}
    names = " or ".join(map(run.members.name, sorted(suspects)[:MOST_NAMED]))
    where = f"The fault is on {names}" if 0 < len(suspects) <= MOST_NAMED else "The rank cannot be told"
    words = f"Silent corruption after step {run.steps}: {finding.what}. {where}."
    yield Note("corruption", words, {"workers": sorted(suspects)})
    yield Abort(Fault("corrupt", words))
    for worker in set().union(*(both for earlier in run.suspected if len(both := earlier & suspects) == 1)):
        yield EndWorker(worker, "was sent away: its state has been corrupt twice")
    run.suspected.append(suspects)


def take_reports(run: RunState, event: Reported) -> Orders[None]:
    """The first report of a step commits it, and the last one books its time."""
    if not (held := run.reports):  # They are the last words of a world that has been halted.
        return
    workers, reports, world = event.workers, event.reports, run.members.world
    steps, firsts = np.unique(reports["step"], return_index=True)
    for first in firsts[steps > run.steps]:
        yield _commit(run, StepReport.unpacked(reports[first]))
    if run.tunes and world[0] in workers:
        turns.take_step(run, StepReport.unpacked(reports[workers.index(world[0])]), event.typical)
    ranks, held.last_at = held.ranks[workers], run.now
    for step in steps.tolist():
        own = reports["step"] == step
        held.by_step[step].append((ranks[own], reports[own]))
        held.counts[step] += int(own.sum())
        if held.counts[step] == len(world):
            yield from book_step(run, held, step)


def _commit(run: RunState, report: StepReport) -> Write:
    settings = run.job.settings
    run.steps, run.last, run.unevaluated = report.step, report, settings.evaluates_at(report.step)
    run.step_times_s.append(report.step_time_s)
    run.timeout_s = settings.hang_timeout_s or max(LEAST_TIMEOUT_S, TIMEOUT_STEPS * max(run.step_times_s))
    return Write("step", (report, run.assigned.trial if run.assigned else None))


def book_step(run: RunState, held: WorldReports, step: int) -> Orders[None]:
    """Books a step's time, and if it is one to judge by, looks for slow ranks and slow links."""
    ranks, reports = map(np.concatenate, zip(*held.by_step.pop(step), strict=True))
    reports, waits_s = reports[ranks.argsort()], None
    laps_s = dict(zip(LAPS, reports["laps_s"].T, strict=True))
    is_whole = held.counts.pop(step) == len(run.members.world)
    held.steps += 1
    # A world's first step makes its buffers, or compiles. In a small step, some ranks have less work than others.
    uneven = reports["imbalance"].max() > WELL or ((order := run.job.data.order) and order.is_short(step - 1))
    if is_whole and held.steps > 1 and not uneven:
        assert run.stragglers
        waits_s = run.stragglers.lost_s(laps_s["work"], laps_s["update"])
        waits_s += run.congestion.observe(float(laps_s["wait"].min()), float(reports["step_time_s"][0]))
        if len(ranks) <= run.own_devices:
            yield from _name_slow_ranks(run, laps_s["work"])
    yield Write("book_step", (held.last_at, laps_s, waits_s))


def _name_slow_ranks(run: RunState, work_s: np.ndarray) -> Orders[None]:
    stragglers = run.stragglers
    assert stragglers
    named, recovered = stragglers.observe(work_s)
    for rank in (*named, *recovered):
        worker, kind, what = run.members.world[rank], "rank_recovered", "is up to speed again."
        if ratio := stragglers.slow.get(rank):
            kind, what = "slow_rank", f"is slow: it takes {ratio:.1f}× as long as the others for the same work."
            if stragglers.moves_widths and stragglers.wanted == stragglers.now:
                what += " Under this plan, moving work would not help."
        yield Note(kind, f"{run.members.name(worker)} {what}", {"rank": rank}, diagnose=worker)
