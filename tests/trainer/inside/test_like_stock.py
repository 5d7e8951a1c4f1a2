"""A script with with_plan, against the same script under DDP on the same ranks."""

import random
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks.post_training.turns import as_launched
from tests.todays import plan_for, with_splits
from tests.trainer.inside.jobs import (
    KINDS,
    assert_same_job,
    figures,
    make_trainer,
    save_model,
    stock_class,
)
from trainer import Plan, with_plan
from trainer.models.finding import find_model

ALL_LINEAR = {"target_modules": "all-linear"}


def random_plan(rng, worker, model, stages=1):
    shape = find_model(model).shape
    plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
    print(plan.model_dump_json(exclude_none=True), flush=True)
    return plan


def same_completions(stock):
    """Sampling could turn a rounding error into another token, so the second run gets the first one's."""
    made = []

    class Sampling(stock):
        def _generate_single_turn(self, *args):
            own = super()._generate_single_turn(*args)
            if not hasattr(self, "plan"):
                made.append(own)
            return made.pop(0) if hasattr(self, "plan") else own

    return Sampling


def compare(worker, kind, model, out, plan, stock=None, extra=dict, **options):
    stock, pair = stock or stock_class(kind), []
    stock = same_completions(stock) if kind == "GRPO" else stock
    for made in (stock, with_plan(stock, plan)):
        pair.append(make_trainer(made, kind, model, out, extra=extra(), **options))
        pair[-1].train()
        worker.report()
    assert_same_job(*pair[::-1])
    return pair[1]


def under_random_plans(worker, kind, model, out):
    as_launched(worker)
    rng, options = random.Random(f"{kind} {worker.world_size}"), {"beta": 0.1} if kind == "GRPO" else {}
    for stages, lora in zip(rng.sample([1, 2], 2), (None, ALL_LINEAR), strict=True):
        plan = random_plan(rng, worker, model, stages)
        compare(worker, kind, model, out, plan, lora=lora, eval_strategy="steps", eval_steps=2, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "world_size", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_random_plans_log_and_train_as_the_stock_trainer_does(on_ranks, tmp_path, kind, world_size):
    model = save_model(tmp_path / "base", {2: "llama", 3: "gemma2", 4: "qwen3"}[world_size])
    on_ranks(world_size, under_random_plans, kind, model, tmp_path / "out")


SETTINGS = {
    "Trainer": [
        {"average_tokens_across_devices": False, "optim": "sgd", "max_grad_norm": -1},
        {"max_steps": -1, "num_train_epochs": 2, "rows": 11, "lr_scheduler_type": "cosine", "eval_on_start": True},
    ],
    "SFT": [
        {"loss_type": "dft", "lora": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}},
        {"packing": True, "max_length": 64},
        {"padding_free": True, "max_length": None},
    ],
    "DPO": [
        {"loss_type": ["ipo", "sft"], "use_weighting": True, "precompute_ref_log_probs": True},
        {"lora": {"init_lora_weights": False, "modules_to_save": ["norm"], "trainable_token_indices": [64, 65]}},
    ],
    "KTO": [{"loss_type": "apo_zero_unpaired"}, {"precompute_ref_log_probs": True, "lora": ALL_LINEAR}],
    "GRPO": [{"temperature": 0.7, "num_iterations": 2, "top_entropy_quantile": 0.5, "loss_type": "grpo"}],
}


def with_settings(worker, kind, model, out):
    as_launched(worker)
    plan = Plan(world_size=2, default={"tp": 2}, zero=1)  # With one micro-batch, the loss is made inside the forward.
    for options in SETTINGS[kind]:
        print(options, flush=True)
        compare(worker, kind, model, out, plan, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_settings_keep_their_meaning(on_ranks, tmp_path, kind):
    on_ranks(2, with_settings, kind, save_model(tmp_path / "base"), tmp_path / "out")


def with_own_code(worker, model, out):
    as_launched(worker)

    class Squared(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)[0] ** 2

    def own_optimizer():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
        optimizer = torch.optim.Adagrad(loaded.model.layers.parameters(), 1e-2, initial_accumulator_value=0.1)
        return {"model": loaded, "optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}

    def trained_adapter():
        torch.manual_seed(0)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
        return {"model": get_peft_model(loaded, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))}

    rng = random.Random(0)
    compare(worker, "Trainer", model, out, random_plan(rng, worker, model, 2), Squared)
    unscaled = type("Unscaled", (transformers.Trainer,), {"loss_is_scaled_for_ga": False})
    compare(worker, "Trainer", model, out, random_plan(rng, worker, model), unscaled)
    with patch.object(transformers.Trainer, "compute_loss", Squared.compute_loss):
        compare(worker, "Trainer", model, out, random_plan(rng, worker, model))
    compare(worker, "SFT", model, out, random_plan(rng, worker, model), extra=own_optimizer, max_grad_norm=0)
    ours = compare(worker, "DPO", model, out, random_plan(rng, worker, model), extra=trained_adapter)
    assert isinstance(ours.model, PeftModel) and "ref" in ours.model.peft_config


def test_a_scripts_own_loss_optimizer_and_adapter(on_ranks, tmp_path):
    on_ranks(2, with_own_code, save_model(tmp_path / "base"), tmp_path / "out")


def one_batch(worker, models, out):
    as_launched(worker)
    for kind, model, lora in models:
        plan = Plan(world_size=1, micro_batches=2)
        compare(worker, kind, model, out, plan, gradient_accumulation_steps=1, per_device_train_batch_size=4, lora=lora)


def test_experts_have_the_auxiliary_loss_of_one_batch_and_a_model_with_no_table_has_figures(on_ranks, tmp_path):
    moe = save_model(tmp_path / "moe", "qwen3_moe", output_router_logits=False, router_aux_loss_coef=0.1)
    sizes = {"vocab_size": 263, "hidden_size": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 256, "eos_token_id": 257}
    other = save_model(tmp_path / "bloom")
    transformers.BloomForCausalLM(transformers.BloomConfig(**sizes)).save_pretrained(other)
    experts = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
    on_ranks(1, one_batch, [("SFT", moe, None), ("DPO", moe, experts), ("DPO", other, None)], tmp_path / "out")


def learning(worker, model, out):
    as_launched(worker)
    made = with_plan(stock_class("GRPO"), Plan(world_size=2, default={"tp": 2}))
    options = {"per_device_train_batch_size": 16, "num_generations": 8, "gradient_accumulation_steps": 1}
    trainer = make_trainer(made, "GRPO", model, out, max_steps=25, learning_rate=1e-2, **options)
    trainer.train()
    return [line["reward"] for line in figures(trainer)[:-1]]


def test_grpo_generates_from_the_trained_weights_so_its_reward_rises(on_ranks, tmp_path):
    rewards = on_ranks(2, learning, save_model(tmp_path / "base"), tmp_path / "out")[0]
    assert sum(rewards[-3:]) > 3 * sum(rewards[:3]), rewards
