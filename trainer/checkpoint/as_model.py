"""Writes trained weights as transformers stores a model's, with any adapter merged, one file at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.format import Index, stored_slot
from trainer.errors import InputError
from trainer.models.files.stored import INDEX, SINGLE, as_stored
from trainer.models.identity import LORA_SCALE, stored_token_ids
from trainer.models.lora.experts import SUFFIX, with_adapter
from trainer.models.lora.token_rows import weight_name
from trainer.models.source import ModelSource, loose_buffers
from trainer.private.hf import fp32_patterns
from trainer.private.pytorch import is_view

FILE_BYTES = 2**30
Tensors = Iterable[tuple[str, Tensor]]  # Under their keys in a model's files.


class Carried(NamedTuple):
    """The tensors that go from the start to the result, and are in no checkpoint."""

    frozen: Tensors  # A multimodal model's encoders, and some buffers.
    unplaced: Tensors  # The model does not use these, so they keep their type too.


def write_weights(
    source: ModelSource, read: Callable[[str], Tensor], carried: Carried, dtype: torch.dtype, folder: Path
) -> None:
    """`source` is the model without adapters, and `read` gives each of its parameters by name."""
    skeleton, shape = source.skeleton(), source.shape
    in_fp32 = fp32_patterns(source.model_class)

    def converted(key: str, values: Tensor) -> tuple[str, Tensor]:
        if not values.is_floating_point():
            return key, values
        kept = values.to(torch.float32 if any(re.search(pattern, key) for pattern in in_fp32) else dtype)
        if kept.numel() and _is_finite(values) and not _is_finite(kept):
            raise InputError(f"{key} has values that {dtype} cannot hold. Choose a wider --dtype.")
        return key, kept

    trained = (as_stored({p: read(p.name) for p in block.params}, shape, skeleton) for block in shape.blocks)
    own = (converted(key, values) for key, values in chain(chain.from_iterable(trained), carried.frozen))
    write_tensors(chain(own, carried.unplaced), folder)


def write_tensors(tensors: Tensors, folder: Path) -> None:
    """Writes one file, or several and their index. Of tensors with one key, it takes the first."""
    numbers: dict[str, int] = {}
    waiting: dict[str, Tensor] = {}
    files = size = total = 0

    def flush() -> None:
        nonlocal files, size
        save_file(waiting, folder / f".{files}.part", {"format": "pt"})
        waiting.clear()
        files, size = files + 1, 0

    for key, values in tensors:
        if key in numbers:
            continue
        if waiting and size + values.nbytes > FILE_BYTES:
            flush()
        waiting[key] = (values.clone() if is_view(values) else values).contiguous()
        numbers[key], size, total = files, size + values.nbytes, total + values.nbytes
    if waiting:
        flush()
    names = [f"model-{n + 1:05}-of-{files:05}.safetensors" if files > 1 else SINGLE for n in range(files)]
    for number, name in enumerate(names):
        (folder / f".{number}.part").rename(folder / name)
    share_weights(folder)
    if files > 1:
        places = {key: names[number] for key, number in numbers.items()}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))


def share_weights(folder: Path) -> None:
    """safetensors makes its files private. This lets those read them who may read their folder."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def _is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def stored_reader(
    checkpoint: Path, index: Index, frozen: Callable[[str], Tensor] | None = None
) -> Callable[[str], Tensor]:
    def read(name: str) -> Tensor:
        if frozen and name not in index.params:
            return frozen(name)
        stored = index.params[name]
        return stored_slot(checkpoint, index, name).narrow(stored.dim, 0, stored.shape[stored.dim])

    return read


def merged_weights(
    checkpoint: Path, index: Index, source: ModelSource, frozen: Callable[[str], Tensor] | None
) -> Callable[[str], Tensor]:
    """Returns a reader of a checkpoint's parameters, with what their adapters have learnt. `frozen` reads its base."""
    skeleton = source.skeleton()
    rows = {weight_name(name): (name, ids) for name, ids in stored_token_ids(index.config).items()}

    read = stored_reader(checkpoint, index, frozen)

    def merged(name: str) -> Tensor:
        values = read(name)
        for path in (
            path for path in (name.removesuffix(".weight"), name + SUFFIX) if f"{path}.lora_A" in index.params
        ):
            scale = float(index.config.get(f"{LORA_SCALE}.{path}", index.config[LORA_SCALE]))
            module = skeleton.get_submodule(name.rpartition(".")[0])
            inputs_first = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            values = with_adapter(values, read(f"{path}.lora_A"), read(f"{path}.lora_B"), scale, inputs_first)
        if name in rows:
            values[list(rows[name][1])] = read(rows[name][0])
        return values

    return merged


def frozen_tensors(source: ModelSource, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's own tensors that no checkpoint has, since they do not train."""
    skeleton, shape, encoders = source.skeleton(), source.shape, source.encoder_weights(seed)
    yield from as_stored({param: encoders[param.name] for param in shape.encoders}, shape, skeleton)
    if buffers := loose_buffers(skeleton, shape):
        started, _ = source.start(seed, torch.device("cpu"))
        yield from ((name, started.get_buffer(name)) for name in sorted(buffers))
