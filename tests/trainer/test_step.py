"""`Trainer` as a library: precision, start weights, refusals and clean-up."""

import copy
import json
import os
import random
import subprocess
import sys

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tiny import make_model, random_batch, write_config
from tests.trainer.reference import sgd
from trainer import InputError, Plan, RunError, Trainer

TP = Plan(world_size=2, default={"tp": 2})
BATCH = random_batch(random.Random(0), 3, 12)


def bf16_step(worker):
    model = make_model(tie_word_embeddings=True)
    reference = copy.deepcopy(model).to(worker.device)
    loss = reference(**{key: value.to(worker.device) for key, value in BATCH.items()}).loss
    loss.backward()
    size = worker.world_size
    plan = Plan(world_size=size, default={"tp": size}, blocks={"layers.0.*": {"recompute": True}})
    with Trainer(model, plan, sgd, None, precision="bf16") as trainer:
        result = trainer.step(BATCH)
        assert 1e-6 < abs(result.loss / loss.item() - 1) < 0.01, "it must run in bf16, and be right in it"
        grads = trainer._collect({name: shard.grad for name, shard in trainer._model.params.items()})
    if worker.rank == 0:
        for name, param in reference.named_parameters():
            assert grads[name].dtype == torch.float32
            assert (grads[name] - param.grad.cpu()).norm() < 0.05 * max(param.grad.norm().item(), 0.01), name


@pytest.mark.parametrize("world_size", [1, 2])
def test_bf16_compute_follows_fp32(on_ranks, world_size):
    on_ranks(world_size, bf16_step)


class Widest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and 5000 in result.shape:
            self.elements = max(self.elements, result.numel())
        return result


def widest_vocabulary_tensor(worker):
    with Trainer(make_model(vocab_size=5000), Plan(world_size=1)) as trainer, Widest() as widest:
        trainer.step(random_batch(random.Random(0), 16, 32))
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


def test_start_weights_depend_on_the_seed_alone(on_ranks, tmp_path):
    config = write_config(tmp_path / "tiny.json")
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
