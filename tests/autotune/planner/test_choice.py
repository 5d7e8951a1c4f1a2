"""The search's arithmetic: its space, its cost model, its solver and its sampler, with no processes."""

import json
import math
import os
import random
from collections import Counter
from itertools import combinations_with_replacement, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import milp

from autotune.cost.correction import Correction
from autotune.cost.model import CostModel, Prediction
from autotune.planner.chunks import chunked
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord
from autotune.tuner.sampler import Sampler
from profiles.format import OptimizerSample
from tests.autotune.ideal import BYTES_PER_S, ideal_profile
from tests.tiny import make_model
from trainer.layout.order import step_order
from trainer.layout.shards import as_plan, resolve
from trainer.models.describe import describe

SHAPE = describe(make_model(num_hidden_layers=6, vocab_size=2000, tie_word_embeddings=True))


def random_candidate(space, rng, micro_batches=2):
    return space.strategy((rng.choices(space.choices(c), k=len(c.members)) for c in space.classes), micro_batches)


def seconds(prediction, *causes):
    return sum(time_s for part, time_s in prediction.parts_s.items() if part[0] in causes)


def test_the_model_charges_for_the_bytes_that_a_step_sends():
    space, model = Space(SHAPE, 2, 4), CostModel(ideal_profile(SHAPE, 2), SHAPE, 4, 16)
    for seed in range(20):
        layout = space.layout(random_candidate(space, random.Random(seed)))
        sent_bytes = sum(4 * collective.elements for collective in step_order(layout, 4, 16))
        prediction = model.predict(layout)
        assert seconds(prediction, "tp", "gradient", "zero") == pytest.approx(sent_bytes / BYTES_PER_S, rel=1e-3)
        assert seconds(prediction, "compute") == pytest.approx(32 * 14 * 3e-5, rel=0.06)


def test_overlap_hides_traffic_but_never_the_embeddings_sum():
    space = Space(SHAPE, 2, 64)
    none, full = (CostModel(ideal_profile(SHAPE, 2, overlap=share), SHAPE, 64, 64) for share in (0.0, 1.0))
    alone, cut = (space.layout(degrees) for degrees in space.uniform())
    embedding_s = 4 * 2000 * 36 / BYTES_PER_S
    assert embedding_s < seconds(full.predict(alone), "gradient") < 1.2 * embedding_s
    assert seconds(none.predict(alone), "gradient") == pytest.approx(4 * SHAPE.elements / BYTES_PER_S, rel=1e-3)
    for part in (("tp", "attn"), ("tp", "mlp")):
        assert 0 < full.predict(cut).parts_s[part] < 0.9 * none.predict(cut).parts_s[part]
    assert full.predict(cut).parts_s["tp", "head"] == none.predict(cut).parts_s["tp", "head"]


@given(st.integers(1, 7), st.integers(0, 10**6))
def test_every_point_of_the_space_is_a_plan_and_comes_back_from_its_trial(world_size, seed):
    space = Space(SHAPE, world_size, 8)
    candidate = random_candidate(space, random.Random(seed)).with_step(compile=seed % 2 == 1)
    assert space.from_params(space.as_trial(candidate)[0]) == space.bare(candidate)
    assert Strategy.from_fields(json.loads(json.dumps(candidate.to_fields()))) == candidate
    assert resolve(as_plan(space.layout(candidate)), SHAPE) == space.layout(candidate)


# On 3 and 5 ranks, the attention degrees that are used change the cut of the tokens.
@pytest.mark.parametrize(
    ("world_size", "layers", "tied", "rows", "degrees_only"),
    [(2, 2, True, 3, False), (3, 1, False, 2, False), (1, 4, False, 4, False), (5, 3, True, 2, True)],
)
def test_the_solver_finds_what_brute_force_finds(world_size, layers, tied, rows, degrees_only):
    shape = describe(make_model(num_hidden_layers=layers, vocab_size=300, tie_word_embeddings=tied))
    space, rng = Space(shape, world_size, rows, degrees_only), random.Random(world_size)
    model = CostModel(ideal_profile(shape, world_size, seed=world_size), shape, rows, 64)
    options = (combinations_with_replacement(space.choices(c)[::-1], len(c.members)) for c in space.classes)
    every = [space.strategy(*fields) for fields in product(product(*options), space.micro_batch_options)]
    every = [chunked(space, model, candidate) for candidate in every]
    predicted, solver = {candidate: model.predict(space.layout(candidate)) for candidate in every}, Solver(space, model)
    peaks = sorted({prediction.peak_memory_bytes for prediction in predicted.values()})
    assert solver.fastest(0.99 * peaks[0], {}) is None
    for share in (0, 0.02, 0.1, 0.3, 0.6, 1):
        limit = 1.0001 * peaks[int(share * (len(peaks) - 1))]
        factors = {part: 2 ** rng.uniform(-2, 2) for part in model.parts(range(1, 6))}
        times_s = {c: sum(factors[part] * s for part, s in p.parts_s.items()) for c, p in predicted.items()}
        fitting = [candidate for candidate in every if predicted[candidate].peak_memory_bytes <= limit]
        for degrees in (None, space.bare(rng.choice(fitting))):
            found = solver.fastest(limit, factors, degrees)
            best_s = min(times_s[candidate] for candidate in fitting if degrees in (None, space.bare(candidate)))
            assert found in fitting and degrees in (None, space.bare(found))
            assert times_s[found] == pytest.approx(best_s, rel=1e-5)
        least = min(p.peak_memory_bytes for candidate, p in predicted.items() if space.bare(candidate) == degrees)
        assert predicted[solver.smallest(degrees)].peak_memory_bytes == pytest.approx(least, rel=1e-5)


def test_light_recomputation_is_chosen_by_block_unless_the_profile_has_none():
    space = Space(SHAPE, 1, 1)
    bare = space.layout(space.uniform()[0])
    for recomputations, light, full in [((False, "light", True), 5, 0), ((False, True), 0, 3)]:
        model = CostModel(ideal_profile(SHAPE, 1, recomputations=recomputations), SHAPE, 1, 512)
        chosen = space.layout(Solver(space, model).fastest(model.predict(bare).peak_memory_bytes - 512 * 5000, {}))
        assert Counter(chosen.having("recompute").values()) == +Counter({"light": light, True: full})


def test_what_the_solver_prints_is_not_shown(monkeypatch, capfd):
    monkeypatch.setattr("autotune.planner.solver.milp", lambda *a, **k: (os.write(1, b"HiGHS"), milp(*a, **k))[1])
    assert Solver(Space(SHAPE, 2, 4), CostModel(ideal_profile(SHAPE, 2), SHAPE, 4, 16)).fastest(math.inf, {})
    os.write(1, b"ours")
    assert capfd.readouterr().out == "ours"


def simulated_search(world_size, limit_bytes, trials, truth=None, compiled=None, excess=1.0, fused=False, **changes):
    """In the place of real trials: the cost model, with `truth` as factors on its parts, and `excess` on its memory."""
    space = Space(SHAPE, world_size, 8, compiled=fused, compiled_by_default=fused)
    model = CostModel(ideal_profile(SHAPE, world_size, **changes), SHAPE, 8, 32)
    factors = {part: (truth or {}).get(part[0], 1) for part in model.parts(range(1, 7))}
    sampler, history = Sampler(space, model, limit_bytes, 0, compiled is not None), []

    def true_s(candidate):
        time_s = sum(factors[part] * s for part, s in sampler.predict(candidate).parts_s.items())
        return time_s * (compiled if candidate.step.compile else 1)

    while len(history) < trials and (candidate := sampler.propose(history, trials - len(history))):
        peak = int(excess * sampler.predict(candidate).peak_memory_bytes)
        outcome = {"state": "complete", "step_time_s": true_s(candidate), "peak_memory_bytes": peak}
        outcome = outcome if peak <= limit_bytes else {"state": "oom"}
        history.append(TrialRecord(len(history), strategy=candidate, **outcome))
    assert len({trial.strategy for trial in history}) == len(history), "no plan is tried twice"
    solver = Solver(space, model)
    uniform = filter(None, (solver.fastest(limit_bytes / excess, factors, degrees) for degrees in space.uniform()))
    return history, true_s(solver.fastest(limit_bytes / excess, factors)), min(map(true_s, uniform))


@pytest.mark.parametrize("limit_bytes", [10**9, 2_600_000, 1_900_000])
@pytest.mark.parametrize(
    "truth",
    [
        None,
        {"tp": 0.4, "zero": 2.0},
        pytest.param({"gradient": 0.5, "compute": 1.5, "tp": 1.5}, marks=pytest.mark.slow),
    ],
)
def test_the_search_corrects_a_wrong_model_and_stops_when_nothing_can_win(limit_bytes, truth):
    history, best_s, best_uniform_s = simulated_search(2, limit_bytes, 40, truth, excess=1.1 if truth else 1.0)
    assert len(history) <= 14
    assert min(trial.step_time_s or math.inf for trial in history) <= 1.03 * best_s
    assert min(trial.step_time_s or math.inf for trial in history if trial.uniform) <= 1.05 * best_uniform_s


def test_one_slow_trial_with_a_little_zero_does_not_set_its_price():
    def predicted(**times_s):
        return Prediction({(name,): time_s for name, time_s in times_s.items()}, [0])

    usual = [(predicted(compute=0.5), 0.5, False)] * 3 + [(predicted(compute=0.5, gradient=3), 3.5, True)]
    unlucky = predicted(compute=0.5, zero=0.1), 0.8, True
    correction = Correction([("compute",), ("gradient",), ("zero",)], [*usual, unlucky])
    assert correction.time_s(predicted(compute=0.5, zero=15)) == pytest.approx(15.5, rel=0.15)


@pytest.mark.slow
def test_a_large_space_needs_few_trials():
    history, best_s, _ = simulated_search(6, 10**9, 12, {"tp": 0.6})
    assert min(trial.step_time_s for trial in history) <= 1.03 * best_s


def test_with_memory_to_spare_uniform_plans_are_tried_bare_before_zero():
    history, _, _ = simulated_search(2, 10**9, 7, optimizer=[OptimizerSample(elements=1, time_s=1e-6)])
    assert [(t.uniform, t.strategy.having("zero")) for t in history[:2]] == [(True, {})] * 2


@pytest.mark.parametrize("trials", [3, 4])
def test_with_no_room_to_compile_both_neither_is(trials):
    history, _, _ = simulated_search(2, 10**9, trials, compiled=0.8)
    assert [(t.uniform, t.strategy.step.compile) for t in history] == [(True, False)] * 2 + [(False, False)] * (
        trials - 2
    )


@pytest.mark.parametrize("trials", [5, 40])
def test_the_best_plan_of_each_kind_is_tried_compiled_last(trials):
    history, _, _ = simulated_search(2, 10**9, trials, compiled=0.8)
    *eager, uniform, mixed = history
    assert (
        uniform.strategy.step.compile
        and mixed.strategy.step.compile
        and not any(trial.strategy.step.compile for trial in eager)
    )
    for trial in (uniform, mixed):
        assert (
            trial.strategy.tp
            == min((t for t in eager if t.uniform == trial.uniform), key=lambda t: t.step_time_s).strategy.tp
        )
    assert (uniform.uniform, mixed.uniform) == (True, False)


@pytest.mark.parametrize("limit_bytes", [10**9, 5_000_000])
def test_one_gpu_tunes_memory_savings_and_tries_its_best_plan_unfused(limit_bytes):
    history, best_s, _ = simulated_search(1, limit_bytes, 12, compiled=0.8, fused=True)
    *fused, unfused = history
    assert all(trial.strategy.step.compile for trial in fused) and not unfused.strategy.step.compile
    best = min(fused, key=lambda trial: trial.step_time_s)
    assert best.step_time_s == pytest.approx(best_s)
    assert bool(best.strategy.having("recompute") or best.strategy.step.micro_batches > 1) == (limit_bytes < 10**9)
    assert unfused.strategy == best.strategy.with_step(compile=False)
