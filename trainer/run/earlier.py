"""What a run finds in its folder: an earlier start to go on from, and room for its checkpoints."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import list_checkpoints, newest_good, read_index
from trainer.checkpoint.state import require_compatible
from trainer.checkpoint.values import decode
from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.identity import require_same_config
from trainer.run.settings import Settings, option
from trainer.run.stored_settings import stored_form
from trainer.units import format_bytes


def earlier_run(
    out: Path, source: ModelSource, settings: Settings, plan: Plan
) -> tuple[Path | None, int, dict[str, Any]]:
    """The checkpoint to go on from, with its step and the identity of its run."""
    if (resumed := newest_good(out / "checkpoints")) is None:
        if os.path.lexists(out / "model") or os.path.lexists(out / "adapter"):
            raise InputError(f"{out} holds a model, and no checkpoint to go on from. Choose another --out.")
        return None, 0, {}
    index = read_index(resumed)
    before, now = index.metadata.get("settings", {}), stored_form(settings, plan)["settings"]
    for name in ("lora_rank", "lora_alpha", "lora_targets", "eval_fraction") if before else ():
        if before.get(name) != now[name]:
            raise InputError(
                f"{out} holds another run: {option(name)} is {before.get(name) or 'unset'} there and "
                f"{now[name] or 'unset'} here. Choose another --out."
            )
    require_compatible(resumed, index, source.shape, "AdamW")
    require_same_config(out, index, source)
    require_ahead(out, index.step, settings)
    return resumed, index.step, decode(index.metadata)


def require_ahead(out: Path, step: int, settings: Settings) -> None:
    if 0 < settings.steps < step:
        end = f"--epochs {settings.epochs}" if settings.epochs else f"--steps {settings.steps}"
        raise InputError(f"{out} is at step {step} already, past {end}. That is where to end, and not how much to add.")


def require_space(out: Path, source: ModelSource, resumed: Path | None, keep: int) -> None:
    """Older checkpoints give way when the disk is full."""
    trained = source.shape.trained_elements  # A checkpoint has the weights, and two moments for each of these.
    folder, size = out / "checkpoints", 4 * source.shape.elements + 8 * trained
    free, stored = shutil.disk_usage(folder if folder.exists() else out).free, len(list_checkpoints(folder))
    if free + size * max(stored - 1, 0) < (needed := size + 4 * trained):
        kept = f"The checkpoint {resumed} is kept. " if resumed else ""
        raise InputError(
            f"No space on the disk: a checkpoint and the trained model take {format_bytes(needed)}, but {out} has "
            f"{format_bytes(free)} free. {kept}Free some space, or choose another --out."
        )
    if (room := free // size + stored) <= keep:
        warnings.warn(
            f"{folder} has room for {room} of the {keep + 1} checkpoints that a save needs, at {format_bytes(size)} "
            "each. Older ones will give way, but with room for only one, no later one can be saved.",
            stacklevel=4,
        )
