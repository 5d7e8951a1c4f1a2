import json

import pytest
import torch

from profiles.format import load_profile
from tests.tiny import write_config
from trainer import load_plan


def test_profile_tune_and_train(cli, device_type, monkeypatch, tmp_path):
    if device_type == "cpu":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    job = ["--model", write_config(tmp_path / "tiny.json", "qwen3"), "--seq-len", 16]
    ended = cli("profile", *job, "--out", "profile.json")
    assert ended.status == 0 and "layers.0.mlp" in ended.out
    assert cli("run", *job, "--profile", "profile.json", "--trials", 3).status == 0
    assert load_profile(tmp_path / "runs/tune-tiny/profile.json") == load_profile(tmp_path / "profile.json")
    assert load_plan("runs/tune-tiny/plan.json").tuned_on.precision == {"cpu": "fp32", "cuda": "bf16"}[device_type]
    measured = load_plan("runs/tune-tiny/plan.json").measured
    assert (measured.throttled is not None) == (device_type == "cuda") and measured.breakdown_s["mlp"]["compute"] > 0
    assert cli("train", "--plan", "runs/tune-tiny/plan.json", "--steps", 2).status == 0
    last = json.loads((tmp_path / "runs/train-tiny/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["loss"]) == (2, pytest.approx(4.9, abs=0.2))  # ln 131, on random tokens.
