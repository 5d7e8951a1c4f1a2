"""The verdict of a search, with no processes."""

import random
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest

from autotune.commands.run import confirm
from autotune.commands.run.confirm import finalists
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord


def record(number, attn, mlp, step_time_s=1.0):
    tp = {"embed": 1, "layers.0.attn": attn, "layers.1.attn": 1, "layers.0.mlp": mlp, "layers.1.mlp": mlp}
    return TrialRecord(number, "complete", Strategy.from_fields({"tp": tp}), step_time_s=step_time_s)


UNIFORM, SIMPLE, COMPLEX = record(0, 1, 1), record(1, 1, 2), record(2, 2, 2)


def judge(trials, rounds):
    return confirm.judge(trials, [{str(t.number): s for t, s in zip(trials, row, strict=True)} for row in rounds])


def test_a_steady_gain_is_proven_through_drift():
    verdict = judge([UNIFORM, SIMPLE], [[drift * 1.1, drift * (1 + 0.01 * (-1) ** drift)] for drift in range(1, 7)])
    assert verdict.winner == SIMPLE and verdict.speedup == pytest.approx(1.1, rel=1e-3)
    assert verdict.interval == pytest.approx((1.0875, 1.1128), abs=1e-4)  # t(5) = 2.571, and 0.01095 / √6.


def test_in_a_tie_the_simpler_plan_wins():
    assert judge([UNIFORM, SIMPLE], [[1.0, 0.8], [1.0, 1.1], [1.0, 0.9]]).winner == UNIFORM
    assert judge([UNIFORM, COMPLEX, SIMPLE], [[2.0, 1.0, 1.01]] * 3).winner == SIMPLE
    assert judge([UNIFORM, COMPLEX, SIMPLE], [[2.0, 1.0, 1.10]] * 3).winner == COMPLEX


def test_noise_alone_rarely_crowns_a_mixed_plan():
    rng = random.Random(0)
    searches = ([[rng.lognormvariate(0, 0.1) for _ in range(3)] for _ in range(6)] for _ in range(400))
    assert sum(judge([UNIFORM, SIMPLE, COMPLEX], rounds).winner != UNIFORM for rounds in searches) <= 0.05 * 400


def test_the_best_uniform_plan_is_always_a_finalist():
    trials = [record(0, 1, 1, 9.0), record(1, 1, 2, 3.0), record(2, 2, 2, 1.0), record(3, 2, 1, 1.05)]
    assert [trial.number for trial in finalists(trials)] == [0, 2, 3]


def confirmed(times_s, expected_s=1.0, wall_s=1.0):
    """The uniform plan always takes 1 s, and the mixed one `times_s` in turn."""
    trials, notes, mixed_s = [replace(trial, wall_s=wall_s) for trial in (UNIFORM, SIMPLE)], {}, cycle(times_s)
    study = SimpleNamespace(get=notes.get, set=notes.__setitem__, trials=lambda: trials)
    verdicts = [
        confirm.confirm(study, measure, lambda *_: True, lambda _: None, lambda t: 1.0 if t.uniform else expected_s)
        for measure in (lambda t: 1.0 if t.uniform else next(mixed_s), None)
    ]
    assert verdicts[0] == verdicts[1], "a resume measures nothing again"
    return verdicts[0].winner.number, verdicts[0].rounds


def test_an_open_comparison_gets_more_rounds_if_they_are_cheap():
    assert confirmed([0.9, 1.02]) == (SIMPLE.number, 24)
    assert confirmed([0.9, 1.02], wall_s=10.0) == (UNIFORM.number, 6)
    assert confirmed([0.8, 0.81]) == (SIMPLE.number, 6)
    assert confirmed([1.1, 1.11]) == (UNIFORM.number, 6)


def test_an_unproven_gain_wins_only_if_it_was_both_expected_and_measured():
    assert confirmed([0.9, 1.02], expected_s=0.95, wall_s=10.0)[0] == SIMPLE.number
    assert confirmed([0.9, 1.02], expected_s=0.99, wall_s=10.0)[0] == UNIFORM.number
    assert confirmed([0.9, 1.12], expected_s=0.5, wall_s=10.0)[0] == UNIFORM.number
