"""Selects the files of a model's folder that go with its trained weights: all except old weights and data."""

import inspect
import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePath

from trainer.errors import InputError
from trainer.models.configs import is_own_code
from trainer.models.files.hub import download_files
from trainer.models.files.stored import read_headers, weight_files
from trainer.models.source import ModelSource

TOKENIZER_FILES = (
    *("tokeniz*", "vocab.*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken", "tekken.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
# Weights in any format, their indexes, and the state that other trainers leave beside them.
TENSORS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|pb|msgpack|npz|ot|gguf|ggml|llamafile|onnx|onnx[._]data(_\d+)?"
    r"|tflite|pte|nemo|engine)(\.index\.json)?$|\.(mlpackage|mlmodelc?)(/|$)"
)
TRAINER_STATE = re.compile(r"trainer_state\.json|(all|train|eval)_results\.json|latest|.*\.tfevents\..*")
TABLES = re.compile(r"\.(jsonl|ndjson|parquet|csv|tsv|arrow|npy)(\.\w+)?$", re.IGNORECASE)  # Also when compressed.
# Files with such names hold tensors that are not the model's own weights.
EXTRA_PARTS = re.compile(r"[^/]*(head|projector|mtp|tokeniz|vocab)[^/]*\.(safetensors|bin|pth?)")


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in TOKENIZER_FILES)


def start_files(source: ModelSource, left_out: Collection[Path] = ()) -> dict[str, Path]:
    """Returns the files by their relative paths, without hidden ones and the folders of other models or runs."""
    if not (folder := source.folder):
        return {}
    code = inspect.getsource(sys.modules[source.model_class.__module__]) if is_own_code(source.model_class) else ""

    def belongs(name: str) -> bool:
        return not (_is_hidden(name) or TRAINER_STATE.fullmatch(name) or _is_data(name, code))

    if source.revision:
        download_files(source.name, folder, lambda name: belongs(name) and not _holds_weights(name))
    skipped, found = {path.resolve() for path in left_out}, {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _stands_apart(Path(parent, name), skipped)]
        for path in (Path(parent, name) for name in names):
            if path.is_file() and path.resolve() not in skipped:
                found[path.relative_to(folder).as_posix()] = path
    read = {*weight_files(folder), getattr(source.config, "transformers_weights", None)}
    return {
        name: path
        for name, path in sorted(found.items())
        if belongs(name) and name not in read and (not _holds_weights(name) or _is_extra_part(path, source))
    }


def _is_hidden(name: str) -> bool:
    return name != ".gitattributes" and any(part.startswith(".") for part in PurePath(name).parts)


def _is_data(name: str, code: str) -> bool:
    """A table is data, unless it is a vocabulary or the model's own `code` names it."""
    path = PurePath(name)
    return bool(TABLES.search(name)) and path.stem not in ("tokenizer", "vocab") and path.name not in code


def _holds_weights(name: str) -> bool:
    return bool(TENSORS.search(name)) and not EXTRA_PARTS.fullmatch(name)


def _stands_apart(folder: Path, skipped: Collection[Path]) -> bool:
    marks = ".lock", "adapter_config.json", "pyvenv.cfg", "model.safetensors.index.json"
    is_model = os.path.exists(folder / "config.json") and any(TENSORS.search(path.name) for path in folder.glob("*"))
    is_foreign = is_model or any(os.path.exists(folder / mark) for mark in marks)
    return is_foreign or folder.name.startswith((".", "__pycache__")) or folder.resolve() in skipped


def _is_extra_part(path: Path, source: ModelSource) -> bool:
    """Says whether a file beside the weights is in safetensors, and has no tensor in the shape of a trained matrix."""
    if path.parent != source.folder or path.name.startswith(("model", "consolidated", "adapter_", "optimizer")):
        return False
    shapes = {param.shape for block in source.shape.blocks for param in block.matrices}
    with suppress(InputError):
        return shapes.isdisjoint(header.shape for header in read_headers(path))
    return False
