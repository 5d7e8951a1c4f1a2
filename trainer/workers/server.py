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
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import psutil

from trainer.workers.cluster import Endpoint
from trainer.workers.launcher import Launch, WorkerFailure, how_it_ended
from trainer.workers.rank import run_rank
from trainer.workers.worker import run_member

PRELOAD = ("trainer.step", "torch._dynamo")  # An optimizer's first use imports dynamo.
REAP_S = 10  # A process that is stuck in a dead GPU's driver never ends.
TICK_S = 0.1
LONGEST_WAIT_S = 2**31 // 1000  # poll() takes no longer time, so past 24 days there is no limit.


def main(descriptor: str) -> NoReturn:
    serve(Connection(int(descriptor)), None)


def serve(supervisor: Connection, endpoint: Endpoint | None) -> NoReturn:
    """Serves launches until the supervisor sends an exit status, or is gone. `endpoint` is for one on another host."""
    os.register_at_fork(after_in_child=supervisor.close)
    preload(PRELOAD)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # From here on it may have ranks to reap before it goes.
    status: Any = 1
    try:
        while True:
            folder, sys.path[:] = _receive(supervisor)
            with suppress(OSError):  # The check of shared storage says if that matters.
                os.chdir(folder)
            launch = _receive(supervisor)
            preload(launch.preload)
            # On one machine the ranks meet in a file in memory, which needs no port, disk space or temporary folder.
            with tempfile.TemporaryFile(dir="/dev/shm") as memory:  # Conda's Python has no os.memfd_create.
                launch = replace(launch, store=launch.store or f"/proc/self/fd/{memory.fileno()}")
                if launch.stopped_s:
                    _serve_crew(launch, supervisor, endpoint)
                else:
                    _launch(launch, supervisor)
            supervisor.send(("released", None))
    except SystemExit as dismissal:
        status = dismissal.code
    except (EOFError, OSError) as error:
        if endpoint:
            print(f"error: This rank has lost the first, at {endpoint.address}: {error!r}", file=sys.stderr, flush=True)
    os._exit(status)  # Tearing torch down takes a second, and there is nothing to save.


def _receive(supervisor: Connection) -> Any:
    if isinstance(message := supervisor.recv(), int):
        raise SystemExit(message)
    return message


def preload(modules: Sequence[str]) -> None:
    gc.disable()  # It would take a fifth of the time, and find little.
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # Or each rank's collector would walk, and so copy, all that was imported.
        gc.enable()


def _serve_crew(launch: Launch, supervisor: Connection, endpoint: Endpoint | None) -> None:
    """Answers "start" with a new worker's pid, and "end" with how it ended, until it is sent None."""
    context = multiprocessing.get_context("fork")
    members: dict[int, BaseProcess] = {}
    stopped_ticks, verdicts = Counter[int](), dict[int, str]()
    try:
        while True:
            while not supervisor.poll(TICK_S):  # In ticks, which stand still while a whole job is suspended.
                for worker, process in members.items():
                    stopped_ticks[worker] = (stopped_ticks[worker] + 1) * _is_stopped(process)
                    if stopped_ticks[worker] * TICK_S > launch.stopped_s:
                        verdicts[worker] = f"hung: a signal had stopped it for {launch.stopped_s:g} s"
                        process.kill()
            if (message := _receive(supervisor)) is None:
                return
            request, worker = message
            if request == "start":
                with endpoint.connect({"worker": worker}) if endpoint else Connection(recv_handle(supervisor)) as pipe:
                    members[worker] = context.Process(target=run_member, args=(launch, worker, pipe))
                    members[worker].start()
                supervisor.send(members[worker].pid)
                continue
            _log_stacks([members[worker]] * (request == "end hung"))
            (code,) = _end([members.pop(worker)])
            supervisor.send(verdicts.pop(worker, "stopped answering" if code is None else how_it_ended(code)))
    finally:
        _end(list(members.values()))


def _is_stopped(process: BaseProcess) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _log_stacks(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        if process.pid and process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.05)


def _end(processes: list[BaseProcess]) -> list[int | None]:
    for process in processes:
        process.kill()
    deadline = time.monotonic() + REAP_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]


def _launch(launch: Launch, supervisor: Connection) -> None:
    """The ranks live until the supervisor releases them all, so that none fails only because a peer has gone."""
    context = multiprocessing.get_context("fork")
    ranks: dict[int, BaseProcess] = {}
    pipes = {}
    try:
        for rank in launch.workers:
            pipes[rank], theirs = context.Pipe(duplex=False)
            process = context.Process(target=run_rank, args=(launch, rank, theirs))
            process.start()
            theirs.close()
            ranks[rank] = process
        supervisor.send(("start", [process.pid for process in ranks.values()]))
        if outcome := _watch(launch, ranks, pipes, supervisor):
            supervisor.send(outcome)
        _receive(supervisor)
    finally:
        _end(list(ranks.values()))


def _watch(
    launch: Launch, ranks: dict[int, BaseProcess], pipes: dict[int, Connection], supervisor: Connection
) -> tuple[str, Any] | None:
    """The "results", a "death" or another "failure". None if the supervisor has spoken first."""
    results: dict[int, Any] = {}
    deadline = time.monotonic() + launch.longest_s
    while len(results) < len(ranks):
        waiting = [pipe for rank, pipe in pipes.items() if rank not in results]
        timeout_s = min(launch.silence_s or math.inf, deadline - time.monotonic())
        ready = wait([supervisor, *waiting], timeout_s if timeout_s < LONGEST_WAIT_S else None)
        if supervisor in ready:
            return None
        if time.monotonic() >= deadline:
            return "failure", WorkerFailure("hang", "ran past its deadline", launch.log)
        if not ready:
            _log_stacks(list(ranks.values()))
            reason = f"hung: no rank made progress for {launch.silence_s:.0f} s"
            return "failure", WorkerFailure("hang", reason, launch.log)
        for rank, pipe in pipes.items():
            if pipe not in ready:
                continue
            try:
                kind, value = pipe.recv()
            except (EOFError, OSError):
                kind, value = "error", ("crash", f"rank {rank} stopped answering")
            if kind == "error":
                # A rank that dies makes its healthy peers raise, so a death is the better explanation.
                return _death(launch, ranks) or ("failure", WorkerFailure(value[0], value[1], launch.log))
            if kind == "result":
                results[rank] = value
            elif value is not None:
                supervisor.send(("report", value))
    return "results", results


def _death(launch: Launch, ranks: dict[int, BaseProcess]) -> tuple[str, WorkerFailure] | None:
    ended = wait([process.sentinel for process in ranks.values()], 0.2)
    for rank, process in ranks.items():
        if process.sentinel in ended:
            process.join()
            return "death", WorkerFailure("crash", f"rank {rank} {how_it_ended(process.exitcode or 0)}", launch.log)
    return None
