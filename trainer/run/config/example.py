"""Describes a run's data to the user before the first step."""

from itertools import groupby
from typing import Any

import numpy as np

from trainer.data.batches import Batches
from trainer.data.corpus import Corpus
from trainer.data.documents import DocumentOrder
from trainer.run.config.data import RunData
from trainer.run.config.settings import Settings
from trainer.units import counted

SHOWN_CHARS = 300  # Each part of the example is shortened to this.
SHOWN_FILES = 5
FATES = {"cut": "cut", "drop": "left out", "split": "split"}


def describe_data(data: RunData, tokenizer: Any, settings: Settings) -> str:
    if not (data.training and data.order):
        return ""
    order, tokens = data.order, len(data.training.span)
    in_order = tokens if isinstance(order, DocumentOrder) else min(tokens, order.rows * order.seq_len)
    epoch = f"An epoch is {counted(order.steps_in(1), 'step')}."
    if data.training.chats:
        lines = [f"{_chats(data.training, settings)} {epoch}"]
    else:
        lines = [f"{tokens:,} tokens came in, and {in_order:,} train. {epoch}"]
    if isinstance(order, DocumentOrder):
        lines.append(f"That is {order.words}.")
    lines += _rows(data.training, settings)
    if files := data.passed_over:
        more = f" and {len(files) - SHOWN_FILES:,} more" if files[SHOWN_FILES:] else ""
        lines.append(f"Not read as data: {', '.join(_printable(f.name) for f in files[:SHOWN_FILES])}{more}.")
    if held_out := data.held_out:
        lines.append(f"Held out: {_chats(held_out, settings) if held_out.chats else f'{len(held_out.span):,} tokens.'}")
        lines += _rows(held_out, settings)
    if data.shared_tokens:
        fate = "It has no others, so its loss is not held out" if data.none_held_out else "They have left it"
        lines.append(f"{data.shared_tokens:,} tokens of the held-out set are in the training data too. {fate}.")
    if data.batches_change:
        lines.append(
            "The run's batches change from here on: this release reads the data more correctly than the one that "
            "saved it, or the data has changed. The run keeps its step and its optimizer."
        )
    if data.training.chats and tokenizer is not None and (batches := data.batches()):
        rows = batches.read(0, rows=1) if isinstance(batches, Batches) else batches.read(0)
        assert rows.scored is not None
        starts = np.flatnonzero(() if rows.positions is None else rows.positions[0] == 0)[1:]
        length = next(iter(starts), rows.ids.shape[1] if rows.padding is None else np.count_nonzero(~rows.padding[0]))
        if not data.training.packed:
            lines.append("For this model each chat has a row of its own, so --global-batch counts chats.")
        lines.append("An example, in which only what is between [[ and ]] is scored:")
        example = _marked(rows.ids[0, :length].tolist(), rows.scored[0, :length].tolist(), tokenizer)
        lines += [f"  | {line}" for line in example.split("\n")]
    return "\n".join(lines)


def _chats(corpus: Corpus, settings: Settings) -> str:
    chats = corpus.chats
    assert chats
    words = (
        f"{chats.given_tokens:,} tokens came in. {counted(chats.examples, 'chat')}, with {chats.scored:,} scored "
        f"tokens of {chats.tokens:,}"
    )
    words += "." if corpus.packed == "no rows" else f", in rows that are {chats.tokens / len(corpus.span):.1%} full."
    if chats.overlong:
        words += (
            f" Too long, and {FATES[settings.overlong or 'cut']}: {counted(chats.overlong, 'chat')}, which loses "
            f"{1 - chats.scored / chats.given_scored:.1%} of the scored tokens."
        )
    return words + (
        f" With no answer to score: {counted(chats.without_labels, 'row')}." if chats.without_labels else ""
    )


def _rows(corpus: Corpus, settings: Settings) -> list[str]:
    counts, lines = corpus.rows, []
    kept = counts["incomplete"] if settings.unusable == "keep" else 0
    if left_out := counts["unreadable"] + counts["incomplete"] - kept:
        lines.append(f"--unusable {settings.unusable} leaves out {left_out:,} of {counted(counts['rows'], 'row')}.")
    if kept:
        lines.append(f"--unusable keep takes {kept:,} of {counted(counts['rows'], 'row')} only in part.")
    if dropped := counts["with_dropped_reasoning"]:
        lines.append(f"The template drops the reasoning of {counted(dropped, 'earlier answer')}, as in generation.")
    return lines


def _marked(ids: list[int], scored: list[bool], tokenizer: Any) -> str:
    parts = []
    for is_scored, tokens in groupby(zip(ids, scored, strict=True), lambda pair: pair[1]):
        if len(text := tokenizer.decode([token for token, _ in tokens])) > SHOWN_CHARS:
            text = f"{text[: SHOWN_CHARS // 2]} ... {text[-SHOWN_CHARS // 2 :]}"
        parts.append(f"[[{text}]]" if is_scored else text)
    return _printable("".join(parts if len(parts) <= 12 else [*parts[:12], " ..."]).rstrip("\n"))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
