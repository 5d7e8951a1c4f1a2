"""Which start of a run may write to its folder: the one that made the newest file in `generations/`.

The folder's lock keeps a second start out. This is for a lock that does not reach another host, or that has lapsed
while its holder was cut off.
"""

from pathlib import Path

from trainer.errors import InputError, RunError


class Deposed(RunError):
    pass


class Tenure:
    def __init__(self, out: Path) -> None:
        (folder := out / "generations").mkdir(exist_ok=True)
        number = 1 + max((int(path.name) for path in folder.iterdir() if path.name.isdecimal()), default=0)
        self._out, self._successor = out, folder / str(number + 1)
        try:
            (folder / str(number)).touch(exist_ok=False)
        except FileExistsError:
            raise InputError(f"{out} is in use by a running job. Wait for it, or choose another --out.") from None

    @property
    def held(self) -> bool:
        return not self._successor.exists()

    def require(self) -> None:
        if not self.held:
            raise Deposed(f"Another start of this run has taken over {self._out}, so this one stops.")
