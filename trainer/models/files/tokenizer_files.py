"""Copies a tokenizer's files to a result's folder, with the least change that makes them load correctly."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.files import read_json, write_json
from trainer.models.configs import is_own_code
from trainer.models.files.hub import tokenizer_snapshot
from trainer.models.files.start_files import is_tokenizer_file
from trainer.models.finding import find_tokenizer
from trainer.models.source import ModelSource

TOKENIZER_CONFIG = "tokenizer_config.json"


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """Returns a hash that is equal for tokenizers that give the same ids, wherever their files are."""
    if tokenizer is None:
        return None
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    rules |= {"padding": None, "truncation": None}  # A call leaves its own there.
    known = rules, tokenizer.get_vocab(), tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.chat_template
    return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:16]


def unused_code(tokenizer: Any) -> str | None:
    """Returns the class that the tokenizer's auto_map names, if transformers has loaded its own in that one's place."""
    classes = (getattr(tokenizer, "init_kwargs", {}).get("auto_map") or {}).get("AutoTokenizer") or ()
    return None if is_own_code(type(tokenizer)) else next(filter(None, reversed(classes)), None)


def require_meant_tokenizer(name: str, tokenizer: Any) -> None:
    if own_code := unused_code(tokenizer):
        raise InputError(
            f"The tokenizer of {name} comes with code of its own ({own_code}), which may give other tokens than "
            f"transformers' {type(tokenizer).__name__}. To run that code, add --trust-remote-code. To use "
            f"transformers' class, remove auto_map from {TOKENIZER_CONFIG}, in a local copy if it is on the Hub."
        )


def drop_unused_code(tokenizer: Any, folder: Path) -> None:
    """Keeps the tokenizer in `folder` from loading with code that its run did not use."""
    if unused_code(tokenizer) and (path := folder / TOKENIZER_CONFIG).exists():
        fields = read_json(path) | {"tokenizer_class": type(tokenizer).__name__}
        named = fields.pop("auto_map", None)
        others = {key: named[key] for key in named if key != "AutoTokenizer"} if isinstance(named, dict) else {}
        write_json(path, fields | ({"auto_map": others} if others else {}))


def tokenizer_folder(source: ModelSource, tokenizer: Any) -> Path | None:
    if tokenizer is None or tokenizer.name_or_path == source.name:
        return source.folder
    if not tokenizer.name_or_path:  # The demo's has no files.
        return None
    return path if (path := Path(tokenizer.name_or_path)).is_dir() else tokenizer_snapshot(tokenizer.name_or_path)


def tokenizer_files(folder: Path | None) -> dict[str, Path]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if folder else []
    named = {path.relative_to(folder or "").as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in named.items() if is_tokenizer_file(name)}


def write_tokenizer(tokenizer: Any, trusted: bool, folder: Path) -> None:
    """Changes the files that were copied only as far as is needed for them to load as `tokenizer`."""

    def loaded() -> Any:
        with suppress(InputError):
            return find_tokenizer(str(folder), trusted)

    found, template = loaded(), tokenizer.chat_template
    if found is not None and found.chat_template != template and isinstance(template, str):
        _write_template(template, folder)
        found = loaded()
    if tokenizer_fingerprint(found) == (wanted := tokenizer_fingerprint(tokenizer)):
        return
    if (path := folder / TOKENIZER_CONFIG).exists():
        write_json(path, read_json(path) | {"tokenizer_class": type(tokenizer).__name__})
        if tokenizer_fingerprint(loaded()) == wanted:
            return
    tokenizer.save_pretrained(folder)


def _write_template(template: str, folder: Path) -> None:
    """Replaces the chat template in every file that has one, since programs differ in which they read."""
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for path in (folder / name for name in (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")):
        if path.exists() and "chat_template" in (fields := read_json(path)):
            write_json(path, fields | {"chat_template": template})


def drop_tokens_past(rows: int, tokenizer: Any, folder: Path) -> None:
    """Drops the added tokens that the embedding has no row for. peft would make up rows, which changes the softmax."""
    if not (extra := {token for token, index in tokenizer.get_added_vocab().items() if index >= rows}):
        return

    def is_extra(entry: Any) -> bool:
        token = entry.get("content") if isinstance(entry, dict) else entry
        return isinstance(token, str) and token in extra

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items() if not (key in extra or is_extra(each))}
        return [each for each in value if not is_extra(each)] if isinstance(value, list) else value

    # The tokenizer's class may have one of them as a default, which only an explicit null turns off.
    unset = {name: None for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES if getattr(tokenizer, name) in extra}
    for name in (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "tokenizer.json"):
        if (path := folder / name).exists():
            fields = json.loads(path.read_bytes())
            if name == "tokenizer.json":
                kept = fields | {"added_tokens": cleaned(fields.get("added_tokens", []))}
            else:
                kept = cleaned(fields) | (unset if name == TOKENIZER_CONFIG else {})
            if kept != fields:
                write_json(path, kept)
