"""`autotune verify` passes right plans, and names the parameter behind each planted fault."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from autotune import verify
from tests.tiny import SPECIAL, make_model, write_config
from trainer import Plan, load_plan
from trainer.blocks.block import ShardedBlock
from trainer.engine.model import ShardedModel
from trainer.layout import order
from trainer.layout.resolving import resolve
from trainer.layout.shape import Param
from trainer.models.finding import find_model
from trainer.verify import check, compare
from trainer.verify.cases import plan_cases

UNEVEN = {
    "world_size": 3,
    "zero": 3,
    "default": {"groups": [[0, 1], [2]]},
    "blocks": {"layers.1.*": {"tp": 3, "recompute": True}},
}


@pytest.fixture
def verified(cli, tmp_path):
    def run(family, *options, plan=UNEVEN, **changes):
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        model = write_config(tmp_path / "tiny.json", family, **changes)
        return cli("verify", "--plan", "plan.json", "--model", model, *options)

    return run


def test_a_deep_model_with_a_padding_token_passes_from_random_weights(verified):
    """Its padding row starts at zero, where each norm multiplies the gradient by hundreds."""
    deep = {"num_hidden_layers": 20, "initializer_range": 0.1, "attention_bias": False, "mlp_bias": False}
    ended = verified("llama", plan={"world_size": 2}, pad_token_id=2, **deep)
    assert ended.status == 0, ended.err


@pytest.mark.parametrize("family", SPECIAL)
def test_each_family_passes_with_dropout_configured(verified, family):
    ended = verified(
        family, **({"resid_pdrop": 0.5, "attn_pdrop": 0.5} if family == "gpt2" else {"attention_dropout": 0.5})
    )
    assert ended.status == 0 and "all 2 layers" in ended.out, ended
    rows = [line.split() for line in ended.out.splitlines() if re.match(r"\S+\.\S+ +\d", line)]
    assert [row[0] for row in rows if len(row) == 3] and {row[0] for row in rows} == set(
        dict(make_model(family).named_parameters())
    )
    assert max(float(error) for row in rows for error in row[1:]) < 1e-4


def unsummed(patch):
    """A norm that the whole group holds keeps its partial gradient."""
    buckets = order.gradient_buckets

    def faulty(layout):
        name, found = "model.layers.1.self_attn.q_norm.weight", buckets(layout)
        for bucket in found:
            if (name, range(8)) in bucket.pieces:
                bucket.pieces.remove((name, range(8)))
                bucket.elements -= 8
        return found + [order.Bucket((rank,), "embed", 8, [(name, range(8))]) for rank in range(layout.world_size)]

    patch.setattr("trainer.engine.engine.gradient_buckets", faulty)


def summed_again(patch):
    """A norm's gradient is summed at each accumulation pass too. With one pass, nothing would be wrong."""
    run = ShardedModel.backward

    def faulty(self, *args):
        torch.distributed.all_reduce(self.params["model.layers.1.self_attn.k_norm.weight"].grad)
        return run(self, *args)

    patch.setattr(ShardedModel, "backward", faulty)


def not_updated(patch):
    """One rank's optimizer lacks one parameter."""
    sgd = compare._sgd
    forgetful = torch.distributed.get_rank() == 2
    patch.setattr(
        compare, "_sgd", lambda params: sgd(params[:-1] if forgetful and isinstance(params, list) else params)
    )


def bias_on_each_rank(patch):
    adapt = ShardedBlock.adapt

    def faulty(self, *args):
        adapt(self, *args)
        if self._block.name == "layers.1.mlp":
            self._module.c_proj.bias, self._bias = self._bias, None
            self._module.c_proj.register_forward_hook(lambda *_: None)  # So that the module itself runs.

    patch.setattr(ShardedBlock, "adapt", faulty)


def cut_contiguously(patch):
    spans = Param.spans

    def faulty(self, units, total):
        if self.name == "model.layers.1.mlp.gate_up_proj.weight":
            return (range(2 * units.start, 2 * units.stop),)
        return spans(self, units, total)

    patch.setattr(Param, "spans", faulty)


class Planted:
    def __init__(self, fault):
        self.fault = fault

    def __call__(self, *args):
        self.fault(pytest.MonkeyPatch())
        return compare.compare_rank(*args)


@pytest.mark.parametrize(
    ("fault", "family", "named"),
    [
        (unsummed, "qwen3", "The gradient of model.layers.1.self_attn.q_norm.weight is off"),
        (summed_again, "qwen3", "The gradient of model.layers.1.self_attn.k_norm.weight is off"),
        (not_updated, "llama", "The update of model.norm.weight is off"),
        (bias_on_each_rank, "gpt2", "first differs in the output of transformer.h.1.mlp"),
        (cut_contiguously, "phi3", "first differs in the output of model.layers.1.mlp"),
    ],
)
def test_a_planted_fault_is_named(verified, monkeypatch, fault, family, named):
    monkeypatch.setattr(check, "compare_rank", Planted(fault))
    ended = verified(family)
    assert ended.status == 1 and named in ended.err and "WRONG" in ended.out, ended.err
    if "forward" not in ended.err:
        assert "other" not in ended.err, "no innocent parameter is blamed"


def doubled(patch, factor=2):
    run = ShardedModel.backward

    def faulty(self, *args):
        grad = run(self, *args)
        self.params["model.norm.weight"].grad.mul_(factor)
        return grad

    patch.setattr(ShardedModel, "backward", faulty)


def test_run_writes_no_plan_that_fails_the_check(cli, searched, copied, monkeypatch):
    assert load_plan(copied / "plan.json").verified.largest_error < 1e-4
    (copied / "plan.json").unlink()
    monkeypatch.setattr(check, "compare_rank", Planted(doubled))
    ended = cli("run", *searched.job, "--trials", 7, "--out", copied)
    assert ended.status == 1 and "model.norm.weight" in ended.err and not (copied / "plan.json").exists()
    assert load_plan(copied / "plan.unverified.json") == searched.plan.model_copy(update={"verified": None})
    assert "plan.unverified.json" in ended.err


def test_an_error_is_judged_against_the_stock_models_own_rounding(verified, monkeypatch):
    monkeypatch.setattr(check, "TOLERANCE", 1e-9)  # As if the model were large.
    assert verified("llama").status == 0
    monkeypatch.setattr(check, "compare_rank", Planted(partial(doubled, factor=1.001)))
    assert "The gradient of model.norm.weight is off" in verified("llama").err


def test_a_model_over_the_limit_is_checked_a_few_layers_at_a_time(verified):
    plan = {**UNEVEN, "blocks": {"layers.5.mlp": {"tp": 3}}}
    ended = verified("qwen3_moe", "--memory-limit", "1MB", plan=plan, num_hidden_layers=8, mlp_only_layers=[0, 1])
    assert ended.status == 0 and "3 of 8 layers" in ended.out, ended
    assert set(re.findall(r"layers\.(\d)", ended.out)) == {"0", "2", "5"}


def test_the_cases_for_a_large_model_fit_a_gpu(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    shape = find_model(write_config(tmp_path / "70b.json", **sizes, **heads)).shape
    plan = Plan(world_size=8, default={"tp": 8}, blocks={"layers.7?.attn": {"tp": 4}})
    (case,) = plan_cases(plan, resolve(plan, shape), 72 * 2**30, 72 * 2**30)
    assert case.layers == [0, 70] and case.plan.micro_batches == 2
    with pytest.raises(ValueError, match="Even with one layer"):
        plan_cases(plan, resolve(plan, shape), 2**33, 2**33)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({"global_batch": 64}, 7),  # The other pass has one more.
        ({}, 7),
        ({"global_batch": 64, "micro_batches": 16}, 4),  # Training takes one chunk too.
        ({"global_batch": 64, "default": {"tp": 4}}, 4),
        ({"global_batch": 60, "shares": [2, 1, 1, 1]}, 9),
    ],
)
def test_the_check_has_enough_sequences_for_a_mixers_chunks(tmp_path, fields, rows):
    shape = find_model(write_config(tmp_path / "tiny.json")).shape
    plan = Plan(**{"world_size": 4, "default": {"tp": 4, "chunks": 4}} | fields)
    whole = replace(shape, blocks=tuple(replace(block, projected=False) for block in shape.blocks))
    (case,), (built_in,) = (plan_cases(plan, resolve(plan, each), 2**33, 2**33) for each in (whole, shape))
    assert (case.rows, built_in.rows) == (2 * rows + 1, 9)


def test_stored_weights_from_python(sharing, monkeypatch, tmp_path):
    make_model("mixtral").bfloat16().save_pretrained(tmp_path)
    with sharing():
        assert 0 < verify(Plan(**UNEVEN), tmp_path, quiet=True) < 1e-4
