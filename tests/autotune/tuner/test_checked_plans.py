"""No command trains under, or writes, a plan that needed the check against one process and did not pass it."""

import json
from pathlib import Path

import pytest
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MistralConfig, MistralForCausalLM
from transformers.models.mistral.modeling_mistral import MistralMLP

from autotune.training import start as command
from benchmarks.faults.chaos import Fault, read_lines
from tests.autotune.commands.test_verify import Planted, doubled
from tests.tiny import write_config
from trainer import Family, InputError, Plan, RunError, load_plan
from trainer.checkpoint.format import list_checkpoints
from trainer.families import FAMILIES
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model
from trainer.verify import check, shards

TP = {"world_size": 2, "default": {"tp": 2}}


class SquashingMlp(MistralMLP):
    """It is right while it is whole, and wrong when it is cut."""

    def forward(self, hidden):
        return torch.tanh(300 * super().forward(hidden))


class Squashing(MistralForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = SquashingMlp(config)


@pytest.fixture
def squashing(monkeypatch):
    """Gives the type "mistral" that code, beside its built-in table."""
    monkeypatch.setitem(MODEL_FOR_CAUSAL_LM_MAPPING._extra_content, MistralConfig, Squashing)


def test_a_wrong_table_is_refused_even_under_a_plan_that_was_verified(train, monkeypatch):
    write_config(Path("tiny.json"), "granite")
    monkeypatch.setitem(FAMILIES, "granite", Family())
    for plan in (TP, {"world_size": 1, "verified": {"largest_error": 1e-6, "layers": 2}}):
        ended = train(plan, 2)
        assert ended.status == 2 and "The gradient of" in ended.err and "families.md" in ended.err, ended.err
        assert not read_lines(Path("out/metrics.jsonl")) and not Path("out/model").exists()


def test_a_models_own_code_is_checked_at_each_start(train, squashing):
    ended = train({"world_size": 2}, 1)
    assert ended.status == 0 and "The plan matches one process" in ended.err, ended.err
    ended = train(TP, 2)
    assert ended.status == 2 and "first differs in the output of model.layers.0.mlp" in ended.err, ended.err
    assert list(list_checkpoints(Path("out/checkpoints"))) == [1]


def test_a_run_that_was_begun_before_the_check_goes_on(train, squashing, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(command, "check_plan", lambda *_: None)
        assert train(TP, 1).status == 0
    ended = train(TP, 2)
    assert ended.status == 0 and "begun without that check" in ended.err, ended.err


@pytest.mark.parametrize("degree", [2, 1])
def test_the_plan_that_a_recovery_takes_is_checked(train, squashing, degree):
    plan = {"world_size": 3, "fallbacks": [{"world_size": 2, "default": {"tp": degree}, "zero": 1}]}
    ended = train(plan, 5, faults=[Fault(3, "forward", 2)])
    (saved,) = list_checkpoints(Path("out/checkpoints"))
    if degree == 1:
        assert (ended.status, saved) == (0, 5), ended.err
    else:
        assert (ended.status, saved) == (1, 2) and "fails under the plan that is left" in ended.err, ended.err


def no_copy(*_):
    raise InputError("No shrunken copy of it trains.")


@pytest.mark.parametrize("case", ["sound", "wrong", "no copy"])
def test_a_winner_whose_check_does_not_fit_is_checked_on_a_copy(cli, searched, copied, monkeypatch, case):
    (copied / "plan.json").unlink()
    monkeypatch.setattr("trainer.verify.cases.Case.needed_bytes", 2**60)
    if case == "wrong":
        monkeypatch.setattr(check, "compare_rank", Planted(doubled))
    if case == "no copy":
        monkeypatch.setattr(shards, "shrunken", no_copy)
    ended = cli("run", *searched.job, "--trials", 7, "--out", copied)
    if case == "sound":
        assert ended.status == 0 and load_plan(copied / "plan.json").verified.largest_error < 1e-4, ended.err
    else:
        assert ended.status == 1 and not (copied / "plan.json").exists()
        assert ("model.norm.weight" if case == "wrong" else "cannot be checked") in ended.err
        assert "verified" not in json.loads((copied / "plan.unverified.json").read_text())


def test_with_no_shrunken_copy_a_tuned_plan_is_checked_on_its_own_layers_or_not_used(supervisor, monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "shrunken", no_copy)
    source = find_model(write_config(tmp_path / "tiny.json"))
    layout = resolve(Plan(**TP), source.shape)

    def run(*args, world_size):
        return supervisor.call(*args, world_size=world_size, device_type="cpu", log=tmp_path / "log", silence_s=120)

    with pytest.raises(RunError, match=r"cannot be checked.*No shrunken copy.*Even with one layer"):
        shards.ShardingChecks(source, lambda: 2**18).require_sound(layout, run, 0)
    shards.ShardingChecks(source, lambda: 2**30).require_sound(layout, run, 0)
    monkeypatch.setattr(check, "compare_rank", Planted(doubled))
    with pytest.raises(RunError, match=r"model\.norm\.weight"):
        shards.ShardingChecks(source, lambda: 2**30).require_sound(layout, run, 0)
