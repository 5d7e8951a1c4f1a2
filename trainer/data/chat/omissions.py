"""Compares what the assistant said with what a template rendered of it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from trainer.data.chat.forms import Turn, reasoning_of
from trainer.data.chat.template import CLOSES, OPENS

ESCAPE = re.compile(r"\\(u[0-9a-f]{4}|x[0-9a-f]{2}|[nrtbf])|&#?\w+;")


def parts_of(turn: Turn) -> tuple[str, str]:
    """Returns an answer's reasoning and the rest. As for templates, that is all before the first closing tag."""
    before, closed, after = turn["content"].partition(CLOSES)
    given = reasoning_of(turn)
    if not closed:
        return given, turn["content"]
    within = before.lstrip().removeprefix(OPENS).strip()
    if given and within not in given:
        return given, turn["content"]
    return given or within, after.lstrip("\n")


def contains(text: str, part: str) -> bool:
    """White space does not count, since templates trim it."""
    return part.strip() in text or _squeezed(part) in _squeezed(text)


@lru_cache(8)
def _squeezed(text: str) -> str:
    return "".join(text.split())


def left_out(turn: Turn, rendered: str) -> list[str]:
    """Names the parts of an assistant's message that are not in its rendered text."""
    (reasoning, answer), functions = parts_of(turn), [call["function"] for call in turn.get("tool_calls") or ()]
    missing = []
    for name, part in (("the reasoning", reasoning), ("the text", answer)):
        if not contains(rendered, part):
            missing.append(name)
        elif functions:
            rendered = rendered.replace(part.strip(), "", 1)  # Words about a call are not the call.
    for name, count in Counter(function.get("name", "") for function in functions).items():
        if rendered.count(name) < count:
            missing.append(f"the call of {name!r}")
    for function in functions:
        if not all(_shows(rendered, value) for value in _values(function["arguments"])):
            missing.append(f"an argument of {function.get('name')!r}")
    return missing


def _values(arguments: Any) -> Iterator[str]:
    if isinstance(arguments, dict | list):
        for each in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _values(each)
    elif arguments is not None and not isinstance(arguments, bool):  # Templates spell those in many ways.
        yield str(arguments)


def _shows(rendered: str, value: str) -> bool:
    """A template may write a value as it is, or escaped as in JSON, Python or XML."""
    return contains(rendered, value) or any(_letters(form) in _letters(rendered) for form in (value, json.dumps(value)))


@lru_cache(8)
def _letters(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "", ESCAPE.sub("", text))
