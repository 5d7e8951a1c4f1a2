"""The statistics of plans that take turns, with no processes."""

import math
from itertools import accumulate

import numpy as np
import pytest

from autotune.cost.model import Prediction
from autotune.planner.replan import topology_in
from autotune.study.history import History
from autotune.study.standings import Standings, Turn, compare
from autotune.tuner.sampler import MOST_FAILURES, PlanSampler, Stakes
from benchmarks.replay import MIXED, UNIFORM, Machine, duel, in_training, two_plan_sampler
from benchmarks.tables import all_strategies
from profiles.format import Device, Hardware
from tests.autotune.ideal import BYTES_PER_S, ideal_profile, planner_for
from tests.autotune.planner.test_solver import SHAPE
from trainer.run.controller.tuner import ClusterState


def noisy(scatter, drift, steps=4000):
    rng = np.random.default_rng(0)
    level = list(accumulate(rng.normal(0, drift * math.sqrt(1 - 0.97**2), steps), lambda a, b: 0.97 * a + b))
    return np.exp(level + rng.normal(0, scatter, steps)).tolist()


def test_drift_cancels_where_plain_means_would_pick_the_slower_plan():
    plans = "abababaaaaaa"  # The machine slows by 3% a turn, and the last turns are all the faster plan's.
    turns = [Turn(plan, [1.03**at * (1.05 if plan == "b" else 1)] * 3) for at, plan in enumerate(plans)]
    means_s = {plan: np.mean([turn.times_s for turn in turns if turn.plan == plan]) for plan in "ab"}
    assert means_s["a"] > means_s["b"] and compare(Standings(turns), "a", "b").speedup == pytest.approx(1.05, abs=0.015)


@pytest.mark.parametrize("power", [0, 1])
def test_a_plan_gains_nothing_from_short_batches_or_loses_it_to_padding(power):
    batches = {"a": [1000, 700, 900, 1000], "b": [400, 800, 500, 300]}
    turns = [Turn(plan, [(n / 1000) ** power for n in batches[plan]], batches[plan]) for plan in "abababab"]
    assert compare(Standings(turns), "a", "b").speedup == pytest.approx(1, abs=0.01)


def test_one_stalled_step_does_not_decide():
    turns = [Turn(plan, [1.0 if plan == "a" else 1.1] * 3) for plan in "abab"] + [Turn("a", [1.0, 30.0, 1.0])]
    assert Standings(turns).time_s("a") < 1.03 and compare(Standings(turns), "a", "b").speedup > 1.07


@pytest.mark.parametrize("command", ["train", "run --budget"])
def test_equal_plans_are_rarely_told_apart_and_a_small_gain_is_taken(command):
    noise = noisy(0.07, 0.05)
    assert sum(duel(1.0, noise, seed, command)[1] for seed in range(20)) <= 1
    assert sum(duel(1.05, noise, seed, command)[0] for seed in range(20)) >= 18


def steps_explored(speedup, run_steps, switch_s=0.5):
    machines = [Machine(lambda p: 1 if p.uniform else 1 / speedup, noisy(0.07, 0.05), seed) for seed in range(10)]
    for machine in machines:
        list(in_training(two_plan_sampler(), machine, run_steps, run_steps, switch_s))
    return np.mean([machine.steps for machine in machines])


def test_exploring_follows_what_it_can_gain():
    assert steps_explored(1.0, 30) == steps_explored(1.0, 150, switch_s=100) == 4, "one turn of the first plan"
    assert steps_explored(1.0, 300, switch_s=100) == 8, "a longer run times one rival, whatever that costs"
    assert 8 <= steps_explored(0.6, 10**4) < steps_explored(0.97, 10**4) / 2, "a loser is dropped early"
    assert steps_explored(0.99, 300) < steps_explored(0.99, 10**4)


@pytest.mark.parametrize(("predicted_s", "rivals"), [(1.1, 1), (1.5, 0)])
def test_a_run_of_300_steps_times_a_rival_unless_none_could_win(predicted_s, rivals):
    sampler = two_plan_sampler()
    sampler.planner.predict = lambda plan: Prediction({("compute",): 1 if plan.uniform else predicted_s}, [0])
    list(in_training(sampler, Machine(lambda plan: 1 if plan.uniform else 1.1, noisy(0.03, 0.03), 0), 300, 300, 5))
    assert len(sampler.history.trials) == 1 + rivals and sampler.evidence.leader() == UNIFORM


def test_a_turn_is_long_enough_to_pay_for_its_switch():
    sampler = two_plan_sampler()
    for plan in (UNIFORM, MIXED):
        sampler.history.tell(number := sampler.ask(plan, ""), "complete")
        sampler.add_turn(number, [0.9, 1.0, 1.1])
    assert sampler.choose(Stakes(10**6, 0.5)).steps == 3 and 19 <= sampler.choose(Stakes(10**6, 10)).steps <= 21


def test_a_wrong_cost_model_is_overruled():
    planner = planner_for(ideal_profile(SHAPE, 2), SHAPE, 2, 8, 32)

    def true_s(plan):
        return sum(s * (0.3 if part[0] == "tp" else 1) for part, s in planner.predict(plan).parts_s.items())

    best_s, first = min(map(true_s, all_strategies(planner.space))), planner.best().strategy
    sampler = PlanSampler(planner, History())
    list(in_training(sampler, Machine(true_s, noisy(0.05, 0.05), 0), 200, switch_s=best_s))
    assert sampler.evidence.turns[0].plan == first and true_s(sampler.evidence.leader()) <= 1.03 * best_s < true_s(
        first
    )


def test_plans_that_keep_failing_end_a_runs_tuning():
    sampler = PlanSampler(planner_for(ideal_profile(SHAPE, 2), SHAPE, 2, 8, 32), history := History())
    while choice := sampler.choose(Stakes(1000, 0.5)):
        assert choice.strategy not in [trial.strategy for trial in history.trials]
        history.tell(sampler.ask(choice.strategy, ""), "failed")
    assert len(history.trials) == MOST_FAILURES


def test_the_cost_model_follows_lost_ranks_and_slow_links():
    hardware = Hardware(device_type="cpu", devices=[Device(name="cpu", memory_bytes=1)] * 4, hosts=[2, 2])
    profile = ideal_profile(SHAPE, 4, hardware=hardware, speeds=[1, 1, 0.5, 1])
    fewer = topology_in(ClusterState((0, 2, 3), ()), profile)
    assert (fewer.hosts, fewer.speeds) == ((1, 2), (1, 0.5, 1))
    for link, expected_s in (((0, 1), 10 / BYTES_PER_S), ((1, 2), 1 / BYTES_PER_S)):
        costs = topology_in(ClusterState((0, 1, 2, 3), (link,), 10 / BYTES_PER_S), profile).costs
        assert costs.collective_s("all_reduce", 2, 1, 1000) == pytest.approx(1000 * expected_s), "inside a host"
