"""A trial: a short real training run of one plan, in fresh worker processes."""

import math
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from autotune.job import Job
from profiles.memory import meter, require_within
from trainer.data.order import random_batches
from trainer.layout.shards import resolve
from trainer.plan import Plan
from trainer.step import Trainer
from trainer.workers.launcher import Launcher
from trainer.workers.rank import Worker

WARM_UP_STEPS = 2  # The first makes the optimizer's state, so the second has the true peak of memory.
TIMED_S = 0.5


@dataclass(frozen=True)
class Measurement:
    step_time_s: float
    peak_memory_bytes: int
    start_s: float  # From the launch until the ranks were ready for their first step.


def run_trial(launcher: Launcher, job: Job, plan: Plan, log: Path, measure_memory: bool = True) -> Measurement:
    """Raises WorkerFailure, with the cause, if the plan crashes, hangs or runs out of memory."""
    assert plan.predicted is not None
    steps = min(max(math.ceil(TIMED_S / plan.predicted.step_time_s), 3), 20)
    # Starting up reads the weights, at no less than 50 MB/s, and connects the ranks.
    patience_s = 60 + 20 * plan.predicted.step_time_s + 4 * job.source.shape.elements / 50e6
    launched, ready = time.perf_counter(), []
    results = launcher.run(
        _train_briefly,
        *(job, plan, steps, measure_memory),
        world_size=job.world_size,
        device_type=job.hardware.device_type,
        log=log,
        silence_s=job.trial_timeout_s or patience_s,
        on_report=lambda _: ready.append(time.perf_counter()),
    )
    times, peaks = zip(*results, strict=True)
    return Measurement(max(times), max(peaks), max(ready) - launched)


def _train_briefly(worker: Worker, job: Job, plan: Plan, steps: int, measure_memory: bool) -> tuple[float, int]:
    shape = job.source.shape
    require_within(resolve(plan, shape).state_bytes(worker.rank), job.memory_limit_bytes)
    batches = random_batches(shape.vocabulary, job.global_batch, job.seq_len, job.seed)
    trainer = Trainer(job.source, plan, seed=job.seed)
    worker.report("ready")

    def run(count: int) -> list[float]:
        commits = [time.perf_counter()]
        for _ in range(count):
            trainer.step({"input_ids": next(batches)})
            commits.append(time.perf_counter())
            worker.report()
        return commits

    peak = 0
    if measure_memory:
        masters = [master for group in trainer.optimizer.param_groups for master in group["params"]]
        resident = [*masters, *(master.grad for master in masters), *trainer._model.params.values()]
        with meter(worker.device, resident, job.memory_limit_bytes) as memory:
            run(WARM_UP_STEPS)
            peak = memory.read()[1]
    else:
        run(1)  # The median passes over a second step that is still slow.
    return median(b - a for a, b in pairwise(run(steps))), peak
