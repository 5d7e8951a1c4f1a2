"""The driver of a run. It turns what the supervisor hears into the policy's events, and carries out its orders."""

import gc
import json
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainer.capacity import most_rank_bytes
from trainer.checkpoint.format import list_checkpoints, newest_good, read_index
from trainer.checks.arguments import is_unproved
from trainer.comm.world import weight_bytes
from trainer.errors import NotFinite, RunError, one_line
from trainer.files import write_text
from trainer.layout.resolving import resolve
from trainer.resilience.fallback import Adviser, Fallbacks
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller import orders
from trainer.run.controller.policy import decide
from trainer.run.controller.reactions import Event
from trainer.run.controller.repairs import rejoin_request
from trainer.run.controller.state import RunState
from trainer.run.controller.tuner import Tuner
from trainer.run.controller.turns import TABLE_CHECKED
from trainer.run.controller.typical import TypicalSteps
from trainer.run.protocol import Call, read_reports
from trainer.run.records.journal import Journal, Listener
from trainer.run.worker.loop import work
from trainer.verify.shards import ShardingChecks
from trainer.workers.devices import have_own_devices
from trainer.workers.group import PATIENT_S
from trainer.workers.messages import Fault, Hello, Message, Progress, Readings, Result, Task
from trainer.workers.supervisor import Monitor, Supervisor


@dataclass(frozen=True)
class Resources:
    """What a run needs to know of the machine."""

    device_type: str
    memory_limit_bytes: int
    advise: Adviser = lambda hosts: ()
    diagnose: Callable[[int], str] = lambda worker: ""  # What the GPU's driver has to say of a worker's device.
    hosts: tuple[int, ...] = ()  # This has the number of workers on each host, and may be empty for one.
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
        try:
            stack.callback(supervisor.dismiss)
            stack.enter_context(supervisor.guarding())
            supervisor.start(Task(work, (job,), log, lasting=True), job.workers, resources.device_type)
            run = RunDriver(job, resources, supervisor, journal, stack, log).drive()
        except KeyboardInterrupt:
            journal.end("stopped", "A signal ended it at once, with no save.")
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else one_line(error)
            journal.end("diverged" if isinstance(error, NotFinite) else "failed", message)
            raise
        if run.finished:
            journal.end("finished")
            return run.steps, 0
        saved = "saved its last step" if run.steps else "had no step to save"
        journal.end("stopped", f"It got {signal.Signals(run.signal).name}, and {saved}.")
        return run.steps, run.signal


class RunDriver(Monitor):
    def __init__(
        self, job: TrainingJob, given: Resources, supervisor: Supervisor, journal: Journal, stack: ExitStack, log: Path
    ) -> None:
        super().__init__(job.settings.hang_timeout_s or PATIENT_S)
        self._job, self._supervisor, self._group, self._journal = job, supervisor, supervisor.group, journal
        self._tuner, self._diagnose, self._stack = (tuner := given.tuner), given.diagnose, stack
        self._signals: list[int] = []
        self._catching = False
        source, device_type = job.source, given.device_type
        self._checks = ShardingChecks(source, partial(most_rank_bytes, device_type, job.workers))
        self._typical = TypicalSteps(batches) if tuner and (batches := job.data.batches()) else None
        size, element_bytes = (job.rows, job.seq_len), weight_bytes(device_type)
        self._run = run = RunState(
            job,
            supervisor.members,
            Fallbacks(job.plan, source.shape, size, given.memory_limit_bytes, given.advise, element_bytes),
            device_type,
            given.hosts,
            log,
            startable=self._group.startable,
            now=time.monotonic(),
            timeout_s=self.timeout_s,
            own_devices=sum(have_own_devices(ranks + 1, device_type) for ranks in range(job.workers)),
            checks_fallbacks=bool(job.identity.get(TABLE_CHECKED) and is_unproved(source.model_class, source.shape)),
            meter=tuner.meter if tuner else None,
        )
        if tuner:
            run.congestion.best_s, run.congestion.unwatched = dict(tuner.links_s), bool(tuner.links_s)
            journal.ledger.book("start_up", None, {"tuning": tuner.profiling_s})
        supervisor.monitor, journal.missing = self, sorted(run.missing)
        stack.callback(lambda: self._publish({}) if job.lease.held else None)
        stack.callback(self._close_tuner)

    def drive(self) -> RunState:
        """Carries out the policy's orders until the run ends, and returns its last state."""
        result = orders.OrderResult()
        while awaited := self._decide(result):
            try:
                result = orders.OrderResult(self._carry_out(*awaited))
            except Exception as error:  # The policy raises again whatever it does not expect.
                result = orders.OrderResult(error=error)
        return self._run

    def _decide(self, event: Event) -> list[orders.RunOrder]:
        if self._signals and not self._run.signal and not isinstance(event, orders.StopSignal):
            self._deliver(orders.StopSignal(self._signals[0]))
        decided = decide(self._run, event, time.monotonic())
        self.timeout_s = self._run.timeout_s
        return decided

    def _deliver(self, event: Event) -> None:
        for order in self._decide(event):
            self._carry_out(order)

    def check(self) -> None:
        if displaced := self._job.lease.follow():
            self._supervisor.fail(Fault("stop", displaced))
        self._job.lease.require()

    def take(self, worker: int, message: Message) -> None:
        if isinstance(message, Readings):
            workers, reports, typical = message.workers, read_reports(message.records), True
            if self._typical and self._run.in_a_turn and (first := self._run.members.world[0]) in workers:
                typical = int(reports["step"][workers.index(first)]) - 1 in self._typical
            self._deliver(orders.Reported(workers, reports, typical))
        elif not isinstance(message, Progress):
            self._deliver((worker, message))

    def note_fault(self, fault: Fault) -> None:
        self._deliver(fault)

    def note_loss(self, fault: Fault, had_joined: bool) -> None:
        rejoin_request(self._job.lease.anchor, fault.worker).unlink(missing_ok=True)
        self._deliver(orders.WorkerLost(fault, had_joined, self._group.startable))

    def tick(self) -> None:
        for worker in self._group.silent(self._run.starting, self.timeout_s):
            self._group.log_stacks([worker])
            self._group.end(worker, "hung as it started")
        folder = self._job.lease.anchor
        self._deliver(orders.Tick({worker for worker in self._run.missing if rejoin_request(folder, worker).exists()}))
        self._journal.tick()

    def describe(self, worker: int, words: str) -> str:
        return f"{words.removesuffix('.')}. {self._diagnose(worker)}".rstrip()

    def _carry_out(self, order: orders.RunOrder) -> Any:
        job, supervisor, group, journal, tuner = self._job, self._supervisor, self._group, self._journal, self._tuner
        match order:
            case orders.Write(method, args):
                getattr(journal, method)(*args)
            case orders.Note(kind, message, fields, worker):
                journal.event(kind, message if worker is None else self.describe(worker, message), **fields)
            case orders.AwaitWorkers():
                supervisor.call_roll(None, Hello)
                return supervisor.take_faults()
            case orders.Ask(question, answer):
                return supervisor.ask(question, answer)
            case orders.Halt(least_s):
                return supervisor.halt(least_s), supervisor.take_faults()
            case orders.Listen():
                supervisor.listen()
            case orders.CatchUp():
                pass
            case orders.Notify(workers, notice):
                group.tell(workers, notice)
            case orders.StartWorker(worker):
                rejoin_request(job.lease.anchor, worker).unlink(missing_ok=True)
                group.start(worker)
            case orders.EndWorker(worker, reason):
                if group.runs(worker):
                    group.end(worker, reason)
            case orders.Abort(fault):
                supervisor.fail(fault)
            case orders.CatchSignals():
                self._catch_signals()
            case orders.CheckPlan(plan):
                self._checks.require_sound(resolve(plan, job.source.shape), self._call, job.settings.seed)
            case orders.ListSaved():
                return list_checkpoints(job.checkpoints)
            case orders.FindSaved():
                return (found, read_index(found).step) if (found := newest_good(job.checkpoints)) else None
            case orders.PublishWorkers():
                self._publish(group.pids)
            case orders.AskTuner(cluster, steps_left, held_as, links_s) if tuner:
                tuner.links_s = links_s
                assigned = tuner.assign(cluster, steps_left, held_as, journal.event)
                return assigned, not assigned and tuner.out_of_memory
            case orders.TellTuner("timed", (reports, lead_s)) if tuner:
                tuner.timed(reports, lead_s, journal.event)
            case orders.TellTuner(method, args):
                getattr(tuner, method)(*args)
            case orders.BookExcess() if tuner:
                journal.ledger.move(tuner.take_excess_s(), "tuning")
        return None

    def _close_tuner(self) -> None:
        if self._tuner and self._job.lease.held:
            self._deliver(orders.Closing())
            self._tuner.links_s = dict(self._run.congestion.best_s)
            self._carry_out(orders.BookExcess())
            self._tuner.close(self._journal.event)

    def _call(self, function: Callable[..., Any], *args: Any, world_size: int) -> list[Any]:
        return [result.value for result in self._supervisor.ask(Call(function, args), Result).values()]

    def _publish(self, pids: dict[int, int]) -> None:
        members, host = self._run.members, self._group.hostname
        ranks = {**members.alive, **dict.fromkeys(sorted(members.spares))}
        listed = [
            {"rank": rank, "pid": pids[w], "host": host(w), "worker": w} for w, rank in ranks.items() if w in pids
        ]
        with suppress(OSError):  # A full disk must not hide the message about it.
            write_text(self._job.lease.anchor / "workers.json", json.dumps(listed) + "\n")

    def _catch_signals(self) -> None:
        """A handler may run in the middle of decide(), so it only keeps the signal for the next event."""

        def ask_to_stop(number: int, frame: object) -> None:
            if number == signal.SIGINT and (self._signals or self._run.signal):
                raise KeyboardInterrupt
            self._signals.append(number)

        if not self._catching:
            self._catching = True
            nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if nohup else [signal.SIGHUP])):
                self._stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
