"""A training run's policy: it forms a world, lets it train, and forms another whenever that one cannot go on.

See docs/recovery.md, and protocol.py for what it has the supervisor tell the workers.
"""

import math
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from trainer.checkpoint.format import list_checkpoints, newest_good, read_index, set_aside_after
from trainer.errors import InputError, NotFinite, RunError, one_line
from trainer.layout.shards import resolve
from trainer.parallel.world import weight_bytes
from trainer.plan import Plan
from trainer.resilience.fallback import Adviser, Fallbacks, degrees_in_words
from trainer.run.journal import Journal, Listener
from trainer.run.loop import work
from trainer.run.monitor import RunMonitor
from trainer.run.prepare import TrainingJob
from trainer.run.protocol import Done, Finish, Go, Join, ModelFiles, Paused, Ready, Settle, Source
from trainer.run.timing import StepTiming
from trainer.run.tuner import Tuner
from trainer.run.turns import Turns
from trainer.units import counted, format_bytes
from trainer.workers.devices import have_own_devices
from trainer.workers.messages import Hello, Request, Task
from trainer.workers.supervisor import Fault, Faulted, Supervisor, main_cause

CHECKPOINT_INTERVAL_S = 600.0  # Unless --checkpoint-every or the plan says.
CONNECT_S = {"cpu": 3.0, "cuda": 120.0}  # And a second for each 50M parameters. It doubles with each failure.
MOST_ERRORS, MOST_FAULTS = 3, 10  # With no new step in between: faults that lose no worker, and all faults.


@dataclass(frozen=True)
class Resources:
    """What a run needs to know of the machine."""

    device_type: str
    memory_limit_bytes: int
    advise: Adviser = lambda world_size: ()
    diagnose: Callable[[int], str] = lambda worker: ""  # What the driver has to say of a worker's device.
    hosts: int = 1
    tuner: Tuner | None = None


def train_elastically(
    job: TrainingJob, supervisor: Supervisor, resources: Resources, listen: Listener, started: float, log: Path
) -> tuple[int, int]:
    """Returns the last step, and the signal that ended the run early, or 0. `started` is by time.monotonic()."""
    with ExitStack() as stack:
        journal = Journal(job, listen, started)
        stack.callback(journal.close)
        task = Task(work, (replace(job, companions={}),), log, lasting=True)
        try:
            stack.callback(supervisor.dismiss)
            stack.enter_context(supervisor.guarding())
            supervisor.start(task, job.plan.world_size, resources.device_type)
            (run := ElasticRun(job, resources, supervisor, journal, stack, log)).run()
        except KeyboardInterrupt:
            journal.end("stopped", "A signal ended it at once, with no save.")
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else one_line(error)
            journal.end("diverged" if isinstance(error, NotFinite) else "failed", message)
            raise
        if journal.steps == job.settings.steps:
            journal.end("finished")
            return journal.steps, 0
        journal.end("stopped", f"It got {signal.Signals(run.signals[0]).name}, and saved its last step.")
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
        settings, self._shape, self._log, self._stack = job.settings, job.source.shape, log, stack
        self._group, self._members = supervisor.group, supervisor.members
        supervisor.monitor = self._monitor = RunMonitor(supervisor, job, journal, resources.diagnose)
        stack.callback(lambda: self._monitor.write_workers(ended=True) if job.lease.held else None)
        size, element_bytes = (job.rows, job.seq_len), weight_bytes(resources.device_type)
        self._fallbacks = Fallbacks(
            job.plan, self._shape, size, resources.memory_limit_bytes, resources.advise, resources.hosts, element_bytes
        )
        self._congestion, self._rebalancing, self._catching = self._monitor.congestion, settings.rebalance, False
        self.signals = self._monitor.signals
        self._turns = Turns(resources.tuner, job, resources.device_type, supervisor, self._monitor, journal)
        stack.callback(self._turns.close)
        self._generation, self._plan, self._pausing = 0, job.plan, False
        # Where the state is: in these workers, as their ranks under that plan. Until a world has run, in `_stored`.
        self._holders: dict[int, int] = {}
        self._held_as = job.plan
        self._stored: Path | None = job.resumed
        self._setbacks: list[Fault] = []  # Since the furthest step was reached.
        self._furthest, self._waited_at = job.first_step, -1

    def run(self) -> None:
        self._monitor.write_workers()
        self._fallbacks.choose(self._members.world[:-1], ())  # So that a loss need not wait for the solver.
        self._supervisor.call_roll(None, Hello)
        self._setbacks = self._supervisor.take_faults()
        for fault in self._setbacks:
            if fault.kind == "stop":
                self._supervisor.fail(fault)
        while True:
            with suppress(Faulted):
                if not self._form() or self._train():
                    return
            self._halt()

    def _form(self) -> bool:
        """Returns False if the run has stopped for a signal instead."""
        journal = self._journal
        if self._supervisor.faults:
            raise Faulted
        self._find_state()
        if not (plan := self._await_plan()):
            return False
        self._plan, world, held = plan, self._members.world, bool(self._holders)
        self._supervisor.ask(self._order(plan), Ready)
        self._monitor.write_workers()
        if journal.doing != "tuning" and (self._generation > 1 or len(world) < self._job.plan.world_size):
            source = "the survivors' state" if held else self._stored.name if self._stored else "the start weights"
            count, words = counted(len(world), "rank"), degrees_in_words(resolve(plan, self._shape))
            message = f"Going on after step {journal.steps} with {count} ({words}), from {source}."
            journal.event("regrouped", message, world_size=len(world))
        if not self._congestion.best_s and len(world) == self._job.plan.world_size:
            self._monitor.probe(self._fallbacks.links)
        self._turns.try_out()
        return True

    def _order(self, plan: Plan | None) -> Join:
        world = self._members.world
        held = Source(self._held_as, [self._holders.get(worker) for worker in world]) if self._holders else None
        connect_s = CONNECT_S[self._resources.device_type] + self._shape.elements / 50e6
        connect_s *= 2 ** sum(fault.kind == "crash" for fault in self._setbacks)
        self._generation += 1
        return Join(
            self._generation, world, connect_s, plan, held or self._stored, self._journal.last, self._job.checkpoints
        )

    @property
    def _all_held(self) -> bool:
        return bool(self._holders and resolve(self._held_as, self._shape).fewest_copies(list(self._holders.values())))

    def _find_state(self) -> None:
        """Goes back to a checkpoint if some piece of the state has no holder."""
        journal = self._journal
        if self._stored or self._all_held:
            return
        self._holders = {}
        try:
            self._stored = newest_good(self._job.checkpoints) if journal.steps else None
        except InputError as error:
            raise RunError(f"{self._cause()} No other rank has a copy of what it held. {error}") from None
        if self._stored:
            if (step := read_index(self._stored).step) < journal.steps:
                lost = journal.steps - step
                journal.event("went_back", f"No rank is left with some of the state, so {lost} steps are repeated.")
            journal.go_back(step)
        elif journal.steps and self._resources.tuner:  # The user did not choose a plan with no second copy.
            journal.event("went_back", f"No checkpoint is saved yet, so all {journal.steps} steps are repeated.")
            journal.go_back(0)
        elif journal.steps:
            has_copies = resolve(self._job.plan, self._shape).survives
            safer = "" if has_copies else ", or tune with --mtbf for a plan with a second copy"
            raise RunError(
                f"{self._cause()} No other rank has a copy of what it held, and there is no checkpoint yet. Save "
                f"sooner with --checkpoint-every{safer}. (log: {self._log})"
            )

    def _await_plan(self) -> Plan | None:
        """If the workers at hand are too few, it saves, and waits for those that are being repaired."""
        while True:
            self._members.regroup()
            if plan := self._best_plan():
                return plan
            if self.signals and self._journal.steps == self._newest_saved() < self._job.settings.steps:
                return None
            if self.signals or not self._monitor.repairing:
                self._give_up(self._why_no_plan())
            if self._waited_at != self._journal.steps:
                self._waited_at = self._journal.steps
                self._journal.event("waiting", f"{self._why_no_plan()} {self._rescue()} Waiting for a repair.")
                raise Faulted  # The save may have made a world.
            while self._monitor.repairing and not (self._members.waiting or self.signals or self._supervisor.faults):
                self._supervisor.listen()
            if self._supervisor.faults:
                raise Faulted

    def _best_plan(self) -> Plan | None:
        slow = self._congestion.slow if self._job.settings.rebalance else ()
        held_as = self._held_as if self._holders else None
        if (plan := self._turns.plan(held_as)) or self._turns.nothing_fits:
            return plan
        return self._fallbacks.choose(self._members.world, slow)

    def _cause(self) -> str:
        return next((fault.message for fault in self._setbacks[::-1]), "")

    def _why_no_plan(self) -> str:
        if not (count := len(self._members.world)):
            return "No rank is left."
        least = min(map(self._fallbacks.state_bytes, self._fallbacks.candidates(self._members.world)))
        limit = self._fallbacks.limit_bytes
        why = f"its state alone takes {format_bytes(least)} a rank, of {format_bytes(limit)}"
        why = why if least > limit else "every plan ran out of memory"
        fits = "no longer fits" if count < self._job.plan.world_size else "does not fit"
        return f"The model {fits} on {counted(count, 'rank')}: {why}."

    def _newest_saved(self) -> int:
        return max(list_checkpoints(self._job.checkpoints), default=0)

    def _rescue(self) -> str:
        """Saves what the survivors hold, if that is all of the state. Returns what is saved."""
        if self._journal.steps > self._newest_saved() and self._all_held:
            self._journal.turn_to("checkpoint_stalls")
            self._journal.saving()
            self._members.regroup(self._holders)
            with suppress(Faulted):
                if problem := self._supervisor.ask(self._order(None), Done)[self._members.world[0]].problem:
                    return problem
        return f"Step {saved} is saved." if (saved := self._newest_saved()) else "No step is saved."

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
        return f" Step {step}'s checkpoint is set aside, so the run resumes after step {self._newest_saved()}."

    def _train(self) -> bool:
        """Returns whether the run has ended, or else that a new world is wanted."""
        job, journal, monitor, world = self._job, self._journal, self._monitor, self._members.world
        self._catch_signals()
        own_cores = have_own_devices(len(world), self._resources.device_type)
        describe = (lambda rank, what: self._supervisor.describe(world[rank], what)) if own_cores else None
        monitor.timing = timing = StepTiming(
            job, resolve(self._plan, self._shape), world, journal, self._congestion, describe
        )
        self._holders, self._held_as, self._stored = {w: r for r, w in enumerate(world)}, self._plan, None
        every = job.settings.checkpoint_every
        missed = bool(every and journal.steps // every * every > self._newest_saved())
        monitor.save_wanted, monitor.save_due = False, monitor.save_wanted or monitor.save_due or missed
        warm = self._turns.commit_tried()
        save = warm and job.settings.saves_at(journal.steps) and journal.steps < job.settings.steps
        while True:
            journal.turn_to("repeated_work")
            self._pausing = False
            self._group.tell(world[:1], Request("pause", wanted=False))
            order = Go(timing.stragglers.shares, bool(journal.unevaluated), save, self._turns.go(warm))
            warm, save = True, False
            stops = self._supervisor.ask(order, Paused, self._send_requests)
            timing.take_last(stops[world[0]].laps_s)
            journal.doing = "tuning" if self._resources.tuner else "straggler_waits"
            if not self.signals and (asked := [worker for worker, paused in stops.items() if paused.signalled]):
                journal.event(
                    "signal", f"{self._members.name(asked[0])} got a signal to stop, so the run saves and stops."
                )
                self.signals.append(signal.SIGTERM)
            if self.signals or journal.steps == job.settings.steps:
                self._finish()
                return True
            if self._members.waiting or self._wants_another_plan():
                journal.turn_to("tuning" if self._resources.tuner and not self._members.waiting else "recovery")
                if self._turns.wants_a_save and journal.steps > self._newest_saved():
                    self._supervisor.ask(Go(timing.stragglers.shares, False, True, journal.steps), Paused)
                self._supervisor.ask(Settle(), Done)
                return False
            if self._rebalancing and timing.unbalanced:
                timing.rebalance()

    def _send_requests(self) -> None:
        """While the world trains. Rank 0's votes reach the others with the step's loss."""
        job, monitor, first = self._job, self._monitor, self._members.world[:1]
        assert monitor.timing
        slowed = (self._rebalancing and monitor.timing.unbalanced) or self._congestion.probe_due
        slowed = (slowed or self._turns.outdated) and not self._turns.in_a_turn  # That can wait for the turn's end.
        if not self._pausing and (self.signals or self._members.waiting or slowed):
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
        return (probing or bool(self._resources.tuner)) and self._best_plan() != self._plan

    def _finish(self) -> None:
        self._journal.turn_to("checkpoint_stalls")
        save = self._journal.steps > self._newest_saved()
        self._group.tell(self._members.world[:1], ModelFiles(self._job.companions))
        if problem := self._supervisor.ask(Finish(save), Done)[self._members.world[0]].problem:
            raise RunError(problem)

    def _halt(self) -> None:
        """Ends the world, learns who still holds the state, and stops the run if the faults will only recur."""
        journal, monitor, training = self._journal, self._monitor, isinstance(self._supervisor.order, Go)
        journal.doing = "recovery" if training else journal.doing
        standing = self._supervisor.halt(CONNECT_S[self._resources.device_type])
        self._holders = {
            w: r for w, r in self._holders.items() if w in self._members.alive and standing[w].step is not None
        }
        if monitor.timing:
            monitor.timing.flush()
        if training:  # Up to a step of the time since the last commit was work. The rest went to noticing the fault.
            journal.ledger.book("recovery", None, {"repeated_work": journal.last.step_time_s if journal.last else 0})
        timing, monitor.timing, faults = monitor.timing, None, self._supervisor.take_faults()
        journal.turn_to("tuning" if journal.doing == "tuning" and not faults else "recovery")
        if journal.steps > self._furthest:
            self._furthest, self._setbacks = journal.steps, []
        if faults:
            self._judge(main_cause(faults), timing)

    def _judge(self, fault: Fault, timing: StepTiming | None) -> None:
        rebalanced = timing and timing.stragglers.shares != resolve(self._plan, self._shape).shares
        if not (fault.kind == "oom" and rebalanced) and self._turns.blame(fault, bool(self._holders)):
            return
        self._setbacks.append(fault)
        newcomers = set(self._members.alive) - self._holders.keys() if self._holders and not timing else set()
        if fault.kind == "diverged":
            raise NotFinite(f"{fault.message}{self._pass_over_diverged()} (log: {self._log})")
        if fault.kind == "fatal":
            raise RunError(f"{fault.message} (log: {self._log})")
        if fault.kind == "stop":
            self._give_up("")
        if fault.kind == "oom":
            if rebalanced:
                self._rebalancing = False
            elif self._plan != self._job.plan:
                self._fallbacks.rule_out(self._plan)
            elif newcomers:
                for worker in newcomers:  # The next world learns of it as of any loss.
                    self._group.end(worker, "was sent away: there was no memory to hand it its state")
                self._supervisor.listen()
            else:
                self._give_up("")
        errors = sum(setback.kind in ("crash", "hang") for setback in self._setbacks)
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
