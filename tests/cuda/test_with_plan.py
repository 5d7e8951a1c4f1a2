"""with_plan on the CUDA and NCCL branch. torch's own checks refuse any operation that mixes devices."""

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
