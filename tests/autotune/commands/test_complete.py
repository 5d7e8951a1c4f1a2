"""`autotune train` on a run that is at its last step already."""

import os
import shutil
from pathlib import Path

import pytest

from tests.autotune.commands.test_trust import Meddle, bare, stop, weights
from tests.autotune.faults.test_resume import command  # noqa: F401
from tests.tiny import make_model, write_config
from trainer.run.controller import recovery
from trainer.workers.supervisor import Supervisor

# ruff: noqa: F811


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_a_setting_that_no_step_would_use_is_refused(cli, refused, command):
    job = ["train", "--model", "tiny.json", "--data", "ids.npy", "--seq-len", 8, "--nproc", 1, "--no-tune"]
    job += ["--global-batch", 7, "--epochs", 1]
    assert cli(*job, "--lr", 1e-3).status == 0
    before = stamps("runs/train-tiny/model")
    for option, words in [
        (["--lr", 1e-5], "--lr changes from 0.001 to 1e-05"),
        (["--weight-decay", 0.1], "--weight-decay changes from 0.0 to 0.1"),
        (["--unset", "lr"], "--lr changes from 0.001 to 0.0003"),
        (["--separate-documents"], "--separate-documents changes from unset to on"),
    ]:
        message = refused(*job, *option)
        assert words in message and "another --out" in message and "raise --epochs" in message
    write_config(Path("tiny.json"), "gpt2", attn_pdrop=0.3)
    assert "attn_pdrop is 0 there and 0.3 here" in refused(*job)
    assert stamps("runs/train-tiny/model") == before


@pytest.mark.parametrize(("lora", "result"), [([], "model"), (["--lora-rank", 2], "adapter")])
def test_the_same_command_again_writes_only_what_is_missing(cli, command, monkeypatch, lora, result):
    make_model().save_pretrained("base")
    again, folder = command(1, 2, "--model", "base", *lora), Path("out", result)
    assert cli(*again).status == 0
    (file,) = folder.glob("*.safetensors")
    before, trained, lines = stamps(folder), file.read_bytes(), Path("out/metrics.jsonl").read_bytes()
    os.remove("out/report.html")
    with monkeypatch.context() as patch:
        patch.setattr(Supervisor, "start", lambda *_, **__: pytest.fail("a worker was started"))
        for options in ([], ["--checkpoint-every", 5, "--data", shutil.copy("ids.npy", "copy.npy")]):
            ended = cli(*command(1, 2, "--model", "base", *lora, *options))
            assert ended.status == 0 and "is complete at step 2" in ended.out and "Saved" not in ended.out
    assert stamps(folder) == before and Path("out/report.html").exists()

    for harm in (
        lambda: shutil.rmtree(folder),
        lambda: os.truncate(file, len(trained) - 1),
        next(folder.glob("*config.json")).unlink,
    ):
        harm()
        ended = cli(*again)
        assert ended.status == 0 and "is complete at step 2" in ended.out and "now written" in ended.out
        assert stamps(folder).keys() == before.keys() and file.read_bytes() == trained
    assert Path("out/metrics.jsonl").read_bytes() == lines


def test_a_result_that_loads_is_left_alone(cli, command):
    make_model().save_pretrained("base")
    Path("base/README.md").write_text("The base's card.")
    assert cli(*(again := command(1, 2, "--model", "base"))).status == 0
    Path("out/model/generation_config.json").write_text('{"top_k": 3}')
    for change in (Path("out/model/README.md").unlink, Path("base/NOTICE").touch):
        change()
        before = stamps("out/model")
        assert "Its model is in" in cli(*again).out and stamps("out/model") == before


def test_a_model_of_an_earlier_step_is_written_again(cli, command, monkeypatch):
    assert cli(*command(1, 4, out="unbroken")).status == cli(*command(1, 2)).status == 0
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", Meddle({4: stop}))
        assert "Stopped after step 4" in cli(*command(1, 9)).out
    assert weights("out") != weights("unbroken")
    ended = cli(*bare(1, 4))
    assert ended.status == 0 and "is complete at step 4" in ended.out and weights("out") == weights("unbroken")
