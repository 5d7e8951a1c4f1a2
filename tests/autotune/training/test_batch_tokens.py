"""Steps that are sized in tokens, through the commands."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from autotune.study.record import Study
from benchmarks.faults.chaos import read_lines
from benchmarks.report import MODELS
from tests.corpora import byte_tokenizer, write_lines
from tests.tiny import make_model, write_config
from tests.todays import make_todays
from tests.trainer.documents.alone import loss_alone
from trainer import load_plan

TRAIN = ["train", "--model", "base", "--data", "texts.jsonl", "--lr", 1e-3]
LENGTHS = [20, 700, 35, 8, 260, 41, 15, 60, 33, 90, 12, 25]


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    written = ["".join(rng.choices("abcdefgh ", k=length)) for length in LENGTHS]
    write_lines(Path("texts.jsonl"), [{"text": text} for text in written])
    return written


def saved(model):
    model.save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    return model


def base(longest=1024):
    return saved(make_model(vocab_size=263, max_position_embeddings=longest))


def alone(model, texts, longest):
    """Returns the loss of each text alone, in pieces of `longest`."""
    tokenizer = byte_tokenizer()
    whole = (torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id]) for text in texts)
    return loss_alone(model, [(piece, piece) for ids in whole for piece in ids.split(longest) if len(piece) > 1]).item()


def metrics(out="run"):
    return read_lines(Path(out, "metrics.jsonl"))


@pytest.mark.parametrize(("case", "longest"), [("llama", 1024), ("llama", 300), ("qwen3.5", 1024)])
def test_a_step_trains_each_text_alone_and_splits_only_what_the_model_cannot_take(cli, texts, case, longest):
    model = (
        base(longest) if case == "llama" else saved(make_todays(case, vocab_size=263, max_position_embeddings=longest))
    )
    ended = cli(*TRAIN, "--batch-tokens", 2000, "--epochs", 1, "--nproc", 2, "--no-tune", "--out", "run")
    assert ended.status == 0, ended
    (line,) = metrics()
    assert line["loss"] == pytest.approx(alone(model, texts, longest), rel=1e-4)
    assert line["documents"] == len(texts) + 2 * (longest == 300) and line["imbalance"] < 1.1
    assert line["longest_document"] == longest or 700 < line["longest_document"] < 704
    assert "the busiest rank has" in Path("run/report.html").read_text()


def test_it_is_the_default_and_a_resume_on_other_ranks_has_the_same_steps(cli):
    base()
    whole = cli(*TRAIN, "--epochs", 2, "--nproc", 2, "--no-tune", "--out", "whole", "--audit-every", 2)
    assert whole.status == 0 and "about 256 tokens a step, in documents of up to 704" in whole.err, whole
    assert sum(line["documents"] for line in metrics("whole")) == 2 * len(LENGTHS)
    assert cli(*TRAIN, "--steps", 2, "--nproc", 2, "--no-tune", "--out", "run").status == 0
    assert cli(*TRAIN, "--epochs", 2, "--nproc", 3, "--out", "run").status == 0
    assert [line["loss"] for line in metrics()] == pytest.approx([line["loss"] for line in metrics("whole")], rel=1e-4)
    for other in (["--batch-tokens", 300], ["--global-batch", 2]):
        ended = cli(*TRAIN, "--epochs", 3, "--out", "run", *other)
        assert ended.status == 2 and "holds another run" in ended.err and "batch_tokens is 256 there" in ended.err


def test_held_out_texts_are_each_evaluated_alone(cli, texts):
    model = base()
    held = [text.upper() for text in texts[:4]]
    write_lines(Path("held.jsonl"), [{"text": text} for text in held])
    ended = cli(*TRAIN[:-1], 0, "--eval-data", "held.jsonl", "--steps", 1, "--nproc", 2, "--no-tune", "--out", "run")
    assert ended.status == 0 and metrics()[0]["eval_loss"] == pytest.approx(alone(model, held, 1024), rel=1e-4), ended


def test_a_fraction_is_held_out_in_whole_texts(cli, texts):
    model = base()
    ended = cli(*TRAIN[:-1], 0, "--eval-fraction", 0.1, "--steps", 1, "--nproc", 1, "--no-tune", "--out", "run")
    assert ended.status == 0 and metrics()[0]["eval_loss"] == pytest.approx(alone(model, texts[-3:], 1024), rel=1e-4), (
        ended
    )


def test_an_export_has_a_row_for_each_replica_and_says_how_many_tokens_that_is(cli):
    plan = {"model": str(MODELS / "llama-8b.json"), "world_size": 64, "seq_len": 8192, "batch_tokens": 4 * 8192}
    Path("plan.json").write_text(json.dumps(plan | {"default": {"tp": 8}}))
    ended = cli("export", "--plan", "plan.json", "--to", "megatron", "--out", "run.sh")
    assert "--global-batch-size=8" in Path("run.sh").read_text() and "2.00 times as many tokens" in ended.out, ended


def test_rows_keep_documents_apart_unless_told_not_to(cli, texts):
    model, rows = base(2048), [*TRAIN, "--seq-len", 2048, "--global-batch", 1, "--steps", 1, "--nproc", 1, "--no-tune"]
    assert cli(*rows, "--out", "run").status == cli(*rows, "--no-separate-documents", "--out", "joined").status == 0
    assert metrics()[0]["loss"] == pytest.approx(alone(model, texts, 2048), rel=1e-4)
    assert metrics("joined")[0]["loss"] != pytest.approx(metrics()[0]["loss"], rel=2e-4)


def test_token_ids_end_at_the_end_of_text_token_and_lose_none(cli):
    ids = np.random.default_rng(0).integers(3, 131, 500)
    ids[[9, 199, 209]] = 2
    np.save("ids.npy", ids)
    job = ["--model", write_config(Path("tiny.json")), "--data", "ids.npy", "--batch-tokens", 500, "--epochs", 1]
    assert cli("train", *job, "--nproc", 1, "--no-tune", "--out", "run").status == 0
    (line,) = metrics()
    assert (line["documents"], line["longest_document"]) == (1 + 3 + 1 + 5, 64)
    assert line["tokens_per_s"] * line["step_time_s"] == pytest.approx(500)


def test_a_search_writes_a_plan_that_every_command_takes(cli):
    base()
    search = cli(
        "run", "--model", "base", "--data", "texts.jsonl", "--batch-tokens", 512, "--trials", 3, "--out", "tune"
    )
    assert search.status == 0 and "the busiest rank is predicted to have" in search.err, search
    plan = load_plan("tune/plan.json")
    assert (plan.batch_tokens, plan.global_batch, plan.seq_len) == (512, None, 704) and plan.verified
    assert "Half of the tokens are in documents of 70" in Path("tune/report.html").read_text()
    for trial in (trial for trial in Study(Path("tune")).trials() if trial.state == "complete"):
        assert 0.75 < trial.predicted_peak_memory_bytes / trial.peak_memory_bytes < 1.5
    assert cli("train", "--plan", "tune/plan.json", "--data", "texts.jsonl", "--steps", 2, "--out", "run").status == 0
    assert all(line["documents"] for line in metrics())
    assert cli("predict", "--plan", "tune/plan.json", "--hardware", "h100-sxm").status == 0
    own = json.loads(cli("predict", "--plan", "tune/plan.json", "--hardware", "tune/profile.json", "--json").out)
    assert own["step_time_s"] == pytest.approx(plan.predicted.step_time_s, rel=0.01)
    assert (
        cli("plan", "--model", "base", "--world-size", 2, "--hardware", "tune/profile.json", "--out", "p.json").status
        == 0
    )
    assert load_plan("p.json").size == plan.size
    ended = cli("train", "--plan", "tune/plan.json", "--data", "texts.jsonl", "--steps", 2, "--global-batch", 2)
    assert ended.status == 2 and "sizes its step by batch_tokens" in ended.err


def test_a_run_tunes_on_its_own_documents(cli):
    base()
    ended = cli(*TRAIN, "--steps", 12, "--nproc", 2, "--out", "run")
    assert ended.status == 0 and load_plan("run/plan.json").batch_tokens == 256, ended


def test_a_search_that_was_begun_in_joined_rows_resumes_in_them(cli):
    base()
    job = ["run", "--model", "base", "--data", "texts.jsonl", "--nproc", 1, "--out", "tune"]
    assert cli(*job, "--trials", 1, "--no-separate-documents").status == 0
    study = Study(Path("tune"), writable=True)
    study.set("job", {key: value for key, value in study.get("job").items() if key != "batch_tokens"})
    ended = cli(*job, "--trials", 2)
    assert ended.status == 0 and "Resuming" in ended.err and "--no-separate-documents" in ended.out, ended


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--batch-tokens", 64, "--global-batch", 2], "two ways to size a step"),
        (["--batch-tokens", 64, "--no-separate-documents"], "keeps its documents apart"),
        (["--batch-tokens", 0], "batch_tokens"),
        (["--batch-tokens", 2**29], "batch_tokens"),
    ],
)
def test_a_size_that_cannot_be_is_refused(cli, options, words):
    base()
    ended = cli(*TRAIN, "--steps", 1, *options)
    assert ended.status == 2 and words in ended.err, ended
