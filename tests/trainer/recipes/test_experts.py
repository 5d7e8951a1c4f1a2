"""LoRA on experts against peft in one process, and the routing bias against the rule of DeepSeek-V3."""

import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import random_batch
from tests.todays import make_todays, plan_for, with_splits
from tests.trainer.api.test_own_loop import one_process
from tests.trainer.reference import TOLERANCE, assert_close, assert_same_state, sgd, stock_step
from trainer import InputError, Plan, Trainer
from trainer.models.describe import describe
from trainer.models.finding import find_model
from trainer.models.lora.experts import rank_and_targets
from trainer.plan import Lora

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
OPTIONS = {
    "glm4-moe": {"target_modules": USUAL},
    "qwen3_moe": {"target_modules": USUAL},
    "qwen3.5-moe": {"target_modules": USUAL, "target_parameters": FUSED},
    "gpt-oss": {"target_modules": ["q_proj"], "target_parameters": FUSED},
    "mixtral": {"target_modules": [], "target_parameters": FUSED[:1]},
    "nemotron-h": {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    "gemma4-moe": {"target_modules": USUAL, "target_parameters": FUSED[1:]},
}


def like_peft(worker, cases):
    for case in cases:
        rng, base = random.Random(f"{case} {worker.world_size}"), make_todays(case, output_router_logits=False)
        shape = describe(base)
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **OPTIONS[case]))
        for stages in (1, 1, 2)[: 2 + (worker.world_size > 1)]:
            plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            reference = one_process(model, worker.device)
            trained = {name: weight for name, weight in reference.named_parameters() if weight.requires_grad}
            optimizer = sgd(trained.values())
            with Trainer(model, plan, sgd, precision="fp32") as trainer:
                for padded in (False, True):
                    batch, start = random_batch(rng, 5, 11, padded), trainer.full_state_dict()
                    result = trainer.step(batch)
                    if not (end := trainer.full_state_dict()):
                        continue
                    loss = reference(**{k: v.to(worker.device) for k, v in batch.items()}, use_cache=False).loss
                    expected = stock_step(reference, optimizer, loss)
                    assert (result.loss, result.grad_norm) == pytest.approx(
                        (expected.loss, expected.grad_norm), rel=TOLERANCE
                    )
                    moved = reference.state_dict()  # peft's forward changes the order of its keys.
                    assert_same_state(end, {name: moved[name] for name in model.state_dict()})
                    for name, weight in trained.items():  # An update is in proportion to the gradients.
                        assert_close(end[name] - start[name], weight.detach().cpu() - start[name], name, floor=1e-2)
            worker.report()


@pytest.mark.parametrize(
    ("world_size", "cases"), [(1, ["glm4-moe"]), (2, list(OPTIONS)[::2]), (3, list(OPTIONS)[1::2])]
)
def test_adapters_on_experts_train_as_pefts_do(on_ranks, world_size, cases):
    on_ranks(world_size, like_peft, cases)


def test_targets_reach_experts_only_when_named_and_a_fused_matrix_needs_both_halves(tmp_path):
    make_todays("mixtral").save_pretrained(tmp_path)

    def ranks(*targets):
        adapters = find_model(tmp_path, lora=Lora(rank=2, targets=list(targets) or None)).shape.adapters
        return {p.name.split(".")[-2]: p.shape[-2] for p in adapters if "experts" in p.name and p.name.endswith("A")}

    assert ranks() == ranks("all-linear") == {}
    assert ranks(*USUAL) == ranks("w1", "w2", "w3") == {"gate_up_proj_lora": 4, "down_proj_lora": 2}
    assert ranks("gate_up_proj") == {"gate_up_proj_lora": 2}
    with pytest.raises(InputError, match="cannot target up_proj alone"):
        ranks("up_proj", "down_proj")


def note_choices(chosen, key, _, args):
    chosen[key] = args[1]


def biased(worker, case):
    rng, rate = random.Random(f"{case} {worker.world_size}"), 0.05
    shape = describe(model := make_todays(case))
    for stages in (1, 1, 2):
        plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
        print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
        reference, chosen = one_process(model, worker.device), {}
        reference.config.output_router_logits, optimizer = False, sgd(reference.parameters())
        routed = [module for module in reference.modules() if hasattr(module, "experts")]
        for module in routed:
            module.experts.register_forward_pre_hook(partial(note_choices, chosen, module))
        with Trainer(model, plan, sgd, precision="fp32", router_bias_rate=rate) as trainer:
            for padded in (False, True, False):
                batch = random_batch(rng, 6, 11, padded)
                loss = reference(**{k: v.to(worker.device) for k, v in batch.items()}, use_cache=False).loss
                assert trainer.step(batch).loss == pytest.approx(stock_step(reference, optimizer, loss).loss, rel=1e-4)
                trainer.evaluate(batch)
                real = batch.get("attention_mask", torch.ones(6, 11)).flatten().bool()
                for module in routed:
                    bias = module.gate.e_score_correction_bias
                    loads = chosen[module][real].flatten().bincount(minlength=len(bias)).float()
                    bias += rate * (loads.mean() - loads).sign()
            assert_same_state(trainer.full_state_dict(), {} if worker.rank else reference.state_dict())
        worker.report()


@pytest.mark.parametrize(("world_size", "case"), [(2, "deepseek-v3"), (3, "glm4-moe"), (4, "nemotron-h")])
def test_the_routing_bias_moves_against_the_whole_batchs_load(on_ranks, world_size, case):
    on_ranks(world_size, biased, case)


def without_a_bias(worker):
    with pytest.raises(InputError, match="knows of none in mixtral"):
        Trainer(make_todays("mixtral"), Plan(world_size=1), router_bias_rate=1e-3)


def test_a_family_without_a_routing_bias_is_refused(on_ranks):
    on_ranks(1, without_a_bias)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ({"q_proj": 4, "gate_up_proj_lora": 8}, (4, ["gate_proj", "q_proj", "up_proj"])),
        ({"q_proj": 4, "gate_up_proj_lora": 4}, (4, ["gate_up_proj", "q_proj"])),
        ({"gate_up_proj_lora": 8}, (8, ["gate_up_proj"])),
        ({"q_proj": 4, "v_proj": 16}, (16, ["q_proj", "v_proj"])),
    ],
)
def test_loras_settings_are_told_from_its_adapters(ranks, expected):
    assert rank_and_targets({f"layers.0.{name}.lora_A": (rank, 32) for name, rank in ranks.items()}) == expected
