"""What `Trainer` cannot take on trust: a registered table, a model's own code, an odd optimizer, and hooks."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers import LlamaForCausalLM

from tests.tiny import make_model, random_batch
from tests.todays import make_todays
from tests.trainer.reference import assert_trains_like_one_process
from tests.trainer.test_trust import BATCHES, DP, STAGES, TP, ZERO, LateShampoo, Noisy, Rule, assert_same
from trainer import Attention, Family, InputError, Plan, Trainer, register_family
from trainer.families import FAMILIES
from trainer.parallel.world import gathered
from trainer.verify.proof import prove


class PythonNoise(Rule):
    def direction(self, param, _):
        return param.grad + 1e-3 * random.random()


class Seeded(Rule):
    def __init__(self, params, seed=0):
        super().__init__(params)
        self.draws = torch.Generator().manual_seed(seed)

    def direction(self, param, _):
        return param.grad + 0.05 * torch.randn(param.shape, generator=self.draws).to(param.device)


def noisy_optimizers(worker):
    for optimizer, plan, cause in [
        (Noisy, DP, "draws random numbers"),
        (Noisy, ZERO, "draws random numbers"),
        (PythonNoise, TP, "draws random numbers"),
        (partial(Seeded, seed=worker.rank), DP, "gave the ranks different updates"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*the same fixed seed"):
            Trainer(make_model(), plan, optimizer)
    Trainer(make_model(), STAGES, Noisy).close()  # No two ranks update one element.
    with Trainer(make_model(), DP, Seeded) as trainer:  # The way out.
        trainer.step(BATCHES[0])
        copies = gathered({name: weight.detach().cpu() for name, weight in trainer._trained.items()})
        assert_same(*copies)


def test_an_optimizer_that_draws_random_numbers_must_keep_the_copies_equal(on_ranks):
    on_ranks(2, noisy_optimizers)


class NeedsItsRate(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)


class Wrapper(NeedsItsRate):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], 0.1)


def once_only(calls, params):
    """Its first two calls are for the real shards."""
    calls.append(len(params))
    assert len(calls) < 3, "these are not the model's tensors"
    return NeedsItsRate(params, 0.1)


def untried_optimizers(worker):
    kept = []

    def keeping(factory, params):
        kept.append(factory(params))
        return kept[-1]

    wrapped = partial(keeping, lambda params: Wrapper(torch.optim.SGD(params)))
    if worker.world_size == 1:
        return assert_trains_like_one_process(worker, make_model(), Plan(world_size=1), BATCHES[:1], wrapped)
    for factory in (wrapped, partial(once_only, [])):
        with pytest.raises(InputError, match=r"could not be tried.*keeps no reference"):
            Trainer(make_model(), TP, factory)
    with pytest.raises(InputError, match="needs whole matrices"):
        Trainer(make_model(), TP, LateShampoo)
    assert_trains_like_one_process(
        worker, make_model(), TP, BATCHES[:1], partial(keeping, partial(NeedsItsRate, lr=0.1))
    )


@pytest.mark.parametrize("world_size", [2, 1])
def test_an_optimizer_that_cannot_be_tried_runs_only_on_one_rank(on_ranks, world_size):
    on_ranks(world_size, untried_optimizers)


def clamped(module, args, output):
    return output.clamp(-0.2, 0.2)


def hooked_outputs(worker):
    for family, path in (("llama", "mlp.down_proj"), ("llama", "self_attn.o_proj"), ("gpt2", "mlp.c_proj")):
        model = make_model(family)
        layers = model.transformer.h if family == "gpt2" else model.model.layers
        layers[1].get_submodule(path).register_forward_hook(clamped)
        assert_trains_like_one_process(worker, model, DP, BATCHES[:2])


def test_a_hook_on_a_whole_sum_sees_the_bias(on_ranks):
    on_ranks(2, hooked_outputs)


def hooked_partial_sums(worker):
    def assert_refused(model, path):
        with pytest.raises(InputError, match=f"on {path}. .*partial sum"):
            Trainer(model, TP)

    for model, path in [
        (make_model(), "down_proj"),
        (make_model("mixtral"), "experts"),
        (make_todays("qwen3-next"), "shared_expert"),
    ]:
        if worker.rank:  # Its peer must not wait for it.
            model.model.layers[0].mlp.get_submodule(path).register_forward_hook(clamped)
        assert_refused(model, path)
    (model := make_model()).model.layers[0].self_attn.o_proj.forward = torch.tanh
    assert_refused(model, "o_proj")
    (model := make_model()).model.layers[0].mlp.up_proj.register_full_backward_hook(lambda *_: None)
    assert_refused(model, "up_proj")
    model = make_model()
    with register_module_forward_hook(lambda *_: None):
        assert_refused(model, "o_proj")
    model.model.layers[1].mlp.register_forward_hook(clamped)  # The way out.
    assert_trains_like_one_process(worker, model, TP, BATCHES[:1])


def test_a_hook_on_a_partial_sum_is_refused_on_every_rank(on_ranks):
    on_ranks(2, hooked_partial_sums)


class Tempered(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.__class__ = SquashedMlp


class SquashedMlp(torch.nn.Module):
    def forward(self, hidden):
        return torch.tanh(4 * self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden)))


def with_a_wrong_table(worker):
    register_family("granite", Family())
    with pytest.raises(InputError, match=r"logits_scaling.*add-a-family"):
        Trainer(make_model("granite"), Plan(world_size=1))


def with_code_of_its_own(worker):
    with pytest.raises(InputError, match=r"first differs in the output of model\.layers\.0\.mlp"):
        Trainer(Tempered(make_model().config), Plan(world_size=1))


def with_a_right_table(worker):
    register_family("mistral", Family(attn=Attention(inputs=("v_proj", "k_proj", "q_proj"))))
    assert_trains_like_one_process(worker, make_model("mistral"), TP, [random_batch(random.Random(0), 3, 9)])


@pytest.mark.parametrize(
    ("world_size", "use"), [(1, with_a_wrong_table), (1, with_code_of_its_own), (2, with_a_right_table)]
)
def test_a_table_is_proved_for_the_code_before_it_trains(on_ranks, world_size, use):
    on_ranks(world_size, use)


def test_a_cap_that_a_small_copys_logits_never_meet_must_be_in_the_table(supervisor, tmp_path):
    model, table = make_model("gemma2", final_logit_softcapping=1000.0), FAMILIES["gemma2"]
    right, wrong = (
        prove(type(model), model.config, supervisor, tmp_path / "log", each)
        for each in (table, replace(table, logit_cap=None))
    )
    assert right.table.found.pipelines and not wrong.table and "final_logit_softcapping" in wrong.failures[0]
