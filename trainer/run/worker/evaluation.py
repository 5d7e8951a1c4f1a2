"""Measures the loss on each held-out set, and keeps the weights that gave the lowest."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from trainer.batch import Batch
from trainer.checkpoint.format import BEST, best_in
from trainer.data.batches import StepRows
from trainer.data.cache import json_digest
from trainer.engine.engine import Engine
from trainer.files import set_aside
from trainer.run import protocol
from trainer.run.config.identity import MEASURED_SINCE
from trainer.run.config.prepare import TrainingJob
from trainer.workers.worker import Worker


def measure_of(job: TrainingJob) -> str:
    """It is equal for held-out losses that can be compared."""
    return json_digest(sorted(job.identity[MEASURED_SINCE]))


def stored_best(job: TrainingJob) -> tuple[float, int]:
    """Returns the held-out loss of the run's best weights and their step, or infinity and 0."""
    stored = ((index.metadata[BEST], index.step) for index in best_in(job.best).values())
    return min(((best["loss"], step) for best, step in stored if best["of"] == measure_of(job)), default=(math.inf, 0))


def set_aside_best(job: TrainingJob) -> Path | None:
    """Moves the best weights of another run, or by another measure, to where this start will not replace them."""
    measures = {index.metadata[BEST]["of"] for index in best_in(job.best).values()}
    compares = job.settings.evaluates and job.settings.keep_best
    if measures and (not job.resumed or (compares and measures != {measure_of(job)})):
        return set_aside(job.best, f"{BEST}.{{}}")
    return None


class Evaluator:
    def __init__(self, worker: Worker, job: TrainingJob, batch_of: Callable[[StepRows], Batch]) -> None:
        self._worker, self._job, self._batch_of = worker, job, batch_of
        self._sets = {each.name: job.data.batches_of(each.corpus, each.order) for each in job.data.held_out}

    def evaluate(self, engine: Engine, needed: Callable[[int], list[int]]) -> float:
        """Evaluates the same sequences each time, each of them once. Every label of any set weighs the same."""
        totals, terms = dict.fromkeys(self._sets, 0.0), dict.fromkeys(self._sets, 0)
        for name, batches in self._sets.items():
            for rows in batches.first_steps(self._job.settings.eval_batches, needed):
                self._worker.report(busy=engine.model.fused)
                if (batch := self._batch_of(rows)).terms:
                    totals[name] += engine.evaluate(batch)[0]
                    terms[name] += batch.terms
        self._worker.require_unfenced()
        loss = sum(totals.values()) / max(sum(terms.values()), 1)
        by_set = {name: total / max(terms[name], 1) for name, total in totals.items()}
        self._worker.send(protocol.Evaluated(engine.steps, loss, by_set))
        return loss

    def keep_if_best(self, engine: Engine, loss: float) -> Future[Path] | None:
        """Rank 0 decides, by what is on the disk once the last save has ended."""
        job = self._job
        if not (job.settings.keep_best and engine.steps):
            return None
        self._worker.report(busy=True)
        engine.checkpoints.wait()
        is_best = engine.comm.rank == 0 and loss < stored_best(job)[0]
        votes = engine.comm.total(torch.tensor([float(is_best)], device=engine.device)).item()
        self._worker.require_unfenced()
        metadata = job.identity | {BEST: {"loss": loss, "of": measure_of(job)}}
        return engine.checkpoints.save_best(job.best, engine.steps, engine.seed, metadata) if votes else None
