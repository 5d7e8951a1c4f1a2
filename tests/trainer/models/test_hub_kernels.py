"""A model that has hub kernels trains on transformers' own code, and its owner's object keeps them."""

import random
from dataclasses import dataclass
from types import MethodType

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils import is_kernels_available

from tests.tiny import make_model, random_batch, write_config
from tests.trainer.reference import assert_close, sgd
from trainer import Plan, Trainer
from trainer.blocks.projections import is_stock
from trainer.models.finding import find_model
from trainer.models.weights import weightless_copy

pytestmark = pytest.mark.skipif(not is_kernels_available(), reason="this transformers has no hub kernels")
BATCH, TP = random_batch(random.Random(0), 2, 9), Plan(world_size=2, default={"tp": 2})
CALLED = set()


class Norm(nn.Module):
    def forward(self, hidden_states):
        CALLED.add("norm")
        return hidden_states.detach()


class Rotary(nn.Module):
    """It replaces a function, which an attention hides outside its submodules."""

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        CALLED.add("rotary")
        return q, k


@dataclass(frozen=True)
class LocalRepository:
    layer: type

    def load(self):
        return self.layer


@pytest.fixture(autouse=True)
def kernels_allowed(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)


def local_kernels():
    from kernels import use_kernel_mapping

    layers = {"RMSNorm": Norm, "rotary_pos_emb": Rotary}
    return use_kernel_mapping({name: {"cpu": LocalRepository(layer)} for name, layer in layers.items()})


def kernels_run_by(function, *args):
    CALLED.clear()
    function(*args)
    return set(CALLED)


def trained(model):
    """Returns the weights after an evaluation, which changes the model's mode, and two steps."""
    with Trainer(model, TP, sgd, precision="fp32") as trainer:
        trainer.step(BATCH)
        trainer.evaluate(BATCH)
        trainer.step(BATCH)
        return trainer.full_state_dict()


def trains_without_them(worker, lora, variable):
    def make():
        model = make_model()
        return get_peft_model(model, LoraConfig(r=3, target_modules="all-linear")) if lora else model

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_HUB_KERNELS", "NO")
        expected = trained(make())
        patch.delenv("USE_HUB_KERNELS")
        with local_kernels():
            model = make()
            patch.setenv("USE_HUB_KERNELS", variable)
            assert kernels_run_by(model, BATCH["input_ids"]) == {"norm", "rotary"}
            CALLED.clear()
            weights = trained(model)
            assert not CALLED
            assert kernels_run_by(model, BATCH["input_ids"]) == {"norm", "rotary"} and model.use_kernels
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert_close(weight, expected[name], name)


@pytest.mark.parametrize(("lora", "variable"), [(False, "YES"), (True, "YES"), (False, "NO")])
def test_the_trainer_leaves_them_out_and_the_users_model_keeps_them(on_ranks, lora, variable):
    on_ranks(2, trains_without_them, lora, variable)


def doubled(self, hidden_states):
    return 2 * hidden_states


def test_the_copy_is_stock_in_any_mode_but_for_the_users_own_forward():
    with local_kernels():
        model = make_model()
        model.model.norm.forward = MethodType(doubled, model.model.norm)
        assert not is_stock(model.model.layers[0].input_layernorm)
        skeleton = weightless_copy(model)
        for training in (True, False):
            modules = skeleton.train(training).named_modules()
            assert [name for name, module in modules if not is_stock(module)] == ["model.norm"]
    assert skeleton.model.norm.forward.__func__ is doubled


def test_no_kernel_is_fetched_for_a_model_that_only_transformers_can_read(tmp_path, monkeypatch):
    torch.save(make_model().state_dict(), tmp_path / "pytorch_model.bin")
    write_config(tmp_path / "config.json")
    fetched = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: fetched.append(model))
    find_model(tmp_path).start(0, torch.device("cpu"))
    assert not fetched
    AutoModelForCausalLM.from_pretrained(tmp_path)
    assert fetched
