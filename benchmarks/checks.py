"""What the checks of batches, data and start weights cost: python -m benchmarks.checks [CASE...]"""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.report import AUTOTUNE, SMOLLM, Figures, report
from benchmarks.speed import JOBS
from trainer import Plan, Trainer
from trainer.data.batches import Batches
from trainer.data.corpus import Corpus, DataOptions, open_data
from trainer.data.order import Order
from trainer.data.reading.folders import FileRules
from trainer.data.reading.sources import find_sources
from trainer.models.source import find_model
from trainer.run.config.identity import model_identity
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

RANKS = 2


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _step_and_checks(worker: Worker, model: str, size: tuple[int, int], tokens: Corpus) -> list[float]:
    """The checks' time is all of reading the rows and the batch, and of comparing the digests."""
    batches, times_s = Batches(tokens, Order(len(tokens.span), size[1], size[0], 0, False)), []
    with Trainer(model, Plan(world_size=RANKS, default={"tp": RANKS})) as trainer:

        def check() -> None:
            trainer._read({"input_ids": batches.read(0).ids})

        for _ in range(7):
            torch.distributed.barrier()
            check_s = _timed(check)
            torch.distributed.barrier()
            check_s += _timed(lambda: trainer._agreement.settle(False))
            times_s.append((check_s, _timed(lambda: trainer.step({"input_ids": torch.ones(size, dtype=torch.long)}))))
    return [median(column) for column in zip(*times_s, strict=True)]


def step(out: Path) -> Figures:
    """At the speed benchmark's small batches, where the checks weigh most."""
    from benchmarks import checks  # Workers cannot import the running script.

    np.save(out / "ids.npy", np.arange(2**20) % 1000)
    tokens, _ = open_data("ids", find_sources(str(out / "ids.npy"), FileRules()), DataOptions(1000, 1, out))
    with Supervisor() as supervisor:
        for name, (model, size, _) in JOBS.items():
            options = {"world_size": RANKS, "device_type": "cpu", "log": out / "log"}
            check_s, step_s = np.max(supervisor.call(checks._step_and_checks, model, size, tokens, **options), 0)
            yield f"{name}: the checks, ms", 1000 * check_s, "", True
            yield f"{name}: over a step", check_s / step_s, "under 0.01", check_s < 0.01 * step_s


def resume(out: Path) -> Figures:
    """The whole command, for one more step of SmolLM2."""
    (out / "plan.json").write_text('{"world_size": 2, "default": {"tp": 2}, "seq_len": 64, "global_batch": 2}')
    command = [*AUTOTUNE, "train", "--plan", "plan.json", "--model", SMOLLM, "--random-tokens", "--steps"]
    times_s = [
        _timed(lambda n=n: subprocess.run([*command, n], cwd=out, check=True, capture_output=True)) for n in "1234"
    ]
    source = find_model(SMOLLM)
    whole_s, hash_s = median(times_s[1:]), median(_timed(lambda: model_identity(source)) for _ in range(3))
    yield "a resume, s", whole_s, "", True
    yield "hashing the start weights, s", hash_s, "", True
    yield "a resume, over one without that", whole_s / (whole_s - hash_s), "1.2 at most", hash_s <= whole_s / 6


if __name__ == "__main__":
    report({"step": step, "resume": resume})
