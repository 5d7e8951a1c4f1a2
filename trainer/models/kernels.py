"""Handles third-party kernels in a model. Those of installed packages are used, and those of the Hub are not."""

import inspect
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import MethodType
from typing import Any

from torch import nn

from trainer.private import hf

DISTRIBUTIONS = {"fla": "flash-linear-attention"}


def slow_kernel_words(model_class: Any, device_type: str) -> str:
    """Returns a warning if a mixer's fast kernel is in a package that is not installed, and otherwise nothing."""
    if device_type != "cuda" or not model_class.__module__.startswith("transformers."):
        return ""
    source = inspect.getsource(sys.modules[model_class.__module__])
    packages = set(re.findall(r'@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"', source))
    absent = [DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in sorted(packages) if not find_spec(name)]
    if not absent:
        return ""
    remedy = f"To use its fast kernels: pip install {' '.join(absent)}"
    return f"{model_class.__name__} will run transformers' plain PyTorch fallback, which is slow. {remedy}"


def drop_hub_kernels(model: nn.Module) -> None:
    """Gives `model` transformers' own forwards again, for good. A forward that its user has set stays.

    A kernel may read weights or sizes that are sharded, and may have no backward. transformers' reset_kernels()
    cannot serve: it fails on the meta device and under USE_HUB_KERNELS=NO, and it also undoes the user's forwards.
    """
    kernels = [layer.forward for layer in hf.loaded_hub_layers()]
    for module in model.modules():
        for switch in ("_use_kernels", "_kernels_mode"):  # With these, train() and eval() put the kernels back.
            vars(module).pop(switch, None)
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            forward = getattr(vars(layer).get("forward"), "__func__", None)
            if hasattr(layer, "kernel_layer_name") and forward in (type(layer).forward, *kernels):
                del layer.forward
            vars(layer).pop("_kernel_repo", None)


def forward_without_hub(module: nn.Module) -> Callable[..., Any]:
    """Returns the module's forward, less the wrapper that would look for its hub kernels in each call."""
    function: Any = getattr(module.forward, "__func__", None)
    wrapped = getattr(function, "__globals__", {}).get("__name__", "").startswith("kernels.")
    return MethodType(function.__wrapped__, module) if wrapped and hasattr(function, "__wrapped__") else module.forward
