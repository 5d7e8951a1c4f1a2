"""Lets only one start of a run write to its folder: the one that made the newest file in `generations/`.

The folder's lock keeps a second start out. This is for a lock that does not reach another host, or that has lapsed
while its holder was cut off, and for a folder that is renamed or removed under the run.
"""

import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError, RunError


class LeaseLost(RunError):
    pass


class Lease:
    def __init__(self, out: Path) -> None:
        numbers = (int(path.name) for path in out.glob("generations/*") if path.name.isdecimal())
        self._number = 1 + max(numbers, default=0)
        self.folder, self._token, self._displaced = out, secrets.token_hex(8), False
        try:
            self._file(out).parent.mkdir(exist_ok=True)
            with self._file(out).open("x") as file:
                file.write(self._token)
        except FileExistsError:
            raise InputError(f"{out} is in use by a running job. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to the folder {out}: {error.strerror}. Choose another --out.") from error
        self._descriptor = os.open(out, os.O_PATH)
        weakref.finalize(self, os.close, self._descriptor)
        self._absolute = out.absolute()
        self.anchor = Path(f"/proc/self/fd/{self._descriptor}")  # In this process, it follows the folder.

    def _file(self, folder: Path, later: int = 0) -> Path:
        return folder / "generations" / str(self._number + later)

    def _owns(self, folder: Path) -> bool:
        try:
            return self._file(folder).read_text() == self._token
        except OSError as error:  # A file system that stumbles has not given the folder away.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    @property
    def held(self) -> bool:
        return not (os.path.exists(self._file(self.folder, later=1)) and self._owns(self.folder))

    def require(self) -> None:
        if not self.held:
            raise LeaseLost(f"Another start of this run has taken over {self.folder}, so this one stops.")

    def require_in_place(self) -> None:
        """Refuses a worker's write to a folder that has moved, or that another start has taken over."""
        if not (self.held and self._owns(self.folder)):
            raise PermissionError(f"{self.folder} is no longer this run's")

    def follow(self) -> str | None:
        """If the folder has just left its place, finds where the run can still write, and says what has happened."""
        if self._displaced or self._owns(self.folder):
            return None
        self._displaced, before = True, self.folder
        if self._owns(self.anchor):
            self.folder = self.anchor.resolve()
            return f"The run's folder {before} has been renamed to {self.folder}, so the run stops. Resume it there."
        for parent in self._absolute.parents:
            with suppress(OSError):
                self.folder = Path(tempfile.mkdtemp(prefix=f"{self._absolute.name[:100]}.rescued-", dir=parent))
                os.dup2(rescued := os.open(self.folder, os.O_PATH), self._descriptor, inheritable=False)
                os.close(rescued)
                return f"The run's folder {before} has been removed, so the run stops. Resume it in {self.folder}."
        raise RunError(f"The run's folder {before} has been removed, and there is nowhere beside it to save.")
