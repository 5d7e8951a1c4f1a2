"""The search's arithmetic: its space, its cost model and its verdict, with no processes."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.search import confirm
from autotune.search.confirm import finalists
from autotune.search.cost import CostModel
from autotune.search.space import Candidate, Space
from autotune.search.steer import Steering
from autotune.study import TrialRecord
from profiles.degrees import block_degrees
from profiles.format import BlockSample, CollectiveSample, OptimizerSample, Profile
from tests.tiny import make_model
from trainer import Plan
from trainer.layout.order import step_order
from trainer.layout.shards import resolve, shard_units
from trainer.models.describe import describe

SHAPE = describe(make_model(num_hidden_layers=6, vocab_size=2000, tie_word_embeddings=True))
BYTES_PER_S = 1e7


def ideal_profile(world_size):
    """Compute that is linear in units and tokens, over links with no latency, and no overlap."""
    blocks = [
        BlockSample(
            block=name,
            degree=degree,
            units=len(units),
            tokens=1,
            recompute=recompute,
            forward_s=1e-5 * len(units) / block.units,
            backward_s=(2e-5 + 1e-5 * recompute) * len(units) / block.units,
            saved_bytes=100 if recompute else 2000 // degree,
            peak_bytes=2000 // degree,
        )
        for name, (block, *_) in SHAPE.classes.items()
        for degree in block_degrees(block, world_size)
        for units in shard_units(block, degree)
        for recompute in (False, True)
    ]
    ops = ("all_gather", "reduce_scatter", "all_reduce")
    collectives = [CollectiveSample(op=op, ranks=2, bytes=1, time_s=1 / BYTES_PER_S) for op in ops]
    optimizer = [OptimizerSample(elements=1, time_s=1e-9)]
    return Profile.model_construct(
        precision="fp32", overlap=0.0, blocks=blocks, collectives=collectives, optimizer=optimizer
    )


def test_the_model_charges_for_the_bytes_that_a_step_sends():
    space, model = Space(SHAPE, 2, 4), CostModel(ideal_profile(2), SHAPE, 4, 16)
    for degrees in random.Random(0).sample(list(space.everything()), 20):
        layout = space.layout(Candidate(degrees, micro_batches=2, recomputed=3, zero=sum(degrees[1]) % 5))
        sent_bytes = sum(4 * collective.elements for collective in step_order(layout, 4, 16))
        prediction = model.predict(layout)
        assert prediction.exchange_s + prediction.gradient_s == pytest.approx(sent_bytes / BYTES_PER_S, rel=1e-3)
        assert prediction.compute_s == pytest.approx(32 * (14 * 3e-5 + 3 * 1e-5), rel=0.06)


@given(st.integers(1, 7), st.integers(0, 10**6))
def test_every_point_of_the_space_is_a_plan_and_comes_back_from_its_parameters(world_size, seed):
    space, rng = Space(SHAPE, world_size, 8), random.Random(seed)
    degrees = tuple(tuple(sorted(rng.choices(c.options, k=len(c.members)), reverse=True)) for c in space.classes)
    assert space.from_params(space.to_params(degrees)) == degrees
    candidate = Candidate(degrees, 2, rng.randrange(13), rng.randrange(9))
    plan = Plan(world_size=world_size, micro_batches=2, blocks=space.blocks(candidate))
    assert resolve(plan, SHAPE) == space.layout(candidate)


def simulated_search(world_size, limit_bytes, trials, **changes):
    """The search against its own cost model, in the place of real trials."""
    space = Space(SHAPE, world_size, 8)
    steering, history = (
        Steering(space, CostModel(ideal_profile(world_size).model_copy(update=changes), SHAPE, 8, 32), limit_bytes, 0),
        [],
    )
    while len(history) < trials and (candidate := steering.propose(history)):
        prediction = steering.predict(candidate)
        fits = prediction.peak_memory_bytes <= limit_bytes
        history.append(
            TrialRecord(
                len(history),
                "complete" if fits else "oom",
                space.tp(candidate.degrees),
                space.as_trial(candidate)[0],
                candidate.micro_batches,
                space.recompute_order[: candidate.recomputed],
                prediction.step_time_s if fits else None,
                peak_memory_bytes=prediction.peak_memory_bytes,
            )
        )
    return space, steering, history


@pytest.mark.parametrize("limit_bytes", [10**9, 2_600_000, 1_900_000])
def test_the_search_finds_what_brute_force_finds(limit_bytes):
    space, steering, history = simulated_search(2, limit_bytes, 6)
    every = (
        steering.predict(Candidate(degrees, micro_batches, recomputed, zero))
        for degrees in space.everything()
        for micro_batches in space.micro_batch_options
        for recomputed in (0, 1, 2, 4, 6, 9, 12)
        for zero in (0, 1, 2, 5, 14)
    )
    best_s = min(p.step_time_s for p in every if p.peak_memory_bytes <= limit_bytes)
    assert min(trial.step_time_s for trial in history if trial.step_time_s) <= 1.001 * best_s


def test_a_large_space_is_climbed_and_no_plan_repeats():
    space, _, history = simulated_search(6, 10**9, 14)
    assert space.size() > 2000 and len({str(trial.tp) for trial in history}) == 14
    assert min(t.step_time_s for t in history if not t.uniform) < min(t.step_time_s for t in history if t.uniform)


def record(number, attn, mlp, step_time_s=1.0):
    tp = {"embed": 1, "layers.0.attn": attn, "layers.1.attn": 1, "layers.0.mlp": mlp, "layers.1.mlp": mlp}
    return TrialRecord(number, "complete", tp, step_time_s=step_time_s)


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
    trials = [record(0, 1, 1, 9.0), record(1, 1, 2, 3.0), record(2, 2, 2, 1.0), record(3, 2, 1, 2.0)]
    assert [trial.number for trial in finalists(trials)] == [0, 2, 3]


def test_under_a_limit_the_best_uniform_plan_tries_a_second_way_to_fit():
    _, _, history = simulated_search(2, 1_900_000, 8)
    best = min((t for t in history if t.uniform and t.step_time_s), key=lambda t: t.step_time_s)
    assert len({str(t.params) for t in history if t.tp == best.tp}) == 2


def test_with_memory_to_spare_uniform_plans_are_tried_bare_before_zero():
    _, _, history = simulated_search(2, 10**9, 7, optimizer=[OptimizerSample(elements=1, time_s=1e-6)])
    assert [(t.uniform, t.params["zero1"]) for t in history[:2]] == [(True, 0)] * 2
    assert any(t.params["zero1"] for t in history)
