"""Probes a chat template with small chats, to learn how its turns begin and end, and where it puts reasoning."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import product, takewhile
from typing import Any

from jinja2 import TemplateError

from trainer.data.chat.forms import REASONING, Turn

TODAY = datetime(2026, 1, 1)  # For templates that print the date. A run's ids must not change overnight.
FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
OPENS, CLOSES = "<think>", "</think>"
RESULT_TAGS = "<tool_response>", "</tool_response>"
# Templates turn reasoning on with one of these options.
THINKING: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"thinking": True})
# A token of one of these names begins or ends a turn or a text, even if the template does not write it in a plain chat.
BOUNDARY = re.compile(
    r"(?i)\W+(system|developer|user|assistant|tool|observation|im_(start|end|sep)|eo[mst](_id)?|bos"
    r"|(begin|start|end)\W?_?of\W?_?(text|turn|sentence|prompt))\W+"
)
WITHIN_A_TURN = re.compile(r"(?i)think|thought|reason|channel|tool|function")
ASKED, SAID, THOUGHT, CALLED = "Zq7xQ", "Zq7xA", "Zq7xT", "Zq7xF"
USER, ANSWER = {"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": CALLED, "arguments": {}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": CALLED, "tool_call_id": "abcdefghi", "content": SAID}


@dataclass(frozen=True)
class ReasoningForm:
    """Describes how a template renders the reasoning of a last answer."""

    key: str | None  # The message's field. "content" means between OPENS and CLOSES, and None that we must write it.
    options: dict[str, Any]  # With these, generation's prompt lets the model reason.
    opening: str = f"{OPENS}\n"  # Only its last tag counts.
    closing: str = f"\n{CLOSES}\n\n"


def inline(reasoning: str, answer: str) -> str:
    return f"{OPENS}\n{reasoning}\n{CLOSES}\n\n{answer}"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._takes_parts = tokenizer, False
        self._special = set(tokenizer.get_added_vocab()) | set(tokenizer.all_special_tokens)
        self._takes_parts = SAID not in self._shown([USER, ANSWER])  # Templates for images loop over the content.
        self._find_endings()

    def apply(self, messages: list[Turn], options: dict[str, Any], prompt: bool = False) -> str:
        if self._takes_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        template = _dated(self._tokenizer.get_chat_template(None, options.get("tools")))
        fixed = {"tokenize": False, "add_generation_prompt": prompt, "chat_template": template}
        return str(self._tokenizer.apply_chat_template(messages, **(options | fixed)))

    def _shown(self, messages: list[Turn], options: dict[str, Any] | None = None, prompt: bool = False) -> str:
        """Renders a probe, and returns an empty string if the template refuses it."""
        with suppress(*FAULTS):
            return self.apply(messages, options or {}, prompt)
        return ""

    @property
    def stop_ids(self) -> list[int]:
        """These tokens end a whole answer. One that also ends a part of an answer, such as its reasoning, does not."""
        parts = self._shown([USER, CALLING | ANSWER]).partition(SAID)[2].rpartition(CALLED)[0]
        parts += self.reasoning.closing if self.reasoning else ""
        whole = [ending for ending in self.endings if ending not in parts] or [self.unwritten]
        return sorted({ids[-1] for each in whole if (ids := self._tokenizer.encode(each, add_special_tokens=False))})

    @cached_property
    def boundary_tokens(self) -> list[str]:
        """These tokens begin or end a turn or a text."""
        chat = [{"role": "system", "content": "a"}, USER, ANSWER, USER]
        plain = self._shown(chat, prompt=True) + self._shown(chat[1:], prompt=True) + self._shown(chat[1:3])
        named = {getattr(self._tokenizer, f"{kind}_token") for kind in ("bos", "eos", "pad")}
        # Some vocabularies have these two as HTML's tags, which are no special tokens.
        named |= {"<s>", "</s>"} & {str(t) for t in self._tokenizer.added_tokens_decoder.values() if t.special}
        return sorted(
            token
            for token in self._special
            if token[1:].strip()
            and (
                token in named
                or BOUNDARY.fullmatch(token)
                or any(token == ending.strip() for ending in self.endings)
                or (token[0] in "<[" and token in plain and not WITHIN_A_TURN.search(token))
            )
        )

    @cached_property
    def reasoning(self) -> ReasoningForm | None:
        """It is None if neither the template nor the tokenizer has a place for reasoning."""
        source = self._tokenizer.get_chat_template()
        thinks = CLOSES in source or OPENS in source or CLOSES in self._special
        forms = dict.fromkeys(REASONING, THOUGHT) | ({"content": inline(THOUGHT, SAID)} if thinks else {})
        for (key, value), options in product(forms.items(), THINKING):
            prompt = self._shown([USER], options, True).rpartition(ASKED)[2].rstrip()
            before, found, after = self._shown([USER, ANSWER | {key: value}], options).partition(THOUGHT)
            opening = before.rpartition(ASKED)[2]
            follows = opening.startswith(prompt) and CLOSES not in opening and opening.count(OPENS) <= 1
            if found and SAID in after and follows:
                return ReasoningForm(key, options, opening, after.partition(SAID)[0])
        prompts = [(self._shown([USER], options, True).rpartition(ASKED)[2], options) for options in THINKING]
        free = [options for prompt, options in prompts if CLOSES not in prompt]
        return ReasoningForm(None, free[0]) if thinks and free else None

    @cached_property
    def shows_words_beside_a_call(self) -> bool:
        return SAID in self._shown([USER, CALLING | ANSWER])

    @cached_property
    def takes_system(self) -> bool:
        return bool(self._shown([{"role": "system", "content": "a"}, USER, ANSWER]))

    @cached_property
    def wraps_results(self) -> bool:
        """Says whether it puts a tool's result between the tags that Hermes' data has already."""
        return RESULT_TAGS[0] in self._shown([USER, CALLING, RESULT]).partition(CALLED)[2]

    def is_rendered(self, prompt: str) -> bool:
        """Says whether a prompt has been through this template already. One that only quotes its tokens has not."""
        first, header = self._headers
        text = prompt.removeprefix(self._tokenizer.bos_token or "").lstrip()
        return bool(header) and header in text and text.startswith(first)

    @cached_property
    def _headers(self) -> tuple[tuple[str, ...], str]:
        """These are the ways in which a rendered chat starts, and the text between a question and its answer."""
        prompt, history = self._shown([USER], {}, True), self._shown([USER, ANSWER, USER])
        after = [text.partition(ASKED)[2] for text in (prompt, history)]
        header = after[0][: in_common(*after)].removesuffix("<").split(OPENS)[0].strip()
        texts = prompt, self._shown([{"role": "system", "content": ASKED}, USER], {}, True)
        starts = [text.removeprefix(self._tokenizer.bos_token or "").partition(ASKED)[0].split() for text in texts]
        return (*(words[0] for words in starts if words), *self.boundary_tokens), header

    def _find_endings(self) -> None:
        """Finds what ends an answer, as small chats show, and what to add where the template writes nothing."""
        try:
            parts = self.apply([USER, ANSWER, USER, ANSWER], {}).split(SAID)
        except FAULTS as error:
            raise ValueError(f"the chat template cannot render a simple chat: {error}") from error
        if len(parts) != 3:
            raise ValueError("the chat template does not render each of the assistant's answers once")
        between, last = self._leading(parts[1]), self._leading(parts[2])
        only_closes = "".join(last) == parts[2].rstrip()  # Some write the next header, asked or not.
        shared = last[: in_common(between, last)] if only_closes else []
        endings = {"".join(tokens).rstrip() for tokens in ([shared] if shared else [between[:1], last[:1]])}
        self.unwritten: str = ("" if last else "".join(between[:1])) or self._tokenizer.eos_token or ""
        self.last_ending, self.after_a_call = "".join(shared or last[:1]).rstrip() or self.unwritten, self.unwritten
        called = self._shown([USER, CALLING]).rstrip()
        if CALLED in called and not any(ending and ending in called.rpartition(CALLED)[2] for ending in endings):
            if last:
                endings.add(next((token for token in self._special if called.endswith(token)), ""))
            else:
                endings.add(after := "".join(self._leading(self._shown([USER, CALLING, RESULT])[len(called) :])[:1]))
                self.after_a_call = after or self.unwritten
        self.endings = endings - {""}
        self.written_ending = parts[1][: in_common(parts[1], parts[2])].strip()  # It need not be a token.

    def _leading(self, text: str) -> list[str]:
        """Returns the special tokens that it starts with, each with the white space before it."""
        known = "|".join(map(re.escape, sorted(filter(str.strip, self._special), key=len, reverse=True)))
        pieces = re.findall(rf"\s*(?:{known})|.", text, re.DOTALL)
        return list(takewhile(lambda piece: piece.strip() in self._special, pieces))


@cache
def _dated(template: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: json.dumps(TODAY.strftime(call[2])), template)


def in_common(one: Sequence[str], other: Sequence[str]) -> int:
    """Returns the length of their common start."""
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))
