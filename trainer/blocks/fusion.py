"""Fuses the element-wise work between matmuls with torch.compile: norms, rotary embedding, activations and the loss."""

import inspect
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from trainer.errors import InputError
from trainer.private.pytorch import keep_graphs_in_order, never_compile, set_recompile_limit

DEFAULT_ON = ("cuda",)  # On a CPU, compiling takes long and gains little.
MOST_GRAPHS = 256  # Layers share each function, and past torch's limit of 8 they would run unfused.
# With this, a norm's backward is one kernel or two by the number of tokens, and compiles again as that changes.
INDUCTOR: dict[str, Any] = {"triton.mix_order_reduction": False}


def missing_compiler(device_type: str) -> str | None:
    """Inductor builds C++ for the CPU. For a GPU it needs Triton, which builds its launchers in C."""
    variable, usual = ("CC", ("gcc", "clang")) if device_type == "cuda" else ("CXX", ("g++",))
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        return f"the compiler {names[0]}, which is not on PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev), which are not installed"
    if device_type == "cuda" and not find_spec("triton"):
        return "the package triton, which is not installed"
    return None


def check_compiler(device_type: str, remedy: str) -> None:
    if missing := missing_compiler(device_type):
        raise InputError(f"torch.compile needs {missing}. Install it, or {remedy}.")


def is_fused(asked: bool | None, device_type: str) -> bool:
    """`asked` is a plan's "compile". Where it leaves the choice and there is no compiler, this warns."""
    if asked is not None or device_type not in DEFAULT_ON:
        return bool(asked)
    if missing := missing_compiler(device_type):
        warnings.warn(
            f"torch.compile needs {missing}, so the step runs unfused, which is slower and takes more memory.",
            stacklevel=1,
        )
    return not missing


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    limit: dict[str, Any] = {"recompile_limit": MOST_GRAPHS}  # torch's own setting misses the backward's thread.
    if "recompile_limit" not in inspect.signature(torch.compile).parameters:  # In torch 2.11 that serves every thread.
        set_recompile_limit(limit.pop("recompile_limit"))
    keep_graphs_in_order()
    # A graph break inside a decorator's `try` makes dynamo give up that frame for good, and so between another layer's
    # forward and its recomputation. Decorators therefore never compile, and only what they wrap does.
    wrapper: Any = function
    while hasattr(wrapper, "__wrapped__") and hasattr(wrapper, "__code__"):
        never_compile(wrapper)
        wrapper = wrapper.__wrapped__
    return torch.compile(function, options=INDUCTOR, **limit)
