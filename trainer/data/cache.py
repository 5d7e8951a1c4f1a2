"""Tokenized and packed data, each kept in a folder under a hash of all that decides it."""

import errno
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.files import read_json, replacing, scratch_beside, sync

VERSION = 1  # Part of every key.
FACTS = "facts.json"


def file_digests(paths: Iterable[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, paths))


def tokenizer_digests(tokenizer: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return file_digests(sorted(filter(Path.is_file, Path(scratch).rglob("*"))))


def cached(cache: Path, key: object, make: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """`make` fills a folder, and returns what there is to say of it. Of two jobs that do so at once, the first wins."""
    entry = cache / hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:24]
    if not entry.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with scratch_beside(entry) as scratch:
            (made := scratch / entry.name).mkdir()
            facts = make(made)
            sizes = {path.name: path.stat().st_size for path in made.iterdir()}
            (made / FACTS).write_text(json.dumps({"version": VERSION, "sizes": sizes, **facts}))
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
    """For other hosts, which need not see the cache."""
    if not (copy := folder / f"{file.parent.name}.{file.name}").exists():
        folder.mkdir(exist_ok=True)
        with replacing(copy) as made:
            shutil.copyfile(file, made)
    return copy
