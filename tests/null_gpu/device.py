"""One rank of a world of null GPUs, and what it has been asked to do."""

import ctypes
import gc
import os
import sys
from collections import Counter, namedtuple
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing import get_context
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._inductor import config as inductor

from trainer.comm.world import start_world

KINDS = [
    "aten",
    "triton",
    "matmul",
    "cudnn",
    "collective",
    "copy",
    "wait",
    "split",
    "unaligned",
    "cudnn_plan",
    "nonblocking",
]
LAUNCHES = KINDS[:6]
Call = namedtuple("Call", "kind name size place")
Listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)
driver = ctypes.CDLL(None)
if not hasattr(driver, "null_gpu_count"):
    raise ImportError("This needs the null GPU. Use `make test-cuda`, or `python -m tests.null_gpu` for `python`.")
driver.null_gpu_count.restype = ctypes.c_long


def counts():
    """The driver's calls so far, by kind. Counting costs the host nothing, so it may be timed meanwhile."""
    return Counter({kind: driver.null_gpu_count(number) for number, kind in enumerate(KINDS)})


def caller(frame):
    """The innermost line that is not torch's or this package's. The backward's own thread may have none."""
    while frame:
        path = frame.f_code.co_filename
        if not any(part in path for part in ("/torch/", "/null_gpu/", "/null-gpu/", "<")):
            return f"{path.rpartition('/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch"


class Calls(list):
    def of(self, *kinds):
        return [call for call in self if call.kind in kinds]

    @property
    def waits(self):
        """The times that the host waited for the device, by line."""
        return Counter(call.place for call in self.of("wait"))

    def launched(self, *parts):
        """The launches whose kernel has any of `parts` in its name."""
        return sum(any(part in call.name for part in parts) for call in self.of(*LAUNCHES))


@contextmanager
def recording():
    """Yields the driver's calls, with their names and the lines that made them."""
    calls = Calls()

    @Listener
    def listen(kind, name, size):
        calls.append(Call(KINDS[kind], (name or b"").decode(), size, caller(sys._getframe())))

    driver.null_gpu_listen(listen)
    try:
        yield calls
    finally:
        driver.null_gpu_listen(None)


@contextmanager
def leaving_free(free_bytes):
    """Another program leaves so much of the card, counting what torch has already. Past its size, the card grows."""
    torch.cuda.empty_cache()
    taken = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - free_bytes
    driver.null_gpu_occupy(ctypes.c_long(taken))
    try:
        yield
    finally:
        driver.null_gpu_occupy(ctypes.c_long(-taken))


def in_process(settings, function, *args):
    """function(*args) in a new process with these environment variables, since a process keeps its first device."""
    with patch.dict(os.environ, settings), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def gather_alike(every, own, group=None):
    every[:] = [own] * len(every)


@contextmanager
def null_gpu(rank=0, world_size=1):
    """Makes this process one rank of a world on NCCL, in which every peer is like it."""
    store = dist.HashStore()
    # Rank 0 would have left NCCL's id for the default group here.
    store.set("0//cuda//0", bytes(128))
    one_id = {"TORCH_NCCL_RANKS_PER_ROOT": str(world_size)}
    unfolded = inductor.patch(joint_graph_constant_folding=False)  # It would work out its constants on the device.
    with unfolded, patch.dict(os.environ, one_id), patch.object(dist, "all_gather_object", gather_alike):
        start_world("cuda", 0, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=20))
        torch.cuda.reset_peak_memory_stats()
        try:
            yield
        finally:
            dist.destroy_process_group()
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
