"""Stock trainers and our own take turns in the same processes, a step each, on the same batches."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from trainer import Plan, Trainer, with_plan
from trainer.batch import Batch, Pairs
from trainer.engine.engine import Engine
from trainer.engine.preferences import log_ratios
from trainer.inside.forward import rows_of
from trainer.models.finding import find_model
from trainer.workers.worker import Worker


@dataclass(frozen=True)
class StockJob:
    kind: str  # "SFT" or "DPO".
    model: str
    rows: list[dict[str, Any]]
    settings: dict[str, Any]
    plan: Plan


def as_launched(worker: Worker) -> None:
    """Sets what torchrun would. The process group is there already, as it is under Ray."""
    rank, size, threads = str(worker.rank), str(worker.world_size), str(torch.get_num_threads())
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if worker.world_size > 1:
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS=threads)


def stock_trainer(job: StockJob, planned: bool, out: str, steps: int) -> Any:
    import datasets
    import trl

    cuda, stock = torch.cuda.is_available(), getattr(trl, f"{job.kind}Trainer")
    options = {
        **{"max_steps": steps, "learning_rate": 1e-6, "pad_to_multiple_of": None, "activation_checkpointing": False},
        **{"use_cpu": not cuda, "bf16": cuda, "optim": "adamw_torch_fused", "train_sampling_strategy": "sequential"},
        **{"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, "per_device_train_batch_size": 1},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1},
    }
    config = getattr(trl, f"{job.kind}Config")(out, **options | job.settings)
    made = with_plan(stock, job.plan) if planned else stock
    return made(job.model, args=config, train_dataset=datasets.Dataset.from_list(job.rows))


def stock_steps(trainer: Any) -> Iterator[None]:
    """Runs train() in a thread that pauses after each step."""
    go, done = threading.Semaphore(0), threading.Semaphore(0)

    class Pausing(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            done.release()
            go.acquire()

    trainer.add_callback(Pausing())
    (thread := threading.Thread(target=trainer.train, daemon=True)).start()
    while True:
        while not done.acquire(timeout=1):
            assert thread.is_alive()
        yield
        go.release()


def step_batches(trainer: Any) -> Iterator[list[tuple[torch.Tensor, torch.Tensor]]]:
    """Yields each step's examples, of all ranks, as ids and labels. A chosen answer is followed by its rejected one."""
    size = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps * dist.get_world_size()
    for start in range(0, len(trainer.train_dataset), size):
        batches = [
            rows_of(trainer.data_collator([row])) for row in trainer.train_dataset.select(range(start, start + size))
        ]
        rows = [
            row
            for batch in batches
            for row in zip(*map(batch.get, ("input_ids", "labels", "attention_mask")), strict=True)
        ]
        yield [(ids[mask != 0], labels[mask != 0]) for ids, labels, mask in rows]


def own_steps(job: StockJob, trainer: Any) -> Iterator[None]:
    """SFT runs on `Trainer`. DPO runs on the engine as `autotune train` has it, with its reference's one forward."""
    own: Any = Trainer(job.model, job.plan) if job.kind == "SFT" else Engine(find_model(job.model), job.plan)
    for examples in step_batches(trainer):
        ids, labels = (torch.cat(each)[None] for each in zip(*examples, strict=True))
        positions = torch.cat([torch.arange(len(own_ids)) for own_ids, _ in examples])[None]
        batch = Batch(ids, labels.roll(-1, 1), positions=positions)
        if job.kind == "DPO":
            reference = log_ratios(batch, own.comm.total(own.token_losses(batch)))
            batch = replace(batch, pairs=Pairs(np.asarray(reference.cpu()), 0.1))
        own.step(batch)
        yield


def _data_only(trainer: Any) -> Any:
    for model in (trainer.model, trainer.ref_model):
        model.to("meta")
    return trainer


def take_turns(worker: Worker, job: StockJob, names: list[str], steps: int) -> dict[str, list[float]]:
    """Returns the times of the steps of each of "TRL", "with_plan" and "own" that is named, and the steps' tokens."""
    as_launched(worker)
    with tempfile.TemporaryDirectory() as out:
        trainers = {name: stock_trainer(job, name == "with_plan", out, steps + 1) for name in names if name != "own"}
        first = next(iter(trainers.values()), None) or _data_only(stock_trainer(job, True, out, 1))
        running = {name: stock_steps(trainers[name]) if name in trainers else own_steps(job, first) for name in names}
        found: dict[str, list[float]] = {name: [] for name in (*names, "tokens")}
        for step, examples in zip(range(steps), step_batches(first), strict=False):
            found["tokens"].append(sum(len(ids) for ids, _ in examples))
            for name in names[:: (-1) ** step]:
                dist.barrier()
                start = time.perf_counter()
                next(running[name])
                dist.barrier()
                found[name].append(time.perf_counter() - start)
                worker.report()
        return found
