"""Keeps the model's tensors that are in no checkpoint in assets/tensors/. Each checkpoint lists their digests."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainer.checkpoint.as_model import Carried, Tensors, frozen_tensors, write_tensors
from trainer.errors import InputError, one_line
from trainer.files import replacing
from trainer.models.files.unplaced import read_unplaced
from trainer.models.source import ModelSource
from trainer.run.results.assets import ASSETS, copying_from

MANIFEST = "carried"  # This is the manifest's key in a checkpoint's metadata.
TENSORS = Path(ASSETS, "tensors")
Manifest = dict[str, dict[str, str]]  # For each field of Carried, the digest of each tensor.


def store_carried(run: Path, source: ModelSource, seed: int, manifest: Manifest | None) -> Manifest:
    """Copies the tensors from the start model, unless the run has all that `manifest` lists."""
    if not (damage := damage_of(run, manifest)):
        return manifest or {}
    carried = from_start(source, seed, manifest, damage)
    with copying_from(source, run), replacing(run / TENSORS) as made:
        for kind, tensors in carried._asdict().items():
            (made / kind).mkdir(parents=True)
            write_tensors(tensors, made / kind)
    return _manifest_of(run)


def damage_of(run: Path, manifest: Manifest | None) -> str | None:
    """Says what is wrong with the run's copy, if anything."""
    if manifest is None:
        return f"{run / TENSORS} cannot be checked, since the checkpoint does not list its tensors."
    try:
        found = _manifest_of(run)
    except (OSError, SafetensorError) as error:
        return f"{run / TENSORS} cannot be read: {one_line(error)}."
    for kind, listed in manifest.items():
        for key, _ in sorted(listed.items() ^ found[kind].items()):
            return f"{run / TENSORS} is damaged: {key} is {'not as stored' if key in found[kind] else 'missing'}."
    return None


def carried_by(run: Path) -> Carried:
    """Reads the run's copy. A folder with no file may be absent, as it is after S3 or git."""

    def read(folder: Path) -> Iterator[tuple[str, Tensor]]:
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "pt") as tensors:
                yield from ((key, tensors.get_tensor(key)) for key in tensors.keys())  # noqa: SIM118

    return Carried(*(read(run / TENSORS / kind) for kind in Carried._fields))


def from_start(source: ModelSource, seed: int, manifest: Manifest | None, damage: str) -> Carried:
    """Reads the tensors from the start model, lazily, and fails if they are not those of `manifest`.

    `damage` says why the run's own copy cannot serve.
    """
    frozen = ((key, _narrowest(values)) for key, values in frozen_tensors(source, seed))
    carried = Carried(frozen, read_unplaced(source.unplaced, source.quantization))
    if manifest is None:
        return carried

    def checked(tensors: Tensors, wanted: dict[str, str]) -> Tensors:
        for key, values in tensors:
            if wanted.get(key) == _digest(values):
                del wanted[key]
                yield key, values
        if wanted:
            raise InputError(
                f"{damage} {source.name} no longer has {min(wanted)} as the run began with it. Restore one of the two."
            )

    return Carried(*(checked(tensors, dict(manifest[kind])) for kind, tensors in carried._asdict().items()))


def _manifest_of(run: Path) -> Manifest:
    return {kind: {key: _digest(each) for key, each in tensors} for kind, tensors in carried_by(run)._asdict().items()}


def _digest(values: Tensor) -> str:
    return hashlib.sha256(values.contiguous().reshape(-1).view(torch.uint8).numpy().data).hexdigest()[:16]


def _narrowest(values: Tensor) -> Tensor:
    """Returns a matrix in bf16 if that loses nothing. Weights are read in fp32, but most were stored in bf16."""
    is_narrow = values.dtype == torch.float32 and values.ndim > 1 and torch.equal(values.bfloat16().float(), values)
    return values.bfloat16() if is_narrow else values
