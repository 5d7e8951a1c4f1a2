"""ep and cp in the profile, the cost model, the search and the pages."""

import json
import math
import random
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cost.footprint import END
from autotune.cost.model import CostModel
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.report.display import plan_picture
from autotune.report.plan_map import layer_runs
from autotune.strategy import Strategy
from autotune.study.record import TrialRecord
from autotune.study.winner import winning_trial
from profiles.blocks import measure_probe, plan_probes
from profiles.format import load_profile
from profiles.measure import _merge
from tests.autotune.ideal import BYTES_PER_S, ideal_profile, pipelines, planner_for
from tests.autotune.planner.test_solver import assert_within_its_distributions, random_candidate, seconds
from tests.tiny import make_model, write_config
from tests.todays import make_todays
from trainer import InputError, Plan, load_plan
from trainer.layout.order import step_order
from trainer.layout.resolving import as_plan, resolve
from trainer.models.describe import describe
from trainer.models.finding import find_model
from trainer.plan import Measured

SHAPE = describe(make_model("qwen3_moe", num_hidden_layers=4, num_experts=6, output_router_logits=False))
WHOLE_AND_NOT = "self_attn.q_proj.weight", "mlp.shared_expert.up_proj.weight", "mlp.experts.down_proj"
MIXED = {"*.attn": {"cp": 2}, "*.1.mlp": {"ep": 2}, "*.[23].mlp": {"ep": 2, "exchange": "all_to_all"}}


def space_and_model(world_size, rows, shape=SHAPE, seed=None):
    model = CostModel(ideal_profile(shape, world_size, seed, splits=True), shape, rows, 16)
    return Space(shape, world_size, rows, splits=model.splits), model


@given(st.integers(1, 6), st.integers(0, 10**6), st.booleans())
def test_every_point_of_the_space_is_a_plan_and_comes_back_from_its_trial(world_size, seed, single):
    space, _ = space_and_model(world_size, 8, SHAPE.with_layers([1]) if single else SHAPE)
    candidate = random_candidate(space, random.Random(seed))
    assert_within_its_distributions(space, candidate)
    assert Strategy.from_fields(json.loads(json.dumps(candidate.to_fields()))) == candidate
    assert space.strategy_for(resolve(as_plan(space.layout(candidate)), space.shape)) == candidate
    assert all(space.strategy_for(space.layout(space.by_class(sum(near, ())))) for near in space.neighbours(candidate))


def test_the_model_charges_for_the_bytes_that_a_step_sends():
    space, model = space_and_model(2, 4)
    for seed in range(20):
        layout = space.layout(random_candidate(space, random.Random(seed)))
        sent_bytes = sum(4 * collective.elements for collective in step_order(layout, 4, 16))
        found_s = seconds(model.predict(layout), "tp", "gradient", "zero")
        assert found_s == pytest.approx(sent_bytes / BYTES_PER_S, rel=1e-3)


def test_the_solver_finds_what_brute_force_finds():
    sizes = {"num_hidden_layers": 1, "tie_word_embeddings": True, "head_dim": 2}
    shape, winners = describe(make_model("mixtral", **sizes)), set()
    for seed in range(8):
        space, model = space_and_model(2, 1 + seed % 2, shape, seed)
        every = product(product(*map(space.choices, space.classes)), space.micro_batch_options)
        predicted = [model.predict(space.layout(space.by_class(*fields))) for fields in every]
        for limit in (math.inf, 1.1 * min(each.peak_memory_bytes for each in predicted)):
            found = Solver(space, model).fastest(limit, {})
            best_s = min(each.step_time_s for each in predicted if each.peak_memory_bytes <= limit)
            assert model.predict(space.layout(found)).step_time_s == pytest.approx(best_s, rel=1e-5)
            winners |= {block.options.split for block in found.blocks.values()}
    assert winners == {"tp", "ep", "ep_all_to_all", "cp"}


def test_zero_shares_out_whole_experts():
    """Each of 2 ranks of a group has 3 experts, and 2 replicas own 2 and 1 of those."""
    _, model = space_and_model(4, 4)
    layout = resolve(Plan(world_size=4, default={"ep": 2, "zero": 3}), SHAPE)
    name = next(name for name in layout.params if name.endswith("experts.down_proj"))
    assert [sum(map(len, spans)) for spans in layout.owners(name)] == [2, 2, 1, 1]
    memory = model.blocks.bytes_of(
        "layers.1.mlp",
        layout.groups["layers.1.mlp"],
        layout.options_of("layers.1.mlp"),
        model.blocks.passes([layout.groups["layers.1.attn"]], 1),
    )
    assert memory.held[END].max() == 16 * (2 * 3 * 36 * 29 + 6 * 36 + 36)


def test_zero_cuts_what_every_rank_of_one_group_holds_whole():
    shape = describe(make_todays("qwen3.5-moe"))
    plan = Plan(world_size=4, zero=3, blocks={"*.1.attn": {"cp": 4}, "*.mlp": {"ep": 4}})
    layout, (space, _) = resolve(plan, shape), space_and_model(4, 4, shape)
    stages = [layout.zero_of(f"model.layers.1.{name}") for name in WHOLE_AND_NOT]
    assert stages == [3, 3, 0]
    offered = {choice for cls in space.classes for choice in space.choices(cls)}
    assert {c.options.split for c in offered if c.tp == 4 and c.options.zero} == {"cp", "ep_all_to_all"}


def test_a_pipelines_blocks_differ_in_split_and_recomputation():
    space, model = space_and_model(4, 16, describe(make_model("mixtral", num_hidden_layers=8)), seed=3)
    planner = planner_for(ideal_profile(space.shape, 4, 3, splits=True), space.shape, 4, 16, 16)
    roomy = pipelines(planner)
    assert any(len({block.options.split for block in found.blocks.values()}) > 1 for found in roomy)
    most = max(model.predict(space.layout(found)).peak_memory_bytes for found in roomy)
    uneven = 0
    for limit in (0.2 * most, 0.3 * most, 0.5 * most):
        for found in pipelines(planner, limit):
            assert model.predict(space.layout(found)).peak_memory_bytes <= limit
            uneven += len({block.options.recompute for block in found.by_kind()["attn"].values()}) > 1
    assert uneven


def test_a_profile_from_before_the_splits_offers_none_and_prices_none():
    model = CostModel(ideal_profile(SHAPE, 2), SHAPE, 4, 16)
    assert not any(
        way.options.split != "tp" for cls in Space(SHAPE, 2, 4, splits=model.splits).classes for way in cls.shardings
    )
    with pytest.raises(InputError, match=r"no measurement of layers\.0\.attn under cp"):
        model.predict(resolve(Plan(world_size=2, blocks=MIXED), SHAPE))


def probed(worker, folder):
    source = find_model(folder)
    probes = [probe for probe in plan_probes(source.shape, (2,), 2, 64) if probe.layout.options]
    return [sample for probe in probes for sample in measure_probe(worker, source, probe, 64, 2**32, 0)]


def test_the_profile_has_the_routers_own_imbalance(supervisor, tmp_path):
    """Every token takes the first rank's experts."""
    model = make_todays("gpt-oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=256)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 100
    model.save_pretrained(tmp_path)
    found = supervisor.call(probed, tmp_path, world_size=2, device_type="cpu", log=tmp_path / "log")
    for split in ("ep", "ep_all_to_all"):
        busy, idle = (next(s for s in own if (s.split, s.tokens, s.recompute) == (split, 128, False)) for own in found)
        (merged,) = _merge([busy, idle])
        assert busy.saved_bytes > 128 * 2 * 3 * 256 * 4 > 4 * idle.saved_bytes
        assert (merged.saved_bytes, merged.forward_s) == (busy.saved_bytes, max(busy.forward_s, idle.forward_s))


def test_the_words_and_the_pictures_name_each_split():
    strategy = Strategy.of(resolve(Plan(world_size=2, default={"tp": 2}, blocks=MIXED), SHAPE))
    assert not strategy.uniform
    assert strategy.words == (
        "embed 2, attn cp 2, mlp 2 (1 layer) ep 2 (1 layer) ep 2 by all-to-all (2 layers), head 2"
    )
    assert [run.words for run in layer_runs(strategy)][1:5] == ["cp 2", "tp 2", "ep 2", "ep 2 by all-to-all"]
    lines = [line.plain for line in plan_picture(strategy, 80)]
    assert lines[2:4] == ["  attn   c2 c2 c2 c2", "  mlp     2 e2 a2 a2"] and "  c context parallel (cp)" in lines


def test_a_search_with_no_seed_reaches_ep_cp_and_a_pipeline_and_names_the_best_recipe(cli):
    write_config(Path("tiny.json"), "qwen3_moe", num_hidden_layers=2, num_experts=6)
    ended = cli("run", "--model", "tiny.json", "--seq-len", 16, "--global-batch", 4, "--out", "out")
    assert ended.status == 0 and "standard recipe" in ended.out, ended.err
    ran = [row for row in json.loads(cli("trials", "out", "--format", "json").out) if row["state"] == "complete"]
    assert {split[:2] for row in ran for split in row["split"].values()} == {"ep", "cp"}
    measured = load_plan("out/plan.json").measured
    standard = {row["number"]: row["standard"] for row in ran}
    assert standard[measured.best_standard_trial] and not standard[measured.best_custom_trial]
    assert any(row["stages"] for row in ran) and measured.step_time_s <= measured.best_standard_step_time_s


def test_every_command_takes_a_plan_with_every_split(cli):
    write_config(Path("tiny.json"), "qwen3_moe", num_hidden_layers=4, num_experts=6)
    job = {"model": "tiny.json", "world_size": 2, "seq_len": 16, "global_batch": 2}
    Path("start.json").write_text(json.dumps(job | {"blocks": MIXED}))
    ended = cli("run", "--model", "tiny.json", "--start-from", "start.json", "--trials", 1, "--out", "out")
    assert ended.status == 0 and load_plan("out/plan.json").verified, ended.err
    assert {sample.split for sample in load_profile(Path("out/profile.json")).blocks} == {
        "tp",
        "ep",
        "ep_all_to_all",
        "cp",
    }
    first, *_ = json.loads(cli("trials", "out", "--format", "json").out)
    assert (first["state"], first["split"]["layers.2.mlp"], first["tp"]["layers.2.mlp"]) == (
        "complete",
        "ep_all_to_all",
        2,
    )
    assert "split.layers.0.attn" in cli("trials", "out", "--format", "csv").out
    assert "ep 2 by all-to-all" in Path("out/report.html").read_text()
    assert cli("verify", "--plan", "start.json").status == 0
    assert (
        "attn: cp 2 × dp 1; mlp: dp 2 or ep 2 × dp 1"
        in cli("predict", "--plan", "start.json", "--hardware", "out/profile.json").out
    )


def test_a_winner_is_known_though_a_stage_of_one_rank_has_no_split():
    space, _ = space_and_model(3, 4)
    ways = [
        next((way for way in cls.shardings if way.options.split == "cp"), cls.shardings[0]) for cls in space.classes
    ]
    trial = TrialRecord(0, "complete", replace(space.by_class(ways, 2), stages=(2, 2)))
    job = {"seq_len": 16, "global_batch": 4}
    plan = as_plan(space.layout(trial.strategy)).model_copy(update=job | {"measured": Measured(step_time_s=1, trial=0)})
    assert {entry.cp for entry in plan.blocks.values()} == {None, 2}
    assert winning_trial(plan, job | {"nproc": 3}, [trial], None) == trial


def test_a_search_says_when_its_profile_has_no_splits(cli, searched):
    profile = json.loads((searched.folder / "profile.json").read_text())
    Path("old.json").write_text(json.dumps(profile | {"blocks": [s for s in profile["blocks"] if s["split"] == "tp"]}))
    ended = cli("run", *searched.job, "--profile", "old.json", "--trials", 1, "--out", "out")
    assert ended.status == 0 and "no measurement of ep or cp" in ended.err
