"""What the supervisor writes as a run goes: each step's metrics, the events, the ledger and its timeline."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from trainer.checkpoint.format import list_checkpoints, set_aside_after
from trainer.checkpoint.room import give_way, is_disk_full
from trainer.files import write_record
from trainer.run.config.identity import FIXED
from trainer.run.config.prepare import TrainingJob
from trainer.run.protocol import StepReport
from trainer.run.records.ledger import EVENTS, FILE, TIMELINE, Cause, Ending, Ledger
from trainer.run.records.metrics import JsonLines
from trainer.run.records.timeline import Timeline
from trainer.run.records.trackers import Trackers

# A listener is told of each "step" with its metrics, each "event" with its fields, each "warning", of
# "stopping", of the "start_loss" on held-out data, of how far DPO's "reference" is, and last of the "account".
Listener = Callable[[str, Any], None]
WRITE_EVERY_S = 2.0
STALLS: dict[str, Cause] = {  # The ledger's cause for each of a step's laps that is not productive.
    "checkpoint": "checkpoint_stalls",
    "evaluation": "evaluation",
    "data": "data_waits",
    "checks": "checks",
}


def run_fingerprint(job: TrainingJob) -> str:
    """Returns the fingerprint that ties a ledger to its run."""
    return hashlib.sha256(json.dumps({key: job.identity[key] for key in FIXED}).encode()).hexdigest()[:16]


class Journal:
    def __init__(self, job: TrainingJob, listen: Listener, started: float) -> None:
        self._job, self.listen, self.lease = job, listen, job.lease
        folder = job.lease.anchor
        self._metrics, self._events = JsonLines(folder / "metrics.jsonl"), JsonLines(folder / EVENTS)
        self.ledger = Ledger(job.out, run_fingerprint(job), started)
        self.ending = Ending(how="running", steps=job.settings.steps)
        self.ledger.go_back(job.first_step)
        self.timeline = Timeline(folder, self.ledger, job.workers)
        self.doing: Cause = "start_up"  # What the time since the last booking is, if no step comes of it.
        self.missing: list[int] = []
        self.steps = job.first_step
        self._unevaluated: dict[str, Any] | None = None  # A line that waits for its step's evaluation.
        self._start_losses: dict[str, Any] = {}  # The line of step 1 has these.
        self._written_at = 0.0
        self._trackers = Trackers(job, self.steps, lambda message: listen("warning", message))

    def turn_to(self, cause: Cause, backdated: bool = False) -> None:
        """Counts the time as `cause` from now on, or if `backdated`, from the last booking."""
        if not backdated:
            self.ledger.book(self.doing)
        self.doing = cause

    def begin_world(self, workers: Sequence[int]) -> None:
        self._workers, self._warm_up = np.array(workers), self.doing
        self._absent = 1 - len(workers) / self._job.plan.world_size  # This share of the plan's ranks is missing.
        self._first_steps_s: list[float] = []

    def book_step(self, at: float, laps_s: Mapping[str, np.ndarray], straggler_waits_s: float | None) -> None:
        """Books a step from each rank's laps. One that the ranks are not judged by has None for straggler waits."""
        parts = {cause: float(laps_s[lap].max()) for lap, cause in STALLS.items()}
        if straggler_waits_s is not None:
            parts["straggler_waits"] = straggler_waits_s
            self.timeline.add_step(self._workers, laps_s["work"], laps_s["wait"])
        productive_s = self.ledger.book_step(at, parts, self._absent, float(laps_s["wait"].min()))
        if len(self._first_steps_s) == 1:  # What a world's first step took beyond its second was warming up.
            self.ledger.move(self._first_steps_s[0] - productive_s, self._warm_up)
        self._first_steps_s = [*self._first_steps_s, productive_s][:2]

    def book_pause(self, laps_s: Mapping[str, float]) -> None:
        """Books what followed the last commit before a pause."""
        stalls = {cause: laps_s.get(lap, 0.0) for lap, cause in STALLS.items()}
        self.ledger.move(self._absent * self.ledger.book("productive", None, stalls), "lost_capacity")

    def book_fault(self, step_s: float) -> None:
        """Books up to a step of the time since the last commit as work, and the rest as noticing the fault."""
        self.ledger.book("recovery", None, {"repeated_work": step_s})

    def step(self, report: StepReport, trial: int | None) -> None:
        """Records a committed step. In a run that tunes, `trial` is that of its plan."""
        job, self.steps, world_size = self._job, report.step, len(self._workers)
        line = {"step": report.step, "loss": report.loss, "grad_norm": report.grad_norm}
        line |= {"lr": job.settings.lr_at(report.step), "step_time_s": report.step_time_s}
        line |= {"tokens_per_s": report.tokens / report.step_time_s, "world_size": world_size}
        if trial is not None:
            line["trial"] = trial
        if job.data.training and job.data.training.chats:
            line["scored_tokens"] = report.labels
        if (spread := report.spread).documents:
            line |= {"documents": spread.documents, "longest_document": spread.longest, "imbalance": spread.imbalance}
        line |= report.figures | (self._start_losses if report.step == 1 else {})
        if job.settings.evaluates_at(report.step):
            self._unevaluated = line
        else:
            self._append(line)

    def evaluated(self, step: int, loss: float, by_set: dict[str, float]) -> None:
        if not (step or self._start_losses):
            self._start_losses = {"start_eval_loss": loss, "start_eval_loss_by_set": by_set}
            self.listen("start_loss", (loss, by_set))
        if (line := self._unevaluated) and step == self.steps:
            self._unevaluated = None
            self._append(line | {"eval_loss": loss, "eval_loss_by_set": by_set})

    def referenced(self, done: float) -> None:
        self.listen("reference", done)

    def _append(self, line: dict[str, Any]) -> None:
        self._metrics.append(line)
        nested = {f"{key}/{name}": own for key, by in line.items() if isinstance(by, dict) for name, own in by.items()}
        self._trackers.call("add", {key: value for key, value in line.items() if not isinstance(value, dict)} | nested)
        self.listen("step", line)

    def event(self, kind: str, message: str, **fields: Any) -> None:
        event = {"at_s": round(self.ledger.wall_s, 3), "step": self.steps, "event": kind, "message": message, **fields}
        self._events.append(event)
        self.listen("event", event)

    def saving(self) -> None:
        self.ledger.mark(self.steps, set(list_checkpoints(self._job.checkpoints)))
        self.write()

    def go_back(self, step: int) -> None:
        """Takes the records back to the checkpoint of `step`."""
        self.steps, self._unevaluated = step, None
        set_aside_after(self._job.checkpoints, step)
        self._metrics.rewind(step)
        self.ledger.go_back(step)
        self._trackers.call("go_back", step)

    def set_aside_diverged(self) -> None:
        set_aside_after(self._job.checkpoints, self.steps - 1, "diverged")

    def set_missing(self, workers: list[int]) -> None:
        self.missing = workers
        self.write()

    def stopping(self) -> None:
        self.listen("stopping", None)

    def tick(self) -> None:
        self.lease.require()
        self.timeline.sample(self.steps)
        if time.monotonic() - self._written_at > WRITE_EVERY_S:
            self.write()

    def write(self) -> None:
        with suppress(OSError):  # On a full disk, the training goes on.
            write_record(self.lease.anchor / FILE, self.ledger.account(self.doing, self.missing, self.ending))
        self._written_at = time.monotonic()

    def end(self, how: str, message: str = "") -> None:
        text = message.encode(errors="replace").decode()  # A file's name need not be UTF-8.
        self.ending = Ending.model_validate({"how": how, "steps": self.ending.steps, "message": text})

    def close(self) -> None:
        if not self.lease.held:
            return
        if self._unevaluated:  # Its step may be in a checkpoint.
            self._append(self._unevaluated)
        self._trackers.close()
        self.timeline.sample(self.steps, now=True)
        account = self.ledger.account(self.doing, self.missing, self.ending)
        self._write_last("metrics.jsonl", self._metrics.write)
        self._write_last(EVENTS, self._events.write)
        self._write_last(TIMELINE, self.timeline.lines.write)
        self._write_last(FILE, partial(write_record, self.lease.anchor / FILE, account))
        self.listen("account", account)

    def _write_last(self, name: str, write: Callable[[], None]) -> None:
        """Writes a file for the last time. What is not written now is lost, so old checkpoints give way to it."""
        while True:
            try:
                return write()
            except OSError as error:
                if not (is_disk_full(error) and give_way(self._job.checkpoints, self._job.out)):
                    return self.listen("warning", f"{self._job.out / name} is not up to date: {error.strerror}.")
