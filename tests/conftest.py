import gc
import os
import signal
import sys
import tempfile
from collections import namedtuple
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

# A spinning thread would starve the test beside it. The libraries read these as they are imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings

from autotune.cli import main
from profiles.measure import measure_profile
from tests import shared_cores
from tests.tiny import unfused
from tests.trainer.once import FOLDER_VARIABLE, once
from trainer.families import FAMILIES
from trainer.workers.launcher import Launcher
from trainer.workers.supervisor import Supervisor

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()  # As the command line does, before it imports transformers.
with suppress(OSError):  # With more ranks than cores, threads that preempt each other as they wake cost a sixth more.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A script's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

MODELS = sorted({f"transformers.models.{n}.modeling_{n}".replace("_text", "") for n in FAMILIES})
PRELOAD = (*MODELS, shared_cores.__name__, "tests.profiles.shared_links", "tests.tiny")
Ended = namedtuple("Ended", "status out err")


class SharedLauncher(Launcher):
    def serve(self, launch):
        """Each command sets a list of its own, and a test may have killed the server."""
        return super().serve(replace(launch, preload=(*launch.preload, *PRELOAD)))


@pytest.fixture(scope="session")
def launcher():
    """One server forks the workers of every test, which saves each of them the import of torch."""
    with SharedLauncher() as launcher:
        yield launcher


@pytest.fixture
def supervisor(sharing):
    with sharing():
        supervisor = Supervisor()
    with supervisor:
        yield supervisor


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture
def on_ranks(supervisor, device_type, tmp_path):
    """Runs function(worker, *args) on a fresh world, over gloo and over NCCL, whose ranks may share a GPU."""

    def run(world_size, function, *args):
        log, call = tmp_path / "ranks.log", (unfused, function, *args)
        try:
            return supervisor.call(*call, world_size=world_size, device_type=device_type, log=log, silence_s=300)
        finally:
            supervisor.dismiss()  # A test may leave its patches in them.
            print(log.read_text() if log.exists() else "")

    return run


def pytest_configure(config):
    """Tokenized data and the results that tests share go to folders of the session's own."""
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["HF_ASSETS_CACHE"] = os.environ["HF_DATASETS_CACHE"] = constants.HF_ASSETS_CACHE = cache.name
    if not hasattr(config, "workerinput"):  # The processes of pytest-xdist inherit it.
        results = tempfile.TemporaryDirectory()
        config.add_cleanup(results.cleanup)
        os.environ[FOLDER_VARIABLE] = results.name


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that was imported.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With no GPU, the GPU tests are left out unless they were asked for, and then they fail."""
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker("alone")
    if not torch.cuda.device_count():
        if config.getoption("markexpr") == "gpu":
            raise pytest.UsageError("The GPU tests were asked for, but torch sees no GPU.")
        needing = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=needing)
        items[:] = [item for item in items if item not in needing]


@pytest.fixture(scope="session")
def sharing(launcher):
    """A context in which commands use the session's launcher, and trials take the fewest steps, and short runs tune."""

    @contextmanager
    def shared():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trainer.workers.supervisor.Launcher", lambda _: nullcontext(launcher))
            patch.setattr("autotune.tuner.trial.TIMED_S", 0)
            patch.setattr("autotune.tuner.search.PROVING_TURNS", 0)
            patch.setattr("autotune.tuner.search.HORIZON", 0)
            patch.setattr("autotune.tuner.search.HOPELESS", float("inf"))
            patch.setattr("autotune.tuner.run_setup.SHORT_RUN", 0)
            yield

    return shared


@pytest.fixture
def shared_profiles(monkeypatch):
    """The tests that ask for this measure each job's profile once between them."""

    def profiled(supervisor, source, hardware, rows, seq_len, log, on_progress, hurry_at, fused, data):
        job = source.shape.fingerprint, source.lora, hardware.fingerprint, rows, seq_len, fused, data and data.record
        arguments = supervisor, source, hardware, rows, seq_len, log, on_progress, hurry_at, fused, data
        return once(("profile", job), lambda: measure_profile(*arguments)).model_copy(update={"model": source.name})

    monkeypatch.setattr("autotune.job.measure_profile", profiled)


@pytest.fixture
def cli(sharing, monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in a scratch folder."""

    def run(*args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["autotune", *map(str, args)])
        with sharing(), pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def refused(cli, monkeypatch):
    """Runs a command that must end with status 2 and one line, with no worker started, and returns that line."""

    def run(*args):
        with monkeypatch.context() as patch:
            patch.setattr(Supervisor, "start", lambda *_, **__: pytest.fail("a worker was started"))
            ended = cli(*args)
        assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1), ended
        return ended.err

    return run
