"""with_plan on the CUDA and NCCL branch. torch's own checks refuse any operation that mixes devices."""

import os
import subprocess
import sys

import pytest
import torch

from tests.null_gpu.device import null_gpu
from tests.trainer.inside.jobs import make_trainer, save_model, stock_class
from trainer import Plan, with_plan
from trainer.inside.forward import Offer


def alike_in_shape(offer, rows, reference):
    """The null GPU cannot compare values."""
    return (offer.reference, offer.rows["input_ids"].shape) == (reference, rows["input_ids"].shape)


@torch.no_grad()
def one_forward(trainer, prompts, *_):
    """Generation would wait for ever for a value that says it is done."""
    trainer.model(input_ids=torch.ones(2, 3, dtype=int, device="cuda"))
    return [[65, 66, 257]] * len(prompts), None, None


@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO", "KTO", "GRPO"])
@pytest.mark.parametrize("lora", [None, {"target_modules": "all-linear"}])
def test_a_job_trains_evaluates_saves_and_resumes(tmp_path, monkeypatch, kind, lora):
    monkeypatch.setattr(Offer, "serves", alike_in_shape)
    monkeypatch.setattr(stock_class("GRPO"), "_generate_single_turn", one_forward)
    if kind == "KTO":  # It would find neither a good answer nor a bad one.
        monkeypatch.setattr(torch, "nonzero", lambda marks, **_: torch.zeros(1, 1, dtype=int, device=marks.device))
    model, plan = save_model(tmp_path / "base", hidden_size=48), Plan(world_size=1, compile=False)
    options = {"bf16": True, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    options |= {} if kind == "Trainer" else {"model_init_kwargs": {"use_kernels": False}}  # Those are on the Hub.
    options |= {"loss_type": "sapo"} if kind == "GRPO" else {}  # The figures of the others need values.
    with null_gpu():
        for steps in (1, 2):
            made = with_plan(stock_class(kind), plan)
            trainer = make_trainer(made, kind, model, tmp_path / "out", lora, max_steps=steps, **options)
            trainer.train(steps > 1)
        assert trainer.state.global_step == 2 and trainer.args.device.type == "cuda"
        assert {each.device for each in trainer.model.parameters()} == {torch.device("cpu")}


ON_RAY = """
import os, ray, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

def job(folder):
    import torch.distributed as dist
    from tests.cuda.test_with_plan import Offer, alike_in_shape, make_trainer, stock_class
    from tests.null_gpu.device import counts, gather_alike
    from trainer import Plan, Trainer, with_plan

    Offer.serves, dist.all_gather_object = alike_in_shape, gather_alike
    base, plan = f"{folder['path']}/base", Plan(world_size=1, compile=False)
    made, options = with_plan(stock_class("SFT"), plan), {"bf16": True, "model_init_kwargs": {"use_kernels": False}}
    (trainer := make_trainer(made, "SFT", base, f"{folder['path']}/out", **options)).train()
    before = counts()["matmul"]
    with Trainer(base, plan) as own:
        own.step({"input_ids": torch.arange(16).view(2, 8)})
    found = dist.get_backend(), trainer.args.device.type, trainer.state.global_step, counts()["matmul"] > before > 0
    open(f"{folder['path']}/found", "w").write(repr(found))

ray.init(num_cpus=2, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
scaling, run = ScalingConfig(num_workers=1, use_gpu=True), RunConfig(storage_path=os.getcwd())
TorchTrainer(job, train_loop_config={"path": os.getcwd()}, scaling_config=scaling, run_config=run).fit()
"""


def test_both_trainers_run_on_the_process_group_that_ray_train_makes(tmp_path):
    save_model(tmp_path / "base", hidden_size=48)
    (tmp_path / "script.py").write_text(ON_RAY)
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ended = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-5000:].decode()
    assert (tmp_path / "found").read_text() == "('nccl', 'cuda', 3, True)"
