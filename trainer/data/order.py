"""Which tokens a step trains on. That depends on the seed and the step alone, and takes no memory to know."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from trainer.data.checked import CheckedIds

ROUNDS = 4


def shuffled(index: int, count: int, key: str) -> int:
    """Where `index` goes in a permutation of range(count): a Feistel network, applied until it lands in range.

    Stored runs resume in this order, so it must not change.
    """
    half = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << half)
        if (index := left << half | right) < count:
            return index


def read_rows(ids: CheckedIds, first: int, size: tuple[int, int], seed: int, needed: Sequence[int]) -> np.ndarray:
    """A batch, from place `first` in an endless run of shuffled epochs. Rows that are not `needed` stay zero."""
    batch, seq_len = np.zeros(size, np.int64), size[1]
    sequences = len(ids) // seq_len
    for row in needed:
        epoch, place = divmod(first + row, sequences)
        start = shuffled(place, sequences, f"{seed} {epoch}") * seq_len
        batch[row] = ids[start : start + seq_len]
    return batch


def random_batches(vocabulary: int, rows: int, seq_len: int, seed: int, first_step: int = 0) -> Iterator[np.ndarray]:
    step = first_step
    while True:
        yield np.random.default_rng([seed, step]).integers(vocabulary, size=(rows, seq_len))
        step += 1
