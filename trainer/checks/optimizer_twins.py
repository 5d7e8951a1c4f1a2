"""Builds a second optimizer like the user's, with its settings and step hooks, for a trial on other tensors."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.engine.engine import OptimizerFactory
from trainer.engine.isolation import MOST_ELEMENTS, is_users, isolated
from trainer.private.pytorch import STEP_HOOKS, was_written


def same_settings(optimizer: Optimizer) -> OptimizerFactory:
    """Returns a factory for the trial of an optimizer that came without one.

    An argument of its class is taken from the default or the attribute of that name, where that is a plain value.
    Its options may also have come through **kwargs, so the new one gets its plain attributes and its user's functions.
    """

    def factory(params: list[nn.Parameter]) -> Optimizer:
        known = vars(optimizer) | getattr(optimizer, "defaults", {})
        accepted = list(inspect.signature(type(optimizer)).parameters)[1:]
        arguments = {name: known[name] for name in accepted if name in known and _is_plain(known[name])}
        twins = _twins(optimizer, params)
        groups = [g | {"params": [twins[id(p)] for p in g["params"] if id(p) in twins]} for g in optimizer.param_groups]
        twin = type(optimizer)(groups, **arguments)
        options = {
            name: value
            for name, value in vars(optimizer).items()
            if _is_plain(value) or (is_users(value) and not isinstance(value, Optimizer))
        }
        vars(twin).update(isolated(options, twins | {id(optimizer): twin}))
        return twin

    return factory


def _is_plain(value: object) -> bool:
    listed = isinstance(value, list) and bool(value) and all(map(_is_plain, value))
    return listed or isinstance(value, int | float | str | tuple)


def _twins(real: Optimizer, params: list[nn.Parameter]) -> dict[int, Any]:
    """Maps the ids of the real optimizer's shards to their stand-ins."""
    by_name = {vars(param)["param_name"]: param for param in params}
    shards = (shard for group in real.param_groups for shard in group["params"] if "param_name" in vars(shard))
    return {id(shard): by_name[vars(shard)["param_name"]] for shard in shards}


def with_hooks(factory: OptimizerFactory, real: Optimizer) -> OptimizerFactory:
    """Gives its optimizers copies of the real one's step hooks, which act on the stand-ins."""

    def of_tensor(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.numel() <= MOST_ELEMENTS else tensor.to("meta")

    def hooked(params: list[nn.Parameter]) -> Optimizer:
        twin = factory(params)
        twins = _twins(real, params) | {id(real): twin}
        for kind in (kind for kind in STEP_HOOKS if hasattr(real, kind)):
            hooks = {key: hook for key, hook in getattr(real, kind).items() if not _only_copies(hook, real)}
            setattr(twin, kind, OrderedDict({key: isolated(hook, twins, of_tensor) for key, hook in hooks.items()}))
        return twin

    return hooked


def _only_copies(hook: Callable[..., Any], real: Optimizer) -> bool:
    """Says whether a hook writes only to shard-shaped tensors of its own, as a running average does.

    Those would not fit the stand-ins, so it runs on tensors with no values.
    """
    owned: list[Tensor] = []

    def blank(tensor: Tensor) -> Tensor:
        owned.append(torch.empty_like(tensor, device="meta"))
        return owned[-1]

    twins: dict[int, Any] = {}
    for shard in (shard for group in real.param_groups for shard in group["params"]):
        twins[id(shard)] = twin = nn.Parameter(torch.empty_like(shard, device="meta"))
        vars(twin).update(vars(shard))
        twin.grad = torch.empty_like(twin)
    held = [(twin, twin.grad) for twin in twins.values()]
    optimizer = twins[id(real)] = object.__new__(type(real))
    vars(optimizer).update(vars(real))
    vars(optimizer).update(isolated({"param_groups": real.param_groups, "state": real.state}, twins, blank))
    owned.clear()
    try:
        with torch.no_grad():
            isolated(hook, twins, blank)(optimizer, (optimizer,), {})
    except Exception:
        return False
    shapes = {twin.shape for twin, _ in held}
    untouched = all(twin.grad is grad and not (was_written(twin) or was_written(grad)) for twin, grad in held)
    return untouched and any(was_written(tensor) and tensor.shape in shapes for tensor in owned)
