"""Searches replayed against the exhaustive tables, with their noise and drift: python -m benchmarks.replay [CASE...]"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median, pstdev
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna

from autotune.cost.lookup import Lookup
from autotune.cost.model import Prediction
from autotune.cost.topology import Topology
from autotune.planner.planner import MIXING, Planner
from autotune.planner.space import ANY, Constraints, PlanFamily, is_standard
from autotune.strategy import BlockStrategy, Strategy
from autotune.study.history import History
from autotune.tuner.sampler import FEWEST_STEPS, PlanSampler, Stakes
from autotune.tuner.search import stakes_of
from benchmarks import tables
from benchmarks.report import Figures, report
from profiles.format import Profile

STEPS, RUN_STEPS = 200, 10_000  # A search is judged after so many steps, of a run of so many.
SWITCH_S, TRIALS = 0.5, 12
SEEDS, PAIR_SEEDS = 50, 200
UNIFORM, MIXED = (Strategy.from_fields({"tp": {"embed": 1, "head": head}}) for head in (1, 2))


class Machine:
    """Gives each step its plan's time, by the next factor of a recorded series. A seed picks where that starts."""

    def __init__(self, true_s: Callable[[Strategy], float], noise: Sequence[float], seed: int) -> None:
        self._true_s, self.steps, self._plan = true_s, 0, None
        self._noise = islice(cycle(noise), random.Random(seed).randrange(len(noise)), None)

    def run(self, plan: Strategy, steps: int) -> list[float]:
        """After a switch, one more step warms the plan up."""
        count = steps + (plan != self._plan)
        self.steps, self._plan = self.steps + count, plan
        return [self._true_s(plan) * next(self._noise) for _ in range(count)][-steps:]


def turns(sampler: PlanSampler, machine: Machine, stakes: Callable[[], Stakes], most_steps: float) -> Iterator[None]:
    """Carries out the tuner's choices, and yields after each turn."""
    while (choice := sampler.choose(stakes())).steps and machine.steps + choice.steps + 1 <= most_steps:
        number, times_s = sampler.ask(choice.strategy, ""), machine.run(choice.strategy, choice.steps)
        if sampler.history.trials[number].state == "running":
            sampler.history.tell(number, "complete", step_time_s=median(times_s), start_s=SWITCH_S)
        sampler.add_turn(number, times_s)
        yield


def in_training(
    sampler: PlanSampler, machine: Machine, most_steps: int, run_steps: int = RUN_STEPS, switch_s: float = SWITCH_S
) -> Iterator[None]:
    return turns(sampler, machine, lambda: Stakes(run_steps - machine.steps, switch_s), most_steps)


def in_a_search(sampler: PlanSampler, machine: Machine, budgeted: bool = False) -> Iterator[None]:
    def stakes() -> Stakes:
        return stakes_of(sampler.history, TRIALS - len(sampler.history.trials), budgeted)

    return turns(sampler, machine, stakes, math.inf if budgeted else STEPS)


class TwoPlans:
    """It is as much of a Planner as the tuner needs, and predicts no difference."""

    space, limit_bytes = SimpleNamespace(asked=ANY), math.inf

    def predict(self, strategy: Strategy) -> Prediction:
        return Prediction({("compute",): 1.0}, [0])

    def family(self, strategy: Strategy) -> PlanFamily:
        return PlanFamily("tp", "tp", int(strategy.uniform))

    def handicap(self, strategy: Strategy) -> float:
        return 1 if strategy.uniform else MIXING

    def candidates(self, *_: object) -> list[Any]:
        return [SimpleNamespace(strategy=plan) for plan in (UNIFORM, MIXED)]

    def near(self, *_: object) -> list[Strategy]:
        return []


def two_plan_sampler() -> PlanSampler:
    return PlanSampler(TwoPlans(), History(), "with two plans")


def disturbed(profile: Profile, seed: int) -> Profile:
    """As if each block at each degree, and each collective, had been timed in a spell of its own."""

    def scaled(sample: Any, spread: float, key: object) -> Any:
        factor = random.Random(f"{seed} {key}").lognormvariate(0, spread)
        return sample.model_copy(update={name: s * factor for name, s in sample if name.endswith("_s") and s})

    blocks = [scaled(sample, 0.25, (sample.block, sample.degree)) for sample in profile.blocks]
    collectives = [scaled(sample, 0.7, sample.op) for sample in profile.collectives]
    return profile.model_copy(update={"blocks": blocks, "collectives": collectives})


def against_table(name: str, _: Path) -> Figures:
    table = tables.load(name)
    best_s = min(table.true_s.values())

    def true_s(plan: Strategy) -> float:
        return table.true_s[space.plain(plan)]

    def planner(seed: int, misled: bool = False) -> Planner:
        profile = table.profiles[seed % len(table.profiles)]
        costs = Lookup(disturbed(profile, seed) if misled else profile)
        costs.splits = set()  # The table has tp alone.
        return Planner(Topology(costs, (2,)), table.shape, *table.size, 2**40, Constraints(degrees_only=True))

    def train(machine: Machine, seed: int, misled: bool = False) -> Strategy:
        list(in_training(sampler := PlanSampler(planner(seed, misled), History()), machine, STEPS))
        return sampler.evidence.leader()

    def run(machine: Machine, seed: int, misled: bool = False) -> Strategy:
        list(in_a_search(sampler := PlanSampler(planner(seed, misled), History()), machine))
        return sampler.evidence.winner()

    def sampled(kind: type, machine: Machine, seed: int) -> Strategy:
        """It draws how many members of each class have tp 2, and ends with the plan whose steps had the least mean."""
        study, seen = optuna.create_study(sampler=kind(seed=seed)), defaultdict(list)
        while machine.steps + FEWEST_STEPS + 1 <= STEPS:
            trial = study.ask()
            counts = [(trial.suggest_int(cls.name, 0, len(cls.members)), len(cls.members)) for cls in space.classes]
            plan = space.strategy([BlockStrategy(1 + (n < count)) for n in range(size)] for count, size in counts)
            seen[plan] += (times_s := machine.run(plan, FEWEST_STEPS))
            study.tell(trial, fmean(times_s))
        return min(seen, key=lambda plan: fmean(seen[plan]))

    space = planner(0).space
    noise = np.log(table.noise)
    yield "plans", len(table.true_s), "", True
    yield "plans within 3% of the best", sum(s <= 1.03 * best_s for s in table.true_s.values()), "", True
    yield "best uniform plan over the best", min(map(true_s, space.uniform())) / best_s, "", True
    yield "spread of a step, relative", pstdev(noise), "", True
    yield "its correlation with the tenth step after it", np.corrcoef(noise[:-10], noise[10:])[0, 1], "", True
    searches = {
        "the cost model alone": lambda _, seed: planner(seed).best().strategy,
        "train": train,
        "run": run,
        "the cost model alone, from a disturbed profile": lambda _, seed: planner(seed, True).best().strategy,
        "train, from a disturbed profile": partial(train, misled=True),
        "run, from a disturbed profile": partial(run, misled=True),
        "TPE": partial(sampled, optuna.samplers.TPESampler),
        "random": partial(sampled, optuna.samplers.RandomSampler),
    }
    for search, find in searches.items():
        machines = [Machine(true_s, table.noise, seed) for seed in range(SEEDS)]
        over = [true_s(find(machine, seed)) / best_s for seed, machine in enumerate(machines)]
        share, target = fmean(ratio <= 1.03 for ratio in over), "0.9 or more" if search == "train" else ""
        yield f"{search}: share of seeds within 3%", share, target, share >= 0.9 or not target
        yield f"{search}: mean time over the best", fmean(over), "", True
        yield f"{search}: mean steps", fmean(machine.steps for machine in machines), "", True


def duel(speedup: float, noise: Sequence[float], seed: int, command: str) -> tuple[bool, bool, int]:
    """Returns whether a mixed plan that is so many times as fast is taken, whether a gain is claimed, and the steps."""
    machine, sampler = Machine(lambda plan: 1 if plan.uniform else 1 / speedup, noise, seed), two_plan_sampler()

    def claimed(winner: Strategy) -> bool:
        found = sampler.evidence.against(is_standard, winner)[2]
        return bool(found and found.low > 1)

    if command == "train":  # A run writes its plan after every turn.
        claims = [claimed(sampler.evidence.leader()) for _ in in_training(sampler, machine, RUN_STEPS)]
        return sampler.evidence.leader() == MIXED, any(claims), machine.steps
    list(in_a_search(sampler, machine, budgeted=command != "run"))
    return (winner := sampler.evidence.winner()) == MIXED, claimed(winner), machine.steps


def two_plans(_: Path) -> Figures:
    noise = [factor for name in tables.JOBS for factor in tables.load(name).noise]
    for command in ("train", "run", "run --budget"):
        _, claimed, steps = np.mean([duel(1.0, noise, seed, command) for seed in range(PAIR_SEEDS)], 0)
        yield f"{command}, no gain: share of seeds that claim one", claimed, "0.05 or less", claimed <= 0.05
        yield f"{command}, no gain: mean steps", steps, "", True
        taken, claimed, steps = np.mean([duel(1.05, noise, seed, command) for seed in range(PAIR_SEEDS)], 0)
        yield f"{command}, a gain of 5%: share of seeds that take it", taken, "0.9 or more", taken >= 0.9
        yield f"{command}, a gain of 5%: share of seeds that prove it", claimed, "", True
        yield f"{command}, a gain of 5%: mean steps", steps, "", True


if __name__ == "__main__":
    report({name: partial(against_table, name) for name in tables.JOBS} | {"two-plans": two_plans})
