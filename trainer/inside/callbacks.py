"""Finds the events at which a script's callbacks may need the model's weights."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from transformers import TrainerCallback

from trainer.comm.world import on_every_rank
from trainer.inside.settings import refusal

EVENTS = {name for name in vars(TrainerCallback) if name.startswith("on_")}
GRADIENTS = {"grad", "requires_grad_", "clip_grad_norm_", "clip_grad_value_"}


def events_with_weights(callbacks: Iterable[Any]) -> set[str]:
    """Lists the events of each callback whose code names a model or parameters, on any rank."""
    found = on_every_rank(lambda: [event for callback in callbacks for event in _events(type(callback))])
    return {event for of_rank in found for event in of_rank}


def _events(callback: type) -> list[str]:
    """transformers' own callbacks read no weights."""
    own = [kind for kind in callback.__mro__ if not kind.__module__.startswith("transformers.")]
    methods = [(name, each) for kind in own for name, each in vars(kind).items() if inspect.isfunction(each)]
    names = {name for _, method in methods for name in _names(inspect.unwrap(method).__code__)}
    if names & GRADIENTS:
        raise refusal(f"the callback {callback.__name__}", "It uses gradients, which are in the plan's shards.")
    uses_weights = any("model" in name or "param" in name for name in names)
    return [name for name, _ in methods if name in EVENTS and uses_weights]


def _names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        yield from _names(step.argval) if isinstance(step.argval, CodeType) else [str(step.argval)]
