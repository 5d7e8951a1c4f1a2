"""One rank's part of a training run: the steps, then the final model."""

import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import GenerationConfig

from trainer.data import TokenFile, data_batches, random_batches
from trainer.files import replacing
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.step import Trainer, fused_adamw
from trainer.workers.rank import Worker


@dataclass(frozen=True)
class TrainingJob:
    source: ModelSource
    plan: Plan
    rows: int
    seq_len: int
    steps: int
    lr: float
    seed: int
    tokens: TokenFile | None  # None means random tokens.
    companions: Path  # The files to save beside the weights: the tokenizer and the generation settings.
    out: Path


def train_rank(worker: Worker, job: TrainingJob) -> None:
    if job.tokens:
        batches = data_batches(job.tokens, job.rows, job.seq_len, job.seed)
    else:
        batches = random_batches(job.source.shape.vocabulary, job.rows, job.seq_len, job.seed)
    with Trainer(job.source, job.plan, partial(fused_adamw, lr=job.lr), seed=job.seed) as trainer:
        committed = time.perf_counter()
        for step in range(1, job.steps + 1):
            result = trainer.step({"input_ids": next(batches)})
            previous, committed = committed, time.perf_counter()
            if worker.rank == 0:
                worker.report(
                    {
                        "step": step,
                        "loss": result.loss,
                        "grad_norm": result.grad_norm,
                        "step_time_s": committed - previous,
                        "tokens_per_s": job.rows * job.seq_len / (committed - previous),
                        "world_size": worker.world_size,
                    }
                )
        weights = trainer.full_state_dict()
    if worker.rank == 0:
        model = job.source.skeleton()
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        model.generation_config = GenerationConfig()  # Saving refuses settings that loading accepts.
        with replacing(job.out / "model") as folder:
            model.save_pretrained(folder)
            shutil.copytree(job.companions, folder, dirs_exist_ok=True)
