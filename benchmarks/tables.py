"""Exhaustive tables: every choice of degrees for a small model, timed in turns on the capped link."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from pathlib import Path
from statistics import median

from autotune.job import Job, make_request, place, profile_job
from autotune.planner.space import Space
from autotune.report.display import Display
from autotune.strategy import Strategy
from benchmarks import race
from benchmarks.link import over
from benchmarks.report import MODELS
from profiles.format import Profile
from trainer.layout.resolving import as_plan
from trainer.layout.shape import ModelShape
from trainer.models.finding import find_model
from trainer.workers.supervisor import Supervisor

KEPT = Path("runs/tables")  # To measure a table again, remove its folder.
ROUNDS, CLOSE_ROUNDS = 9, 40
# Each has its changes to Small Llama, and its batch. They are narrow, so that all their plans fit in memory at once.
JOBS = {
    "first": ({"num_hidden_layers": 5, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8192}, 2, 192),
    "second": (
        {
            "num_hidden_layers": 3,
            "hidden_size": 256,
            "intermediate_size": 768,
            "vocab_size": 4096,
            "tie_word_embeddings": False,
        },
        4,
        128,
    ),
}


@dataclass(frozen=True)
class Table:
    shape: ModelShape
    size: tuple[int, int]
    profiles: list[Profile]  # Several, since their noise steers a search too.
    true_s: dict[Strategy, float]
    noise: list[float]  # Each step of the last race over its plan's time, in the order in which they ran.


def all_strategies(space: Space) -> Iterable[Strategy]:
    """Returns every combination of splits and degrees, with default options."""
    by_class = (combinations_with_replacement(cls.shardings[::-1], len(cls.members)) for cls in space.classes)
    return map(space.strategy, product(*by_class))


def load(name: str) -> Table:
    if not (path := KEPT / name / "table.json").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(over("1gbit", "benchmarks.tables.measure", name, path.parent.absolute())))
    stored = json.loads(path.read_text())
    true_s = {Strategy.from_fields(fields): time_s for fields, time_s in stored["plans"]}
    shape, profiles = find_model(path.with_name("model.json"), False).shape, stored["profiles"]
    return Table(shape, JOBS[name][1:], [Profile.model_validate_json(p) for p in profiles], true_s, stored["noise"])


def measure(name: str, out: Path) -> dict[str, object]:
    """A few steps cannot tell the best plan to 3%, so all that are within 30% of it get many more."""
    changes, rows, seq_len = JOBS[name]
    (model := out / "model.json").write_text(
        json.dumps(json.loads((MODELS / "small-llama.json").read_text()) | changes)
    )
    with Supervisor() as supervisor:
        job = place(supervisor, make_request(None, model, 2, seq_len, rows, 0, True, False))
        profiles = [profile_job(supervisor, job, out / "profile.log", Display(quiet=True)) for _ in range(3)]
        every = _time_all(supervisor, job, all_strategies(Space(job.source.shape, 2, rows)), ROUNDS, out)
        best_s = min(map(median, every.values()))
        close = _time_all(supervisor, job, [d for d in every if median(every[d]) <= 1.3 * best_s], CLOSE_ROUNDS, out)
    true_s = {degrees: median(times_s) for degrees, times_s in (every | close).items()}
    orders = (random.Random(race.WARM_UP + turn).sample(list(close), len(close)) for turn in range(CLOSE_ROUNDS))
    return {
        "profiles": [profile.model_dump_json() for profile in profiles],
        "plans": [(degrees.to_fields(), time_s) for degrees, time_s in true_s.items()],
        "noise": [close[degrees][turn] / true_s[degrees] for turn, order in enumerate(orders) for degrees in order],
    }


def _time_all(
    supervisor: Supervisor, job: Job, every: Iterable[Strategy], rounds: int, out: Path
) -> dict[Strategy, list[float]]:
    space, size = Space(job.source.shape, 2, job.global_batch), (job.global_batch, job.seq_len)
    plans = {degrees: as_plan(space.layout(degrees)) for degrees in every}
    where = {"world_size": 2, "device_type": job.device_type, "log": out / "table.log"}
    timings = supervisor.call(race.race, job.source, size, plans, rounds, **where)[0]
    return {degrees: timing.times_s[race.WARM_UP :] for degrees, timing in timings.items()}
