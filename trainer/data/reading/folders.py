"""Selects the data in a folder or a glob: every file except notes, our own output and other splits."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trainer.data.cache import is_entry
from trainer.data.reading.kinds import IDS, KINDS, PLAIN, is_data, kind_of
from trainer.errors import InputError

TRAINING, HELD_OUT = ("train",), ("validation", "test")  # The splits to take, where the name gives none.
MAX_FILES = 2**17
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?:set|data|dataset)?(?![a-z])")
HUB_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # push_to_hub names them so, by any split's name.
NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?|[\W\d_]+")
NOTES = re.compile(
    r"((?i:readme|licen[cs]e|copying)([-_.](?i:[a-z]{2}))?|(README|LICEN[CS]E)[-_.][\w.-]+"
    r"|SOURCES?|NOTICE|AUTHORS|CITATION|CHANGELOG|\w+SUMS?)(\.(?i:txt|md|rst|cff|bib|html|pdf))?"
    r"|(dataset_infos?|dataset_dict|state|metadata|meta|dataset-metadata|croissant)\.json|meta\.pkl"
    r"|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini|nohup\.out|slurm-\d+\.out|.*\.(idx|crc|md5|sha\d+|lock|ya?ml)"
    r"|(plan|profile)\.json(\.log)?"
)
# What a run or a search writes to its folder. This matters only where that folder is the data's own.
OUTPUT = re.compile(
    r"(metrics|events|timeline)\.(.*\.)?jsonl|(goodput|workers|study|links)\.(.*\.)?json|study\.db.*|report\.html"
    r"|assets|checkpoints|logs|tokens|tensorboard|wandb|model|adapter"
)
HIDDEN = re.compile(r"\..*|__MACOSX|__pycache__")
WAY_OUT = "Name the files that you mean, or match them with a glob. `--unusable drop` leaves the others out."


@dataclass(frozen=True)
class FileRules:
    """Says which files to take from a name that stands for several."""

    splits: tuple[str, ...] = TRAINING  # The first of these that exists is taken.
    lenient: bool = False  # If so, what would be refused is left out.
    others: Collection[Path] = ()  # The command names these for another purpose. They are absolute.


def in_folder(name: str, folder: Path, split: str | None, rules: FileRules) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and those that are passed over though they are neither hidden nor ours."""
    root = Path(os.path.abspath(folder))
    data, notes = _sorted_out(name, _walk(root, rules, {os.path.realpath(root)}))
    taken = _usable(name, _in_split(name, root, data, split, rules), rules)
    return taken, sorted({*data, *notes} - {*taken})


def in_glob(pattern: str, rules: FileRules) -> tuple[list[Path], list[Path]] | None:
    """Does what in_folder() does for a glob, and returns None if nothing matches."""
    if next(glob.iglob(pattern, recursive=True), None) is None:
        return None
    parts = Path(pattern).parts
    fixed = next((at for at, part in enumerate(parts) if glob.escape(part) != part), len(parts))
    is_ours = cache(_is_our_folder)

    def is_wanted(path: Path) -> bool:
        matched = path.parents[: len(path.parts) - fixed - 1]  # The pattern does not name these folders.
        return not (
            any(map(is_ours, matched))
            or any(OUTPUT.fullmatch(each.name) and is_ours(each.parent) for each in (path, *matched))
            or Path(os.path.abspath(path)) in rules.others
            or path.is_dir()
        )

    data, notes = _sorted_out(pattern, filter(is_wanted, map(Path, glob.iglob(pattern, recursive=True))))
    taken = _usable(pattern, data, rules)
    return taken, sorted({*data, *notes} - {*taken})


def _walk(folder: Path, rules: FileRules, seen: set[str]) -> Iterator[Path]:
    is_out = _is_run_folder(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            path = folder / entry.name
            if HIDDEN.fullmatch(entry.name) or path in rules.others or (is_out and OUTPUT.fullmatch(entry.name)):
                continue
            if not entry.is_dir():
                yield path
            elif (real := os.path.realpath(path)) not in seen and not _is_our_folder(path):
                seen.add(real)
                yield from _walk(path, rules, seen)


def _is_run_folder(folder: Path) -> bool:
    marks = ("checkpoints", "assets", "logs", "metrics.jsonl", "study.db", "study.json", "tokens")
    is_claimed = os.path.exists(folder / ".lock") and any(os.path.exists(folder / name) for name in marks)
    return is_claimed or os.path.exists(folder / "goodput.json")


def _is_our_folder(folder: Path) -> bool:
    """Says whether the folder holds a run, a search, a model or an entry of the cache."""
    configs = (folder / "config.json", folder / "adapter_config.json")
    is_model = any(map(os.path.exists, configs)) and any(folder.glob("*.safetensors"))
    return is_entry(folder) or _is_run_folder(folder) or is_model


def _sorted_out(name: str, paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the data and the notes. It stops at the limit, since listing many files takes long."""
    data, notes = list[Path](), list[Path]()
    for path in paths:
        if not NOTES.fullmatch(path.name):
            data.append(path)
        elif path.suffix != ".idx":
            notes.append(path)
        if len(data) > MAX_FILES:
            raise InputError(f"{name}: holds more files than the limit of {MAX_FILES:,}. Join them into fewer.")
    return sorted(data), notes


def _usable(name: str, paths: list[Path], rules: FileRules) -> list[Path]:
    usable = list(filter(is_data, paths))
    ids = [path for path in usable if kind_of(path.name) in IDS]
    if not usable:
        raise InputError(f"{name}: holds no {KINDS}.")
    if not rules.lenient and len(usable) < len(paths):
        first = next(path for path in paths if not is_data(path))
        count = len(paths) - len(usable)
        raise InputError(
            f"{name}: {count:,} of its {len(paths):,} files cannot be read as data, {first.name} among them. "
            f"Data is {KINDS}. {WAY_OUT}"
        )
    if not rules.lenient and 0 < len(ids) < len(usable):
        text = next(path for path in usable if kind_of(path.name) not in IDS)
        raise InputError(
            f"{name}: holds both token ids ({ids[0].name}) and text ({text.name}), which may be the same data. "
            f"{WAY_OUT}"
        )
    return ids or usable


def _in_split(name: str, root: Path, paths: list[Path], asked: str | None, rules: FileRules) -> list[Path]:
    named = _splits_by_name({path: path.relative_to(root).as_posix() for path in paths if is_data(path)}, bool(asked))
    if not named and not asked:
        return paths
    if not (asked or rules.lenient) and (other := next((p for p in paths if p not in named and is_data(p)), None)):
        first, split = min(named.items())
        raise InputError(
            f"{name}: by its name, {first.name} is of the split {split}, but {other.name} is of none. {WAY_OUT}"
        )
    present = sorted(set(named.values()), key=lambda split: (split != "train", split))
    if rules.lenient and not asked and rules.splits == TRAINING and "train" not in present:
        return [path for path in paths if path not in named]
    wanted = split_among(name, asked if asked in present else SPLITS.get(asked or "", asked), rules.splits, present)
    return [path for path in paths if named.get(path) == wanted or not (asked or is_data(path))]


def _splits_by_name(names: dict[Path, str], asked: bool) -> dict[Path, str]:
    """A word such as "train" names a split if it is all of a name, or all that tells two names apart."""
    sharded = {path: found[1] for path, name in names.items() if (found := HUB_SHARD.fullmatch(name))}
    if "train" in (splits := set(sharded.values())) or len(splits) > 1:
        return {path: SPLITS.get(split, split) for path, split in sharded.items()}
    named, bare, alike = dict[Path, str](), False, defaultdict[str, set[str | None]](set)
    for path, name in names.items():
        stem = name.lower().rpartition(kind_of(name) or ".")[0]
        whole = [part for part in (NUMBERING.sub("", each) for each in stem.split("/")) if part in SPLITS]
        if words := whole or SPLIT_WORD.findall(stem):
            named[path], bare = SPLITS[words[-1]], bare or bool(whole)
        alike[NUMBERING.sub("", SPLIT_WORD.sub("", stem))].add(named.get(path))
    # Titles of books have such words too. The names of tables seldom do, unless they are splits.
    tables = {split for path, split in named.items() if kind_of(path.name) not in PLAIN}
    real = asked or bare or any(len(splits) > 1 for splits in alike.values())
    return named if real or (len(tables) > 1 and "train" in tables) else {}


def split_among(name: str, asked: str | None, usual: tuple[str, ...], present: Collection[str]) -> str:
    if found := next((split for split in ([asked] if asked else usual) if split in present), None):
        return found
    if not present:
        raise InputError(f"{name}: has no split {asked!r}, nor any other.")
    raise InputError(
        f"{name}: has no split {asked or usual[0]!r}. Its splits are {', '.join(map(str, present))}. "
        f"Name one, as in {name}:{next(iter(present))}."
    )
