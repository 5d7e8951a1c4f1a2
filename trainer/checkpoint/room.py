"""How checkpoints are removed, and how they make room on a full disk."""

import errno
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from trainer.checkpoint.format import BASE, list_checkpoints, read_index
from trainer.errors import InputError


def is_disk_full(error: object) -> bool:
    """Judges by the message, since safetensors' errors have no errno, and neither have those from another rank."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def give_way(folder: Path, needed_in: Path, newest: Path | None = None) -> bool:
    """Removes the oldest checkpoint in `folder` that is on the disk of `needed_in`, and returns whether there was one.

    The newest never gives way. `newest` names it if there are later ones that are damaged.
    """
    stored = list(list_checkpoints(folder).values())
    for oldest in stored[: stored.index(newest) if newest in stored else -1]:
        with suppress(OSError):
            if not oldest.is_symlink() and oldest.stat().st_dev == needed_in.stat().st_dev:
                discard(oldest)
                return not oldest.exists()
    return False


def discard_unused_bases(folder: Path) -> None:
    """Checkpoints that were set aside count too. If one of them cannot be read, all bases stay."""
    bases = [path for path in folder.glob(f"{BASE}*") if re.fullmatch(rf"{BASE}[0-9a-f]{{12}}", path.name)]
    with suppress(InputError):
        used = {
            index.base.folder for index in map(read_index, folder.glob("step-*") if bases[1:] else ()) if index.base
        }
        for base in (base for base in bases if used and base.name not in used):
            discard(base)


def discard(path: Path) -> None:
    """Hides it first, so that a kill leaves no half of a checkpoint. What cannot be removed must not stop a save."""
    with suppress(OSError):
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path if path.name.startswith(".") else path.rename(path.with_name(f".{path.name}.old")))
