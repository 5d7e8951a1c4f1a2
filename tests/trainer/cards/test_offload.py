"""Offloading changes where state lies, and no result."""

import random
import threading

import pytest

from profiles.memory import step_peak_bytes
from tests.tiny import make_model, random_batch
from tests.trainer.cards.plans import KINDS, offloading_plans
from tests.trainer.reference import adamw, assert_same_state, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, Trainer
from trainer.checkpoint import save
from trainer.layout.resolving import as_plan, resolve
from trainer.models.describe import describe
from trainer.state import activations


def random_cases(worker, families):
    activations.LEAST_BYTES = 1
    for case, family in enumerate(families):
        rng, tied = random.Random(f"{family} {worker.world_size}"), case % 2 == 0
        model = make_model(family, case, tie_word_embeddings=tied)
        for number, plan in enumerate(offloading_plans(rng, worker.world_size, tied)):
            print(f"{family}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            batches = [random_batch(rng, 6, 11, padded) for padded in (False, True, False)]
            native = worker.device.type == "cuda" or number % 2 == 1
            assert_trains_like_one_process(worker, model, plan, batches, rng.choice([sgd, adamw]), 0.01, native)


@pytest.mark.parametrize(
    ("world_size", "families"), [(1, ["llama", "mixtral"]), (2, ["gpt2", "qwen3_moe"]), (3, ["qwen3", "gemma2"])]
)
def test_random_plans_with_offload(on_ranks, world_size, families):
    on_ranks(world_size, random_cases, families)


def moving_checkpoint(worker, folder, precision):
    rng, model = random.Random(0), make_model("llama")
    plans = [*offloading_plans(rng, 2, False), Plan(world_size=2)]
    batches = [random_batch(rng, 6, 11) for _ in plans]
    with Trainer(model, plans[0], adamw, precision=precision) as unbroken:
        losses = [unbroken.step(batch).loss for batch in batches]
        expected = unbroken.full_state_dict()
    for plan, batch, loss in zip(plans, batches, losses, strict=True):
        with Trainer(model, plan, adamw, precision=precision) as trainer:
            trainer.load_checkpoint(folder)
            assert trainer.step(batch).loss == pytest.approx(loss, rel=1e-4 if precision == "fp32" else 1e-2)
            trainer.save_checkpoint(folder)
            found = trainer.full_state_dict()
    if precision == "fp32":
        assert_same_state(found, expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_checkpoint_moves_between_plans(on_ranks, tmp_path, precision):
    on_ranks(2, moving_checkpoint, tmp_path, precision)


def slow_save(worker, folder):
    model, batch, write = make_model("llama"), random_batch(random.Random(0), 2, 11), save.save_file
    stepped = threading.Event()
    save.save_file = lambda *args: (stepped.wait(1), write(*args))[1]
    plan = Plan(world_size=1, offload=["optimizer"])
    with Trainer(model, plan, adamw) as trainer:
        trainer.step(batch)
        expected = {name: weight.clone() for name, weight in trainer.full_state_dict().items()}
        trainer.save_checkpoint(folder)
        trainer.step(batch)
        stepped.set()
    with Trainer(model, plan, adamw) as trainer:
        trainer.load_checkpoint(folder)
        assert_same_state(trainer.full_state_dict(), expected)


def test_a_step_does_not_change_what_a_save_is_writing(on_ranks, tmp_path):
    on_ranks(1, slow_save, tmp_path)


def peaks(worker, rows, plans):
    model, found = make_model("mistral", num_hidden_layers=12, hidden_size=64, intermediate_size=256), []
    batch = random_batch(random.Random(0), rows, 32)
    for fields in plans:
        with Trainer(model, Plan(world_size=1, **fields)) as trainer:
            trainer.step(batch)
            found.append(step_peak_bytes(2**40, trainer._engine, lambda trainer=trainer: trainer.step(batch)))
    return found


@pytest.mark.parametrize("device_type", ["cpu"])
def test_each_kind_leaves_the_device(on_ranks):
    ((plain, optimizer, weights, everything),) = on_ranks(1, peaks, 1, [{"offload": KINDS[:n]} for n in range(4)])
    state = 16 * describe(make_model("mistral", num_hidden_layers=12, hidden_size=64, intermediate_size=256)).elements
    assert plain - optimizer > 0.65 * state and optimizer - weights > 0.15 * state and everything < 0.15 * plain
    ((plain, offloaded),) = on_ranks(1, peaks, 32, [{}, {"offload": ["activations"]}])
    assert offloaded - state < 0.25 * (plain - state)


def test_the_plan_says_it_for_all_blocks_or_for_each():
    shape = describe(make_model("llama", tie_word_embeddings=True))
    plan = Plan(world_size=2, offload=["activations", "weights"], blocks={"layers.0.mlp": {"offload": []}})
    layout = resolve(plan.model_copy(update={"state_shares": [1.0, 3.0]}), shape)
    assert layout.having("offload") == {
        **dict.fromkeys(("layers.0.attn", "layers.1.attn", "layers.1.mlp"), ("weights", "activations")),
        **dict.fromkeys(("embed", "head"), ("weights",)),
    }
    assert resolve(as_plan(layout), shape) == layout
    small, large = (sum(map(len, spans)) for spans in layout.owners("model.embed_tokens.weight"))
    assert large == pytest.approx(3 * small, abs=3)
    with pytest.raises(InputError, match="different groups, zero or offload"):
        resolve(Plan(world_size=2, blocks={"embed": {"offload": ["weights"]}, "head": {"tp": 1}}), shape)
