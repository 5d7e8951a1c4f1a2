"""A launch that goes wrong ends at once, names its cause, and leaves no process."""

import os
import pickle
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.autotune.tuner.test_interruptions import alive, until
from tests.tiny import make_model
from tests.trainer.strangers import Trace
from trainer import Plan, Trainer
from trainer.comm import groups
from trainer.workers.messages import Release
from trainer.workers.supervisor import Supervisor, WorkerFailure


def own_pid(worker):
    print("called")
    return os.getpid()


def misbehave(worker, fault):
    worker.report()
    if worker.rank == 1:
        if fault == "exit":
            os._exit(3)
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "sleep":
            time.sleep(600)
        elif fault == "allocate":
            torch.empty(2**60, dtype=torch.uint8, device=worker.device)
        else:
            raise KeyError(fault)
    dist.all_reduce(torch.ones(1, device=worker.device))


@pytest.mark.parametrize(
    ("fault", "cause", "reason", "logged"),
    [
        ("exit", "crash", "rank 1 exited with status 3", ""),
        ("kill", "crash", "rank 1 was killed by signal 9", ""),
        pytest.param("sleep", "hang", "no rank made progress for 3 s", "in misbehave", marks=pytest.mark.alone),
        ("allocate", "oom", "rank 1 ran out of memory", "[rank 1] Traceback"),
        ("typo", "crash", "rank 1 failed: KeyError: 'typo'", "[rank 1] Traceback"),
    ],
)
def test_the_guilty_rank_is_named(supervisor, tmp_path, fault, cause, reason, logged):
    where = {"world_size": 3, "device_type": "cpu", "log": (log := tmp_path / "ranks.log")}
    pids = supervisor.call(own_pid, **where)
    with pytest.raises(WorkerFailure) as failure:
        supervisor.call(misbehave, fault, silence_s=3 if fault == "sleep" else 300, **where)
    assert failure.value.cause == cause and reason in failure.value.reason
    assert logged in log.read_text()
    assert fault != "sleep" or log.read_text().count(logged) == 3, "those that wait for it log their stacks too"
    assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))
    assert len(set(supervisor.call(own_pid, **where)) - set(pids)) == 3, "the next call gets a new world"


def test_ranks_stay_for_the_next_call_which_has_its_own_log(supervisor, tmp_path):
    def call(name, world_size=2):
        return supervisor.call(own_pid, world_size=world_size, device_type="cpu", log=tmp_path / name)

    first = call("first.log")
    assert call("second.log") == first and supervisor.has_workers
    assert [(tmp_path / name).read_text().count("called") for name in ("first.log", "second.log")] == [2, 2]
    os.kill(first[1], signal.SIGKILL)
    until(lambda: not alive(killed := psutil.Process(first[1])) and killed.num_threads() == 1)
    assert not set(again := call("third.log")) & set(first), "a death between calls fails neither"
    assert len(call("fourth.log", 1)) == 1 and not any(map(psutil.pid_exists, again))


def test_a_device_that_is_full_at_the_start_is_out_of_memory(tmp_path, monkeypatch):
    (tmp_path / "full_device.py").write_text(
        "import torch\ntorch.ones = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Supervisor() as supervisor, pytest.raises(WorkerFailure) as failure:  # The patch stays in its server.
        supervisor.preload = ["full_device"]
        supervisor.call(own_pid, world_size=1, device_type="cpu", log=tmp_path / "log")
    assert failure.value.cause == "oom"


def says_something_new(worker):
    worker.send(Release())


def test_a_message_that_nothing_expects_is_an_error(on_ranks):
    with pytest.raises(TypeError, match=r"sent Release\(\)"):
        on_ranks(1, says_something_new)


def fails_in_a_trainer(worker):
    with Trainer(make_model(), Plan(world_size=2, default={"tp": 2})) as trainer:
        if worker.rank == 1:
            raise torch.OutOfMemoryError("planted")
        trainer.step({"input_ids": torch.arange(8)[None]})


def test_an_error_inside_a_trainer_is_not_blamed_on_a_peer(on_ranks):
    for _ in range(3):
        with pytest.raises(WorkerFailure, match="rank 1 ran out of memory: planted"):
            on_ranks(2, fails_in_a_trainer)


def listening_addresses(worker):
    return [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]


def test_ranks_listen_on_loopback_only(on_ranks):
    assert {ip for ips in on_ranks(2, listening_addresses) for ip in ips} == {"127.0.0.1"}


def poses_as_a_rank(worker, collective, trace):
    """Rank 0 takes part as a stranger would: in the same collectives, but with pickles that it cannot sign."""
    if worker.rank == 0:
        dist.distributed_c10d._pickler = pickle.Pickler
        dist.distributed_c10d._unpickler = lambda _: SimpleNamespace(load=lambda: None)
    own = Trace(trace) if worker.rank == 0 else None
    if collective == "relay":
        if worker.rank == 0:
            groups.dump_object, groups.load_object = pickle.dumps, len
        return groups.relay(worker.transport, own, worker.device)
    dist.all_gather_object([None] * 2, own) if collective == "gather" else dist.broadcast_object_list([own], 0)


@pytest.mark.parametrize("collective", ["gather", "broadcast", "relay"])
def test_a_worker_unpickles_no_object_that_is_not_signed(on_ranks, collective, tmp_path):
    with pytest.raises(WorkerFailure, match="rank 1 failed: An object from another rank was not signed"):
        on_ranks(2, poses_as_a_rank, collective, tmp_path / "decoded")
    assert not (tmp_path / "decoded").exists()


def sum_in_threads(worker):
    torch.set_num_threads(2)
    return torch.ones(2**20).sum().item()


def test_a_module_that_computes_when_it_is_imported_does_not_hang_the_ranks(tmp_path, monkeypatch):
    (tmp_path / "computing.py").write_text("import torch\nTABLE = torch.ones(2**20).cumsum(0).sin()\n")
    monkeypatch.syspath_prepend(tmp_path)
    with Supervisor() as supervisor:
        supervisor.preload = ["computing"]
        found = supervisor.call(sum_in_threads, world_size=1, device_type="cpu", log=tmp_path / "log", silence_s=30)
    assert found == [2**20]
