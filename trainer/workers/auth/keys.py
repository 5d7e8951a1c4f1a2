"""The files that hold the secrets by which a job's processes know each other. See docs/clusters.md.

Only the lead makes them, and an agent looks for them only after that. So the hosts never race to make one.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

KEY_BYTES = 32
HOME_KEY = Path(".config/tp-autotune/key")  # In the home folder. It lasts, so that it can be copied to other hosts.
TICKET = "[0-9a-f]{16}"  # The end of the name of a key that serves one start. It is no secret.


@dataclass
class Keyring:
    """The keys that this process can use, and a sentence for each file that it cannot."""

    keys: list[bytes] = field(default_factory=list, repr=False)
    faults: list[str] = field(default_factory=list)

    def add(self, path: Path) -> None:
        try:
            self.keys.append(_read(path))
        except FileNotFoundError:
            pass
        except OSError as error:
            self.faults.append(f"The key {path} cannot be used: {error.strerror or error}.")

    def make(self, path: Path, write: Callable[[Path], None]) -> None:
        """Adds the key at `path`, which it makes with `write` if there is none."""
        try:
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path)
        except OSError as error:
            self.faults.append(f"No key can be made in {path.parent}: {error.strerror or error}.")
        else:
            self.add(path)


def _home_key() -> list[Path]:
    """Returns the home key's path, or none for a user who has no home folder, as in some containers."""
    with suppress(RuntimeError):
        return [Path.home() / HOME_KEY]
    return []


def _start_keys(folders: Sequence[Path], ticket: str) -> list[Path]:
    return [folder / f".key-{ticket}" for folder in folders]


def _is_private(status: os.stat_result) -> bool:
    return not status.st_mode & 0o077


def _write(path: Path) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        if not _is_private(os.fstat(file.fileno())):
            raise PermissionError("its file system lets other users read every file")
        print(secrets.token_hex(KEY_BYTES), file=file, flush=True)
        os.fsync(file.fileno())


def _write_once(path: Path) -> None:
    """The file appears whole, and the first of several jobs wins. A link gives both on NFS too, and needs no lock."""
    draft = path.with_name(f".key-{secrets.token_hex(8)}")
    try:
        _write(draft)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    if not path.exists():  # NFS remembers that a name was missing, until the folder that holds it is opened again.
        for folder in reversed(path.absolute().parents):
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    with path.open("rb") as file:
        status, text = os.fstat(file.fileno()), file.read(4 * KEY_BYTES).strip()
    if status.st_uid != os.geteuid() and status.st_uid != _owner_of_new_files(path.parent):
        raise PermissionError("it belongs to another user")
    if not _is_private(status):
        raise PermissionError("other users have access to it. Replace it, or run `chmod 600` on it")
    if not re.fullmatch(b"[0-9a-f]{%d}" % (2 * KEY_BYTES), text):
        raise OSError(f"it must hold {2 * KEY_BYTES} hexadecimal digits. Remove it, and the first host makes another")
    return bytes.fromhex(text.decode())


def _owner_of_new_files(folder: Path) -> int | None:
    """Returns the id that this user's files get there. NFS may show them, above all root's, under another id."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
    return None


@contextmanager
def offer_keys(folders: Sequence[Path]) -> Iterator[tuple[Keyring, str]]:
    """Yields the lead's keys and their ticket. Those in `folders` go at the end, since people pass such folders on."""
    ring, ticket = Keyring(), secrets.token_hex(8)
    try:
        for path in _start_keys(folders, ticket):
            ring.make(path, _write)
        for path in _home_key():
            ring.make(path, _write_once)
        yield ring, ticket
    finally:
        for path in _start_keys(folders, ticket):
            with suppress(OSError):
                path.unlink()


def find_keys(folders: Sequence[Path], ticket: str) -> Keyring:
    ring = Keyring()
    for path in (*_start_keys(folders, ticket), *_home_key()):
        ring.add(path)
    return ring


def how_to_share(faults: Sequence[str]) -> str:
    """Returns the end of the refusal of hosts that have no key in common."""
    command = f"ssh HOST mkdir -p {HOME_KEY.parent} && scp -p ~/{HOME_KEY} HOST:{HOME_KEY}"
    advice = (
        "Put --out or the home folder on storage that all hosts share. "
        f"Or copy the key, by running this on the first host for each other HOST: `{command}`."
    )
    return " ".join([*faults, advice])
