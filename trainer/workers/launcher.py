"""The supervisor's side: runs a function on every rank of a fresh world, and says why if that fails.

Importing torch and transformers takes seconds, so one server process does it once, and forks the ranks of every
launch. multiprocessing's own forkserver would run the caller's script again in each rank, and outlive the job.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, Self
from uuid import uuid4

from trainer.environment import for_workers
from trainer.errors import InputError, RunError
from trainer.workers import cluster
from trainer.workers.cluster import Placement

MAX_LOCAL_RANKS = 64
SERVER_DIED = "the process that starts the ranks died"
# Our packages come from where this one is, even if the caller's path has a trainer.py or a profiles/ of its own.
BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; import profiles, trainer; del sys.path[0]; "
    "from trainer.workers.server import main; main(sys.argv[1])"
)


@dataclass(frozen=True)
class Launch:
    function: Callable[..., Any]  # Called as function(worker, *args). It must be importable by name.
    args: tuple[Any, ...]
    world_size: int
    device_type: str
    log: Path
    silence_s: float | None = None  # The launch has hung if no rank reports for this long.
    longest_s: float = math.inf  # Or if it has not ended after this long.
    stopped_s: float = 0.0  # Set for a crew: see crew.py. A worker that a signal has stopped for this long is killed.
    # The launcher fills in the rest.
    preload: tuple[str, ...] = ()
    workers: tuple[int, ...] = ()  # Those that this server forks.
    placement: Placement | None = None  # In a cluster, that of its one worker.
    store: tuple[str, int, str] | str = ""  # Where the workers meet: an address, a port and a prefix, or a file.


class WorkerFailure(RunError):
    def __init__(self, cause: Literal["oom", "crash", "hang"], reason: str, log: Path) -> None:
        super().__init__(cause, reason, log)
        self.cause, self.reason, self.log = cause, reason, log

    def __str__(self) -> str:
        return f"{self.reason} (log: {self.log})"


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which is also how the kernel ends a process when memory runs out" * (code == -signal.SIGKILL)
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


class Launcher:
    def __init__(self) -> None:
        self.preload: Sequence[str] = ()  # Modules that the ranks would otherwise each import.
        self.cluster = cluster.current
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        environment = {
            **({} if self.cluster else {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}),
            **for_workers(),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        # In a session of its own: Ctrl-C reaches only the supervisor, and one signal ends the server and its ranks.
        self._server = subprocess.Popen(
            [sys.executable, "-c", BOOT, str(theirs.fileno()), str(Path(__file__).parents[2]), *sys.path],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        world_size: int,
        device_type: str,
        log: Path,
        silence_s: float | None = None,
        deadline: float = math.inf,
        on_start: Callable[[list[int]], None] = lambda pids: None,
        on_report: Callable[[Any], None] = lambda report: None,
    ) -> list[Any]:
        """Returns each rank's result, or raises WorkerFailure. Either way, the ranks have ended by then."""
        launch = Launch(function, args, world_size, device_type, log, silence_s, deadline - time.monotonic())
        results: dict[int, Any] = {}
        failures: dict[str, WorkerFailure] = {}
        with self.serving(launch) as servers:
            pipes = list(dict.fromkeys(servers.values()))
            started = [self._receive(pipe) for pipe in pipes]
            on_start([pid for kind, pids in started if kind == "start" for pid in pids])
            # After a failure, another server may yet tell of the death that caused it.
            while len(results) < world_size and not self._pipe.closed:
                if not (ready := wait(pipes, 0.5 * (len(pipes) > 1) if failures else None)):
                    break
                for kind, value in map(self._receive, ready):
                    if kind == "report":
                        on_report(value)
                    elif kind == "results":
                        results |= value
                    elif kind != "released":
                        failures.setdefault(kind, value)
            for pipe in pipes:
                with suppress(OSError):
                    pipe.send(None)
            for pipe in pipes:
                while self._receive(pipe)[0] != "released":
                    pass
        if self._pipe.closed and len(results) < world_size:
            raise WorkerFailure("crash", SERVER_DIED, log)
        if failures:
            raise failures.get("death") or failures["failure"]
        return [results[rank] for rank in range(world_size)]

    def _receive(self, pipe: Any) -> tuple[str, Any]:
        try:
            return pipe.recv()
        except (EOFError, OSError) as error:
            if pipe is self._pipe or not self.cluster:  # The next launch starts another.
                self.close()
                return "released", None
            rank = next(rank for rank, agent in self.cluster.agents.items() if agent is pipe)
            raise RunError(f"Rank {rank}, on {self.hostname(rank)}, is lost with its host or its link.") from error

    def hostname(self, worker: int) -> str:
        return self.cluster.placements[worker].hostname if self.cluster else socket.gethostname()

    @contextmanager
    def serving(self, launch: Launch) -> Iterator[dict[int, Connection]]:
        """Hands a launch to the servers, and yields each worker's. After an error, this host's has ended."""
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        if self._pipe.closed or self._server.poll() is not None:
            self.close()
            self._start()
        launch = replace(launch, preload=tuple(self.preload), workers=tuple(range(launch.world_size)))
        parts = {self._pipe: launch}
        if many := self.cluster:
            store, placements = (many.address, many.store.port, uuid4().hex), many.placements[: launch.world_size]
            parts = {
                many.agents.get(worker, self._pipe): replace(
                    launch, workers=(worker,), placement=placement, store=store
                )
                for worker, placement in enumerate(placements)
            }
        try:
            for pipe, part in parts.items():
                with suppress(OSError):  # A server that is gone shows at its answer.
                    pipe.send((os.getcwd(), sys.path))  # First, since the launch may need these to be unpickled.
                    pipe.send(part)
            yield {worker: pipe for pipe, part in parts.items() for worker in part.workers}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        with suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGTERM)  # For a server that is too busy importing to see the pipe.
            with suppress(subprocess.TimeoutExpired):
                self._server.wait(10)
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def have_own_devices(world_size: int, device_type: str) -> bool:
    """CPU ranks that share cores slow each other in turns, so their times say nothing of any one of them."""
    return device_type == "cuda" or world_size <= len(os.sched_getaffinity(0))


def _warn_of_placement(ranks: int, gpus: int) -> None:
    """Both are of the first host."""
    if gpus > ranks:
        warnings.warn(
            f"This host has {gpus} visible GPUs, but only {ranks} will be used: each launched process takes one. "
            f"Launch {gpus} a host, with --ntasks-per-node or --nproc-per-node.",
            stacklevel=1,
        )
    elif gpus == 1 < ranks:
        warnings.warn(
            "Each task sees only its own GPU, as under --gpus-per-task=1. NCCL may then fail, or not use NVLink. "
            "Use --gpus-per-node.",
            stacklevel=1,
        )


def local_world(nproc: int | None, asked_by: str = "--nproc") -> tuple[int, str]:
    """The number of ranks to start, and their kind of device. It does not initialise CUDA."""
    import torch

    if cluster.current:
        placements, gpus = cluster.current.placements, torch.cuda.device_count()
        if nproc not in (None, len(placements)):
            raise InputError(
                f"{asked_by} is {nproc}, but {len(placements)} ranks were launched. Launch one process a rank."
            )
        if 0 < gpus < cluster.current.hosts[0] and not (placements[0].bound and gpus == 1):
            raise InputError(f"{cluster.current.hosts[0]} ranks were launched on a host with {gpus} visible GPUs.")
        _warn_of_placement(cluster.current.hosts[0], gpus)
        return len(placements), "cuda" if gpus else "cpu"
    if cluster.is_launched():
        raise InputError("This function starts its own ranks. Under torchrun or srun, launch the command: -m autotune.")
    gpus = torch.cuda.device_count()
    nproc = (gpus or 2) if nproc is None else nproc
    if not 1 <= nproc <= MAX_LOCAL_RANKS:
        raise InputError(f"{asked_by} is {nproc}, but one machine runs from 1 to {MAX_LOCAL_RANKS} ranks.")
    if 0 < gpus < nproc:
        raise InputError(
            f"{asked_by} is {nproc}, but the number of visible GPUs is {gpus}. "
            "For CPU ranks, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    return nproc, "cuda" if gpus else "cpu"
