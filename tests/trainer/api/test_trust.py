"""What `Trainer` checks of its caller: the batches, the optimizer, and what a checkpoint gives back."""

import copy
import json
import math
import random
import shutil
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers

from tests.tiny import make_model, random_batch
from tests.trainer.reference import adamw, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, RunError, Trainer
from trainer.checkpoint.format import list_checkpoints

BATCHES = [random_batch(random.Random(step), 4, 9) for step in range(8)]
TP, DP, ZERO = Plan(world_size=2, default={"tp": 2}), Plan(world_size=2), Plan(world_size=2, zero=1)
STAGES = Plan(world_size=2, stages=[{"ranks": [0], "layers": 1}, {"ranks": [1], "layers": 1}])


def assert_same(weights, others):
    torch.testing.assert_close(weights, others, rtol=0, atol=0)


def differing_batches(worker):
    rank, ids = worker.rank, BATCHES[0]["input_ids"]
    one_token = ids.clone()
    one_token[-1, -1] = rank
    for plan in (DP, TP, ZERO, STAGES):
        with Trainer(make_model(), plan, adamw) as trainer, Trainer(make_model(), plan, adamw) as unbothered:
            for batch, cause in [
                ({"input_ids": ids[rank::2]}, "Ranks 0 and 1 were given different batches. .*DistributedSampler"),
                ({"input_ids": one_token}, "different batches"),
                ({"input_ids": ids, "labels": one_token}, "different batches"),
                ({"input_ids": ids, "attention_mask": one_token > 0, "labels": ids}, "different batches"),
                ({"input_ids": ids[:, : 5 + rank]}, r"of \(4, 5\) and \(4, 6\)"),
                ({"input_ids": ids[rank:]}, r"of \(4, 9\) and \(3, 9\)"),
                ({"input_ids": ids + 131 * rank}, "token id"),
            ]:
                for call in (trainer.step, trainer.evaluate):
                    with pytest.raises(InputError, match=cause):
                        call(batch)
            trainer.optimizer.param_groups[0]["lr"] *= 1 + rank
            with pytest.raises(InputError, match=r"different learning rates, \[0.01\] and \[0.02\]"):
                trainer.step(BATCHES[0])
            trainer.optimizer.param_groups[0]["lr"] = 0.01
            same = {"input_ids": ids.int() if rank else ids.tolist()}
            assert trainer.steps == 0 and trainer.step(same) == unbothered.step(same)
            assert_same(trainer.full_state_dict(), unbothered.full_state_dict())


def test_batches_that_differ_are_an_error_on_every_rank(on_ranks):
    on_ranks(2, differing_batches)


def differing_arguments(worker):
    rank = worker.rank
    for model, options, cause in [
        (make_model(hidden_act=["silu", "gelu"][rank]), {}, "different configs"),
        (make_model(), {"max_grad_norm": 1 + rank}, "different clipping norms"),
        (make_model(), {"precision": ["fp32", "bf16"][rank]}, "different precisions"),
        (make_model(), {"optimizer": partial(torch.optim.SGD, lr=0.1 * (1 + rank))}, "different settings for model"),
    ]:
        with pytest.raises(InputError, match=cause):
            Trainer(model, DP, **options)


def test_arguments_that_differ_are_refused(on_ranks):
    on_ranks(2, differing_arguments)


def by_name(params):
    slow = {param for param in params if "embed" in param.param_name}
    return torch.optim.SGD([{"params": list(slow), "lr": 0.0}, {"params": [p for p in params if p not in slow]}], 0.1)


def foreign_tensors(worker):
    model = make_model()
    for factory in (lambda _: adamw(model.parameters()), lambda params: adamw([p.detach().clone() for p in params])):
        with pytest.raises(InputError, match=r"tensors that the trainer does not train.* not from model\.parameters"):
            Trainer(model, TP, factory)
    Trainer(model, TP, lambda params: adamw([*params, torch.zeros(2, device=worker.device)])).close()
    with Trainer(model, TP, by_name) as trainer:
        with pytest.raises(InputError, match="does not train"):
            trainer.optimizer = adamw(model.parameters())
        trainer.step(BATCHES[0])
        same = [name for name, w in trainer.full_state_dict().items() if torch.equal(w, model.state_dict()[name])]
        assert worker.rank or same == ["model.embed_tokens.weight"]


def test_an_optimizer_must_hold_the_shards_which_have_names(on_ranks):
    on_ranks(2, foreign_tensors)


class LambdaAdamW(torch.optim.AdamW):
    pass


class Rule(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.numel():
                    param.sub_(self.direction(param, self.state[param]), alpha=group["lr"])


class NormalizedSGD(Rule):
    def direction(self, param, _):
        return param.grad / (param.grad.norm() + 1e-3)


class Centred(Rule):
    def direction(self, param, _):
        return param.grad - param.grad.mean()


class GlobalNorm(Rule):
    def direction(self, param, _):
        return param.grad / torch.nn.utils.get_total_norm([p.grad for p in self.param_groups[0]["params"]])


class Late(Rule):
    start = 20

    def __init__(self, params):
        super().__init__(params)
        self.start = self.start

    def direction(self, param, state):
        state["step"] = state.get("step", 0) + 1
        return param.grad / (param.grad.norm() + 1e-3) if state["step"] > self.start else param.grad


class LargeOnly(Rule):
    def direction(self, param, _):
        return param.grad - param.grad.mean() if len(param) >= 128 else param.grad


class LateShampoo(Late):
    start = 1000


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        self.inner = sgd(params)
        self.param_groups, self.state, self.zero_grad = self.inner.param_groups, self.inner.state, self.inner.zero_grad

    def step(self):
        self.inner.step()


class Noisy(Rule):
    def direction(self, param, _):
        return param.grad + 1e-3 * torch.randn_like(param)


class EightBit(Rule):
    """Momentum, in blocks of 16 that share a scale."""

    def direction(self, param, state):
        blocks = torch.nn.functional.pad(param.grad.flatten(), (0, -param.numel() % 16)).view(-1, 16)
        if state:
            blocks = blocks + 0.9 * state["codes"].view(torch.int8) * state["scales"]
        state["scales"] = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        state["codes"] = (blocks / state["scales"]).round().to(torch.int8).view(torch.uint8)
        return blocks.flatten()[: param.numel()].view_as(param)


class HalfMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param, dtype=torch.bfloat16))
            param.sub_(momentum.mul_(0.9).add_(param.grad), alpha=0.05)


class Unsavable(Rule):
    def direction(self, param, state):
        state["source"] = random.Random(0)
        return param.grad


def muon(params):
    return torch.optim.Muon([param for param in params if param.ndim == 2])


def judged_optimizers(worker):
    model = make_model()
    for optimizer, plans in [
        (NormalizedSGD, (TP, ZERO)),
        (Centred, (TP, ZERO)),
        (Late, (TP,)),
        (LargeOnly, (TP,)),
        (GlobalNorm, (STAGES,)),
        (torch.optim.Adafactor, (ZERO,)),
        (muon, (ZERO,)),
    ]:
        for plan in plans:
            with pytest.raises(InputError, match="does not update each element on its own: in a trial"):
                Trainer(model, plan, optimizer)
    for optimizer, cause in [(torch.optim.LBFGS, "needs a closure"), (Unsavable, "cannot be saved")]:
        with pytest.raises(InputError, match=cause):
            Trainer(model, DP, optimizer)
    for optimizer, plan in [
        (partial(LambdaAdamW, eps=1e-4), TP),
        (Lookahead, TP),
        (NormalizedSGD, DP),
        (NormalizedSGD, STAGES),
    ]:
        assert_trains_like_one_process(worker, model, plan, BATCHES[:2], optimizer)
    assert_trains_like_one_process(worker, model, DP, BATCHES[:2], partial(torch.optim.Adafactor, eps=(1e-3, 1e-3)))
    stock = ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for optimizer in (EightBit, *(type(name, (getattr(torch.optim, name),), {}) for name in stock)):
            for plan in (TP, STAGES):
                Trainer(make_model("mistral"), plan, optimizer).close()
    with pytest.raises(InputError, match=r"k_proj\.weight in two different shards"):
        Trainer(model, TP, EightBit)
    for optimizer, cause in [(Noisy, "draws random numbers"), (LateShampoo, "needs whole matrices")]:
        with pytest.raises(InputError, match=cause):
            Trainer(model, TP, optimizer)


def test_an_optimizer_is_judged_by_what_it_does(on_ranks):
    on_ranks(2, judged_optimizers)


def odd_state(worker, folder):
    cases = [(EightBit, TP, TP), (EightBit, STAGES, STAGES), (HalfMomentum, DP, DP), (torch.optim.Adafactor, DP, DP)]
    for case, (optimizer, before, after) in enumerate([*cases, (muon, DP, DP)]):
        with Trainer(make_model("mistral"), before, optimizer) as trainer:
            for step, batch in enumerate(BATCHES[:4]):
                if step == 2:
                    trainer.save_checkpoint(folder / str(case)).result()
                trainer.step(batch)
            unbroken = trainer.full_state_dict()
        with Trainer(make_model("mistral"), after, optimizer) as trainer:
            trainer.load_checkpoint(folder / str(case))
            for batch in BATCHES[2:4]:
                trainer.step(batch)
            assert_same(trainer.full_state_dict(), unbroken)
    with (
        Trainer(make_model("mistral"), DP, EightBit) as trainer,
        pytest.raises(InputError, match="cannot be resharded"),
    ):
        trainer.load_checkpoint(folder / "0")


def test_state_that_is_not_shaped_like_the_weights_is_saved(on_ranks, tmp_path):
    on_ranks(2, odd_state, tmp_path)


class Fp8Momentum(Rule):
    def direction(self, param, state):
        state["momentum"] = (param.grad + 0.9 * state.get("momentum", param * 0).float()).to(torch.float8_e4m3fn)
        return state["momentum"].float()


def scripts_as_people_write_them(worker, folder):
    kept = []

    def with_scheduler(kind, params):
        kept.append(schedulers.LambdaLR(optimizer := kind(params), lambda step: np.cos(step / 10)))
        return optimizer

    def with_function(params):
        return LambdaAdamW([{"params": params, "schedule": lambda: 0}], lr=np.float64(0.01))

    factories = [partial(with_scheduler, kind) for kind in (torch.optim.Adafactor, LambdaAdamW)]
    for case, factory in enumerate([*factories, with_function, Fp8Momentum, adamw]):
        with Trainer(make_model(), DP, factory) as trainer:
            assert [each.optimizer for each in kept] == [trainer.optimizer] * (factory in factories)
            if worker.rank == 0:
                trainer.optimizer.register_step_post_hook(lambda *_: None)
            trainer.step(BATCHES[0])
            trainer.load_checkpoint(trainer.save_checkpoint(folder / str(case)).result())
        kept.clear()
    with Trainer(make_model(), DP, partial(torch.optim.AdamW, lr=0.01)) as trainer:
        trainer.optimizer.param_groups[0].update(lr=0.0, weight_decay=0.5)
        trainer.save_checkpoint(folder / "by hand")
    for first, resumed in [(0.01, (0.0, 0.5)), (0.02, (0.02, 0.5))]:  # A script that starts at a new rate keeps it.
        with Trainer(make_model(), DP, partial(torch.optim.AdamW, lr=first)) as trainer:
            trainer.load_checkpoint(folder / "by hand")
            assert tuple(trainer.optimizer.param_groups[0][key] for key in ("lr", "weight_decay")) == resumed


def test_the_checks_leave_right_scripts_alone(on_ranks, tmp_path):
    on_ranks(2, scripts_as_people_write_them, tmp_path)


def swapped_optimizer(worker, folder):
    with Trainer(make_model(), Plan(world_size=1), sgd) as trainer:
        trainer.optimizer = LambdaAdamW(trainer.optimizer.param_groups[0]["params"])
        trainer.step(BATCHES[0])
        index = json.loads((trainer.save_checkpoint(folder).result() / "index.json").read_text())
    assert index["params"]["lm_head.weight"]["slots"] == ["weight", "exp_avg", "exp_avg_sq"]


def test_an_optimizer_that_is_swapped_in_is_the_one_saved(on_ranks, tmp_path):
    on_ranks(1, swapped_optimizer, tmp_path / "checkpoints")


SCHEDULERS = {
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 5, 5]),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: step / 8),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 6),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 2, mode="triangular2"),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 1e-2, 10),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.MultiStepLR(o, [3])], [2]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.MultiStepLR(o, [5])]),
}


def scheduled(worker, folder):
    def go_on(name, place, until):
        with Trainer(make_model(num_hidden_layers=1), Plan(world_size=1), adamw) as trainer:
            scheduler, seen = SCHEDULERS[name](trainer.optimizer), []
            if metadata := trainer.load_checkpoint(place):
                scheduler.load_state_dict(metadata["scheduler"])
            while trainer.steps < until:
                seen.append([trainer.optimizer.param_groups[0][key] for key in ("lr", "betas")])
                trainer.step(BATCHES[trainer.steps])
                scheduler.step(*[math.inf] * (name == "ReduceLROnPlateau"))
            trainer.save_checkpoint(place, metadata={"scheduler": scheduler.state_dict()})
        return seen

    assert SCHEDULERS.keys() == set(schedulers.__all__) - {"LRScheduler"}
    for name in SCHEDULERS:
        unbroken = go_on(name, folder / "unbroken" / name, 8)
        assert go_on(name, folder / name, 3) + go_on(name, folder / name, 8) == unbroken, name
        assert len({rate for rate, _ in unbroken}) > 1


def test_each_of_torchs_schedulers_resumes_with_the_unbroken_rates(on_ranks, tmp_path):
    on_ranks(1, scheduled, tmp_path)


def late_schedulers(worker, folder):
    for name in ("StepLR", "LinearLR"):
        with Trainer(make_model(num_hidden_layers=1), Plan(world_size=1), adamw) as trainer:
            scheduler = SCHEDULERS[name](trainer.optimizer)
            for batch in BATCHES[:2]:
                trainer.step(batch)
                scheduler.step()
            trainer.save_checkpoint(folder / name, metadata=scheduler.state_dict())
        with Trainer(make_model(num_hidden_layers=1), Plan(world_size=1), adamw) as trainer:
            state, before = trainer.load_checkpoint(folder / name), trainer.full_state_dict()
            SCHEDULERS[name](trainer.optimizer).load_state_dict(state)
            with pytest.raises(InputError, match="Make the scheduler before load_checkpoint"):
                trainer.step(BATCHES[2])
            assert_same(trainer.full_state_dict(), before)
        with Trainer(make_model(num_hidden_layers=1), Plan(world_size=1), adamw) as trainer:
            trainer.load_checkpoint(folder / name)
            trainer.step(BATCHES[2])
            assert (trainer.steps, trainer.optimizer.param_groups[0]["lr"]) == (3, 0.01)


def test_a_scheduler_that_is_made_after_the_load_is_refused_and_none_at_all_is_not(on_ranks, tmp_path):
    on_ranks(1, late_schedulers, tmp_path)


def other_configs(worker, folder):
    with Trainer(make_model(), Plan(world_size=1), adamw) as trainer:
        trainer.step(BATCHES[0])
        trainer.save_checkpoint(folder)
    for change in ({"hidden_act": "gelu"}, {"rope_theta": 5e5}):
        with Trainer(make_model(**change), Plan(world_size=1), adamw) as trainer:
            before = trainer.full_state_dict()
            with pytest.raises(InputError, match=f"another config: .*{next(iter(change))} is"):
                trainer.load_checkpoint(folder)
            assert trainer.steps == 0
            assert_same(trainer.full_state_dict(), before)
    with Trainer(make_model(attention_dropout=0.1, max_position_embeddings=99), Plan(world_size=1), adamw) as trainer:
        with pytest.warns(UserWarning, match="attention_dropout is 0 there and 0.1 here"):
            trainer.load_checkpoint(folder)
        assert trainer.steps == 1


def test_a_checkpoint_is_refused_under_a_config_that_gives_other_logits(on_ranks, tmp_path):
    on_ranks(1, other_configs, tmp_path / "checkpoints")


KEYS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["$float", "1", "\udce9"])
)
VALUES = st.recursive(
    KEYS | st.text() | st.lists(st.integers()).map(Counter),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=10,
)


@given(VALUES)
def test_metadata_comes_back_as_it_went_in(value):
    from trainer.checkpoint.values import decode, encode

    back = decode(json.loads(json.dumps(encode([value, torch.arange(6).view(3, 2), math.nan]), allow_nan=False)))
    assert repr(back[0]) == repr(value) and back[1].tolist() == [[0, 1], [2, 3], [4, 5]] and math.isnan(back[2])


def test_milestones_in_a_version_1_checkpoint_are_numbers_again(tmp_path):
    from trainer.checkpoint.format import read_index
    from trainer.checkpoint.values import decode

    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures/v1/checkpoints/step-00000002", tmp_path / "copy")
    state = schedulers.MultiStepLR(sgd([torch.zeros(1)]), [4, 4]).state_dict()
    metadata = {"scheduler": state, "own": {"milestones": {"1": 2}, "$float": "text"}}
    (folder / "index.json").write_text(
        json.dumps(json.loads((folder / "index.json").read_text()) | {"metadata": metadata})
    )
    assert decode(read_index(folder).metadata) == metadata


def no_labels(worker):
    ids = BATCHES[0]["input_ids"]
    with Trainer(make_model("mixtral"), TP, adamw) as trainer:
        trainer.step(BATCHES[0])
        before, state = trainer.full_state_dict(), copy.deepcopy(trainer.optimizer.state_dict()["state"])
        for batch in [
            {"input_ids": ids, "labels": torch.full_like(ids, -100)},
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) > 0, -100)},
            {"input_ids": ids[:, :1]},
        ]:
            with pytest.warns(UserWarning, match="no labels, so it made no update"):
                assert trainer.step(batch).loss == 0
            with pytest.warns(UserWarning, match="no labels"):
                assert math.isnan(trainer.evaluate(batch))
        assert trainer.steps == 4
        assert_same((trainer.full_state_dict(), trainer.optimizer.state_dict()["state"]), (before, state))


def test_a_step_with_no_labels_changes_nothing(on_ranks):
    on_ranks(2, no_labels)


def overflowing(worker, folder):
    for rate in (1e38, 1e25):
        with Trainer(make_model(), ZERO, adamw) as trainer:
            trainer.step(BATCHES[0])
            trainer.save_checkpoint(folder / str(rate), keep=1).result()
            trainer.optimizer.param_groups[0]["lr"] = rate
            trainer.step(BATCHES[1])
            with pytest.raises(RunError, match=r"overflow.* The last good checkpoint"):
                trainer.save_checkpoint(folder / str(rate), keep=1).result()
        assert list(list_checkpoints(folder / str(rate))) == [1]


def test_weights_that_have_overflowed_are_not_saved(on_ranks, tmp_path):
    on_ranks(2, overflowing, tmp_path)
