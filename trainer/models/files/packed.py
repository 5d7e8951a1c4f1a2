"""Reads matrices that are stored in 4 bits, by bitsandbytes or as MXFP4, a slice at a time."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.errors import InputError
from trainer.layout.shape import ModelShape, Quantized
from trainer.models.files.blockwise import as_records, dequantize, require_bitsandbytes
from trainer.models.files.stored import StoredTensor, TensorHeader, renamer

STATE = ".quant_state.bitsandbytes__"


def _read(header: TensorHeader) -> Tensor:
    with safe_open(header.file, "pt") as tensors:
        found: Tensor = tensors.get_tensor(header.key)
    return found


@dataclass(frozen=True)
class StoredPacked(StoredTensor):
    """Its `param` is quantized. Files have the blocks along their last dimension, wherever the model has them."""

    headers: tuple[TensorHeader, ...] = ()  # The codes come first, and then what scales them.

    def records(self, dim: int, start: int, length: int) -> Tensor:
        """Returns a slice of the packed parameter."""
        form, size = self.param.quantized, list(self.param.packed.shape[:-1])
        assert form
        size.append(size.pop(form.axis))
        scales = _read(self.headers[1]) if form.format == "mxfp4" else self._absmax()
        codes, scales = _read(self.headers[0]).view(torch.uint8).view(*size, -1), scales.view(size)
        return as_records(
            *(each.movedim(len(size) - 1, form.axis).narrow(dim, start, length) for each in (codes, scales))
        )

    def _absmax(self) -> Tensor:
        """Scales that are themselves quantized become fp32, which changes no weight."""
        from bitsandbytes.functional import QuantState, dequantize_blockwise

        state: Any = QuantState.from_dict({each.key: _read(each) for each in self.headers[1:]}, torch.device("cpu"))
        return (
            dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        ).float()

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        form = self.param.quantized
        assert form
        span = form.covering(range(start, start + length), dim)
        values = dequantize(self.records(dim, span.start, len(span)), form, torch.float32)
        return values.narrow(dim, start % form.block if dim == form.axis else 0, length)


def find_packed(
    origin: str, headers: Sequence[TensorHeader], shape: ModelShape, skeleton: Any, axes: dict[str, int]
) -> tuple[dict[str, StoredTensor], list[TensorHeader]]:
    """Returns the matrices that are stored in 4 bits, and the other tensors. `axes` has those that may be."""
    left, rename, found = {each.key: each for each in headers}, renamer(skeleton, False), dict[str, StoredTensor]()
    params = {param.name: param for block in shape.blocks for param in block.params}
    for header in headers:
        key, _, kind = header.key.partition(STATE)
        if kind:
            require_bitsandbytes(f"{origin}: its quantization")
            keys = [key, *(other for other in left if other.startswith(f"{key}."))]
        elif key.endswith("_blocks") and header.dtype == "U8":
            key, kind = key.removesuffix("_blocks"), "mxfp4"
            keys = [f"{key}_blocks", f"{key}_scales"]
        else:
            continue
        form = Quantized(kind, axes.get(name := rename(key), -1))
        usual = kind == "mxfp4" or json.loads(_read(header).numpy().tobytes())["blocksize"] == form.block
        if not (usual and name in params and form.fits(params[name]) and set(keys) <= left.keys()):
            raise InputError(
                f"{origin}: {key} is quantized in a way that cannot be trained. Only the matrices of the text model's "
                f"layers can be, in whole blocks of {form.block}. Use the unquantized model, with --quantize nf4."
            )
        found[name] = StoredPacked(replace(params[name], quantized=form), (), tuple(map(left.pop, keys)))
    return found, list(left.values())
