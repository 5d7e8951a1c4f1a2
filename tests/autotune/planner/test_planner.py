"""What makes `autotune plan` fit to be trusted: its prices, its choices, and what it says of its doubts."""

import json
import re
from pathlib import Path
from statistics import median

import pandas as pd
import pytest

from autotune.cost.figures import by_formula, predict_layout
from autotune.cost.gpu.kernels import matmul_s
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.cost.model import CostModel
from autotune.planner.planner import MIXING, SPANNING, Planner
from autotune.planner.space import is_standard, is_uniform
from autotune.strategy import Strategy
from autotune.study.history import History
from autotune.tuner.parameters import parameters
from autotune.tuner.sampler import PlanSampler, Stakes
from profiles.known import KNOWN
from profiles.nccl_tests import read_logs
from tests.public import DATA
from trainer import InputError, Plan, load_plan
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model

MODELS = Path(__file__).parents[3] / "benchmarks/models"
LINKS = Path(__file__).parents[2] / "fixtures/v1/links.json"
H100, GIB = KNOWN["h100-sxm"], 2**30
QWEN3_30B = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768},
}


@pytest.fixture
def moe(tmp_path):
    (path := tmp_path / "moe.json").write_text(json.dumps(QWEN3_30B))
    return path


def planned(cli, model, world_size, *options):
    ended = cli(
        "plan", "--model", model, "--hardware", "h100-sxm", "--world-size", world_size, *options, "--out", "p.json"
    )
    assert ended.status == 0, ended.err
    return load_plan("p.json"), " ".join(ended.out.split()), ended.err


@pytest.mark.skipif(not (DATA / "matmul").exists(), reason="needs the published measurements")
def test_matmuls_cost_what_was_measured():
    for name, rows in pd.read_csv(DATA / "matmul/gemm_bf16.csv").groupby("hardware"):
        errors = [abs(1000 * matmul_s(KNOWN[name], r.m, r.k, r.n) / r.latency_ms - 1) for r in rows.itertuples()]
        assert median(errors) < 0.05 and max(errors) < 0.25, name


def test_a_thin_matmul_is_slower_for_its_flops_and_never_faster_than_its_bytes():
    for at in range(3):
        rates = []
        for width in (2048, 512, 128, 32, 8):
            m, k, n = (width if place == at else 4096 for place in range(3))
            rates.append(2 * m * k * n / (time_s := matmul_s(H100, m, k, n)))
            assert time_s > 2 * (m * k + k * n + m * n) / H100.memory_bytes_per_s
        assert rates == sorted(rates, reverse=True) and rates[0] > 0.7 * H100.flops > 2 * rates[2]


def test_experts_cost_less_whole_than_cut_and_an_all_to_alls_wait_is_priced(moe):
    source = find_model(moe)

    def parts_s(entry, host_factor=1):
        topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 4096, 8)
        topology.costs.host_factor = host_factor
        layout = resolve(Plan(world_size=8, blocks={"*.mlp": entry}), source.shape)
        found = predict_layout(layout, topology, 32, 4096).parts_s
        return [sum(s for part, s in found.items() if part[:2] == (cause, "mlp")) for cause in ("compute", "tp")]

    (cut_s, gathers_s), (whole_s, dealt_s) = parts_s({"tp": 8}), parts_s({"ep": 8})
    assert cut_s > 2 * whole_s and parts_s({"ep": 8}, 0)[1] < min(dealt_s, gathers_s)
    assert parts_s({"tp": 8}, 0)[1] == gathers_s


@pytest.mark.parametrize(
    ("fields", "measured_ms"),
    [
        ({"default": {"tp": 8}}, 1.7),
        ({"default": {"tp": 8, "recompute": "light"}}, 3.8),
        ({"default": {"tp": 8, "recompute": True}}, 4.1),
        ({"zero": 3}, 2.0),
    ],
)
def test_a_layer_with_little_to_compute_takes_the_hosts_measured_time(fields, measured_ms):
    """The measurements are of `benchmarks.cuda.host`, for a stock layer of 1 ms."""
    source = find_model(MODELS / "small-llama.json")
    topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 64, 8)
    parts_s = predict_layout(resolve(Plan(world_size=8, **fields), source.shape), topology, 8, 64).parts_s
    layers_s = sum(time_s for part, time_s in parts_s.items() if {"attn", "mlp", "recompute"} & set(part))
    assert measured_ms < layers_s * 1e3 / len(source.shape.layers) < 1.3 * measured_ms


def test_llama_8b_is_predicted_near_its_published_step(cli):
    plan, _, warnings = planned(cli, MODELS / "llama-8b.json", 8, "--seq-len", 8192, "--global-batch", 128)
    assert 0.8 < plan.predicted.step_time_s / 12.9 < 1.3 and not warnings


@pytest.mark.slow
def test_llama_405b_keeps_its_groups_inside_hosts_and_is_predicted_near_its_published_step(cli):
    plan, out, _ = planned(cli, MODELS / "llama-405b.json", 8192, "--seq-len", 8192, "--global-batch", 2048)
    published_s = 6 * 405.85e9 * 2048 * 8192 / (8192 * 430e12)
    assert max(entry.degree for entry in plan.blocks.values()) <= 8 and "too little to trust" in out
    assert 0.8 < plan.predicted.step_time_s / published_s < 1.3


def test_an_moe_gets_ep_with_headroom_and_a_gain_from_that_headroom_is_named(cli, moe):
    plan, out, _ = planned(cli, moe, 8, "--host-memory", 0)
    assert all(plan.blocks[f"layers.{layer}.mlp"].ep for layer in range(48))
    assert 1.1 * plan.predicted.peak_memory_bytes <= plan.predicted.memory_limit_bytes == 72 * GIB
    needed = re.search(r"headroom in memory. If ([\d.]+) GiB fits, a uniform plan takes ([\d.]+) s", out)
    assert 72 / 1.1 < float(needed[1]) <= 72 and float(needed[2]) < 1.15 * plan.predicted.step_time_s
    tight = f"{int(1.05 * plan.predicted.peak_memory_bytes)}B"
    assert "may not fit" in cli("predict", "--plan", "p.json", "--hardware", "h100-sxm", "--memory-limit", tight).out


@pytest.mark.parametrize(("model", "world_size", "rows", "gib"), [("llama-8b", 7, 28, 60), ("llama-8b", 16, 1, 60)])
def test_a_choice_rests_on_more_than_the_error(model, world_size, rows, gib):
    source = find_model(MODELS / f"{model}.json")
    topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 4096, world_size)
    first, *others = Planner(topology, source.shape, rows, 4096, gib * GIB).candidates(50, [is_uniform])
    others.sort(key=lambda each: each.time_s)
    uniform = next(each for each in (first, *others) if each.family.uniform)
    assert others[0].time_s < first.time_s and others[0].handicap > first.handicap, "the faster is an alternative"
    assert first.handicap in (1, SPANNING) or MIXING * first.time_s <= uniform.time_s * uniform.handicap
    inside_s = min(each.time_s for each in (first, *others) if max(each.strategy.tp.values()) <= 8)
    assert max(first.strategy.tp.values()) <= 8 or SPANNING * first.time_s <= MIXING**2 * inside_s


def test_one_degree_of_cp_is_as_simple_as_one_of_tp():
    source = find_model(MODELS / "llama-8b.json")
    topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 131072, 8)
    first, *others = Planner(topology, source.shape, 2, 131072, 65 * GIB).candidates(1, [is_uniform])
    uniform = next(each for each in others if each.family.uniform)
    assert {block.sharding.words[0] for block in first.strategy.blocks.values()} <= {"tp 1", "cp 4", "cp 8"}
    assert first.handicap == 1 and first.time_s < uniform.time_s < MIXING * first.time_s


def test_a_standard_recipe_has_one_degree_of_each_kind(moe):
    source = find_model(moe)
    space = Planner(PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 64, 8), source.shape, 8, 64, GIB).space

    def recipe(default, **blocks):
        plan = Plan(
            world_size=8, default=default, blocks={f"*.{name.replace('_', '')}": b for name, b in blocks.items()}
        )
        strategy = Strategy.of(resolve(plan, source.shape))
        return space.family(strategy).standard and strategy.recipe_words

    assert recipe({"tp": 2}) == "tp 2" and recipe({"tp": 2}, mlp={"ep": 8}) == "tp 2, ep 8"
    assert recipe({"tp": 1}, attn={"cp": 4}, mlp={"ep": 2, "exchange": "all_to_all"}) == "tp 1, cp 4, ep 2"
    assert not recipe({"tp": 2}, attn={"tp": 4}) and not recipe({"tp": 2}, attn={"cp": 2})
    assert not recipe({"tp": 2}, **{"1.mlp": {"ep": 2}}), "one layer's experts differ from the others'"


def test_at_the_most_ranks_the_planner_prices_a_few_hosts(monkeypatch):
    source, priced, build = find_model(MODELS / "llama-8b.json"), [], CostModel.__init__
    monkeypatch.setattr(CostModel, "__init__", lambda own, on, *rest: priced.append(on) or build(own, on, *rest))
    topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 4096, 16_384)
    planner = Planner(topology, source.shape, 16_384, 4096, 70 * GIB)
    sampler = PlanSampler(planner, History())
    first = sampler.choose(Stakes(1000, 30, searching=True)).strategy
    assert max(sum(on.hosts) for on in priced) <= 32 * 32 and planner.space.layout(first).world_size == 16_384
    assert first == planner.candidates(1, [is_standard])[0].strategy and parameters(planner.space, first)


def test_a_logs_hosts_are_the_plans(tmp_path):
    links = json.loads(LINKS.read_text())
    links["collectives"] = [sample | {"ranks": 2 * sample["hosts"]} for sample in links["collectives"]]
    (path := tmp_path / "pairs.json").write_text(json.dumps(links))
    for options in (HardwareOptions(str(path)), HardwareOptions("h100-sxm", links=path)):
        assert "8 hosts of 2" in PlannedCluster(options).words(16)
    assert "2 hosts of 8" in PlannedCluster(HardwareOptions(str(path), 8)).words(16)


@pytest.mark.parametrize(
    "line",
    [
        "mpirun was unable to launch the specified application as it could not access",
        "srun: error: Unable to allocate resources: Invalid generic resource (gres) specification",
        "./all_reduce_perf: error while loading shared libraries: libnccl.so.2",
        "There are not enough slots available in the system to satisfy the 16",
    ],
)
def test_a_log_with_only_a_launchers_error_is_refused_in_those_words(tmp_path, line):
    (path := tmp_path / "run.log").write_text(f"Starting on 2 nodes\n{'-' * 70}\n{line}\nFailed again.\n")
    with pytest.raises(InputError, match=re.escape(f"is of a run that failed: {line}.")):
        read_logs([path])


def test_a_fit_far_outside_its_data_gets_a_warning_and_a_range(cli):
    for world_size in (64, 2048):
        job = {"model": str(MODELS / "llama-8b.json"), "world_size": world_size, "zero": 3}
        Path("p.json").write_text(json.dumps(job | {"seq_len": 4096, "global_batch": world_size}))
        ended, far = cli("predict", "--plan", "p.json", "--hardware", "h100-sxm"), world_size == 2048
        assert (
            ("measured on at most 80 ranks" in ended.err)
            == ("more ranks than were measured" in " ".join(ended.out.split()))
            == far
        )
    found = json.loads(cli("predict", "--plan", "p.json", "--hardware", "h100-sxm", "--json").out)
    assert 1.5 < found["step_time_at_most_s"] / found["step_time_s"] < 2.7
    measured = max(sample["ranks"] for sample in json.loads(LINKS.read_text())["collectives"])
    assert f"at most {measured} ranks" in cli("predict", "--plan", "p.json", "--hardware", LINKS).err


def test_zero_on_fewer_experts_than_replicas_counts_nccls_padding(tmp_path):
    (path := tmp_path / "mixtral.json").write_text('{"model_type": "mixtral", "num_hidden_layers": 1}')
    source, expert_bytes = find_model(path), 4 * 3 * 4096 * 14336

    def peak_bytes(world_size):
        layout = resolve(Plan(world_size=world_size, zero=3, default={"ep": 2}), source.shape)
        return by_formula(source, layout, world_size, 128).peak_memory_bytes

    assert peak_bytes(64) > 32 * expert_bytes > peak_bytes(8)


def metas_405b_layout():
    stages = [{"ranks": list(range(512 * n, 512 * (n + 1))), "layers": 8 - (n in (0, 15))} for n in range(16)]
    job = {"model": str(MODELS / "llama-405b.json"), "world_size": 8192, "seq_len": 8192, "global_batch": 2048}
    return {**job, "stages": stages, "micro_batches": 32, "zero": 1, "default": {"tp": 8, "recompute": "light"}}


def test_metas_layout_of_llama_405b_is_predicted_to_fit_with_light_recomputation(cli):
    Path("plan.json").write_text(json.dumps(metas_405b_layout()))
    ended = cli("predict", "--plan", "plan.json", "--hardware", "h100-sxm", "--json")
    assert 60 * GIB < json.loads(ended.out)["peak_memory_bytes"] <= 72 * GIB
