"""The usual forms of a chat in a dataset's row, each as transformers' messages."""

import json
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
ANSWERS = ("output", "response", "completion")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")  # A message's field, or a column beside a pair.
PREFERENCES = ("rejected", "rejected_response", "rejected_messages")
VERDICTS = ("label", "kto_tag")  # False marks an answer to avoid.
COLUMNS = (
    *LISTS,
    *dict.fromkeys(name for pair in PAIRS for name in pair),
    *("input", "context", "history", "system", "system_prompt", "tools", "functions", "documents"),
    *("chat_template_kwargs", "weight", *REASONING, *PREFERENCES, *VERDICTS),
)
CALLERS = ("function_call", "tool_call")  # The content of these roles is a call.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", **dict.fromkeys(("gpt", "model", *CALLERS), "assistant")},
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool"),
}
# Each mark of a message, with the value at which it is scored.
SWITCHES = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight"), True),
    **{"loss_mask": True, "step_loss_mask": True, "masked": False, "mask": False},
}
PART_MARKS = ("train_detail", "training_detail")

Turn = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Turn]
    scored: list[int]  # The assistant's messages that are to be learnt.
    options: dict[str, Any] = field(default_factory=dict)  # For the template.
    bare: tuple[str, str] | None = None  # A prompt and its completion, which may be joined as they are.
    lost: str = ""  # What the row means besides, which the messages cannot hold.


def is_chat(row: dict[str, Any]) -> bool:
    columns = {name.lower() for name in row}
    return bool(columns & set(LISTS)) or any(columns >= set(pair) for pair in PAIRS)


def reasoning_of(turn: Turn) -> str:
    """Returns the reasoning that a message has in a field of its own."""
    return next((turn[key] for key in REASONING if isinstance(turn.get(key), str) and turn[key].strip()), "")


def chat_of(row: dict[str, Any]) -> Chat:
    """Raises ValueError with what is wrong."""
    row, prompt_length, bare = lowered(row), 0, None
    if listed := next((name for name in LISTS if row.get(name)), None):
        turns = _turns(row[listed], listed)
        if turns and turns[-1]["role"] != "assistant" and (name := next(filter(row.get, ANSWERS), None)):
            turns += _side(row[name], "assistant", name)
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
    reasoning = reasoning_of(row).strip()
    if reasoning and turns and turns[-1]["role"] == "assistant" and not _holds(turns, reasoning):
        turns[-1], bare = {"reasoning_content": reasoning} | turns[-1], None
    options = dict(parsed(row.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict))
    if tools := parsed(row.get("tools") or row.get("functions") or [], "tools", list):
        options["tools"] = [_as_function(tool, "tools") for tool in tools]
    if documents := row.get("documents"):
        options["documents"] = parsed(documents, "documents", list)
    weight = row.get("weight")
    weighed = weight in (None, "") or _truth(weight) is not False
    scored = [at for at, turn in enumerate(turns) if weighed and at >= prompt_length and _is_scored(turn)]
    alone = len(turns) == 2 and not (tools or documents)
    return Chat(turns, scored, options, bare if alone else None, _lost(row, turns, system, reasoning))


def _lost(row: dict[str, Any], turns: list[Turn], system: str, reasoning: str) -> str:
    if name := next(filter(row.get, PREFERENCES), None):
        return f"{name} holds an answer to avoid, and only the answers to learn are trained"
    for name in VERDICTS:
        if row.get(name) is False or str(row.get(name)).lower() == "false" or (name, row.get(name)) == ("kto_tag", 0):
            return f"its {name} is false, which marks its answer as one to avoid"
    if row.get("weight") not in (None, "") and _truth(row["weight"]) is None:
        return f"its weight is {row['weight']!r:.20}, and every row weighs the same"
    if name := next((key for turn in turns for key in PART_MARKS if turn.get(key)), None):
        return f"{name} marks parts of a message, which is scored whole or not at all"
    answers = [(name, row[name]) for name in ANSWERS if isinstance(row.get(name), str)]
    for name, text in (("system", system), ("reasoning", reasoning), *answers):
        if text.strip() and not _holds(turns, text.strip()):
            return f"its {name} column differs from what its messages say"
    return ""


def _holds(turns: list[Turn], text: str) -> bool:
    return any(text in turn["content"] or text in reasoning_of(turn) for turn in turns)


def _truth(value: Any) -> bool | None:
    """Reads a mark as JSON or a table has it. Any value but yes and no gives None."""
    words = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
    return words.get(str(value).strip().lower())


def _marks(turn: Turn) -> bool:
    """Returns whether the message's marks let it be scored."""
    return all(_truth(turn[key]) is scored for key, scored in SWITCHES.items() if key in turn)


def _is_scored(turn: Turn) -> bool:
    says = turn["content"].strip() or turn.get("tool_calls") or reasoning_of(turn)
    return bool(turn["role"] == "assistant" and says and _marks(turn))


def lowered(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields with their names in lower case. pandas writes NaN for an empty cell, which becomes None."""
    found = {name.lower(): None if isinstance(v, float) and math.isnan(v) else v for name, v in fields.items()}
    if len(found) < len(fields):
        raise ValueError(f"two of {list(fields)!s:.200} differ only in their case")
    return found


def parsed(value: Any, name: str, kind: type) -> Any:
    """Returns a list or an object, which tables often hold as JSON text."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        found = value
    if not isinstance(found, kind):
        raise ValueError(f"{name} is {value!r:.60}, which is not {'a list' if kind is list else 'an object'}")
    return found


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
    pairs = parsed(row.get("history") or [], "history", list)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"history is {pairs!r:.60}, which is not a list of [question, answer] pairs")
    return [turn for said, answer in pairs for turn in _side(said, "user", "history") + _side(answer, "assistant", "")]


def _turns(value: Any, name: str) -> list[Turn]:
    """Calls that have a role of their own join the assistant's message before them. Results follow in order."""
    turns, column = list[Turn](), "" if name in LISTS else f" of {name}"
    waiting = deque[dict[str, Any]]()
    for number, each in enumerate(parsed(value, name, list), 1):
        turn, only_calls = _turn(each, f"message {number}{column}")
        calls = turn.get("tool_calls", []) if only_calls else []
        if turn["role"] == "tool" and waiting:
            call = waiting.popleft()
            turn = {"name": call["function"].get("name"), "tool_call_id": call["id"]} | turn
        if calls and turns and turns[-1]["role"] == "assistant" and _marks(turns[-1]) == _marks(turn):
            turns[-1].setdefault("tool_calls", []).extend(calls)
        else:
            turns.append(turn)
            if turn["role"] != "tool":
                waiting.clear()
        for at, call in enumerate(calls):
            call.setdefault("id", f"c{number:05}{at:03}")  # Mistral's templates want nine letters and digits.
            waiting.append(call)
    return turns


def _turn(given: Any, name: str) -> tuple[Turn, bool]:
    fields = lowered(parsed(given, name, dict))
    turn = {key: value for key, value in fields.items() if value is not None}
    speaker, content = str(turn.pop("role", turn.pop("from", None))).lower(), turn.pop("value", None)
    if speaker not in ROLES:
        raise ValueError(f"{name} has the role {speaker!r}. The roles are {', '.join(ROLES)}")
    if key := next((key for key in SWITCHES if _truth(turn.get(key, 1)) is None), None):
        raise ValueError(f"{name} has the {key} {turn[key]!r:.40}. It must be 0 or 1")
    if not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise ValueError(f"{name} has no content. Its keys are {list(fields)!s:.100}")
    content, calls = turn.pop("content", content), turn.pop("tool_calls", turn.pop("function_call", None))
    if speaker in CALLERS:
        content, calls = "", content or calls
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING]
        if thoughts and not reasoning_of(turn):
            turn["reasoning_content"] = "".join(_text(p.get(p["type"], p.get("text")), name) for p in thoughts)
            content = [part for part in content if part not in thoughts]
    if calls:
        one = isinstance(calls, dict) or (isinstance(calls, str) and calls.lstrip().startswith("{"))
        turn["tool_calls"] = [_call(call, name) for call in ([calls] if one else parsed(calls, name, list))]
    only_calls = speaker in CALLERS and not reasoning_of(turn)
    return {"role": ROLES[speaker], "content": _text(content, name), **turn}, only_calls


def _as_function(value: Any, name: str) -> dict[str, Any]:
    fields: dict[str, Any] = parsed(value, name, dict)
    return fields if "function" in fields else {"type": "function", "function": fields}


def _call(given: Any, name: str) -> dict[str, Any]:
    call = {"type": "function"} | _as_function(given, f"a tool call of {name}")
    function = parsed(call["function"], f"a tool call of {name}", dict)
    given_arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = parsed(given_arguments, f"the arguments of a call in {name}", dict)
    return call | {"function": function | {"arguments": arguments}}
