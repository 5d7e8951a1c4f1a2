"""The usual forms of a chat in a dataset's row, each as transformers' messages."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
COLUMNS = (
    *LISTS,
    *dict.fromkeys(name for pair in PAIRS for name in pair),
    *("input", "context", "history", "system", "system_prompt", "tools", "chat_template_kwargs"),
)
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool", "ipython": "tool"},
}

SWITCHES = ("weight", "train", "training")  # A message in which one is 0 or false is not scored.

Turn = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Turn]
    scored: list[int]  # The assistant's messages that are to be learnt.
    options: dict[str, Any] = field(default_factory=dict)  # For the template.
    bare: tuple[str, str] | None = None  # A prompt and its completion, which a model with no template can take.


def is_chat(row: dict[str, Any]) -> bool:
    columns = {name.lower() for name in row}
    return bool(columns & set(LISTS)) or any(columns >= set(pair) for pair in PAIRS)


def unused_columns(row: dict[str, Any]) -> list[str]:
    names = {name.lower() for name in row}
    forms = [name for pair in PAIRS for name in pair] + ["input", "context", "history"]
    used = set(COLUMNS) - set(forms if names & set(LISTS) else ())
    return [
        name for name in row if name.lower() not in used and not re.fullmatch(r"(?i)(\w+_)?(id|idx|index)|text", name)
    ]


def chat_of(row: dict[str, Any]) -> Chat:
    """Raises ValueError with what is wrong."""
    row, prompt_length, bare = _lowered(row), 0, None
    if listed := next((name for name in LISTS if row.get(name)), None):
        turns = _turns(row[listed], listed)
    elif pair := next((pair for pair in PAIRS if any(map(row.get, pair)) and row.keys() >= set(pair)), None):
        question, answer = row[pair[0]], row[pair[1]]
        if not isinstance(question, list):
            parts = pair[0], "input", "context"
            question = "\n\n".join(filter(None, (_text(row.get(name), name) for name in parts)))
        if pair[0] == "prompt" and isinstance(question, str) and not isinstance(answer, list):
            bare = question, _text(answer, pair[1])
        turns = _history(row) + _side(question, "user", pair[0])
        prompt_length = len(turns) if isinstance(question, list) else 0
        turns += _side(answer, "assistant", pair[1])
    else:
        return Chat([], [])
    system = _text(row.get("system") or row.get("system_prompt"), "system")
    if system and turns and turns[0]["role"] != "system":
        turns, prompt_length = [{"role": "system", "content": system}, *turns], prompt_length + 1
    options = dict(_parsed(row.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict))
    if tools := _parsed(row.get("tools") or [], "tools", list):
        options["tools"] = [_as_function(tool, "tools") for tool in tools]
    scored = [at for at, turn in enumerate(turns) if at >= prompt_length and _is_scored(turn)]
    return Chat(turns, scored, options, bare if len(turns) == 2 and not tools else None)


def _is_scored(turn: Turn) -> bool:
    says = turn["content"].strip() or turn.get("tool_calls")
    return bool(turn["role"] == "assistant" and says and all(turn.get(key, 1) for key in SWITCHES))


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    """pandas writes NaN for an empty cell."""
    lowered = {name.lower(): None if isinstance(v, float) and math.isnan(v) else v for name, v in fields.items()}
    if len(lowered) < len(fields):
        raise ValueError(f"two of {list(fields)!s:.200} differ only in their case")
    return lowered


def _parsed(value: Any, name: str, kind: type) -> Any:
    """Tables often hold these as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = value
    if not isinstance(parsed, kind):
        raise ValueError(f"{name} is {value!r:.60}, which is not {'a list' if kind is list else 'an object'}")
    return parsed


def _text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), name) for part in value)
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r:.60}, which is not text")
    return value


def _side(value: Any, role: str, name: str) -> list[Turn]:
    return _turns(value, name) if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]


def _history(row: dict[str, Any]) -> list[Turn]:
    pairs = _parsed(row.get("history") or [], "history", list)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"history is {pairs!r:.60}, which is not a list of [question, answer] pairs")
    return [turn for said, answer in pairs for turn in _side(said, "user", "history") + _side(answer, "assistant", "")]


def _turns(value: Any, name: str) -> list[Turn]:
    column = "" if name in LISTS else f" of {name}"
    return [_turn(each, f"message {number}{column}") for number, each in enumerate(_parsed(value, name, list), 1)]


def _turn(given: Any, name: str) -> Turn:
    turn = {key: value for key, value in _lowered(_parsed(given, name, dict)).items() if value is not None}
    speaker, content = str(turn.pop("role", turn.pop("from", None))).lower(), turn.pop("value", None)
    if speaker not in ROLES:
        raise ValueError(f"{name} has the role {speaker!r}. The roles are {', '.join(ROLES)}")
    if turn.get("weight", 1) not in (0, 1):
        raise ValueError(f"{name} has the weight {turn['weight']!r}. It must be 0 or 1")
    if not ({"content", "value", "tool_calls", "function_call"} & {key.lower() for key in _parsed(given, name, dict)}):
        raise ValueError(f"{name} has no content. Its keys are {list(_parsed(given, name, dict))!s:.100}")
    content, calls = turn.pop("content", content), turn.pop("tool_calls", turn.pop("function_call", None))
    if speaker == "function_call":
        content, calls = "", content
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if calls:
        one = isinstance(calls, dict) or (isinstance(calls, str) and calls.lstrip().startswith("{"))
        turn["tool_calls"] = [_call(call, name) for call in ([calls] if one else _parsed(calls, name, list))]
    return {"role": ROLES[speaker], "content": _text(content, name), **turn}


def _as_function(value: Any, name: str) -> dict[str, Any]:
    fields: dict[str, Any] = _parsed(value, name, dict)
    return fields if "function" in fields else {"type": "function", "function": fields}


def _call(given: Any, name: str) -> dict[str, Any]:
    call = {"type": "function"} | _as_function(given, f"a tool call of {name}")
    function = _parsed(call["function"], f"a tool call of {name}", dict)
    arguments = _parsed(function.get("arguments") or {}, f"the arguments of a call in {name}", dict)
    return call | {"function": function | {"arguments": arguments}}
