"""The frozen weights under LoRA, which no checkpoint has.

A checkpoint names the model that they are read from, with a digest of each. Random weights and a model object's cannot
be read again, so they are stored once beside the checkpoints, in the same format.
"""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainer.checkpoint.format import BASE, Base, FrozenParam, damage, read_index, stored_slot
from trainer.comm.world import gathered
from trainer.errors import InputError
from trainer.layout.shape import ModelShape, Param, Quantized
from trainer.models.files.blockwise import dequantize
from trainer.models.finding import find_model
from trainer.models.identity import weight_digests
from trainer.models.lora.quantized import Packed
from trainer.models.source import ModelSource
from trainer.models.weights import CPU


def frozen_params(shape: ModelShape) -> dict[str, Param]:
    return {param.name: param for block in shape.blocks for param in block.params if not param.trainable}


def _entries(shape: ModelShape, digests: Mapping[str, str]) -> dict[str, FrozenParam]:
    return {
        name: FrozenParam(
            shape=list(param.shape), digest=digests.get(name), **(param.quantized._asdict() if param.quantized else {})
        )
        for name, param in frozen_params(shape).items()
    }


def named_base(source: ModelSource, digests: Mapping[str, str]) -> Base:
    return Base(model=source.name, revision=source.revision, params=_entries(source.shape, digests))


def stored_base(shape: ModelShape) -> Base:
    """Every rank calls it."""
    return Base(folder=BASE + gathered(uuid.uuid4().hex[:12])[0], params=_entries(shape, {}))


def require_same_formats(checkpoint: Path, base: Base | None, shape: ModelShape) -> None:
    there = {name: each.format for name, each in base.params.items() if each.format} if base else {}
    if there != {param.name: param.quantized.format for param in shape.quantized if param.quantized}:
        words = [
            f"in {own}" if own else "unquantized" for own in (min(there.values(), default=None), shape.quantized_as)
        ]
        raise InputError(f"{checkpoint} was trained on matrices {words[0]}, and they are {words[1]} here.")


def require_same_weights(checkpoint: Path, base: Base, model: str, digests: Mapping[str, str | None]) -> None:
    if names := [name for name, each in base.params.items() if each.digest != digests.get(name)]:
        raise InputError(
            f"{checkpoint} holds adapters for other weights than those of {model}: {len(names)} of {len(base.params)} "
            f"tensors differ, {names[0]} among them. It was trained on {base.model}."
        )


def find_base(checkpoint: Path, base: Base, model: str | None = None, trusted: bool = False) -> ModelSource:
    """Returns the model that a checkpoint names, or `model` in its place, if it has the same weights."""
    name = model or base.model or ""
    try:
        source = find_model(name, True, trusted, revision=base.revision if name == base.model else None, begun=True)
    except InputError as error:
        raise InputError(
            f"{checkpoint} holds only adapters, and their base cannot be read. If it has moved, give it as the model. "
            f"{error}"
        ) from error
    if embedding := base.params.get(source.shape.blocks[0].params[0].name):
        source = source.with_vocabulary(embedding.shape[0])
    known = [param for block in source.shape.blocks for param in block.params if param.name in base.params]
    require_same_weights(checkpoint, base, source.name, weight_digests(source, known) if source.folder else {})
    return source


def base_folder(checkpoint: Path, base: Base, check: bool = True) -> Path:
    folder = checkpoint.resolve().parent / str(base.folder)
    if check and (fault := damage(folder)):
        raise InputError(f"{checkpoint} holds only adapters, and their base in {folder} is damaged: {fault}.")
    return folder


def base_reader(checkpoint: Path, base: Base, model: str | None, trusted: bool) -> Callable[[str], Tensor]:
    """Returns a reader of each frozen weight as it trained, in fp32."""

    def form_of(name: str) -> Quantized | None:
        entry = base.params[name]
        return Quantized(entry.format, entry.axis or 0) if entry.format else None

    def from_folder(name: str) -> Tensor:
        values = stored_slot(folder, index, name).narrow(0, 0, index.params[name].shape[0])
        return dequantize(values.to(torch.uint8), form, torch.float32) if (form := form_of(name)) else values

    def from_model(name: str) -> Tensor:
        param = Param(name, tuple(base.params[name].shape), quantized=form_of(name))
        if param.quantized:
            return Packed(weights[name], param, CPU).values()
        return weights[name].narrow(0, 0, param.shape[0]).detach().clone()

    if base.folder:
        index = read_index(folder := base_folder(checkpoint, base))
        return from_folder
    weights = dict(find_base(checkpoint, base, model, trusted).weights(list(base.params)))
    return from_model
