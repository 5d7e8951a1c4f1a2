"""`autotune train` on a disk that is small, or that fills."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.autotune.faults.test_resume import command, losses  # noqa: F401
from tests.tiny import make_model
from trainer import files
from trainer.checkpoint.format import list_checkpoints
from trainer.run.controller import recovery
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop

# ruff: noqa: F811


def used(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def saved():
    return list(list_checkpoints(Path("out/checkpoints")))


def leave_free(monkeypatch, free):
    """Of the disk that holds out/checkpoints. Whatever is removed there adds to it."""
    total = free + used("out/checkpoints")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(total - used("out/checkpoints"))))


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]])
def test_a_run_needs_room_for_two_checkpoints(cli, refused, command, monkeypatch, lora):
    make_model().save_pretrained("base")
    job = ["--model", "base", *lora]
    assert cli(*command(1, 1, *job, out="sized")).status == 0
    size = used("sized/checkpoints")
    leave_free(monkeypatch, 1.9 * size)
    assert "too little. Free some space" in refused(*command(1, 1, *job))
    leave_free(monkeypatch, 2.5 * size)
    assert cli(*command(1, 1, *job)).status == 0

    leave_free(monkeypatch, 0.5 * size)
    assert "is complete" in cli(*command(1, 1, *job)).out
    assert "step-00000001 is kept" in refused(*command(1, 2, *job))
    shutil.copytree("out/checkpoints/step-00000001", "out/checkpoints/.step-00000002.partial")
    leave_free(monkeypatch, 0.5 * size)
    assert cli(*command(1, 2, *job)).status == 0, "what a killed save has left is room too"


def test_a_stored_run_resumes_on_a_disk_with_nothing_free(cli, command, monkeypatch):
    assert cli(*command(1, 3, "--checkpoint-every", 1)).status == 0
    leave_free(monkeypatch, 0)
    assert cli(*command(1, 4, "--keep-checkpoints", 9)).status == 0 and saved() == [2, 3, 4]


@dataclass
class FullFrom:
    """With so many checkpoints on the disk, the model cannot be written."""

    checkpoints: int
    code: int

    def __call__(self, worker, job):
        sync = files.sync

        def limited(*paths):
            if len(saved()) >= self.checkpoints:
                raise OSError(self.code, os.strerror(self.code))
            sync(*paths)

        files.sync = limited
        return loop.work(worker, job)


@pytest.mark.parametrize(
    ("lora", "full", "left"),
    [([], FullFrom(3, errno.ENOSPC), [3, 4]), (["--lora-rank", 2], FullFrom(2, errno.EDQUOT), [4])],
)
def test_old_checkpoints_give_way_to_the_result(cli, command, monkeypatch, lora, full, left):
    monkeypatch.setattr(recovery, "work", full)
    ended = cli(*command(1, 4, "--checkpoint-every", 1, *lora))
    assert ended.status == 0 and saved() == left and list(Path("out").glob("[am]*/*model.safetensors"))


@pytest.mark.parametrize(("full", "left"), [(FullFrom(1, errno.ENOSPC), [3]), (FullFrom(1, errno.EIO), [1, 2, 3])])
def test_the_last_checkpoint_stays_and_gives_the_model_later(cli, command, monkeypatch, full, left):
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", full)
        ended = cli(*command(1, 3, "--checkpoint-every", 1))
    assert ended.status == 1 and "Step 3 is saved, and the same command tries again" in ended.err and saved() == left
    assert cli(*command(1, 3)).status == 0 and Path("out/model/model.safetensors").exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "goodput.json"])
def test_old_checkpoints_give_way_to_the_runs_records(cli, command, monkeypatch, name):
    open_path = Path.open

    def opened(path, mode="r", *args, **options):
        if path.name == name and mode[0] in "aw" and len(saved()) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_path(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", opened)
    assert cli(*command(1, 6, "--checkpoint-every", 1)).status == 0
    assert len(losses("out")) == 6 and load_account(Path("out")).ending.how == "finished" and saved() == [5, 6]
