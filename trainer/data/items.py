"""Tells from a row's columns what it is: a document, a chat, a pair, or token ids with or without labels."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from trainer.data.chat import forms as chats
from trainer.data.chat.forms import LISTS, MEDIA, Chat, chat_of, is_chat, lowered, parsed, weighs_nothing
from trainer.data.chat.pairs import PAIR_COLUMNS, Pair, pair_of
from trainer.data.packing import ID_BITS, IGNORED, words_of
from trainer.data.reading.rows import Row, matches

MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")  # A token with a 0 is not scored.
COLUMNS = (*chats.COLUMNS, "input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *MASKS, *MEDIA)
COLUMNS += PAIR_COLUMNS


@dataclass(frozen=True)
class Document:
    text: str
    lost: str = ""  # What the row has besides, which cannot be trained.


@dataclass(frozen=True)
class Tokenized:
    parts: list[np.ndarray]  # These are a row's documents as ids, or its examples as packing.py's words.
    labelled: bool
    lost: str = ""


Content = Document | Chat | Pair | Tokenized


class NoColumn(ValueError):
    pass


def content_of(row: Row, column: str, data_format: str | None, has_template: bool) -> Content | None:
    """Returns None for a document that is empty or weighs nothing, and raises ValueError with what is wrong."""
    content = pair_of(row) if data_format == "pairs" else _content(row, column, data_format, has_template)
    if not isinstance(content, Chat) and weighs_nothing(row):
        return None
    if media := next((name for name in row if name.lower() in MEDIA and _has_any(row[name])), None):
        lost = f"its column {media!r} is not empty, and only text is trained"
        if not content:
            raise ValueError(lost)
        return replace(content, lost=lost)
    return content


def _has_any(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_any, value.values() if isinstance(value, dict) else value))
    return value == value and bool(value) and value not in ("[]", "null")  # NaN is not equal to itself.


def _content(row: Row, column: str, data_format: str | None, has_template: bool) -> Content | None:
    if len(found := matches(column, list(row))) > 1:
        raise ValueError(f"it has {len(found)} columns called {column!r}. Rename all but one")
    value, chosen = row[found[0]] if found else None, column != "text"
    if chosen and not found:
        raise NoColumn(f"has no column {column!r}. Its columns are {list(row)!s:.300}")
    if (not data_format and not chosen and matches("input_ids", list(row))) or column == "input_ids":
        tokenized = _tokenized(lowered(row))
        # Ids may be another tokenizer's, so where they say no more than the text does, that is read.
        if tokenized and (tokenized.labelled or chosen or not (value or is_chat(row))):
            return tokenized
    listed = isinstance(value, list) and value and isinstance(value[0], dict)
    answers = column.lower() == "chosen" and any(name.lower() in chats.QUESTIONS and row[name] for name in row)
    if data_format != "text" and (listed or answers):
        unchosen = (*LISTS, *chats.PREFERENCES, *chats.ANSWERS, found[0].lower())
        messages = value if listed else [{"role": "assistant", "content": value}]
        return chat_of({name: row[name] for name in row if name.lower() not in unchosen} | {"messages": messages})
    if data_format != "text" and is_chat(row) and (data_format or not chosen):
        chat = chat_of(row)
        if data_format or not isinstance(value, str) or not _is_only_text(chat, value, has_template):
            return chat
    if not found or data_format == "chat":
        raise NoColumn(
            f"has no column {column!r}, and is no chat. Its columns are {list(row)!s:.300}. Name the text's with "
            "--text-column. A chat has messages, conversations, instruction and output, or prompt and completion"
        )
    if not isinstance(value, str | None):
        raise ValueError(f"{column} is {value!r:.60}, which is not text")
    if not value or value.isspace():
        return None
    given = (name for name in row if name.lower() in chats.ANSWERS and isinstance(row[name], str))
    apart = not (chosen or data_format) and next((name for name in given if row[name].strip() not in value), None)
    return Document(value, f"its {apart} is not in its text. Call the text's column prompt" if apart else "")


def _is_only_text(chat: Chat, text: str, has_template: bool) -> bool:
    """With no template, a text that has all of a chat's messages is the only rendering that there is."""
    if not chat.messages:
        return bool(text.strip())
    parts = (part.strip() for turn in chat.messages for part in turn["content"].split("\n\n"))
    return not (has_template or chat.is_bare) and all(part in text for part in parts)


def _tokenized(row: Row) -> Tokenized | None:
    if row.get("input_ids") in (None, ""):
        return None
    ids = _numbers(row, "input_ids")
    given = {
        name: _numbers(row, name) for name in ("labels", "attention_mask", "position_ids", *MASKS) if _listed(row, name)
    }
    if name := next((name for name, values in given.items() if len(values) != len(ids)), None):
        raise ValueError(f"it has {len(ids)} input_ids and {len(given[name])} {name}")
    kept, scored = given.get("attention_mask", np.ones_like(ids)) != 0, np.ones(len(ids), bool)
    if len(ids[kept]) and not 0 <= ids[kept].min() <= ids[kept].max() <= ID_BITS:
        raise ValueError(f"its input_ids go from {ids[kept].min()} to {ids[kept].max()}, and no token has such an id")
    if "labels" in given:
        scored = given["labels"] != IGNORED
        if len(odd := np.flatnonzero(scored & kept & (given["labels"] != ids))):
            raise ValueError(
                f"its label at {odd[0]} is {given['labels'][odd[0]]}, and the token there is {ids[odd[0]]}. "
                f"A label must be its own token, with no shift, or {IGNORED}"
            )
    for name in given.keys() & set(MASKS):
        scored &= given[name] != 0
    starts = np.zeros(len(ids) + 1, bool)
    if "position_ids" in given:
        starts[1:-1] = np.diff(given["position_ids"]) < 1
    if _listed(row, "seq_lengths"):
        starts[[min(end, len(ids)) for end in accumulate(_numbers(row, "seq_lengths").tolist())]] = True
    edges, labelled = np.flatnonzero(starts[:-1][kept]), bool(given.keys() & {"labels", *MASKS})
    parts = zip(np.split(ids[kept].astype("<u4"), edges), np.split(scored[kept], edges), strict=True)
    return Tokenized([words_of(*part) if labelled else part[0] for part in parts if len(part[0])], labelled)


def _listed(row: Row, name: str) -> bool:
    """A single label is a row's class, and says nothing of its tokens."""
    value = row.get(name)
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _numbers(row: Row, name: str) -> np.ndarray:
    listed = parsed(row[name], name, list)
    if len(listed) == 1 and isinstance(listed[0], list):  # A tokenizer that returns tensors makes a batch of one.
        listed = listed[0]
    values = np.array(listed) if not any(isinstance(each, list) for each in listed[:1]) else np.array(None)
    if values.dtype.kind not in "iubf" or (values != values.astype(np.int64)).any():
        raise ValueError(f"{name} is {listed!r:.60}, which is not a list of whole numbers")
    return values.astype(np.int64)
