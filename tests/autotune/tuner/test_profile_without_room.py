"""The disk fills up around the profile. A training run goes on, and the other commands name the folder."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from autotune.commands.profile import command as profile_command
from autotune.tuner import run_setup as search_setup
from autotune.tuner import tune as run_command
from benchmarks.faults.chaos import read_lines
from profiles.format import load_profile


@pytest.fixture
def no_room(searched, monkeypatch):
    """Makes the writes of one file fail. The profile itself is not measured again."""
    for module in (search_setup, run_command, profile_command):
        monkeypatch.setattr(module, "profile_job", lambda *_: load_profile(searched.folder / "profile.json"))

    def fail(name, code=errno.ENOSPC):
        def failing(method):
            def call(path, *args, **options):
                if path.name == name:
                    raise OSError(code, os.strerror(code))
                return method(path, *args, **options)

            return call

        for method in ("write_text", "touch"):
            monkeypatch.setattr(Path, method, failing(getattr(Path, method)))

    return fail


@pytest.mark.parametrize(("name", "code"), [("profile.json", errno.ENOSPC), ("study.db", errno.EDQUOT)])
def test_a_training_run_goes_on_with_its_tuning(cli, searched, no_room, name, code):
    np.save("ids.npy", np.random.default_rng(0).integers(131, size=400))
    no_room(name, code)
    ended = cli("train", *searched.job, "--data", "ids.npy", "--steps", 5, "--out", "out")
    assert ended.status == 0 and "Errno" not in ended.err and f"out: {os.strerror(code)}" in ended.err, ended.err
    assert [line["trial"] for line in read_lines(Path("out/metrics.jsonl"))] == [0] * 5
    assert Path("out/model/model.safetensors").exists() and not Path("out", name).exists()
    assert (ended := cli("train", *searched.job, "--steps", 6, "--out", "out")).status == 0, ended.err


@pytest.mark.parametrize(
    ("command", "out", "name"),
    [("run", "there", "profile.json"), ("run", "there", "study.db"), ("profile", "there/mine.json", "mine.json")],
)
def test_another_command_names_the_folder(cli, searched, no_room, command, out, name):
    no_room(name)
    ended = cli(command, *searched.job, "--out", out)
    assert ended.status == 1 and "error: Cannot write to the folder there: No space left" in ended.err, ended.err
