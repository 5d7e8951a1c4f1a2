"""Caches tokenized and packed data. Each entry is a folder, named by a hash of everything that decides its contents."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import InputError, one_line
from trainer.files import read_json, replacing, scratch_beside, sync

VERSION = 2  # It is a part of every key.
FACTS = "facts.json"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def json_digest(value: object, digits: int = 16) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:digits]


def file_digests(paths: Iterable[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, paths))


def tokenizer_digests(tokenizer: Any) -> list[str]:
    if tokenizer is None:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return file_digests(sorted(filter(Path.is_file, Path(scratch).rglob("*"))))


def cached(cache: Path, key: object, make: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """Returns the entry for `key` and its metadata. If two jobs make it at once, the first to finish wins.

    If the entry is missing, `make` fills an empty folder and returns the metadata to store with it.
    """
    entry = cache / json_digest([VERSION, key], 24)
    if not entry.exists():
        with _writing_to(cache), scratch_beside(entry) as scratch:
            (made := scratch / entry.name).mkdir(0o700)
            facts = make(made)
            sizes = {path.name: path.stat().st_size for path in made.iterdir()}
            (made / FACTS).write_text(json.dumps({"version": VERSION, "sizes": sizes, **facts}))
            for file in made.iterdir():
                file.chmod(0o600)
            sync(made, *made.iterdir())
            try:
                made.rename(entry)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
    facts = read_json(entry / FACTS) if (entry / FACTS).exists() else {"sizes": {FACTS: -1}}
    if any(
        not (entry / name).exists() or (entry / name).stat().st_size != size for name, size in facts["sizes"].items()
    ):
        raise InputError(f"{entry}: this part of the cache is damaged. Remove it, and it is made again.")
    return entry, facts


def copied(file: Path, folder: Path) -> Path:
    """Copies a cached file into `folder`, for hosts that cannot see the cache."""
    if not (copy := folder / f"{file.parent.name}.{file.name}").exists():
        with _writing_to(folder), replacing(copy) as made:
            shutil.copy(file, made)
    return copy


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder. Token ids are as private as their text, so only the user may read them."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for entry in filter(is_entry, folder.iterdir()):
            with suppress(PermissionError, FileNotFoundError):  # It is another user's, or has just been removed.
                entry.chmod(0o700)
        yield
    except OSError as error:
        if error.errno not in NO_ROOM and not Path(error.filename or "/").is_relative_to(folder):
            raise
        raise InputError(
            f"The token ids cannot be written to {folder}: {error.strerror or one_line(error)}. "
            "Make room there, or name another folder with --data-cache."
        ) from error


def is_entry(folder: Path) -> bool:
    return bool(re.fullmatch("[0-9a-f]{24}", folder.name)) and os.path.isdir(folder)
