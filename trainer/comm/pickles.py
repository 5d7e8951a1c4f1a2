"""What a rank may unpickle from a collective. gloo and NCCL take whoever connects for a peer.

The workers of a command share a key, so they sign every object and unpickle only what is signed. The ranks of a user's
script have no key, so the trainer's own collectives read only plain values there. Both go through the two hooks by
which torch makes and reads the pickles of its collectives of objects.
"""

import hmac
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PosixPath
from types import SimpleNamespace
from typing import IO, Any

import torch

from trainer.errors import RunError
from trainer.private.pytorch import StockUnpickler, set_object_picklers

PLAIN = {
    "collections.OrderedDict",  # A tensor's hooks.
    "torch._utils._rebuild_tensor_v2",
    "trainer.errors.InputError",
    "trainer.errors.RunError",
    "trainer.batch.Batch",
    f"{PosixPath.__module__}.PosixPath",
}
STRANGER = "Something that is no rank of this job may have joined its collectives. Keep other machines off its network."

_plain_only = ContextVar("plain_only", default=False)  # A checkpoint's thread has collectives of its own.
_key: bytes | None = None


def sign_objects(key: bytes) -> None:
    """From now on, this process signs the objects of every collective, and refuses those that are not signed."""
    global _key
    _key = key
    set_object_picklers(_guarded_unpickler, _signing_pickler)


@contextmanager
def guarded_objects() -> Iterator[None]:
    """Inside this, a process with no key reads only plain values. A script's own collectives stay as they were."""
    set_object_picklers(_guarded_unpickler)
    before = _plain_only.set(True)
    try:
        yield
    finally:
        _plain_only.reset(before)


def dump_object(value: Any) -> bytes:
    """Returns the bytes that stand for `value` in a collective."""
    pickled = pickle.dumps(value)
    return _signature(_key, pickled) + pickled if _key else pickled


def load_object(arrived: bytes) -> Any:
    """Undoes dump_object(). Raises RunError if the bytes are not signed or, with no key, are not plain values."""
    if not _key:
        return _PlainUnpickler(io.BytesIO(arrived)).load()
    signature, pickled = arrived[:32], arrived[32:]
    if not hmac.compare_digest(signature, _signature(_key, pickled)):
        raise RunError(f"An object from another rank was not signed with the job's key. {STRANGER}")
    return pickle.loads(pickled)


def _signature(key: bytes, pickled: bytes) -> bytes:
    return hmac.digest(key, b"object" + pickled, "sha256")


def _signing_pickler(file: IO[bytes]) -> Any:
    return SimpleNamespace(dump=lambda value: file.write(dump_object(value)))


def _guarded_unpickler(file: IO[bytes]) -> Any:
    return SimpleNamespace(load=lambda: load_object(file.read())) if _key or _plain_only.get() else StockUnpickler(file)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # That would unpickle anything in its turn.
            return lambda stored: torch.load(io.BytesIO(stored), weights_only=True)
        if f"{module}.{name}" in PLAIN or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise RunError(f"Another rank sent a {f'{module}.{name}'!r:.80}, which is no plain value. {STRANGER}")
