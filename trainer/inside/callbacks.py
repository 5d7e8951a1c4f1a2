"""Finds the events at which a script's callbacks may need the model's weights."""

import dis
import inspect
from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from trainer.comm.world import gathered

EVENTS = {name for name in vars(TrainerCallback) if name.startswith("on_")}


def events_with_weights(callbacks: Iterable[Any]) -> set[str]:
    """Lists the events of each callback whose code names a model, on any rank. transformers' own read no weights."""
    found = set[str]()
    for callback in callbacks:
        own = [kind for kind in type(callback).__mro__ if not kind.__module__.startswith("transformers.")]
        methods = [(name, each) for kind in own for name, each in vars(kind).items() if inspect.isfunction(each)]
        steps = (step for _, method in methods for step in dis.get_instructions(inspect.unwrap(method)))
        if any("model" in str(step.argval) for step in steps):
            found |= EVENTS.intersection(name for name, _ in methods)
    return {event for of_rank in gathered(sorted(found)) for event in of_rank}
