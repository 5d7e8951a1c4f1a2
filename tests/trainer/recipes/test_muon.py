"""Muon under random plans, against torch's own in one process."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.tiny import make_model, random_batch
from tests.todays import make_todays, plan_for, with_splits
from tests.trainer.api.test_own_loop import one_process
from tests.trainer.cards.plans import with_offload
from tests.trainer.reference import assert_close
from trainer import InputError, MuonAdamW, Plan, Trainer
from trainer.layout.muon import muon_waves
from trainer.layout.resolving import resolve
from trainer.models.describe import describe
from trainer.verify.compare import stock_loss

SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}
muon = partial(MuonAdamW, eps=1e-4, **SETTINGS)


def is_hidden(name, weight):
    others = "bias", "conv1d", ".gate.weight", "router", "shared_expert_gate"
    return ".layers." in name and weight.ndim > 1 and not any(word in name for word in others)


class Torchs:
    """torch's Muon takes only matrices, so each expert's is a parameter of its own."""

    def __init__(self, model):
        self.model, named = model, dict(model.named_parameters())
        self.hidden = {name: weight for name, weight in named.items() if is_hidden(name, weight)}
        self.matrices = [matrix for weight in self.hidden.values() for matrix in self.each(weight.detach())]
        rest = [weight for name, weight in named.items() if name not in self.hidden]
        self.optimizers = [
            torch.optim.Muon(self.matrices, adjust_lr_fn="match_rms_adamw", **SETTINGS),
            torch.optim.AdamW(rest, eps=1e-4, **SETTINGS),
        ]

    @staticmethod
    def each(tensor):
        return list(tensor.view(-1, *tensor.shape[-2:]))

    def step(self, start, batch, table, device, noise=0.0):
        self.model.load_state_dict(start)
        self.model.zero_grad()
        stock_loss(self.model, batch, table, device).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        grads = (grad for weight in self.hidden.values() for grad in self.each(weight.grad))
        for matrix, grad in zip(self.matrices, grads, strict=True):
            matrix.grad = grad * (1 + noise)
        for optimizer in self.optimizers:
            optimizer.step()
        return {name: weight.detach().cpu() - start[name] for name, weight in self.model.named_parameters()}


def like_torch(worker, cases):
    """Muon ignores a gradient's scale. So what a change of scale does to torch's own update is its rounding in bf16."""
    for case in cases:
        rng = random.Random(f"{case} {worker.world_size}")
        shape = describe(model := make_todays(case))
        for stages in (1, 1, 2)[: 2 + (worker.world_size > 1)]:
            plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
            plan = with_offload(rng, plan) if rng.random() < 0.4 else plan
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            exact, scaled = (Torchs(one_process(model, worker.device)) for _ in range(2))
            with Trainer(model, plan, muon, precision="fp32") as trainer:
                for _ in range(3):
                    batch, start = random_batch(rng, 6, 16), trainer.full_state_dict()
                    trainer.step(batch)
                    if not (end := trainer.full_state_dict()):
                        continue
                    arguments = start, batch, shape.table, worker.device
                    expected, rounded = exact.step(*arguments), scaled.step(*arguments, noise=0.01)
                    for name, update in expected.items():
                        if name in exact.hidden:
                            error, rounding = (each.dist(update) for each in (end[name] - start[name], rounded[name]))
                            assert error <= 2 * rounding and error < 0.1 * update.norm(), (name, error, rounding)
                        else:
                            assert_close(end[name], start[name] + update, name)
            worker.report()


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [(1, ["mixtral"]), (2, ["llama", "gpt-oss"]), (3, ["qwen3.5-moe", "phi3"]), (5, ["deepseek-v3", "olmo2"])],
)
def test_random_plans_update_as_torchs_muon_does(on_ranks, world_size, cases):
    on_ranks(world_size, like_torch, cases)


def moved(worker, folder):
    model, rng = make_model("qwen3_moe"), random.Random(0)
    shape, batches = describe(model), [random_batch(rng, 6, 16) for _ in range(4)]
    with Trainer(model, Plan(world_size=3), muon, precision="fp32") as trainer:
        unbroken = [trainer.step(batch).loss for batch in batches]
        dist.all_gather_object(kept := [None] * 3, [each.detach().cpu() for each in trainer._engine.trained.values()])
        assert all(torch.equal(*pair) for other in kept for pair in zip(other, kept[0], strict=True))
    for batch, loss in zip(batches, unbroken, strict=True):
        with Trainer(model, with_splits(rng, plan_for(rng, 3, shape), shape), muon, precision="fp32") as trainer:
            trainer.load_checkpoint(folder)
            assert trainer.step(batch).loss == pytest.approx(loss, rel=1e-3)
            trainer.save_checkpoint(folder).result()


def test_copies_stay_equal_and_a_checkpoint_moves_between_plans(on_ranks, tmp_path):
    on_ranks(3, moved, tmp_path / "checkpoints")


@pytest.mark.parametrize("fields", [{}, {"zero": 3}, {"default": {"tp": 2}}, {"default": {"tp": 4}}])
def test_each_matrix_has_one_worker_and_the_work_is_even(fields):
    shape = describe(make_model("mistral", num_hidden_layers=8))
    wholes = [whole for wave in muon_waves(resolve(Plan(world_size=4, **fields), shape)) for whole in wave]
    assert sorted(whole.param.name for whole in wholes) == sorted(
        p.name for b in shape.layer_blocks for p in b.matrices
    )
    loads = [sum(whole.param.elements(whole.param.whole) for whole in wholes if whole.worker == r) for r in range(4)]
    assert max(loads) < 1.05 * min(loads)


def test_it_steps_only_inside_a_trainer():
    with pytest.raises(InputError, match="only inside"):
        MuonAdamW([torch.nn.Parameter(torch.ones(2, 2))]).step()
