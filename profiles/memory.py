"""Live tensor bytes and their peak: from the allocator on a GPU, and by watching each operation on the CPU."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from profiles.data.sample import DataSample
from trainer.engine.engine import Engine
from trainer.layout.state import MOMENT_SLOTS
from trainer.limits import MemoryLimits
from trainer.private.pytorch import TorchDispatchMode, tree_leaves
from trainer.run.config.data import as_batch
from trainer.run.worker.probe import PROBE_BYTES
from trainer.state.host import is_offloaded, mark_offloaded
from trainer.units import format_bytes

# What a training run takes beyond its trial: the buffers of a link's probe, and NCCL's for sends between any two ranks.
TRAINING_BYTES = 2 * PROBE_BYTES["cuda"] + 2**29


def require_within(needed_bytes: int, limit_bytes: int) -> None:
    if needed_bytes > limit_bytes:
        raise MemoryError(
            f"it needs at least {format_bytes(needed_bytes)}, and the limit is {format_bytes(limit_bytes)}"
        )


class CudaMeter:
    def __init__(self, device: torch.device, limit_bytes: int) -> None:
        self._device, self._limit_bytes = device, limit_bytes
        torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> tuple[int, int]:
        """Returns the live bytes, and their peak since the last reading."""
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        require_within(peak, self._limit_bytes)
        return torch.cuda.memory_allocated(self._device), peak


def peak_reserved_bytes(device: torch.device, step: Callable[[], None], limit_bytes: int) -> int:
    """Returns the most that torch takes in a step. It must be within the limit, and leave room for training."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    step()
    require_within(peak := torch.cuda.max_memory_reserved(device), limit_bytes)
    # CUDA, NCCL and other programs have the rest of the device.
    available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if peak + TRAINING_BYTES > available:
        raise MemoryError(
            f"it needs {format_bytes(peak)}, and {format_bytes(TRAINING_BYTES)} more to train, but CUDA, NCCL and "
            f"other programs leave {format_bytes(available)} of the GPU"
        )
    return peak


class CpuMeter(TorchDispatchMode):
    """It slows each operation down, so nothing is timed under it. It cannot see a kernel's own scratch space."""

    def __init__(self, resident: Iterable[Tensor], limit_bytes: int) -> None:
        super().__init__()
        self._limit_bytes, self._peak = limit_bytes, 0
        self._storages: dict[int, weakref.ref] = {}
        self._sizes: dict[int, int] = {}
        self._allocated = 0
        self._freed: list[int] = []  # gloo's threads free tensors too, and appending is atomic.
        for tensor in resident:
            self._count(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        on_host = bool(args) and isinstance(args[0], Tensor) and is_offloaded(args[0])  # As a device would be.
        for output in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(output, Tensor) and not output.is_meta:
                self._count(mark_offloaded(output) if on_host else output)
        return result

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key, size = id(storage), 0 if is_offloaded(tensor) else storage.nbytes()
        if key not in self._storages:

            def forget(_: object) -> None:
                del self._storages[key]
                self._freed.append(self._sizes.pop(key))

            self._storages[key], self._sizes[key] = weakref.ref(storage, forget), 0
        if size != self._sizes[key]:  # ZeRO fills and empties storages in place.
            self._allocated += size - self._sizes[key]
            self._sizes[key] = size
            self._peak = max(self._peak, self._live())
            require_within(self._peak, self._limit_bytes)

    def _live(self) -> int:
        while self._freed:
            self._allocated -= self._freed.pop()
        return self._allocated

    def read(self) -> tuple[int, int]:
        peak, self._peak = self._peak, self._live()
        return self._peak, peak


def meter(device: torch.device, resident: Iterable[Tensor], limit_bytes: int) -> AbstractContextManager[Any]:
    """`resident` are the tensors that exist already. Passing the limit raises MemoryError, at the latest in read()."""
    return nullcontext(CudaMeter(device, limit_bytes)) if device.type == "cuda" else CpuMeter(resident, limit_bytes)


def step_peak_bytes(limit_bytes: int, engine: Engine, step: Callable[[], None]) -> int:
    if (device := engine.device).type == "cuda":
        return peak_reserved_bytes(device, step, limit_bytes)
    state = engine.optimizer.state
    resident: list[Any] = [t for m in state if not is_offloaded(m) for t in (m, m.grad, *state[m].values())]
    for tensor in (t for m in state if is_offloaded(m) for t in (m.grad, *state[m].values()) if t is not None):
        mark_offloaded(tensor)
    resident += [*engine.model.params.values(), *engine.state.masters.values(), *engine.grads.values()]
    with meter(device, [tensor for tensor in resident if tensor is not None], limit_bytes) as memory:
        step()
        return memory.read()[1]


def backward_peak_bytes(limit_bytes: int, engine: Engine, passes: Callable[[], object]) -> int:
    """Before a run's first update, stand-ins take the room of AdamW's moments."""
    stand_ins = [] if engine.optimizer.state else [master for master in engine.trained.values() for _ in MOMENT_SLOTS]

    def with_stand_ins() -> None:
        held = [torch.empty_like(master) for master in stand_ins]
        passes()
        del held

    return step_peak_bytes(limit_bytes, engine, with_stand_ins)


def heaviest_peak_bytes(
    limits: MemoryLimits, sample: DataSample | None, engine: Engine, passes: Callable[[], None]
) -> int:
    """The step at hand may be short, or have few labels. Then the heaviest batch is measured, and makes no update."""
    limit_bytes = limits.at(engine.comm.rank) if len(limits.by_rank) == engine.layout.world_size else limits.most
    if not (sample and (batches := sample.data.batches())):
        return backward_peak_bytes(limit_bytes, engine, passes)
    shape = engine.layout.shape
    at_hand, heaviest = as_batch(batches.read(engine.steps), shape), sample.largest_batch(shape)
    if at_hand.labels >= heaviest.ids[:, 1:].numel():
        return backward_peak_bytes(limit_bytes, engine, passes)
    peak_bytes = backward_peak_bytes(limit_bytes, engine, lambda: engine.forward_backward(heaviest))
    passes()
    return peak_bytes
