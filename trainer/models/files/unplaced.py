"""Finds stored tensors that the model does not load. An extra head is carried along, and a lost part is refused."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.errors import InputError
from trainer.models.files.stored import OLD_BUFFERS, TensorHeader, renamer
from trainer.models.parts import pattern_of
from trainer.private import hf
from trainer.tables import Family

Unplaced = dict[str, Path]  # The file of each key.
PREDICTS_AHEAD = re.compile(r"eh_proj|enorm|hnorm|shared_head|nextn|mtp")  # Multi-token prediction, stored as a layer.
# Other programs store these among a layer's weights: scales for a quantized KV cache, and their own state and tables.
OF_OTHER_PROGRAMS = (".k_scale", ".v_scale", ".kv_scale", "._extra_state", "_cached", ".causal_mask")


def require_no_lost_part(origin: object, names: Collection[str], skeleton: Any, table: Family) -> None:
    """Refuses unplaced tensors that belong in the model's own modules, since it would then compute something else."""
    own, prefix = skeleton.state_dict(), f"{skeleton.base_model_prefix}."
    for ours, theirs in table.stored_as:
        names = [name.replace(theirs, ours) for name in names]
    patterns = set(map(pattern_of, own))
    ignored = [pattern for module in skeleton.modules() for pattern in hf.ignored_on_load(module)]

    def layer_of(name: str) -> str | None:
        found = re.match(rf"(?:{re.escape(prefix)})?{re.escape(table.layers.removeprefix(prefix))}\.(\d+)\.", name)
        return found[1] if found else None

    ahead = {layer_of(name) for name in names if PREDICTS_AHEAD.search(name)}

    def is_lost(name: str) -> bool:
        if name.endswith((*OLD_BUFFERS, *OF_OTHER_PROGRAMS)) or any(re.search(pattern, name) for pattern in ignored):
            return False
        if layer := layer_of(name):
            return layer not in ahead
        return pattern_of(name) in patterns or (name.endswith(".bias") and f"{name[:-4]}weight" in own)

    if lost := list(filter(is_lost, names)):
        raise InputError(
            f"{origin}: the model of config.json has no place for {len(lost)} stored tensors, {min(lost)} among them, "
            "so it is not the model that was stored. Correct the config, or remove those tensors from the files."
        )


def unread_by_transformers(folder: Path, headers: list[TensorHeader], skeleton: Any, quantized: bool) -> Unplaced:
    """Finds the stored tensors that transformers does not load. Its own report omits those that it expects to drop."""
    own, rename = skeleton.state_dict(), renamer(skeleton, converts=True)

    def is_placed(key: str) -> bool:
        if quantized:  # A scale goes where its weight goes.
            key = re.sub(r"\.(activation|input)_scale$", ".weight", key)
            key = re.sub(r"(_activation)?_(scale_inv|scales?|blocks)$", "", key) if key not in own else key
        return rename(key) in own

    stored = {header.key: header.file for header in headers}
    for file in () if headers else sorted(folder.glob("pytorch_model*.bin")):
        pickled = torch.load(file, "meta", weights_only=True)
        stored |= {key: file for key, value in pickled.items() if isinstance(value, Tensor)}
    return {key: file for key, file in stored.items() if not (key.endswith(OLD_BUFFERS) or is_placed(key))}


def read_unplaced(unplaced: Unplaced, quantization: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors as they are stored. fp8 weights are dequantized, since a result has no quantization_config."""
    for key, file in unplaced.items():
        if key.endswith("_scale_inv") and key.removesuffix("_scale_inv") in unplaced:
            continue
        values = _read(file, key)
        if (scales_key := f"{key}_scale_inv") in unplaced:
            scales = _read(unplaced[scales_key], scales_key).float()
            block = (quantization or {}).get("weight_block_size") or (128, 128)
            for dim, size in zip((-2, -1), block, strict=True) if scales.numel() > 1 else ():
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
            values = values.float() * scales
        yield key, values


def _read(file: Path, key: str) -> Any:
    if file.suffix != ".safetensors":
        return torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))[key].clone()
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)
