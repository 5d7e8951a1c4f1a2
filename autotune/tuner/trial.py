"""Times one turn of a plan in a short real training run, on the ranks that the turn before it has left."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist

from autotune.job import Job
from autotune.tuner.breakdown import Breakdown, split_by_kind
from profiles.memory import require_within, step_peak_bytes
from profiles.sensors import Sensors, abnormal
from trainer.comm.clock import Stopwatch
from trainer.comm.world import synchronize, weight_bytes
from trainer.data.order import random_batches
from trainer.engine.engine import Engine
from trainer.layout.resolving import resolve
from trainer.plan import Plan
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

# A first turn lasts until FEWEST_STEPS have taken TIMED_S, or for MOST_STEPS, or until any number have taken LONG_S.
# On the job's own data, a trial ends only after a whole pass over its batches, so that all plans time the same.
FEWEST_STEPS, MOST_STEPS = 3, 20
TIMED_S, LONG_S = 0.25, 1.0
COMPILE_S = 600  # The longest that torch.compile may take.


@dataclass(frozen=True)
class Terms:
    steps: int | None = (
        None  # A later turn times so many. A first one also measures memory, energy and the causes of time.
    )
    hopeless_s: float = math.inf  # The trial is pruned when its fastest step is slower than this.
    deadline: float = math.inf  # It is ended then, by time.monotonic(), as if it had hung.
    timed_s: float = field(default_factory=lambda: TIMED_S)  # It carries the supervisor's setting to the ranks.

    @property
    def detailed(self) -> bool:
        return self.steps is None


@dataclass(frozen=True)
class RankResult:
    times_s: list[float]  # They are the slowest rank's, and so the same on all.
    peak_memory_bytes: int = 0
    laps_s: dict[tuple[str, str], float] = field(default_factory=dict)  # Summed over the steps.
    energy_j: float | None = None
    throttled: list[str] | None = None


@dataclass(frozen=True)
class Measurement:
    times_s: list[float]  # The job's own batches differ, so a turn on them gives only one time.
    step_time_s: float
    peak_memory_bytes: int
    start_s: float  # From the order until the ranks were ready for their first step.
    wall_s: float
    breakdown_s: Breakdown | None
    energy_per_token_j: float | None
    throttled: list[str] | None
    hopeless: bool


def trial_steps(job: Job, step_time_s: float, first: bool) -> int:
    """Returns about how many steps a turn makes, with those that warm it up."""
    period, terms = _period(job), Terms(None if first else FEWEST_STEPS)
    timed = next(n for n in range(period, MOST_STEPS + period, period) if _enough([step_time_s] * n, terms))
    return 1 + _shape_steps(job, job.fused) + timed


def _period(job: Job) -> int:
    """Returns the number of steps after which a trial's batches repeat. Random ones all cost the same."""
    return job.data.timed_count if job.data else 1


def _shape_steps(job: Job, fused: bool) -> int:
    """Real batches differ in shape, and the compiler and a GPU's kernels must have met each before it is timed."""
    return _period(job) if job.data and (fused or job.device_type == "cuda") else 0


def _enough(times_s: list[float], terms: Terms) -> bool:
    count, total_s = len(times_s), sum(times_s)
    if terms.steps:
        return count >= terms.steps
    return count >= MOST_STEPS or total_s >= LONG_S or (count >= FEWEST_STEPS and total_s >= terms.timed_s)


def _hopeless(times_s: list[float], terms: Terms) -> bool:
    return sum(times_s) >= terms.timed_s / 2 and min(times_s) > terms.hopeless_s


def run_trial(supervisor: Supervisor, job: Job, plan: Plan, log: Path, terms: Terms) -> Measurement:
    """Raises WorkerFailure, with the cause, if the plan crashes, hangs or runs out of memory."""
    assert plan.predicted is not None
    # Starting up reads the weights, at no less than 50 MB/s, and connects the ranks.
    patience_s = 60 + 20 * plan.predicted.step_time_s + 4 * job.source.shape.elements / 50e6
    patience_s = job.trial_timeout_s or patience_s + (COMPILE_S if plan.compile or job.fused else 0)
    launched, ready = time.monotonic(), []
    results: list[RankResult] = supervisor.call(
        _train_briefly,
        *(job, plan.placed(job.rank_hosts[: plan.world_size]), terms),
        world_size=job.world_size,
        device_type=job.hardware.device_type,
        log=log,
        silence_s=patience_s,
        deadline=terms.deadline,
        on_report=lambda _: ready.append(time.monotonic()),
    )
    times_s, energies = results[0].times_s, [r.energy_j for r in results if r.energy_j is not None]
    laps_s: dict[tuple[str, str], float] = defaultdict(float)
    for label, seconds in (lap for result in results for lap in result.laps_s.items()):
        laps_s[label] += seconds / len(results) / len(times_s)
    tokens, reasons = len(times_s) * job.step_tokens, [r.throttled for r in results]
    throttled = sorted({reason for own in reasons for reason in abnormal(own or (), reasons)})
    period = _period(job)
    step_time_s = fmean(median(times_s[batch::period]) for batch in range(period))
    return Measurement(
        times_s=times_s if period == 1 else [step_time_s],
        step_time_s=step_time_s,
        peak_memory_bytes=max(result.peak_memory_bytes for result in results),
        start_s=max(ready) - launched,
        wall_s=time.monotonic() - launched,
        breakdown_s=split_by_kind(laps_s, resolve(plan, job.source.shape)) if laps_s else None,
        energy_per_token_j=sum(energies) / tokens if len(energies) == len(results) else None,
        throttled=None if reasons == [None] * len(results) else throttled,
        hopeless=_hopeless(times_s, terms),
    )


def _train_briefly(worker: Worker, job: Job, plan: Plan, terms: Terms) -> RankResult:
    shape, device = job.source.shape, worker.device
    require_within(resolve(plan, shape).state_bytes(weight_bytes(device.type))[worker.rank], job.limits.at(worker.rank))
    with Engine(job.source, plan, seed=job.seed) as engine:
        return _measure(worker, engine, job, terms)


def _batches(job: Job) -> tuple[Iterator[Any], Iterator[Any]]:
    """Returns the batches that warm a trial up and measure its memory, and those that it times."""
    shape = job.source.shape
    if job.data:
        return cycle([job.data.largest_batch(shape)]), cycle(job.data.timed_batches(shape))
    plain = ({"input_ids": ids} for ids in random_batches(shape.vocabulary, job.rows, job.seq_len, job.seed))
    return plain, plain


def _measure(worker: Worker, engine: Engine, job: Job, terms: Terms) -> RankResult:
    device, period, (largest, timed) = worker.device, _period(job), _batches(job)
    engine.optimizer.step()  # With no gradients yet it moves nothing, and makes the state that the peak includes.
    engine.fill_replica()
    worker.report("ready")

    def step(batches: Iterator[Any] = largest) -> None:
        engine.step(next(batches))
        synchronize(device)
        worker.report()

    if terms.detailed and device.type == "cuda":
        step()  # The compiler's own buffers must not count.
    peak = step_peak_bytes(job.limits.at(worker.rank), engine, step) if terms.detailed else 0
    uncompiled = engine.model.fused and device.type == "cpu"  # Nothing is compiled under the CPU's meter.
    if not terms.detailed:  # No step has warmed it up. One with the longest document may take many times as long.
        step(timed if job.batch_tokens else largest)
    if uncompiled:
        step()
    for _ in range(_shape_steps(job, engine.model.fused)):
        step(timed)
    times_s: list[float] = []
    with Sensors(device) as sensors:
        dist.barrier()
        engine.comm.watch = watch = Stopwatch(device) if terms.detailed else None
        while not times_s or len(times_s) % period or not (_enough(times_s, terms) or _hopeless(times_s, terms)):
            start = time.perf_counter()
            step(timed)
            engine.comm.mark("work", "")
            slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64, device=device)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            times_s.append(slowest.item())
            sensors.sample()
            engine.comm.mark("gradient", "")
        return RankResult(times_s, peak, watch.by_block_s() if watch else {}, sensors.energy_j(), sensors.throttled)
