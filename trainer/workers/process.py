"""A worker's process: its set-up, its log, its device and its store."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn

from trainer.comm.pickles import sign_objects
from trainer.environment import RECOVERY
from trainer.errors import InputError, RunError, one_line
from trainer.workers.messages import Launch

# torch's watchdog would end the survivors of a failed collective. The supervisor decides that instead.
NCCL_REQUIRED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",  # Or it sleeps for a minute after an error, and the group's end waits.
}


def log_to(path: Path) -> None:
    """Sends this process's output to a log, or leaves it as it is if this host does not see the log's folder."""
    with suppress(OSError):
        sys.stdout.flush()
        with path.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)


def set_up_process(launch: Launch, worker: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log_to(launch.task.log)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sign_objects(launch.key)
    os.environ.update(NCCL_REQUIRED)
    if launch.task.lasting and launch.world_size > 1:
        os.environ.update(RECOVERY | dict(os.environ))
    torch.set_num_threads(
        launch.placement.threads if launch.placement else max(1, len(os.sched_getaffinity(0)) // launch.world_size)
    )
    torch.set_float32_matmul_precision("highest")  # Some GPU images turn TF32 on, which a check would fail.
    if launch.device_type == "cuda" and not launch.placement and launch.world_size > torch.cuda.device_count():
        # Only tests do this. NCCL lets ranks share a GPU if it takes them for different hosts, joined by sockets.
        os.environ.update(NCCL_HOSTID=f"worker-{worker}", NCCL_NET="Socket")


def device_index(launch: Launch, worker: int) -> int:
    if not (placement := launch.placement):
        return worker % max(torch.cuda.device_count(), 1)
    return 0 if placement.bound and torch.cuda.device_count() == 1 else placement.local_rank


def open_store(launch: Launch, name: str) -> dist.Store:
    if isinstance(launch.store, str):
        return dist.PrefixStore(name, dist.FileStore(launch.store, -1))
    address, port, prefix = launch.store
    return dist.PrefixStore(f"{prefix}/{name}", dist.TCPStore(address, port))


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
