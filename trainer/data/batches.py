"""Reads a step's rows from a corpus, with their labels and their document boundaries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data.corpus import Corpus
from trainer.data.order import Order
from trainer.data.packing import ID_BITS, PADDING, SCORED, STARTS, document_ends

LENGTH_STEP = 64  # Rows of one example each are trimmed after the longest, to a multiple of this.
SCANNED_TOKENS = 2**22  # The search for the longest example reads this many at a time.


@dataclass(frozen=True)
class StepRows:
    """Holds a step's batch, as arrays of shape (rows, seq_len)."""

    ids: np.ndarray
    scored: np.ndarray | None = None  # None means that every token is scored.
    positions: np.ndarray | None = None  # They start again at each document.
    padding: np.ndarray | None = None

    def widened(self, length: int) -> "StepRows":
        """Pads rows that were trimmed after their longest example to this length."""
        if not (more := length - self.ids.shape[1]):
            return self
        assert self.scored is not None and self.padding is not None
        right = (0, 0), (0, more)
        padding = np.pad(self.padding, right, constant_values=True)
        return StepRows(np.pad(self.ids, right), np.pad(self.scored, right), None, padding)


class Batches:
    """Reads batches in the given order.

    With a `separator`, documents of plain text do not attend to each other. Each ends at that token, except where
    packing.TOGGLES_END says otherwise.
    """

    def __init__(self, corpus: Corpus, order: Order, separator: int | None = None) -> None:
        self._packed = corpus.packed
        self._ids, self._chats, self.order, self._separator = corpus.open(), bool(corpus.chats), order, separator

    def read(self, step: int, needed: Callable[[int], Sequence[int]] = range, rows: int | None = None) -> StepRows:
        """Returns the batch of a step, counted from 0. Rows that `needed(rows)` does not list may be left as zeros."""
        order, seq_len = self.order, self.order.seq_len
        rows = rows or order.size(step)
        words, padding = np.zeros((rows, seq_len), np.int64), np.zeros((rows, seq_len), bool)
        ends_short = order.has_short_row(step, rows)
        # Every rank divides by the batch's count of labels.
        for index in range(rows) if self._chats or self._separator is not None or ends_short else needed(rows):
            found = self._ids[order.span(step, index)]
            words[index, : len(found)], padding[index, len(found) :] = found, True
        if self._chats:
            flags = [words & flag != 0 for flag in (SCORED, STARTS, PADDING)]
            if self._packed:
                return StepRows(words & ID_BITS, flags[0], _positions(flags[1]), flags[2])
            used = slice(_used_length(flags[2]))
            return StepRows(words[:, used] & ID_BITS, flags[0][:, used], None, flags[2][:, used])
        if self._separator is not None:
            starts = np.pad(document_ends(words, self._separator)[:, :-1], ((0, 0), (1, 0)))
            return StepRows(words & ID_BITS, ~starts & ~padding, _positions(starts), padding)
        return StepRows(words, ~padding, None, padding) if ends_short else StepRows(words)

    def first_steps(self, count: int, needed: Callable[[int], Sequence[int]] = range) -> Iterator[StepRows]:
        """Yields up to so many batches, in which no row comes twice."""
        rows, batch = min(self.order.rows, count * self.order.batch), self.order.batch
        return (self.read(step, needed, min(batch, rows - first)) for step, first in enumerate(range(0, rows, batch)))

    def longest_row(self) -> int:
        """Returns the most tokens that any step's rows have. Only unpacked chats can stay under `seq_len`."""
        seq_len, longest = self.order.seq_len, 0
        if not self._chats or self._packed:
            return seq_len
        size = max(SCANNED_TOKENS // seq_len, 1) * seq_len
        for start in range(0, len(self._ids), size):
            longest = max(longest, _used_length(self._ids[start : start + size].reshape(-1, seq_len) & PADDING != 0))
            if longest >= seq_len:
                return seq_len
        return longest


def _used_length(padding: np.ndarray) -> int:
    return int(-(-(~padding).sum(1).max() // LENGTH_STEP) * LENGTH_STEP)


def _positions(starts: np.ndarray) -> np.ndarray:
    places = np.arange(starts.shape[1])
    return np.asarray(places - np.maximum.accumulate(starts * places, axis=1))
