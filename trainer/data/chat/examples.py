"""Tokenizes a chat, and marks the tokens that the loss is computed on."""

import json
import re
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from trainer.data.chat.forms import Chat
from trainer.data.chat.pairs import Pair
from trainer.data.chat.rendering import Rendered, Renderer
from trainer.data.chat.template import Template
from trainer.data.packing import SCORED, joined_pair, words_of
from trainer.data.text import Encoder

NO_TEMPLATE = "the tokenizer has no chat template. Give one with --chat-template, or a tokenizer with --tokenizer"
RENAMED = "\ufdd0"  # Unicode keeps it for a program's own use.
ANCHORS = ("\0", "\n", "|", "a")  # A text is encoded after one of these, so that it gets no space as a first word does.
TAIL_TOKENS = 3


class ChatEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(Template(self._encoder.tokenizer))

    def words(self, chat: Chat) -> tuple[np.ndarray, Rendered]:
        """Returns the chat's ids with packing.py's flags, and its rendering. It raises ValueError for a bad chat."""
        encoder = self._encoder
        if not chat.scored:
            return words_of(np.zeros(1, "<u4"), np.zeros(1, bool)), Rendered("", [])  # It is only counted.
        if encoder.tokenizer.chat_template and not chat.is_plain:
            rendered = self._renderer.render(chat)
            ids, scored = self._scored(rendered)
            whole = opened = encoder.opened(ids) if rendered.joined else ids
        elif chat.is_bare:
            prompt, completion = (turn["content"] for turn in chat.messages)
            text = prompt + completion
            ids, scored = self._scored(rendered := Rendered(text, [(len(prompt), len(text))], len(prompt)))
            whole = encoder.ended(opened := encoder.opened(ids))
        else:
            raise ValueError(NO_TEMPLATE)
        ends = np.zeros(len(opened) - len(ids), bool), scored, np.ones(len(whole) - len(opened), bool)
        return words_of(whole, np.concatenate(ends)), rendered

    def pair_words(self, pair: Pair) -> tuple[np.ndarray, str]:
        """Returns a pair as one example, and what it loses. As in TRL, an answer is scored to the template's end."""
        (chosen, first), (rejected, second) = self.words(pair.chosen), self.words(pair.rejected)
        for words in (chosen, rejected):
            if len(scored := np.flatnonzero(words & SCORED)):
                words[scored[-1] :] |= SCORED
        return joined_pair(chosen, rejected), pair.lost or first.lost or second.lost

    def _scored(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and for each whether any of its characters lies in a scored span."""
        text, encoder, spans = rendered.text, self._encoder, np.array(rendered.spans)
        text.encode()
        if not encoder.tokenizer.is_fast:
            edges = sorted({0, *chain(*rendered.spans), *(at + 1 for at in rendered.quoted), len(text)})
            parts = [encoder.ids(text[start:stop]) for start, stop in pairwise(edges)]
            ids, places = np.concatenate(parts), np.repeat(list(pairwise(edges)), list(map(len, parts)), 0)
        else:
            if rendered.quoted:
                encoder, text = self._quoting_encoder, self._renamed(rendered)
            ids, places = _located(encoder, text, rendered.prompt_length)
        following = np.minimum(np.searchsorted(spans[:, 1], places[:, 0], "right"), len(spans) - 1)
        return ids, (places[:, 1] > spans[following, 0]) & (places[:, 0] < spans[following, 1])

    def _renamed(self, rendered: Rendered) -> str:
        def spelling(found: re.Match[str]) -> str:
            return found[0] if found.start() in rendered.quoted else RENAMED + found[0][1:]

        return self._renderer.boundary.sub(spelling, rendered.text)

    @cached_property
    def _quoting_encoder(self) -> Encoder:
        """This encoder has its boundary tokens respelled at the same length, so it reads the usual ones as text."""
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        names = {token: RENAMED + token[1:] for token in self._renderer.template.boundary_tokens}
        spec: dict[str, Any] = json.loads(self._encoder.tokenizer.backend_tokenizer.to_str())
        model = spec["model"]
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(token, token): index for token, index in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
        core = Tokenizer.from_str(json.dumps(spec | {"post_processor": None, "truncation": None, "padding": None}))
        return Encoder(PreTrainedTokenizerFast(tokenizer_object=core), self._encoder.eos)


def _located(encoder: Encoder, text: str, prompt_length: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Generation tokenizes the prompt alone, so no token may join its end to the answer's start."""
    ids, places = encoder.located(text)
    if not prompt_length or prompt_length == len(text):
        return ids, places
    count = int(np.count_nonzero(places[:, 0] < prompt_length))
    if count and places[count - 1, 1] <= prompt_length:
        tail = text[places[max(count - TAIL_TOKENS, 0), 0] : prompt_length]
        if encoder.recurring(tail)[-1:] == [ids[count - 1]]:
            return ids, places
    prompt_ids, prompt_places = encoder.located(text[:prompt_length])
    for anchor in (*ANCHORS, ""):
        known, (ids, places) = encoder.plain(anchor), encoder.located(anchor + text[prompt_length:])
        if ids[: len(known)].tolist() == known and (places[: len(known), 1] <= len(anchor)).all():
            break
    places = np.maximum(places[len(known) :] - len(anchor), 0) + prompt_length
    return np.append(prompt_ids, ids[len(known) :]), np.concatenate([prompt_places, places])
