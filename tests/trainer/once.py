"""Results that many tests need, computed once a session by whichever process asks first."""

import fcntl
import hashlib
import os
import pickle
from pathlib import Path

FOLDER_VARIABLE = "AUTOTUNE_TEST_RESULTS"  # conftest.py sets it, and every process of the session inherits it.


def _path(key):
    return Path(os.environ[FOLDER_VARIABLE], hashlib.sha256(repr(key).encode()).hexdigest())


def recall(key):
    """Returns the result that is stored under `key`, or None."""
    path = _path(key)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def store(key, result):
    """The file appears whole or not at all, since tests kill ranks at any moment."""
    partial = _path(key).with_suffix(f".{os.getpid()}")
    partial.write_bytes(pickle.dumps(result))
    partial.replace(_path(key))


def once(key, compute):
    """Returns compute(), which must depend on nothing but `key`. Outside of pytest, nothing is stored."""
    if FOLDER_VARIABLE not in os.environ:
        return compute()
    with _path(key).with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The ranks of a world all ask at the same time.
        if (result := recall(key)) is None:
            store(key, result := compute())
    return result
