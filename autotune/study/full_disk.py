"""The message for a disk that fills up under a search's or a profile's folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import RunError


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Names the folder to free. A failed write names no file, and a scratch file may be on another disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        failed = Path(str(error.filename or folder)).absolute()
        ours = failed.is_relative_to(folder.absolute())
        full, remedy = (folder, ", or choose another --out") if ours else (failed.parent, "")
        raise RunError(f"Cannot write to the folder {full}: {error.strerror}. Free some space{remedy}.") from error
