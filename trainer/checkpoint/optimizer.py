"""What a checkpoint holds of an optimizer beyond its tensors for each element: its settings, and any odd state."""

import io
import math
import pickle
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.checkpoint.format import Index
from trainer.checkpoint.values import decode, encode
from trainer.errors import InputError, one_line
from trainer.private.pytorch import PRE_STEP_HOOKS
from trainer.state.muon import MuonAdamW

GroupSettings = list[dict[str, Any]]
ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")


def is_stock(optimizer: Optimizer) -> bool:
    """A stock optimizer is known to give the same result under any plan, with state that any plan can reshard."""
    return type(optimizer) in (MuonAdamW, *(getattr(torch.optim, name) for name in ELEMENTWISE))


def pack(optimizer: Optimizer) -> Tensor:
    """Serializes an optimizer's state_dict, less the settings. Raises InputError if unpack() could not read that."""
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
    """Returns each parameter group's settings, encoded."""
    found: GroupSettings = []
    for group in optimizer.param_groups:
        found.append({})
        for key in group.keys() - {"params", "param_names"}:
            with suppress(TypeError):  # A function, say, which the script makes again.
                found[-1][key] = encode(group[key])
    return found


def changes(optimizer: Optimizer, first: GroupSettings) -> GroupSettings:
    """Returns the settings that have changed since `first`, each with its first value and its value now."""
    return [
        {key: [before.get(key), value] for key, value in now.items() if key not in before or before[key] != value}
        for before, now in zip(first, settings(optimizer), strict=False)
    ]


def resume_settings(optimizer: Optimizer, index: Index) -> None:
    """Restores the settings that had changed by the save, unless the script now starts them at other values."""
    unscheduled: list[tuple[int, float]] = []
    stored_groups = zip_longest(index.changed_settings, index.learning_rates or ())
    groups = zip(optimizer.param_groups, settings(optimizer), stored_groups, strict=False)
    for number, (group, now, (stored, rate)) in enumerate(groups):
        scheduled, stored = "initial_lr" in group, stored or {}
        if "initial_lr" in stored and not scheduled:
            unscheduled.append((number, rate))
            continue
        values = {"lr": rate} if scheduled else {}  # Most schedulers compute each rate from the one before.
        for key, (first, value) in stored.items():
            if (scheduled and first is not None) or now.get(key) == first:
                values[key] = decode(value)
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].copy_(torch.as_tensor(value))
            else:
                group[key] = value
    if unscheduled:
        _refuse_a_late_scheduler(optimizer, unscheduled)


def _refuse_a_late_scheduler(optimizer: Optimizer, stored_rates: list[tuple[int, float]]) -> None:
    """A scheduler that is made after the load starts its rates again, even if it is then given its old state.

    Only the next update can tell such a script from one that goes on with no scheduler.
    """
    if not hasattr(optimizer, PRE_STEP_HOOKS):  # A wrapper that skips Optimizer.__init__ has no hooks.
        raise InputError("The checkpoint's optimizer had a scheduler. Make the scheduler before load_checkpoint.")
    pending = list(stored_rates)

    def check(*_: object) -> None:
        for number, rate in pending:
            group = optimizer.param_groups[number]
            if "initial_lr" in group and not math.isclose(now := float(group["lr"]), rate, rel_tol=1e-6):
                raise InputError(
                    f"The scheduler was made after load_checkpoint, so the learning rate is {now:g}, where the "
                    f"checkpoint's scheduler had reached {rate:g}. Make the scheduler before load_checkpoint."
                )
        pending.clear()  # A hook cannot remove itself while torch goes through the hooks.

    optimizer.register_step_pre_hook(check)
