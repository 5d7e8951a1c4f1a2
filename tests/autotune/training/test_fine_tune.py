"""Chats, LoRA, a file of options and the export of a checkpoint, from the command line."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.faults.chaos import read_lines
from tests.corpora import TEMPLATE, by_hand, byte_tokenizer, opened, random_chats, turns, write_lines
from tests.tiny import SPECIAL, make_model, random_batch, write_config
from tests.trainer.data.test_chats import each_alone, every_example, examples
from tests.trainer.parallel.test_lora import CASES, adapted
from tests.trainer.reference import sgd
from trainer import Plan, Trainer, load_plan
from trainer.checkpoint import as_model
from trainer.data.batches import Batches
from trainer.data.order import Order
from trainer.models.finding import find_model
from trainer.models.lora.projections import new_adapters

pytestmark = pytest.mark.usefixtures("brief_profiles", "proofs_in_process")
CHATS = random_chats(random.Random(0), 40)
JOB = "--model base --data chats.jsonl --seq-len 64 --global-batch 4 --lr 0.003"
IDS = torch.arange(20)[None]


@pytest.fixture
def base(tmp_path):
    (model := make_model("mistral", vocab_size=263, tie_word_embeddings=True)).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": 262, "max_new_tokens": 5}')
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return model


def test_lora_on_chats_equals_a_plain_loop_over_peft(cli, base, tmp_path):
    """It is stopped after one epoch, and goes on under another plan, with the settings that it stored."""
    first = cli("train", *f"{JOB} --lora-rank 2 --eval-fraction 0.2 --epochs 1 --nproc 2 --out out".split())
    assert first.status == 0 and "<|assistant|>[[" in first.err and "Too long" not in first.err, first.err
    Path("plan.json").write_text('{"world_size": 3, "default": {"groups": [[0, 1], [2]]}, "micro_batches": 2}')
    assert cli("train", *["--plan", "plan.json", "--epochs", "2", "--out", "out"]).status == 0

    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    shape = find_model("base", lora=Plan(world_size=1, lora={"rank": 2}).lora).shape
    model.load_state_dict({f"base_model.model.{k}.default.weight": v for k, v in new_adapters(shape, 0)}, strict=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.003, weight_decay=0)
    training, held_out = opened("chats.jsonl", tmp_path / "cache", tokenizer := byte_tokenizer(), 263, 64, 0.2)
    batches, lines, seen = (
        Batches(training, Order(len(training.span), 64, 4, 0, True)),
        read_lines(Path("out/metrics.jsonl")),
        [],
    )
    for step, line in enumerate(lines):
        seen += (found := examples(batches.read(step)))
        optimizer.zero_grad()
        (loss := each_alone(model, found)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert line["scored_tokens"] == sum(label >= 0 for _, labels in found for label in labels)
    assert sorted(seen + every_example(held_out) * 2) == sorted(by_hand(tokenizer, chat) for chat in CHATS * 2)
    assert lines[-1]["eval_loss"] == pytest.approx(each_alone(model, every_example(held_out)).item(), rel=1e-4)

    assert cli("export", *["--checkpoint", "out", "--to", "hf", "--out", "merged"]).status == 0
    for folder, kind in (("out/adapter", AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)):
        loaded = kind.from_pretrained(folder)
        torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-3, rtol=1e-3)
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
        assert loaded.generation_config.eos_token_id == 262 and loaded.generate(IDS).shape[1] <= 25
    for change in ("--lora-rank 3", "--lora-alpha 1", "--lora-targets q_proj", "--eval-fraction 0.5"):
        ended = cli("train", *f"--epochs 3 --out out {change}".split())
        assert ended.status == 2 and f"holds another run: {change.split()[0]} is" in ended.err, ended.err


def test_a_base_model_is_saved_with_the_template_and_the_stop_token_that_it_learnt(cli, base, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("base/generation_config.json").write_text('{"eos_token_id": 257}')
    Path("own.jinja").write_text(template := f"Own. {TEMPLATE}")
    Path("job.yaml").write_text("out: ~/run\nchat_template: own.jinja\neval_fraction: 0.5")
    write_lines(Path("others.jsonl"), [{"messages": turns("other", "words")}])
    ended = cli("train", *f"{JOB} --nproc 1 --steps 1 --config job.yaml --eval-data others.jsonl".split())
    assert ended.status == 0 and "Held out: " in ended.err, ended.err
    Path("own.jinja").unlink()
    assert cli("export", "--checkpoint", "home/run", "--to", "hf", "--out", "exported").status == 0
    for folder in ("home/run/model", "exported"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == template
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == [257, 262]


def test_a_file_of_options_is_the_same_as_flags_and_flags_win(cli, base, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    write_lines(Path("a.jsonl"), [{"messages": chat} for chat in CHATS[:10]])
    write_lines(Path("b.jsonl"), [{"messages": chat} for chat in CHATS[10:]])
    options = "model: base\ndata: [a.jsonl, b.jsonl]\nseq-len: 64\nGlobal_Batch: 4\nlr: 3e-3\nepochs: 9\nnproc: 1\n"
    Path("job.yaml").write_text(f"{options}seed: 5\nwandb: yes\nmin_lr:\n", encoding="utf-16", newline="\r\n")
    assert cli("train", *["--config", "job.yaml", "--steps", "2", "--seed", "1", "--out", "one"]).status == 0
    assert cli("train", *f"{JOB} --nproc 1 --steps 2 --seed 1 --out two".split()).status == 0
    one, two = ([line["loss"] for line in read_lines(Path(out, "metrics.jsonl"))] for out in ("one", "two"))
    assert one == two and len(one) == 2
    (sent,) = Path("one/wandb").glob("offline-*/*.wandb")
    assert all(str(loss).encode() in sent.read_bytes() for loss in one)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("steps: 1\nlora_rnk: 8", "line 2: 'lora_rnk' is no option of this command. Is it lora_rank?"),
        ("steps: 1\nlr: 1\nlr: 2", "line 3: lr is given twice"),
        ("learning_rate: 1", "Is it lr?"),
        ("steps: many", "line 1: steps:"),
        ("steps: [1, 2]", "takes one plain value"),
        ("- steps", "must hold options"),
        ("steps: 'a", "cannot be read as YAML"),
        ("steps: 1\nepochs: 1", "one of --steps and --epochs"),
        ("steps: 1\nmodel: demo\nlora_rank: 2\nlora_targets: [q_proj, query]", "cannot target 'query'"),
        ("steps: 1\nmodel: demo\nlora_alpha: 2", "--lora-rank"),
        ("epochs: 1\nmodel: demo", "--epochs needs --data"),
    ],
)
def test_bad_options_are_refused(refused, content, cause):
    Path("job.yaml").write_text(content)
    assert cause in refused("train", "--config", "job.yaml")


def saved_after_a_step(worker, folder):
    """Each model's weights, under the name of its folder. An adapter is merged by peft."""
    models = {family: make_model(family, tie_word_embeddings=at % 2 == 0) for at, family in enumerate(SPECIAL)}
    models |= {f"lora-{family}": adapted(family, tied, **options) for family, (tied, options) in CASES.items()}
    logits = {}
    for name, model in models.items():
        with Trainer(model, Plan(world_size=2, zero=1, blocks={"layers.0.*": {"tp": 2}}), sgd) as trainer:
            trainer.step(random_batch(random.Random(0), 2, 8))
            trainer.save_checkpoint(folder / name).result()
            if weights := trainer.full_state_dict():
                model.load_state_dict(weights)
                model.config._experts_implementation = "eager"
                logits[name] = model.eval()(IDS).logits.detach().numpy()
        worker.report()
    return logits


def test_any_checkpoint_is_exported_as_the_same_model(cli, supervisor, tmp_path, monkeypatch):
    monkeypatch.setattr(as_model, "FILE_BYTES", 40_000)
    found = supervisor.call(saved_after_a_step, tmp_path, world_size=2, device_type="cpu", log=tmp_path / "log")[0]
    supervisor.dismiss()
    for name, logits in found.items():
        family = name.removeprefix("lora-")
        tied = CASES[family][0] if family != name else list(SPECIAL).index(name) % 2 == 0
        write_config(Path("config.json"), family, tie_word_embeddings=tied)
        ended = cli("export", "--checkpoint", name, "--to", "hf", "--model", "config.json", "--out", f"{name}.hf")
        assert ended.status == 0, (name, ended.err)
        options = {"experts_implementation": "eager", "attn_implementation": "eager", "output_loading_info": True}
        model, problems = AutoModelForCausalLM.from_pretrained(f"{name}.hf", **options)
        assert not any(problems.values()) and len(list(Path(f"{name}.hf").glob("*.safetensors"))) > 2, (name, problems)
        np.testing.assert_allclose(model(IDS).logits.detach(), logits, atol=1e-4, err_msg=name)


def test_a_released_checkpoint_is_exported_and_a_wrong_model_is_refused(cli, refused):
    fixtures = Path(__file__).parents[2] / "fixtures/v1"
    words = ["export", "--checkpoint", fixtures / "checkpoints", "--to", "hf", "--out", "out", "--model"]
    assert "is of another model" in refused(*words, write_config(Path("other.json")))
    assert cli(*words, fixtures / "config.json", "--dtype", "bfloat16").status == 0
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert "out" in refused(*words, fixtures / "config.json")


def test_a_search_and_a_prediction_know_of_lora(cli, tmp_path):
    write_config(Path("tiny.json"), vocab_size=400, hidden_size=144, intermediate_size=512)
    job = "--model tiny.json --nproc 2 --seq-len 8 --global-batch 2 --trials 2 --lora-rank 2 --out search"
    assert cli("run", *job.split()).status == 0
    plan, weights_bytes = load_plan("search/plan.json"), 4 * find_model("tiny.json").shape.elements
    assert plan.lora.rank == 2 and plan.measured.peak_memory_bytes < 1.5 * weights_bytes
    assert plan.predicted.peak_memory_bytes == pytest.approx(plan.measured.peak_memory_bytes, rel=0.15)
    assert cli("verify", "--plan", "search/plan.json").status == 0
    assert cli("train", *["--plan", "search/plan.json", "--steps", "1", "--out", "out"]).status == 0
    assert json.loads(Path("out/adapter/adapter_config.json").read_text())["r"] == 2

    model = Path(__file__).parents[3] / "benchmarks/models/llama-8b.json"
    job = f"plan --model {model} --hardware h100-sxm --world-size 1 --seq-len 4096 --global-batch 8 --out plan.json"
    job += " --host-memory 0"
    assert cli(*job.split()).status != 0, "16 bytes a weight do not fit"
    assert cli(*job.split(), "--lora-rank", 16).status == 0
    assert load_plan("plan.json").predicted.peak_memory_bytes > 16e9
