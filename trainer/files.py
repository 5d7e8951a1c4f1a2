"""Reads strict versioned JSON, writes files atomically, and gives one job the exclusive use of its folder."""

import fcntl
import glob
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from trainer.errors import InputError, one_line

MAX_JSON_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20
WRITING = ".writing"


class Record(BaseModel):
    """This is a part of a stored file. Unknown keys and values of the wrong type are refused."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


R = TypeVar("R", bound=Record)


def read_any_json(path: Path, limit_bytes: int = MAX_JSON_BYTES) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
        if len(content) > limit_bytes:
            raise ValueError(f"it is larger than the limit of {limit_bytes >> 20} MiB")
        return json.loads(content, object_pairs_hook=_unique_keys)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}.") from error


def read_json(path: Path, limit_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    if not isinstance(value := read_any_json(path, limit_bytes), dict):
        raise InputError(f"{path}: must hold one JSON object, but holds a {type(value).__name__}.")
    return value


def compose_yaml(path: Path) -> list[tuple[yaml.Node, yaml.Node]] | None:
    """Returns the keys and values of a YAML file, unconverted, or None if it has something else."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_YAML_BYTES + 1)) > MAX_YAML_BYTES:
                raise InputError(f"{path}: is larger than the limit of {MAX_YAML_BYTES >> 20} MiB.")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as YAML: {one_line(error)}") from error
    return list(root.value) if isinstance(root, yaml.MappingNode) else None


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a YAML file of keys with plain values, which stay text."""
    entries = compose_yaml(path)
    if not entries or not all(isinstance(node, yaml.ScalarNode) for entry in entries for node in entry):
        raise InputError(f"{path}: must hold keys with one plain value each.")
    try:
        return _unique_keys([(key.value, node.value) for key, node in entries])
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {key!r} appears {times} times in one object")
    return dict(pairs)


def parse_record(kind: type[R], fields: dict[str, Any], origin: object) -> R:
    """Validates `fields`, and names `origin` and the first few faults if they are refused."""
    version = kind.model_fields.get("version")
    if version and isinstance(fields.get("version"), int) and fields["version"] > version.default:
        raise InputError(
            f"{origin}: has format version {fields['version']}, but this release reads up to {version.default}. "
            "Upgrade tp-autotune."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{origin}: " + " ".join(_explain(fault) for fault in error.errors()[:3])) from None


def _explain(fault: Any) -> str:
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"{where} is not a known key."
    if fault["type"] == "missing":
        return f"{where} is missing."
    if fault["type"] == "value_error":
        return f"{where} {fault['ctx']['error']}".strip()
    return f"{where} is {fault['input']!r:.60}. {fault['msg']}."


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields a hidden folder in which to make `path`, and removes those that killed writers of `path` have left."""
    prefix = f".{path.name[:100]}."
    for lock in path.parent.glob(f"{glob.escape(prefix)}*/{WRITING}"):
        with suppress(OSError):
            if not is_claimed(lock.parent, WRITING):
                shutil.rmtree(lock.parent)
    scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    try:
        with (scratch / f"{WRITING}.new").open("w") as held:
            with suppress(OSError):  # Some file systems have no locks. Nothing is swept there.
                fcntl.flock(held, fcntl.LOCK_EX)
                os.rename(held.name, scratch / WRITING)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path at which to make a file or a folder, and renames it to `path` once it is whole."""
    with scratch_beside(path) as scratch:
        made = scratch / path.name
        yield made
        sync(made, *(each for each in made.rglob("*") if not each.is_symlink() and (each.is_file() or each.is_dir())))
        if made.is_dir() and path.is_dir():
            path.rename(scratch / f"{path.name}.old")  # A rename cannot replace a folder that has files.
        made.replace(path)


def set_aside(path: Path, name: str) -> Path:
    """Renames `path` to `name`, with the first free number from 1 up in the place of its last {}."""
    before, _, after = name.rpartition("{}")
    return path.rename(next(new for n in count(1) if not os.path.lexists(new := path.with_name(f"{before}{n}{after}"))))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as made:
        made.write_text(text, encoding="utf-8")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Writes in place and not atomically, so use it only in a folder that is still being made."""
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def write_record(path: Path, record: Record) -> None:
    """Writes JSON with a line for each entry of each field: short enough to read, edit and compare."""

    def field(value: Any) -> str:
        if value and isinstance(value, dict):
            return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"
        if value and isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(v)}" for v in value) + "\n  ]"
        return json.dumps(value)

    fields = record.model_dump(mode="json", exclude_none=True)
    write_text(path, "{\n" + ",\n".join(f'  "{key}": {field(value)}' for key, value in fields.items()) + "\n}\n")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))


def require_writable(folder: Path) -> None:
    """Makes `folder`, and proves that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to the folder {folder}: {cause}. Choose another --out.") from error


def require_replaceable(path: Path, is_ours: Callable[[Path], object], what: str) -> None:
    """Refuses to overwrite a file that is not our own output. `is_ours` may raise InputError, to say no."""
    with suppress(InputError):
        if not os.path.lexists(path) or is_ours(path):
            return
    raise InputError(f"{path} exists and is not {what}, so it is kept. Choose another --out.")


def is_claimed(folder: Path, name: str = ".lock") -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), (folder / name).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Keeps other jobs out of `folder`. The lock ends with the process, however that ends.

    filelock cannot serve here, since it has no shared flock with which is_claimed() could look without writing.
    """
    require_writable(folder)
    with (folder / ".lock").open("a") as lock:
        for _ in range(20):  # is_claimed() holds the lock for a moment.
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.025)
        else:
            raise InputError(f"{folder} is in use by a running job. Wait for it, or choose another --out.")
        yield
