"""Joins the rows that each rank has read for itself into the global batch. Only the hosts take part."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from trainer.batch import Batch, read_batch
from trainer.comm.world import on_every_rank, world_timeout
from trainer.data.packing import IGNORED
from trainer.errors import InputError
from trainer.layout.shape import ModelShape


class LocalRows:
    def __init__(self, shape: ModelShape, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._group: Any = None

    def join(self, batch: Mapping[str, Any] | Batch) -> Batch:
        """Concatenates the rows in the order of the ranks. Every rank raises, or none."""
        if not (parts := [own for own in self._of_all(lambda: self._read(batch)) if own]):
            raise InputError("No rank has any rows.")
        if parts[1:] and all(torch.equal(part.ids, parts[0].ids) for part in parts):
            warnings.warn(
                "With local=True each rank passes its own rows, but all passed the same. The batch has each of them "
                "once for each rank, which takes longer and gives the same mean loss.",
                stacklevel=4,
            )
        return _stacked(parts)

    def join_each(self, batches: Callable[[], Sequence[Mapping[str, Any]]]) -> tuple[Batch, list[slice]]:
        """Joins several batches of each rank, and says which rows are this rank's."""
        found = self._of_all(lambda: [self._read(batch) for batch in batches()])
        parts = [part for own in found for part in own]
        if not all(parts):
            raise InputError("A batch has no rows.")
        edges = [*accumulate((len(part.ids) for part in parts), initial=0)][sum(map(len, found[: dist.get_rank()])) :]
        return _stacked(parts), [slice(*pair) for pair in pairwise(edges[: len(found[dist.get_rank()]) + 1])]

    def _of_all(self, read: Callable[[], Any]) -> list[Any]:
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=world_timeout(self._device))
        return on_every_rank(read, group=self._group)

    def _read(self, batch: Mapping[str, Any] | Batch) -> Batch | None:
        """Returns None for a rank that has run out of rows."""
        try:
            if isinstance(batch, Mapping) and torch.as_tensor(batch.get("input_ids", 0)).shape[:1] == (0,):
                return None
            own = read_batch(batch, self._shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"On rank {dist.get_rank()}: {error}") from error
        return _stacked([own])  # A copy: the pickle of a slice would hold the whole data set.

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)


def _stacked(parts: list[Batch]) -> Batch:
    """Shorter rows are padded on the right, where no real token attends."""
    if len({(part.mask is None, part.positions is None) for part in parts}) > 1:
        raise InputError("Only some ranks' rows have attention_mask or position_ids. Give all the same keys.")
    length = max(part.ids.shape[1] for part in parts)

    def stack(tensors: list[Any], value: int = 0) -> Any:
        if tensors[0] is None:
            return None
        return torch.cat([pad(tensor, (0, length - tensor.shape[1]), value=value) for tensor in tensors])

    padding: Tensor = stack([torch.zeros_like(part.ids) for part in parts], 1).bool()
    return Batch(
        stack([part.ids for part in parts]),
        stack([part.targets for part in parts], IGNORED),
        mask=stack([part.mask for part in parts]),
        positions=stack([part.positions for part in parts]),
        padding=padding if padding.any() else None,
    )
