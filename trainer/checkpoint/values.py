"""Python values as strict JSON, and back as they were. What JSON lacks becomes {"$kind": contents}."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

KINDS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$tensor": lambda parts: torch.tensor(parts[2], dtype=getattr(torch, parts[0])).view(parts[1]),
}


def encode(value: Any) -> Any:
    """Raises TypeError for what would not come back."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if isinstance(value, list):
        return [encode(each) for each in value]
    if isinstance(value, tuple | set):
        return {"$tuple" if isinstance(value, tuple) else "$set": encode(list(value))}
    if isinstance(value, Mapping):
        if not isinstance(value, Counter) and all(isinstance(key, str) and key not in KINDS for key in value):
            return {key: encode(each) for key, each in value.items()}
        return {"$counter" if isinstance(value, Counter) else "$dict": encode([list(pair) for pair in value.items()])}
    if isinstance(value, torch.Tensor):
        return {"$tensor": [dtype_name(value), list(value.shape), encode(value.flatten().tolist())]}
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [decode(each) for each in stored]
    if not isinstance(stored, dict):
        return stored
    decoded = {key: decode(each) for key, each in stored.items()}
    return next((KINDS[kind](contents) for kind, contents in decoded.items() if kind in KINDS), decoded)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def mend_version_1(value: Any) -> Any:
    """Version 1 held plain JSON, in which MultiStepLR's milestones are strings that no step equals."""
    if isinstance(value, list):
        return [mend_version_1(each) for each in value]
    if not isinstance(value, dict):
        return value
    mended = {key: mend_version_1(each) for key, each in value.items()}
    if "last_epoch" in value and isinstance(steps := value.get("milestones"), dict) and all(map(str.isdecimal, steps)):
        mended["milestones"] = Counter({int(step): times for step, times in steps.items()})
    return mended
