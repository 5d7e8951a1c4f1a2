"""A checkpoint's weights as transformers stores a model's, with any adapter merged. One file is in memory at a time."""

import json
import re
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
from trainer.models.source import ModelSource, loose_buffers
from trainer.models.stored import INDEX, SINGLE, Part, StoredTensor, as_stored

FILE_BYTES = 2**30


def write_weights(checkpoint: Path, index: Index, source: ModelSource, dtype: torch.dtype, folder: Path) -> None:
    """`source` is the model without adapters."""
    files: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    size = total = 0
    in_fp32 = source.model_class._keep_in_fp32_modules_strict or ()  # Such as a routing bias.

    def flush() -> None:
        save_file(waiting, folder / str(len(files)), {"format": "pt"})
        files.append(list(waiting))
        waiting.clear()

    for key, values in _tensors(checkpoint, index, source):
        exact = not values.is_floating_point() or any(re.search(pattern, key) for pattern in in_fp32)
        kept = values.to(values.dtype if exact else dtype, copy=values._is_view()).contiguous()
        if kept.numel() and _is_finite(values) and not _is_finite(kept):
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


def _is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def _tensors(checkpoint: Path, index: Index, source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    def read(name: str) -> Tensor:
        stored = index.params[name]
        parts = (Part(checkpoint / rank_file(r), tensor_key(name, WEIGHT, a), range(a, b)) for r, a, b in stored.spans)
        whole = StoredTensor(Param(name, tuple(stored.shape), stored.dim), tuple(parts))
        return whole.narrow(stored.dim, 0, stored.shape[stored.dim])

    def merged(param: Param) -> Tensor:
        values, path = read(param.name), param.name.removesuffix(".weight")
        if f"{path}.lora_A" in index.params:
            scale = float(index.config.get(f"{LORA_SCALE}.{path}", index.config[LORA_SCALE]))
            outputs_first = values.T if isinstance(skeleton.get_submodule(path), Conv1D) else values
            outputs_first.addmm_(read(f"{path}.lora_B"), read(f"{path}.lora_A"), alpha=scale)
        return values

    skeleton, shape = source.skeleton(), source.shape
    for block in shape.blocks:
        yield from as_stored({param: merged(param) for param in block.params}, shape, skeleton)
    # No checkpoint has the rest, since it does not train.
    towers = source.tower_weights(index.seed)
    yield from as_stored({param: towers[param.name] for param in shape.towers}, shape, skeleton)
    if buffers := loose_buffers(skeleton, shape):
        started, _ = source.start(index.seed, torch.device("cpu"))
        yield from ((name, started.get_buffer(name)) for name in sorted(buffers))
