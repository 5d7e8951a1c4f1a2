"""What `Trainer` cannot take on trust: a registered table, a model's own code, an odd optimizer, and hooks."""

import random
import re
from dataclasses import replace
from functools import partial
from types import MethodType

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.lr_scheduler import LambdaLR
from transformers import LlamaForCausalLM

from tests.tiny import make_model, random_batch
from tests.todays import CASES, make_todays
from tests.trainer.api.test_trust import BATCHES, DP, STAGES, TP, ZERO, LateShampoo, Noisy, Rule, assert_same
from tests.trainer.reference import TOLERANCE, assert_trains_like_one_process, sgd
from trainer import Attention, Family, InputError, Plan, Trainer, register_family
from trainer.comm.world import gathered
from trainer.families import FAMILIES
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
        copies = gathered({name: weight.detach().cpu() for name, weight in trainer._engine.trained.items()})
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
    assert_trains_like_one_process(worker, make_model(), DP, BATCHES[:2], wrapped)
    with Trainer(make_model(), DP, wrapped) as trainer, pytest.raises(InputError, match="have drifted apart"):
        trainer.optimizer.register_step_pre_hook(partial(nudged, worker.rank))
        trainer.step(BATCHES[0])
    for factory in (wrapped, partial(once_only, [])):
        with pytest.raises(InputError, match=r"could not be tried.*keeps no reference"):
            Trainer(make_model(), TP, factory)
    with pytest.raises(InputError, match="needs whole matrices"):
        Trainer(make_model(), TP, LateShampoo)
    assert_trains_like_one_process(
        worker, make_model(), TP, BATCHES[:1], partial(keeping, partial(NeedsItsRate, lr=0.1))
    )


@pytest.mark.parametrize("world_size", [2, 1])
def test_an_optimizer_that_cannot_be_tried_gets_only_whole_tensors(on_ranks, world_size):
    on_ranks(world_size, untried_optimizers)


def normalized(params):
    for param in params:
        param.grad /= param.grad.norm() + 1e-6


def nudged(amount, optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        param.grad += 0.01 * (random.random() if amount is None else amount)


class WithOptions(torch.optim.SGD):
    def __init__(self, params, **options):
        self.normalizes = options.pop("normalize", False)
        super().__init__(params, **options)

    def step(self):
        normalized(self.param_groups[0]["params"] if self.normalizes else [])
        super().step()


def step_hooks(worker):
    schedulers, calls = [], []

    def scheduled(hook, params, kind=torch.optim.SGD):
        schedulers.append(LambdaLR(optimizer := kind(params, lr=0.1), lambda step: 1 / (1 + step)))
        if hook:
            optimizer.register_step_pre_hook(partial(hook, params))
        return optimizer

    for factory, plan, cause in [
        (partial(scheduled, lambda params, *_: normalized(params)), TP, "each element on its own"),
        (partial(scheduled, lambda _, optimizer, *__: nudged(None, optimizer)), DP, "draws random numbers"),
        (partial(scheduled, None, kind=partial(WithOptions, normalize=True)), TP, "each element on its own"),
    ]:
        with pytest.raises(InputError, match=cause):
            Trainer(make_model(), plan, factory)
    with Trainer(make_model(), TP, partial(scheduled, None)) as trainer:
        scheduler, params = schedulers[-1], trainer.optimizer.param_groups[0]["params"]
        sums = [torch.zeros_like(param) for param in params]
        trainer.optimizer.register_step_post_hook(lambda *_: calls.append(scheduler.step()))
        trainer.optimizer.register_step_post_hook(lambda *_: torch._foreach_add_(sums, [p.detach() for p in params]))
        trainer.step(BATCHES[0])
        assert len(calls) == scheduler.last_epoch == 1 and all(map(torch.equal, sums, params))
        if worker.rank:
            trainer.optimizer.register_step_pre_hook(lambda *_: normalized(params))
        with pytest.raises(InputError, match="with its step hooks does not update each element"):
            trainer.step(BATCHES[1])
        assert trainer.steps == 1


def test_an_optimizers_hooks_and_options_are_tried_with_it(on_ranks):
    on_ranks(2, step_hooks)


def named_optimizers(worker):
    for name in ("ScalarSGD", "ClambakeSGD"):
        Trainer(make_model(), TP, type(name, (torch.optim.SGD,), {})).close()
    for name in ("FusedLAMB", "GaLoreAdamW", "lars_sgd"):
        with pytest.raises(InputError, match="needs whole matrices"):
            Trainer(make_model(), TP, type(name, (torch.optim.SGD,), {}))


def test_only_a_whole_word_names_a_method(on_ranks):
    on_ranks(2, named_optimizers)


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


def squashed(mlp, hidden):
    return torch.tanh(4 * type(mlp).forward(mlp, hidden))


def clamped_attention(attention, *args, **kwargs):
    output, weights = type(attention).forward(attention, *args, **kwargs)
    return output.clamp(-0.2, 0.2), weights


class ClampedLinear(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).clamp(-0.2, 0.2)


def quantized_by_token(_, args):
    scale = args[0].detach().abs().amax(-1, keepdim=True) / 127
    return args[0] + ((args[0] / scale).round() * scale - args[0]).detach()


def patch(forward):
    return lambda module: setattr(module, "forward", MethodType(forward, module))


OWN_CODE = [
    ("mlp", patch(squashed)),
    ("mlp", patch(lambda mlp, hidden: 2 * type(mlp).forward(mlp, hidden))),  # It doubles the bias too.
    ("mlp", lambda mlp: setattr(mlp, "__class__", SquashedMlp)),
    ("self_attn", patch(clamped_attention)),
    ("mlp.down_proj", lambda linear: setattr(linear, "__class__", ClampedLinear)),
    ("mlp.down_proj", lambda linear: linear.register_forward_pre_hook(quantized_by_token)),
    (
        "mlp.act_fn",
        lambda act: act.register_forward_hook(lambda _, args, out: torch.nn.functional.normalize(out, dim=-1)),
    ),
    ("mlp.up_proj", lambda up: up.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(-1e-3, 1e-3),))),
]


def own_code_in_a_block(worker):
    for path, change in OWN_CODE:
        change((model := make_model()).model.layers[1].get_submodule(path))
        with pytest.raises(InputError, match=rf"layers\.1\..* on {path}\. .*partial sum.* tp 1"):
            Trainer(model, TP)
    for path, change in OWN_CODE[:5]:  # The way out.
        change((model := make_model()).model.layers[1].get_submodule(path))
        assert_trains_like_one_process(worker, model, DP, BATCHES[:1])


def test_a_model_objects_own_code_runs_whole_or_is_refused(on_ranks):
    on_ranks(2, own_code_in_a_block)


def wrapped_forwards(worker):
    def by_closure(mlp):
        stock = mlp.forward
        mlp.forward = lambda hidden: stock(2 * hidden)

    def by_default(mlp):
        mlp.forward = lambda hidden, own=mlp: type(own).forward(own, 2 * hidden)

    for wrap, plan in ((by_closure, DP), (by_default, TP)):
        wrap((model := make_model()).model.layers[0].mlp)
        wrap((reference := make_model()).model.layers[0].mlp)  # A deep copy's patch would use the original's weights.
        optimizer = sgd(reference.parameters())
        with Trainer(model, plan, sgd, None, precision="fp32") as trainer:
            for batch in BATCHES[:2]:
                optimizer.zero_grad()
                (loss := reference(**batch).loss).backward()
                optimizer.step()
                assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=TOLERANCE)


def test_a_patch_that_closes_over_its_module_uses_the_trained_weights(on_ranks):
    on_ranks(2, wrapped_forwards)


def harmless_code(worker):
    seen = []

    def watched(model):
        for name, module in model.named_modules():
            if re.search(r"\.\d+\.", name):
                module.register_forward_hook(lambda *_, name=name: seen.append(name))
            if name.endswith(("experts", "_proj")):
                module.register_full_backward_hook(lambda *_, name=name: seen.append(name))
        return model

    for model in (*map(make_model, ("gpt2", "gpt_neox", "olmo2", "phi3", "mixtral")), *map(make_todays, CASES)):
        Trainer(watched(model), TP).close()
    Trainer(watched(make_todays("gpt-oss")), Plan(world_size=2, blocks={"*.mlp": {"ep": 2}})).close()
    adapted = get_peft_model(make_model(), LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1))
    adapted.get_base_model().model.layers[0].mlp.act_fn.register_forward_hook(lambda _, args, output: 2 * output)
    Trainer(adapted, TP).close()
    assert not seen, "the trial ran copies of the hooks"
    model = watched(make_model())
    patch(lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).tanh() * mlp.up_proj(x)))(model.model.layers[0].mlp)
    assert_trains_like_one_process(worker, model, TP, BATCHES[:1])


def test_hooks_that_only_watch_and_element_wise_patches_train(on_ranks):
    on_ranks(2, harmless_code)


def hooked_partial_sums(worker):
    for model, path in [
        (make_model(), "down_proj"),
        (make_model("mixtral"), "experts"),
        (make_todays("qwen3-next"), "shared_expert"),
    ]:
        if worker.rank:  # Its peer must not wait for it.
            model.model.layers[0].mlp.get_submodule(path).register_forward_hook(clamped)
        with pytest.raises(InputError, match=f"on mlp.{path}. .*partial sum"):
            Trainer(model, TP)
    model = make_model()
    everywhere = register_module_forward_hook(lambda m, _, out: out.tanh() if type(m) is torch.nn.Linear else None)
    with everywhere, pytest.raises(InputError, match=r"on all modules\. .*partial sum"):
        Trainer(model, TP)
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
    with pytest.raises(InputError, match=r"logits_scaling.*families.md"):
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
