"""Refuses the quantized checkpoints that would not be read correctly."""

from collections.abc import Iterable
from typing import Any

from trainer.errors import InputError
from trainer.models.files.stored import TensorHeader

READABLE = ("fp8", "mxfp4", "bitsandbytes")
REMEDY = "Use the unquantized model."


def method_of(quantization: Any) -> Any:
    if not isinstance(quantization, dict) or not quantization:
        return quantization
    method = quantization.get("quant_method", "bitsandbytes")
    return "bitsandbytes in 8 bits" if method == "bitsandbytes" and not quantization.get("load_in_4bit") else method


def require_known_method(name: str, quantization: Any) -> None:
    if (method := method_of(quantization)) and method not in READABLE:
        raise InputError(
            f"{name}: has weights quantized by {method}, which cannot be trained. {REMEDY} "
            "Only fp8, mxfp4 and the 4 bits of bitsandbytes can be read."
        )


def require_right_scales(name: str, headers: Iterable[TensorHeader], quantization: Any) -> None:
    """transformers drops the scales of fp8 weights that no config announces, and takes all blocks to be of one size."""
    block = quantization and quantization.get("weight_block_size", (128, 128))
    for key, sizes in ((each.key, each.shape[-2:]) for each in headers if each.dtype.startswith("F8")):
        if not quantization:
            raise InputError(f"{name}: {key} is quantized to fp8, but config.json does not say how. {REMEDY}")
        if any(size > each and size % each for size, each in zip(sizes, block or (), strict=False)):
            raise InputError(
                f"{name}: the fp8 weight {key} has the shape {sizes}, which its blocks of {tuple(block)} do not "
                f"divide, so transformers would not dequantize it rightly. {REMEDY}"
            )
