"""What a run keeps of its start in assets/, so that its results and exports need nothing from the start's folder."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.checkpoint.as_model import Carried, frozen_tensors, write_tensors
from trainer.checkpoint.format import checksum
from trainer.errors import InputError, one_line
from trainer.files import replacing, scratch_beside, sync
from trainer.models.source import ModelSource
from trainer.models.unplaced import read_unplaced
from trainer.run.companions import Companions, files_in, write_adapter_companions, write_companions

ASSETS, TENSORS = "assets", "tensors"


@dataclass(frozen=True)
class Assets:
    """One start's files. Their folder is named by its contents, and each checkpoint has that name."""

    folder: Path

    @classmethod
    def find(cls, run: Path, metadata: dict[str, Any]) -> "Assets | None":
        """Returns those of a checkpoint with this metadata, if the run's folder has them unchanged."""
        folder = run / ASSETS / str(metadata.get(ASSETS))
        whole = (folder.parent / TENSORS).is_dir() and folder.is_dir() and _digest(folder) == folder.name
        return cls(folder) if whole else None

    @property
    def model(self) -> Path:
        """This is a model's folder with no weights."""
        return self.folder / "model"

    @property
    def companions(self) -> Companions:
        """These go with the run's result."""
        return files_in(self.folder / "adapter") or files_in(self.model)


def store_assets(
    run: Path,
    source: ModelSource,
    tokenizer: Any,
    stop_ids: Sequence[int],
    seed: int,
    resumed: bool,
    left_out: Collection[Path],
) -> Assets:
    """Does now all of the final save that can be done now, so that it cannot fail after the training."""
    home = run / ASSETS
    try:
        home.mkdir(exist_ok=True)
        with scratch_beside(home / "files") as scratch:
            _require_safetensors(scratch, run)
            (made := scratch / "files").mkdir()
            write_companions(source, tokenizer, stop_ids, made / "model", [run, home, *left_out])
            if source.lora:
                write_adapter_companions(source, tokenizer, made / "model", made / "adapter")
            if _digest(folder := home / _digest(made)) != folder.name:
                shutil.rmtree(folder, ignore_errors=True)
                sync(*made.rglob("*"))
                made.rename(folder)
        if not (resumed and (home / TENSORS).is_dir()):
            _store_tensors(source, seed, home / TENSORS)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The files of {source.name} cannot be copied to {home}: {one_line(error)}. "
            "If the disk is full, free some space, or choose another --out."
        ) from error
    return Assets(folder)


def carried_by(run: Path) -> Carried:
    """Returns the tensors of a run's model that are in no checkpoint."""

    def read(folder: Path) -> Iterator[tuple[str, Tensor]]:
        for name in sorted(path.name for path in folder.iterdir() if path.suffix == ".safetensors"):
            with safe_open(folder / name, "pt") as tensors:
                yield from ((key, tensors.get_tensor(key)) for key in tensors.keys())  # noqa: SIM118

    return Carried(*(read(run / ASSETS / TENSORS / kind) for kind in Carried._fields))


def carried_from(source: ModelSource, seed: int) -> Carried:
    return Carried(frozen_tensors(source, seed), read_unplaced(source.unplaced, source.quantization))


def _store_tensors(source: ModelSource, seed: int, folder: Path) -> None:
    frozen, unplaced = carried_from(source, seed)
    narrowed = ((key, _narrowest(values)) for key, values in frozen)
    with replacing(folder) as made:
        for kind, tensors in zip(Carried._fields, (narrowed, unplaced), strict=True):
            (made / kind).mkdir(parents=True)
            write_tensors(tensors, made / kind)


def _narrowest(values: Tensor) -> Tensor:
    """Weights are read in fp32, but most were stored in bf16."""
    is_narrow = values.dtype == torch.float32 and values.ndim > 1 and torch.equal(values.bfloat16().float(), values)
    return values.bfloat16() if is_narrow else values


def _require_safetensors(scratch: Path, run: Path) -> None:
    try:
        save_file({"weight": torch.zeros(1)}, scratch / "model.safetensors")
        load_file(scratch / "model.safetensors")
    except Exception as error:  # It reads only paths that are UTF-8.
        raise InputError(f"{run}: cannot take checkpoints: {one_line(error)}. Choose another --out.") from error


def _digest(folder: Path) -> str:
    sums = {name: checksum(path) for name, path in files_in(folder).items()}
    return hashlib.sha256(json.dumps(sums).encode()).hexdigest()[:16]
