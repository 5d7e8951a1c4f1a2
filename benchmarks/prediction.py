"""The cost model against measurements: python -m benchmarks.prediction [CASE...]"""

import json
import os
import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from autotune.planner.chunks import chunked
from scipy.stats import spearmanr

from autotune import tune
from autotune.cost.model import CostModel
from autotune.job import Job, make_request, place, profile_job
from autotune.planner.pipelines import pipelines
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.report.display import Display
from autotune.strategy import Strategy
from autotune.study.record import Study
from autotune.tuner.sampler import Sampler
from autotune.tuner.trial import Terms, run_trial
from benchmarks.link import CACHING, LINKS, over
from benchmarks.report import MODELS, Figures, report
from profiles.format import load_profile
from trainer import Plan
from trainer.layout.shards import as_plan
from trainer.plan import Predicted
from trainer.workers.supervisor import Supervisor

SMALL_LLAMA = MODELS / "small-llama.json"
# The accuracy cases, each with its model, its batch and its ranks. Only the last is large enough for chunks.
KINDS = {
    "errors": (SMALL_LLAMA, 4, 64, 2),
    "splits": (MODELS / "few-experts.json", 4, 128, 2),
    "splits-4": (MODELS / "few-experts.json", 4, 128, 4),
    "chunks": (SMALL_LLAMA, 8, 256, 2),
}
PLANS = 32


def _job(supervisor: Supervisor, model: Path, rows: int, seq_len: int, ranks: int = 2) -> Job:
    return place(supervisor, make_request(None, model, ranks, seq_len, rows, 0, True, False))


def _variant(out: Path, **changes: int) -> Path:
    (path := out / "model.json").write_text(json.dumps(json.loads(SMALL_LLAMA.read_text()) | changes))
    return path


def _plan(space: Space, candidate: Strategy) -> Plan:
    return as_plan(space.layout(candidate))


def random_candidate(space: Space, rng: random.Random) -> Strategy:
    """Each class takes one or two choices, in any proportion."""
    picks = [(rng.choices(space.choices(cls), k=2), len(cls.members)) for cls in space.classes]
    return space.strategy([rng.choices(two, k=count) for two, count in picks], rng.choice(space.micro_batch_options))


def random_split(space: Space, model: CostModel, rng: random.Random, staged: bool) -> Strategy:
    """One with ep or cp. A pipeline has two stages, and those splits only if a stage has ranks to share a block."""
    layers = len(space.shape.layers)
    if staged:
        inner = Space(space.shape, space.world_size // 2, 1, splits=model.splits)
        first, parts = (
            rng.randint(1, layers - 1),
            rng.choice([count for count in space.micro_batch_options if count > 1]),
        )
        return replace(random_candidate(inner, rng), stages=(first, layers - first)).with_step(micro_batches=parts)
    return next(found for found in iter(partial(random_candidate, space, rng), None) if found.having("split"))


def measure_errors(out: Path, kind: str, seed: int = 77) -> list[tuple[float, ...]]:
    """For plans that a search did not try: predicted, corrected and measured time, predicted and measured peak, and
    whether it is a pipeline. If the model has experts, every third plan is one."""
    (path, rows, seq_len, ranks), splits = KINDS[kind], kind.startswith("splits")
    os.environ.update(CACHING if splits else {})
    tune(path, nproc=ranks, seq_len=seq_len, global_batch=rows, out=(out := out / "search"), quiet=True)
    with Supervisor() as supervisor:
        job, rng, found = _job(supervisor, path, rows, seq_len, ranks), random.Random(seed), []
        model = CostModel(load_profile(out / "profile.json"), job.source.shape, rows, seq_len)
        space = Space(job.source.shape, ranks, rows, splits=model.splits)
        sampler = Sampler(space, model, job.memory_limit_bytes, 0)
        seen = {trial.strategy for trial in sampler.learn(Study(out).trials())}
        while len(found) < PLANS:
            staged = splits and len(found) % 3 == 2
            drawn = random_split(space, model, rng, staged) if splits else random_candidate(space, rng)
            if kind == "chunks":  # With accumulation, a pass would be too small for any.
                drawn = drawn.with_step(micro_batches=1)
            if (candidate := chunked(space, model, drawn)) not in seen:
                seen.add(candidate)
                guess = sampler.predict(candidate)
                predicted = Predicted(step_time_s=guess.step_time_s, peak_memory_bytes=guess.peak_memory_bytes)
                plan = _plan(space, candidate).model_copy(update={"predicted": predicted})
                real = run_trial(supervisor, job, plan, out / "logs/others.log", Terms())
                times_s = guess.step_time_s, sampler.time_s(candidate), real.step_time_s
                found.append((*times_s, guess.peak_memory_bytes, real.peak_memory_bytes, staged))
                print(*(f"{value:.4g}" for value in found[-1]), candidate.words, flush=True)
    return found


def errors(link: str, kind: str, out: Path) -> Figures:
    found = over(link, "benchmarks.prediction.measure_errors", out, kind)
    plain_s, corrected_s, real_s, peak, real_peak, staged = np.transpose(found)
    if staged.any():
        yield "pipelines' median error of time", np.median(abs(corrected_s / real_s - 1)[staged > 0]), "", True
        yield "pipelines' median error of memory", np.median(abs(peak / real_peak - 1)[staged > 0]), "", True
    yield "median error of time, from the profile alone", np.median(abs(plain_s / real_s - 1)), "", True
    yield "median error of time", (x := np.median(abs(corrected_s / real_s - 1))), "0.08 or less", x <= 0.08
    yield "rank correlation of time", (x := spearmanr(corrected_s, real_s).statistic), "0.9 or more", x >= 0.9
    yield "median error of memory", (x := np.median(abs(peak / real_peak - 1))), "0.05 or less", x <= 0.05
    yield "largest error of memory", max(abs(peak / real_peak - 1)), "", True
    yield "rank correlation of memory", (x := spearmanr(peak, real_peak).statistic), "0.9 or more", x >= 0.9


def depth(out: Path) -> Figures:
    profile_s = {}
    with Supervisor() as supervisor:
        for layers in (4, 126):
            job = _job(supervisor, _variant(out, num_hidden_layers=layers), 16, 32)
            start = time.perf_counter()
            profile = profile_job(supervisor, job, out / "profile.log", Display(quiet=True))
            profile_s[layers] = time.perf_counter() - start
    yield "profile of 4 layers, s", profile_s[4], "", True
    yield "profile of 126 layers, over that", (x := profile_s[126] / profile_s[4]), "1.2 or less", x <= 1.2
    for world_size in (2, 8, 64):  # The larger worlds stretch this profile, which is enough to time the solver.
        start, shape, rows = time.perf_counter(), job.source.shape, 8 * world_size
        model = CostModel(profile, shape, rows, job.seq_len)
        space = Space(shape, world_size, rows, splits=model.splits)
        solver = Solver(space, model)
        fastest = solver.fastest(np.inf, {})
        ends = fastest, solver.smallest(fastest)
        limit_bytes = fmean(model.predict(space.layout(end)).peak_memory_bytes for end in ends)
        assert solver.fastest(limit_bytes, {})
        solved_s = time.perf_counter() - start
        yield f"126 layers on {world_size} ranks, solved 3 ways, s", solved_s, "under 5", solved_s < 5
        found = len(list(pipelines(space, model, limit_bytes)))
        yield f"its {found} pipelines listed, s", time.perf_counter() - start - solved_s, "", True


if __name__ == "__main__":
    cases = {f"{kind}-{link}": partial(errors, link, kind) for kind in KINDS for link in LINKS}
    report(cases | {"depth": depth})
