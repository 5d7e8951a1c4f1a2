"""Searches replayed against the exhaustive tables, with their noise and drift: python -m benchmarks.replay [CASE...]"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import Any

import numpy as np
import optuna

from autotune.cost.model import CostModel, Prediction
from autotune.planner.space import Space
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord
from autotune.tuner.confirm import Verdict, confirm
from autotune.tuner.contest import FEWEST_STEPS, Contest
from autotune.tuner.sampler import Sampler
from autotune.tuner.standings import Turn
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


def tune_in_training(
    contest: Contest, machine: Machine, most_steps: int, run_steps: int = RUN_STEPS, switch_s: float = SWITCH_S
) -> Iterator[None]:
    """Yields after each turn."""
    while (choice := contest.choose(run_steps - machine.steps, switch_s)).steps:
        if machine.steps + choice.steps + 1 > most_steps:
            return
        contest.turns.append(Turn(choice.strategy, machine.run(choice.strategy, choice.steps)))
        yield


class Notes(dict):
    """As much of a Study as the confirmation needs."""

    set = dict.__setitem__

    def trials(self) -> list[TrialRecord]:
        return self["trials"]


class TwoPlans:
    """As much of a Sampler as a contest needs. It expects no difference."""

    def predict(self, strategy: Strategy) -> Prediction:
        return Prediction({("compute",): 1.0}, [0])

    def candidates(self, trials: Sequence[TrialRecord]) -> list[Strategy]:
        return [plan for plan in (UNIFORM, MIXED) if plan not in [trial.strategy for trial in trials]]


def _trial(machine: Machine, number: int, plan: Strategy) -> TrialRecord:
    times_s = machine.run(plan, FEWEST_STEPS)
    return TrialRecord(number, "complete", plan, step_time_s=median(times_s), wall_s=SWITCH_S + 4 * fmean(times_s))


def _confirmed(machine: Machine, trials: list[TrialRecord], expected_s: Callable, budgeted: bool) -> Verdict:
    """The budget is what is left of STEPS, or else has no end."""

    def affordable(running: Sequence[TrialRecord], rounds: int) -> bool:
        return budgeted or machine.steps + rounds * len(running) * (FEWEST_STEPS + 1) <= STEPS

    def again_s(trial: TrialRecord) -> float:
        return median(machine.run(trial.strategy, FEWEST_STEPS))

    return confirm(Notes(trials=trials), again_s, affordable, lambda _: None, expected_s, budgeted)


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
    space, best_s = Space(table.shape, 2, table.size[0], degrees_only=True), min(table.true_s.values())

    def true_s(plan: Strategy) -> float:
        return table.true_s[space.bare(plan)]

    def sampler(seed: int, misled: bool = False) -> Sampler:
        profile = table.profiles[seed % len(table.profiles)]
        model = CostModel(disturbed(profile, seed) if misled else profile, table.shape, *table.size)
        return Sampler(space, model, 2**40, seed)

    def train(machine: Machine, seed: int, misled: bool = False) -> Strategy:
        list(tune_in_training(contest := Contest(sampler(seed, misled)), machine, STEPS))
        return contest.leader()

    def run(machine: Machine, seed: int) -> Strategy:
        search, trials = sampler(seed), list[TrialRecord]()
        while len(trials) < TRIALS and (plan := search.propose(trials)):
            trials.append(_trial(machine, len(trials), plan))
        search.learn(trials)
        return _confirmed(machine, trials, lambda trial: search.time_s(trial.strategy), False).winner.strategy

    def sampled(kind: type, machine: Machine, seed: int) -> Strategy:
        """It ends with the plan whose steps had the least mean."""
        study, seen = optuna.create_study(sampler=kind(seed=seed)), defaultdict(list)
        while machine.steps + FEWEST_STEPS + 1 <= STEPS:
            plan = space.from_params((trial := study.ask(space.distributions())).params)
            seen[plan] += (times_s := machine.run(plan, FEWEST_STEPS))
            study.tell(trial, fmean(times_s))
        return min(seen, key=lambda plan: fmean(seen[plan]))

    noise = np.log(table.noise)
    yield "plans", len(table.true_s), "", True
    yield "plans within 3% of the best", sum(s <= 1.03 * best_s for s in table.true_s.values()), "", True
    yield "best uniform plan over the best", min(map(true_s, space.uniform())) / best_s, "", True
    yield "spread of a step, relative", pstdev(noise), "", True
    yield "its correlation with the tenth step after it", np.corrcoef(noise[:-10], noise[10:])[0, 1], "", True
    searches = {
        "the cost model alone": lambda _, seed: sampler(seed).optimum(),
        "train": train,
        "run": run,
        "the cost model alone, from a disturbed profile": lambda _, seed: sampler(seed, True).optimum(),
        "train, from a disturbed profile": partial(train, misled=True),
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
    """Whether a mixed plan that is so many times as fast is taken, whether a gain is ever claimed, and the steps."""
    machine = Machine(lambda plan: 1 if plan.uniform else 1 / speedup, noise, seed)
    if command == "train":
        contest = Contest(TwoPlans())
        found = [contest.against_uniform()[1] for _ in tune_in_training(contest, machine, RUN_STEPS)]
        return contest.leader() == MIXED, any(each and each.low > 1 for each in found), machine.steps
    trials = [_trial(machine, number, plan) for number, plan in enumerate((UNIFORM, MIXED))]
    verdict = _confirmed(machine, trials, lambda _: 1.0, budgeted=command != "run")
    return verdict.winner.strategy == MIXED, bool(verdict.interval and verdict.interval[0] > 1), machine.steps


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
