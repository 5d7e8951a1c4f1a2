"""Tensors that are offloaded to host memory, and the copies that run beside compute.

A CPU rank has one memory. There, a mark on a tensor's storage says which of two accounts it counts in.
"""

import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def mark_offloaded(tensor: Tensor) -> Tensor:
    vars(tensor.untyped_storage())["offloaded"] = True
    return tensor


def is_offloaded(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "offloaded")


def host_zeros(shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
    """Allocates lasting state. torch's pinned allocator would round it up to a power of two, and never give it back."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return mark_offloaded(torch.empty(shape, dtype=dtype))
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    tensor = mark_offloaded(torch.frombuffer(pages, dtype=dtype)).view(shape).detach()
    if pinned:
        runtime: Any = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(tensor.data_ptr(), size, 0)):
            raise MemoryError(f"the host has no more memory to pin for offloading (CUDA error {error})")
        weakref.finalize(pages, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor


def host_buffer(size: int, device: torch.device) -> Tensor:
    """Allocates bytes for a while. torch's pinned allocator reuses them once their copies have ended."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return host_zeros([size], torch.uint8, False)


def _after(compute: torch.cuda.Stream, done: Any, result: T, _kept_alive: object) -> T:
    compute.wait_event(done)
    return result


class CopyStreams:
    """Has a stream for each direction, since the link carries both at once. The host waits for neither.

    A copy begins after the compute that is queued, and its tensors live until compute has been made to wait for it.
    So the allocator needs no record_stream(), under which memory would depend on how far the host runs ahead.
    Allocate them beforehand, since each stream has a pool of memory that the others cannot use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []

    def upload(self, copies: Callable[[], T]) -> Callable[[], T]:
        """Starts `copies`. Calling the result makes compute wait for them, and gives what they returned."""
        return self._start(copies, 0)

    def download(self, copies: Callable[[], T]) -> Callable[[], T]:
        return self._start(copies, 1)

    def _start(self, copies: Callable[[], T], direction: int) -> Callable[[], T]:
        if not self._streams:
            result = copies()
            return lambda: (copies, result)[1]
        stream, compute = self._streams[direction], torch.cuda.current_stream(self._device)
        stream.wait_stream(compute)
        with torch.cuda.stream(stream):
            result = copies()
        return partial(_after, compute, stream.record_event(), result, copies)

    def join(self) -> None:
        """After an error, this keeps compute off the memory of the copies that were left unfinished."""
        for stream in self._streams:
            torch.cuda.current_stream(self._device).wait_stream(stream)
