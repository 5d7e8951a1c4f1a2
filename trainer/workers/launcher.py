"""The supervisor's side: runs a function on every rank of a fresh world, and says why if that fails.

Importing torch and transformers takes seconds, so one server process does it once, and forks the ranks of every
launch. multiprocessing's own forkserver would run the caller's script again in each rank, and outlive the job.
"""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, Self

from trainer.errors import InputError, RunError

MAX_LOCAL_RANKS = 64


@dataclass(frozen=True)
class Launch:
    function: Callable[..., Any]  # Called as function(worker, *args). It must be importable by name.
    args: tuple[Any, ...]
    world_size: int
    device_type: str
    log: Path
    silence_s: float | None = None  # The launch has hung if no rank reports for this long.
    deadline: float = math.inf  # Or if it has not ended by this time on time.monotonic()'s clock.
    preload: tuple[str, ...] = ()
    crew: bool = False  # The supervisor starts, watches and ends each worker itself. See crew.py.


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
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        boot = "import sys; sys.path[:] = sys.argv[2:]; from trainer.workers.server import serve; serve(sys.argv[1])"
        environment = {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            **os.environ,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # A process that has asked CUDA itself cannot fork users of CUDA.
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        # In a session of its own: Ctrl-C reaches only the supervisor, and one signal ends the server and its ranks.
        self._server = subprocess.Popen(
            [sys.executable, "-c", boot, str(theirs.fileno()), *sys.path],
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
        with self.serving(Launch(function, args, world_size, device_type, log, silence_s, deadline)) as server:
            while (message := server.recv())[0] != "end":
                (on_start if message[0] == "start" else on_report)(message[1])
        if isinstance(message[1], WorkerFailure):
            raise message[1]
        return list(message[1])

    @contextmanager
    def serving(self, launch: Launch) -> Iterator[Connection]:
        """Hands a launch to the server. After an error, the server and its ranks have ended."""
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        if self._pipe.closed or self._server.poll() is not None:
            self.close()
            self._start()
        try:
            self._pipe.send((os.getcwd(), sys.path))  # First, since the launch may need these to be unpickled.
            self._pipe.send(replace(launch, preload=tuple(self.preload)))
            yield self._pipe
        except (EOFError, ConnectionError):
            self.close()
            raise WorkerFailure("crash", "the process that starts the ranks died", launch.log) from None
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


def local_world(nproc: int | None, asked_by: str = "--nproc") -> tuple[int, str]:
    """The number of ranks to start on this machine, and their kind of device. It does not initialise CUDA."""
    import torch

    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("This command starts its own ranks, on one machine. Run it once, without torchrun or srun -n.")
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
