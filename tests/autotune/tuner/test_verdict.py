"""The verdict of a search, with no processes."""

import random
from itertools import cycle

import pytest

from autotune.cost.model import Prediction
from autotune.report.display import comparison_words
from autotune.tuner.search import stakes_of
from benchmarks.replay import MIXED, UNIFORM, two_plan_sampler


def add_turn(sampler, plan, times_s, start_s=1.0):
    if sampler.history.trials[number := sampler.ask(plan, "")].state == "running":
        sampler.history.tell(number, "complete", start_s=start_s)
    sampler.add_turn(number, times_s)


def judge(rounds):
    """Each round has the standard plan's time, and the custom one's."""
    sampler = two_plan_sampler()
    for times_s in rounds:
        for plan, time_s in zip((UNIFORM, MIXED), times_s, strict=True):
            add_turn(sampler, plan, [time_s])
    return sampler.evidence.result(sampler.evidence.winner(), 1)


def test_a_steady_gain_is_proven_through_drift():
    found = judge([[1.04 ** (2 * n) * 1.1, 1.04 ** (2 * n + 1)] for n in range(12)])
    assert found.trial == found.best_custom_trial == 1 and found.custom_speedup == pytest.approx(1.1, abs=0.01)
    low, high = found.custom_speedup_interval
    assert 1 < low < 1.1 < high < 1.2 and (found.mixed_speedup, found.best_uniform_tp) == (found.custom_speedup, 1)
    assert found.best_standard_step_time_s / found.step_time_s == pytest.approx(found.custom_speedup)


def test_in_a_tie_the_simpler_plan_wins():
    assert judge([[1.0, 0.8], [1.0, 1.25], [1.0, 0.995]]).trial == judge([[1.0, 1.0]] * 9).trial == 0
    assert judge([[1.0, 0.9]] * 3).trial == 1


def test_a_custom_plan_that_leads_by_less_than_the_noise_does_not_win():
    assert judge([[1.0, 0.9], [1.0, 1.08], [1.0, 0.97]]).trial == 0


def test_noise_alone_rarely_proves_a_gain():
    rng = random.Random(0)
    searches = ([[rng.lognormvariate(0, 0.1) for _ in range(2)] for _ in range(6)] for _ in range(400))
    assert sum(judge(rounds).custom_speedup_interval[0] > 1 for rounds in searches) <= 0.05 * 400


def searched(times_s, predicted_s=1.0, step_s=1.0, budgeted=False):
    """The standard plan always takes `step_s`, and the custom one takes `times_s` of that in turn."""
    sampler, custom_s = two_plan_sampler(), cycle(times_s)
    sampler.planner.handicap = lambda plan: 1 if plan.uniform else predicted_s
    while (choice := sampler.choose(stakes_of(sampler.history, 9, budgeted))).steps:
        add_turn(
            sampler, choice.strategy, [step_s * (1 if choice.strategy.uniform else next(custom_s))] * 3, step_s / 2
        )
    return sampler.evidence.result(choice.strategy, 1), len(sampler.history.turns)


def test_a_clear_contest_ends_early_and_an_open_one_goes_on_while_it_is_cheap():
    (gain, gain_turns), (loss, loss_turns) = map(searched, ([0.7, 0.71], [1.4, 1.41]))
    assert (gain.trial, loss.trial) == (gain.best_custom_trial, loss.best_standard_trial)
    assert gain_turns <= 4 and loss_turns <= 4 and gain.rounds == loss.rounds == 2
    assert searched([0.9, 1.1], step_s=10)[1] < searched([0.9, 1.1], step_s=0.5)[1]


def test_a_budget_buys_a_narrower_interval():
    quick, patient = (searched([0.9, 1.04], step_s=10, budgeted=b)[0].custom_speedup_interval for b in (False, True))
    assert quick[0] < 1 < patient[0] and patient[1] < quick[1]


def test_a_custom_plan_wins_only_if_it_was_measured_to_be_faster():
    found, _ = searched([0.85, 1.05], step_s=10)
    assert found.trial == found.best_custom_trial
    found, _ = searched([1.2, 0.9], predicted_s=0.9, step_s=10)
    assert found.trial == found.best_standard_trial and found.custom_speedup < 1


def test_a_prediction_alone_does_not_beat_a_standard_recipe_that_was_measured_to_be_faster():
    sampler = two_plan_sampler()
    sampler.planner.predict = lambda plan: Prediction({("compute",): 1 if plan.uniform else 0.8}, [0])
    for plan, times_s in ((UNIFORM, [0.9, 1.0, 1.1]), (MIXED, [0.91, 1.01, 1.11])):
        add_turn(sampler, plan, times_s)
    assert (sampler.evidence.leader(), sampler.evidence.winner()) == (MIXED, UNIFORM)


def test_no_difference_is_called_that():
    assert (
        comparison_words(0.97, 1.02, 1.07) == "1.02× as fast: no difference found, with a 95% interval of 0.97 to 1.07"
    )
    assert "a proven gain" in comparison_words(1.01, 1.1, 1.2) and "a proven loss" in comparison_words(0.8, 0.9, 0.99)
