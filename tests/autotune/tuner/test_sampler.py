"""Which plans a search tries, on a simulated machine that the cost model gets wrong."""

import math
import random
from types import SimpleNamespace

import pytest
from optuna.samplers import RandomSampler

from autotune.cost.model import Prediction
from autotune.planner.space import Constraints, is_uniform
from autotune.study.history import History
from autotune.study.record import Study
from autotune.study.standings import Turn
from autotune.tuner.posterior import Posterior
from autotune.tuner.sampler import PlanSampler, Stakes
from benchmarks.replay import TwoPlans
from tests.autotune.ideal import ideal_profile, planner_for
from tests.autotune.planner.test_solver import SHAPE
from tests.tiny import make_model
from trainer.models.describe import describe


def simulated(ranks, limit_bytes, trials, truth=None, compiled=None, excess=1.0, fused=False, shape=SHAPE, **changes):
    """`truth` has factors on the predicted parts, and `excess` is one on the memory.

    With a truth, each family and each plan are also off by an error that no factor explains.
    """
    asked = Constraints(compiled=fused, compiled_by_default=fused)
    planner = planner_for(ideal_profile(shape, ranks, **changes), shape, ranks, 8, 32, limit_bytes, asked)
    sampler = PlanSampler(planner, history := History(), compiling=compiled is not None)

    def true_s(plan):
        time_s = sum((truth or {}).get(part[0], 1) * s for part, s in planner.predict(plan).parts_s.items())
        errors = (
            random.Random(str(key)).gauss(0, size) for key, size in ((planner.family(plan), 0.06), (plan.words, 0.01))
        )
        return 100 * time_s * (compiled if plan.step.compile else 1) * (math.exp(sum(errors)) if truth else 1)

    while (choice := sampler.choose(Stakes(1000, 0.1, True, trials - len(history.trials)))).steps:
        number, time_s = sampler.ask(choice.strategy, ""), true_s(choice.strategy)
        if (peak := int(excess * planner.predict(choice.strategy).peak_memory_bytes)) > limit_bytes:
            history.tell(number, "oom")
            continue
        if history.trials[number].state == "running":
            history.tell(number, "complete", step_time_s=time_s, peak_memory_bytes=peak)
        sampler.add_turn(number, [time_s] * choice.steps)
    assert len({trial.strategy for trial in history.trials}) == len(history.trials), "no plan has two trials"
    factors = {part: (truth or {}).get(part[0], 1) for part in sampler.evidence.posterior.factors}
    every = planner.candidates(1000, [is_uniform], factors, limit_bytes / excess)
    best_s, standard_s = (min(true_s(c.strategy) for c in every if c.family.standard or free) for free in (True, False))
    found = {"winner_s": true_s(choice.strategy), "best_s": best_s, "standard_s": standard_s}
    return SimpleNamespace(trials=history.trials, planner=planner, known=sampler.evidence, **found)


@pytest.mark.parametrize("limit_bytes", [10**9, 2_600_000, 1_900_000])
@pytest.mark.parametrize("truth", [None, {"tp": 0.4, "zero": 2.0}, {"gradient": 0.5, "compute": 1.5, "tp": 1.5}])
def test_the_search_corrects_a_wrong_model_and_stops_when_nothing_can_win(limit_bytes, truth):
    found = simulated(2, limit_bytes, 40, truth, excess=1.1 if truth else 1.0)
    assert len(found.trials) <= 14 and found.winner_s <= 1.03 * found.best_s
    best = found.known.result(found.known.winner(), 1).best_standard_trial
    assert found.trials[best].step_time_s <= 1.05 * found.standard_s


@pytest.mark.parametrize("outcome", ["oom", "complete"])
def test_a_pipeline_that_needs_more_memory_than_predicted_does_not_rule_out_plans_with_no_stages(outcome):
    planner = planner_for(ideal_profile(SHAPE, 2), SHAPE, 2, 8, 32, 2_600_000)
    sampler = PlanSampler(planner, history := History())
    flat = next(each for each in planner.candidates(8) if each.family.stages == 1)
    smaller = planner.candidates(1, [lambda family: family.stages > 1], limit_bytes=2_100_000)
    pipeline = next(each for each in smaller if each.family.stages > 1)
    for each, state, peak in ((flat, "complete", flat.prediction.peak_memory_bytes), (pipeline, outcome, 2_600_000)):
        number, time_s = sampler.ask(each.strategy, ""), each.prediction.step_time_s
        history.tell(number, state, **({"step_time_s": time_s, "peak_memory_bytes": peak} if state != "oom" else {}))
        if state == "complete":
            sampler.add_turn(number, [time_s] * 3)
    untried, most_bytes = sampler.evidence.untried, pipeline.prediction.needed_bytes
    larger = [plan for plan in untried if planner.predict(plan).needed_bytes > most_bytes]
    assert {planner.family(plan).stages for plan in larger} == {1}


def test_a_large_space_needs_few_trials():
    found = simulated(6, 10**9, 12, {"tp": 0.6})
    assert found.winner_s <= 1.03 * found.best_s


def test_a_kind_of_parallelism_that_the_model_underrates_is_found():
    shape = describe(make_model("mixtral", num_hidden_layers=4, num_local_experts=4))
    found = simulated(2, 10**9, 12, {"tp": 0.5, "bubble": 0.5}, shape=shape, splits=True)
    assert found.winner_s <= 1.03 * min(found.best_s, found.standard_s)


def test_one_slow_trial_with_a_little_zero_does_not_set_its_price():
    parts_s = [{}, {"gradient": 3}, {"zero": 0.1}, {"zero": 15}]
    plans = [
        planner_for(ideal_profile(SHAPE, 1), SHAPE, 1, 1, 8).space.uniform()[0].with_step(copies=n) for n in range(4)
    ]
    planner = TwoPlans()
    planner.predict = lambda p: Prediction(
        {(k,): s for k, s in {"compute": 0.5, **parts_s[p.step.copies]}.items()}, [0]
    )
    turns = [*[Turn(plans[0], [0.5] * 3)] * 3, Turn(plans[1], [3.5]), Turn(plans[2], [0.8])]
    assert Posterior(planner, turns, plans).time_s(plans[3]) == pytest.approx(15.5, rel=0.15)


@pytest.mark.parametrize(("slower", "taken"), [(1.03, False), (1.3, True)])
def test_with_memory_to_spare_accumulation_must_gain_more_than_the_models_error(slower, taken):
    """A token is so much slower in a large pass."""
    profile, times = ideal_profile(SHAPE, 1), ("forward_s", "backward_s")
    profile.blocks[:] = [
        sample.model_copy(update={"tokens": n} | {name: n * factor * getattr(sample, name) for name in times})
        for sample in profile.blocks
        for n, factor in ((32, 1), (256, slower))
    ]
    found = planner_for(profile, SHAPE, 1, 8, 32).candidates(1)
    assert min(found, key=lambda each: each.time_s).strategy.step.micro_batches > 1
    assert (found[0].strategy.step.micro_batches > 1) == taken


@pytest.mark.parametrize("trials", [2, 3, 4, 5, 40])
def test_the_best_plans_of_both_kinds_are_tried_compiled_or_neither_is(trials):
    found = simulated(2, 10**9, trials, compiled=0.8)
    standard = {trial.strategy: found.planner.family(trial.strategy).standard for trial in found.trials}
    compiled = [plan for plan in standard if plan.step.compile]
    assert {standard[plan] for plan in compiled} in (set(), set(standard.values())) and (compiled or trials < 5)
    assert all(plan.with_step(compile=False) in standard for plan in compiled)
    assert found.known.winner().step.compile == bool(compiled)


@pytest.mark.parametrize("limit_bytes", [10**9, 5_000_000])
def test_one_gpu_tunes_memory_savings_and_tries_its_best_plan_unfused(limit_bytes):
    found = simulated(1, limit_bytes, 12, compiled=0.8, fused=True)
    best = found.known.winner()
    assert best.step.compile and found.winner_s == pytest.approx(found.best_s)
    assert bool(best.having("recompute") or best.step.micro_batches > 1) == (limit_bytes < 10**9)
    assert [t.strategy for t in found.trials if not t.strategy.step.compile] == [best.with_step(compile=False)]


def test_a_trial_that_was_queued_as_the_search_was_killed_is_ended(tmp_path, monkeypatch):
    study, plan = Study.create(tmp_path, {}), planner_for(ideal_profile(SHAPE, 1), SHAPE, 1, 1, 8).best().strategy
    with monkeypatch.context() as patch:
        patch.setattr("optuna.Study.ask", lambda *_: None)
        study.ask(RandomSampler(), {}, **plan.to_fields())
    assert [(trial.strategy, trial.interrupted) for trial in History(Study(tmp_path, True)).trials] == [(plan, True)]
