"""A training run's policy: it forms a world, lets it train, and forms another whenever that one cannot go on.

See docs/recovery.md, and protocol.py for what it has the supervisor tell the workers.
"""

import gc
import math
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from trainer.checkpoint.format import list_checkpoints, set_aside_after
from trainer.comm.world import weight_bytes
from trainer.errors import InputError, NotFinite, RunError, one_line
from trainer.layout.shards import resolve
from trainer.plan import Plan
from trainer.resilience.fallback import Adviser, Fallbacks, degrees_in_words
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.admission import Usher
from trainer.run.controller.monitor import RunMonitor
from trainer.run.controller.rebalancing import Rebalancing
from trainer.run.controller.state_location import Whereabouts
from trainer.run.controller.timing import StepTiming
from trainer.run.controller.tuner import Tuner
from trainer.run.controller.turns import Turns
from trainer.run.protocol import Briefing, Done, Finish, Go, Join, Paused, Ready, Reshare, Settle
from trainer.run.records.journal import Journal, Listener
from trainer.run.worker.loop import work
from trainer.units import counted, format_bytes
from trainer.workers.devices import have_own_devices
from trainer.workers.messages import Hello, Request, Task
from trainer.workers.supervisor import Fault, Faulted, Supervisor, main_cause

CHECKPOINT_INTERVAL_S = 600.0  # Unless --checkpoint-every or the plan says.
CONNECT_S = {"cpu": 3.0, "cuda": 120.0}  # And 1 s for each 50M parameters and 100 ranks. Each failure doubles it.
MOST_ERRORS, MOST_FAULTS = 3, 10  # With no new step in between: faults that lose no worker, and all faults.


@dataclass(frozen=True)
class Resources:
    """What a run needs to know of the machine."""

    device_type: str
    memory_limit_bytes: int
    advise: Adviser = lambda hosts: ()
    diagnose: Callable[[int], str] = lambda worker: ""  # What the driver has to say of a worker's device.
    hosts: tuple[int, ...] = ()  # The number of workers on each. May be empty for one host.
    tuner: Tuner | None = None


def train_elastically(
    job: TrainingJob, supervisor: Supervisor, resources: Resources, listen: Listener, started: float, log: Path
) -> tuple[int, int]:
    """Returns the last step, and the signal that ended the run early, or 0. `started` is by time.monotonic()."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # Or a large world's messages would keep the collector walking all imports.
            gc.freeze()
            stack.callback(gc.unfreeze)
        journal = Journal(job, listen, started)
        stack.callback(journal.close)
        task = Task(work, (job,), log, lasting=True)
        try:
            stack.callback(supervisor.dismiss)
            stack.enter_context(supervisor.guarding())
            supervisor.start(task, job.workers, resources.device_type)
            finished = (run := ElasticRun(job, resources, supervisor, journal, stack, log)).run()
        except KeyboardInterrupt:
            journal.end("stopped", "A signal ended it at once, with no save.")
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else one_line(error)
            journal.end("diverged" if isinstance(error, NotFinite) else "failed", message)
            raise
        if finished:
            journal.end("finished")
            return journal.steps, 0
        saved = "saved its last step" if journal.steps else "had no step to save"
        journal.end("stopped", f"It got {signal.Signals(run.signals[0]).name}, and {saved}.")
        return journal.steps, run.signals[0]


class ElasticRun:
    def __init__(
        self,
        job: TrainingJob,
        resources: Resources,
        supervisor: Supervisor,
        journal: Journal,
        stack: ExitStack,
        log: Path,
    ) -> None:
        self._job, self._resources, self._supervisor, self._journal = job, resources, supervisor, journal
        self._shape, self._log, self._stack = job.source.shape, log, stack
        self._group, self._members = supervisor.group, supervisor.members
        supervisor.monitor = self._monitor = RunMonitor(supervisor, job, journal, resources.diagnose)
        stack.callback(lambda: self._monitor.write_workers(ended=True) if job.lease.held else None)
        size, element_bytes = (job.rows, job.seq_len), weight_bytes(resources.device_type)
        self._fallbacks = Fallbacks(
            job.plan, self._shape, size, resources.memory_limit_bytes, resources.advise, element_bytes
        )
        self._congestion, self.signals, self._catching = self._monitor.congestion, self._monitor.signals, False
        self._turns = Turns(resources.tuner, job, resources.device_type, supervisor, self._monitor, journal)
        stack.callback(self._turns.close)
        self._state, self._rebalancing = Whereabouts(job, journal), Rebalancing(job, journal, self._fallbacks.fits)
        self._usher = Usher(job, resources.hosts, bool(resources.tuner), supervisor, self._state)
        self._generation, self._pausing = 0, False
        self._chosen = self._plan = job.plan  # The second has the slow ranks' shares and widths.
        self._setbacks: list[Fault] = []  # Since the furthest step was reached.
        self._furthest, self._waited_at = job.first_step, -1

    def run(self) -> bool:
        """Returns whether the run has finished, with its model saved. Otherwise a signal has stopped it."""
        self._monitor.write_workers()
        seats = self._members.world[: self._job.plan.world_size][:-1]
        self._fallbacks.choose(seats, (), self._usher.hosts[: len(seats)])  # So a loss need not wait for the solver.
        self._supervisor.call_roll(None, Hello)
        self._setbacks = self._supervisor.take_faults()
        for fault in self._setbacks:
            if fault.kind == "stop":
                self._supervisor.fail(fault)
        while True:
            with suppress(Faulted):
                if not self._form():
                    return False
                if self._train():
                    return self._journal.steps == self._job.settings.steps
            self._halt()

    def _form(self) -> bool:
        """Returns False if the run has stopped for a signal instead."""
        journal, job = self._journal, self._job
        if self._supervisor.faults:
            raise Faulted
        self._find_state()
        if not (chosen := self._await_plan()):
            self._save_what_is_held()
            return False
        world, start = self._members.world, time.monotonic()
        self._chosen, self._plan = chosen, self._rebalancing.adjusted(chosen, world)
        self._layout = self._fallbacks.layout_of(self._plan)
        self._supervisor.ask(self._order(self._plan), Ready, self._prepare_for_a_loss)
        self._rebalancing.forming_s = time.monotonic() - start
        self._monitor.write_workers()
        if journal.doing != "tuning" and (self._generation > 1 or len(world) < job.plan.world_size):
            count, words = counted(len(world), "rank"), degrees_in_words(self._layout)
            message = f"Going on after step {journal.steps} with {count} ({words}), from {self._state.words}."
            message += " A second copy no longer fits." if self._plan.copies < job.plan.copies else ""
            message += f" Spares left: {len(self._members.spares)}." if job.settings.spares else ""
            journal.event("regrouped", message, world_size=len(world))
        if self.signals:
            return True
        if not self._congestion.best_s and len(world) == job.plan.world_size and self._fallbacks.links:
            self._monitor.probe([(world[a], world[b]) for a, b in self._fallbacks.links])
        self._turns.check_fallback(chosen)
        self._turns.try_out()
        return True

    def _prepare_for_a_loss(self) -> None:
        """While the workers connect. The layout keeps its list of who has what, which a loss would wait for."""
        self._layout.survives  # noqa: B018

    def _order(self, plan: Plan | None) -> Callable[[int], Join]:
        world, holders, last = self._members.world, self._state.holders, self._journal.last
        connect_s = CONNECT_S[self._resources.device_type] + self._shape.elements / 50e6 + len(world) // 100
        connect_s *= 2 ** sum(fault.kind == "crash" for fault in self._setbacks)
        self._generation += 1
        briefing = Briefing(plan, self._state.source(world), self._job.checkpoints)
        step = (last.step, last.loss, last.grad_norm) if last else None
        return lambda rank: Join(
            self._generation, rank, len(world), connect_s, world[rank] in holders, step, None if rank else briefing
        )

    def _find_state(self) -> None:
        if not (self._state.stored or self._state.all_held):
            # With a tuner, the user did not choose a plan with no second copy.
            self._go_back("No rank is left with some of the state", bool(self._resources.tuner))

    def _go_back(self, why: str, may_start_again: bool) -> None:
        try:
            if self._state.go_back(why, may_start_again):
                return
        except InputError as error:
            raise RunError(f"{self._cause()} {why}. {error}") from None
        safer = "" if resolve(self._job.plan, self._shape).survives else ', or give the plan "copies": 2'
        raise RunError(
            f"{self._cause()} No other rank has a copy of what it held, and there is no checkpoint yet. Save "
            f"sooner with --checkpoint-every{safer}. (log: {self._log})"
        )

    def _await_plan(self) -> Plan | None:
        """If the workers at hand are too few, it saves, and waits for those that are being repaired.

        Returns None once a signal has come: a scheduler leaves no time to look for a plan that would make no step.
        """
        while not self.signals:
            self._usher.regroup()
            plan = self._best_plan()
            if self.signals:
                break
            if plan:
                return plan
            if not self._monitor.repairing:
                self._give_up(self._why_no_plan())
            if self._waited_at != self._journal.steps:
                self._waited_at = self._journal.steps
                self._journal.event("waiting", f"{self._why_no_plan()} {self._rescue()} Waiting for a repair.")
                raise Faulted  # The save may have made a world.
            while self._monitor.repairing and not (self._members.waiting or self.signals or self._supervisor.faults):
                self._supervisor.listen()
            if self._supervisor.faults:
                raise Faulted
        return None

    def _save_what_is_held(self) -> None:
        """For a run that a signal stops between two worlds."""
        outcome = self._rescue()
        if self._journal.steps > self._state.newest_saved:
            if self._supervisor.faults:  # The others may still hold all of the state.
                raise Faulted
            raise RunError(outcome)

    @property
    def _growing(self) -> bool:
        """Whether there is a seat for a worker that has come."""
        if self._usher.turn_away():
            self._monitor.write_workers()
        return bool(self._members.waiting)

    def _best_plan(self) -> Plan | None:
        if (plan := self._turns.plan(self._state.plan if self._state.holders else None)) or self._turns.nothing_fits:
            return plan
        seats, hosts = self._usher.world
        return self._fallbacks.choose(seats, self._monitor.slow_links(), hosts)

    def _cause(self) -> str:
        return next((fault.message for fault in self._setbacks[::-1]), "")

    def _why_no_plan(self) -> str:
        if not (count := len(self._members.world)):
            return "No rank is left."
        least = min(map(self._fallbacks.state_bytes, self._fallbacks.candidates(*self._usher.world)))
        limit = self._fallbacks.limit_bytes
        why = f"its state alone takes {format_bytes(least)} a rank, of {format_bytes(limit)}"
        why = why if least > limit else "every plan ran out of memory"
        fits = "no longer fits" if count < self._job.plan.world_size else "does not fit"
        return f"The model {fits} on {counted(count, 'rank')}: {why}."

    def _rescue(self) -> str:
        """Saves what the survivors hold, if that is all of the state. Returns what is saved."""
        if self._journal.steps > self._state.newest_saved and self._state.all_held:
            self._journal.turn_to("checkpoint_stalls")
            self._journal.saving()
            self._members.regroup({worker: rank for rank, worker in enumerate(self._state.holders)})
            with suppress(Faulted):
                if problem := self._supervisor.ask(self._order(None), Done)[self._members.world[0]].problem:
                    return problem
        return f"Step {saved} is saved." if (saved := self._state.newest_saved) else "No step is saved."

    def _give_up(self, why: str) -> NoReturn:
        in_place = self._log.is_relative_to(self._job.out)  # Or it has left with its folder.
        log = f"(log: {self._log})" if in_place else ""
        raise RunError(" ".join(filter(None, [self._cause(), why, self._rescue(), log])))

    def _pass_over_diverged(self) -> str:
        """A checkpoint of the weights that gave no finite step is no place to go on from."""
        step, saved = self._journal.steps, list_checkpoints(self._job.checkpoints)
        if step not in saved:
            return ""
        if step == self._job.first_step:  # It may be sound, and this start at fault.
            return f" Those are the weights of {saved[step]}. To go on from before them, move that away."
        set_aside_after(self._job.checkpoints, step - 1, "diverged")
        return f" Step {step}'s checkpoint is set aside, so the run resumes after step {self._state.newest_saved}."

    def _train(self) -> bool:
        """Returns whether the run has ended, or else that a new world is wanted."""
        job, journal, monitor, world = self._job, self._journal, self._monitor, self._members.world
        self._catch_signals()
        own_cores = have_own_devices(len(world), self._resources.device_type)
        describe = (lambda rank, what: self._supervisor.describe(world[rank], what)) if own_cores else None
        rebalancing = self._rebalancing
        monitor.timing = timing = StepTiming(job, world, journal, rebalancing.stragglers, self._congestion, describe)
        self._state.taken_by(world, self._plan, self._layout)
        every = job.settings.checkpoint_every
        missed = bool(every and journal.steps // every * every > self._state.newest_saved)
        monitor.save_wanted, monitor.save_due = False, monitor.save_wanted or monitor.save_due or missed
        warm = self._turns.commit_tried()
        save = warm and job.settings.saves_at(journal.steps) and journal.steps < job.settings.steps
        while True:
            journal.turn_to("repeated_work")
            self._pausing = False
            self._group.tell(world[:1], Request("pause", wanted=False))
            order = Go(bool(journal.unevaluated), save, journal.steps if self.signals else self._turns.go(warm))
            warm, save = True, False
            stops = self._supervisor.ask(order, Paused, self._send_requests)
            timing.take_last(stops[world[0]].laps_s)
            journal.doing = self._turns.cause or "straggler_waits"
            if asked := [worker for worker, paused in stops.items() if paused.signalled]:
                monitor.take_signal(asked[0])
            if self.signals or journal.steps == job.settings.steps:
                self._finish()
                return True
            if (growing := self._growing) or self._wants_another_plan():
                journal.turn_to("recovery" if growing else self._turns.cause or "recovery")
                if self._turns.wants_a_save and journal.steps > self._state.newest_saved:
                    self._supervisor.ask(Go(False, True, journal.steps), Paused)
                self._supervisor.ask(Settle(), Done)
                return False
            if rebalancing.tokens_due:
                rebalancing.move()
                shares = rebalancing.stragglers.now.shares
                self._supervisor.ask(lambda rank, shares=shares: Reshare(None if rank else shares), Done)  # type: ignore[misc]

    def _send_requests(self) -> None:
        """While the world trains. Rank 0's votes reach the others with the step's loss."""
        job, monitor, first = self._job, self._monitor, self._members.world[:1]
        slowed = self._rebalancing.tokens_due or self._rebalancing.widths_due or self._congestion.probe_due
        slowed = (slowed or self._turns.outdated) and not self._turns.in_a_turn  # That can wait for the turn's end.
        if not self._pausing and (self.signals or self._growing or slowed):
            self._pausing = True
            self._group.tell(first, Request("pause"))
        interval_s = job.plan.goodput.chosen.checkpoint_interval_s if job.plan.goodput else CHECKPOINT_INTERVAL_S
        interval_s = math.inf if job.settings.checkpoint_every else interval_s
        if not monitor.save_wanted and (monitor.save_due or time.monotonic() - monitor.saved_at > interval_s):
            monitor.save_wanted, monitor.save_due = True, False
            self._group.tell(first, Request("save"))

    def _wants_another_plan(self) -> bool:
        if probing := self._congestion.probe_due:
            self._monitor.probe(list(self._congestion.best_s))
        if (probing or self._turns.cause) and self._best_plan() != self._chosen:
            return True
        return self._rebalancing.widths_due and not self._turns.in_a_turn

    def _finish(self) -> None:
        self._journal.turn_to("checkpoint_stalls")
        save = self._journal.steps > self._state.newest_saved
        if problem := self._supervisor.ask(Finish(save), Done)[self._members.world[0]].problem:
            raise RunError(problem)

    def _halt(self) -> None:
        """Ends the world, learns who still holds the state, and stops the run if the faults will only recur."""
        journal, monitor, training = self._journal, self._monitor, isinstance(self._supervisor.order, Go)
        journal.doing = "recovery" if training else journal.doing
        standing = self._supervisor.halt(CONNECT_S[self._resources.device_type])
        holders, alive = self._state.holders.items(), self._members.alive
        self._state.holders = {w: rank for w, rank in holders if w in alive and standing[w].step is not None}
        if monitor.timing:
            monitor.timing.flush()
        if training:  # Up to a step of the time since the last commit was work. The rest went to noticing the fault.
            journal.ledger.book("recovery", None, {"repeated_work": journal.last.step_time_s if journal.last else 0})
        timing, monitor.timing, faults = monitor.timing, None, self._supervisor.take_faults()
        journal.turn_to("tuning" if journal.doing == "tuning" and not faults else "recovery")
        if journal.steps > self._furthest:
            self._furthest, self._setbacks = journal.steps, []
        if any(fault.kind == "corrupt" for fault in faults):  # Its gradients have reached every rank.
            self._go_back("The state since the last checkpoint cannot be trusted", may_start_again=True)
        if faults:
            self._judge(main_cause(faults), timing)

    def _judge(self, fault: Fault, timing: StepTiming | None) -> None:
        rebalanced, holders = self._rebalancing.moved, self._state.holders
        if not (fault.kind == "oom" and rebalanced) and self._turns.blame(fault, bool(holders)):
            return
        self._setbacks.append(fault)
        newcomers = self._members.alive.keys() - holders.keys() if holders and not timing else set()
        if fault.kind == "diverged":
            raise NotFinite(f"{fault.message}{self._pass_over_diverged()} (log: {self._log})")
        if fault.kind == "fatal":
            raise RunError(f"{fault.message} (log: {self._log})")
        if fault.kind == "stop":
            self._give_up("")
        if fault.kind == "oom":
            if rebalanced:
                self._rebalancing.undo()
            elif self._chosen != self._job.plan:
                self._fallbacks.rule_out(self._chosen)
            elif newcomers:
                for worker in newcomers:  # The next world learns of it as of any loss.
                    self._group.end(worker, "was sent away: there was no memory to hand it its state")
                self._supervisor.listen()
            else:
                self._give_up("")
        errors = sum(setback.kind in ("crash", "hang", "corrupt") for setback in self._setbacks)
        if errors >= MOST_ERRORS or len(self._setbacks) >= MOST_FAULTS:
            self._give_up(f"That makes {len(self._setbacks)} faults with no step past {self._furthest}.")
        if fault.kind in ("crash", "oom"):
            self._journal.event("error", fault.message)

    def _catch_signals(self) -> None:
        """Until a world is ready there is nothing to save, and a signal ends the run at once."""

        def ask_to_stop(number: int, frame: object) -> None:
            if self.signals and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signals.append(number)

        if not self._catching:
            self._catching = True
            nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if nohup else [signal.SIGHUP])):
                self._stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
