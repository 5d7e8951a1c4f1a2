"""The arithmetic of a document, which decides where it is placed."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from trainer.layout.shape import ModelShape

# Attention's backward repeats half of its forward, and its kernel reaches about 0.7 of a matmul's speed.
ATTENTION_PASSES = 3.5 / 0.7


class Documents(NamedTuple):
    """Each array has an entry for each document of a batch."""

    firsts: np.ndarray  # It starts at this place among the batch's flattened tokens.
    lengths: np.ndarray
    scored: np.ndarray  # So many of its tokens have a label.


def seen_keys(lengths: np.ndarray, window: int | None) -> np.ndarray:
    """Counts the pairs of a query and a key in documents of these lengths, under causal attention."""
    reach = np.minimum(lengths, window or np.inf)
    return np.asarray(reach * (lengths - reach / 2))


class Rates(NamedTuple):
    """These count the multiplications of a forward and a backward."""

    token: float
    label: float
    pair: dict[int | None, float]  # This is for a query and a key, in all the layers that have each window.

    @classmethod
    def of(cls, shape: ModelShape) -> "Rates":
        passes, token, pair = 2 if shape.adapters else 3, 0.0, Counter[int | None]()
        for blocks in shape.classes.values():
            if (block := blocks[0]).layer is not None:
                token += len(blocks) * sum(p.elements(p.whole) * block.share_used(p) for p in block.matrices)
            for each in blocks if block.kernel else ():
                assert each.kernel
                pair[each.window] += each.units * (each.kernel.key_size + each.kernel.value_size)
        by_window = {window: ATTENTION_PASSES * width for window, width in pair.items()}
        return cls(passes * token, passes * shape.vocabulary * shape.hidden, by_window)

    def costs(self, lengths: np.ndarray, scored: np.ndarray) -> np.ndarray:
        attention = sum(rate * seen_keys(lengths, window) for window, rate in self.pair.items())
        return np.asarray(self.token * lengths + self.label * scored + attention, float)
