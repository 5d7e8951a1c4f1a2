"""The cost model's and the search's side of pipelines."""

import json
import math
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cost.model import CostModel
from autotune.cost.timeline import _acted, ends_s
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.planner.stages import best_cut, in_rounds
from autotune.strategy import Strategy
from tests.autotune.ideal import ideal_profile, pipelines
from tests.tiny import make_model, write_config
from trainer import Plan
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.schedule import Schedule
from trainer.models.describe import describe

SHAPE = describe(make_model(num_hidden_layers=6))
HALVES = [{"ranks": [0], "layers": 3}, {"ranks": [1], "layers": 3}]


def model_for(world_size, rows, bytes_per_s):
    profile = ideal_profile(SHAPE, world_size)
    links = [sample.model_copy(update={"time_s": 1 / bytes_per_s}) for sample in profile.collectives]
    return CostModel(profile.model_copy(update={"collectives": links}), SHAPE, rows, 8)


def planner_on(world_size, rows, bytes_per_s):
    costs = model_for(world_size, rows, bytes_per_s).topology.costs
    return Planner(Topology(costs, (world_size,)), SHAPE, rows, 8, 2**40)


@given(st.integers(1, 4), st.integers(4, 8), st.integers(0, 10**6))
def test_the_cut_is_the_best_there_is(stages, layers, seed):
    rng = np.random.default_rng(seed)
    layer_s, (first_s, last_s), most = rng.random((stages, layers)), 2 * rng.random(2), rng.integers(1, 6, stages)

    def slowest_s(edges):
        times_s = [layer_s[i, a:b].sum() if b - a <= most[i] else math.inf for i, (a, b) in enumerate(pairwise(edges))]
        return max(np.add(times_s, first_s * np.eye(stages)[0] + last_s * np.eye(stages)[-1]))

    least_s = min(slowest_s([0, *inner, layers]) for inner in combinations(range(1, layers), stages - 1))
    cut = best_cut(layer_s, first_s, last_s, most)
    assert (slowest_s([0, *np.cumsum(cut)]) if cut else math.inf) == pytest.approx(least_s)


def test_the_bubble_and_the_activations_in_flight():
    model = model_for(2, 8, 1e15)
    even_s = model.predict(resolve(Plan(world_size=2), SHAPE)).step_time_s
    for parts in (1, 2, 8):
        found = model.predict(resolve(Plan(world_size=2, stages=HALVES, micro_batches=parts), SHAPE))
        assert found.step_time_s == pytest.approx(even_s * (parts + 1) / parts, rel=1e-3)
        one_pass_bytes = 7 * 2000 * 64 / parts
        assert np.subtract(*found.stage_peaks_bytes) == pytest.approx(
            one_pass_bytes * (parts > 1), abs=0.3 * one_pass_bytes
        )


@pytest.mark.parametrize("zero_bubble", [False, True])
@pytest.mark.parametrize("rounds", [1, 2, 3])
@pytest.mark.parametrize(("stages", "parts"), [(2, 4), (4, 11), (8, 100)])
def test_each_schedule_has_the_bubble_of_its_paper(stages, parts, rounds, zero_bubble):
    """Interleaving divides that of 1F1B by the rounds, and zero-bubble leaves a third if the three passes are equal."""
    schedule = Schedule(tuple(range(stages)) * rounds, zero_bubble)
    step_s = ends_s(schedule, parts, np.ones((stages * rounds, 3)), {}, 0).max()
    assert step_s == pytest.approx(3 * rounds * parts + (stages - 1) * (1 if zero_bubble else 3))


@given(st.integers(2, 5), st.integers(1, 3), st.booleans(), st.integers(0, 10**6))
def test_a_long_schedule_is_priced_from_its_first_rounds(stages, rounds, zero_bubble, seed):
    rng, schedule = np.random.default_rng(seed), Schedule(tuple(range(stages)) * rounds, zero_bubble)
    works_s, crossings_s = 1 + 0.3 * rng.random((stages * rounds, 3)), dict.fromkeys(schedule.links, rng.random() / 2)
    works_s[:, 2] *= zero_bubble
    whole_s = _acted(schedule, 20 * stages, works_s, crossings_s, 0.5)
    assert ends_s(schedule, 20 * stages, works_s, crossings_s, 0.5).max() == pytest.approx(whole_s.max(), rel=0.02)


def test_interleaved_sends_hide_behind_compute_and_those_of_1f1b_cannot():
    def each_part_s(rounds):
        ends = (ends_s(Schedule((0, 1, 2, 3) * rounds), n, np.ones((4 * rounds, 3)), sends_s, 1) for n in (80, 40))
        return (next(ends).max() - next(ends).max()) / 40 / rounds

    sends_s = dict.fromkeys(combinations(range(4), 2), 0.25)
    assert each_part_s(2) == pytest.approx(3) and each_part_s(1) > 3.3


def test_the_head_and_the_embedding_get_virtual_stages_of_their_own():
    cut = best_cut(np.ones((4, 10)), 0.01, 1, [10] * 4, rounds=3)
    assert in_rounds(cut, 3, 1.0) == (0, *[1] * 10, 0)


def test_the_planner_shrinks_the_bubble_and_keeps_within_the_memory():
    planner = planner_on(2, 4, 1e9)
    roomy = min(pipelines(planner), key=lambda plan: planner.predict(plan).step_time_s)
    plain = replace(roomy, stages=(3, 3), owners=()).with_step(schedule=None)
    assert roomy.owners and roomy.step.schedule == "zero-bubble"
    assert planner.predict(roomy).step_time_s < planner.predict(plain).step_time_s / 1.1
    assert (limit := planner.predict(plain).needed_bytes) < planner.predict(roomy).needed_bytes
    assert all(planner.predict(plan).needed_bytes <= limit for plan in pipelines(planner, limit))


@pytest.mark.parametrize(("bytes_per_s", "stages"), [(1e12, 1), (1e6, 2)])
def test_a_pipeline_is_chosen_on_a_slow_link_alone(bytes_per_s, stages):
    assert planner_on(2, 16, bytes_per_s).best().strategy.pp == stages


@pytest.mark.parametrize("world_size", [2, 5, 8])
def test_every_proposal_is_a_plan_that_fits_and_comes_back_from_its_trial(world_size):
    planner, model = planner_on(world_size, 16, 1e7), model_for(world_size, 16, 1e7)
    space, roomy = planner.space, pipelines(planner)
    limit = 0.98 * max(model.predict(space.layout(candidate)).peak_memory_bytes for candidate in roomy)
    tight = pipelines(planner, limit)
    assert tight and tight != roomy
    for candidate in tight:
        layout = space.layout(candidate)
        assert model.predict(layout).peak_memory_bytes <= limit
        assert resolve(as_plan(layout), SHAPE) == layout != space.layout(replace(candidate, stages=()))
        assert Strategy.from_fields(json.loads(json.dumps(candidate.to_fields()))) == candidate


def test_a_pipeline_takes_zero_3_where_only_that_fits():
    planner = planner_on(8, 8, 1e9)
    stage_bytes = 16 * SHAPE.elements / 2
    found = [plan for share in (0.4, 0.5, 0.6) for plan in pipelines(planner, share * stage_bytes)]
    assert any(plan.pp == 2 and 3 in plan.having("zero").values() for plan in found)


def test_one_long_sequence_may_have_stages():
    assert {plan.step.micro_batches for plan in pipelines(planner_on(2, 1, 1e9))} == {1}


@pytest.mark.parametrize("limit", ["10GiB", "5000B"])
def test_verify_checks_a_pipeline_whole_or_cut_down(cli, tmp_path, limit):
    write_config(tmp_path / "tiny.json", "gpt2", num_hidden_layers=6)
    (tmp_path / "plan.json").write_text(json.dumps({"model": "tiny.json", "world_size": 2, "stages": HALVES}))
    ended = cli("verify", "--plan", "plan.json", "--memory-limit", limit)
    assert ended.status == 0 and ("all 6 layers" if limit == "10GiB" else "2 of 6 layers") in ended.out
