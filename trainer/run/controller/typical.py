"""Which of a run's steps are typical enough that their time says how fast a plan or a rank is."""

import math
from itertools import count, islice

import numpy as np

from trainer.data.batches import Batches
from trainer.data.documents import DocumentBatches

# The survey takes the full steps that training begins with: about this many tokens, within these numbers of steps.
SURVEYED_TOKENS, FEWEST_SURVEYED, MOST_SURVEYED = 2**21, 3, 32
LEAST_SPREAD = math.log(2)


class TypicalSteps:
    """A typical step is full, and its length, its tokens and its labels are within a factor of 2 of the median step's.

    Where the steps vary more, the factor is as wide as it takes for half of them. Steps count from 0.
    """

    def __init__(self, batches: Batches | DocumentBatches) -> None:
        self._batches, order = batches, batches.order
        wanted = min(max(SURVEYED_TOKENS // order.step_tokens, FEWEST_SURVEYED), MOST_SURVEYED)
        steps = list(islice((step for step in count() if not order.is_short(step)), wanted))
        sizes = np.array([self._log_sizes(step) for step in steps])
        self._usual = np.median(sizes, axis=0)
        distances = abs(sizes - self._usual).max(axis=1)
        self._spread = max(LEAST_SPREAD, float(np.median(distances)))
        self.first = [step for step, distance in zip(steps, distances, strict=True) if distance <= self._spread]

    def __contains__(self, step: int) -> bool:
        if self._batches.order.is_short(step):
            return False
        return bool(abs(self._log_sizes(step) - self._usual).max() <= self._spread)

    def _log_sizes(self, step: int) -> np.ndarray:
        rows = self._batches.read(step)
        tokens = rows.ids.size - (0 if rows.padding is None else rows.padding.sum())
        return np.log1p([rows.ids.size, tokens, tokens if rows.scored is None else rows.scored.sum()])
