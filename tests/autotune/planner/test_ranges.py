"""The ranges of predictions, and a profile of one card in place of a known GPU's tables."""

import json
from pathlib import Path

import numpy as np
import pytest

from autotune.cost.ranges import DENSE, ROUTED
from benchmarks.cost.steps import compared
from benchmarks.report import MODELS
from tests.public import needs_public_data
from tests.tiny import write_config


def predicted(cli, hardware, *options, **plan):
    Path("p.json").write_text(json.dumps({"seq_len": 64, "global_batch": 32} | plan))
    ended = cli("predict", "--plan", "p.json", "--hardware", hardware, *options)
    assert ended.status == 0, ended.err
    return json.loads(ended.out) if "--json" in options else " ".join(ended.out.split())


@pytest.mark.parametrize(("family", "ranges"), [("llama", DENSE), ("mixtral", ROUTED)])
def test_time_days_and_memory_each_have_a_range_and_its_source(cli, tmp_path, family, ranges):
    job = {"model": str(write_config(tmp_path / "tiny.json", family)), "world_size": 8}
    found = predicted(cli, "b200", "--tokens", "1e12", "--json", **job)
    assert found["step_time_range_s"] == pytest.approx(np.multiply(ranges.time, found["step_time_s"]))
    assert found["days_range"] == pytest.approx(np.multiply(ranges.time, found["days"]))
    assert found["peak_memory_range_bytes"] == pytest.approx(np.multiply(ranges.memory, found["peak_memory_bytes"]))
    words = predicted(cli, "b200", "--tokens", "1e12", **job)
    assert ranges.words in words and "days, in a range of" in words and "peak's range is" in words


@needs_public_data
def test_the_range_holds_nine_in_ten_of_the_published_steps():
    rows = compared()
    assert len(rows) == 44 and rows.groupby("routed")["in_range"].mean().min() >= 0.9
    assert rows.query("table == 'megatron_b200'")["error"].abs().median() <= 0.08


def test_short_virtual_stages_hide_less_of_their_offloading(cli):
    def step_s(rounds):
        stages = [{"ranks": [n % 2], "layers": 16 // rounds} for n in range(2 * rounds)]
        plan = {"model": str(MODELS / "llama-8b.json"), "world_size": 2, "seq_len": 2048, "global_batch": 64}
        plan |= {"micro_batches": 64, "stages": stages, "lora": {"rank": 16}, "offload": ["weights"]}
        return predicted(cli, "rtx4090", "--json", **plan)["step_time_s"]

    assert step_s(16) > 1.05 * step_s(2)


def test_a_profile_of_one_card_prices_shards_on_many(cli, tmp_path):
    model = str(write_config(tmp_path / "tiny.json"))
    assert cli("profile", "--model", model, "--nproc", 1, "--seq-len", 64, "--out", "one.json").status == 0
    profile = json.loads(Path("one.json").read_text())
    profile["hardware"]["devices"][0]["name"] = "NVIDIA H100 80GB HBM3"

    def step_s(factor):
        timed = [each for each in profile["blocks"] if not each["recompute"]]
        blocks = [each | {key: factor * each[key] for key in ("forward_s", "backward_s")} for each in timed]
        blocks += [each for each in profile["blocks"] if each["recompute"]]
        Path("card.json").write_text(json.dumps(profile | {"blocks": blocks}))
        return predicted(cli, "card.json", "--json", model=model, world_size=16, default={"tp": 2})["step_time_s"]

    assert step_s(2000) == pytest.approx(2 * step_s(1000), rel=0.02), "the card's own times set the compute"
