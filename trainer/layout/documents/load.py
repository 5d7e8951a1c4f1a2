"""What a job's lengths mean for a prediction: how many tokens a micro-batch may have, and how many must travel."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trainer.layout.documents.dealing import LEAST_PART, MOST_TOKENS, SLACK
from trainer.layout.documents.step import POOL_RANKS
from trainer.layout.documents.work import Rates, seen_keys

Lengths = tuple[tuple[int, int], ...]  # This has each length, with how many documents have it.
CLASSES = 4  # Lengths that are within this root of 2 of each other are counted as one.
FOLDED_REACH = 0.75  # On average, a rank's pieces of a folded document see this much of it.


def histogram(lengths: np.ndarray) -> Lengths:
    classes = (CLASSES * np.log2(lengths)).astype(int)
    counts, totals = np.bincount(classes), np.bincount(classes, lengths)
    return tuple((round(total / count), int(count)) for total, count in zip(totals, counts, strict=True) if count)


def mean_keys(lengths: Lengths, window: int | None) -> float:
    """Returns the number of keys that a token sees on average."""
    sizes, counts = np.array(lengths, float).T
    return float(seen_keys(sizes, window) @ counts / (sizes @ counts))


class DocumentLoad(NamedTuple):
    """Describes the documents of a job whose step is sized in tokens."""

    lengths: Lengths
    longest: int
    filled: float = 1.0  # A step has this share of its planned tokens, on average.

    def heaviest(self, tokens: float, ranks: int) -> float:
        """Returns the most that a rank's tokens can be over their mean, if a micro-batch has `tokens` on average."""
        planned = (1 + SLACK) * tokens / self.filled
        longest = max(self.longest * max(ranks / POOL_RANKS, 1), min(self.longest, LEAST_PART) * ranks)
        return (MOST_TOKENS if ranks > 1 else 1) * max(planned, longest) / tokens

    def more_parts(self, tokens: int) -> int:
        """Counts the micro-batches that a step with the longest document may have beyond its plan's."""
        return int(2 * self.longest > tokens)

    def beside_heaviest(self, tokens: int, parts: int) -> float:
        """Returns the most tokens that a step can have beside its largest micro-batch, in units of that."""
        return max(tokens, tokens / 2 + self.longest) / max(tokens / parts, self.longest) - 1

    def slowest_part(self, rates: Rates, tokens: float, parts: int) -> float:
        """Returns the expected cost of a step's costliest micro-batch over the mean. Each document stays in one."""
        sizes, counts = np.array(self.lengths, float).T
        costs, in_a_step = rates.costs(sizes, sizes), counts * tokens * self.filled / (sizes @ counts)
        none_longer = np.exp(in_a_step.cumsum() - in_a_step.sum())
        return float(1 + np.diff(none_longer, prepend=0) @ np.maximum(costs * parts / (costs @ in_a_step) - 1, 0))

    def spanned(self, tokens: float, groups: int, window: int | None) -> tuple[float, float]:
        """Returns the keys that are fetched, and the tokens that are not where a whole document's would be.

        Both are shares of all tokens, if each of so many groups has `tokens`.
        """
        return _spanned(self.lengths, round(tokens), min(groups, POOL_RANKS), window)


@lru_cache(maxsize=4096)
def _spanned(lengths: Lengths, tokens: int, groups: int, window: int | None) -> tuple[float, float]:
    sizes, counts = np.array(lengths, float).T
    # A document is split among as many groups as it fills with its tokens or with its attention.
    fills = np.maximum(sizes, seen_keys(sizes, None) / mean_keys(lengths, None)) / max(tokens, 1)
    spans = np.clip(np.where(fills > 0.5, 0.5 + fills, 1), 1, np.clip(sizes // LEAST_PART, 1, groups))
    fetched = (spans - 1) * np.minimum(FOLDED_REACH * sizes, 2 * (window or np.inf))
    return float(fetched @ counts / (sizes @ counts)), float((sizes - sizes / spans) @ counts / (sizes @ counts))
