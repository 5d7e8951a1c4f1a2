"""Files from every released format version still open whole. The fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from autotune.study import Study
from profiles.format import load_profile
from trainer import InputError, load_plan
from trainer.models.source import find_model

FIXTURES = Path(__file__).parent / "fixtures/v1"


@pytest.mark.parametrize(("name", "load"), [("plan.json", load_plan), ("profile.json", load_profile)])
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
