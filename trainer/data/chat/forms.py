"""Converts the common dataset formats for a chat to transformers' list of messages."""

import json
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
QUESTIONS, ADDITIONS = ("prompt", "instruction", "question"), ("input", "context")
ANSWERS = ("output", "response", "completion")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")  # A message's field, or a column beside a pair.
EFFORTS = ("on", "off", "none", "low", "medium", "high", "true", "false")  # In such a column, these are settings.
MEDIA = tuple(f"{kind}{end}" for kind in ("image", "audio", "video") for end in ("", "s", "_path", "_url"))
PREFERENCES = ("rejected", "rejected_response", "rejected_messages")
VERDICTS = ("label", "kto_tag")  # False marks an answer to avoid.
COLUMNS = (
    *LISTS,
    *dict.fromkeys(name for pair in PAIRS for name in pair),
    *("question", *ADDITIONS, "history", "system", "system_prompt", "tools", "functions", "documents"),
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
ARGUMENTS = ("arguments", "parameters", "args", "input")
PART_MARKS = ("train_detail", "training_detail")

Turn = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Turn]
    scored: list[int]  # The assistant's messages that are to be learnt.
    options: dict[str, Any] = field(default_factory=dict)  # These are passed to the template.
    question: str | None = None  # It is set if a column gave it as text, which may have been rendered already.
    is_bare: bool = False  # Whether it is only a prompt and a completion, which need no template.
    lost: str = ""  # What the row means besides, which the messages cannot hold.
    is_plain: bool = False  # Whether it is such a prompt and completion, which no template may render.


def is_chat(row: dict[str, Any]) -> bool:
    columns = {name.lower() for name in row}
    return bool(columns & set(LISTS)) or any(columns >= set(pair) for pair in PAIRS)


def reasoning_of(turn: Turn) -> str:
    """Returns the reasoning that a message has in a field of its own."""
    return next((turn[key] for key in REASONING if isinstance(turn.get(key), str) and turn[key].strip()), "")


def chat_of(row: dict[str, Any]) -> Chat:
    """Reads a row as a chat, or raises ValueError with what is wrong."""
    row = lowered(row)
    if listed := next((name for name in LISTS if row.get(name)), None):
        turns, prompt_length, question = _listed(row, listed), 0, None
        is_bare = False
    elif pair := next((pair for pair in PAIRS if any(map(row.get, pair)) and row.keys() >= set(pair)), None):
        asked = _question(row, pair[0])
        turns = _history(row) + _side(asked, "user", pair[0])
        prompt_length, question = (len(turns), None) if isinstance(asked, list) else (0, asked)
        turns += _side(row[pair[1]], "assistant", pair[1])
        is_bare = pair[0] == "prompt" and question is not None and not isinstance(row[pair[1]], list)
    else:
        return Chat([], [])
    system = _text(row.get("system") or row.get("system_prompt"), "system")
    if system and turns and turns[0]["role"] != "system":
        turns, prompt_length = [{"role": "system", "content": system}, *turns], prompt_length + 1
    reasoning = "" if reasoning_of(row).strip().lower() in EFFORTS else reasoning_of(row).strip()
    if reasoning and turns and turns[-1]["role"] == "assistant" and not _holds(turns, reasoning):
        turns[-1], is_bare = {"reasoning_content": reasoning} | turns[-1], False
    options = _options(row)
    weighed = not weighs_nothing(row)
    scored = [at for at, turn in enumerate(turns) if weighed and at >= prompt_length and _is_scored(turn)]
    is_bare = is_bare and len(turns) == 2 and not options.keys() & {"tools", "documents"}
    return Chat(turns, scored, options, question, is_bare, _lost(row, turns, system, reasoning))


def _listed(row: dict[str, Any], name: str) -> list[Turn]:
    """Reads a column of messages, and adds a first question or a last answer that other columns hold."""
    turns = turns_of(row[name], name)
    first = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    asking = next(filter(row.get, QUESTIONS), None)
    if asking and [turn["role"] for turn in turns[first : first + 1]] == ["assistant"]:
        asked = _side(_question(row, asking), "user", asking)
        turns[first:first] = [] if all(_holds(turns, turn["content"]) for turn in asked) else asked
    if not all(_holds(turns, turn["content"]) for turn in _history(row)):
        turns[first:first] = _history(row)
    if turns and turns[-1]["role"] != "assistant" and (answer := next(filter(row.get, ANSWERS), None)):
        turns += _side(row[answer], "assistant", answer)
    return turns


def _question(row: dict[str, Any], name: str) -> Any:
    """Returns a list of messages as it is, and text with the columns that add to it."""
    if isinstance(row[name], list):
        return row[name]
    text, instruction = _text(row[name], name), row.get("instruction")
    before = instruction if isinstance(instruction, str) and instruction.strip() not in text else ""
    return "\n\n".join(filter(None, (before, text, *(_text(row.get(key), key) for key in ADDITIONS))))


def _options(row: dict[str, Any]) -> dict[str, Any]:
    def given(*names: str) -> Any:
        return next((row[name] for name in names if row.get(name) and row[name] not in ("null", "None")), None)

    options = dict(parsed(given("chat_template_kwargs") or {}, "chat_template_kwargs", dict))
    if tools := parsed(given("tools", "functions") or [], "tools", list):
        options["tools"] = [_as_function(tool, "tools") for tool in tools]
    if documents := parsed(given("documents") or [], "documents", list):
        options["documents"] = documents
    return options


def weighs_nothing(row: dict[str, Any]) -> bool:
    return any(name.lower() == "weight" and _truth(value) is False for name, value in row.items())


def _lost(row: dict[str, Any], turns: list[Turn], system: str, reasoning: str) -> str:
    if name := next(filter(row.get, PREFERENCES), None):
        return f"{name} holds an answer to avoid, which only DPO trains on. For that, give --data-format pairs"
    for name in VERDICTS:
        # Elsewhere, a label of 0 is a class.
        is_verdict = name != "label" or "completion" in row or str(row.get(name)).lower() == "false"
        if is_verdict and _truth(row.get(name)) is False:
            return f"its {name} is false, which marks its answer as one to avoid"
    if row.get("weight") not in (None, "") and _truth(row["weight"]) is None:
        return f"its weight is {row['weight']!r:.20}, and every row weighs the same"
    if name := next((key for turn in turns for key in PART_MARKS if turn.get(key)), None):
        return f"{name} marks parts of a message, which is scored whole or not at all"
    if name := next((key for turn in turns for key in MEDIA if turn.get(key)), None):
        return f"a message has {name}, and only text is trained"
    others = [(name, row[name]) for name in (*ANSWERS, *ADDITIONS) if isinstance(row.get(name), str)]
    for name, text in (("system", system), ("reasoning", reasoning), *others):
        if not _holds(turns, text):
            return f"its {name} column differs from what its messages say"
    return ""


def _holds(turns: list[Turn], text: str) -> bool:
    text = text.strip()
    return not text or any(text in turn["content"] or text in reasoning_of(turn) for turn in turns)


def _truth(value: Any) -> bool | None:
    """Reads a mark as JSON or a table has it. Any value but yes and no gives None."""
    word = str(value).strip().lower()
    with suppress(ValueError):
        return {1.0: True, 0.0: False}.get(float(word))
    return {"true": True, "false": False}.get(word)


def _marks(turn: Turn) -> bool:
    """Returns whether the message's marks let it be scored."""
    return all(_truth(turn[key]) is scored for key, scored in SWITCHES.items() if key in turn)


def _is_scored(turn: Turn) -> bool:
    says = turn["content"].strip() or turn.get("tool_calls") or turn.get("function_calls") or reasoning_of(turn)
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
    return turns_of(value, name) if isinstance(value, list) else [{"role": role, "content": _text(value, name)}]


def _history(row: dict[str, Any]) -> list[Turn]:
    pairs = parsed(row.get("history") or [], "history", list)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"history is {pairs!r:.60}, which is not a list of [question, answer] pairs")
    return [turn for said, answer in pairs for turn in _side(said, "user", "history") + _side(answer, "assistant", "")]


def turns_of(value: Any, name: str) -> list[Turn]:
    """Reads a list of messages.

    A call that has a role of its own joins the assistant's message before it. Results are matched to calls in order.
    """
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
    if not fields.keys() & {"content", "value", "tool_calls", "function_call", "function_calls", "refusal"}:
        raise ValueError(f"{name} has no content. Its keys are {list(fields)!s:.100}")
    content, single = turn.pop("content", content), turn.pop("function_call", None)
    content = turn.pop("refusal", None) if content in (None, "") else content
    calls = turn.pop("tool_calls", None) or single
    for key in REASONING:
        if isinstance(turn.get(key), list):
            parts = (part.get("text", part) if isinstance(part, dict) else part for part in turn[key])
            turn[key] = "\n".join(_text(part, f"the {key} of {name}") for part in parts)
    if speaker in CALLERS:
        content, calls = "", content or calls
    are_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if ROLES[speaker] == "tool" and isinstance(content, dict | list | bool) and not (content and are_parts):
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
    given_arguments: Any = next(filter(None, map(function.get, ARGUMENTS)), {})
    arguments = parsed(given_arguments, f"the arguments of a call in {name}", dict)
    if not function.keys() & set(ARGUMENTS) and (other := function.keys() - {"name", "id", "type", "index"}):
        raise ValueError(f"a tool call of {name} has {min(other)!r}, and no arguments")
    named = {key: value for key, value in function.items() if key not in ARGUMENTS[1:]}
    return call | {"function": named | {"arguments": arguments}}
