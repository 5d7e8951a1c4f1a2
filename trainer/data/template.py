"""A chat as its tokenizer's template renders it, and where in that text the assistant speaks.

A chat's first turns need not render as the start of the whole: templates drop earlier reasoning, move the system
prompt, and end the last turn in another way. So each message that is not the assistant's gets a mark at both ends, and
an answer is looked for between the marks around it. It starts where the prompt for that answer would end, and it ends
with the last end-of-turn token there.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from trainer.data.chats import Chat, Turn

Span = tuple[int, int]
MARK = re.compile(r"Zq7x(\d+)([ab])x7qZ")
TAG = re.compile(r"<[^<>\s]+>")
TODAY = datetime(2026, 1, 1)  # For templates that print the date. A run's ids must not change overnight.
FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = set(tokenizer.get_added_vocab()) | set(tokenizer.all_special_tokens)
        self._endings, self._unwritten = self._find_endings()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens with which answers end."""
        ends = (self._tokenizer.encode(each, add_special_tokens=False) for each in self._endings or [self._unwritten])
        return sorted({ids[-1] for ids in ends if ids})

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """Raises ValueError with what is wrong."""
        try:
            try:
                return self._render(chat.messages, chat)
            except TypeError:  # Some templates take a call's arguments only as JSON text.
                return self._render(list(map(_with_arguments_as_text, chat.messages)), chat)
        except FAULTS as error:
            raise ValueError(f"the chat template cannot render it: {error}") from error

    def _apply(self, messages: list[Turn], options: dict[str, Any], prompt: bool = False) -> str:
        template = _dated(self._tokenizer.get_chat_template(None, options.get("tools")))
        fixed = {"tokenize": False, "add_generation_prompt": prompt, "chat_template": template}
        return str(self._tokenizer.apply_chat_template(messages, **(options | fixed)))

    def _render(self, messages: list[Turn], chat: Chat) -> tuple[str, list[Span]]:
        text = self._apply(messages, chat.options)
        for place in (_at_the_ends, _inside):  # A template may look at how a message starts or ends.
            marked = [_marked(turn, index, place) for index, turn in enumerate(messages)]
            if MARK.sub("", whole := self._apply(marked, chat.options)) == text:
                break
        else:
            raise ValueError("it rewrites the other messages, so the answers cannot be told from them")
        marks: dict[int, list[Span]] = {}
        for found in MARK.finditer(whole):
            marks.setdefault(int(found[1]), []).append(found.span())
        starts = {
            index: self._start(marked, index, whole, marks, chat.options)
            for index, turn in enumerate(messages)
            if turn["role"] == "assistant"
        }
        edges = sorted([*starts.values(), *(start for spans in marks.values() for start, _ in spans)])
        spans = []
        for index in chat.scored:
            start = starts[index]
            limit = next((edge for edge in edges if edge > start), len(whole))
            called = [call["function"].get("name", "") for call in messages[index].get("tool_calls", ())]
            if absent := [
                n for n in called if whole.count(n, start, limit) <= _shown(messages[index], n, whole[start:limit])
            ]:
                raise ValueError(f"it leaves out the call of {absent[0]!r}")
            ends = [at + len(ending) for ending in self._endings if (at := whole.rfind(ending, start, limit)) >= 0]
            if ends:
                spans.append((start, max(ends)))
            elif limit == len(whole):  # Or the model would never learn to stop.
                whole += self._unwritten
                spans.append((start, len(whole)))
            else:
                ended = self._apply(marked[: index + 1], chat.options)
                spans.append((start, min(_agreement(ended, whole, marks), limit)))
        for at, turn in enumerate(messages):
            if turn["role"] != "assistant" and turn["content"].strip() and at not in marks:
                raise ValueError(f"it leaves out message {at + 1}, of the role {turn['role']}")
        gaps = [span for found in marks.values() for span in found]

        def unmarked(at: int) -> int:
            return at - sum(stop - start for start, stop in gaps if stop <= at)

        return MARK.sub("", whole), [(unmarked(start), unmarked(stop)) for start, stop in spans]

    def _start(
        self, marked: list[Turn], index: int, whole: str, marks: dict[int, list[Span]], options: dict[str, Any]
    ) -> int:
        if index == 0:  # A template renders no prompt for an empty chat.
            others = ([{**marked[0], "content": word, "tool_calls": None}, *marked[1:]] for word in ("a", "b"))
            return min(_in_common(self._apply(other, options), whole) for other in others)
        start = _agreement(self._apply(marked[:index], options, prompt=True), whole, marks)
        # A prompt that opens <think> also agrees with the start of </think>, or of <tool_call>.
        tag = whole.rfind("<", max(start - 32, 0), start)
        return tag if tag >= 0 and (found := TAG.match(whole, tag)) and found.end() > start else start

    def _find_endings(self) -> tuple[set[str], str]:
        """What ends an answer, as two small chats show, and what to add where the template writes nothing."""
        user, mark = {"role": "user", "content": "a"}, "Zq7x"
        answer = {"role": "assistant", "content": mark}
        call = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": mark}
        try:
            parts = self._apply([user, answer, user, answer], {}).split(mark)
        except FAULTS as error:
            raise ValueError(f"the chat template cannot render a simple chat: {error}") from error
        if len(parts) != 3:
            raise ValueError("the chat template does not render each of the assistant's answers once")
        between, last = self._leading(parts[1]), self._leading(parts[2])
        only_closes = "".join(last) == parts[2].rstrip()  # Some write the next header, asked or not.
        shared = last[: _in_common(between, last)] if only_closes else []
        endings = {"".join(tokens).rstrip() for tokens in ([shared] if shared else [between[:1], last[:1]])}
        unwritten = "".join(between[:1]) if not last else ""
        with suppress(*FAULTS):
            if (called := self._apply([user, calling], {}).rstrip()) and not any(
                ending and ending in called[-len(ending) - 32 :] for ending in endings
            ):
                if last:
                    endings.add(next((token for token in self._special if called.endswith(token)), ""))
                else:
                    endings.add("".join(self._leading(self._apply([user, calling, result], {})[len(called) :])[:1]))
        return endings - {""}, unwritten or self._tokenizer.eos_token or ""

    def _leading(self, text: str) -> list[str]:
        """The special tokens that it starts with, each with the white space before it."""
        known = "|".join(map(re.escape, sorted(filter(str.strip, self._special), key=len, reverse=True)))
        pieces = re.findall(rf"\s*(?:{known})|.", text, re.DOTALL)
        return list(takewhile(lambda piece: piece.strip() in self._special, pieces))


def _shown(turn: Turn, word: str, rendered: str) -> int:
    """How often a word is in what was rendered of the turn's own text."""
    return int(turn["content"].count(word)) if turn["content"].strip() in rendered else 0


@cache
def _dated(template: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: json.dumps(TODAY.strftime(call[2])), template)


def _agreement(part: str, whole: str, marks: dict[int, list[Span]]) -> int:
    """How far into `whole` the two agree, from the last mark that both have."""
    here, there = 0, 0
    for found in MARK.finditer(part):
        if found[2] == "b" and int(found[1]) in marks:
            here, there = found.end(), marks[int(found[1])][-1][1]
    return there + _in_common(part[here:], whole[there:])


def _in_common(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of their common start."""
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))


def _at_the_ends(content: str) -> Span:
    return len(content) - len(content.lstrip()), max(len(content.rstrip()), len(content) - len(content.lstrip()))


def _inside(content: str) -> Span:
    start, stop = _at_the_ends(content)
    spaces = [start + found.start() for found in re.finditer(r"\s", content[start:stop])] or [(start + stop) // 2]
    return spaces[0], spaces[-1]


def _marked(turn: Turn, index: int, place: Callable[[str], Span]) -> Turn:
    content = turn["content"]
    if turn["role"] == "assistant" or (place is _inside and not content.strip()):
        return turn
    start, stop = place(content)
    return turn | {"content": f"{content[:start]}Zq7x{index}ax7qZ{content[start:stop]}Zq7x{index}bx7qZ{content[stop:]}"}


def _with_arguments_as_text(turn: Turn) -> Turn:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn
