"""One rank's part of a training run: the steps, evaluation and checkpoints, then the final model."""

import shutil
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from trainer.data.order import random_batches, read_rows
from trainer.data.tokens import TokenFile
from trainer.errors import one_line
from trainer.files import replacing
from trainer.layout.shards import Layout
from trainer.layout.tokens import rows_needed
from trainer.run.metrics import MetricsLog
from trainer.run.prepare import TrainingJob
from trainer.step import Trainer
from trainer.workers.rank import Worker

CHECKPOINT_INTERVAL_S = 600  # Unless --checkpoint-every is given.
EVAL_EVERY = 100


def train_rank(worker: Worker, job: TrainingJob) -> tuple[int, str | None]:
    """Returns the last step, and what could not be saved at the end. Rank 0 reports (kind, value) as it goes."""
    settings, stop, log = job.settings, threading.Event(), MetricsLog(job.out)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    def report(kind: str, value: Any = None) -> None:
        worker.report((kind, value) if worker.rank == 0 else None)

    optimizer = partial(_adamw, weight_decay=settings.weight_decay)
    with Trainer(job.source, job.plan, optimizer, settings.max_grad_norm or None, seed=settings.seed) as trainer:
        trainer._saver.connect()
        if job.resumed:
            trainer._restore(job.resumed)
        report("ready")
        save = partial(trainer.save_checkpoint, job.checkpoints, keep=settings.keep_checkpoints, metadata=job.identity)
        batches, stopping = _batches(job, trainer._layout, worker.rank, trainer.steps), False
        saving: Future[Path] | None = None
        committed = saved_at = time.perf_counter()

        def votes() -> list[bool]:
            return [stop.is_set(), time.perf_counter() - saved_at > CHECKPOINT_INTERVAL_S]

        while trainer.steps < settings.steps and not stopping:
            step = trainer.steps + 1
            for group in trainer.optimizer.param_groups:
                group["lr"] = settings.lr_at(step)
            result, (stopping, overdue) = trainer._step({"input_ids": next(batches)}, votes)
            step_time_s = time.perf_counter() - committed
            metrics = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": settings.lr_at(step)}
            metrics |= {"step_time_s": step_time_s, "tokens_per_s": job.rows * job.seq_len / step_time_s}
            metrics["world_size"] = worker.world_size
            if job.held_out and (step % (settings.eval_every or EVAL_EVERY) == 0 or step == settings.steps):
                metrics["eval_loss"] = _evaluate(trainer, job, job.held_out, worker.rank)
            committed = time.perf_counter()
            if worker.rank == 0:
                log.append(metrics)  # Before the checkpoint, so that a resumed run lacks no line.
            report("step", metrics)
            due = step % settings.checkpoint_every == 0 if settings.checkpoint_every else overdue
            if saving and (due or saving.done()):
                if error := saving.exception():
                    report("warning", f"{error} The training goes on.")
                saving = None
            if due and step < settings.steps and not stopping:
                saving, saved_at = save(), time.perf_counter()

        last, problem = trainer.steps, save().exception() if trainer.steps > job.first_step else None
        weights = trainer.full_state_dict() if last == settings.steps else {}
    problems = [str(problem)] if problem else []
    if weights:
        try:
            _save_model(job, weights)
        except (OSError, SafetensorError) as error:
            problems.append(f"The model could not be saved to {job.out / 'model'}: {one_line(error)}.")
    return last, " ".join(problems) or None


def _adamw(params: list[torch.nn.Parameter], weight_decay: float) -> torch.optim.Optimizer:
    """Matrices decay. Norms and biases do not."""
    groups = [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": weight_decay},
        {"params": [param for param in params if param.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def _batches(job: TrainingJob, layout: Layout, rank: int, first_step: int) -> Iterator[np.ndarray]:
    seed, size = job.settings.seed, (job.rows, job.seq_len)
    if job.tokens is None:
        return random_batches(layout.shape.vocabulary, *size, seed, first_step)
    ids, needed = job.tokens.open(), rows_needed(layout, rank, *size)
    return (read_rows(ids, step * job.rows, size, seed, needed) for step in count(first_step))


def _evaluate(trainer: Trainer, job: TrainingJob, held_out: TokenFile, rank: int) -> float:
    """On the same sequences each time, each of them once."""
    ids, total = held_out.open(), 0.0
    sequences = min(len(ids) // job.seq_len, job.settings.eval_batches * job.rows)
    for first in range(0, sequences, job.rows):
        size = min(job.rows, sequences - first), job.seq_len
        batch = read_rows(ids, first, size, 0, rows_needed(trainer._layout, rank, *size))
        total += trainer.evaluate({"input_ids": batch}) * len(batch)
    return total / sequences


def _save_model(job: TrainingJob, weights: dict[str, torch.Tensor]) -> None:
    model = job.source.skeleton()
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    model.generation_config = GenerationConfig()  # Saving refuses settings that loading accepts.
    with replacing(job.out / "model") as folder:
        model.save_pretrained(folder)
        shutil.copytree(job.companions, folder, dirs_exist_ok=True)
