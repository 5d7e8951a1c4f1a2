"""`plan` and `predict` on small, described and unequal cards."""

import json
from pathlib import Path

import pytest

from autotune.cost.lookup import Lookup
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from profiles.devices import memory_limits
from profiles.format import Device, Hardware
from profiles.known import gpu_named
from tests.autotune.ideal import ideal_profile
from tests.tiny import make_model
from trainer import Plan, load_plan
from trainer.layout.balance import shares_by_room
from trainer.limits import MemoryLimits
from trainer.models.describe import describe
from trainer.models.finding import find_model

MODELS = Path(__file__).parents[3] / "benchmarks/models"
EIGHT, GIB = ["--model", MODELS / "llama-8b.json", "--seq-len", 2048], 2**30
CARD = "name: mine\nmemory_gib: 24\ntflops: 165.2\nmemory_gb_per_s: 1008\nmatmul_share: 0.95\n"
SHORT = {"model": str(EIGHT[1]), "world_size": 4, "seq_len": 2048, "global_batch": 8, "zero": 3}


def predicted(cli, hardware, *options, **fields):
    Path("given.json").write_text(json.dumps(SHORT | fields))
    result = cli("predict", "--plan", "given.json", "--hardware", hardware, "--json", *options)
    return json.loads(result.out) if result.status == 0 else result.err


def test_every_weight_of_8b_trains_on_two_small_cards_by_offloading(cli):
    result = cli("plan", *EIGHT, "--hardware", "2xrtx4090", "--out", "plan.json")
    assert result.status == 0 and "of an assumed 256 GiB" in result.out, result.err
    plan = load_plan("plan.json")
    assert plan.world_size == 2 and not plan.quantize and any(block.offload for block in plan.blocks.values())
    assert max(plan.predicted.peak_memory_bytes_by_rank) == plan.predicted.peak_memory_bytes <= 21.6 * GIB
    assert 80 * GIB < 2 * plan.predicted.offloaded_bytes < 160 * GIB


def test_a_refusal_says_what_is_missing_and_whether_four_bits_would_fit(cli):
    job = "--hardware", "rtx4090", "--world-size", 2, "--host-memory", "32GiB", "--out", "plan.json"
    result = cli("plan", *EIGHT, *job)
    assert result.status == 2 and "Its state alone needs 51.3 GiB more" in result.err
    assert "With --lora-rank 16 --quantize nf4 it is predicted to fit." in result.err
    assert cli("plan", *EIGHT, *job, "--lora-rank", 16, "--quantize", "nf4").status == 0
    assert load_plan("plan.json").quantize == "nf4"


def test_a_mix_gives_each_card_its_own_share_of_the_work_and_of_the_state(cli):
    result = cli("plan", *EIGHT, "--hardware", "2xrtx4090+2xA100-SXM", "--host-memory", 0, "--out", "plan.json")
    assert result.status == 0 and "2 × rtx4090 + 2 × a100-sxm" in result.out and "by rank" in result.out, result.err
    plan = load_plan("plan.json")
    peaks = plan.predicted.peak_memory_bytes_by_rank
    assert max(peaks[:2]) <= 21.6 * GIB < min(peaks[2:]) and max(peaks) <= 72 * GIB
    assert plan.shares[2] / plan.shares[0] == pytest.approx(250 / 157, rel=0.02)


def test_predict_gives_each_ranks_peak(cli):
    even = predicted(cli, "rtx4090")["peak_memory_bytes_by_rank"]
    uneven = predicted(cli, "rtx4090", state_shares=[1, 1, 3, 3])["peak_memory_bytes_by_rank"]
    state = 16 * 8.03e9
    assert [own - before for own, before in zip(uneven, even, strict=True)] == pytest.approx(
        [-state / 8, -state / 8, state / 8, state / 8], rel=0.15
    )
    stages = [{"ranks": list(range(first, first + 32)), "layers": layers} for first, layers in ((0, 24), (32, 8))]
    staged = predicted(cli, "h100-sxm", world_size=64, global_batch=64, stages=stages)["peak_memory_bytes_by_rank"]
    assert len(staged) == 64 and min(staged[:32]) > max(staged[32:])


def test_a_described_card_is_priced_as_a_known_one_with_its_figures(cli):
    Path("mine.yaml").write_text(CARD)
    assert predicted(cli, "mine.yaml")["step_time_s"] == pytest.approx(predicted(cli, "rtx4090")["step_time_s"])
    assert predicted(cli, "3 x mine.yaml + l4")["hardware"] == "3 × mine + 1 × l4"


@pytest.mark.parametrize(
    ("hardware", "options", "card", "words"),
    [
        ("2xrtx4090+1xl4", [], "", "--hardware has 3 cards, but the job has 4 ranks"),
        ("2xrtx4091+2xl4", [], "", "'2xrtx4091', which is no file and no known card"),
        ("100xl4+100xa10", [], "", "the limit for such a list is 128"),
        ("rtx4090", ["--memory-limit", "20GiB,20GiB"], "", "has 2 sizes for 4 ranks"),
        ("rtx4090", ["--memory-limit", "20,5GiB"], "", "is '20'. Give a positive size"),
        ("mine.yaml", [], CARD.replace("tflops", "flops"), "flops"),
        ("mine.yaml", [], CARD.replace("24", "24GB"), "memory_gib"),
        ("mine.yaml", [], CARD + "tflops: 1", "tflops"),
        ("mine.yaml", [], "- 1", "must hold keys"),
    ],
)
def test_bad_hardware_is_refused_with_its_cause(cli, hardware, options, card, words):
    Path("mine.yaml").write_text(card)
    assert words in predicted(cli, hardware, *options)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-sxm"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
    ],
)
def test_cards_are_known_by_their_drivers_names(device, name):
    assert gpu_named(device).name == name


def test_each_rank_has_its_own_cards_limit_unless_they_are_alike():
    def limits(*sizes_gib):
        devices = [Device(name="", memory_bytes=int(size * GIB), host_memory_bytes=100 * GIB) for size in sizes_gib]
        return memory_limits(Hardware(device_type="cuda", devices=devices))

    assert limits(24, 80) == MemoryLimits((21 * GIB, 72 * GIB), 40 * GIB)
    assert limits(24, 23.5).by_rank == (int(20.5 * GIB),)


def test_the_state_is_shared_as_evenly_as_the_limits_allow():
    assert shares_by_room([100, 200], None, 20) is None
    assert shares_by_room([100, 200], None, 280) == pytest.approx((90 / 190, 1), abs=1e-3)
    assert shares_by_room([100, 200], [3, 1], 260) == pytest.approx((70 / 190, 1), abs=1e-3)


def test_the_planner_offloads_no_more_than_the_device_needs_and_the_host_holds():
    shape = describe(make_model("mistral", num_hidden_layers=8))
    state = 16 * shape.elements

    def best(device, host):
        limits = MemoryLimits((int(device * state),), int(host * state))
        topology = Topology(Lookup(ideal_profile(shape, 1)), (1,)).within(limits)
        return Planner(topology, shape, 1, 4, limits.most).best()

    assert not best(2, 2).strategy.having("offload") and not best(0.7, 0) and not best(0.7, 0.2)
    some, most = best(0.8, 2), best(0.45, 2)
    assert 0 < len(some.strategy.having("offload")) < len(most.strategy.having("offload"))
    assert (
        some.prediction.peak_memory_bytes <= 0.8 * state
        and max(best(0.7, 0.6).prediction.offloaded_bytes) <= 0.6 * state
    )


def test_adapters_are_described_for_a_matrix_that_no_host_could_allocate(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4096, "hidden_size": 2**14, "intermediate_size": 2**16}
    (path := tmp_path / "huge.json").write_text(json.dumps({"model_type": "mixtral", **sizes}))
    assert find_model(path, False, lora=Plan(world_size=1, lora={"rank": 16}).lora).shape.adapters
