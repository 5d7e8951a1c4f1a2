"""Reads a row with a chosen and a rejected answer as two chats."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trainer.data.chat.forms import (
    ANSWERS,
    LISTS,
    PREFERENCES,
    QUESTIONS,
    REASONING,
    VERDICTS,
    Chat,
    Turn,
    chat_of,
    lowered,
    parsed,
    turns_of,
    weighs_nothing,
)

SIDES = tuple((name.replace("rejected", "chosen"), name) for name in PREFERENCES)
PAIR_COLUMNS = tuple(chosen for chosen, _ in SIDES)


@dataclass(frozen=True)
class Pair:
    chosen: Chat
    rejected: Chat
    lost: str = ""


def is_pair(row: dict[str, Any]) -> bool:
    """A column of that name that holds a flag or a score is no answer."""
    answers = {name.lower() for name, value in row.items() if isinstance(value, str | list | dict) and value}
    return any(answers & set(names) and {name.lower() for name in row} >= set(names) for names in SIDES)


def pair_of(row: dict[str, Any]) -> Pair:
    """Raises ValueError with what is wrong."""
    row = lowered(row)
    if not (names := next((names for names in SIDES if row.keys() >= set(names)), None)):
        raise ValueError(
            f"it has no chosen and rejected answers, as the data's pairs do. Its columns are {list(row)!s:.200}"
        )
    sides = [_side(row[name], name) for name in names]
    others = {name: row[name] for name in row.keys() - {*names, *LISTS, *PREFERENCES, *ANSWERS, *REASONING, *VERDICTS}}
    asking = next(filter(row.get, (*QUESTIONS, *LISTS, "input")), None)
    shared = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
    plain = False
    if any(turn["role"] == "user" for turn in sides[0][:shared]):  # Each side is a whole conversation.
        prompt: Any = sides[0][:shared]
        sides = [side[shared:] for side in sides]
    elif asking:
        prompt = turns_of(row[asking], asking) if asking in LISTS else _listed(row[asking])
        if isinstance(prompt, list) and prompt[-len(sides[0]) :] == sides[0]:
            prompt = prompt[: -len(sides[0])]
        others.pop(asking, None)
    elif plain := all(isinstance(_listed(row[name]), str) for name in names):  # The texts begin with their prompt.
        common = os.path.commonprefix([row[name] for name in names])  # noqa: RUF071
        prompt = common.removesuffix(" ")
        sides = [_side(row[name][len(prompt) :], f"{name}, after what the two share,") for name in names]
    else:
        prompt = None
    if not prompt:
        raise ValueError("it has no prompt, and its two answers do not begin with the same one")
    chosen, rejected = (_chat(others, prompt, *each, plain) for each in zip(sides, names, strict=True))
    return Pair(chosen, rejected, chosen.lost or rejected.lost)


def _listed(value: Any) -> Any:
    """A table often holds a list of messages as JSON text."""
    with suppress(ValueError):
        listed = parsed(value, "", list)
        if listed and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in listed):
            return listed
    return value


def _side(value: Any, name: str) -> list[Turn]:
    if not value or (isinstance(value, str) and value.isspace()):
        raise ValueError(f"its {name} is empty")
    value = _listed(value)
    listed = (
        value if isinstance(value, list) else [value if isinstance(value, dict) else {"role": "gpt", "content": value}]
    )
    return turns_of(listed, name)


def _chat(others: dict[str, Any], prompt: Any, answer: list[Turn], name: str, plain: bool) -> Chat:
    """Only the side's own turns are scored."""
    is_text = answer == [{"role": "assistant", "content": answer[0]["content"]}]
    chat = chat_of(others | {"prompt": prompt, "completion": answer[0]["content"] if is_text else answer})
    scored = [at for at in chat.scored if at >= len(chat.messages) - len(answer)]
    if not scored and not weighs_nothing(others):
        raise ValueError(f"its {name} has no answer of the assistant to score")
    return replace(chat, scored=scored, is_plain=plain and chat.is_bare)
