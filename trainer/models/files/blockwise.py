"""Converts between a matrix's values and its records of 4-bit codes. bitsandbytes has the kernels for its formats."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from trainer.errors import InputError
from trainer.layout.shape import Quantized

E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # These are MXFP4's values, and its fourth bit is the sign.
E8M0_BIAS = 127


def require_bitsandbytes(reason: str) -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(f"{reason} needs the package bitsandbytes: pip install bitsandbytes.")


@cache
def _operations() -> Any:
    require_bitsandbytes("A matrix in 4 bits")
    import bitsandbytes  # noqa: F401

    return torch.ops.bitsandbytes


def as_records(codes: Tensor, scales: Tensor) -> Tensor:
    """`scales` has one element for each block, and `codes` one more dimension, of the block's bytes."""
    return torch.cat([codes, scales.contiguous()[..., None].view(torch.uint8)], -1)


def quantize(values: Tensor, form: Quantized) -> Tensor:
    blocks = values.unflatten(form.axis, (-1, form.block)).movedim(form.axis + 1, -1).contiguous()
    codes, scales = _operations().quantize_4bit(blocks, form.block, form.format, torch.uint8)
    return as_records(codes.view(*blocks.shape[:-1], -1), scales.view(blocks.shape[:-1]))


def sample_record(form: Quantized) -> Tensor:
    """Returns a block of small values, for a matrix that is only timed."""
    scale = torch.tensor(E8M0_BIAS - 8, dtype=torch.uint8) if form.format == "mxfp4" else torch.tensor(0.03)
    return as_records(torch.randint(256, (form.block // 2,), dtype=torch.uint8), scale)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Has the two values of each byte of MXFP4, of which the low bits come first."""
    values = [*E2M1, *(-value for value in E2M1)]
    return torch.tensor([[low, high] for high in values for low in values], dtype=dtype, device=device)


@cache
def _powers(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Has the value of each scale of MXFP4. On a GPU, exp2 would have to be compiled as the step runs."""
    return (torch.arange(256.0, device="cpu")[:, None] - E8M0_BIAS).exp2().to(device, dtype)


def dequantize(records: Tensor, form: Quantized, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """Returns the values. A GPU's kernel writes them straight to `out` if that has their size and their order."""
    codes, scales = records.tensor_split([form.block // 2], -1)
    size = (*records.shape[:-1], form.block)
    if form.format == "mxfp4":
        blocks = embedding(codes.int(), _pairs(records.device, dtype)).view(size)
        blocks *= embedding(scales[..., 0].int(), _powers(records.device, dtype))
    else:
        flat = codes.contiguous().view(-1, 1), scales.contiguous().view(-1).view(torch.float32)
        arguments = *flat, form.block, form.format, size, dtype
        if out is not None and out.is_cuda and out.numel() == 2 * codes.numel() and form.axis == out.ndim - 1:
            _operations().dequantize_4bit.out(*arguments, out.view(size))
            return out
        blocks = _operations().dequantize_4bit(*arguments)
    return blocks.movedim(-1, form.axis + 1).flatten(form.axis, form.axis + 1)
