"""Keeps what a block saves for its backward in host memory.

It leaves while the next block runs, and comes back during the backward of the offloaded block after it.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainer.private.pytorch import copy_each
from trainer.state.host import CopyStreams, host_buffer

LEAST_BYTES = 1024  # A smaller tensor is not worth a copy's launch.


class _Storage:
    """It moves as a whole, so views that share memory still do when they come back."""

    def __init__(self, tensor: Tensor) -> None:
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _BlockActivations:
    def __init__(self, streams: CopyStreams, device: torch.device) -> None:
        self._streams, self._device, self._away = streams, device, False
        self._arriving: Callable[[], object] | None = None
        self.earlier: _BlockActivations | None = None  # The offloaded block whose backward comes next.
        self.storages = weakref.WeakValueDictionary[int, _Storage]()  # Each ends when autograd is done with it.

    def _move(self, start: Callable[[Callable[[], object]], Callable[[], object]], away: bool) -> Callable[[], object]:
        storages, self._away = list(self.storages.values()), away
        sources = [each.bytes for each in storages]
        for each in storages:
            if away:
                each.bytes = host_buffer(len(each.bytes), self._device)
            else:
                each.bytes = torch.empty(len(each.bytes), dtype=torch.uint8, device=self._device)
        return start(partial(copy_each, [each.bytes for each in storages], sources, True))

    def send(self) -> Callable[[], object]:
        return self._move(self._streams.download, True)

    def prefetch(self) -> None:
        if self._away:
            self._arriving = self._move(self._streams.upload, False)

    def fetch(self) -> None:
        self.prefetch()
        if arriving := self._arriving:
            self._arriving = None
            arriving()
            if self.earlier:
                self.earlier.prefetch()


class OffloadedActivations:
    def __init__(self, streams: CopyStreams, device: torch.device, weights: Iterable[Tensor]) -> None:
        self._streams, self._device = streams, device
        self._weights = {weight.untyped_storage() for weight in weights}
        self._saving = _BlockActivations(streams, device)
        self._leaving: Callable[[], object] | None = None

    def saving(self) -> AbstractContextManager[None]:
        return saved_tensors_hooks(self._pack, lambda restore: restore())

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        tensor, block = saved.detach(), self._saving
        plain = type(tensor) is Tensor and tensor.device == self._device and tensor.layout == torch.strided
        if not plain or (memory := tensor.untyped_storage()) in self._weights or memory.nbytes() < LEAST_BYTES:
            return partial(Tensor.detach, tensor)
        storage = block.storages.setdefault(memory.data_ptr(), _Storage(tensor))
        dtype, place = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

        def restore() -> Tensor:
            block.fetch()
            return storage.bytes.new_empty(0, dtype=dtype).set_(storage.bytes.untyped_storage(), *place)

        return restore

    def end_block(self, offloaded: bool) -> None:
        """Frees the device's copy of the block before, and sends this block's activations if they are `offloaded`."""
        if leaving := self._leaving:
            self._leaving = None
            leaving()
        ended, self._saving = self._saving, _BlockActivations(self._streams, self._device)
        if offloaded and ended.storages:
            self._leaving, self._saving.earlier = ended.send(), ended
        else:
            self._saving.earlier = ended.earlier

    def end_forward(self) -> None:
        self.end_block(False)
        self._saving.earlier = None
