"""What test_clusters.py has torchrun start on each host. One launch does it all, since each takes long to start."""

import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from autotune import tune
from autotune.training.start import TrainRequest, train
from autotune.tuner import search, trial
from trainer import InputError, Plan
from trainer.workers import supervisor
from trainer.workers.auth import handshake
from trainer.workers.launched import launched
from trainer.workers.launcher import Launcher
from trainer.workers.shared import require_shared


def dies_once(worker, *args):
    if worker.rank == 2 and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if worker.rank == 0 and Path("died").exists() and len(list(Path("search/logs").glob("trial-*"))) == 2:
        os.kill(os.getppid(), signal.SIGKILL)  # The lead's own server.
    return trial._train_briefly(worker, *args)


def lead(cluster):
    from tests.autotune import launched as this  # Workers cannot import the running script.

    with Launcher(cluster) as launcher:
        supervisor.Launcher = lambda _: nullcontext(launcher)
        unseen = pytest.raises(InputError, match=r"all hosts share, but rank 2 on \S+ does not see it")
        with unseen, supervisor.Supervisor(cluster) as first:
            require_shared(first, [Path("/proc/self/net/dev_snmp6/first-only")], None)
        trial.TIMED_S, search.PROVING_TURNS, search.HORIZON, search.HOPELESS = 0, 0, 0, float("inf")
        trial._train_briefly = this.dies_once
        data = {"data": "text.txt", "tokenizer": "demo"}
        tune("tiny.json", seq_len=8, global_batch=6, trials=3, out="search", _cluster=cluster, **data)
        plan = Plan(model="tiny.json", world_size=3, seq_len=8, global_batch=6)
        settings = {"steps": 10**6, "rejoin_after_s": 0.5}
        train(TrainRequest(plan, settings, [], Path("out"), False, time.monotonic(), cluster))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    handshake.HOST_TIMEOUT_S = 6  # The test waits that long for the cut link to be noticed.
    with launched() as cluster:
        lead(cluster)
