"""What is set, refused and warned of before a GPU is used."""

import os
import warnings
from types import SimpleNamespace

import pytest
import torch

from tests.tiny import write_config
from trainer import environment
from trainer.workers.devices import local_world


def settings(worker):
    return {name: os.environ.get(name) for name in environment.for_workers({})}


def test_every_worker_has_one_nccl_set_up_and_the_users_own_wins(on_ranks):
    (found,) = on_ranks(1, settings)
    assert found == {name: os.environ.get(name, value) for name, value in environment.for_workers({}).items()}
    assert found["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
    own = environment.for_workers({"NCCL_RUNTIME_CONNECT": "1", "PYTORCH_ALLOC_CONF": "backend:native"})
    assert own["NCCL_RUNTIME_CONNECT"] == "1" and "PYTORCH_CUDA_ALLOC_CONF" not in own


@pytest.mark.parametrize(
    ("tasks", "gpus", "words"),
    [(1, 8, "8 visible GPUs, but only 1 will be used"), (4, 1, "--gpus-per-task=1"), (4, 4, None), (1, 1, None)],
)
def test_a_launch_that_wastes_or_hides_gpus_is_warned_of(monkeypatch, tasks, gpus, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    cluster = SimpleNamespace(placements=[SimpleNamespace(bound=True)] * tasks, hosts=[tasks])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert local_world(None, cluster) == ([tasks], "cuda")
    assert [words in str(warning.message) for warning in caught] == [True] * bool(words)


@pytest.mark.parametrize("command", [["run", "--nproc", 2], ["train", "--plan", "plan.json", "--steps", 1]])
def test_a_model_that_cannot_fit_is_refused_before_its_download(refused, monkeypatch, tmp_path, command):
    (hub := tmp_path / "hub").mkdir()
    config = write_config(hub / "config.json", hidden_size=8190, intermediate_size=2**17, num_hidden_layers=120)
    (tmp_path / "plan.json").write_text('{"world_size": 2}')
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: str(config))
    monkeypatch.setattr("trainer.models.finding.download_weights", lambda *_: pytest.fail("it downloads"))
    assert "more than 2 ranks can hold" in refused(*command, "--model", "someone/large")
