"""with_plan as people launch it: by torchrun, by accelerate, and by Ray Train."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.study.record import Study
from tests.trainer.inside.jobs import save_model
from trainer import load_plan

ROOT = Path(__file__).parents[3]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
SCRIPT = """
import json, sys
from tests.trainer.inside.jobs import figures, make_trainer, stock_class
from trainer import with_plan

kind, steps, resumed = sys.argv[1], int(sys.argv[2]), sys.argv[3:] == ["resume"]
options = {"save_strategy": "steps", "save_steps": 2, "max_steps": steps, "lr_scheduler_type": "constant"}
options["lora"] = {"target_modules": "all-linear"} if kind == "GRPO" else None
trainer = make_trainer(with_plan(stock_class(kind), trials=2), kind, "base", "out", **options)
trainer.train(resumed)
if trainer.is_world_process_zero():
    json.dump([line["loss"] for line in figures(trainer) if "loss" in line], open("losses.json", "w"))
"""
ON_RAY = """
import json, os, ray, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

def job(folder):
    from tests.trainer.inside.jobs import figures, make_trainer, stock_class
    from trainer import Plan, Trainer, with_plan

    base, plan, found = f"{folder['path']}/base", Plan(world_size=2, default={"tp": 2}), {}
    for name, made in {"stock": stock_class("SFT"), "ours": with_plan(stock_class("SFT"), plan)}.items():
        (trainer := make_trainer(made, "SFT", base, f"{folder['path']}/{name}")).train()
        found[name] = [line["loss"] for line in figures(trainer)[:-1]]
    with Trainer(base, plan) as own:
        found["own"] = [own.step({"input_ids": torch.arange(16).view(2, 8)}).loss for _ in range(2)]
    if ray.train.get_context().get_world_rank() == 0:
        json.dump(found, open(f"{folder['path']}/losses.json", "w"))

ray.init(num_cpus=3, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
scaling, run = ScalingConfig(num_workers=2), RunConfig(storage_path=os.getcwd())
TorchTrainer(job, train_loop_config={"path": os.getcwd()}, scaling_config=scaling, run_config=run).fit()
"""


@pytest.fixture
def launch(tmp_path):
    def run(script, launcher, *words):
        (tmp_path / "script.py").write_text(script)
        env = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        command = [sys.executable, *launcher.split(), "script.py", *words]
        ended = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=900)
        assert ended.returncode == 0, ended.stderr[-5000:]
        return json.loads((tmp_path / "losses.json").read_text()), ended.stderr

    save_model(tmp_path / "base")
    return run


@pytest.mark.slow
def test_with_no_plan_it_tunes_one_and_a_resumed_job_does_not(launch, tmp_path):
    first, said = launch(SCRIPT, TORCHRUN, "DPO", "2")
    plan, trials = load_plan(tmp_path / "out/plan.json"), len(Study(tmp_path / "out").trials())
    assert plan.measured and plan.world_size == 2 and trials and "autotune dashboard out" in said
    assert 400 < plan.batch_tokens < 700  # A step has 8 pairs, whose 4 texts have 16 letters on average.
    assert not list((tmp_path / "out").rglob("*.jsonl"))
    again, said = launch(SCRIPT, TORCHRUN, "DPO", "3", "resume")
    assert again[:2] == first and len(again) == 3 and "Tuning" not in said


@pytest.mark.slow
def test_accelerate_launches_it_and_prompts_stand_in_for_completions(launch, tmp_path):
    losses, _ = launch(SCRIPT, "-m accelerate.commands.launch --cpu --num_processes 1", "GRPO", "2")
    assert len(losses) == 2 and load_plan(tmp_path / "out/plan.json").lora.rank == 3


@pytest.mark.slow
def test_both_trainers_run_inside_ray_train(launch):
    losses, _ = launch(ON_RAY, "")
    assert losses["ours"] == pytest.approx(losses["stock"], rel=1e-4) and losses["own"][1] < losses["own"][0]
