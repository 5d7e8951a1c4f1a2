"""What a checkpoint holds of an optimizer beyond its tensors for each element: its settings, and any odd state."""

import io
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.checkpoint.values import decode, encode

Groups = list[dict[str, Any]]


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it is known to update each element on its own, with state that any plan can cut anew."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not hooked


def pack(optimizer: Optimizer) -> Tensor:
    """Its own state_dict, as bytes."""
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def unpack(packed: Tensor) -> dict[str, Any]:
    """It runs no code from the file."""
    state: dict[str, Any] = torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=True)
    return state


def load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """The optimizer keeps its settings, and the state keeps its dtypes, which torch would turn into the weights'."""
    optimizer.load_state_dict(state | {"param_groups": optimizer.state_dict()["param_groups"]})
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    for number, stored in state["state"].items():
        loaded = optimizer.state[tensors[number]] if isinstance(number, int) else {}
        for key, value in loaded.items():
            if isinstance(value, Tensor) and value.ndim and isinstance(stored.get(key), Tensor):
                loaded[key] = value if value.dtype == stored[key].dtype else stored[key].to(value.device)


def settings(optimizer: Optimizer) -> Groups:
    """Each group's, encoded."""
    found: Groups = []
    for group in optimizer.param_groups:
        found.append({})
        for key in group.keys() - {"params", "param_names"}:
            with suppress(TypeError):  # A function, say, which the script makes again.
                found[-1][key] = encode(group[key])
    return found


def changes(optimizer: Optimizer, first: Groups) -> Groups:
    """The settings that have changed since `first`, each with its first value and its value now."""
    return [
        {key: [before.get(key), value] for key, value in now.items() if key not in before or before[key] != value}
        for before, now in zip(first, settings(optimizer), strict=False)
    ]


def resume_settings(optimizer: Optimizer, changed: Groups, rates: list[float]) -> None:
    """What changed during the run goes on, unless the script now starts it from another value."""
    for index, (group, now) in enumerate(zip(optimizer.param_groups, settings(optimizer), strict=True)):
        stored, scheduled = changed[index] if index < len(changed) else {}, "initial_lr" in group
        if "initial_lr" in stored and not scheduled:
            warnings.warn(
                "The checkpoint's optimizer had a scheduler, and this one has none yet, so its rate is not restored. "
                "Make the scheduler before load_checkpoint.",
                stacklevel=5,
            )
            continue
        values = {"lr": rates[index]} if scheduled and index < len(rates) else {}  # Each may follow from the last.
        for key, (first, value) in stored.items():
            if now.get(key) == first or (scheduled and first is not None):
                values[key] = decode(value)
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].copy_(torch.as_tensor(value))
            else:
                group[key] = value
