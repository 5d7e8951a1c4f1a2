"""Says which frozen matrices are held in 4 bits, and packs their start weights.

A block of values is quantized by itself, so a slice that ends on blocks' edges is what the whole matrix would give.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.layout.shape import ModelShape, Param, Quantized
from trainer.models.files.blockwise import dequantize, quantize
from trainer.models.files.packed import StoredPacked
from trainer.models.files.quantized import method_of
from trainer.models.files.stored import StoredTensor
from trainer.models.parts import part_at

Formats = Mapping[str, Quantized]  # By the names of the parameters.
NEEDS_LORA = "Weights are held in 4 bits only under LoRA, where they are frozen."


def input_axes(model: Any, shape: ModelShape) -> dict[str, int]:
    """Returns the dimension of the inputs, for each matrix of a layer that is known to have one."""
    axes = {}
    for block, param in ((each, matrix) for each in shape.layer_blocks for matrix in each.matrices):
        module = part_at(model, param.name.rpartition(".")[0])
        if isinstance(module, nn.Linear | Conv1D):
            axes[param.name] = int(isinstance(module, nn.Linear))
        elif block.is_routed(param) and len(param.shape) == 3:
            axes[param.name] = 1 if module.is_transposed else 2
    return axes


def formats_of(model: Any, shape: ModelShape, format: str) -> dict[str, Quantized]:
    """Gives the format to every frozen matrix of the layers whose inputs are whole blocks."""
    params = {param.name: param for block in shape.layer_blocks for param in block.params}
    forms = {name: Quantized(format, axis) for name, axis in input_axes(model, shape).items()}
    return {name: form for name, form in forms.items() if form.fits(params[name]) and not params[name].trainable}


def asked_formats(model: Any, shape: ModelShape, format: str | None) -> dict[str, Quantized]:
    if not format:
        return {}
    if not shape.adapters:
        raise InputError(f"{NEEDS_LORA} Train an adapter, or leave out quantize.")
    if not (found := formats_of(model, shape, format)):
        raise InputError(f"No frozen matrix of this model has a multiple of 64 inputs, as {format} needs.")
    return found


def announced_formats(model: Any, shape: ModelShape, config: Any) -> dict[str, Quantized]:
    """Goes by a quantization_config, for when the weights are not at hand."""
    method = method_of(config)
    if method == "mxfp4":
        return {name: form for name, form in formats_of(model, shape, method).items() if ".experts." in name}
    if method != "bitsandbytes":
        return {}
    skipped = [f".{path}." for path in (*(config.get("llm_int8_skip_modules") or ()), "experts")]
    found = formats_of(model, shape, config.get("bnb_4bit_quant_type", "fp4"))
    return {name: form for name, form in found.items() if not any(path in f".{name}" for path in skipped)}


def with_formats(shape: ModelShape, formats: Formats) -> ModelShape:
    """The matrices that `formats` leaves out are not quantized."""
    if not (formats or shape.quantized):
        return shape
    params = (tuple(replace(p, quantized=formats.get(p.name)) for p in block.params) for block in shape.blocks)
    return replace(shape, blocks=tuple(replace(b, params=own) for b, own in zip(shape.blocks, params, strict=True)))


@dataclass(frozen=True)
class Packed:
    """A start weight as its packed parameter has it. It quantizes on `device`, and only what is asked for."""

    whole: Tensor | StoredTensor
    param: Param
    device: torch.device

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        if isinstance(self.whole, StoredPacked):
            return self.whole.records(dim, start, length)
        form = self.param.quantized
        assert form
        each = form.block if dim == form.axis else 1
        return quantize(self.whole.narrow(dim, start * each, length * each).detach().to(self.device).float(), form)

    def values(self) -> Tensor:
        """Returns all of the weight as it trains, in fp32."""
        assert self.param.quantized
        return dequantize(self.narrow(0, 0, self.param.packed.shape[0]), self.param.quantized, torch.float32)


def as_held(whole: Tensor | StoredTensor, held: Param, device: torch.device) -> Tensor | StoredTensor | Packed:
    """Returns a start weight in the form of one of a layout's parameters."""
    return Packed(whole, held.unpacked, device) if held.unpacked else whole
