"""What `--data` names: files, globs, folders, saved datasets and datasets of the Hub."""

import glob
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import InputError, one_line

TEXT = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
IDS = (".npy", ".bin")
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".tar", ".tgz", ".7z", ".rar")
TRAINING, HELD_OUT = ("train",), ("validation", "test")  # The splits to take, where the name gives none.
MAX_FILES = 2**17


@dataclass(frozen=True)
class DataSource:
    """A file, or a split that `datasets` has opened."""

    name: str  # For messages.
    files: tuple[Path, ...]
    dataset: Any = None
    split: str = ""
    usual: tuple[str, ...] = TRAINING  # For an archive, the splits to take.

    @property
    def kind(self) -> str:
        return kind_of(self.name) if self.dataset is None else ".arrow"


def kind_of(name: str) -> str:
    """Its suffix, under any compression's."""
    suffixes = [suffix.lower() for suffix in Path(name).suffixes]
    return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")


def is_compressed(name: str) -> bool:
    return name.lower().endswith(COMPRESSED)


@contextmanager
def library(name: str) -> Iterator[Any]:
    """`datasets`, which takes a second to import. Each of its readers has errors of its own."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name}: cannot be read: {one_line(error.__cause__ or error)}") from error


def find_sources(name: str, splits: tuple[str, ...]) -> list[DataSource]:
    name = os.path.expanduser(name)
    if os.path.exists(f"{name}.idx") and os.path.exists(f"{name}.bin") and not os.path.exists(name):
        name = f"{name}.bin"  # Megatron's prefix.
    if os.path.isfile(name):
        path = Path(name).with_suffix(".bin") if name.lower().endswith(".idx") else Path(name)
        if not _is_data(path):
            raise InputError(f"{name}: data is text ({', '.join(TEXT)}) or token ids ({', '.join(IDS)}).")
        return [DataSource(str(path), (path,), usual=splits)]
    if os.path.isdir(name):
        return _in_folder(name, None, None, splits)
    if found := sorted(glob.glob(name, recursive=True)):
        return _among(name, [Path(path) for path in found if os.path.isfile(path)], splits)
    parts = re.fullmatch(r"([^:]+)(?::([^:\[]+))??(?::([^:\[]+(?:\[.*\])?))?", name)
    if parts and os.path.isdir(parts[1]):
        return _in_folder(parts[1], parts[2], parts[3], splits)
    if parts and re.fullmatch(r"\w[\w.-]*/[\w.-]+", parts[1]) and not _is_data(Path(parts[1])):
        return [_published(parts[1], parts[2], parts[3], splits)]
    raise InputError(f"{name}: No such file or folder. A dataset of the Hub is named as OWNER/NAME.")


def _is_data(path: Path) -> bool:
    return kind_of(path.name) in (*TEXT, *IDS) or is_compressed(path.name)


def _among(name: str, paths: list[Path], usual: tuple[str, ...]) -> list[DataSource]:
    """Beside other data, a text file is taken for a note. Beside token ids, so is any text."""
    usable = list(filter(_is_data, paths))
    ids = [path for path in usable if kind_of(path.name) in IDS]
    taken = ids or [path for path in usable if kind_of(path.name) != ".txt"] or usable
    if not taken:
        raise InputError(f"{name}: holds no text ({', '.join(TEXT)}) and no token ids ({', '.join(IDS)}).")
    if len(taken) > MAX_FILES:
        raise InputError(f"{name}: holds {len(taken):,} files. The limit is {MAX_FILES:,}.")
    if left := sorted({path for path in paths if path.suffix != ".idx"} - set(taken)):
        others = f" and {len(left) - 1} more" if left[1:] else ""
        warnings.warn(f"{name}: {left[0].name}{others} will not be read as data.", stacklevel=2)
    return [DataSource(str(path), (path,), usual=usual) for path in taken]


def _split(name: str, asked: str | None, usual: tuple[str, ...], present: Any) -> str:
    if found := next((split for split in ([asked] if asked else usual) if split in present), None):
        return found
    raise InputError(
        f"{name}: has no split {asked or usual[0]!r}. Its splits are {', '.join(map(str, present))}. "
        f"Name one, as in {name}:{next(iter(present))}."
    )


def _in_folder(name: str, subset: str | None, split: str | None, usual: tuple[str, ...]) -> list[DataSource]:
    folder = Path(name)
    with library(name) as datasets:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            saved = datasets.load_from_disk(name)
            if isinstance(saved, dict):
                saved = saved[_split(name, split, usual, saved)]
            elif split:
                raise InputError(f"{name}: is one saved dataset, and has no splits.")
            return [_opened(name, saved, "")]
        card = folder / "README.md"
        if subset or (card.exists() and re.search(rb"(?m)^configs:", card.read_bytes())):
            return [_published(name, subset, split, usual)]
    return _in_split(name, folder, split, usual)


def _in_split(name: str, folder: Path, split: str | None, usual: tuple[str, ...]) -> list[DataSource]:
    """`datasets` takes words such as train, dev and test in the files' paths for their splits."""
    with library(name) as datasets:
        base = glob.escape(os.path.abspath(folder))
        patterns = datasets.data_files.get_data_patterns(base)
        every = sorted(map(Path, datasets.data_files.resolve_pattern("**", base)))
        files = datasets.data_files.DataFilesDict.from_patterns(patterns, base)
    if list(patterns.values()) == [["**"]] and not split:
        return _among(name, every, usual)
    named = {Path(file): each for each in files for file in files[each]}
    if not split and (others := [p for p in every if p not in named and _is_data(p) and kind_of(p.name) != ".txt"]):
        first, its_split = min(named.items())
        raise InputError(
            f"{name}: by its name, {first.name} is of the split {its_split}, but {others[0].name} is of none. "
            "Name the files that you mean, or match them with a glob."
        )
    return _among(name, sorted(map(Path, files[_split(name, split, usual, files)])), usual)


def _published(name: str, subset: str | None, split: str | None, usual: tuple[str, ...]) -> DataSource:
    with library(name if os.path.isdir(name) else f"{name} is no file or folder. As a dataset of the Hub") as datasets:
        if split:
            return _opened(name, datasets.load_dataset(name, subset, split=split), split)
        whole = datasets.load_dataset(name, subset)
        return _opened(name, whole[_split(name, None, usual, whole)], "")


def _opened(name: str, dataset: Any, split: str) -> DataSource:
    return DataSource(name, tuple(Path(file["filename"]) for file in dataset.cache_files), dataset, split)


def unpacked(source: DataSource, scratch: Path) -> Iterator[DataSource]:
    """Itself, or what it holds if it is compressed. Those files are in `scratch` until the last has been taken."""
    if source.dataset is not None or not is_compressed(source.name):
        yield source
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        target = Path(folder) / "content"
        with library(source.name) as datasets:
            _extract(datasets.utils.extract.Extractor, source.files[0], target)
        if target.is_dir():
            for link in filter(Path.is_symlink, list(target.rglob("*"))):
                link.unlink()
            files = _in_split(source.name, target, None, source.usual)
            members = {
                f"{source.name}/{each.files[0].relative_to(os.path.abspath(target))}": each.files for each in files
            }
        else:
            members = {os.path.splitext(source.name)[0]: (target,)}
        for name, held in members.items():
            if kind_of(name) not in TEXT:
                raise InputError(f"{name}: only text ({', '.join(TEXT)}) is read compressed. Unpack token ids first.")
            yield from unpacked(DataSource(name, held, usual=source.usual), scratch)


def _extract(extractor: Any, path: Path, target: Path) -> None:
    import pyarrow

    if not (method := extractor.infer_extractor_format(path)):
        raise ValueError("it is not compressed as its name says.")
    if method in ("zstd", "lz4"):  # The library's own reader of zstd takes a file that is cut short for a whole one.
        with pyarrow.CompressedInputStream(path.open("rb"), method) as packed, target.open("wb") as file:
            shutil.copyfileobj(packed, file)
    else:
        extractor.extract(path, target, method)
