"""Bad input: one message, status 2, no worker started, and nothing overwritten."""

import json
from types import SimpleNamespace

import pytest

from tests.tiny import make_model, write_config


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--model", "./absent"], "is not a file, a folder or 'demo'"),
        (["--model", "no such model"], "is not a file, a folder or 'demo'"),
        (["--model", "vit.json"], "has no causal language model of the type 'vit'"),
        (["--model", "empty.json"], "has no model_type"),
        (["--model", "deep.json"], "The limit is 1024"),
        (["--model", "typo.json"], "cannot build a model"),
        (["--model", "bare"], "give the path of its config.json"),
        (["--nproc", "0"], "--nproc is 0"),
        (["--nproc", "5000"], "--nproc is 5000"),
        (["--trials", "0"], "--trials is 0"),
        (["--seq-len", "1"], "seq_len is 1"),
        (["--global-batch", "0"], "global_batch is 0"),
        (["--global-batch", "1000000000"], "The limit is"),
        (["--budget", "10"], "--budget is '10'"),
        (["--memory-limit", "20"], "--memory-limit is '20'"),
        (["--out", "empty.json"], "it is a file"),
        (["--out", "empty.json/below"], "Cannot write to the folder"),
        (["--out", "mine"], "holds a plan.json that is not from this search"),
        (["--out", "junk"], "is not a study of tp-autotune"),
        (["--profile", "empty.json"], "empty.json: model is missing"),
    ],
    ids=str,
)
def test_run(refused, tmp_path, option, cause):
    files = {"vit.json": '{"model_type": "vit"}', "empty.json": "{}", "mine/plan.json": "{}", "junk/study.db": "x"}
    for name, text in {**files, "bare/config.json": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    write_config(tmp_path / "bare/config.json")
    write_config(tmp_path / "deep.json", num_hidden_layers=10**9)
    write_config(tmp_path / "typo.json", hidden_size="36")
    before = contents(tmp_path)
    assert cause in refused("run", "--model", "demo", *option)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--seq-len", 32], "seq_len is 16 there and 32 here"),
        (["--nproc", 3], "nproc is 2 there and 3 here"),
        (["--model", "demo"], "there and demo here"),
        (["--memory-limit", "1GB"], "1000000000 here"),
    ],
    ids=str,
)
def test_another_jobs_study_is_left_alone(refused, searched, copied, option, cause):
    before = contents(copied)
    message = refused("run", *searched.job, *option, "--out", copied)
    assert "holds another job's study" in message and cause in message
    assert contents(copied) == before


def test_another_jobs_profile(refused, searched):
    assert "nproc is 2 there and 4 here" in refused("run", *searched.profiled, "--nproc", 4)
    assert "there and demo here" in refused("run", *searched.profiled, "--model", "demo")
    assert "is not a profile, so it is kept" in refused("profile", "--model", "demo", "--out", searched.model)


def test_a_folder_with_no_study(refused):
    assert "holds no study.db" in refused("trials", ".")


@pytest.mark.parametrize(
    ("fields", "option", "cause"),
    [
        ({"world_size": 12, "default": {"tp": 12}}, [], "layers.0.attn has a group of 12 ranks, but the block has 9"),
        ({"blocks": {"layers.7.mlp": {"tp": 2}}}, [], "'layers.7.mlp' matches no block"),
        ({"model": None}, [], "names no model"),
        ({"seq_len": None}, [], "needs seq_len and global_batch"),
        ({}, ["--seq-len", 32], "has seq_len 8, but 32 was asked for"),
        ({}, ["--lr", "nan"], "--lr is nan"),
        ({}, ["--weight-decay", "-1"], "--weight-decay is -1"),
        ({}, ["--warmup-steps", 5, "--decay-steps", 5], "must be after the warm-up's 5"),
        ({}, ["--min-lr", 0], "needs --decay-steps"),
        ({}, ["--eval-every", 5], "needs --eval-data"),
        ({"zero": 2}, [], "zero is 2. Input should be 0, 1 or 3"),
        ({}, ["--data", "absent.npy"], "absent.npy: No such file"),
        ({}, ["--data", __file__], "data is text (.txt"),
        ({}, ["--data", "text.txt"], "--tokenizer"),
    ],
    ids=str,
)
def test_train(refused, tmp_path, fields, option, cause):
    write_config(tmp_path / "tiny.json")
    (tmp_path / "text.txt").write_text("some words " * 50)
    plan = {"model": "tiny.json", "world_size": 2, "seq_len": 8, "global_batch": 2, **fields}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert cause in refused("train", "--plan", "plan.json", "--steps", 1, *option)


def test_a_tuned_plan_is_refused_for_another_model_or_world(refused, searched):
    train = ["train", "--plan", searched.folder / "plan.json", "--steps", 1]
    message = refused(*train, "--model", "demo")
    assert str(searched.model) in message and "--model is demo" in message
    assert "has world_size 2, but 3 was asked for" in refused(*train, "--nproc", 3)


def test_a_model_that_would_not_fit_on_the_disk(refused, searched, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1024))
    assert "has 1 KiB free" in refused("train", "--plan", searched.folder / "plan.json", "--steps", 1)


def test_weights_that_do_not_match_their_config(refused, tmp_path):
    make_model().save_pretrained(tmp_path / "model")
    write_config(tmp_path / "model/config.json", num_hidden_layers=3)
    assert "model.layers.2." in refused("run", "--model", "model")
