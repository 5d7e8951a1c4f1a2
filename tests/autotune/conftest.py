import shutil
from types import SimpleNamespace

import pytest

from autotune import tune
from tests.tiny import write_config


@pytest.fixture(scope="session")
def searched(sharing, tmp_path_factory):
    """One real search of a tiny model, on the CPU. Tests must not change its folder."""
    root = tmp_path_factory.mktemp("searched")
    model, folder = write_config(root / "tiny.json", vocab_size=400), root / "out"
    with sharing(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 0)
        patch.setattr("autotune.search.sampler.FEWEST_MIXED", 5)
        plan = tune(model, nproc=2, seq_len=16, global_batch=4, trials=7, out=folder, quiet=True)
    job = ["--model", model, "--nproc", 2, "--seq-len", 16, "--global-batch", 4]
    return SimpleNamespace(
        model=model, folder=folder, plan=plan, job=job, profiled=[*job, "--profile", folder / "profile.json"]
    )


@pytest.fixture
def copied(searched, tmp_path):
    return shutil.copytree(searched.folder, tmp_path / "copy")


@pytest.fixture(scope="package", autouse=True)
def _cpu_ranks():
    """These tests are of the search, not of the device. test_end_to_end covers GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 0)
        yield
