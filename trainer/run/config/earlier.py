"""Looks in a run's folder for a checkpoint to resume from, and for room for new ones."""

import math
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import BASE, list_checkpoints, newest_good, read_index
from trainer.checkpoint.room import give_way
from trainer.checkpoint.state import require_compatible
from trainer.checkpoint.values import decode
from trainer.errors import InputError
from trainer.files import nearest_existing
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.identity import require_same_config
from trainer.run.config.settings import Settings, option
from trainer.run.config.stored_settings import stored_form
from trainer.units import format_bytes

ENTRY_BYTES = 768  # A parameter's entries in a checkpoint's index and headers take about this much.
BASE_ENTRY_BYTES = 128  # Under LoRA, a frozen one has only a line in the index.
START_BYTES = 2**16


def earlier_run(
    out: Path, source: ModelSource, settings: Settings, plan: Plan
) -> tuple[Path | None, int, dict[str, Any], list[str]]:
    """Returns the checkpoint to resume from, its step, its run's identity, and what has changed in the config."""
    if (resumed := newest_good(out / "checkpoints")) is None:
        if os.path.lexists(out / "model") or os.path.lexists(out / "adapter"):
            raise InputError(f"{out} holds a model, and no checkpoint to go on from. Choose another --out.")
        return None, 0, {}, []
    index = read_index(resumed)
    before, now = index.metadata.get("settings", {}), stored_form(settings, plan)["settings"]
    for name in ("lora_rank", "lora_alpha", "lora_targets", "quantize", "eval_fraction") if before else ():
        if before.get(name) != now[name]:
            raise InputError(
                f"{out} holds another run: {option(name)} is {before.get(name) or 'unset'} there and "
                f"{now[name] or 'unset'} here. Choose another --out."
            )
    require_compatible(resumed, index, source.shape, {"adamw": "AdamW", "muon": "MuonAdamW"}[settings.optimizer])
    config_changes = require_same_config(out, index, source)
    require_ahead(out, index.step, settings)
    return resumed, index.step, decode(index.metadata), config_changes


def require_ahead(out: Path, step: int, settings: Settings) -> None:
    if 0 < settings.steps < step:
        end = f"--epochs {settings.epochs:g}" if settings.epochs else f"--steps {settings.steps}"
        raise InputError(f"{out} is at step {step} already, past {end}. That is where to end, and not how much to add.")


def require_space(out: Path, source: ModelSource, resumed: Path | None, settings: Settings) -> None:
    """A save needs room for the newest checkpoint and the next, and the end for the last one and the model.

    Older checkpoints give way to those.
    """
    folder, shape, keep = out / "checkpoints", source.shape, settings.keep_checkpoints
    # A checkpoint has the weights, and two moments for each one that trains. Under LoRA it has no frozen weights.
    frozen = 4 * (shape.elements - shape.trained_elements)
    params = [param for block in shape.blocks for param in block.params]
    entries = sum(BASE_ENTRY_BYTES if source.lora and not param.trainable else ENTRY_BYTES for param in params)
    size = 12 * shape.trained_elements + (0 if source.lora else frozen) + entries
    whole = shape.elements + sum(math.prod(param.shape) for param in shape.encoders)
    result = 4 * (shape.trained_elements if source.lora else whole)
    reusable = [path for path in list_checkpoints(folder).values() if resumed and path <= resumed]
    reusable += folder.glob(".step-*")  # A killed save has left these.
    place = folder if folder.exists() else nearest_existing(out)
    free = shutil.disk_usage(place).free
    room = free + sum(_bytes_of(path.glob("*")) for path in reusable if not path.is_symlink())
    room -= min(START_BYTES + size // 100, result)  # The metrics and the logs will grow.
    if source.lora and not (source.folder or any(folder.glob(f"{BASE}*"))):
        room -= frozen  # These are stored once.
    if settings.evaluates and settings.keep_best and not resumed:  # The best weights too stay until the next are whole.
        room -= 2 * 4 * shape.trained_elements
    shared = place.stat().st_dev == nearest_existing(out).stat().st_dev
    kept = f"The checkpoint {resumed} is kept. " if resumed else ""
    if (short := size + max(size, result if shared else 0) - room) > 0:
        raise InputError(
            f"No space on the disk: a checkpoint takes {format_bytes(size)}, and must stay until the next one or the "
            f"trained model is whole. {place} has {format_bytes(free)} free, which is {format_bytes(short)} too "
            f"little. {kept}Free some space, or choose another --out."
        )
    if not shared and (free := shutil.disk_usage(out).free) < result:
        raise InputError(
            f"No space on the disk: the trained model takes {format_bytes(result)}, but {out} has "
            f"{format_bytes(free)} free. {kept}Free some space, or choose another --out."
        )
    if room // size <= keep:
        warnings.warn(
            f"{folder} has room for {room // size} checkpoints of {format_bytes(size)}, one of which is needed for "
            f"each save. So it will keep fewer than {keep} at times.",
            stacklevel=4,
        )


def make_room_to_start(out: Path, source: ModelSource, resumed: Path) -> None:
    """A start writes small files of its own, and a copy of the model's tokenizer."""
    needed = START_BYTES + (_bytes_of(source.folder.glob("*.json")) if source.folder else 0)
    while shutil.disk_usage(out).free < needed and give_way(out / "checkpoints", out, resumed):
        pass


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())
