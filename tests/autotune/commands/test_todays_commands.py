"""The commands, on hybrid, multimodal and unknown models."""

import json
import random
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.faults.chaos import read_lines
from tests.corpora import byte_tokenizer, opened, random_chats, write_lines
from tests.tiny import write_config
from tests.todays import CASES, make_todays, write_todays
from tests.trainer.data.test_chats import each_alone, every_example
from trainer import load_plan
from trainer.models.configs import read_model
from trainer.models.finding import find_model

pytestmark = pytest.mark.usefixtures("brief_profiles", "proofs_in_process")
IDS = torch.arange(20)[None]


@pytest.mark.parametrize("case", ["qwen3_5_moe", "gpt-oss"])
@pytest.mark.parametrize("lora", ["", pytest.param("--lora-rank 2", marks=pytest.mark.slow)])
def test_a_search_and_a_run_on_chats(cli, tmp_path, case, lora):
    """The chats make one step. Its loss is that of each chat alone, whether or not the model can pack them."""
    (model := make_todays(case, vocab_size=263, output_router_logits=False)).save_pretrained("base")
    model.config._experts_implementation = "eager"  # The default refuses widths such as 29.
    (tokenizer := byte_tokenizer()).save_pretrained("base")
    write_lines(Path("chats.jsonl"), [{"messages": chat} for chat in random_chats(random.Random(0), 4)])
    search = cli("run", *f"--model base --nproc 2 --seq-len 64 --global-batch 4 --trials 3 {lora} --out search".split())
    assert search.status == 0 and "The model has a built-in table." in search.err, search.err
    assert load_plan("search/plan.json").verified and Path("search/report.html").exists()
    run = cli(
        "train", "--plan", "search/plan.json", "--data", "chats.jsonl", "--epochs", 2, "--lr", 0.01, "--out", "out"
    )
    assert run.status == 0 and ("each chat has a row of its own" in run.err) == (case != "gpt-oss"), run.err
    first, second = read_lines(Path("out/metrics.jsonl"))
    chats = every_example(opened("chats.jsonl", tmp_path / "cache", tokenizer, 263, 64))
    assert first["loss"] == pytest.approx(each_alone(model, chats).item(), rel=1e-4) and second["loss"] < first["loss"]

    assert cli("export", "--checkpoint", "out", "--to", "hf", "--out", "exported").status == 0
    exported, base = (
        type(model).from_pretrained(name, experts_implementation="eager") for name in ("exported", "base")
    )
    options = {"experts_implementation": "eager"}
    saved = (
        PeftModel.from_pretrained(base, "out/adapter") if lora else type(model).from_pretrained("out/model", **options)
    )
    torch.testing.assert_close(saved(IDS).logits, exported(IDS).logits, atol=1e-4, rtol=1e-4)
    assert each_alone(exported, chats).item() < second["loss"]
    encoders = [name for name in model.state_dict() if ".visual." in name]
    assert bool(encoders) == (case != "gpt-oss")
    for result in (exported, *[saved] * (not lora)):
        assert all(torch.equal(result.state_dict()[name], model.state_dict()[name]) for name in encoders)


@pytest.mark.parametrize("case", ["nemotron-h", "gemma4", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def test_a_search_profiles_every_kind_of_block(cli, case):
    write_todays(Path("tiny.json"), case)
    ended = cli(
        "run", "--model", "tiny.json", "--nproc", 2, "--seq-len", 8, "--global-batch", 2, "--trials", 2, "--out", "out"
    )
    assert ended.status == 0, ended.err
    profiled = {sample["block"] for sample in json.loads(Path("out/profile.json").read_text())["blocks"]}
    assert profiled == find_model("tiny.json").shape.classes.keys()
    assert cli("verify", "--plan", "out/plan.json", "--memory-limit", "1MiB").status == 0, "on some layers at a time"
    assert cli("train", "--plan", "out/plan.json", "--steps", 1, "--out", "run").status == 0


def test_a_model_with_whole_layers_from_the_search_to_its_export(cli):
    write_config(Path("tiny.json"), "opt", ffn_dim=53, word_embed_proj_dim=36, head_dim=None, num_key_value_heads=None)
    ended = cli(
        "run", "--model", "tiny.json", "--nproc", 2, "--seq-len", 8, "--global-batch", 4, "--trials", 2, "--out", "out"
    )
    assert ended.status == 0 and "Ruled out: tensor parallelism in the layers" in ended.err, ended.err
    assert cli("predict", "--plan", "out/plan.json", "--hardware", "h100-sxm").status == 0
    assert cli("train", "--plan", "out/plan.json", "--steps", 2, "--out", "run").status == 0
    assert cli("export", "--checkpoint", "run", "--to", "hf", "--out", "exported").status == 0
    saved, exported = map(AutoModelForCausalLM.from_pretrained, ("run/model", "exported"))
    assert torch.equal(saved(IDS).logits, exported(IDS).logits)


@pytest.mark.parametrize("case", CASES)
def test_a_prediction_needs_only_the_config_and_counts_the_stock_models_parameters(cli, case):
    path = write_todays(Path("config.json"), case, quantization_config={"quant_method": "gptq"})
    stock, shape = read_model("", "", json.loads(path.read_text()), False)[0], find_model(path).shape
    encoders = sum(torch.Size(param.shape).numel() for param in shape.encoders if not param.buffer)
    assert shape.elements + encoders == sum(param.numel() for param in stock.parameters())
    ended = cli(
        "plan", "--model", path, "--hardware", "h100-sxm", "--world-size", 4, "--seq-len", 32, "--out", "plan.json"
    )
    assert ended.status == 0 and "built-in table" in ended.out, ended.err


def test_kinds_of_mixer_are_searched_apart(tmp_path):
    classes = find_model(write_todays(tmp_path / "config.json", "qwen3.5")).shape.classes
    assert [blocks[0].variant for blocks in classes.values() if blocks[0].mixes_sequence] == [
        "linear_attention",
        "full_attention",
    ]
