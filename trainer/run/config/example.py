"""Describes a run's data to the user before the first step."""

from itertools import groupby
from typing import Any

import numpy as np

from trainer.data.batches import Batches
from trainer.data.corpus import Corpus
from trainer.data.documents import DocumentOrder
from trainer.data.mix import Mix
from trainer.data.order import Order
from trainer.run.config.data import RunData
from trainer.run.config.settings import Settings
from trainer.units import counted

SHOWN_CHARS = 300  # Each part of the example is shortened to this.
SHOWN_FILES, SURVEYED_STEPS = 5, 256
FATES = {"cut": "cut", "drop": "left out", "split": "split"}


def describe_data(data: RunData, tokenizer: Any, settings: Settings) -> str:
    if not (data.training and data.order):
        return ""
    order, noun = data.order, "pair" if data.pairs else "chat"
    tokens = sum(each.tokens for each in data.mix.sources) if data.mix else len(data.training.span)
    in_order = tokens if isinstance(order, DocumentOrder) or data.mix else min(tokens, order.rows * order.seq_len)
    epoch = "" if data.mix else f" An epoch is {counted(order.steps_in(1), 'step')}."
    if data.training.chats:
        lines = [_chats(data.training, settings, noun) + epoch]
    else:
        lines = [f"{tokens:,} tokens came in, and {in_order:,} train.{epoch}"]
    lines += _mix(data.mix, order, settings.steps) if data.mix else []
    if isinstance(order, DocumentOrder):
        lines.append(f"That is {order.words.replace('document', 'pair') if data.pairs else order.words}.")
    lines += _rows(data.training, settings)
    if files := data.passed_over:
        more = f" and {len(files) - SHOWN_FILES:,} more" if files[SHOWN_FILES:] else ""
        lines.append(f"Not read as data: {', '.join(_printable(f.name) for f in files[:SHOWN_FILES])}{more}.")
    for name, held_out, _, shared_tokens, is_trained_on in data.held_out:
        contents = _chats(held_out, settings, noun) if held_out.chats else f"{len(held_out.span):,} tokens."
        lines.append(f"Held out{f' as {_printable(name)}' if data.held_out[1:] else ''}: {contents}")
        lines += _rows(held_out, settings)
        if shared_tokens:
            fate = "It has no others, so its loss is not held out" if is_trained_on else "They have left it"
            lines.append(f"{shared_tokens:,} tokens of the held-out set are in the training data too. {fate}.")
    if data.batches_change:
        lines.append(
            "The run's batches change from here on: this release reads the data more correctly than the one that "
            "saved it, or the data has changed. The run keeps its step and its optimizer."
        )
    if data.training.chats and tokenizer is not None and (batches := data.batches()):
        rows = batches.read(0, rows=1) if isinstance(batches, Batches) else batches.read(0)
        assert rows.scored is not None
        starts = np.flatnonzero(() if rows.positions is None else rows.positions[0] == 0)[1:]
        edges = [0, *starts, rows.ids.shape[1] if rows.padding is None else np.count_nonzero(~rows.padding[0])]
        if not data.training.packed:
            lines.append("For this model each chat has a row of its own, so --global-batch counts chats.")
        kinds = ["A chosen answer", "Its rejected one"] if data.pairs else ["An example"]
        for kind, start, stop in zip(kinds, edges, edges[1:], strict=False):
            lines.append(f"{kind}, in which only what is between [[ and ]] is scored:")
            example = _marked(rows.ids[0, start:stop].tolist(), rows.scored[0, start:stop].tolist(), tokenizer)
            lines += [f"  | {line}" for line in example.split("\n")]
    return "\n".join(lines)


def _mix(mix: Mix, order: Order | DocumentOrder, steps: int) -> list[str]:
    """A step's tokens are estimated from the mix's first steps."""
    surveyed = min(max(steps - mix.first_step, 1), SURVEYED_STEPS)
    *_, lengths = mix.items(0, order.taken(mix.first_step + surveyed))
    tokens = lengths.sum() / surveyed * (steps - mix.first_step)
    lines = [f"From step {mix.first_step + 1:,} to step {steps:,}, the mix has about:"]
    for each in sorted(mix.sources, key=lambda each: -each.share):
        before = f", after {each.start / each.count:.3g} already" if each.start else ""
        lines.append(
            f"  {each.share:6.1%}  {_printable(each.name)}: {each.share * tokens:,.0f} tokens, which is "
            f"{each.share * tokens / each.tokens:.3g} epochs of its {each.tokens:,}{before}"
        )
    return lines


def _chats(corpus: Corpus, settings: Settings, noun: str) -> str:
    chats = corpus.chats
    assert chats
    words = (
        f"{chats.given_tokens:,} tokens came in. {counted(chats.examples, noun)}, with {chats.scored:,} scored "
        f"tokens of {chats.tokens:,}"
    )
    words += "." if corpus.packed == "no rows" else f", in rows that are {chats.tokens / len(corpus.span):.1%} full."
    if chats.overlong:
        words += (
            f" Too long, and {FATES[settings.overlong or 'cut']}: {counted(chats.overlong, noun)}, which loses "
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
