"""A checkpoint on disk: a safetensors file for each rank, an index of their spans, and checksums of both."""

import hashlib
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from trainer.checkpoint.values import encode, mend_version_1
from trainer.errors import InputError
from trainer.files import Record, parse_record, read_json, set_aside
from trainer.layout.shape import Param
from trainer.models.files.stored import Part, StoredTensor

INDEX, SUMS = "index.json", "SHA256SUMS"
WEIGHT = "weight"
BASE = "base-"  # The folder of a stored base begins so.
BEST = "best"  # Under this key of its metadata, a copy of the best weights has their held-out loss.
PACKED = "optimizer"  # The key of a state_dict that is stored whole.
MAX_INDEX_BYTES = 2**30


class StoredParam(Record):
    shape: list[int]
    dim: int
    spans: list[list[int]]  # Each is [rank, start, stop] along `dim`. Together they cover the parameter once.
    slots: list[str]  # The weight, and each of the optimizer's tensors that is shaped like it.
    numbers: dict[str, int | float]  # The rest of the optimizer's state, where it is plain numbers,
    scalars: dict[str, float]  # and where it is tensors of one element.
    dtypes: dict[str, str] = Field(default_factory=dict)  # Of the slots that are not fp32.


class FrozenParam(Record):
    shape: list[int]
    digest: str | None = None  # Of its values in the named model.
    format: str | None = None  # These are the fields of Quantized, if it trained in 4 bits.
    axis: int | None = None


class Base(Record):
    """It says where the frozen weights under LoRA are: in a `model`, or in a `folder` beside the checkpoint."""

    model: str | None = None
    revision: str | None = None
    folder: Annotated[str, Field(pattern=rf"^{BASE}\w+$")] | None = None
    params: dict[str, FrozenParam]


class Index(Record):
    version: Literal[3] = 3
    step: int
    seed: int
    model: str
    model_fingerprint: str
    optimizer: str
    learning_rates: list[float] | None = None  # By parameter group.
    # By parameter group: each setting's first value, and its value now.
    changed_settings: list[dict[str, Any]] = Field(default_factory=list)
    # If the optimizer's state cannot be resharded: for each set of shards, the rank whose file holds its state_dict.
    whole_states: dict[str, int] = Field(default_factory=dict)
    config: dict[str, str] = Field(default_factory=dict)
    metadata: dict[str, Any]  # As values.encode() gives it.
    params: dict[str, StoredParam]
    base: Base | None = None

    @property
    def shapes(self) -> dict[str, list[int]]:
        """This has every parameter of the model, wherever it is stored."""
        frozen = {name: param.shape for name, param in self.base.params.items()} if self.base else {}
        return frozen | {name: param.shape for name, param in self.params.items()}


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def tensor_key(name: str, slot: str, start: int) -> str:
    return f"{name}/{slot}/{start}"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns them by step, oldest first."""
    found = {int(m[1]): path for path in folder.glob("step-*") if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return dict(sorted(found.items()))


def set_aside_after(folder: Path, step: int, why: str = "damaged") -> None:
    """Renames the checkpoints that were passed over, so that they neither block saves nor count as kept."""
    for later, damaged in list_checkpoints(folder).items():
        if later > step:
            with suppress(OSError):  # A folder that cannot be written will get no saves either.
                set_aside(damaged, f"{damaged.name}.{why}-{{}}")


def read_index(checkpoint: Path) -> Index:
    fields = read_json(checkpoint / INDEX, MAX_INDEX_BYTES)
    if fields.get("version") == 1:
        fields |= {"version": 2, "metadata": encode(mend_version_1(fields.get("metadata")))}
    if fields.get("version") == 2:  # It has the frozen weights too, so it has no base.
        fields["version"] = 3
    return parse_record(Index, fields, checkpoint / INDEX)


def stored_slot(checkpoint: Path, index: Index, name: str, slot: str = WEIGHT) -> StoredTensor:
    """Returns one tensor of a parameter's state, which is read from the ranks' files only where it is asked for."""
    stored = index.params[name]
    parts = (Part(checkpoint / rank_file(r), tensor_key(name, slot, a), range(a, b)) for r, a, b in stored.spans)
    return StoredTensor(Param(name, tuple(stored.shape), stored.dim), tuple(parts))


def newest_index(folder: Path) -> Index | None:
    """Returns the newest index that matches its checksum. It reads no weights."""
    for checkpoint in reversed(list_checkpoints(folder).values()):
        with suppress(OSError):
            if f"{checksum(checkpoint / INDEX)}  {INDEX}".encode() in (checkpoint / SUMS).read_bytes():
                return read_index(checkpoint)
    return None


def best_in(folder: Path) -> dict[Path, Index]:
    """Returns the copies of a run's best weights. Any other checkpoint there is the user's."""
    found = {}
    for path in list_checkpoints(folder).values():
        with suppress(InputError):
            found[path] = read_index(path)
    return {path: index for path, index in found.items() if BEST in index.metadata}


def damage(checkpoint: Path) -> str | None:
    """Says what is wrong with a checkpoint, if anything. An error that says nothing of its contents is raised."""
    try:
        lines = (checkpoint / SUMS).read_bytes().decode("ascii", "replace").removesuffix("\n").split("\n")
        sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        if sums.keys() != {INDEX, *(rank_file(rank) for rank in range(max(len(lines) - 1, 1)))}:
            return f"{SUMS} is garbled"
        with ThreadPoolExecutor() as pool:
            for name, digest in zip(sums, pool.map(checksum, (checkpoint / name for name in sums)), strict=True):
                if digest != sums[name]:
                    return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        raise InputError(f"{error.filename or checkpoint}: cannot be read: {error.strerror}.") from error
    ranks = {rank for param in read_index(checkpoint).params.values() for rank, _, _ in param.spans}
    return f"{SUMS} is cut short" if set(map(rank_file, ranks)) - sums.keys() else None


def newest_good(folder: Path) -> Path | None:
    """Damaged checkpoints on the way are named and passed over. If all are damaged, that is an error."""
    single = (folder / INDEX).exists() or (folder / SUMS).exists()
    if not single and (folder.is_file() or re.fullmatch(r"step-\d+", folder.name)):
        raise InputError(f"{folder} is neither a checkpoint, such as {folder_name(12)}, nor a folder of them.")
    faults = []
    for checkpoint in [folder] if single else reversed(list_checkpoints(folder).values()):
        if fault := damage(checkpoint):
            faults.append(f"The checkpoint {checkpoint} is damaged: {fault}.")
            continue
        for fault in faults:
            warnings.warn(f"{fault} Going back to {checkpoint.name}.", stacklevel=3)
        return checkpoint
    if faults:
        raise InputError(f"{' '.join(faults)} There is no good one. To start again, move {folder} away.")
    return None
