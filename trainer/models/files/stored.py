"""Reads weights from safetensors files a slice at a time, so that a rank never holds more than its shards."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from trainer.errors import InputError, one_line
from trainer.files import read_json
from trainer.layout.shape import ModelShape, Param

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
OLD_BUFFERS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")  # Stored by older transformers.
FLOATS = ("F64", "F32", "F16", "BF16")
STRETCH_ELEMENTS = 2**22  # Stored digests depend on it.


class TensorHeader(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Part:
    file: Path
    key: str
    span: range  # It lies along the parameter's sharded dimension.
    expert: int | None = None  # Set if the part is one expert's matrix, and so lacks the first dimension.


@dataclass(frozen=True)
class StoredTensor:
    param: Param
    parts: tuple[Part, ...]

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """Reads the slice that Tensor.narrow would give, in fp32. The files are unmapped again when it returns."""
        box = [range(start, start + length) if at == dim else range(n) for at, n in enumerate(self.param.shape)]
        wanted = torch.empty(list(map(len, box)), dtype=torch.float32)
        needed = [(part, found) for part in self.parts if (found := self._overlap(part, box))]
        for file, parts in groupby(needed, lambda entry: entry[0].file):
            with safe_open(file, "pt") as tensors:
                for part, (there, here) in parts:
                    wanted[here].copy_(tensors.get_slice(part.key)[there if part.expert is None else there[1:]])
        return wanted

    def _overlap(self, part: Part, box: list[range]) -> tuple[tuple[slice, ...], ...] | None:
        """Returns the intersection of a part and a box, as slices of the part and as slices of the box."""
        stored = [part.span if at == self.param.dim else range(n) for at, n in enumerate(self.param.shape)]
        if part.expert is not None:
            stored[0] = range(part.expert, part.expert + 1)
        both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(stored, box, strict=True)]
        if not all(both):
            return None
        return tuple(
            tuple(slice(span.start - own.start, span.stop - own.start) for span, own in zip(both, whole, strict=True))
            for whole in (stored, box)
        )

    def read(self) -> Tensor:
        """Reads a whole tensor that is stored in one piece. Unlike narrow(), it can read a scalar."""
        with safe_open(self.parts[0].file, "pt") as tensors:
            whole: Tensor = tensors.get_tensor(self.parts[0].key)
        return whole.float()


def stretches(param: Param) -> list[range]:
    """Splits a parameter into pieces that are small enough to hold several of."""
    rows = max(STRETCH_ELEMENTS // param.elements(range(1)), 1)
    return [param.whole[start : start + rows] for start in param.whole[::rows]]


def weight_files(folder: Path, named: str | None = None) -> list[str]:
    """Lists the safetensors files that transformers loads. A config's transformers_weights may have `named` them."""
    name = named or (SINGLE if (folder / SINGLE).exists() else INDEX)
    if not (folder / name).exists() or not name.endswith((".safetensors", ".safetensors.index.json")):
        return []
    if name.endswith(".safetensors"):
        return [name]
    if not isinstance(files := read_json(folder / name).get("weight_map"), dict):
        raise InputError(f"{folder / name}: has no weight_map.")
    return sorted(set(map(str, files.values())))


def is_sliceable(skeleton: Any, shape: ModelShape) -> bool:
    """Says whether transformers only renames what it loads, or else joins experts as the table says."""
    converts = any(
        isinstance(each, WeightConverter) for each in get_model_conversion_mapping(skeleton, add_legacy=False)
    )
    return not converts or bool(shape.table.experts and not shape.table.found)


def read_headers(*files: Path) -> list[TensorHeader]:
    """Lists the tensors in these safetensors files without reading their values."""
    headers = []
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                slices = ((key, tensors.get_slice(key)) for key in tensors.keys())  # noqa: SIM118
                headers += [TensorHeader(file, key, tuple(each.get_shape()), each.get_dtype()) for key, each in slices]
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file}: the weights cannot be read: {one_line(error)}") from error
    return headers


def renamer(skeleton: Any, converts: bool) -> Callable[[str], str]:
    """Returns transformers' mapping from a stored key to the model's name. `converts` includes fused tensors."""
    own, prefix, mapping = skeleton.state_dict(), skeleton.base_model_prefix, get_model_conversion_mapping(skeleton)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if converts and isinstance(each, WeightConverter)]
    return lambda key: key if key in own else rename_source_key(key, renamings, converters, prefix, own)[0]


def index_weights(
    folder: Path, headers: Sequence[TensorHeader], shape: ModelShape, skeleton: Any, known: dict[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], dict[str, TensorHeader]]:
    """Returns where each parameter is stored, and the tensors left over, under the model's names for them.

    The `known` parameters have been found already, and are not among the `headers`.
    """
    rename = renamer(skeleton, converts=False)
    left = {each.key if shape.table.stored_as else rename(each.key): each for each in headers}

    def is_stored(key: str, size: tuple[int, ...]) -> bool:
        return key in left and left[key].shape == size and left[key].dtype in FLOATS

    def parts_of(param: Param, name: str) -> tuple[Part, ...]:
        for pieces in _spellings(param, name, shape, skeleton.base_model_prefix):  # Files may omit that prefix.
            if all(is_stored(key, size) for key, size, _, _ in pieces):
                return tuple(Part(*left.pop(key)[:2], span, expert) for key, _, span, expert in pieces)
        return ()

    params = [*(param for block in shape.blocks for param in block.params), *shape.encoders]
    stored = {param.name: StoredTensor(param, parts_of(param, param.name)) for param in params} | known
    if shape.tied and (head := StoredTensor(params[0], parts_of(params[0], "lm_head.weight"))).parts:
        if not stored[params[0].name].parts:
            stored[params[0].name] = head
        rows = ((0, span.start, len(span)) for span in stretches(params[0]))
        require_tied(folder, all(torch.equal(head.narrow(*at), stored[params[0].name].narrow(*at)) for at in rows))
    require_all(folder, [name for name, tensor in stored.items() if not (tensor.parts or name in known)])
    own = skeleton.state_dict()  # It has the other names of tied weights too.
    return stored, {name: header for name, header in left.items() if not (name in own or name.endswith(OLD_BUFFERS))}


def _spellings(
    param: Param, name: str, shape: ModelShape, prefix: str
) -> Iterator[list[tuple[str, tuple[int, ...], range, int | None]]]:
    """Yields each layout in which files may hold a parameter, as a list of (key, shape, span, expert)."""
    renamed = name
    for ours, theirs in shape.table.stored_as:
        renamed = renamed.replace(ours, theirs)
    for key in (name, renamed, name.removeprefix(f"{prefix}.")):
        yield [(key, param.shape, param.whole if param.shape else range(0), None)]
    if (experts := shape.table.experts) and param.is_matrix and len(param.shape) == 3 and param.dim:
        width = param.segments[0].slots
        matrices = experts.stored_as[-1:] if name.endswith(experts.output) else experts.stored_as[:-1]
        yield [
            (re.sub(r"[^.]+$", f"{expert}.{matrix}.weight", renamed), param.shape_of(span)[1:], span, expert)
            for expert in range(param.shape[0])
            for matrix, span in zip(matrices, (range(width), range(width, 2 * width)), strict=False)
        ]


def as_stored(tensors: dict[Param, Tensor], shape: ModelShape, skeleton: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors under the keys of the family's own files, which other programs expect."""
    if not shape.table.stored_as:
        yield from revert_weight_conversion(skeleton, {param.name: each for param, each in tensors.items()}).items()
        return
    for param, values in tensors.items():
        spellings = list(_spellings(param, param.name, shape, ""))
        for key, _, span, expert in spellings[3] if spellings[3:] else spellings[1]:
            yield key, values if expert is None else values.narrow(param.dim, span.start, len(span))[expert]


def require_tied(origin: object, equal: bool) -> None:
    if not equal:
        raise InputError(
            f"{origin}: config.json ties the embedding and the head, but the files hold different weights for them. "
            "Set tie_word_embeddings to false."
        )


def require_all(origin: object, absent: list[str]) -> None:
    if absent:
        raise InputError(
            f"{origin}: the weight files lack {len(absent)} tensors in the shapes that config.json gives, "
            f"{min(absent)} among them."
        )
