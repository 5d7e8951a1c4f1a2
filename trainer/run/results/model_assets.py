"""Writes the files that go with trained weights: the start model's, byte for byte, unless the run changes them."""

import copy
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from trainer.data.chat.template import Template
from trainer.errors import InputError, one_line
from trainer.files import read_json, write_json
from trainer.models.configs import is_own_code, own_class
from trainer.models.files.special_ids import EOS, OTHER_IDS, for_config, listed_ids
from trainer.models.files.start_files import is_tokenizer_file, start_files
from trainer.models.files.tokenizer_files import (
    drop_tokens_past,
    drop_unused_code,
    tokenizer_files,
    tokenizer_folder,
    write_tokenizer,
)
from trainer.models.finding import find_tokenizer
from trainer.models.lora.adapter import adapter_config
from trainer.models.source import ModelSource

AssetFiles = dict[str, Path]  # The file to copy to each path in a result's folder.
CONFIG, GENERATION = "config.json", "generation_config.json"


@dataclass(frozen=True)
class Changes:
    """Says how a result's files differ from the start model's."""

    tokenizer: Any
    tokenized: bool  # Whether that tokenizer read the run's data.
    stop_ids: Sequence[int]
    special_ids: dict[str, Any]  # These replace the start's.
    left_out: Collection[Path]  # These files and folders are not the model's.


def tokenizer_of(source: ModelSource, name: str | None, template: Path | None, needed: bool) -> Any:
    """Loads the run's tokenizer. It returns None if the model has none, and the run neither named nor needs one."""
    try:
        tokenizer = find_tokenizer(name or source.name, source.trusted, None if name else source.revision)
    except InputError:
        if name or template or needed:
            raise
        return None
    if template:
        try:
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"--chat-template {template} cannot be read as UTF-8 text: {one_line(error)}") from error
    return tokenizer


def stop_ids_of(tokenizer: Any, chats: bool) -> list[int]:
    """Returns the tokens with which a run's answers end, or else its documents."""
    if chats and tokenizer.chat_template:
        return Template(tokenizer).stop_ids
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def write_model_assets(source: ModelSource, changes: Changes, folder: Path) -> None:
    """Fills a new folder with all of a model but its weights."""
    folder.mkdir()
    tokenizer = changes.tokenizer
    try:
        files, origin = start_files(source, changes.left_out), tokenizer_folder(source, tokenizer)
        if tokenizer is not None and origin != source.folder:
            files = {name: path for name, path in files.items() if not is_tokenizer_file(name)}
            files |= tokenizer_files(origin)
        copy_files(files, folder)
        _write_config(source, folder)
        if changes.special_ids:
            edit_config(folder, **for_config(source, changes.special_ids))
        _write_generation_config(source, changes, folder)
        if changes.tokenized:
            drop_unused_code(tokenizer, folder)
        if tokenizer is not None:
            write_tokenizer(tokenizer, source.trusted, folder)
    except (OSError, InputError):
        raise
    except Exception as error:
        raise InputError(f"{source.name}: the trained model could not be saved: {one_line(error)}") from error


def write_adapter_assets(source: ModelSource, tokenizer: Any, of_model: Path, folder: Path) -> None:
    """Fills an adapter's folder. It has no config.json, or transformers would take it for a whole model's."""
    shutil.copytree(of_model, folder)
    (folder / CONFIG).unlink()
    adapter_config(source).save_pretrained(folder)
    if tokenizer is not None:  # That config may have chosen the tokenizer's class.
        write_tokenizer(tokenizer, source.trusted, folder)
        drop_tokens_past(source.shape.blocks[0].params[0].shape[0], tokenizer, folder)


def copy_files(files: AssetFiles, folder: Path) -> None:
    """Copies files into `folder`. Each copy, and each subfolder that it lies in, is as private as its original."""
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        target, depth = folder / name, name.count("/")
        for made, original in reversed(list(zip(target.parents[:depth], path.parents, strict=False))):
            made.mkdir(0o700 | _shared_bits(original, made.parent), exist_ok=True)
        target.touch(0o600 | (_shared_bits(path, target.parent) & 0o066))
        shutil.copyfile(path, target)


def _shared_bits(original: Path, place: Path) -> int:
    """Returns what others may do with a copy in `place`. Another group than the original's counts as anyone."""
    status = original.stat()
    return status.st_mode & 0o077 if status.st_gid == place.stat().st_gid else (status.st_mode & 0o007) * 0o011


def files_in(folder: Path) -> AssetFiles:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def edit_config(folder: Path, dtype: str | None = None, dropped: Collection[str] = (), **changes: Any) -> None:
    """Edits the fields as they were written, since older readers do not know those that transformers would write now.

    `changes` and `dropped` also apply to the config of the text model, where it has such a field or they are ids.
    """
    before = read_json(folder / CONFIG)
    fields = copy.deepcopy(before) | changes
    for part in (fields, *(value for value in fields.values() if isinstance(value, dict))):
        spelled = part.keys() & {"dtype", "torch_dtype"} or ({"dtype"} if part is fields else set())
        part |= dict.fromkeys(spelled if dtype else (), dtype)
        if part is fields or part is fields.get("text_config"):
            part |= {key: value for key, value in changes.items() if key in part or key.endswith("_token_id")}
            for key in dropped:
                part.pop(key, None)
    if fields != before:
        write_json(folder / CONFIG, fields)


def _write_config(source: ModelSource, folder: Path) -> None:
    dropped = ["quantization_config", "transformers_weights"]
    if not source.folder:
        copy.deepcopy(source.config).save_pretrained(folder)
    if is_own_code(source.model_class):  # Some of that code may have come from another folder.
        for own in filter(is_own_code, (source.model_class, type(source.config))):
            custom_object_save(own, folder)
    elif own_class(getattr(source.config, "auto_map", None)) or not source.folder:
        dropped.append("auto_map")  # That code is not what was trained.
    edit_config(folder, None, dropped, architectures=[source.model_class.__name__])
    if source.ungrown:
        fields = read_json(folder / CONFIG)
        for part in (fields.get("text_config") or fields, *[fields] * ("vocab_size" in fields)):
            part["vocab_size"] = source.shape.vocabulary
        write_json(folder / CONFIG, fields)


def require_generation_config(source: ModelSource) -> None:
    if source.folder and (source.folder / GENERATION).exists():
        try:
            read_json(source.folder / GENERATION)
        except InputError as error:
            raise InputError(f"{error} It says where the trained model stops. Correct it, or remove it.") from error


def _write_generation_config(source: ModelSource, changes: Changes, folder: Path) -> None:
    """Writes the generation config. A base model that was trained on chats must also stop at the end of a turn."""
    try:
        fields = read_json(folder / GENERATION)
    except InputError:
        source.generation.to_json_file(folder / GENERATION)
        fields = read_json(folder / GENERATION)
    edited = {key: value for key, value in fields.items() if not (changes.special_ids and key in OTHER_IDS)}
    edited |= changes.special_ids
    if not set(changes.stop_ids) <= set(listed := listed_ids(edited.get(EOS))):
        edited[EOS] = list(dict.fromkeys([*listed, *changes.stop_ids]))
    if edited != fields:
        edited.pop("_from_model_config", None)  # Or transformers may take the config's token instead.
        write_json(folder / GENERATION, edited)
