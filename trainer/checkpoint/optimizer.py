"""What a checkpoint holds of an optimizer beyond its tensors for each element: its settings, and any odd state."""

import io
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.checkpoint.format import Index
from trainer.checkpoint.values import decode, encode
from trainer.errors import InputError, one_line

GroupSettings = list[dict[str, Any]]
ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
SCRIPTS_OWN = ("lr", "betas", "momentum", "weight_decay", "eps")  # Settings that a script may change by hand.


def is_stock(optimizer: Optimizer) -> bool:
    """Whether its class is known to update each element on its own, with state that any plan can cut anew."""
    return type(optimizer) in (getattr(torch.optim, name) for name in ELEMENTWISE)


def pack(optimizer: Optimizer) -> Tensor:
    """Its own state_dict, less the settings, as bytes. Raises InputError if unpack() could not read that."""
    buffer = io.BytesIO()
    try:
        torch.save(optimizer.state_dict() | {"param_groups": []}, buffer)
        buffer.seek(0)
        fault = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(buffer))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        fault = one_line(error)
    if fault:
        raise InputError(
            f"The state of {type(optimizer).__name__} cannot be saved: it holds more than tensors and plain values "
            f"({fault})."
        )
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


def settings(optimizer: Optimizer) -> GroupSettings:
    """Each group's, encoded."""
    found: GroupSettings = []
    for group in optimizer.param_groups:
        found.append({})
        for key in group.keys() - {"params", "param_names"}:
            with suppress(TypeError):  # A function, say, which the script makes again.
                found[-1][key] = encode(group[key])
    return found


def changes(optimizer: Optimizer, first: GroupSettings) -> GroupSettings:
    """The settings that have changed since `first`, each with its first value and its value now."""
    return [
        {key: [before.get(key), value] for key, value in now.items() if key not in before or before[key] != value}
        for before, now in zip(first, settings(optimizer), strict=False)
    ]


def resume_settings(optimizer: Optimizer, index: Index) -> Iterator[str]:
    """Restores the settings that a scheduler or the optimizer itself changes. Yields a warning for any other."""
    on_plateau = '"num_bad_epochs"' in json.dumps(index.metadata)  # ReduceLROnPlateau leaves no mark in the groups.
    stored_groups = zip_longest(index.changed_settings, index.learning_rates or ())
    for group, now, (stored, rate) in zip(optimizer.param_groups, settings(optimizer), stored_groups, strict=False):
        scheduled, stored = "initial_lr" in group, stored or {}
        if "initial_lr" in stored and not scheduled:
            yield (
                "The checkpoint's optimizer had a scheduler, and this one has none yet, so its rate is not restored. "
                "Make the scheduler before load_checkpoint."
            )
            continue
        values = {"lr": rate} if scheduled else {}  # Most schedulers compute each rate from the one before.
        for key, (first, value) in stored.items():
            unchanged = now.get(key) == first
            if (scheduled and first is not None) or (unchanged and (on_plateau or key not in SCRIPTS_OWN)):
                values[key] = decode(value)
            elif unchanged:
                yield f"The script had set {key} to {decode(value)} when it saved. It stays {group.get(key)} here."
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].copy_(torch.as_tensor(value))
            else:
                group[key] = value
