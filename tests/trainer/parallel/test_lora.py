"""LoRA against peft in one process."""

import random
from functools import partial

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from tests.tiny import SPECIAL, make_model, random_batch
from tests.trainer.api.test_own_loop import one_process, plans
from tests.trainer.reference import (
    TOLERANCE,
    adamw,
    assert_same_state,
    assert_shards_match,
    from_first_rank,
    sgd,
    snapshot,
    stock_step,
)
from trainer import InputError, Plan, Trainer
from trainer.models.finding import find_model
from trainer.models.lora.from_peft import from_peft

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# By family, with whether its embeddings are tied.
CASES = {
    "llama": (True, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 1}}),
    "qwen3": (False, {"modules_to_save": ["q_norm", "input_layernorm", "embed_tokens", "lm_head"]}),
    "qwen2": (True, {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "bias": "all"}),
    "gemma2": (True, {"modules_to_save": ["post_feedforward_layernorm", "model.norm", "lm_head"]}),
    "olmo2": (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "gpt2": (True, {"fan_in_fan_out": True, "bias": "lora_only"}),
    "mixtral": (False, {"target_modules": ATTENTION}),
    "qwen3_moe": (False, {"target_modules": ATTENTION}),
}


def adapted(family, tied=False, **options):
    """B starts at random values, or A would have no gradient."""
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    model = get_peft_model(make_model(family, tie_word_embeddings=tied), config)
    with torch.no_grad():
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            param.add_(0.1 * torch.randn_like(param))
    return model


def peft_steps(model, batches, make_optimizer, device):
    """Returns each step of peft in one process, under the trainer's names, and peft's own last state."""
    reference, steps = one_process(model, device), []
    optimizer = make_optimizer([param for param in reference.parameters() if param.requires_grad])
    for batch in batches:
        loss = reference(**{k: v.to(device) for k, v in batch.items()}, use_cache=False).loss
        step = stock_step(reference, optimizer, loss)
        steps.append(snapshot(from_peft(reference), step.loss, step.grad_norm))
    return steps, {name: weight.cpu().numpy() for name, weight in reference.state_dict().items()}


def like_peft(worker, families, cases=CASES, make_optimizer=sgd):
    for family in families:
        (tied, options), rng = cases.get(family, (False, {})), random.Random(f"{family} {worker.world_size}")
        model = adapted(family, tied, **options)
        for plan in plans(rng, worker.world_size, tied):
            print(f"{family}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            batches = [random_batch(rng, 5, 11, padded) for padded in (False, True)]
            steps, state = from_first_rank(worker, partial(peft_steps, model, batches, make_optimizer, worker.device))
            with Trainer(model, plan, make_optimizer, precision="fp32") as trainer:
                for batch, expected in zip(batches, steps, strict=True):
                    result = trainer.step(batch)
                    assert result.loss == pytest.approx(expected.loss, rel=TOLERANCE)
                    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=TOLERANCE)
                    assert_shards_match(trainer, expected, worker.rank)
                whole = {name: torch.from_numpy(weight) for name, weight in state.items()}
                assert_same_state(trainer.full_state_dict(), {} if worker.rank else whole)
            worker.report()


@pytest.mark.parametrize(
    ("world_size", "families"),
    [(1, ["llama", "gpt2"]), (2, list(SPECIAL)[1::2]), (3, list(SPECIAL)[::2]), (5, ["llama", "qwen3"])],
)
def test_random_plans_train_as_peft_does(on_ranks, world_size, families):
    on_ranks(world_size, like_peft, families)


TOKENS = [130, 0, 70, *range(3, 131, 9)]  # 70 is the padding, whose embedding gets no gradient.
TOKEN_ROWS = {
    "llama": (True, {"trainable_token_indices": TOKENS}),
    "gemma2": (True, {"trainable_token_indices": TOKENS[:3]}),  # Some shards have none of these.
    "granite": (False, {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[1:]}}),
    "gpt2": (False, {"trainable_token_indices": {"lm_head": TOKENS}, "fan_in_fan_out": True}),
}


@pytest.mark.parametrize(("world_size", "optimizer"), [(3, sgd), (4, adamw)])
def test_rows_of_tokens_train_as_peft_does(on_ranks, world_size, optimizer):
    on_ranks(world_size, like_peft, list(TOKEN_ROWS), TOKEN_ROWS, optimizer)


def rows_leave_the_frozen_weights_alone(worker, source, frozen):
    rng, losses = random.Random(0), []
    batches = [random_batch(rng, 4, 9) for _ in range(3)]
    for plan in (Plan(world_size=2), Plan(world_size=2, default={"tp": 2}), Plan(world_size=2, zero=3)):
        with Trainer(source, plan, adamw, precision="bf16") as trainer:
            losses.append([trainer.step(batch).loss for batch in batches] + [trainer.evaluate(batches[0])])
            if weights := trainer.full_state_dict():
                assert torch.equal(weights["base_model.model.lm_head.weight"], frozen)
                assert not torch.equal(weights["base_model.model.lm_head.token_rows"], frozen[TOKENS])
        assert losses[-1] == pytest.approx(losses[0], rel=5e-3)


def test_rows_of_tokens_train_in_bf16(on_ranks, tmp_path):
    (base := make_model(tie_word_embeddings=True).bfloat16()).save_pretrained(tmp_path)
    source = find_model(tmp_path, lora=Plan(world_size=1, lora={"rank": 2}).lora).with_token_rows(tuple(TOKENS))
    on_ranks(2, rows_leave_the_frozen_weights_alone, source, base.lm_head.weight.detach().float())


def with_dropout(worker):
    """Under the same masks, a small step along the right gradient lowers the loss by as much as it predicts."""
    model, rng = adapted("llama", lora_dropout=0.4), random.Random(0)
    batch, rate = random_batch(rng, 4, 9), 2e-3
    for plan in plans(rng, 3, False):
        with Trainer(model, plan, lambda params: torch.optim.SGD(params, rate), None, precision="fp32") as trainer:
            without = trainer.evaluate(batch)
            assert without == pytest.approx(model.eval()(**batch).loss.item(), rel=1e-5)
            first = trainer.step(batch)
            trainer._engine.steps = 0
            fall = first.loss - trainer.step(batch).loss
            assert abs(first.loss - without) > 1e-3 and fall == pytest.approx(rate * first.grad_norm**2, rel=0.02)
        model.train()


def test_dropout_has_the_same_masks_in_the_backward(on_ranks):
    on_ranks(3, with_dropout)


def frozen_in_bf16(worker, source, folder):
    rng, losses = random.Random(0), []
    batches = [random_batch(rng, 4, 9) for _ in range(3)]
    for plan in (Plan(world_size=2, default={"tp": 2}), Plan(world_size=2, zero=3), Plan(world_size=2, zero=1)):
        with Trainer(source, plan, precision="bf16") as trainer:
            trainer.load_checkpoint(folder)
            losses.append(trainer.step(batches[trainer.steps]).loss)
            trainer.save_checkpoint(folder).result()
            state, stepped = trainer._engine.state.masters, set(trainer.optimizer.state)
            for name, (_, param) in trainer._engine.layout.params.items():
                assert (state[name] in stepped) == (state[name].grad is not None) == (".lora_" in name), name
                assert (state[name].dtype == torch.bfloat16) == (param.is_matrix and not param.trainable), name
    with Trainer(source, Plan(world_size=2), precision="bf16") as trainer:
        assert losses == pytest.approx([trainer.step(batch).loss for batch in batches], rel=5e-3)
        return {name: weight.numpy() for name, weight in trainer.full_state_dict().items()}


def test_frozen_weights_are_bf16_alone_and_resume_under_any_plan(on_ranks, tmp_path):
    (base := make_model().bfloat16()).save_pretrained(tmp_path / "base")
    source = find_model(tmp_path / "base", lora=Plan(world_size=1, lora={"rank": 2}).lora)
    weights = on_ranks(2, frozen_in_bf16, source, tmp_path / "checkpoints")[0]
    stock = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear")).state_dict()
    assert weights.keys() == stock.keys()
    assert all((weights[name] == value.float().numpy()).all() != (".lora_" in name) for name, value in stock.items())


def refusals(worker):
    def refused(model, cause, **fields):
        with pytest.raises(InputError, match=cause):
            Trainer(model, Plan(world_size=1, **fields))

    for option in ({"use_dora": True}, {"lora_bias": True}, {"trainable_token_indices": [3, 3]}):
        refused(adapted("llama", **option), next(iter(option)))
    refused(adapted("llama", target_modules=["lm_head"]), "target_modules has lm_head")
    refused(adapted("llama", target_modules=["embed_tokens"]), "target_modules has model.embed_tokens")
    refused(get_peft_model(make_model(), IA3Config()), "IA3Config")
    (two := adapted("llama")).add_adapter("other", LoraConfig())
    refused(two, r"the adapters \['default', 'other'\]")
    (merged := adapted("llama")).merge_adapter()
    refused(merged, "disabled or merged")
    refused(make_model(), "is for LoRA, but the model has no adapter", lora={"rank": 2})


def test_what_cannot_be_trained_rightly_is_refused_by_name(on_ranks):
    on_ranks(1, refusals)
