"""A checkpoint's weights as transformers stores a model's, with any adapter merged. One file is in memory at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.format import WEIGHT, Index, rank_file, tensor_key
from trainer.errors import InputError
from trainer.layout.shape import Param
from trainer.models.identity import LORA_SCALE
from trainer.models.source import ModelSource
from trainer.models.stored import INDEX, SINGLE, Part, StoredTensor, as_stored

FILE_BYTES = 2**30


def write_weights(checkpoint: Path, index: Index, source: ModelSource, dtype: torch.dtype, folder: Path) -> None:
    """`source` is the model without adapters."""
    files: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(waiting, folder / str(len(files)), {"format": "pt"})
        files.append(list(waiting))
        waiting.clear()

    for key, values in _tensors(checkpoint, index, source):
        kept = values.to(dtype if values.is_floating_point() else values.dtype, copy=values._is_view()).contiguous()
        if not torch.stack(kept.aminmax()).isfinite().all():
            raise InputError(f"{key} has values that {dtype} cannot hold. Choose a wider --dtype.")
        if waiting and size + kept.nbytes > FILE_BYTES:
            flush()
            size = 0
        waiting[key], size, total = kept, size + kept.nbytes, total + kept.nbytes
    flush()
    names = (
        [f"model-{n:05}-of-{len(files):05}.safetensors" for n in range(1, len(files) + 1)] if files[1:] else [SINGLE]
    )
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if files[1:]:
        places = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))


def _tensors(checkpoint: Path, index: Index, source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    def read(name: str) -> Tensor:
        stored = index.params[name]
        parts = (Part(checkpoint / rank_file(r), tensor_key(name, WEIGHT, a), range(a, b)) for r, a, b in stored.spans)
        whole = StoredTensor(Param(name, tuple(stored.shape), stored.dim), tuple(parts))
        return whole.narrow(stored.dim, 0, stored.shape[stored.dim])

    skeleton = source.skeleton()
    for param in (param for block in source.shape.blocks for param in block.params):
        values, path = read(param.name), param.name.removesuffix(".weight")
        if f"{path}.lora_A" in index.params:
            scale = float(index.config.get(f"{LORA_SCALE}.{path}", index.config[LORA_SCALE]))
            outputs_first = values.T if isinstance(skeleton.get_submodule(path), Conv1D) else values
            outputs_first.addmm_(read(f"{path}.lora_B"), read(f"{path}.lora_A"), alpha=scale)
        yield from as_stored(param, values, source.shape)
    if buffers := dict(skeleton.named_buffers()).keys() & skeleton.state_dict().keys():
        started, _ = source.start(index.seed, torch.device("cpu"))  # No checkpoint has them, since they do not train.
        yield from ((name, started.get_buffer(name)) for name in sorted(buffers))
