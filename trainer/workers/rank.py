"""What runs in one rank's process."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn

from trainer.errors import InputError, RunError, one_line
from trainer.parallel.world import start_world
from trainer.workers.launcher import Launch

COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Worker:
    rank: int
    world_size: int
    device: torch.device
    _pipe: Connection

    def report(self, value: Any = None) -> None:
        """Shows that this rank is making progress, and hands `value`, if there is one, to the supervisor."""
        self._pipe.send(("report", value))


def set_up_process(launch: Launch, worker: int) -> threading.Thread:
    """Returns the thread that ends this process when the server ends."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A log that is not on shared storage is missing here, and the output then goes to the launcher's.
    with suppress(FileNotFoundError, PermissionError), launch.log.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    watchdog = threading.Thread(target=_end_with_parent, daemon=True)
    watchdog.start()
    torch.set_num_threads(
        launch.placement.threads if launch.placement else max(1, len(os.sched_getaffinity(0)) // launch.world_size)
    )
    torch.set_float32_matmul_precision("highest")  # Some GPU images turn TF32 on, which a check would fail.
    if launch.device_type == "cuda" and not launch.placement and launch.world_size > torch.cuda.device_count():
        # Only tests do this. NCCL lets ranks share a GPU if it takes them for different hosts, joined by sockets.
        os.environ.update(NCCL_HOSTID=f"worker-{worker}", NCCL_NET="Socket")
    return watchdog


def device_index(launch: Launch, worker: int) -> int:
    if not (placement := launch.placement):
        return worker % max(torch.cuda.device_count(), 1)
    return 0 if placement.bound and torch.cuda.device_count() == 1 else placement.local_rank


def open_store(launch: Launch, name: str) -> dist.Store:
    if isinstance(launch.store, str):
        return dist.PrefixStore(name, dist.FileStore(launch.store, -1))
    address, port, prefix = launch.store
    return dist.PrefixStore(f"{prefix}/{name}", dist.TCPStore(address, port))


def run_rank(launch: Launch, rank: int, pipe: Connection) -> None:
    watchdog = set_up_process(launch, rank)
    try:
        store, index = open_store(launch, "ranks"), device_index(launch, rank)
        device = start_world(
            launch.device_type, index, store=store, rank=rank, world_size=launch.world_size, timeout=COLLECTIVE_TIMEOUT
        )
        pipe.send(("result", launch.function(Worker(rank, launch.world_size, device, pipe), *launch.args)))
    except Exception as error:
        words = log_error(f"rank {rank}", error)
        pipe.send(("error", ("oom" if is_out_of_memory(error) else "crash", f"rank {rank} {words}")))
    watchdog.join()  # The server ends all ranks together, so that none fails only because a peer has gone.


def log_error(who: str, error: Exception) -> str:
    """Writes the traceback to the log, and returns what happened, as the end of a sentence."""
    with suppress(OSError):  # The log's disk may be full.
        print(f"[{who}] {''.join(traceback.format_exception(error))}", flush=True)
    if is_out_of_memory(error):
        return f"ran out of memory: {one_line(error)}"
    kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
    return f"failed: {kind}{one_line(error)}"


def is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator, NCCL and cuBLAS raise plain RuntimeErrors.
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
