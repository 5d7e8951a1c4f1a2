"""These tests are of what the commands do. They skip fixed costs whose results they never look at."""

import copy
from unittest.mock import patch

import pytest

from profiles import collectives, measure
from trainer.models import tiers
from trainer.verify.proof import prove
from trainer.workers.supervisor import Supervisor

MEASURE_RANK = measure._measure_rank


def measure_briefly(*args):
    with patch.dict(collectives.LARGEST_BYTES, cpu=2**16), patch.object(measure, "measure_overlap", lambda _: 0.5):
        return MEASURE_RANK(*args)


@pytest.fixture
def brief_profiles(monkeypatch):
    """Times every block, but collectives only up to 64 KiB, and not the overlap. test_end_to_end.py times all."""
    monkeypatch.setattr(measure, "_measure_rank", measure_briefly)


@pytest.fixture
def proofs_in_process(monkeypatch, tmp_path):
    """Proves a table on the session's launcher. The tests of tiers.py start the proof's own process."""

    def prove_here(model_class, config, table):
        with Supervisor() as supervisor:
            supervisor.preload = [model_class.__module__, prove.__module__]
            return prove(model_class, copy.deepcopy(config), supervisor, tmp_path / "proof.log", table)

    monkeypatch.setattr(tiers, "_prove", prove_here)


@pytest.fixture(autouse=True)
def _no_wait_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
