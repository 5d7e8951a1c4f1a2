"""Files from every released format version still open whole. The fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from autotune.study.history import History
from autotune.study.record import Study
from autotune.study.storage import find_pointer
from profiles.format import load_any_profile, load_profile
from trainer import InputError, load_plan
from trainer.models.finding import find_model
from trainer.run.records.ledger import load_account

FIXTURES = Path(__file__).parent / "fixtures/v1"


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("plan.json", load_plan),
        ("plan-mtbf.json", load_plan),
        ("plan-predicted.json", load_plan),
        ("profile.json", load_profile),
        ("links.json", load_any_profile),
        ("goodput.json", lambda path: load_account(path.parent)),
    ],
)
def test_every_field_is_read(name, load):
    stored = json.loads((FIXTURES / name).read_text())
    assert load(FIXTURES / name).model_dump(mode="json", exclude_none=True, exclude_unset=True) == stored


def test_fingerprints_have_not_changed():
    profile = load_profile(FIXTURES / "profile.json")
    assert find_model("demo").shape.fingerprint == profile.model_fingerprint
    assert profile.hardware.fingerprint == profile.hardware_fingerprint


def test_a_study_opens_and_a_newer_one_is_refused(cli, tmp_path):
    shutil.copy(FIXTURES / "study.db", tmp_path)
    listed, stored = (
        json.loads(cli("trials", ".", "--format", "json").out),
        json.loads((FIXTURES / "trials.json").read_text()),
    )
    assert [{key: row[key] for key in stored[0]} for row in listed] == stored
    Study(tmp_path, writable=True).set("version", 99)
    with pytest.raises(InputError, match="format version 99"):
        Study(tmp_path)


def test_the_study_of_a_run_that_tuned_opens(cli, tmp_path):
    """Its link was capped after step 200."""
    shutil.copytree(FIXTURES / "tuned", tmp_path / "out")
    listed = json.loads(cli("trials", "out", "--format", "json").out)
    assert [row["step_time_s"] for row in listed] == pytest.approx([0.2075, 0.2002, 0.6507, 0.7235], abs=1e-4)
    assert [(row["timed_steps"], bool(row["situation"])) for row in listed] == [(3, False)] * 2 + [(3, True)] * 2
    study = History(Study(tmp_path / "out", writable=True), tmp_path / "out", pytest.fail)
    assert [turn["step"] for turn in study.turns] == [4, 8, 218, 222] and study.get("links", [])[0][:2] == [0, 1]
    assert cli("report", "out").status == 0 and "Trial 1 wins" in (tmp_path / "out/report.html").read_text()


def test_a_folder_finds_its_study_in_a_database():
    database, name = find_pointer(FIXTURES / "elsewhere", None)
    assert (database.public, name) == ("postgresql+psycopg://tuner@db/studies", "tp-autotune-0123456789ab")


def test_a_checkpoint_of_version_2_resumes_with_its_settings(cli, monkeypatch, tmp_path):
    """It is of the same run as version 1's, which had --lr 0.01."""
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    shutil.copytree(FIXTURES.with_name("v2") / "checkpoints", tmp_path / "out/checkpoints")
    np.save(tmp_path / "ids.npy", np.arange(40) % 11)
    (tmp_path / "plan.json").write_text('{"world_size": 1}')
    options = ["--model", FIXTURES / "config.json", "--data", "ids.npy", "--steps", 5, "--out", "out"]
    assert cli("train", "--plan", "plan.json", *options).status == 0
    losses = [json.loads(line)["loss"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([2.2465196, 2.1784205, 2.0852722], rel=1e-5)


def test_a_checkpoint_resumes(cli, monkeypatch, tmp_path):
    """It was saved after 2 steps on 2 ranks. The expected losses are from the same run, unbroken."""
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    shutil.copytree(FIXTURES / "checkpoints", tmp_path / "out/checkpoints")
    np.save(tmp_path / "ids.npy", np.arange(40) % 11)
    (tmp_path / "plan.json").write_text('{"world_size": 1, "seq_len": 4, "global_batch": 3}')
    options = ["--model", FIXTURES / "config.json", "--data", "ids.npy", "--lr", 0.01, "--steps", 5, "--out", "out"]
    assert cli("train", "--plan", "plan.json", *options).status == 0
    losses = [json.loads(line)["loss"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([2.2465196, 2.1784205, 2.0852722], rel=1e-5)
