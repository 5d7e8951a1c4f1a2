"""The process that forks and watches the ranks. It never computes and never touches CUDA, so forking it is safe."""

import gc
import importlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any

from trainer.workers.launcher import Launch, WorkerFailure, how_it_ended
from trainer.workers.member import run_member
from trainer.workers.rank import run_rank

PRELOAD = ("trainer.step", "torch._dynamo")  # An optimizer's first use imports dynamo.
REAP_S = 10  # A process that is stuck in a dead GPU's driver never ends.


def serve(descriptor: str) -> None:
    """Serves launches until the supervisor closes its end of the pipe, or dies."""
    supervisor = Connection(int(descriptor))
    os.register_at_fork(after_in_child=supervisor.close)
    _preload(PRELOAD)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # From here on it may have ranks to reap before it goes.
    with suppress(EOFError, ConnectionError):
        while True:
            folder, sys.path[:] = supervisor.recv()
            os.chdir(folder)
            launch = supervisor.recv()
            _preload(launch.preload)
            supervisor.send(("end", (_serve_crew if launch.crew else _launch)(launch, supervisor)))
    os._exit(0)  # Tearing torch down takes a second, and there is nothing to save.


def _preload(modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Or each rank's collector would walk, and so copy, all that was imported.


def _serve_crew(launch: Launch, supervisor: Connection) -> None:
    """Answers "start" with a new worker's pid, and "end" with its exit code, until it is sent None."""
    context = multiprocessing.get_context("fork")
    members: dict[int, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="tp-autotune-") as scratch:
        try:
            for request, worker in iter(supervisor.recv, None):
                if request == "start":
                    with Connection(recv_handle(supervisor)) as pipe:
                        members[worker] = context.Process(target=run_member, args=(launch, worker, scratch, pipe))
                        members[worker].start()
                    supervisor.send(members[worker].pid)
                else:
                    supervisor.send(_end([members.pop(worker)])[0])
        finally:
            _end(list(members.values()))


def _end(processes: list[BaseProcess]) -> list[int | None]:
    for process in processes:
        process.kill()
    deadline = time.monotonic() + REAP_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]


def _launch(launch: Launch, supervisor: Connection) -> list[Any] | WorkerFailure:
    context = multiprocessing.get_context("fork")
    ranks: list[BaseProcess] = []
    pipes = []
    with tempfile.TemporaryDirectory(prefix="tp-autotune-") as scratch:
        try:
            for rank in range(launch.world_size):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=run_rank, args=(launch, rank, f"{scratch}/store", theirs))
                process.start()
                theirs.close()
                ranks.append(process)
                pipes.append(ours)
            supervisor.send(("start", [process.pid for process in ranks]))
            return _watch(launch, ranks, pipes, supervisor)
        finally:
            for started in ranks:
                started.kill()
            for started in ranks:
                started.join()


def _watch(
    launch: Launch, ranks: list[BaseProcess], pipes: list[Connection], supervisor: Connection
) -> list[Any] | WorkerFailure:
    results: dict[int, Any] = {}
    while len(results) < len(ranks):
        waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
        timeout_s = min(launch.silence_s or math.inf, launch.deadline - time.monotonic())
        ready = wait([supervisor, *waiting], timeout_s if timeout_s < math.inf else None)
        if supervisor in ready:
            raise EOFError
        if time.monotonic() >= launch.deadline:
            return WorkerFailure("hang", "ran past its deadline", launch.log)
        if not ready:
            for process in ranks:
                os.kill(process.pid or 0, signal.SIGUSR1)  # It writes its stack to the log.
                time.sleep(0.05)
            return WorkerFailure("hang", f"hung: no rank made progress for {launch.silence_s:.0f} s", launch.log)
        for rank, pipe in enumerate(pipes):
            if pipe not in ready:
                continue
            try:
                kind, value = pipe.recv()
            except (EOFError, OSError):
                kind, value = "error", ("crash", f"rank {rank} stopped answering")
            if kind == "error":
                # A rank that dies makes its healthy peers raise, so a death is the better explanation.
                return _death(launch, ranks) or WorkerFailure(value[0], value[1], launch.log)
            if kind == "result":
                results[rank] = value
            elif value is not None:
                supervisor.send(("report", value))
    return [results[rank] for rank in range(len(ranks))]


def _death(launch: Launch, ranks: list[BaseProcess]) -> WorkerFailure | None:
    ended = wait([process.sentinel for process in ranks], 0.2)
    for rank, process in enumerate(ranks):
        if process.sentinel in ended:
            process.join()
            return WorkerFailure("crash", f"rank {rank} {how_it_ended(process.exitcode or 0)}", launch.log)
    return None
