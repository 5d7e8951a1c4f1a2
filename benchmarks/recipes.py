"""Default searches against the standard recipes, on the capped link: python -m benchmarks.recipes [CASE...]

Each case is searched with three seeds. The winners then race the best standard recipes, which have one tp, cp, ep and
pipeline degree. All is kept in runs/recipes/CASE/, and what is there is not measured again. It needs root.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

from autotune import tune
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.strategy import Strategy
from autotune.study.record import Study
from benchmarks import race
from benchmarks.faults.uneven import quotas
from benchmarks.link import CACHING, over
from benchmarks.report import MODELS, Figures, paired_interval, report
from benchmarks.speed import SPLIT_JOBS, unverified
from profiles.format import load_profile
from trainer import Plan, load_plan
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shards import Layout
from trainer.models.finding import find_model
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor

KEPT = Path("runs/recipes")
SEEDS, ROUNDS, TARGET = (0, 1, 2), 10, 1.03
REACH = 1.5  # A family's best plan is a rival unless it is predicted to be so much slower than the best recipe.
RACED_RECIPES, ROOM_BYTES = 4, 20 * 2**30
BUSY_SHARE = 0.9  # Ranks that are held to equal shares get this much of the cores in all.


@dataclass(frozen=True)
class Entrant:
    plan: Plan
    words: str
    state_bytes: int  # All ranks together hold this between steps.
    peak_bytes: int

    @classmethod
    def of(cls, layout: Layout, planner: Planner) -> "Entrant":
        strategy = Strategy.of(layout)
        words = strategy.words + (f", shares {layout.shares}" if layout.shares else "")
        peak_bytes = layout.world_size * planner.predict(strategy).peak_memory_bytes
        return cls(as_plan(layout), words, sum(layout.state_bytes()), peak_bytes)


def _fit(entrants: list[Entrant]) -> bool:
    """Every entrant keeps its state, and only one takes a step at a time."""
    passing_bytes = max(each.peak_bytes - each.state_bytes for each in entrants)
    return sum(each.state_bytes for each in entrants) + passing_bytes <= ROOM_BYTES


def _distinct(entrants: Iterable[Entrant]) -> list[Entrant]:
    return list({each.plan.model_dump_json(): each for each in entrants}.values())


def equal_shares(ranks: int) -> AbstractContextManager[None]:
    """If there are more ranks than cores, holds every worker to an equal share, or an idle one would lend its own."""
    cores = len(os.sched_getaffinity(0))
    return nullcontext() if ranks <= cores else held_to(lambda _: BUSY_SHARE * cores / ranks)


@contextmanager
def held_to(share_of: Callable[[int], float | None]) -> Iterator[None]:
    """Holds each worker to a share of a core, by its number."""
    listen, held = Supervisor.listen, set[int]()

    def listen_and_hold(supervisor: Supervisor, *args: Any) -> None:
        listen(supervisor, *args)
        for worker, pid in supervisor.group.pids.items():
            if pid not in held and (share := share_of(worker)):
                held.add(pid)
                with suppress(ProcessLookupError):
                    hold(pid, share)

    with quotas() as hold, patch.object(Supervisor, "listen", listen_and_hold):
        yield


def _kept(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(measure(), indent=1))
    return json.loads(path.read_text())


def _search(model: str, size: tuple[int, int], ranks: int, seed: int, out: Path) -> dict[str, Any]:
    """The profile's time includes the start of the ranks."""
    if out.exists():  # It was cut short, and to resume it would hide a part of its time.
        shutil.rmtree(out)
    start = time.time()
    with unverified():
        tune(model, nproc=ranks, global_batch=size[0], seq_len=size[1], seed=seed, out=out)
    profiled, chosen = ((out / name).stat().st_mtime for name in ("profile.json", "plan.json"))
    study = Study(out)
    times_s = {"wall_s": time.time() - start, "profile_s": profiled - start, "turns_s": chosen - profiled}
    return times_s | {"trials": len(study.trials()), "turns": len(study.turns())}


def entrants(model: str, size: tuple[int, int], searches: list[Path]) -> tuple[list[Entrant], list[Entrant]]:
    """Returns each search's winner, and the standard recipes that might be the fastest."""
    shape, profile = find_model(model).shape, load_profile(searches[0] / "profile.json")
    topology = replace(Topology.of(profile), hosts=(profile.world_size,), speeds=None)
    planner = Planner(topology, shape, *size, Study(searches[0]).get("memory_limit_bytes"))
    standard = sorted((c for c in planner.candidates(1000) if c.family.standard), key=lambda c: c.time_s)
    by_family: dict[object, Strategy] = {}
    for candidate in standard:
        if candidate.time_s <= REACH * standard[0].time_s:
            by_family.setdefault(candidate.family, candidate.strategy)
    winners, strategies = [], list(by_family.values())
    for folder in searches:
        plan = load_plan(folder / "plan.json")
        winners.append(Entrant.of(resolve(plan, shape), planner))
        if plan.measured and plan.measured.best_standard_trial is not None:
            strategies.append(Study(folder).trials()[plan.measured.best_standard_trial].strategy)
    return winners, _distinct(Entrant.of(planner.space.layout(strategy), planner) for strategy in strategies)


def _race(model: str, size: tuple[int, int], ranks: int, searches: list[Path], log: Path) -> dict[str, Any]:
    source, (winners, recipes) = find_model(model), entrants(model, size, searches)
    with Supervisor() as supervisor:
        supervisor.preload = [source.module, race.__name__]
        call = partial(supervisor.call, world_size=ranks, device_type=local_world(ranks)[1], log=log)

        def timed(field: list[Entrant], rounds: int) -> list[race.Timing]:
            timings = call(race.race, source, size, {n: each.plan for n, each in enumerate(field)}, rounds)[0]
            supervisor.dismiss()  # The ranks would keep the memory that they have freed.
            return list(timings.values())

        def alone_s(recipe: Entrant) -> float:
            time_s = min(timed([recipe], 1)[0].times_s[1:])
            print(f"Alone, {time_s:.3f} s: {recipe.words}", flush=True)
            return time_s

        if len(recipes) > RACED_RECIPES or not _fit(_distinct(winners + recipes)):
            recipes.sort(key=alone_s)
        field = _distinct([*winners, recipes[0]])
        for recipe in recipes[1:RACED_RECIPES]:
            if _fit(larger := _distinct([*field, recipe])):
                field = larger
            else:
                print(f"There is no room in the race for {recipe.words}.")
        print(f"Racing {len(field)} plans for {ROUNDS} rounds.", flush=True)
        timings = timed(field, ROUNDS)
    race.require_same_losses({f"{n}: {field[n].words}": timing for n, timing in enumerate(timings)})
    plans = [each.plan for each in field]
    return {
        "words": [each.words for each in field],
        "times_s": [timing.times_s[race.WARM_UP :] for timing in timings],
        "winners": [plans.index(each.plan) for each in winners],
        "recipes": [plans.index(each.plan) for each in recipes if each.plan in plans],
    }


def run_case(model: str, size: tuple[int, int], ranks: int, folder: Path) -> dict[str, Any]:
    os.environ.update(CACHING)
    folder.mkdir(parents=True, exist_ok=True)
    outs, searches = [folder / f"seed-{seed}" for seed in SEEDS], []
    with equal_shares(ranks):
        for seed, out in zip(SEEDS, outs, strict=True):
            searches.append(_kept(out.with_suffix(".json"), partial(_search, model, size, ranks, seed, out)))
            print(f"{out}:", ", ".join(f"{key} {value:.0f}" for key, value in searches[-1].items()), flush=True)
        raced = _kept(folder / "race.json", partial(_race, model, size, ranks, outs, folder / "race.log"))
    return raced | {"searches": searches}


def figures(result: dict[str, Any]) -> Figures:
    times_s, winners, recipes = result["times_s"], result["winners"], result["recipes"]
    best = min(recipes, key=lambda place: geometric_mean(times_s[place]))
    for place, words in enumerate(result["words"]):
        roles = [f"winner of seed {seed}" for seed, own in zip(SEEDS, winners, strict=True) if own == place]
        roles += ["best recipe" if place == best else "recipe"] * (place in recipes)
        print(f"{median(times_s[place]):.3f} s, {', '.join(roles)}: {words}")
    for seed, search, winner in zip(SEEDS, result["searches"], winners, strict=True):
        parts = f"profile {search['profile_s']:.0f} s, {search['turns']} turns {search['turns_s']:.0f} s"
        yield f"seed {seed}: the search ({parts}), s", search["wall_s"], "", True
        ratio, low, high = paired_interval(times_s[winner], times_s[best])
        name = f"seed {seed}: the winner's time over the best recipe's ({low:.3f} to {high:.3f})"
        yield name, ratio, f"{TARGET} or less", ratio <= TARGET


def against_recipes(name: str, _: Path) -> Figures:
    job = str(MODELS / f"{name}.json"), *SPLIT_JOBS[name]
    return figures(over("1gbit", "benchmarks.recipes.run_case", *job, KEPT / name))


if __name__ == "__main__":
    report({name: partial(against_recipes, name) for name in SPLIT_JOBS})
