"""A checkpoint that stays readable while its run goes on, and removes it."""

import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from trainer.checkpoint.format import damage, list_checkpoints, newest_good
from trainer.errors import InputError


@contextmanager
def holding_newest(folder: Path, scratch: Path) -> Iterator[tuple[Path, Path]]:
    """Yields the checkpoint that newest_good() finds, and a folder under `scratch` from which to read its files."""
    with ExitStack() as stack:
        while True:
            listed = list(list_checkpoints(folder).values())
            try:
                # It is held before its checksums are read, which may take longer than the run keeps it.
                with suppress(FileNotFoundError):
                    if listed and not damage(held := _hold(listed[-1], scratch, stack)):
                        checkpoint = listed[-1]
                        break
                if (found := newest_good(folder)) is None:
                    raise InputError(
                        f"{folder} is no checkpoint, and holds none. Give the run's folder, which has checkpoints/."
                    )
                if not damage(held := _hold(checkpoint := found, scratch, stack)):
                    break
            except (InputError, FileNotFoundError):
                if listed == list(list_checkpoints(folder).values()):
                    raise
            stack.close()
        yield checkpoint, held


def _hold(checkpoint: Path, scratch: Path, stack: ExitStack) -> Path:
    held = Path(stack.enter_context(TemporaryDirectory(dir=scratch)))
    for file in filter(Path.is_file, checkpoint.iterdir()):
        try:
            os.link(file.resolve(), held / file.name)  # It also outlasts a removal by another host.
        except OSError:  # Such as another file system. An open file stays readable after its removal.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            (held / file.name).symlink_to(f"/proc/self/fd/{stack.enter_context(file.open('rb')).fileno()}")
    return held
