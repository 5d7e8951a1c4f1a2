"""A group's exchange is divided into chunks, so that one travels while another is computed."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from trainer.layout.ranges import partition

T = TypeVar("T")


@lru_cache(maxsize=4096)
def chunk_sizes(tokens: int, chunks: int) -> tuple[int, ...]:
    return tuple(map(len, partition(range(tokens), chunks)))


def chunk_counts(counts: Sequence[int], chunks: int) -> list[list[int]]:
    """Lists each member's tokens in each chunk. No chunk is empty, so there may be fewer than `chunks`.

    Every member has a part of every chunk, so a chunk loads all links as evenly as the whole exchange does.
    """
    chunks = max(min(chunks, max(counts)), 1)
    return list(map(list, zip(*(chunk_sizes(count, chunks) for count in counts), strict=True)))


def of_whole_sequences(counts: Sequence[int], chunks: int, seq_len: int) -> int:
    """Returns the most chunks, up to `chunks`, in which every member has only whole sequences."""
    rows, rest = divmod(math.gcd(*counts), seq_len)
    return 1 if rest else max(count for count in range(1, chunks + 1) if not rows % count)


def ordered(by_chunk: Sequence[T], backward: bool) -> Sequence[T]:
    """A backward takes the chunks from the last to the first, as autograd does."""
    return by_chunk[::-1] if backward else by_chunk


def shared_out(first: float, later: float, chunks: int) -> list[float]:
    """Returns the work beside each chunk's gather. `first` can begin at once, and `later` needs a chunk first.

    A scatter is the same, backwards.
    """
    if chunks == 1:
        return [first]
    early = min(first, (first + later) / chunks)
    return [early, *[(first + later - early) / (chunks - 1)] * (chunks - 1)]
