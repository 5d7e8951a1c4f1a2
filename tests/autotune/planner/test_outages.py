"""`autotune goodput`, against closed forms and histories that are worked out by hand."""

import json
import math
from pathlib import Path

import pytest
from scipy.stats import binom

from autotune.cost.failures import best_interval_s, useful_share
from autotune.goodput.faults import read_trace
from tests.public import DATA, needs_public_data

LLAMA = Path(__file__).parents[3] / "benchmarks/models/llama-8b.json"
FREE = ["--regroup", "0s", "--restart", "0s", "--checkpoint-stall", "0s", "--rollback-share", 0]


@pytest.fixture
def simulated(cli):
    def run(*args):
        ended = cli("goodput", *args, "--json")
        assert ended.status == 0, ended
        found = json.loads(ended.out)
        assert all(sum(policy["shares"].values()) == pytest.approx(1) for policy in found["policies"].values())
        return found | found["policies"]

    return run


def trace(folder, *faults):
    """From each fault's node, class, start and end. The events are out of order."""
    events = [
        {"node_id": node, "event_time": day, "event_type": event, "fault_type": {"Class": kind}}
        for node, kind, *days in faults
        for event, day in zip(("fault_start", "fault_end"), days, strict=False)
    ]
    (folder / "trace.json").write_text(json.dumps(events[::-1]))
    return folder / "trace.json"


def test_losses_and_spares_follow_the_binomial(simulated):
    job, damaged = ["--gpus", 4096, "--tp", 16, "--replica-gpus", 64, "--failed-fraction", 0.01], 1 - 0.99**16
    packed, apart = simulated(*job), simulated(*job, "--no-pack", "--seed", 1)
    assert packed["failed_fraction"] == pytest.approx(0.01, rel=0.02)
    assert packed["failed_fraction"] != apart["failed_fraction"], "the seed decides"
    dropped = sum(binom.pmf(count, 256, damaged) * math.ceil(count / 4) for count in range(257)) / 64
    assert packed["drop-replica"]["throughput_loss"] == pytest.approx(dropped, rel=0.02)
    assert apart["drop-replica"]["throughput_loss"] == pytest.approx(1 - 0.99**64, rel=0.02)
    worst = sum(1 - binom.cdf(lost, 16, 0.01) ** 4 for lost in range(16))  # Of a replica's four domains.
    assert apart["ntp"]["throughput_loss"] == pytest.approx(worst / 16, rel=0.02)
    assert abs(packed["restart"]["spares_needed"] / 16 - binom.ppf(0.99, 256, damaged)) <= 1
    assert packed["ntp-power"]["throughput_loss"] < packed["ntp"]["throughput_loss"] / 10


def test_restarts_follow_dalys_formula(simulated):
    job = ["--gpus", 4096, "--tp", 1, "--mtbf", "2h", "--repair", "1h", "--spares", 64, "--checkpoint-stall", "1m"]
    found = simulated(*job, "--days", 10)["restart"]
    assert found["checkpoint_interval_s"] == pytest.approx(best_interval_s(60, 7200), rel=0.02)
    expected = useful_share(found["checkpoint_interval_s"], 60, 600, 7200) * 4096 / 4160
    assert found["goodput"] == pytest.approx(expected, abs=0.005)
    assert found["gpu_hours_lost"] == pytest.approx((1 - found["goodput"]) * 4160 * 240)


def test_spares_fail_too_and_a_restart_holds_only_those_that_pay(simulated):
    found = simulated("--gpus", 16, "--tp", 8, "--mtbf", "1h", "--repair", "2h", "--spares", 16)["restart"]
    assert found["checkpoint_interval_s"] == pytest.approx(best_interval_s(10, 3600), rel=0.02)
    found = simulated("--gpus", 8, "--tp", 8)["restart"]
    assert (found["spares"], found["spares_needed"]) == (0, 8) and found["goodput"] > 0.98


def test_a_straggler_holds_up_all_or_only_its_replica(simulated):
    found = simulated("--gpus", 64, "--tp", 4, "--failed-fraction", 0, "--straggler-fraction", 0.01)
    assert found["restart"]["goodput"] == pytest.approx(1 - (1 - 0.99**64) / 3, abs=0.005)
    assert found["ntp"]["goodput"] == pytest.approx(1 - (1 - 0.99**4) / 3, abs=0.001)
    assert found["ntp"]["throughput_loss"] == 0 and found["ntp"]["checkpoint_interval_s"] is None


def test_a_trace_is_replayed_as_worked_out_by_hand(cli, simulated, tmp_path):
    """Of 10 days, node a lacks a GPU for 4, and is out whole for 1 of those. Node b's fault has no length."""
    path = trace(tmp_path, ("a", "GPU", 1, 5), ("a", "Fan", 2, 3), ("b", "NIC", 10, 10))
    job = ["--gpus", 16, "--tp", 8, "--trace", path]
    found = simulated(*job, *FREE, "--spares", 0)
    losses = [found[policy]["throughput_loss"] for policy in ("restart", "drop-replica", "ntp", "ntp-power")]
    assert losses == pytest.approx([0.4, 0.2, (3 / 8 + 1) / 20, (3 * (1 - 7 / 8 * 1.3 ** (1 / 3)) + 1) / 20])
    assert simulated(*job, "--replica-batch", 4)["ntp"]["throughput_loss"] == pytest.approx((3 / 8 + 0.5) / 10)
    # It saves every 10 hours. The faults come after 24, 19 and 187 hours of work, and the first two take 5 to restart.
    timed = ["--restart", "5h", "--checkpoint-interval", "9h", "--checkpoint-stall", "1h"]
    shares = simulated(*job, *timed, "--spares", 8)["restart"]["shares"]
    hours = {cause: 360 * share for cause, share in shares.items() if share}
    assert hours == pytest.approx(
        {"productive": 189, "recovery": 10, "repeated_work": 4 + 9 + 7, "checkpoint_stalls": 21, "spares": 120}
    )
    larger = simulated("--gpus", 1600, "--tp", 8, "--trace", path, "--trace-nodes", 4)
    assert larger["failed_fraction"] == pytest.approx((3 + 8) / 10 / 32)
    ended = cli("goodput", "--gpus", 64, "--tp", 8, "--trace", path, "--out", "plot.html")
    assert cli("goodput", "--gpus", 64, "--tp", 8, "--trace", path, "--out", "plot.html") == ended
    assert "give --trace-nodes" in ended.err and "Predicted losses" in (tmp_path / "plot.html").read_text()
    assert read_trace(trace(tmp_path, (7, " gpu ", 1))) == [("7", 86400, math.inf, True)]


def test_a_plans_reduced_degree_costs_whole_heads_and_its_memory(cli, simulated, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.cost.gpu.roofline.SPEED_SPREAD", 0)  # The slowest of 56 ranks is not that of 64.
    plan = {"model": str(LLAMA), "world_size": 64, "seq_len": 4096, "global_batch": 8000, "micro_batches": 250}
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"default": {"tp": 8}}))
    path = trace(tmp_path, ("a", "GPU", 0, 10))
    job = ["--plan", "plan.json", "--hardware", "h100-sxm", "--trace", path]
    (tmp_path / "seven.json").write_text(json.dumps(plan | {"world_size": 56, "default": {"tp": 7}}))
    eight_s, seven_s = (
        json.loads(cli("predict", "--plan", name, *job[2:4], "--node-size", size, "--json").out)["step_time_s"]
        for name, size in (("plan.json", 8), ("seven.json", 7))
    )
    # One of 8 replicas is damaged throughout, and sheds whole sequences of its 1,000.
    assert simulated(*job)["ntp"]["throughput_loss"] == pytest.approx((1 - int(1000 * eight_s / seven_s) / 1000) / 8)
    peak = json.loads(cli("predict", *job[:4], "--json").out)["peak_memory_bytes"]
    assert simulated(*job, "--memory-limit", f"{peak}B")["ntp"]["throughput_loss"] < 1 / 32, "it saves memory, to fit"
    frugal = {"default": {"tp": 8, "recompute": True}, "zero": 1, "micro_batches": 1000}
    (tmp_path / "plan.json").write_text(json.dumps(plan | frugal))
    peak = json.loads(cli("predict", *job[:4], "--json").out)["peak_memory_bytes"]
    tight = [*job[:4], "--mtbf", "2d", "--memory-limit", f"{peak + 10**6}B"]
    assert "so such a replica is dropped" in cli("goodput", *tight).err
    found = simulated(*tight)
    assert found["ntp"] == found["drop-replica"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--gpus", 2**18], "Use 1 to 131,072"),
        (["--tp", 0], "--tp is 0"),
        (["--replica-gpus", 24], "do not divide"),
        (["--failed-fraction", 5], "as 0.001 for 0.1%"),
        (["--failed-fraction", "nan"], "--failed-fraction is nan"),
        (["--failed-fraction", 0.1, "--mtbf", "1h"], "Give one"),
        (["--mtbf", "0.01s"], "the limit is 500,000"),
        (["--plan", "plan.json"], "--plan needs --hardware"),
        (["--trace", LLAMA], "must hold a JSON list"),
    ],
)
def test_bad_input_is_refused(refused, options, cause):
    assert cause in refused("goodput", "--gpus", 64, "--tp", 8, *options)


def test_a_bad_event_is_named(refused, tmp_path):
    job = ["goodput", "--gpus", 64, "--tp", 8, "--trace"]
    assert "event 1 has the event_time '2'" in refused(*job, trace(tmp_path, ("a", "GPU", 1, "2")))
    assert "which has none then" in refused(*job, trace(tmp_path, ("a", "GPU", 2, 1)))


@needs_public_data
def test_the_published_trace(simulated):
    found = simulated("--gpus", 3200, "--tp", 8, "--trace", DATA / "fault-trace/fault_trace.json", "--trace-nodes", 400)
    # Its faults last 3,232.4 node-days in all, and two of them overlap another.
    assert found["faults"] == 584
    assert found["drop-replica"]["throughput_loss"] == pytest.approx(3232.4 / 400 / 349, rel=0.01)
