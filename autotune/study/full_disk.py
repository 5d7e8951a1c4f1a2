"""The message for a disk that fills up under a search's or a profile's folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import RunError


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """A failed write names no file, and a failed open only a scratch one. That may be on another disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        failed = Path(str(error.filename or folder)).absolute()
        if failed.is_relative_to(folder.absolute()):
            raise RunError(
                f"Cannot write to the folder {folder}: {error.strerror}. Free some space, or choose another --out."
            ) from error
        raise RunError(f"Cannot write to the folder {failed.parent}: {error.strerror}. Free some space.") from error
