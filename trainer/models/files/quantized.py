"""Which quantized checkpoints transformers turns back into the right weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainer.errors import InputError
from trainer.models.files.stored import weight_files

DEQUANTIZED = ("fp8", "mxfp4")
REMEDY = "Use the unquantized model."


def require_known_method(name: str, quantization: Any) -> None:
    method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
    if quantization and method not in DEQUANTIZED:
        raise InputError(
            f"{name}: has weights quantized by {method}, which cannot be trained. {REMEDY} "
            f"Only {' and '.join(DEQUANTIZED)} are dequantized."
        )


def require_right_scales(name: str, folder: Path, quantization: Any) -> None:
    """transformers drops the scales of fp8 weights that no config announces, and takes all blocks to be of one size."""
    block = quantization and quantization.get("weight_block_size", (128, 128))
    for file in weight_files(folder):
        with (
            suppress(OSError, SafetensorError),
            safe_open(folder / file, "pt") as tensors,
        ):  # Loading says what is wrong.
            for key in (key for key in tensors.keys() if tensors.get_slice(key).get_dtype().startswith("F8")):  # noqa: SIM118
                if not quantization:
                    raise InputError(f"{name}: {key} is quantized to fp8, but config.json does not say how. {REMEDY}")
                sizes = tensors.get_slice(key).get_shape()[-2:]
                if any(size > each and size % each for size, each in zip(sizes, block or (), strict=False)):
                    raise InputError(
                        f"{name}: the fp8 weight {key} has the shape {tuple(sizes)}, which its blocks of "
                        f"{tuple(block)} do not divide, so transformers would not dequantize it rightly. {REMEDY}"
                    )
