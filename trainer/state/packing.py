"""Where each part of a ZeRO bucket lies: in the flat tensor that travels, and in the parameters.

The flat tensor has one holder's spans after another's. Neighbouring holders whose spans have the same sizes form one
strided view on both sides, so that a parameter which divides evenly takes one copy, however many holders it has.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.layout.ranges import local_offset
from trainer.layout.shape import Param
from trainer.private.pytorch import copy_each

Spans = list[tuple[str, range]]  # Each has its parameter's name.
View = tuple[Sequence[int], Sequence[int], int]  # A size, strides and an offset, as as_strided() takes them.


class Place(NamedTuple):
    name: str
    in_flat: View
    in_parameter: View


class Packing:
    def __init__(
        self, by_holder: list[Spans], params: Mapping[str, Param], stored: Mapping[str, tuple[range, ...]]
    ) -> None:
        """`stored` has the spans that each parameter's tensor holds, end to end. A holder's spans may be empty."""
        self.elements, self._places = 0, list[Place]()
        for _sizes, alike in groupby(by_holder, lambda spans: [len(span) for _, span in spans]):
            first, *others = alike
            self._places += self._of_holders(first, 1 + len(others), params, stored)

    def _of_holders(
        self, first: Spans, holders: int, params: Mapping[str, Param], stored: Mapping[str, tuple[range, ...]]
    ) -> Iterator[Place]:
        start, each = self.elements, sum(params[name].elements(span) for name, span in first)
        self.elements += holders * each
        for name, span in (entry for entry in first if entry[1]):
            param = params[name]
            size, dim = (holders, *param.shape_of(span)), param.dim
            strides, packed = _strides(param.shape_of(*stored[name])), _strides(size[1:])
            offset = local_offset(stored[name], span) * strides[dim]
            yield Place(name, (size, (each, *packed), start), (size, (len(span) * strides[dim], *strides), offset))
            start += param.elements(span)

    def views(self, tensor_of: Callable[[str], Tensor]) -> list[Tensor]:
        """Returns each place's view of its parameter's tensor, which must be contiguous."""
        # With .data, autograd does not take the refilling of a saved weight for a change.
        return [_view(tensor_of(place.name).data, *place.in_parameter) for place in self._places]

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Returns the same places as views of the flat tensor."""
        first = flat.storage_offset()
        return [flat.as_strided(size, strides, first + start) for _, (size, strides, start), _ in self._places]

    def pack(self, views: list[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        flat = torch.empty(self.elements, dtype=dtype, device=device)
        copy_each(self.parts(flat), views)
        return flat


def _view(tensor: Tensor, size: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return tensor.as_strided(size, strides, tensor.storage_offset() + offset)


def _strides(size: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(size, device="meta").stride()
