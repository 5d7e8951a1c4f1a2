"""The process that forks and watches the ranks. It has no compute threads and never touches CUDA, so a fork is safe."""

import gc
import importlib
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
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import psutil
import torch

from trainer.workers.cluster import Endpoint
from trainer.workers.group import TICK_S
from trainer.workers.messages import End, Fork, Launch, LogStack, Release
from trainer.workers.worker import run_worker

PRELOAD = ("trainer.step", "torch._dynamo")  # An optimizer's first use imports dynamo.
REAP_S = 10  # A process that is stuck in a dead GPU's driver never ends.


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
                store = launch.store or f"/proc/self/fd/{memory.fileno()}"
                _serve_workers(replace(launch, store=store), supervisor, endpoint)
            supervisor.send(None)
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
    torch.set_num_threads(1)  # If an import's arithmetic started OpenMP's threads, a fork would wait for them forever.
    gc.disable()  # It would take a fifth of the time, and find little.
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # Or each rank's collector would walk, and so copy, all that was imported.
        gc.enable()


def _serve_workers(launch: Launch, supervisor: Connection, endpoint: Endpoint | None) -> None:
    context = multiprocessing.get_context("fork")
    workers: dict[int, BaseProcess] = {}
    stopped_ticks, verdicts = Counter[int](), dict[int, str]()
    try:
        while True:
            while not supervisor.poll(TICK_S):  # In ticks, which stand still while a whole job is suspended.
                for number, process in workers.items():
                    stopped_ticks[number] = stopped_ticks[number] + 1 if _is_stopped(process) else 0
                    if stopped_ticks[number] * TICK_S > launch.stopped_s:
                        verdicts[number] = f"hung: a signal had stopped it for {launch.stopped_s:g} s"
                        process.kill()
            match _receive(supervisor):
                case Fork(number):
                    pipe = endpoint.connect({"worker": number}) if endpoint else Connection(recv_handle(supervisor))
                    with pipe:
                        workers[number] = context.Process(target=run_worker, args=(launch, number, pipe))
                        workers[number].start()
                    supervisor.send(workers[number].pid)
                case LogStack(number):
                    if (pid := workers[number].pid) and workers[number].is_alive():
                        os.kill(pid, signal.SIGUSR1)
                        time.sleep(0.05)
                    supervisor.send(None)
                case End(number):
                    (code,) = _end([workers.pop(number)])
                    supervisor.send(verdicts.pop(number, _how_it_ended(code)))
                case Release():
                    return
                case other:
                    raise TypeError(f"{other!r:.200} is no order for a server.")
    finally:
        _end(list(workers.values()))


def _how_it_ended(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which is also how the kernel ends a process when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _is_stopped(process: BaseProcess) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _end(processes: list[BaseProcess]) -> list[int | None]:
    for process in processes:
        process.kill()
    deadline = time.monotonic() + REAP_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]
