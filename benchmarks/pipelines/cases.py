"""The races of the schedules, and the cost model's errors on them."""

import random
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from autotune.cost.model import CostModel
from autotune.job import make_request, place, profile_job
from autotune.report.display import Display
from autotune.tuner.trial import Terms, run_trial
from benchmarks import race
from benchmarks.pipelines.peer import torch_pipeline
from benchmarks.recipes import BUSY_SHARE, equal_shares
from benchmarks.report import MODELS, Figures, paired_interval
from trainer import Plan
from trainer.data.order import random_batches
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model
from trainer.plan import RECOMPUTATIONS
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

MODEL, LAYERS, SEQ_LEN, ROUNDS = MODELS / "pipeline-llama.json", 16, 192, 8
TORCHS = {"1F1B": 1, "Interleaved1F1B": 4, "InterleavedZeroBubble": 4, "ZBVZeroBubble": 2}  # With their virtual stages.


def staged(ranks: int, rounds: int, zero_bubble: bool, parts: int, **fields: Any) -> Plan:
    stages = [{"ranks": [n % ranks], "layers": LAYERS // ranks // rounds} for n in range(ranks * rounds)]
    schedule = "zero-bubble" if zero_bubble else None
    return Plan(world_size=ranks, stages=stages, schedule=schedule, micro_batches=parts, **fields)


def timed(worker: Worker, contenders: dict[str, Any], rows: int) -> dict[str, tuple[race.Timing, list[float]]]:
    """Returns each one's race, and the time for which this rank's thread ran in each step."""
    source, busy_s = find_model(MODEL), defaultdict(list)

    def step(name: str, own: Any, ids: torch.Tensor) -> float:
        start = time.thread_time()
        loss = own(ids)
        busy_s[name].append(time.thread_time() - start)
        return loss

    steps = {name: partial(step, name, race.build(worker, source, each)) for name, each in contenders.items()}
    batches = random_batches(source.shape.vocabulary, rows, SEQ_LEN, 0)
    timings = race.take_turns(worker, steps, (torch.from_numpy(next(batches)) for _ in range(race.WARM_UP + ROUNDS)))
    return {name: (timings[name], busy_s[name]) for name in steps}


def schedules(ranks: int, out: Path) -> Figures:
    """There are two micro-batches for each rank, of one sequence each. A rank is idle while its thread does not run."""
    parts = 2 * ranks
    contenders: dict[str, Any] = {
        f"{'zero-bubble' if split else 'interleaved' if rounds > 1 else '1F1B'} × {rounds}": staged(
            ranks, rounds, split, parts
        )
        for rounds, split in product((1, 4), (False, True))
    }
    ours = list(contenders)
    contenders |= {f"torch {n}": partial(torch_pipeline, name=n, rounds=r, parts=parts) for n, r in TORCHS.items()}
    with equal_shares(ranks), Supervisor() as supervisor:
        where = {"world_size": ranks, "device_type": local_world(ranks)[1], "log": out / "ranks.log"}
        found = supervisor.call(timed, contenders, parts, **where)
    race.require_same_losses({name: timing for name, (timing, _) in found[0].items()})
    times_s = {name: timing.times_s[race.WARM_UP :] for name, (timing, _) in found[0].items()}
    best, peer = (min(names, key=lambda name: median(times_s[name])) for names in (ours, times_s.keys() - ours))
    for name, own_s in times_s.items():
        busy_s = np.mean([each[name][1][race.WARM_UP :] for each in found], 0)
        idle = 1 - np.median(busy_s / own_s) / (1 if ranks == 2 else BUSY_SHARE * 2 / ranks)
        aimed = (name, ranks) == (best, 2)
        yield f"{name}, {median(own_s):.3f} s: idle", idle, "0.08 at most" * aimed, idle <= 0.08 or not aimed
    for rival, least in ((ours[0], 1.12), (peer, 1)):
        gain, low, high = paired_interval(times_s[rival], times_s[best])
        yield f"{best} over {rival} ({low:.3f} to {high:.3f})", gain, f"{least} or more", gain >= least


def errors(out: Path) -> Figures:
    """Predicts each schedule from a profile alone, and then gives it a trial."""
    rng, found, rows = random.Random(0), [], 4
    with Supervisor() as supervisor:
        job = place(supervisor, make_request(None, MODEL, 2, SEQ_LEN, rows, 0, True, False))
        profile = profile_job(supervisor, job, out / "profile.log", Display(quiet=True))
        model = CostModel(profile, job.source.shape, rows, SEQ_LEN)
        for rounds, split, parts in product((1, 2, 4), (False, True), (2, 4)):
            plan = staged(2, rounds, split, parts, default={"recompute": rng.choice([False, *RECOMPUTATIONS])})
            guess = model.predict(layout := resolve(plan, job.source.shape))
            real = run_trial(supervisor, job, job.plan_of(layout, guess), out / "trial.log", Terms())
            found.append((real.step_time_s / guess.step_time_s, real.peak_memory_bytes / guess.peak_memory_bytes))
            print(rounds, split, parts, plan.default.recompute, *(f"{ratio:.3f}" for ratio in found[-1]), flush=True)
    for name, ratios, most in zip(("time", "memory"), np.transpose(found), (0.08, 0.05), strict=True):
        yield f"median error of {name}", (error := np.median(abs(1 / ratios - 1))), f"{most} at most", error <= most
        yield f"{name}: least of measured over predicted", ratios.min(), "", True
        yield f"{name}: most of that", ratios.max(), "", True
