"""Chooses the rows that a step trains on, from the seed and the step alone, in constant memory."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainer.units import part_of

ROUNDS = 4


def shuffled(index: int, count: int, key: str) -> int:
    """Returns where `index` goes in a permutation of range(count). Stored runs resume in it, so it must not change.

    The permutation is a Feistel network, which is applied until the result lands in range.
    """
    half = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << half)
        if (index := left << half | right) < count:
            return index


@dataclass(frozen=True)
class Order:
    """Orders the rows for any number of epochs, each with a shuffle of its own."""

    tokens: int
    seq_len: int
    batch: int
    seed: int
    whole_epochs: bool  # If not, a step may span two epochs.
    short_row: bool = True  # Whether the tokens after the last full row are a row, which is each epoch's last.

    @property
    def full_rows(self) -> int:
        return self.tokens // self.seq_len

    @property
    def rows(self) -> int:
        return self.full_rows + (self.short_row and self.tokens % self.seq_len > 1)  # One token has no label.

    @property
    def steps_in_epoch(self) -> int:
        return -(-self.rows // self.batch)

    @property
    def step_tokens(self) -> int:
        return self.batch * self.seq_len

    def steps_in(self, epochs: float) -> int:
        return part_of(self.steps_in_epoch, epochs)

    def is_short(self, step: int) -> bool:
        """Says whether it has fewer rows than the others, as an epoch's last step may."""
        return self.size(step) < self.size(0)

    def size(self, step: int) -> int:
        """Returns the number of rows in a step, counted from 0."""
        return min(self.batch, self.rows - step % self.steps_in_epoch * self.batch) if self.whole_epochs else self.batch

    def has_short_row(self, step: int, rows: int) -> bool:
        """Says whether the epoch's incomplete last row is among the step's first `rows` rows."""
        first = step % self.steps_in_epoch * self.batch if self.whole_epochs else step * self.batch % self.rows
        return self.full_rows < min(self.rows, first + rows)

    def span(self, step: int, index: int) -> slice:
        """Returns the tokens of one of a step's rows."""
        start = self.row(step, index) * self.seq_len
        return slice(start, min(start + self.seq_len, self.tokens))

    def taken(self, steps: int) -> int:
        """Counts the rows of so many steps."""
        epochs, rest = divmod(steps, self.steps_in_epoch) if self.whole_epochs else (0, steps)
        return epochs * self.rows + rest * self.batch

    def row(self, step: int, index: int) -> int:
        if self.whole_epochs:
            epoch, place = step // self.steps_in_epoch, step % self.steps_in_epoch * self.batch + index
        else:
            epoch, place = divmod(step * self.batch + index, self.rows)
        return shuffled(place, self.full_rows, f"{self.seed} {epoch}") if place < self.full_rows else place


def random_batches(vocabulary: int, rows: int, seq_len: int, seed: int, first_step: int = 0) -> Iterator[np.ndarray]:
    for step in itertools.count(first_step):
        yield np.random.default_rng([seed, step]).integers(vocabulary, size=(rows, seq_len))
