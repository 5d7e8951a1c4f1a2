"""Copies of a user's functions. deepcopy() makes none, so they would act on the objects that they close over."""

import copy
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel

from trainer.models.parts import base_of, part_at

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
MOST_ITEMS = 10_000  # The items of a longer container, such as a data set, are shared.
MOST_ELEMENTS = 2**20


def is_users(value: Any) -> bool:
    """Says whether a function or an object's class is neither an installed package's nor the trainer's."""
    if isinstance(value, MethodType | partial):
        return is_users(value.func if isinstance(value, partial) else value.__func__)
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    file = getattr(sys.modules.get(home), "__file__", None)
    return home == "__main__" or bool(file and not file.startswith(LIBRARIES) and not home.startswith("trainer."))


def _small_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.numel() <= MOST_ELEMENTS else tensor


def isolated(value: Any, twins: dict[int, Any], of_tensor: Callable[[Tensor], Tensor] = _small_copy) -> Any:
    """Returns a copy that has its own closure and globals too. `twins` maps an object's id to its stand-in.

    Modules and the objects of libraries, such as a file or a tracker, are shared.
    """
    if id(value) in twins:
        return twins[id(value)]
    inner = partial(isolated, twins=twins, of_tensor=of_tensor)
    if isinstance(value, Tensor):
        return twins.setdefault(id(value), of_tensor(value))
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), inner(value.__self__))
    if isinstance(value, partial):
        return partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
    if isinstance(value, FunctionType):
        return _function(value, twins, inner) if is_users(value) else value
    if type(value) is tuple:
        return tuple(map(inner, value))
    if isinstance(value, list | deque | set | dict):
        twin: Any = twins.setdefault(id(value), copy.copy(value))
        if len(value) <= MOST_ITEMS and not isinstance(value, set):
            twin.clear()
            if isinstance(value, dict):
                for key, item in value.items():
                    twin[twins.get(id(key), key)] = inner(item)
            else:
                twin.extend(map(inner, value))
        return twin
    copied = isinstance(value, LRScheduler) or (is_users(value) and not isinstance(value, nn.Module | type))
    if copied and hasattr(value, "__dict__") and (twin := twins.setdefault(id(value), copy.copy(value))) is not value:
        vars(twin).update({name: inner(item) for name, item in vars(value).items()})
    return twins.get(id(value), value)


def _function(function: FunctionType, twins: dict[int, Any], inner: Callable[[Any], Any]) -> FunctionType:
    scope = twins.setdefault(id(function.__globals__), dict(function.__globals__))
    cells = {id(cell): twins.setdefault(id(cell), CellType()) for cell in function.__closure__ or ()}
    twin = twins[id(function)] = FunctionType(function.__code__, scope, closure=tuple(cells.values()))
    twin.__defaults__, twin.__kwdefaults__ = inner(function.__defaults__), inner(function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            cells[id(cell)].cell_contents = inner(cell.cell_contents)
    scope.update({name: inner(function.__globals__[name]) for name in _names(function.__code__) & scope.keys()})
    return twin


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def rebind_patches(skeleton: nn.Module, model: Any) -> None:
    """A patched forward may call the one that it replaced, or its module's children, through its closure or a global.

    Those belong to `model`, whose weights never train. This gives the patches in `skeleton` its own modules instead.
    """
    base = base_of(model)
    parts = ((path, module) for path, module in skeleton.named_modules() if not isinstance(module, PreTrainedModel))
    twins = {id(part_at(base, path)): module for path, module in parts if list(module.parameters())}
    twins.pop(id(None), None)
    for module in skeleton.modules():
        if "forward" in vars(module):
            module.forward = _rebound(module.forward, twins)


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    """It is the value itself, unless that leads to an object with a twin. All else stays shared."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType):
        before = [value.__func__, value.__self__]
    elif isinstance(value, partial):
        before = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        return _rebound_function(value, twins)
    else:
        return value
    first, *rest = after = [_rebound(each, twins) for each in before]
    if all(map(operator.is_, before, after)):
        return value
    if isinstance(value, MethodType):
        return MethodType(first, *rest)
    return partial(first, *rest[: len(value.args)], **dict(zip(value.keywords, rest[len(value.args) :], strict=True)))


def _rebound_function(function: FunctionType, twins: dict[int, Any]) -> FunctionType:
    twins[id(function)] = function  # It may refer to itself.

    def changed(values: dict[Any, Any]) -> dict[Any, Any]:
        return {key: twin for key, own in values.items() if (twin := _rebound(own, twins)) is not own}

    cells, filled = dict(enumerate(function.__closure__ or ())), {}
    for index, cell in cells.items():
        with suppress(ValueError):  # The cell is still empty.
            filled[index] = cell.cell_contents
    names = _names(function.__code__) & function.__globals__.keys() if is_users(function) else ()
    defaults, keywords = dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__ or {}
    used = {name: function.__globals__[name] for name in names}
    found = [changed(filled), changed(used), changed(defaults), changed(keywords)]
    if any(found):
        cells |= {index: CellType(twin) for index, twin in found[0].items()}
        scope = function.__globals__ | found[1] if found[1] else function.__globals__
        twin = FunctionType(function.__code__, scope, None, (*(defaults | found[2]).values(),), (*cells.values(),))
        twin.__kwdefaults__, twins[id(function)] = keywords | found[3], twin
    rebound: FunctionType = twins[id(function)]
    return rebound


@contextmanager
def isolating(*registries: dict[int, Any]) -> Iterator[None]:
    """Puts copies in the place of torch's global hooks for a while."""
    before = [dict(hooks) for hooks in registries]
    try:
        for hooks, own in zip(registries, before, strict=True):
            hooks.update(isolated(own, {}))
        yield
    finally:
        for hooks, own in zip(registries, before, strict=True):
            hooks.update(own)
