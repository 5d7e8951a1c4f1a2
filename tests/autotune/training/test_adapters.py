"""Going on from an adapter, exporting one, and tokens that were added to the tokenizer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.autotune.training.runs import assert_same_losses, metrics, passed, saved_base, write_chats
from tests.corpora import by_hand, byte_tokenizer
from tests.tiny import make_model
from tests.todays import make_todays
from tests.trainer.documents.alone import loss_alone
from tests.trainer.recipes.test_experts import USUAL

JOB = ["--data", "chats.jsonl", "--batch-tokens", 2000, "--lr", 1e-2, "--eps", 1e-4, "--no-tune"]


@pytest.fixture(autouse=True)
def _chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats("chats.jsonl", 6)


def loss_of(model, tokenizer="base"):
    tokenizer, lines = AutoTokenizer.from_pretrained(tokenizer), Path("chats.jsonl").read_text().splitlines()
    examples = [tuple(map(torch.tensor, by_hand(tokenizer, json.loads(line)["messages"]))) for line in lines]
    model.config._experts_implementation = "eager"
    return pytest.approx(loss_alone(model.eval(), examples).item(), rel=1e-4)


def same_tensors(*folders):
    first, second = (load_file(Path(folder, "adapter_model.safetensors")) for folder in folders)
    return first.keys() == second.keys() and all(torch.equal(values, second[key]) for key, values in first.items())


@pytest.mark.parametrize("case", ["llama", "glm4-moe", "gpt-oss", "qwen3_5_moe"])
def test_an_adapter_and_its_exports_load_and_a_new_run_goes_on_from_it(cli, case):
    saved_base(make_todays(case, vocab_size=263, max_position_embeddings=512, output_router_logits=False))
    lora = ["--model", "base", "--lora-rank", 2, "--lora-targets", ",".join(USUAL), "--checkpoint-every", 1]
    passed(cli("train", *lora, *JOB, "--steps", 2, "--nproc", 2, "--out", "first"))
    passed(cli("train", "--adapter", "first/adapter", *JOB, "--steps", 1, "--nproc", 1, "--out", "run"))
    passed(cli("export", "--checkpoint", "first", "--to", "hf", "--out", "merged"))
    passed(cli("export", "--checkpoint", "first/checkpoints/step-00000001", "--to", "adapter", "--out", "earlier"))
    shutil.copytree("first/checkpoints/step-00000002", "far/away/checkpoint")
    passed(cli("export", "--checkpoint", "far/away/checkpoint", "--to", "adapter", "--out", "bare"))
    kind = type(make_todays(case))
    assert metrics()[0]["loss"] == loss_of(kind.from_pretrained("merged")) != metrics("first")[0]["loss"]
    assert same_tensors("bare", "first/adapter")
    for folder, line in (("first/adapter", metrics()[0]), ("bare", metrics()[0]), ("earlier", metrics("first")[1])):
        assert line["loss"] == loss_of(PeftModel.from_pretrained(kind.from_pretrained("base"), folder))


def pefts(folder="theirs", **options):
    config = LoraConfig(**{"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options)
    (model := get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)).save_pretrained(folder)
    return model


def test_a_run_goes_on_from_pefts_own_and_resumes_without_it(cli):
    saved_base()
    model = pefts(use_rslora=True, trainable_token_indices=[260, 3])
    for out, steps in (("whole", 3), ("run", 1)):
        passed(cli("train", "--adapter", "theirs", *JOB, "--steps", steps, "--nproc", 2, "--out", out))
    assert metrics()[0]["loss"] == loss_of(model)
    pefts("other", use_rslora=True, trainable_token_indices=[260, 3])
    assert "did not start from this --adapter" in cli("train", "--adapter", "other", "--steps", 3, "--out", "run").err
    shutil.rmtree("theirs")
    passed(cli("train", "--adapter", "theirs", *JOB, "--steps", 3, "--out", "run"))
    assert_same_losses("run", "whole")


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        ({"use_dora": True}, [], "use_dora=True"),
        ({"rank_pattern": {"q_proj": 2}}, [], "differ by module"),
        ({"modules_to_save": ["lm_head"]}, [], "lm_head.weight is (263, "),
        ({"layers_to_transform": [0]}, [], "is absent there"),
        ({"init_lora_weights": "pissa"}, [], "changes the base"),
        ({}, ["--lora-alpha", 1], "an alpha of 8"),
    ],
)
def test_an_adapter_that_would_not_go_on_as_it_is_is_refused(refused, options, flags, cause):
    saved_base(), pefts(**options)
    assert cause in refused("train", "--adapter", "theirs", "--random-tokens", "--steps", 1, *flags)


def test_dropout_acts_in_training_alone_and_is_in_the_adapters_config(cli):
    saved_base(), write_chats("held.jsonl", 3)
    job = ["train", "--model", "base", *JOB, "--lora-rank", 2, "--steps", 3, "--nproc", 2, "--eval-data", "held.jsonl"]
    passed(cli(*job, "--out", "plain")), passed(cli(*job, "--lora-dropout", 0.5, "--out", "run"))
    assert metrics()[0]["loss"] == metrics("plain")[0]["loss"]
    assert metrics()[0]["grad_norm"] != pytest.approx(metrics("plain")[0]["grad_norm"], rel=1e-3)
    model = AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    Path("held.jsonl").replace("chats.jsonl")
    assert model.peft_config["default"].lora_dropout == 0.5 and metrics()[-1]["eval_loss"] == loss_of(model)


@pytest.mark.parametrize(("tied", "lora"), [(True, False), (False, False), (True, True), (False, True)])
def test_added_tokens_grow_the_embedding_and_train(cli, tied, lora):
    model = make_model(vocab_size=258, max_position_embeddings=512, tie_word_embeddings=tied)
    saved_base(model, byte_tokenizer([], None)), byte_tokenizer().save_pretrained("larger")
    Path("plan.json").write_text(json.dumps({"world_size": 3, "default": {"tp": 3}}))
    job = ["--model", "base", "--tokenizer", "larger", *JOB[:-1], *(["--lora-rank", 2] * lora), "--out", "run"]
    assert "grows from 258 to 263" in passed(cli("train", *job, "--plan", "plan.json", "--steps", 2)).err
    model.resize_token_embeddings(263)
    assert metrics()[0]["loss"] == loss_of(model, "larger")
    passed(cli("export", "--checkpoint", "run", "--to", "hf", "--out", "merged"))
    loaded = [(merged := AutoModelForCausalLM.from_pretrained("merged"))]
    kind, folder = (AutoPeftModelForCausalLM, "run/adapter") if lora else (AutoModelForCausalLM, "run/model")
    loaded.append(kind.from_pretrained(folder))
    if lora:
        passed(cli("train", "--adapter", folder, *JOB, "--steps", 1, "--nproc", 1, "--out", "next"))
        assert metrics("next")[0]["loss"] == loss_of(merged, "merged")
    passed(cli("train", "--steps", 3, "--nproc", 2, "--no-tune", "--out", "run"))
    assert all(metrics()[2]["loss"] == loss_of(each, "merged") for each in loaded)
    for end in ("get_input_embeddings", "get_output_embeddings"):
        assert getattr(merged, end)().weight[259].dist(getattr(model, end)().weight[259]) > 1e-2


def test_added_tokens_that_the_data_lacks_leave_the_model_as_it_is(cli):
    (tokenizer := byte_tokenizer()).add_tokens(["<image>"])
    saved_base(tokenizer=tokenizer)
    assert "grows" not in passed(cli("train", "--model", "base", *JOB, "--steps", 1, "--dry-run")).err


def test_an_adapter_from_4_bit_weights_goes_on_from_those(cli):
    saved_base(make_model(vocab_size=263, max_position_embeddings=512, hidden_size=36, intermediate_size=64))
    job = [*JOB, "--steps", 1, "--nproc", 1]
    passed(cli("train", "--model", "base", *job, "--lora-rank", 2, "--quantize", "nf4", "--out", "first"))
    passed(cli("export", "--checkpoint", "first", "--to", "adapter", "--out", "exported"))
    for adapter in ("first/adapter", "exported"):
        assert "frozen matrices are in nf4" in passed(cli("train", "--adapter", adapter, *job, "--dry-run")).err
