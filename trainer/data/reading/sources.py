"""Resolves what `--data` names: files, globs, folders, saved datasets and datasets of the Hub."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.data.cache import NO_ROOM
from trainer.data.reading.folders import FileRules, in_folder, in_glob, split_among
from trainer.data.reading.kinds import KINDS, TEXT, is_compressed, is_data, kind_of
from trainer.errors import InputError, one_line

WITH_SPLIT = re.compile(r"([^:]+)(?::([^:\[]+))??(?::([^:\[]+(?:\[.*\])?))?")  # A name, its subset and its split.


@dataclass(frozen=True)
class DataSource:
    """Stands for one file, or for a split that `datasets` has opened."""

    name: str  # Messages call it this.
    files: tuple[Path, ...]
    dataset: Any = None
    split: str = ""
    rules: FileRules = field(default_factory=FileRules)  # These select an archive's members.
    beside: tuple[Path, ...] = ()  # The first source of a folder or a glob has the files there that are not read.

    @property
    def kind(self) -> str:
        return kind_of(self.name) if self.dataset is None else ".arrow"


@contextmanager
def library(name: str) -> Iterator[Any]:
    """Yields `datasets`, which takes a second to import, and turns its readers' many errors into InputError."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        raise InputError(f"{name}: cannot be read: {one_line(error.__cause__ or error)}") from error


@contextmanager
def naming_the_file(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or name}: {error.strerror or one_line(error)}.") from error


def find_sources(name: str, rules: FileRules) -> list[DataSource]:
    with naming_the_file(name):
        return _find(os.path.expanduser(name), rules)


def _find(name: str, rules: FileRules) -> list[DataSource]:
    if os.path.exists(f"{name}.idx") and os.path.exists(f"{name}.bin") and not os.path.exists(name):
        name = f"{name}.bin"  # Megatron's prefix.
    if os.path.isfile(name):
        path = Path(name).with_suffix(".bin") if name.lower().endswith(".idx") else Path(name)
        if not is_data(path):
            raise InputError(f"{name}: data is {KINDS}.")
        return [DataSource(str(path), (path,), rules=rules)]
    if os.path.isdir(name):
        return _in_folder(name, None, None, rules)
    if found := in_glob(name, rules):
        return _files(*found, rules)
    parts = WITH_SPLIT.fullmatch(name)
    if parts and os.path.isdir(parts[1]):
        return _in_folder(parts[1], parts[2], parts[3], rules)
    if parts and _may_be_on_the_hub(parts[1]):
        return [_published(parts[1], parts[2], parts[3], rules.splits)]
    raise _not_found(name)


def _may_be_on_the_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_data(Path(name))


def _not_found(name: str) -> InputError:
    return InputError(f"{name}: No such file or folder. A dataset of the Hub is named as OWNER/NAME.")


def require_findable(name: str) -> None:
    """Refuses at once what find_sources() could not find. It opens nothing."""
    parts = WITH_SPLIT.fullmatch(path := os.path.expanduser(name))
    if os.path.exists(path) or os.path.exists(f"{path}.idx") or glob.escape(path) != path:
        return
    if not (parts and (os.path.isdir(parts[1]) or _may_be_on_the_hub(parts[1]))):
        raise _not_found(path)


def _files(taken: list[Path], passed_over: list[Path], rules: FileRules) -> list[DataSource]:
    first, *rest = (DataSource(str(path), (path,), rules=rules) for path in taken)
    return [replace(first, beside=tuple(passed_over)), *rest]


def _in_folder(name: str, subset: str | None, split: str | None, rules: FileRules) -> list[DataSource]:
    folder, card = Path(name), Path(name, "README.md")
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        with library(name) as datasets:
            saved = datasets.load_from_disk(name)
        if isinstance(saved, dict):
            saved = saved[split_among(name, split, rules.splits, saved)]
        elif split:
            raise InputError(f"{name}: is one saved dataset, and has no splits.")
        return [_opened(name, saved, "")]
    if subset or (card.exists() and re.search(rb"(?m)^configs:", card.read_bytes())):
        return [_published(name, subset, split, rules.splits)]
    return _files(*in_folder(name, folder, split, rules), rules)


def _published(name: str, subset: str | None, split: str | None, usual: tuple[str, ...]) -> DataSource:
    with library(name if os.path.isdir(name) else f"{name} is no file or folder. As a dataset of the Hub") as datasets:
        if split:
            return _opened(name, datasets.load_dataset(name, subset, split=split), split)
        whole = datasets.load_dataset(name, subset)
        return _opened(name, whole[split_among(name, None, usual, whole)], "")


def _opened(name: str, dataset: Any, split: str) -> DataSource:
    return DataSource(name, tuple(Path(file["filename"]) for file in dataset.cache_files), dataset, split)


def unpacked(source: DataSource, scratch: Path) -> Iterator[DataSource]:
    """Yields the source, or its members if it is compressed. Those stay in `scratch` until the iterator ends."""
    if source.dataset is not None or not is_compressed(source.name):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix=".", dir=scratch) as folder:
        target = Path(folder) / "content"
        with library(source.name) as datasets:
            _extract(datasets.utils.extract.Extractor, source.files[0], target)
        if target.is_dir():
            for link in filter(Path.is_symlink, list(target.rglob("*"))):
                link.unlink()
            files, _ = in_folder(source.name, target, None, source.rules)
            members = {f"{source.name}/{file.relative_to(os.path.abspath(target))}": (file,) for file in files}
        else:
            members = {os.path.splitext(source.name)[0]: (target,)}
        for name, held in members.items():
            if kind_of(name) not in TEXT:
                raise InputError(f"{name}: only text ({', '.join(TEXT)}) is read compressed. Unpack token ids first.")
            yield from unpacked(DataSource(name, held, rules=source.rules), scratch)


def _extract(extractor: Any, path: Path, target: Path) -> None:
    import pyarrow

    if not (method := extractor.infer_extractor_format(path)):
        raise ValueError("it is not compressed as its name says.")
    if method in ("zstd", "lz4"):  # The library's own reader of zstd takes a file that is cut short for a whole one.
        with pyarrow.CompressedInputStream(path.open("rb"), method) as packed, target.open("wb") as file:
            shutil.copyfileobj(packed, file)
    else:
        extractor.extract(path, target, method)
