"""What a fork server imports ahead of its workers. A fork of a process that has started CUDA cannot use CUDA."""

import ctypes
import gc
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

PRELOAD = ("trainer.api", "torch._dynamo")  # An optimizer's first use imports dynamo.


def preload(modules: Iterable[str]) -> str | None:
    """Imports `modules` in order. If CUDA has started after one of them, it stops there and returns its name."""
    with importing():
        for module in modules:
            importlib.import_module(module)
            if has_started_cuda():
                return module
    return None


@contextmanager
def importing() -> Iterator[None]:
    """What is imported inside this can be shared with forks."""
    torch.set_num_threads(1)  # If an import's arithmetic started OpenMP's threads, a fork would wait for them forever.
    gc.disable()  # It would take a fifth of the time, and find little.
    try:
        yield
    finally:
        gc.freeze()  # Or each rank's collector would walk, and so copy, all that was imported.
        gc.enable()


def has_started_cuda() -> bool:
    """Asks torch and the driver, which a package may have started without torch. Asking starts neither."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)  # It is an error until cuInit.
