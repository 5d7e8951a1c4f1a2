"""What test_clusters.py has torchrun start on each host. One launch does it all, since each takes long to start."""

import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from autotune import training, tune, tuner
from autotune.commands.run import confirm, search, trial
from trainer import InputError, Plan
from trainer.workers.cluster import launched
from trainer.workers.launcher import Launcher
from trainer.workers.shared import require_shared


def dies_once(worker, *args):
    if worker.rank == 2 and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if worker.rank == 0 and Path("died").exists() and len(list(Path("search/logs").glob("trial-*"))) == 2:
        os.kill(os.getppid(), signal.SIGKILL)  # The lead's own server.
    return trial._train_briefly(worker, *args)


def lead():
    from tests.autotune import launched as this  # Workers cannot import the running script.

    with Launcher() as launcher:
        tuner.Launcher = training.Launcher = lambda: nullcontext(launcher)
        with pytest.raises(InputError, match=r"all hosts share, but rank 2 on \S+ does not see it"):
            require_shared(launcher, [Path("/proc/self/net/dev_snmp6/first-only")], None)
        trial.TIMED_S, confirm.MORE_S, confirm.ROUNDS, search.HOPELESS = 0, 0, 3, float("inf")
        trial._train_briefly = this.dies_once
        tune("tiny.json", seq_len=8, global_batch=6, trials=3, out="search")
        plan = Plan(model="tiny.json", world_size=3, seq_len=8, global_batch=6)
        settings = {"steps": 10**6, "rejoin_after_s": 0.5}
        training.train(training.TrainRequest(plan, settings, [], Path("out"), False, time.monotonic()))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with launched():
        lead()
