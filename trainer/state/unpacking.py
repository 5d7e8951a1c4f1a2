"""Gives a block's quantized matrices their values while it runs, so that any module can read them as weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.layout.shape import Quantized
from trainer.layout.shards import Layout
from trainer.models.files.blockwise import dequantize
from trainer.state.zero import set_resident

MOST_ELEMENTS = 2**25  # Experts are unpacked so many at a time, which bounds the scratch memory.


class _Matrix(NamedTuple):
    records: Tensor
    weight: Tensor
    form: Quantized
    first: int  # A shard may begin inside a block, which its neighbour then holds too.


class Unpacker:
    def __init__(self, layout: Layout, rank: int, dtype: torch.dtype) -> None:
        self._layout, self._rank, self._dtype = layout, rank, dtype
        self._by_block: dict[str, list[_Matrix]] = {}

    def weight_of(self, name: str, records: Tensor) -> nn.Parameter:
        """Returns the weight that the module gets for a packed shard. It has memory only from unpack() to drop()."""
        block, param = self._layout.params[name]
        assert param.unpacked and param.unpacked.quantized
        form = param.unpacked.quantized
        held = self._layout.held(name, self._rank, unpacked=True)
        weight = torch.empty(param.unpacked.shape_of(*held), dtype=self._dtype, device=records.device)
        set_resident(weight, False)
        first = held[0].start % form.block if param.dim == form.axis else 0
        self._by_block.setdefault(block.name, []).append(_Matrix(records.data, weight.data, form, first))
        return nn.Parameter(weight, False)

    def unpack(self, block: str) -> None:
        for records, weight, form, first in self._by_block.get(block, ()):
            set_resident(weight, True)
            count = max(MOST_ELEMENTS // math.prod(weight.shape[1:]), 1)
            pairs = zip(records.split(count), weight.split(count), strict=True) if form.axis else [(records, weight)]
            for own, out in pairs:
                if (values := dequantize(own, form, self._dtype, out)) is not out:
                    out.copy_(values.narrow(form.axis, first, out.shape[form.axis]))

    def drop(self, block: str) -> None:
        for matrix in self._by_block.get(block, ()):
            set_resident(matrix.weight, False)
