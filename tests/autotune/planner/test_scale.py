"""`autotune plan` and `predict`, and the cost model that is reduced by symmetry."""

import json
from dataclasses import replace
from itertools import accumulate, pairwise, product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.commands.plan.command import smallest_world
from autotune.cost.figures import predict_layout
from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.cost.model import CostModel
from autotune.planner.planner import Planner
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.strategy import Strategy
from autotune.study.record import Study
from tests.tiny import write_config
from trainer import Plan, load_plan
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model

MODELS = Path(__file__).parents[3] / "benchmarks/models"
LINKS = Path(__file__).parents[2] / "fixtures/v1/links.json"
SMALL = MODELS / "small-llama.json"


@pytest.fixture(scope="module")
def source():
    return find_model(SMALL)


def topology_of(source, world_size, node_size=4, seq_len=512):
    return PlannedCluster(HardwareOptions("a100-sxm", node_size)).topology(source, seq_len, world_size)


ENTRY = st.fixed_dictionaries(
    {"tp": st.sampled_from([1, 2, 4, 8]), "zero": st.sampled_from([0, 1, 3]), "recompute": st.booleans()}
)


@settings(max_examples=25)
@given(st.sampled_from([1, 2]), ENTRY, ENTRY, ENTRY, st.sampled_from([(24, 1), (96, 2), (48, 4)]))
def test_a_reduced_world_costs_what_the_whole_does(source, stages, default, attn, mlp, batch):
    cut = [{"ranks": list(range(24 * n, 24 * n + 24)), "layers": 4 // stages} for n in range(stages)]
    fields = {"default": default, "blocks": {"*.attn": attn, "layers.[12].mlp": mlp}, "micro_batches": batch[1]}
    layout = resolve(Plan.model_validate({"world_size": 24 * stages, "stages": cut, **fields}), source.shape)
    topology = topology_of(source, 24 * stages)
    whole = CostModel(topology, source.shape, batch[0], 512).predict(layout)
    folded = predict_layout(layout, topology, batch[0], 512)
    assert folded.parts_s == pytest.approx(whole.parts_s)
    assert folded.stage_peaks_bytes == pytest.approx(whole.stage_peaks_bytes)


@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.parametrize("sizes", [[1] * 33, [4] * 8 + [1], [4] * 7 + [3, 1]])
def test_an_odd_host_stands_for_itself_alone(source, zero, sizes):
    groups = [list(range(a, b)) for a, b in pairwise(accumulate(sizes, initial=0))]
    plan = Plan.model_validate({"world_size": sum(sizes), "zero": zero, "default": {"groups": groups}})
    layout, topology = resolve(plan, source.shape), topology_of(source, sum(sizes))
    whole = CostModel(topology, source.shape, sum(sizes), 512).predict(layout)
    folded = predict_layout(layout, topology, sum(sizes), 512)
    assert (folded.step_time_s, folded.peak_memory_bytes) == pytest.approx((whole.step_time_s, whole.peak_memory_bytes))


def test_what_is_assumed_of_the_network_is_said(tmp_path):
    links = json.loads(LINKS.read_text())
    assert "over the measured network, with sends at an assumed 400" in PlannedCluster(
        HardwareOptions(str(LINKS))
    ).words(16)
    links["collectives"] = [sample | {"op": "send_recv"} for sample in links["collectives"]]
    (path := tmp_path / "sends.json").write_text(json.dumps(links))
    with pytest.warns(UserWarning, match="now stand for b200's"):
        words = PlannedCluster(HardwareOptions("b200", 8, links=path)).words(17)
    assert "2 hosts of 8 and 1 host of 1, over an assumed 400 Gbit/s a rank for all but sends" in words


@pytest.mark.parametrize("limit_bytes", [2**30, 160 * 2**20])
def test_no_plan_of_the_whole_world_beats_the_planners(source, limit_bytes):
    topology = topology_of(source, 4, 2)
    topology.costs.host_factor = 0  # Or so small a model's every plan would take the same time.
    space, model = Space(source.shape, 4, 16, hosts=topology.hosts), CostModel(topology, source.shape, 16, 512)
    by_hand = product(space.uniform(), [(), (2, 2), (3, 1), (1, 1, 1, 1)], (1, 2, 4, 8, 16))
    known = [replace(plan, stages=stages).with_step(micro_batches=n) for plan, stages, n in by_hand]
    known = [plan for plan in known if plan.tp["embed"] * plan.pp <= 4]
    predicted = (model.predict(space.layout(plan)) for plan in (Solver(space, model).fastest(limit_bytes, {}), *known))
    found = Planner(topology, source.shape, 16, 512, limit_bytes).candidates(100)
    assert max(each.prediction.peak_memory_bytes for each in found) <= limit_bytes
    least_s = min(each.step_time_s for each in predicted if each.peak_memory_bytes <= limit_bytes)
    assert min(each.time_s for each in found) <= least_s * (1 + 1e-9)
    assert Planner(topology, source.shape, 16, 512, limit_bytes).best() == found[0], "the bound prunes no winner"


def test_flops_count_the_experts_in_use_and_the_keys_in_sight(tmp_path):
    dense = find_model(MODELS / "llama-8b.json")
    weights = dense.shape.elements - 128256 * 4096 - 65 * 4096  # Less the embedding and the norms.
    assert Arithmetic(dense, 8192).token_flops == 6 * weights + 32 * 6 * 8192 * 4096
    assert Arithmetic(dense, 8192).shard("layers.0.attn", 5).weights == (2 * 5 + 2 * 2) * 128 * 4096, "two KV heads"
    experts = Arithmetic(find_model(write_config(tmp_path / "moe.json", "mixtral", sliding_window=4)), 16)
    assert experts.shard("layers.0.mlp", 53).used == pytest.approx(3 * 3 * 36 * 53)
    assert experts.shard("layers.0.attn", 6).scores == 2 * 3.5 * 48


@pytest.mark.parametrize("world_size", [7, 1023, 4096])
def test_a_plan_is_what_predict_says_of_it(cli, monkeypatch, tmp_path, world_size):
    monkeypatch.setattr(torch.nn.init, "normal_", lambda t, *_, **__: t if t.is_meta else pytest.fail("a weight"))
    options = ["--hardware", "l40s", "--node-size", 4, "--tokens", "2e12", "--memory-limit", "150MiB"]
    ended = cli("plan", "--model", SMALL, "--world-size", world_size, "--seq-len", 512, *options, "--out", "p.json")
    assert ended.status == 0 and "Predicted gain over the best uniform plan" in ended.out
    stored = json.loads((tmp_path / "p.json").read_text())
    again = json.loads(cli("predict", "--plan", "p.json", *options, "--json").out)
    assert len(again["peak_memory_bytes_by_rank"]) == world_size
    if world_size > 512:  # A plan does not list so many.
        del again["peak_memory_bytes_by_rank"]
    assert again == (predicted := stored["predicted"])
    assert not {"measured", "tuned_on"} & stored.keys() and predicted["peak_memory_bytes"] <= 150 * 2**20
    assert predicted["days"] * 86400 == pytest.approx(2e12 / (4 * world_size * 512) * predicted["step_time_s"])


def test_a_model_that_does_not_fit_gets_the_smallest_world(cli, tmp_path):
    job = ["plan", "--model", SMALL, "--hardware", "b200", "--seq-len", 64, "--out", "p.json"]
    job += ["--memory-limit", "80MiB", "--host-memory", 0]
    least = int(cli(*job, "--world-size", 2).err.rpartition(" ")[2].rstrip(".\n"))
    ended = cli(*job, "--world-size", least - 1)
    assert (ended.status, ended.err.count("\n")) == (2, 1) and "not to fit" in ended.err
    assert not (tmp_path / "p.json").exists()
    assert cli(*job, "--world-size", least).status == 0
    for enough in (3, 8, 9, 100, 1000):
        assert smallest_world(enough.__le__, 3, 8) == enough
    assert smallest_world(lambda _: False, 3, 8) is None


def test_a_profile_gives_its_own_prediction_and_extends_to_more_hosts(cli, searched, tmp_path):
    def step_s(plan, hardware, *options):
        return json.loads(cli("predict", "--plan", plan, "--hardware", hardware, *options, "--json").out)["step_time_s"]

    profile = searched.folder / "profile.json"
    assert step_s(searched.folder / "plan.json", profile) == pytest.approx(searched.plan.predicted.step_time_s)
    wide = {"model": str(searched.model), "world_size": 64, "seq_len": 16, "global_batch": 128}
    (tmp_path / "wide.json").write_text(json.dumps(wide))
    slow_s, fast_s = (step_s("wide.json", profile, "--network", gbps) for gbps in (0.001, 100))
    sum_s = 2 * 63 / 64 * 4 * find_model(searched.model).shape.elements / (2 * 0.97e6 / 8)  # Two cards a host.
    assert slow_s - fast_s == pytest.approx(sum_s, rel=0.05)
    assert (
        step_s("wide.json", LINKS)
        == step_s("wide.json", "h100-sxm", "--links", LINKS)
        != step_s("wide.json", "h100-sxm")
    )


def test_the_best_few_are_a_searchs_first_trials(cli, refused, searched, tmp_path):
    job = ["--model", searched.model, "--world-size", 2, "--seq-len", 16, "--global-batch", 4]
    assert cli("plan", *job, "--hardware", "h100-sxm", "--out", "p.json").status == 0
    plan = load_plan(tmp_path / "p.json")
    assert plan.alternatives and "has world_size 2, but 3" in refused(
        "run", *job[:2], "--nproc", 3, "--start-from", "p.json"
    )
    odd = Plan.model_validate(
        {"world_size": 2, "micro_batches": 3, "blocks": {"layers.1.mlp": {"tp": 2, "recompute": True}}}
    )
    (tmp_path / "p.json").write_text(plan.model_copy(update={"alternatives": [odd]}).model_dump_json())
    with patch("autotune.tuner.tune._verified", lambda _, __, plan, *___: plan):
        assert cli("run", *searched.profiled, "--start-from", "p.json", "--trials", 4, "--out", "out").status == 0
    first, second, *_ = Study(tmp_path / "out").trials()
    assert first.strategy.tp == {name: block.tp or block.cp for name, block in plan.blocks.items()}
    assert second.strategy == Strategy.of(resolve(odd, find_model(searched.model).shape))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--world-size", 131073], "Use 1 to 131,072"),
        (["--hardware", "h300"], "no file and no known card. Give a profile"),
        (["--network", "nan"], "--network is nan"),
        (["--node-size", 0], "--node-size is 0"),
        (["--tokens", "many"], "--tokens is 'many'"),
        (["--hardware", LINKS.with_name("profile.json")], "is the profile of demo"),
        (["--out", LINKS.with_name("plan.json")], "so it is kept"),
    ],
)
def test_bad_input_is_refused(refused, options, cause):
    assert cause in refused(
        "plan", "--model", SMALL, "--hardware", "b200", "--world-size", 8, "--out", "p.json", *options
    )
