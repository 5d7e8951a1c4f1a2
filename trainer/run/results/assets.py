"""Keeps the start model's assets in the run's assets/, so that results and exports need nothing from its folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from trainer.checkpoint.format import checksum
from trainer.data.cache import json_digest
from trainer.errors import InputError, one_line
from trainer.files import scratch_beside, sync
from trainer.models.source import ModelSource
from trainer.run.results.model_assets import AssetFiles, Changes, files_in, write_adapter_assets, write_model_assets

ASSETS = "assets"


@dataclass(frozen=True)
class Assets:
    """Holds one start's files. Their folder is named by a hash of its contents, which each checkpoint records."""

    folder: Path

    @classmethod
    def find(cls, run: Path, metadata: dict[str, Any]) -> "Assets | None":
        """Returns the assets of a checkpoint with this metadata, if the run's folder has them unchanged."""
        folder = run / ASSETS / str(metadata.get(ASSETS))
        return cls(folder) if folder.is_dir() and _digest(folder) == folder.name else None

    @property
    def model(self) -> Path:
        """This is a model's folder with no weights."""
        return self.folder / "model"

    @property
    def asset_files(self) -> AssetFiles:
        """These go with the run's result."""
        return files_in(self.folder / "adapter") or files_in(self.model)


def store_assets(run: Path, source: ModelSource, changes: Changes) -> Assets:
    """Writes every file of the result except the weights before training starts, so that a failure comes early."""
    with copying_from(source, run), scratch_beside(run / ASSETS / "files") as scratch:
        _require_safetensors(scratch, run)
        (made := scratch / "files").mkdir()
        write_model_assets(source, changes, made / "model")
        if source.lora:
            write_adapter_assets(source, changes.tokenizer, made / "model", made / "adapter")
        if _digest(folder := run / ASSETS / _digest(made)) != folder.name:
            shutil.rmtree(folder, ignore_errors=True)
            sync(*made.rglob("*"))
            made.rename(folder)
        for path in made.rglob("*"):  # The run has these already, but the start's may have become private since.
            with suppress(OSError):
                shutil.copymode(path, folder / path.relative_to(made))
    return Assets(folder)


@contextmanager
def copying_from(source: ModelSource, run: Path) -> Iterator[None]:
    """Makes the run's assets/, and explains a failure to fill it."""
    try:
        (run / ASSETS).mkdir(exist_ok=True)
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The files of {source.name} cannot be copied to {run / ASSETS}: {one_line(error)}. "
            "If the disk is full, free some space, or choose another --out."
        ) from error


def _require_safetensors(scratch: Path, run: Path) -> None:
    try:
        save_file({"weight": torch.zeros(1)}, scratch / "model.safetensors")
        load_file(scratch / "model.safetensors")
    except Exception as error:  # It reads only paths that are UTF-8.
        raise InputError(f"{run}: cannot take checkpoints: {one_line(error)}. Choose another --out.") from error


def _digest(folder: Path) -> str:
    return json_digest({name: checksum(path) for name, path in files_in(folder).items()})
