"""What a run says of its data before the first step."""

from itertools import groupby
from typing import Any

import numpy as np

from trainer.data.corpus import Corpus
from trainer.run.data import RunData

SHOWN_CHARS = 300  # Of each part of the example.


def describe_data(data: RunData, tokenizer: Any) -> str:
    if not (data.training and data.order):
        return ""
    lines = [f"{_counts(data.training)} An epoch is {data.order.steps_in_epoch:,} steps."]
    if data.held_out:
        lines.append(f"Held out: {_counts(data.held_out)}")
    if data.training.chats and (batches := data.batches()):
        rows = batches.read(0, rows=1)
        assert rows.padding is not None and rows.scored is not None
        starts = np.flatnonzero(() if rows.positions is None else rows.positions[0] == 0)[1:]
        length = next(iter(starts), np.count_nonzero(~rows.padding[0]))
        if not data.training.packed:
            lines.append(
                "This model cannot keep packed chats apart, so each has a row, and --global-batch counts chats."
            )
        lines.append("An example, in which only what is between [[ and ]] is scored:")
        example = _marked(rows.ids[0, :length].tolist(), rows.scored[0, :length].tolist(), tokenizer)
        lines += [f"  | {line}" for line in example.split("\n")]
    return "\n".join(lines)


def _counts(corpus: Corpus) -> str:
    if not (chats := corpus.chats):
        return f"{len(corpus.span):,} tokens."
    return (
        f"{chats.examples:,} chats, with {chats.scored:,} scored tokens of {chats.tokens:,}, in rows that are "
        f"{chats.tokens / len(corpus.span):.1%} full. {chats.cut:,} were cut at the row's length, and "
        f"{chats.without_labels:,} more have no label and are left out."
    )


def _marked(ids: list[int], scored: list[bool], tokenizer: Any) -> str:
    parts = []
    for is_scored, tokens in groupby(zip(ids, scored, strict=True), lambda pair: pair[1]):
        if len(text := tokenizer.decode([token for token, _ in tokens])) > SHOWN_CHARS:
            text = f"{text[: SHOWN_CHARS // 2]} ... {text[-SHOWN_CHARS // 2 :]}"
        parts.append(f"[[{text}]]" if is_scored else text)
    shown = "".join(parts if len(parts) <= 12 else [*parts[:12], " ..."]).rstrip("\n")
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in shown)
