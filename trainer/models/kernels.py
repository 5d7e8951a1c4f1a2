"""Some mixers have a fast kernel in a package of its own. transformers uses it if it is installed."""

import inspect
import re
import sys
from importlib.util import find_spec
from typing import Any

DISTRIBUTIONS = {"fla": "flash-linear-attention"}


def slow_kernel_words(model_class: Any, device_type: str) -> str:
    """A warning, or nothing."""
    if device_type != "cuda" or not model_class.__module__.startswith("transformers."):
        return ""
    source = inspect.getsource(sys.modules[model_class.__module__])
    packages = set(re.findall(r'@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"', source))
    absent = [DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in sorted(packages) if not find_spec(name)]
    remedy = f"To use its fast kernels: pip install {' '.join(absent)}"
    return f"{model_class.__name__} will run transformers' plain PyTorch fallback, which is slow. {remedy}" * bool(
        absent
    )
