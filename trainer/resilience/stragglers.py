"""Finds the ranks that stay slow, from their compute times alone, and the shares of the tokens that suit them.

A rank's *slowness* is its time for a unit of arithmetic, over the median rank's.
"""

from collections.abc import Sequence

import numpy as np

from trainer.layout.balance import Loads, Shares
from trainer.layout.shards import Layout

SLOW, WELL = 1.3, 1.15  # The slowness at which a rank is named, and below which it has recovered.
WINDOW, LONGEST_WINDOW = 5, 320  # Steps in a row. Each relapse doubles those that a recovery takes.
LEAST_LOSS_S = 0.1  # Over a window. Less is a scheduler's noise.
WORTH_IT = 0.95


def _typical(values: np.ndarray) -> np.ndarray:
    """The lower median over the ranks, which of two is the faster."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


class Stragglers:
    def __init__(self, layout: Layout, rows: int, seq_len: int) -> None:
        self._loads, self._planned = Loads(layout, rows, seq_len), layout.shares
        self._planned_load = self._loads.of(layout.shares).max()
        self.slow: dict[int, float] = {}  # By rank.
        self.wanted: Shares = layout.shares
        self._patience: dict[int, int] = {}
        self._named_at: dict[int, float] = {}  # Its slowness then.
        self.use(layout.shares)

    def use(self, shares: Shares) -> None:
        """From the next step on, the tokens are cut by these."""
        self.shares, self._load = shares, self._loads.of(shares)
        self._work_s: list[np.ndarray] = []
        self._settled: dict[int, float] = {}

    def _slowness(self, work_s: np.ndarray) -> np.ndarray:
        working, slowness = self._load > 0, np.ones_like(work_s)
        paces = work_s[..., working] / self._load[working]
        slowness[..., working] = paces / _typical(paces)
        return slowness

    def lost_s(self, work_s: Sequence[float], update_s: Sequence[float]) -> float:
        """How much sooner a step would have ended if every rank had the typical speed. Usual jitter is not counted."""
        working = self._load > 0
        even_s = _typical(np.array(work_s)[working] / self._load[working]) * self._planned_load
        even_s, slowest_s = (even_s + _typical(np.array(update_s))).item(), float(np.add(work_s, update_s).max())
        return max(slowest_s - even_s, 0) if self.slow or slowest_s > SLOW * even_s else 0.0

    def observe(self, work_s: Sequence[float]) -> tuple[list[int], list[int]]:
        """Takes a step's compute times. Returns the ranks that have become slow, and those that have recovered."""
        self._work_s = [*self._work_s[1 - LONGEST_WINDOW :], np.array(work_s)]
        if len(self._work_s) < WINDOW:
            return [], []
        recent_s = np.array(self._work_s[-WINDOW:])
        slowness = self._slowness(recent_s)
        usual, late_s = np.median(slowness, 0), recent_s - WELL * _typical(recent_s)
        # It must also hold the others up: a rank with few tokens looks slow from its fixed costs alone.
        holding = (slowness.min(0) >= SLOW) & (late_s.min(0) > 0) & (late_s.sum(0) >= LEAST_LOSS_S)
        worse = [r for r in np.flatnonzero(holding).tolist() if usual[r] > WELL * self.slow.get(r, 0)]
        named = [rank for rank in worse if rank not in self.slow]
        for rank in named:
            self._named_at[rank] = usual[rank]
            self._patience[rank] = min(2 * self._patience.get(rank, WINDOW), LONGEST_WINDOW)
        for rank in self.slow:
            self._settled.setdefault(rank, usual[rank])
        recovered = [rank for rank in self.slow if rank not in worse and self._has_recovered(rank)]
        self.slow = {r: v for r, v in self.slow.items() if r not in recovered} | {r: float(usual[r]) for r in worse}
        if worse or recovered:
            self.wanted = self._best(usual, recovered) if self.slow else self._planned
        return named, recovered

    def _has_recovered(self, rank: int) -> bool:
        if len(self._work_s) < self._patience[rank]:
            return False
        # Fixed costs weigh more on its fewer tokens, so it is also compared with itself just after the move.
        bar = max(WELL, self._settled[rank] / self._named_at[rank] * WELL if self.shares != self._planned else 0)
        return bool(np.quantile(self._slowness(np.array(self._work_s[-self._patience[rank] :]))[:, rank], 0.8) <= bar)

    def _best(self, slowness: np.ndarray, recovered: list[int]) -> Shares:
        speeds = 1 / np.where(np.maximum(slowness, 1 / slowness) > WELL, slowness, 1)
        speeds[recovered] = 1
        balanced = self._loads.balanced(speeds)
        gains = (self._loads.of(balanced) / speeds).max() < WORTH_IT * (self._load / speeds).max()
        return balanced if balanced and gains else self.shares
