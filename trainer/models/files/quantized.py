"""Refuses the quantized checkpoints that transformers would not dequantize correctly."""

from collections.abc import Iterable
from typing import Any

from trainer.errors import InputError
from trainer.models.files.stored import TensorHeader

DEQUANTIZED = ("fp8", "mxfp4")
REMEDY = "Use the unquantized model."


def require_known_method(name: str, quantization: Any) -> None:
    method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
    if quantization and method not in DEQUANTIZED:
        raise InputError(
            f"{name}: has weights quantized by {method}, which cannot be trained. {REMEDY} "
            f"Only {' and '.join(DEQUANTIZED)} are dequantized."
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
