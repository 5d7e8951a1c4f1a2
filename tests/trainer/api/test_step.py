"""`Trainer` as a library: precision, start weights, refusals and clean-up."""

import json
import os
import random
import subprocess
import sys

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.tiny import SPECIAL, make_model, random_batch, write_config
from tests.trainer.reference import sgd, stock_copy
from trainer import InputError, Plan, RunError, Trainer
from trainer.comm.world import join_world

TP = Plan(world_size=2, default={"tp": 2})
BATCH = random_batch(random.Random(0), 3, 12)


def bf16_steps(worker):
    for family in SPECIAL:
        # With every expert chosen, rounding cannot change the routing.
        sizes = {"num_experts_per_tok": 5, "hidden_size": 40} if "router_aux_loss_coef" in SPECIAL[family] else {}
        bf16_step(worker, make_model(family, tie_word_embeddings=True, **sizes))


def stock_step(model, device, bf16):
    model = stock_copy(model, device)
    model.config._experts_implementation = "eager"
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        loss = model(**{key: value.to(device) for key, value in BATCH.items()}).loss
    loss.backward()
    return loss.item(), {name: param.grad.cpu() for name, param in model.named_parameters()}


def bf16_step(worker, model, **fields):
    (loss, exact), (_, autocast) = (stock_step(model, worker.device, bf16) for bf16 in (False, True))
    size = worker.world_size
    blocks = {"layers.0.*": {"recompute": True, "zero": 3}, "layers.*.attn": {"recompute": "light"}}
    plan = Plan(world_size=size, default={"tp": size}, blocks=blocks, **fields)
    with Trainer(model, plan, sgd, None, precision="bf16") as trainer:
        assert 0 < abs(trainer.step(BATCH).loss / loss - 1) < 0.01, "it must run in bf16, and be right in it"
        grads = trainer._engine.state.collect(
            {name: master.grad for name, master in trainer._engine.state.masters.items()}
        )

    def error(found):
        return max((found[name] - grad).norm() / max(grad.norm(), 0.01) for name, grad in exact.items())

    if worker.rank == 0:
        assert {grad.dtype for grad in grads.values()} == {torch.float32}
        # Under autocast, the stock OLMo 2 of this size is itself 14% off.
        assert error(grads) < max(0.05, error(autocast)), model.config.model_type


@pytest.mark.parametrize("world_size", [1, 2])
def test_bf16_compute_follows_fp32(on_ranks, world_size):
    on_ranks(world_size, bf16_steps)


class Widest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and 5000 in result.shape:
            self.elements = max(self.elements, result.numel())
        return result


def widest_vocabulary_tensor(worker):
    with Trainer(make_model(vocab_size=5000), Plan(world_size=1)) as trainer, Widest() as widest:
        trainer.step(batch := random_batch(random.Random(0), 16, 32))
        before = trainer.log_probs(batch)
        trainer.step(batch, loss=lambda log_probs: (log_probs - before).exp().mean())
    return widest.elements


def test_the_full_logits_never_exist(on_ranks):
    assert on_ranks(1, widest_vocabulary_tensor) == [5000 * 36]  # The weight. The logits would be 5000 × 512.


def start_weights(worker, config):
    found = []
    for plan, seed in [(Plan(world_size=worker.world_size), 1), (Plan(world_size=worker.world_size), 0)]:
        for blocks in ({}, {"*": {"tp": worker.world_size}}, {"*.mlp": {"tp": worker.world_size}}):
            with Trainer(config, Plan(world_size=plan.world_size, blocks=blocks), seed=seed) as trainer:
                found.append([weight.tolist() for weight in trainer.full_state_dict().values()])
    return found


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_start_weights_depend_on_the_seed_alone(on_ranks, tmp_path, family):
    config = write_config(tmp_path / "tiny.json", family)
    (alone,), (shared, *_) = on_ranks(1, start_weights, config), on_ranks(3, start_weights, config)
    assert alone == shared == [alone[0]] * 3 + [alone[3]] * 3
    assert alone[0] != alone[3]


def refusals(worker):
    model = make_model()
    with pytest.raises(InputError, match="is for 4 ranks, but this world has 2"):
        Trainer(model, Plan(world_size=4))
    with pytest.raises(InputError, match="different plans"):
        Trainer(model, Plan(world_size=2, default={"tp": worker.rank + 1}))
    with pytest.raises(InputError, match="Adafactor does not update each element"):
        Trainer(model, TP, torch.optim.Adafactor)
    with pytest.raises(InputError, match="Muon does not update each element"):
        Trainer(model, TP, lambda params: torch.optim.Muon([p for p in params if p.ndim == 2]))
    with pytest.raises(InputError, match="no language-model head"):
        Trainer(model.model, TP)
    adapted = make_model()
    adapted.model.layers[0].mlp.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.adapter\.weight"):
        Trainer(adapted, TP)
    for change, cause in [
        (lambda m: m.lm_head.register_forward_hook(print), "hook on the head"),
        (lambda m: m.model.embed_tokens.register_forward_hook(print), "hook on the embedding"),
        (lambda m: m.model.norm.weight.register_hook(print), "hook on model.norm.weight"),
        (lambda m: setattr(m, "loss_function", print), "loss_function of its own"),
    ]:
        change(changed := make_model())
        with pytest.raises(InputError, match=cause):
            Trainer(changed, TP)
    model.gradient_checkpointing_enable()

    ids = BATCH["input_ids"]
    with Trainer(model, TP) as trainer:
        for batch, cause in [
            ({"input_ids": ids + 131}, "token id"),
            ({"input_ids": ids, "labels": -ids - 1}, "labels holds the token id"),
            ({"input_ids": ids[0]}, "shape"),
            ({"input_ids": ids, "labels": ids[:, 1:]}, "labels has the shape"),
            ({"input_ids": ids.float()}, "integers"),
            ({"ids": ids}, "needs input_ids"),
        ]:
            with pytest.raises(InputError, match=cause):
                trainer.step(batch)
        assert trainer.step({"input_ids": ids, "labels": torch.full_like(ids, -100)}).loss == 0
    with pytest.raises(RunError, match="closed"):
        trainer.step(BATCH)

    model.model.norm.weight.data[0] = float("inf")
    with Trainer(model, TP) as trainer:
        with pytest.raises(RunError, match="was not applied"):
            trainer.step(BATCH)
        assert all(torch.equal(value, model.state_dict()[key]) for key, value in trainer.full_state_dict().items())


def test_bad_arguments_and_batches_are_refused(on_ranks):
    on_ranks(2, refusals)


def descriptors_after_each_trainer(worker):
    counts = []
    for _ in range(4):
        with Trainer(make_model(), TP) as trainer:
            trainer.step(BATCH)
        counts.append(psutil.Process().num_fds())
    return counts


def test_close_frees_the_process_groups(on_ranks):
    for counts in on_ranks(2, descriptors_after_each_trainer):
        assert counts[-1] <= counts[0]


SCRIPT = """
import sys, torch
from trainer import Trainer, load_plan

with Trainer(sys.argv[1], load_plan(sys.argv[2]), lambda params: torch.optim.AdamW(params, lr=1e-2)) as trainer:
    losses = [trainer.step({"input_ids": torch.arange(24).view(2, 12)}).loss for _ in range(5)]
    if trainer.full_state_dict():
        print(losses)
"""


def test_a_script_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "plan.json").write_text('{"world_size": 2, "blocks": {"*.mlp": {"tp": 2}}}')
    write_config(tmp_path / "tiny.json")
    command = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    printed = subprocess.check_output(
        [sys.executable, *command.split(), "script.py", "tiny.json", "plan.json"],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        timeout=180,
    )
    losses = json.loads(printed)
    assert len(losses) == 5 and losses[-1] < losses[0] - 1


def small_updates(worker, folder):
    with Trainer(
        folder, TP, lambda params: torch.optim.AdamW(params, lr=1e-5, weight_decay=0), precision="bf16"
    ) as trainer:
        start = trainer.full_state_dict()
        trainer.step(BATCH)
        return {
            name: (weight - start[name]).abs().median().item() for name, weight in trainer.full_state_dict().items()
        }


def test_small_updates_to_a_bf16_checkpoint_are_kept(on_ranks, tmp_path):
    make_model("mistral", tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "model")
    moved = on_ranks(2, small_updates, tmp_path / "model")[0]
    assert list(moved.values()) == pytest.approx([1e-5] * 21, rel=0.05)


def stored_models(worker, folder):
    for family in SPECIAL:
        kernel = SPECIAL[family].get("attn_implementation")  # Older transformers would drop Gemma 2's cap.
        reference = AutoModelForCausalLM.from_pretrained(
            folder / family, dtype=torch.float32, attn_implementation=kernel
        )
        reference.config._experts_implementation = "eager"
        with Trainer(folder / family, TP, precision="fp32") as trainer:
            weights = trainer.full_state_dict()
            assert trainer.step(BATCH).loss == pytest.approx(reference(**BATCH).loss.item(), rel=1e-6), family
        if worker.rank == 0:
            torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=0)
            assert (weights["lm_head.weight"] is next(iter(weights.values()))) == reference.config.tie_word_embeddings


def test_each_family_loads_from_bf16_files_and_exports_in_the_stock_order(on_ranks, tmp_path):
    for family in SPECIAL:
        make_model(family, **({"hidden_size": 42} if "gemma" in family else {})).bfloat16().save_pretrained(
            tmp_path / family
        )
    on_ranks(2, stored_models, tmp_path)


def test_a_scripts_own_nccl_group_that_could_deadlock_is_refused(monkeypatch):
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
    for name, value in (("is_initialized", True), ("get_backend_config", "cuda:nccl"), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.raises(InputError, match="Set NCCL_LAUNCH_ORDER_IMPLICIT=1 before init_process_group"):
        join_world()
