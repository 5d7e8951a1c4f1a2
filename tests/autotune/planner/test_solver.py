"""The planner's arithmetic: its space, its cost model and its solver, with no processes."""

import json
import os
import random
from collections import Counter
from itertools import combinations_with_replacement, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import milp

from autotune.cost.model import CostModel
from autotune.planner.solver import Solver
from autotune.planner.space import Constraints, Space
from autotune.strategy import Strategy
from autotune.tuner.parameters import parameters
from tests.autotune.ideal import BYTES_PER_S, ideal_profile
from tests.tiny import make_model
from trainer.layout.order import step_order
from trainer.layout.resolving import as_plan, resolve
from trainer.models.describe import describe

SHAPE = describe(make_model(num_hidden_layers=6, vocab_size=2000, tie_word_embeddings=True))


def random_candidate(space, rng, micro_batches=2):
    return space.strategy((rng.choices(space.choices(c), k=len(c.members)) for c in space.classes), micro_batches)


def assert_within_its_distributions(space, candidate):
    found = parameters(space, candidate)
    assert all(within._contains(within.to_internal_repr(value)) for value, within in found.values())
    counted = sum(value for name, (value, _) in found.items() if name.startswith(("attn.layers_at", "attn.tp")))
    assert len(space.shape.layers) == 1 or counted == sum(b.tp > 1 for b in candidate.by_kind()["attn"].values())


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
    assert_within_its_distributions(space, candidate)
    assert Strategy.from_fields(json.loads(json.dumps(candidate.to_fields()))) == candidate
    assert resolve(as_plan(space.layout(candidate)), SHAPE) == space.layout(candidate)


# On 3 and 5 ranks, the attention degrees that are used change the cut of the tokens.
@pytest.mark.parametrize(
    ("world_size", "layers", "tied", "rows", "degrees_only"),
    [(2, 2, True, 3, False), (3, 1, False, 2, False), (1, 4, False, 4, False), (5, 3, True, 2, True)],
)
def test_the_solver_finds_what_brute_force_finds(world_size, layers, tied, rows, degrees_only):
    shape = describe(make_model(num_hidden_layers=layers, vocab_size=300, tie_word_embeddings=tied))
    space, rng = Space(shape, world_size, rows, Constraints(degrees_only=degrees_only)), random.Random(world_size)
    model = CostModel(ideal_profile(shape, world_size, seed=world_size), shape, rows, 64)
    options = (combinations_with_replacement(space.choices(c)[::-1], len(c.members)) for c in space.classes)
    every = [space.strategy(*fields) for fields in product(product(*options), space.micro_batch_options)]
    every = [space.chunked(model, candidate) for candidate in every]
    predicted, solver = {candidate: model.predict(space.layout(candidate)) for candidate in every}, Solver(space, model)
    peaks = sorted({prediction.peak_memory_bytes for prediction in predicted.values()})
    assert solver.fastest(0.99 * peaks[0], {}) is None
    for share in (0, 0.02, 0.1, 0.3, 0.6, 1):
        limit = 1.0001 * peaks[int(share * (len(peaks) - 1))]
        factors = {part: 2 ** rng.uniform(-2, 2) for part in sorted({k for p in predicted.values() for k in p.parts_s})}
        times_s = {c: sum(factors[part] * s for part, s in p.parts_s.items()) for c, p in predicted.items()}
        fitting = [candidate for candidate in every if predicted[candidate].peak_memory_bytes <= limit]
        some = tuple(map(tuple, map(set, space.shardings(rng.choice(fitting)))))
        offered = {c for c in every if all(set(a) <= set(b) for a, b in zip(space.shardings(c), some, strict=True))}
        for offer, among in ((None, fitting), (some, offered.intersection(fitting))):
            found = solver.fastest(limit, factors, offer)
            assert found in among and times_s[found] == pytest.approx(min(map(times_s.get, among)), rel=1e-5)
        least = min(predicted[candidate].peak_memory_bytes for candidate in offered)
        assert predicted[solver.smallest(some)].peak_memory_bytes == pytest.approx(least, rel=1e-5)


def test_light_recomputation_is_chosen_by_block_unless_the_profile_has_none():
    space = Space(SHAPE, 1, 1)
    bare = space.layout(space.uniform()[0])
    for recomputations, light, full in [((False, "light", True), 5, 0), ((False, True), 0, 3)]:
        model = CostModel(ideal_profile(SHAPE, 1, recomputations=recomputations), SHAPE, 1, 512)
        chosen = space.layout(Solver(space, model).fastest(model.predict(bare).peak_memory_bytes - 512 * 5000, {}))
        assert Counter(chosen.having("recompute").values()) == +Counter({"light": light, True: full})


def test_what_the_solver_prints_is_not_shown(monkeypatch, capfd):
    monkeypatch.setattr("autotune.planner.solver.milp", lambda *a, **k: (os.write(1, b"HiGHS"), milp(*a, **k))[1])
    space = Space(SHAPE, 2, 4)
    assert Solver(space, CostModel(ideal_profile(SHAPE, 2), SHAPE, 4, 16)).smallest(space.offers[0][1])
    os.write(1, b"ours")
    assert capfd.readouterr().out == "ours"
