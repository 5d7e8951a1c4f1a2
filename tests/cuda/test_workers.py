"""Real workers on the null GPU: they are forked without CUDA, and they set NCCL up for their task."""

import json
import os
import random
import socket
import subprocess
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.null_gpu.device import counts, recording
from tests.tiny import random_batch
from tests.todays import write_todays
from trainer import Plan, Trainer
from trainer.comm.world import world_timeout
from trainer.models.finding import find_model
from trainer.workers.messages import Result, Task
from trainer.workers.supervisor import Monitor, Supervisor
from trainer.workers.worker import COLLECTIVE_TIMEOUT

FLA = Path(sys.prefix, "fla")
STARTS = {"torch": "import torch; torch.cuda.init()", "the driver": "import ctypes; ctypes.CDLL(None).cuInit(0)"}
MODULE = """
import os
{start}
IMPORTED_BY = os.getpid()

def importer(worker):
    return "worker" if IMPORTED_BY == os.getpid() else "server"
"""


def importers(worker, *names):
    return ["worker" if os.getpid() == sys.modules[name].IMPORTED_BY else "server" for name in names]


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, start="": (tmp_path / f"{name}.py").write_text(MODULE.format(start=start))


@pytest.mark.parametrize("start", STARTS)
def test_only_a_module_that_starts_cuda_is_left_to_the_workers(write_module, tmp_path, start):
    for name, code in {"before": "", "starting": STARTS[start], "after": ""}.items():
        write_module(name, code)
    with Supervisor() as supervisor:
        supervisor.preload = names = ["before", "starting", "after"]
        for _ in range(2):
            found = supervisor.call(importers, *names, world_size=1, device_type="cuda", log=tmp_path / "log")
            assert found == [["server", "worker", "server"]]
            supervisor.dismiss()


def test_a_task_may_name_such_a_module(write_module, tmp_path):
    write_module("named", STARTS["torch"])
    from named import importer

    with Supervisor() as supervisor:
        assert supervisor.call(importer, world_size=1, device_type="cuda", log=tmp_path / "log") == ["worker"]


def first_config_only(tuner, _):
    """Triton would compile every config of each kernel, to time them."""
    return tuner.configs[:1]


def step(worker, source):
    """Returns the number of flash-linear-attention's kernels that a step has launched."""

    def gather(every, own, group=None):  # Nothing travels between null GPUs.
        every[:] = [own] * len(every)

    with (
        patch.object(dist, "all_gather_object", gather),
        patch("triton.runtime.autotuner.Autotuner.prune_configs", first_config_only),
        Trainer(source, Plan(world_size=worker.world_size, compile=False)) as trainer,
        recording() as calls,
    ):
        trainer.step(random_batch(random.Random(0), 2, 16))
    return calls.launched("chunk_gated_delta_rule")


def step_twice_on_new_workers(config, cluster=None):
    source, found = find_model(config), []
    with Supervisor(cluster) as supervisor:
        supervisor.preload, log = [source.module], config.with_name("ranks.log")
        for _ in range(2):
            found += supervisor.call(step, source, world_size=2 if cluster else 1, device_type="cuda", log=log)
            supervisor.dismiss()
    return found


@pytest.fixture
def qwen(tmp_path, monkeypatch):
    """Returns the config of a Qwen3.5, and puts flash-linear-attention on the path of any new process."""
    assert (FLA / "fla").is_dir(), "`make test-cuda` installs flash-linear-attention"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[2]), str(FLA)]))
    return write_todays(tmp_path / "qwen.json", "qwen3.5", linear_key_head_dim=16, linear_value_head_dim=16)


def slurm_tasks(count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"NODEID": 0, "STEP_NUM_TASKS": count, "STEP_NUM_NODES": 1, "JOB_ID": 1, "STEP_ID": 0}
    tasks = [shared | {"PROCID": rank, "LOCALID": rank} for rank in range(count)]
    return [{f"SLURM_{name}": str(value) for name, value in own.items()} | {"MASTER_PORT": str(port)} for own in tasks]


@pytest.mark.parametrize("ranks", [1, 2], ids=["on one machine", "under Slurm"])
def test_qwens_workers_step_with_flash_linear_attention(qwen, ranks):
    """The command has a process of its own, since transformers looks for that package only once."""
    command, processes = [sys.executable, "-m", "tests.cuda.launched", qwen], []
    with ExitStack() as stack:
        for variables in slurm_tasks(ranks):
            process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = processes[0].communicate(timeout=600)[0]
        assert [process.wait(30) for process in processes] == [0] * ranks
    launches = json.loads(printed.splitlines()[-1])
    assert len(launches) == 2 * ranks and all(launches)


def non_blocking_communicators(worker):
    """A lasting task makes its own world, and gives its own answer."""
    if lasting := not dist.is_initialized():
        worker.enter_world(1, worker.number, worker.world_size, 20)
    made = counts()["nonblocking"]
    if not lasting:
        return made
    worker.send(Result(made))
    worker.receive()


def test_nccl_is_non_blocking_only_in_a_run_that_has_peers_to_lose(tmp_path, monkeypatch):
    def in_a_run(supervisor, world_size):
        supervisor.start(Task(non_blocking_communicators, (), log, lasting=True), world_size, "cuda")
        supervisor.monitor = Monitor(60)
        return [result.value for result in supervisor.ask(None, Result).values()]

    log = tmp_path / "log"
    with Supervisor() as supervisor:
        assert supervisor.call(non_blocking_communicators, world_size=2, device_type="cuda", log=log) == [0, 0]
        assert in_a_run(supervisor, 1) == [0]
        assert in_a_run(supervisor, 2) == [1, 1]
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "0")
    with Supervisor() as supervisor:
        assert in_a_run(supervisor, 2) == [0, 0], "the user's own setting wins"


def connects(worker):
    dist.destroy_process_group()
    with warnings.catch_warnings(record=True, action="always") as caught:
        worker.enter_world(1, 0, 1, 20)
        group = dist.new_group([0], before := world_timeout(worker.device))
        worker.connected()
        dist.all_reduce(torch.ones(1, device=worker.device), group=group)
    after = [world_timeout(worker.device), group._get_backend(worker.device).options._timeout]
    return [str(warning.message) for warning in caught], before.total_seconds(), after


def test_a_connected_worker_raises_its_timeouts_with_no_warning(tmp_path):
    with Supervisor() as supervisor:
        (found,) = supervisor.call(connects, world_size=1, device_type="cuda", log=tmp_path / "log")
    assert found == ([], 20, [COLLECTIVE_TIMEOUT] * 2)
