"""The survey of a job whose step is sized in tokens, and the batches that stand for it."""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from trainer.data.batches import StepRows
from trainer.data.documents import DocumentBatches, DocumentOrder
from trainer.data.workload import Workload
from trainer.layout.documents.load import DocumentLoad, histogram

SURVEYED_DOCUMENTS, SURVEYED_STEPS, SURVEYED_TOKENS = 2**20, 256, 2**20


def _first_documents(order: DocumentOrder, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the documents that training begins with, which have so many tokens. Scarce ones repeat."""
    starts, lengths = order.spans(0, min(order.count, SURVEYED_DOCUMENTS, tokens))
    starts, lengths = (np.tile(each, -(-tokens // int(lengths.sum()))) for each in (starts, lengths))
    count = 1 + int(np.searchsorted(lengths.cumsum(), tokens))
    return starts[:count], np.diff(lengths.cumsum()[:count].clip(max=tokens), prepend=0)


def survey(batches: DocumentBatches, row_length: int) -> Workload:
    order = batches.order
    lengths = order.spans(0, min(order.count, SURVEYED_DOCUMENTS))[1]
    totals = np.append(0, lengths.cumsum())
    spans = takewhile(lambda span: span[1] <= len(lengths), map(order.documents, range(SURVEYED_STEPS)))
    steps = [totals[stop] - totals[first] for first, stop in spans] or [order.step_tokens]
    filled = float(np.mean(steps[:-1] or steps)) / order.step_tokens  # An epoch's last step is short.
    scored = batches.joined(*_first_documents(order, min(SURVEYED_TOKENS, int(totals[-1])))).scored
    assert scored is not None
    load = DocumentLoad(histogram(lengths), order.longest()[1], filled)
    return Workload(row_length, load.lengths, float(scored.mean()), load=load)


def in_rows(batches: DocumentBatches, count: int, row_length: int) -> StepRows:
    """Cuts the first documents into rows, in which each stretch of one is a document."""
    flat = batches.joined(*_first_documents(batches.order, count * row_length))
    assert flat.scored is not None and flat.positions is not None
    ids, scored, positions = (each.reshape(count, row_length) for each in (flat.ids, flat.scored, flat.positions))
    return replace(flat, ids=ids, scored=scored, positions=np.minimum(positions, np.arange(row_length)))


def heaviest_step(batches: DocumentBatches) -> StepRows:
    """Returns a step that has the longest document, and as many other tokens as can be beside it."""
    order = batches.order
    start, length = order.longest()
    others = min(max(order.step_tokens - length, order.step_tokens // 2), order.tokens - length)
    starts, lengths = _first_documents(order, others) if others else (np.empty(0, int),) * 2
    return batches.joined(np.append(starts, start), np.append(lengths, length))
