"""A training run's policy: it forms a world, lets it train, and forms another whenever that one cannot go on.

decide() is its only entrance. It does no I/O and reads no clock, so tests drive it with no processes. The run's main
line is written as a generator, which yields an order and goes on with its OrderResult. reactions.py takes the
events that come in between. See docs/recovery.md.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from signal import SIGTERM
from typing import Any, NoReturn

import numpy as np

from trainer.errors import InputError, NotFinite, RunError
from trainer.layout.resolving import resolve
from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.resilience.fallback import degrees_in_words
from trainer.run.controller import plans, turns
from trainer.run.controller.orders import (
    Abort,
    Ask,
    AwaitWorkers,
    CatchSignals,
    EndWorker,
    FindSaved,
    Halt,
    Listen,
    ListSaved,
    Note,
    Notify,
    OrderResult,
    Orders,
    PublishWorkers,
    Reported,
    RunOrder,
    TellTuner,
    Write,
)
from trainer.run.controller.reactions import Event, book_step, react, take_reports, take_signal
from trainer.run.controller.state import RunState, WorldReports
from trainer.run.protocol import (
    Briefing,
    Done,
    Finish,
    Go,
    Join,
    LinkTimes,
    Paused,
    Ready,
    Reshare,
    Settle,
    Source,
    TimeLinks,
    read_reports,
)
from trainer.units import counted
from trainer.workers.messages import Fault, Faulted, Request, main_cause

CHECKPOINT_INTERVAL_S = 600.0  # Unless --checkpoint-every or the plan says.
CONNECT_S = {"cpu": 3.0, "cuda": 120.0}  # And 1 s for each 50M parameters and 100 ranks. Each failure doubles it.
MOST_ERRORS, MOST_FAULTS = 3, 10  # With no new step in between: faults that lose no worker, and all faults.


def decide(run: RunState, event: Event, now: float) -> list[RunOrder]:
    """Takes an event into the state, and returns the orders that follow. It raises RunError if the run must fail.

    An OrderResult gives the one order to wait for next, or none once the run has ended.
    """
    run.now = now
    if not isinstance(event, OrderResult):
        return list(react(run, event))
    run.procedure = procedure = run.procedure or _run(run)
    try:
        return [procedure.throw(event.error) if event.error else procedure.send(event.value)]
    except StopIteration as end:
        run.finished = end.value
        return []


def _run(run: RunState) -> Orders[bool]:
    """Returns whether the run has finished, with its model saved. Otherwise a signal has stopped it."""
    yield PublishWorkers()
    plans.solve_ahead(run)
    run.setbacks, run.faulted = (yield AwaitWorkers()), False
    for fault in run.setbacks:
        if fault.kind == "stop":
            yield Abort(fault)
    while True:
        with suppress(Faulted):
            if not (yield from _form(run)):
                return False
            if (yield from _train(run)):
                return run.steps == run.job.settings.steps
        yield from _halt(run)


def _ask(run: RunState, order: Ask, meanwhile: Callable[[RunState], Orders[None]] | None = None) -> Orders[Any]:
    run.asked, run.meanwhile = order.message, meanwhile
    try:
        answers = yield order
    finally:
        run.meanwhile = None
    run.asked = None
    return answers


def _newest_saved() -> Orders[int]:
    return max((yield ListSaved()), default=0)


def _form(run: RunState) -> Orders[bool]:
    """Forms the next world. Returns False if the run has stopped for a signal instead."""
    if run.faulted:
        raise Faulted
    if not (run.stored or run.all_held):  # With a tuner, it was not the user who chose a plan with no state replica.
        yield from _go_back(run, "No rank is left with some of the state", may_start_again=run.tunes)
    if not (chosen := (yield from _await_plan(run))):
        outcome = yield from _rescue(run)
        if run.steps > (yield from _newest_saved()):
            raise Faulted if run.faulted else RunError(outcome)  # After a fault, the others may still hold it all.
        return False
    world, start, whole = run.members.world, run.now, len(run.members.world) == run.job.plan.world_size
    yield from plans.adopt(run, chosen)
    yield from _ask(run, Ask(_join(run, run.plan), Ready), _prepare_for_a_loss)
    run.forming_s = run.now - start
    yield PublishWorkers()
    if run.doing != "tuning" and (run.generation > 1 or not whole):
        yield Note("regrouped", _regrouping_in_words(run), {"world_size": len(world)})
    if not run.signal:
        if whole and not run.congestion.best_s and (links := run.fallbacks.links):
            yield from _probe(run, [(world[a], world[b]) for a, b in links])
        yield from turns.vet_plan(run)
    return True


def _prepare_for_a_loss(run: RunState) -> Orders[None]:
    """Runs while the workers connect. The layout keeps its list of who has what, which a loss would wait for."""
    run.layout.survives  # noqa: B018
    yield from ()


def _regrouping_in_words(run: RunState) -> str:
    source = "the survivors' state" if run.holders else run.stored.name if run.stored else "the start weights"
    count, degrees = counted(len(run.members.world), "rank"), degrees_in_words(run.layout)
    words = f"Going on after step {run.steps} with {count} ({degrees}), from {source}."
    words += " The state replica no longer fits." if run.plan.copies < run.job.plan.copies else ""
    return words + (f" Spares left: {len(run.members.spares)}." if run.job.settings.spares else "")


def _join(run: RunState, plan: Plan | None) -> Callable[[int], Join]:
    """Returns each rank's Join for a new world. With no plan, that world only saves the state."""
    world, holders, last = run.members.world, run.holders, run.last
    connect_s = CONNECT_S[run.device_type] + run.job.source.shape.elements / 50e6 + len(world) // 100
    connect_s *= 2 ** sum(fault.kind == "crash" for fault in run.setbacks)
    run.generation = generation = run.generation + 1
    source = Source(run.held_as, list(map(holders.get, world))) if holders else run.stored
    briefing = Briefing(plan, source, run.job.checkpoints)
    step = (last.step, last.loss, last.grad_norm) if last else None
    return lambda rank: Join(
        generation, rank, len(world), connect_s, world[rank] in holders, step, None if rank else briefing
    )


def _go_back(run: RunState, why: str, may_start_again: bool) -> Orders[None]:
    """Goes back to the newest good checkpoint, or else to step 0 if it may."""
    run.holders, run.stored = {}, None
    if not run.steps:
        return
    try:
        run.stored, step = (yield FindSaved()) or (None, 0)
    except InputError as error:
        raise RunError(f"{_cause(run)} {why}. {error}") from None
    if not (run.stored or may_start_again):
        safer = "" if resolve(run.job.plan, run.job.source.shape).survives else ', or give the plan "copies": 2'
        raise RunError(
            f"{_cause(run)} No other rank has a copy of what it held, and there is no checkpoint yet. Save "
            f"sooner with --checkpoint-every{safer}. (log: {run.log})"
        )
    if not run.stored:
        yield Note("went_back", f"No checkpoint is saved yet, so all {run.steps} steps are repeated.")
    elif step < run.steps:
        yield Note("went_back", f"{why}, so {run.steps - step} steps are repeated.")
    run.steps, run.last, run.unevaluated = step, None, False
    yield Write("go_back", (step,))


def _await_plan(run: RunState) -> Orders[Plan | None]:
    """If the workers at hand are too few, it saves, and waits for those that are being repaired.

    Returns None once a signal has come: a scheduler leaves no time to look for a plan that would make no step.
    """
    members = run.members
    while not run.signal:
        members.regroup(run.assignment.arrange(members.present, run.suffice))
        yield Notify(members.spares, Request("stand by"))
        plan = yield from plans.choose_plan(run)
        if run.signal:
            break
        if plan:
            return plan
        if not run.repairing:
            yield from _give_up(run, plans.why_no_plan(run))
        if run.waited_at != run.steps:
            run.waited_at, why = run.steps, plans.why_no_plan(run)
            saved = yield from _rescue(run)
            yield Note("waiting", f"{why} {saved} Waiting for a repair.")
            raise Faulted  # The save may have made a world.
        while run.repairing and not (members.waiting or run.signal or run.faulted):
            yield Listen()
        if run.faulted:
            raise Faulted
    return None


def _cause(run: RunState) -> str:
    return run.setbacks[-1].message if run.setbacks else ""


def _rescue(run: RunState) -> Orders[str]:
    """Saves what the survivors hold, if that is all of the state. Returns a sentence about what is saved."""
    if run.steps > (yield from _newest_saved()) and run.all_held:
        yield run.turn_to("checkpoint_stalls")
        yield Write("saving")
        run.members.regroup({worker: rank for rank, worker in enumerate(run.holders)})
        with suppress(Faulted):
            if problem := (yield Ask(_join(run, None), Done))[run.members.world[0]].problem:
                return str(problem)
    saved = yield from _newest_saved()
    return f"Step {saved} is saved." if saved else "No step is saved."


def _give_up(run: RunState, why: str = "") -> Orders[NoReturn]:
    log = f"(log: {run.log})" if run.log.is_relative_to(run.job.out) else ""  # Or it has left with its folder.
    saved = yield from _rescue(run)
    raise RunError(" ".join(filter(None, [_cause(run), why, saved, log])))


def _train(run: RunState) -> Orders[bool]:
    """Returns whether the run has ended, or else that a new world is wanted."""
    settings, world = run.job.settings, run.members.world
    warm = yield from _begin_training(run)
    save = warm and settings.saves_at(run.steps) and run.steps < settings.steps
    while True:
        yield run.turn_to("repeated_work")
        run.pausing, run.warming = False, not warm  # The first step in a new world makes its buffers, and is not timed.
        yield Notify(world[:1], Request("pause", wanted=False))
        go = Go(run.unevaluated, save, run.steps if run.signal else turns.last_step_of_turn(run))
        warm, save = True, False
        stops = yield from _ask(run, Ask(go, Paused), _send_requests)
        yield Write("book_pause", (stops[world[0]].laps_s,))
        yield run.turn_to("tuning" if run.tunes else "straggler_waits", backdated=True)
        if signalled := [worker for worker, paused in stops.items() if paused.signalled]:
            yield from take_signal(run, SIGTERM, signalled[0])
        if run.signal or run.steps == settings.steps:
            yield run.turn_to("checkpoint_stalls")
            unsaved = run.steps > (yield from _newest_saved())
            if problem := (yield Ask(Finish(unsaved), Done))[world[0]].problem:
                raise RunError(problem)
            return True
        if (growing := (yield from _admit(run))) or (yield from _wants_another_plan(run)):
            yield run.turn_to("tuning" if run.tunes and not growing else "recovery")
            if turns.wants_a_save(run) and run.steps > (yield from _newest_saved()):
                yield from _ask(run, Ask(Go(False, True, run.steps), Paused))
            yield Ask(Settle(), Done)
            return False
        if plans.tokens_due(run):
            yield from plans.move_work(run)
            yield Ask(lambda rank: Reshare(None if rank else plans.stragglers_of(run).now.shares), Done)


def _begin_training(run: RunState) -> Orders[bool]:
    """The new world takes over the state. Returns whether it has tried a step, which now counts."""
    world, every = run.members.world, run.job.settings.checkpoint_every
    yield CatchSignals()
    plans.stragglers_of(run)
    yield Write("begin_world", (world,))
    run.reports = WorldReports(np.zeros(max(world) + 1, int))
    run.reports.ranks[world] = range(len(world))
    run.congestion.new_world()
    run.holders = {worker: rank for rank, worker in enumerate(world)}
    run.held_as, run.held_layout, run.stored = run.plan, run.layout, None
    missed = bool(every and run.steps // every * every > (yield from _newest_saved()))
    run.save_wanted, run.save_due = False, run.save_wanted or run.save_due or missed
    tried, run.tried = run.tried, {}
    if tried and run.assigned:
        run.warming = True
        reports = read_reports([answer.report.packed() for answer in tried.values()])
        yield from take_reports(run, Reported(list(tried), reports))
        run.sound.add(run.assigned.trial)
        yield TellTuner("measured", (max(answer.peak_bytes for answer in tried.values()),))
    return bool(tried)


def _send_requests(run: RunState) -> Orders[None]:
    """Runs while the world trains. Rank 0's votes reach the others with the step's loss."""
    job, first = run.job, run.members.world[:1]
    due = plans.tokens_due(run) or plans.widths_due(run) or run.congestion.probe_due(run.now) or plans.search_due(run)
    # All of that can wait for the end of a turn.
    if not run.pausing and (run.signal or (yield from _admit(run)) or (due and not run.in_a_turn)):
        run.pausing = True
        yield Notify(first, Request("pause"))
    interval_s = job.plan.goodput.chosen.checkpoint_interval_s if job.plan.goodput else CHECKPOINT_INTERVAL_S
    interval_s = math.inf if job.settings.checkpoint_every else interval_s
    if not run.save_wanted and (run.save_due or run.now - run.saved_at > interval_s):
        run.save_wanted, run.save_due = True, False
        yield Notify(first, Request("save"))


def _admit(run: RunState) -> Orders[bool]:
    """Returns whether there is a slot for a worker that has come. If there is none, such workers become spares."""
    members = run.members
    if members.waiting and not run.assignment.has_room(members.world, members.present, run.suffice):
        yield Notify(members.waiting, Request("stand by"))
        members.stand_by()
        yield PublishWorkers()
    return bool(members.waiting)


def _wants_another_plan(run: RunState) -> Orders[bool]:
    if probing := run.congestion.probe_due(run.now):
        yield from _probe(run, list(run.congestion.best_s))
    if (probing or run.tunes) and (yield from plans.choose_plan(run)) != run.chosen:
        return True
    return plans.widths_due(run) and not run.in_a_turn


def _probe(run: RunState, links: list[Link]) -> Orders[None]:
    """Times the links between these workers, and names those that have changed."""
    world, ranks, congestion, start = run.members.world, run.members.alive, run.congestion, run.now
    present = {(ranks[a], ranks[b]): congestion.best_s.get((a, b)) for a, b in links if a in ranks and b in ranks}
    answers = (yield Ask(TimeLinks(present), LinkTimes)).values()
    # The end that came later has not waited for the other, so the lesser time stands.
    timed = sorted((entry for answer in answers for entry in answer.times_s.items()), key=lambda entry: -entry[1])
    named, recovered = congestion.judge({(world[a], world[b]): time_s for (a, b), time_s in timed}, start, run.now)
    for link in (*named, *recovered):
        ratio, ends = congestion.slow.get(link), " and ".join(map(run.members.name, link))
        what = f"is slow: it takes {ratio:.1f}× as long as it did" if ratio else "is up to speed again"
        yield Note("slow_link" if ratio else "link_recovered", f"The link between {ends} {what}.", {"workers": [*link]})


def _halt(run: RunState) -> Orders[None]:
    """Ends the world, learns who still holds the state, and stops the run if the faults will only recur."""
    stepping, run.asked = isinstance(run.asked, Go), None
    if stepping:
        yield run.turn_to("recovery", backdated=True)
    (standing, faults), run.faulted = (yield Halt(CONNECT_S[run.device_type])), False
    alive, held = run.members.alive, run.reports
    run.holders = {w: rank for w, rank in run.holders.items() if w in alive and standing[w].step is not None}
    if held:
        for step in sorted(held.by_step):  # Not all ranks lived to report these.
            yield from book_step(run, held, step)
    run.reports = None
    if stepping:
        yield Write("book_fault", (run.last.step_time_s if run.last else 0,))
    yield run.turn_to("tuning" if run.doing == "tuning" and not faults else "recovery")
    if run.steps > run.furthest:
        run.furthest, run.setbacks = run.steps, []
    if any(fault.kind == "corrupt" for fault in faults):  # Its gradients have reached every rank.
        yield from _go_back(run, "The state since the last checkpoint cannot be trusted", may_start_again=True)
    if faults:
        yield from _judge(run, main_cause(faults), had_trained=held is not None)


def _judge(run: RunState, fault: Fault, had_trained: bool) -> Orders[None]:
    """Rules out what has caused the fault, or ends the run if another world would fare no better."""
    rebalanced = plans.is_rebalanced(run)
    if not (fault.kind == "oom" and rebalanced) and (yield from turns.blame(run, fault)):
        return
    run.setbacks.append(fault)
    match fault.kind:
        case "diverged":
            checkpoint = yield from _pass_over_diverged(run)
            raise NotFinite(f"{fault.message}{checkpoint} (log: {run.log})")
        case "fatal":
            raise RunError(f"{fault.message} (log: {run.log})")
        case "oom" if rebalanced:
            plans.give_up_division(run)
        case "oom" if run.chosen != run.job.plan:
            run.fallbacks.rule_out(run.chosen)
        case "oom" if run.holders and not had_trained and (newcomers := run.members.alive.keys() - run.holders.keys()):
            for worker in newcomers:  # The next world learns of it as of any loss.
                yield EndWorker(worker, "was sent away: there was no memory to hand it its state")
            yield Listen()
        case "oom" | "stop":
            yield from _give_up(run)
    errors = sum(setback.kind in ("crash", "hang", "corrupt") for setback in run.setbacks)
    if errors >= MOST_ERRORS or len(run.setbacks) >= MOST_FAULTS:
        yield from _give_up(run, f"That makes {len(run.setbacks)} faults with no step past {run.furthest}.")
    if fault.kind in ("crash", "oom"):
        yield Note("error", fault.message)


def _pass_over_diverged(run: RunState) -> Orders[str]:
    """Sets aside a checkpoint of the weights that gave no finite step, and returns what the user should know of it."""
    step, saved = run.steps, (yield ListSaved())
    if step not in saved:
        return ""
    if step == run.job.first_step:  # It may be sound, and this start at fault.
        return f" Those are the weights of {saved[step]}. To go on from before them, move that away."
    yield Write("set_aside_diverged")
    return f" Step {step}'s checkpoint is set aside, so the run resumes after step {(yield from _newest_saved())}."
