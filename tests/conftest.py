import pytest
import torch
from hypothesis import settings

from trainer.workers.launcher import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def launcher():
    with Launcher() as launcher:
        launcher.preload = [
            f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")
        ]
        yield launcher


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture
def on_ranks(launcher, device_type, tmp_path):
    """Runs function(worker, *args) on a fresh world, over gloo and, where there are enough GPUs, over NCCL."""

    def run(world_size, function, *args):
        if device_type == "cuda" and torch.cuda.device_count() < world_size:
            pytest.skip(f"needs {world_size} GPUs")
        log = tmp_path / "ranks.log"
        try:
            return launcher.run(function, *args, world_size=world_size, device_type=device_type, log=log, silence_s=120)
        finally:
            print(log.read_text() if log.exists() else "")

    return run


def pytest_collection_modifyitems(config, items):
    """With no GPU, the GPU tests are left out unless they were asked for, and then they fail."""
    if not torch.cuda.device_count():
        if config.getoption("markexpr") == "gpu":
            raise pytest.UsageError("The GPU tests were asked for, but torch sees no GPU.")
        needing = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=needing)
        items[:] = [item for item in items if item not in needing]
