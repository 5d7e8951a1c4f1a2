"""Mixes of sources, and runs with each part of a recipe that are killed and resumed."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from benchmarks.faults.chaos import Fault, Saboteur
from tests.autotune.training.runs import assert_same_losses, metrics, passed, saved_base, write_pairs, write_texts
from tests.corpora import byte_tokenizer
from tests.todays import make_todays
from trainer import Plan
from trainer.models.finding import find_model
from trainer.run.config.prepare import prepare
from trainer.run.config.settings import Settings
from trainer.run.controller import recovery

SOURCES = {"a.jsonl": (300, 12), "b.jsonl": (40, 200), "c.jsonl": (7, 40)}  # Each has its count and its longest text.
MIX = ("a.jsonl:0.6", "b.jsonl:0.35", "c.jsonl:0.05")
SIZES = {"tokens": {"batch_tokens": 256, "seq_len": 256}, "rows": {"global_batch": 4, "seq_len": 32}}


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    """Each source has a letter of its own, in both cases."""
    monkeypatch.chdir(tmp_path)
    saved_base()
    for name, (count, most) in SOURCES.items():
        write_texts(name, count, name[0] + name[0].upper(), most)


def flags(size, data=MIX):
    sized = [word for key, value in SIZES[size].items() for word in (f"--{key.replace('_', '-')}", value)]
    return ["--model", "base", *sized, *(word for name in data for word in ("--data", name))]


def batches(size, data=MIX, seed=0):
    settings = Settings(steps=1000, data=data, seed=seed)
    with prepare(Plan(world_size=1, **SIZES[size]), find_model("base"), settings, Path("dry"), dry=True) as job:
        return job.data.batches()


@pytest.mark.parametrize("size", SIZES)
def test_a_mix_keeps_its_weights_over_1000_steps(size):
    reader, tokenizer, tokens = batches(size), byte_tokenizer(), Counter()
    for rows in map(reader.read, range(1000)):
        for ids, padding in zip(rows.ids, rows.ids < 0 if rows.padding is None else rows.padding, strict=True):
            letters = tokenizer.decode(ids[~padding]).lower().replace("</s>", "$")
            tokens.update(re.sub(r"(\w)\$", r"\1\1", letters).replace("$", letters[1:2]))  # A text's end counts too.
    shares = [tokens[letter] / tokens.total() for letter in "abc"]
    assert shares == pytest.approx([0.6, 0.35, 0.05], rel=0.01)


@pytest.mark.parametrize("size", SIZES)
def test_a_steps_batch_depends_only_on_the_seed_and_the_step(size):
    in_order = batches(size)
    expected = [in_order.read(step).ids for step in range(700)]
    jumping, reseeded = batches(size, MIX[::-1]), batches(size, seed=1)
    assert all(np.array_equal(jumping.read(step).ids, expected[step]) for step in (699, 3, 400, 0))
    assert not np.array_equal(reseeded.read(3).ids, expected[3])


@pytest.mark.parametrize("size", SIZES)
def test_a_new_mix_must_be_asked_for_and_keeps_the_optimizer_and_each_sources_place(cli, size):
    common, later = ["--nproc", 1, "--no-tune", "--lr", 1e-3, "--steps"], ("a.jsonl:1", "b.jsonl:1e-9")
    passed(cli("train", *flags(size, ["a.jsonl"]), *common, 6, "--out", "alone"))
    passed(cli("train", *flags(size, ["a.jsonl"]), *common, 3, "--out", "run"))
    ended = cli("train", *flags(size, later), *common, 6, "--out", "run")
    assert ended.status == 2 and "add --new-mix" in ended.err
    ended = passed(cli("train", *flags(size, later), *common, 5, "--out", "run", "--new-mix"))
    assert "From step 4 to step 5, the mix has about" in ended.err and "already" in ended.err
    passed(cli("train", "--steps", 6, "--out", "run"))
    assert_same_losses("run", "alone")


RECIPES = {
    "mix": [*flags("tokens"), "--schedule", "wsd", "--decay-ratio", 0.5, "--warmup-ratio", 0.2, "--betas", "0.8,0.95"],
    "muon": [*flags("rows"), "--optimizer", "muon", "--weight-decay", 0.1, "--router-bias-rate", 0.01],
    "dpo": flags("tokens", ["pairs.jsonl"]),
}


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("name", RECIPES)
def test_a_run_that_loses_a_rank_and_resumes_on_others_has_the_unbroken_losses(cli, monkeypatch, name, copies):
    """With one copy it goes back to its checkpoint, and with two it goes on from the survivors' state."""
    saved_base(make_todays("glm4-moe", vocab_size=263, max_position_embeddings=512)), write_pairs("pairs.jsonl", 9)
    recipe = [*RECIPES[name], "--lr", 1e-3, "--eps", 1e-4, *(["--decay-steps", 8] if name == "mix" else [])]
    passed(cli("train", *recipe, "--steps", 8, "--nproc", 1, "--no-tune", "--out", "unbroken"))
    plan = {"world_size": 3, "copies": copies, "zero": 3, "blocks": {"layers.1.mlp": {"ep": 3}, "*.attn": {"tp": 3}}}
    Path("plan.json").write_text(json.dumps(plan))
    Path("marks").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", saboteur := Saboteur([Fault(4, "backward", 1)], Path("marks").absolute()))
        passed(cli("train", *recipe, "--steps", 6, "--plan", "plan.json", "--checkpoint-every", 2, "--out", "run"))
    passed(cli("train", "--steps", 8, "--nproc", 4, "--no-tune", "--out", "run"))
    assert saboteur.struck and [metrics()[at]["world_size"] for at in (0, 5, 7)] == [3, 2, 4]
    assert_same_losses("run", "unbroken", 1e-3 if name == "muon" else 1e-4)  # Muon's steps round in bf16.
    assert all(line["expert_load"] >= 1 and 0 <= line["idle_experts"] < 1 for line in metrics())
