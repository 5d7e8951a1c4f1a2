"""Renders a chat as generation's prompt for its last answer, then that answer, and finds where the assistant speaks.

A chat's first turns need not render as the start of the whole: templates drop earlier reasoning, move the system
prompt, and end the last turn in another way. So each message that is not the assistant's gets a mark at both ends, and
an answer is looked for between the marks around it. It starts where the prompt for that answer would end, and it ends
with the last end-of-turn token there.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from trainer.data.chat.adapting import SHIELD, adapted
from trainer.data.chat.forms import Chat, Turn, reasoning_of
from trainer.data.chat.omissions import contains, left_out
from trainer.data.chat.template import CLOSES, FAULTS, OPENS, Template, in_common

Span = tuple[int, int]
Marks = dict[int, list[Span]]  # The key is the message's index in the chat.
MARK = re.compile(r"Zq7x(\d+)([ab])x7qZ")
QUOTE = "Zq7xqx7qZ"  # It follows the first character of a boundary token that a message only quotes.
ANY_MARK = re.compile(f"{MARK.pattern}|{QUOTE}|{SHIELD}")
MESSAGE_FIELDS = ("tools", "functions", "function_calls")  # A few templates read these.
TAG = re.compile(r"<[^<>\s]+>")
LAST_TAG = re.compile(r"(?s).*(<[^<>\s]+>|\[[^\[\]\s]+\])")
EMPTY_REASONING = re.compile(rf"\s*(?:{OPENS})?\s*{CLOSES}\s*")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # These are scored.
    prompt_length: int | None = None  # Generation's prompt ends here, so a token must.
    quoted: frozenset[int] = frozenset()  # The boundary tokens that start at these places are plain text.
    lost: str = ""  # What the chat has and the text lacks.
    dropped_reasoning: int = 0  # The earlier answers whose reasoning the template leaves out of the history.
    joined: bool = False  # Whether the row came rendered. It may then lack the token that the tokenizer starts with.


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        tokens = sorted(template.boundary_tokens, key=len, reverse=True)
        self.boundary = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def render(self, chat: Chat) -> Rendered:
        """Renders a chat up to its last scored answer, or raises ValueError with what is wrong."""
        if chat.question and self.template.is_rendered(chat.question):
            return self._joined(chat, chat.question)
        chat = replace(chat, messages=self._quoting(chat.messages[: chat.scored[-1] + 1]))
        chat = adapted(replace(chat, options=self._quoting(chat.options)), self.template)
        try:
            try:
                return self._render(chat, chat.messages)
            except TypeError:  # Some templates take a call's arguments only as JSON text.
                return self._render(chat, list(map(_with_arguments_as_text, chat.messages)))
        except FAULTS as error:
            raise ValueError(f"the chat template cannot render it: {error}") from error

    def _joined(self, chat: Chat, prompt: str) -> Rendered:
        """Appends the completion to a prompt that came rendered, and so must hold the row's other columns already."""
        template, (*before, asked, answer) = self.template, chat.messages
        if asked["content"] != prompt or answer.get("tool_calls") or reasoning_of(answer):
            raise ValueError("its prompt is rendered already, so its completion must be one text, rendered too")
        entries = [*chat.options.get("tools", ()), *chat.options.get("documents", ())]
        expected = [turn["content"] for turn in before] + [words for each in entries for words in _telling(each)]
        absent = next((each for each in expected if not contains(prompt, each)), "")
        text = prompt + answer["content"]
        is_ended = text.rstrip().endswith(tuple(filter(None, map(str.strip, [*template.endings, template.unwritten]))))
        text += "" if is_ended else template.last_ending
        lost = absent and f"its prompt is rendered already, and lacks {absent!r:.60}"
        return Rendered(text, [(len(prompt), len(text.rstrip()))], len(prompt), lost=lost, joined=True)

    def _quoting(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.boundary.sub(lambda found: found[0][0] + QUOTE + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._quoting(each) for key, each in value.items()}
        return list(map(self._quoting, value)) if isinstance(value, list) else value

    def _render(self, chat: Chat, messages: list[Turn]) -> Rendered:
        last, options, apply = len(messages) - 1, chat.options, self.template.apply
        marked, whole = self._marked_chat(messages, options)
        if last:
            prompt = apply(marked[:last], options, prompt=True)
            # A template may rewrite an answer that comes just before, so the last is found in a chat without those.
            asked = max((at for at in range(last) if messages[at]["role"] != "assistant"), default=last - 1) + 1
            alone = [*marked[:asked], marked[last]]
            texts = (prompt, whole) if asked == last else (apply(alone[:-1], options, True), apply(alone, options))
            answer = self._last_answer(*texts, messages[last])
        else:
            start = self._first_start(marked, whole, options)
            prompt, answer = whole[:start], whole[start:]
        text, marks = prompt + answer, _marks_in(prompt)
        spans = self._earlier_spans(marked, prompt, marks, options)
        if (stop := self._end(text, len(prompt), len(text))) is None:  # Or the model would never learn to stop.
            text += self.template.after_a_call if messages[last].get("tool_calls") else self.template.unwritten
        spans[last] = len(prompt), stop or len(text)
        lost, dropped = self._omissions(chat, {at: text[slice(*span)] for at, span in spans.items()}, marks)
        lost = chat.lost or lost or self._ignored_option(marked, whole, options)
        gaps = [found.span() for found in ANY_MARK.finditer(text)]
        ends, removed = [stop for _, stop in gaps], [0, *accumulate(stop - start for start, stop in gaps)]

        def unmarked(at: int) -> int:
            return at - removed[bisect_right(ends, at)]

        return Rendered(
            ANY_MARK.sub("", text),
            [(unmarked(spans[at][0]), unmarked(spans[at][1])) for at in chat.scored],
            unmarked(len(prompt)),
            frozenset(unmarked(start) - 1 for start, stop in gaps if text[start:stop] == QUOTE),
            lost,
            dropped,
        )

    def _marked_chat(self, messages: list[Turn], options: dict[str, Any]) -> tuple[list[Turn], str]:
        text = self.template.apply(messages, options)
        for place in (_at_the_ends, _inside):  # A template may look at how a message starts or ends.
            marked = [_marked(messages, index, place) for index in range(len(messages))]
            if MARK.sub("", whole := self.template.apply(marked, options)) == text:
                return marked, whole
        raise ValueError("it rewrites the other messages, so the answers cannot be told from them")

    def _last_answer(self, prompt: str, whole: str, turn: Turn) -> str:
        """Returns what must follow generation's prompt, which may open or close a reasoning that `whole` lacks."""
        answer = whole[_start(prompt, whole, _marks_in(whole)) :]
        header = MARK.split(prompt)[-1]
        if whole.startswith(prompt) and not reasoning_of(turn) and OPENS not in header:
            return answer
        if not (form := self.template.reasoning):
            return answer
        tag = LAST_TAG.match(form.opening)
        is_open = bool(tag and header.rstrip().endswith(form.opening[tag.start(1) :].rstrip()))
        if form.key is None and (reasoning := reasoning_of(turn)) and CLOSES not in header:
            empty = EMPTY_REASONING.match(answer)
            return ("" if is_open else form.opening) + reasoning + form.closing + answer[empty.end() if empty else 0 :]
        if is_open and CLOSES in form.closing and CLOSES not in answer:
            return form.closing + answer
        return answer

    def _earlier_spans(self, marked: list[Turn], prompt: str, marks: Marks, options: dict[str, Any]) -> dict[int, Span]:
        apply, contexts = self.template.apply, dict(_contexts(marked[:-1]))
        starts = {
            at: _start(self._in_context(marked, at, context, options), prompt, marks)
            if at
            else self._first_start(marked[:-1], prompt, options)
            for at, context in contexts.items()
        }
        others = (start for at, spans in marks.items() if at not in starts for start, _ in spans)
        edges, ending = sorted([*starts.values(), *others, len(prompt)]), self.template.written_ending
        spans = {}
        for at, start in starts.items():
            limit = edges[min(bisect_right(edges, start), len(edges) - 1)]
            stop = self._end(prompt, start, limit)
            if not stop and ending and (found := prompt.rfind(ending, start, limit)) >= 0:
                stop = found + len(ending)
            spans[at] = (
                start,
                stop or min(_agreement(apply([*contexts[at], marked[at]], options), prompt, marks), limit),
            )
        return spans

    def _in_context(self, marked: list[Turn], index: int, context: list[Turn], options: dict[str, Any]) -> str:
        """Returns a prompt that ends as the one for this answer does."""
        with suppress(*FAULTS):
            return self.template.apply(context, options, prompt=True)
        return self.template.apply(marked[:index], options, prompt=True)

    def _first_start(self, marked: list[Turn], text: str, options: dict[str, Any]) -> int:
        """A template renders no prompt for an empty chat, so this compares chats that open with other answers."""
        others = ([{"role": "assistant", "content": word}, *marked[1:]] for word in ("a", "b"))
        return min(in_common(self.template.apply(other, options), text) for other in others)

    def _end(self, text: str, start: int, limit: int) -> int | None:
        endings = self.template.endings
        return max((at + len(each) for each in endings if (at := text.rfind(each, start, limit)) >= 0), default=None)

    def _omissions(self, chat: Chat, answers: dict[int, str], marks: Marks) -> tuple[str, int]:
        """Returns the first thing that the template loses, and the count of earlier reasonings that it drops."""
        lost, dropped = [], 0
        for at, turn in enumerate(chat.messages):
            if turn["role"] != "assistant":
                if turn["content"].strip() and at not in marks:
                    lost.append(f"message {at + 1}, of the role {turn['role']}")
                continue
            missing = left_out(turn, MARK.sub("", answers[at]))
            if at < len(chat.messages) - 1:
                # Some templates treat the words beside a call as its reasoning.
                beside = turn.get("tool_calls") and self.template.shows_words_beside_a_call
                reasoning = {"the reasoning", *(["the text"] if beside else [])}
                dropped += bool(reasoning & set(missing))
                missing = [part for part in missing if part not in reasoning]
            lost += [f"{part} in message {at + 1}" for part in missing]
        return f"the chat template leaves out {lost[0]}" if lost else "", dropped

    def _ignored_option(self, marked: list[Turn], whole: str, options: dict[str, Any]) -> str:
        """Tools and documents are lost if the template shows none, unless a message before the first answer does."""
        for name in filter(options.get, ("tools", "documents")):
            with suppress(*FAULTS):
                if self.template.apply(marked, {k: v for k, v in options.items() if k != name}) == whole:
                    roles = [turn["role"] for turn in marked]
                    given = "".join(turn["content"] for turn in marked[: roles.index("assistant")])
                    if not all(contains(given, words) for each in options[name] for words in _telling(each)):
                        return f"the chat template leaves out its {name}"
        for name in (name for name in MESSAGE_FIELDS if any(turn.get(name) for turn in marked)):
            without = [{key: value for key, value in turn.items() if key != name} for turn in marked]
            with suppress(*FAULTS):
                if self.template.apply(without, options) == whole:
                    return f"the chat template leaves out a message's {name}"
        return ""


def _telling(entry: Any) -> list[str]:
    """Returns the words that show a tool or a document to be in a text."""
    if not isinstance(entry, dict):
        return [str(entry)]
    fields = entry.get("function", entry)
    return [str(fields[key]) for key in ("name", "description", "text", "contents") if fields.get(key)] or [str(entry)]


def _contexts(messages: list[Turn]) -> Iterator[tuple[int, list[Turn]]]:
    """Yields each answer's place with the few messages that decide how its prompt ends, so the work stays linear."""
    system = [turn for turn in messages[:1] if turn["role"] == "system"]
    question: list[Turn] = []
    since, calling = len(system), None  # These are where the latest run of other messages starts, and its call.
    for at, turn in enumerate(messages):
        follows_an_answer = at > 0 and messages[at - 1]["role"] == "assistant"
        if turn["role"] == "assistant" and follows_an_answer and MARK.search(messages[at - 1]["content"]):
            yield at, [*system, *question, messages[at - 1]]
        elif turn["role"] == "assistant":
            yield at, [*system, *(messages[since:at] if calling is None else [*question, *messages[calling:at]])]
        elif follows_an_answer:
            since, calling = at, None if turn["role"] == "user" else at - 1
        if turn["role"] == "user":
            question = [turn]


def _marks_in(text: str) -> Marks:
    marks: Marks = {}
    for found in MARK.finditer(text):
        marks.setdefault(int(found[1]), []).append(found.span())
    return marks


def _start(prompt: str, text: str, marks: Marks) -> int:
    """Returns where the answer to this prompt starts in the text."""
    start = _agreement(prompt, text, marks)
    # A prompt that opens <think> also agrees with the start of </think>, or of <tool_call>.
    tag = text.rfind("<", max(start - 32, 0), start)
    return tag if tag >= 0 and (found := TAG.match(text, tag)) and found.end() > start else start


def _agreement(part: str, whole: str, marks: Marks) -> int:
    """Returns how far into `whole` the two agree, from the last mark that both have."""
    here, there = 0, 0
    for found in MARK.finditer(part):
        if found[2] == "b" and int(found[1]) in marks:
            here, there = found.end(), marks[int(found[1])][-1][1]
    return there + in_common(part[here:], whole[there : there + len(part) - here])


def _at_the_ends(content: str) -> Span:
    start = len(content) - len(content.lstrip())
    return start, start + len(content.strip())


def _inside(content: str) -> Span:
    start, stop = _at_the_ends(content)
    spaces = [start + found.start() for found in re.finditer(r"\s", content[start:stop])] or [(start + stop) // 2]
    return spaces[0], spaces[-1]


def _marked(messages: list[Turn], index: int, place: Callable[[str], Span]) -> Turn:
    """Puts marks at both ends of a message. An answer gets one only at its end, and only if another answer follows."""
    turn, content = messages[index], messages[index]["content"]
    if content.strip() and [each["role"] for each in messages[index : index + 2]] == ["assistant"] * 2:
        stop = place(content)[1]
        return turn | {"content": f"{content[:stop]}Zq7x{index}bx7qZ{content[stop:]}"}
    if turn["role"] == "assistant" or (place is _inside and not content.strip()):
        return turn
    start, stop = place(content)
    return turn | {"content": f"{content[:start]}Zq7x{index}ax7qZ{content[start:stop]}Zq7x{index}bx7qZ{content[stop:]}"}


def _with_arguments_as_text(turn: Turn) -> Turn:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn
