"""The verdict of a search, with no processes."""

import random
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest

from autotune.report.display import comparison_words
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord
from autotune.tuner import confirm
from autotune.tuner.confirm import finalists


def record(number, attn, mlp, step_time_s=1.0):
    tp = {"embed": 1, "layers.0.attn": attn, "layers.1.attn": 1, "layers.0.mlp": mlp, "layers.1.mlp": mlp}
    return TrialRecord(number, "complete", Strategy.from_fields({"tp": tp}), step_time_s=step_time_s)


UNIFORM, SIMPLE, COMPLEX = record(0, 1, 1), record(1, 1, 2), record(2, 2, 2)


def judge(trials, rounds):
    return confirm.judge(trials, [{str(t.number): s for t, s in zip(trials, row, strict=True)} for row in rounds])


def test_a_steady_gain_is_proven_through_drift():
    verdict = judge([UNIFORM, SIMPLE], [[1.04 ** (2 * n) * 1.1, 1.04 ** (2 * n + 1)] for n in range(12)])
    assert verdict.winner == SIMPLE and verdict.speedup == pytest.approx(1.1, abs=0.01)
    assert 1 < verdict.interval[0] < 1.1 < verdict.interval[1] < 1.2


def test_in_a_tie_the_simpler_plan_wins():
    assert judge([UNIFORM, SIMPLE], [[1.0, 0.8], [1.0, 1.25], [1.0, 0.995]]).winner == UNIFORM
    assert judge([UNIFORM, COMPLEX, SIMPLE], [[2.0, 1.0, 1.003]] * 3).winner == SIMPLE
    assert judge([UNIFORM, COMPLEX, SIMPLE], [[2.0, 1.0, 1.10]] * 3).winner == COMPLEX


def test_noise_alone_rarely_proves_a_gain():
    rng = random.Random(0)
    searches = ([[rng.lognormvariate(0, 0.1) for _ in range(3)] for _ in range(6)] for _ in range(400))
    assert sum(judge([UNIFORM, SIMPLE, COMPLEX], rounds).interval[0] > 1 for rounds in searches) <= 0.05 * 400


def test_the_best_uniform_plan_is_always_a_finalist():
    trials = [record(0, 1, 1, 9.0), record(1, 1, 2, 3.0), record(2, 2, 2, 1.0), record(3, 2, 1, 1.05)]
    assert [trial.number for trial in finalists(trials)] == [0, 2, 3]


def confirmed(times_s, expected_s=1.0, wall_s=1.0, budgeted=False):
    """The uniform plan always takes 1 s, and the mixed one `times_s` in turn."""
    trials, notes, mixed_s = [replace(trial, wall_s=wall_s) for trial in (UNIFORM, SIMPLE)], {}, cycle(times_s)
    study = SimpleNamespace(get=notes.get, set=notes.__setitem__, trials=lambda: trials)
    verdicts = [
        confirm.confirm(
            study, measure, lambda *_: True, lambda _: None, lambda t: 1.0 if t.uniform else expected_s, budgeted
        )
        for measure in (lambda t: 1.0 if t.uniform else next(mixed_s), None)
    ]
    assert verdicts[0] == verdicts[1], "a resume measures nothing again"
    return replace(verdicts[0], winner=replace(verdicts[0].winner, wall_s=None))


def test_a_clear_contest_ends_early_and_an_open_one_goes_on_while_it_is_cheap():
    assert [(v.winner, v.rounds) for v in map(confirmed, ([0.7, 0.71], [1.4, 1.41]))] == [(SIMPLE, 3), (UNIFORM, 3)]
    assert [confirmed([0.9, 1.1], wall_s=wall_s).rounds for wall_s in (30.0, 3.0)] == [7, 16]


def test_a_budget_buys_a_narrower_interval():
    quick, patient = (confirmed([0.9, 1.04], wall_s=30.0, budgeted=budgeted).interval for budgeted in (False, True))
    assert quick[0] < 1 < patient[0] and patient[1] < quick[1]


def test_an_unproven_gain_wins_only_if_the_rounds_and_all_else_favour_it():
    assert confirmed([0.85, 1.1], wall_s=30.0).winner == SIMPLE
    assert confirmed([0.85, 1.1], expected_s=1.5, wall_s=30.0).winner == UNIFORM
    assert confirmed([1.2, 0.9], expected_s=0.5, wall_s=30.0).winner == UNIFORM


def test_no_difference_is_called_that():
    assert (
        comparison_words(0.97, 1.02, 1.07) == "1.02× as fast: no difference found, with a 95% interval of 0.97 to 1.07"
    )
    assert "a proven gain" in comparison_words(1.01, 1.1, 1.2) and "a proven loss" in comparison_words(0.8, 0.9, 0.99)
