"""The process that forks and watches the ranks. It has no compute threads and no CUDA, so a fork is safe."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import IO, Any, NoReturn, cast

import psutil

from trainer.workers.cluster import Endpoint
from trainer.workers.group import TICK_S
from trainer.workers.launcher import server_command
from trainer.workers.messages import End, Fork, Launch, LogStack, Release
from trainer.workers.preload import PRELOAD, has_started_cuda, importing, preload
from trainer.workers.worker import run_worker

REAP_S = 10  # A process that is stuck in a dead GPU's driver never ends.


@dataclass(frozen=True)
class _Restart:
    """What a server hands to the program that takes its place."""

    supervisor: Connection  # Its pickle holds the descriptor, and what a signed connection has counted.
    endpoint: Endpoint | None
    launch: Launch
    unsafe: tuple[str, ...]  # The modules that start CUDA, which it leaves to its workers.


def main(descriptor: str) -> NoReturn:
    serve(Connection(int(descriptor)), None)


def resume(descriptor: str) -> NoReturn:
    """This is main() for a server that has started again."""
    with open(int(descriptor), "rb") as file:
        restart: _Restart = pickle.load(file)
    os.set_inheritable(restart.supervisor.fileno(), False)
    serve(restart.supervisor, restart.endpoint, restart)


def serve(supervisor: Connection, endpoint: Endpoint | None, restart: _Restart | None = None) -> NoReturn:
    """Serves launches until the supervisor sends an exit status, or is gone. `endpoint` is for one on another host."""
    os.register_at_fork(after_in_child=supervisor.close)
    launch, unsafe = (restart.launch, restart.unsafe) if restart else (None, ())
    preload(module for module in PRELOAD if module not in unsafe)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # From here on it may have ranks to reap before it goes.
    status: Any = 1
    try:
        while True:
            launch = _prepare(launch or _next_launch(supervisor), supervisor, endpoint, unsafe)
            # On one machine the ranks meet in a file in memory, which needs no port, disk space or temporary folder.
            with _file_in_memory() as memory:
                store = launch.store or f"/proc/self/fd/{memory.fileno()}"
                key = endpoint.key if endpoint else launch.key
                _serve_workers(replace(launch, store=store, key=key), supervisor, endpoint)
            supervisor.send(None)
            launch = None
    except SystemExit as dismissal:
        status = dismissal.code
    except (EOFError, OSError) as error:
        if endpoint:
            print(f"error: This rank has lost the first, at {endpoint.address}: {error!r}", file=sys.stderr, flush=True)
    os._exit(status)  # Tearing torch down takes a second, and there is nothing to save.


def _file_in_memory() -> IO[bytes]:
    return tempfile.TemporaryFile(dir="/dev/shm")  # Conda's Python has no os.memfd_create.


def _receive(supervisor: Connection) -> Any:
    if isinstance(message := supervisor.recv(), int):
        raise SystemExit(message)
    return message


def _next_launch(supervisor: Connection) -> Launch:
    folder, sys.path[:] = _receive(supervisor)
    with suppress(OSError):  # The check of shared storage says if that matters.
        os.chdir(folder)
    return cast(Launch, _receive(supervisor))


def _prepare(launch: Launch, supervisor: Connection, endpoint: Endpoint | None, unsafe: tuple[str, ...]) -> Launch:
    """Imports what the workers need, and returns their launch.

    A fork cannot use CUDA once its parent has. So if a package such as flash-linear-attention starts CUDA as it is
    imported, this server starts again and leaves that import to the workers, which then start more slowly.
    """
    modules, task = (*PRELOAD, *launch.preload), launch.task
    culprit = preload(module for module in modules if module not in unsafe)
    if not (culprit or unsafe):  # Once a module has proved unsafe, any task may name it.
        with importing():
            task = task.unsealed()
        culprit = "a task" if has_started_cuda() else None
    if culprit:
        _start_again(_Restart(supervisor, endpoint, launch, (*unsafe, culprit)))
    return replace(launch, task=task, preload=tuple(module for module in modules if module in unsafe))


def _start_again(restart: _Restart) -> NoReturn:
    """Executes the server anew, which alone undoes CUDA's start. It keeps its pid and pipe, so its watchers wait."""
    pickle.dump(restart, file := _file_in_memory())
    file.seek(0)
    for descriptor in (file.fileno(), restart.supervisor.fileno()):
        os.set_inheritable(descriptor, True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # It has no ranks, and will be busy importing.
    os.execv(sys.executable, server_command(resume.__name__, file.fileno()))


def _serve_workers(launch: Launch, supervisor: Connection, endpoint: Endpoint | None) -> None:
    context = multiprocessing.get_context("fork")
    workers: dict[int, BaseProcess] = {}
    stopped_ticks, verdicts = Counter[int](), dict[int, str]()
    try:
        while True:
            while not supervisor.poll(TICK_S):  # Ticks stand still while a whole job is suspended.
                for number, process in workers.items():
                    stopped_ticks[number] = stopped_ticks[number] + 1 if _is_stopped(process) else 0
                    if stopped_ticks[number] * TICK_S > launch.stopped_s:
                        verdicts[number] = f"hung: a signal had stopped it for {launch.stopped_s:g} s"
                        process.kill()
            match _receive(supervisor):
                case Fork(number):
                    pipe = endpoint.connect(number) if endpoint else Connection(recv_handle(supervisor))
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
