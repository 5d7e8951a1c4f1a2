"""A worker's part in saving a run's checkpoints and its result."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from trainer.checkpoint.room import give_way, is_disk_full
from trainer.checkpoint.save import Saver
from trainer.checkpoint.values import encode
from trainer.engine.engine import Engine
from trainer.errors import NotFinite, RunError
from trainer.layout.resolving import resolve
from trainer.run import protocol
from trainer.run.config.prepare import TrainingJob
from trainer.run.results.export import save_model
from trainer.run.worker.elastic import SurvivingState
from trainer.run.worker.faults import report_fault
from trainer.run.worker.guard import Guard
from trainer.workers.messages import Message
from trainer.workers.worker import Worker


class Saves:
    def __init__(self, worker: Worker, job: TrainingJob) -> None:
        self._worker, self._job = worker, job
        self._unproven = False  # Whether no step has yet been made from the newest checkpoint's weights.

    def start(self, engine: Engine, last: bool = False) -> Future[Path]:
        """Starts a checkpoint, which is written while the run goes on."""
        worker, job = self._worker, self._job
        worker.asked.discard("save")
        worker.report(busy=True)
        if worker.rank == 0:  # Or a resumed run might lack the step's line, or its time in the ledger.
            worker.send(protocol.Saving())
            worker.receive()
            worker.report(busy=True)
        paused = time.monotonic()
        # Weights can be finite and still give no finite step, so the only checkpoint stays until they have given one.
        self._unproven = job.settings.keep_checkpoints == 1 and engine.steps < job.settings.steps
        keep = 2 if self._unproven else job.settings.keep_checkpoints
        future = engine.checkpoints.save(job.checkpoints, engine.steps, engine.seed, keep, job.metadata(engine.steps))
        worker.report()
        started, step = time.monotonic(), engine.steps

        def saved(problem: str | None) -> Message | None:
            """The last one's failure ends the run, and is told with Done."""
            return None if last else protocol.Saved(step, started - paused, time.monotonic() - started, problem)

        self.follow(future, saved)
        return future

    def follow(self, save: Future[Path], message_of: Callable[[str | None], Message | None]) -> None:
        """When the save ends, rank 0 sends the message that is made of its problem, or of None."""
        save.add_done_callback(partial(self._tell, message_of))

    def _tell(self, message_of: Callable[[str | None], Message | None], save: Future[Path]) -> None:
        if isinstance(error := save.exception(), Exception) and type(error) is not RunError:
            report_fault(self._worker, error)  # The other ranks' threads would wait for this one.
        elif self._worker.rank == 0 and (message := message_of(str(error) if error else None)):
            self._worker.send(message)

    def wait(self, engine: Engine | None) -> None:
        if engine and (pending := engine.checkpoints.pending) and not pending.done():
            self._worker.report(busy=True)
            engine.checkpoints.wait()

    def after_finite_step(self, engine: Engine) -> None:
        if self._unproven and self._worker.rank == 0:
            engine.checkpoints.prune(self._job.checkpoints, self._job.settings.keep_checkpoints)
        self._unproven = False

    def rescue(self, held: SurvivingState, source: protocol.Source, folder: Path, guard: Guard) -> str | None:
        """Saves the survivors' state, when no plan fits them. Returns what went wrong, if anything."""
        job, before, saver = self._job, resolve(source.plan, self._job.source.shape), Saver(self._worker.device)
        saver.connect()
        self._worker.connected()
        guard.compare_held(held, before, source.ranks)
        state = [replace(kept, owners=before.owners_among(kept.param.name, source.ranks)) for kept in held.state]
        header = held.header | {"metadata": encode(job.metadata(held.header["step"]))}
        return _problem(saver.start(state, folder, job.settings.keep_checkpoints, header))

    def finish(self, engine: Engine, checkpoint: bool) -> str | None:
        """Saves the last checkpoint and the result. Returns what could not be saved, if anything."""
        saving = self.start(engine, last=True) if checkpoint else None
        self._worker.report(busy=True)
        if saving and isinstance(overflow := saving.exception(), NotFinite):
            raise overflow
        unsaved = _problem(saving) if saving else None
        weights = _trained_weights(engine) if engine.steps == self._job.settings.steps else {}
        self._worker.require_unfenced()
        if not weights:
            return unsaved
        if problem := self._save_result(weights):
            return f"{unsaved or f'Step {engine.steps} is saved, and the same command tries again.'} {problem}"
        return unsaved and f"The {self._job.result.name} is saved in {self._job.result}. {unsaved}"

    def _save_result(self, weights: dict[str, torch.Tensor]) -> str | None:
        """Saves the model or the adapter, to which old checkpoints give way. Returns what went wrong, if anything."""
        job = self._job
        while (problem := save_model(job, weights)) and is_disk_full(problem):
            if not (job.lease.held and give_way(job.checkpoints, job.out)):
                break
            self._worker.report(busy=True)
        return problem


def _trained_weights(engine: Engine) -> dict[str, torch.Tensor]:
    """Returns the whole model's state_dict on rank 0, or under LoRA the adapters alone."""
    if not (adapters := engine.layout.shape.adapters):
        return engine.full_state_dict()
    whole = engine.state.collect({param.name: engine.state.masters[param.name] for param in adapters})
    return {} if engine.comm.rank else whole


def _problem(saving: Future[Path]) -> str | None:
    try:
        saving.result()
    except RunError as error:
        return str(error)
    return None
