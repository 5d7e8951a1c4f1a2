"""The cost model against measurements: python -m benchmarks.cost.prediction [CASE...]"""

import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from autotune import tune
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.job import make_request, place
from autotune.planner.solver import weighted_s
from autotune.planner.space import Space
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.study.record import Study
from autotune.tuner.evidence import Evidence
from autotune.tuner.trial import Terms, run_trial
from benchmarks.link import CACHING, LINKS, over
from benchmarks.report import MODELS, Figures, report
from profiles.format import load_profile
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


def random_candidate(space: Space, rng: random.Random) -> Strategy:
    """Each class takes one or two choices, in any proportion."""
    picks = [(rng.choices(space.choices(cls), k=2), len(cls.members)) for cls in space.classes]
    return space.strategy([rng.choices(two, k=count) for two, count in picks], rng.choice(space.micro_batch_options))


def random_split(space: Space, model: CostModel, rng: random.Random, staged: bool) -> Strategy:
    """Draws a plan with ep or cp, or a pipeline of two stages, which has those only if a stage has several ranks."""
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
    """Measures plans that a search did not try. If the model has experts, every third plan is a pipeline.

    Each row has the predicted, corrected and measured time, the predicted and measured peak, and whether it has stages.
    """
    (path, rows, seq_len, ranks), splits = KINDS[kind], kind.startswith("splits")
    os.environ.update(CACHING if splits else {})
    tune(path, nproc=ranks, seq_len=seq_len, global_batch=rows, out=(out := out / "search"), quiet=True)
    with Supervisor() as supervisor:
        job = place(supervisor, make_request(None, path, ranks, seq_len, rows, 0, True, False))
        planner = job.planner(Topology.of(load_profile(out / "profile.json")))
        space, model = planner.space, CostModel(planner.topology, job.source.shape, rows, seq_len)
        known = Evidence(planner, History(Study(out, writable=True)), None, lambda _: [])
        seen, rng, found = set(known.trials), random.Random(seed), []
        while len(found) < PLANS:
            staged = splits and len(found) % 3 == 2
            drawn = random_split(space, model, rng, staged) if splits else random_candidate(space, rng)
            if kind == "chunks":  # With accumulation, a pass would be too small for any.
                drawn = drawn.with_step(micro_batches=1)
            if (candidate := space.chunked(model, drawn)) not in seen:
                seen.add(candidate)
                guess = model.predict(layout := space.layout(candidate))
                real = run_trial(supervisor, job, job.plan_of(layout, guess), out / "logs/others.log", Terms())
                times_s = guess.step_time_s, weighted_s(guess.parts_s, known.posterior.factors), real.step_time_s
                found.append((*times_s, guess.peak_memory_bytes, real.peak_memory_bytes, staged))
                print(*(f"{value:.4g}" for value in found[-1]), candidate.words, flush=True)
    return found


def errors(link: str, kind: str, out: Path) -> Figures:
    found = over(link, "benchmarks.cost.prediction.measure_errors", out, kind)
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


if __name__ == "__main__":
    report({f"{kind}-{link}": partial(errors, link, kind) for kind in KINDS for link in LINKS})
