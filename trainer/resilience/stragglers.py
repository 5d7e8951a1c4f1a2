"""Finds the ranks that stay slow, from their compute times alone, and the division of the work that suits them.

A rank's *slowness* is its time for a unit of arithmetic, over the median rank's.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trainer.layout.balance import Loads, Shares
from trainer.layout.shards import Layout

SLOW, WELL = 1.3, 1.15  # The slowness at which a rank is named, and below which it has recovered.
WINDOW, LONGEST_WINDOW = 5, 320  # A verdict takes so many steps in a row. Each relapse doubles a recovery's.
LEAST_LOSS_S = 0.1  # A rank that loses less over a window shows only a scheduler's noise.
WORTH_IT, WORTH_NEW_WIDTHS = 0.95, 0.92  # A move must cut the predicted time to this. Widths take a new world.


class Division(NamedTuple):
    """The ranks' shares of the tokens and their widths, as a plan has them."""

    shares: Shares
    widths: Shares


def _typical(values: np.ndarray) -> np.ndarray:
    """Returns the lower median over the ranks, which of two is the faster."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


class Stragglers:
    def __init__(self, layout: Layout, rows: int, seq_len: int, moves_widths: bool = True) -> None:
        """Unless it `moves_widths`, only tokens move."""
        self._loads = lru_cache(4)(lambda widths: Loads(replace(layout, widths=widths), rows, seq_len))
        self.planned = self.wanted = self.now = Division(layout.shares, layout.widths)
        self.layout, self.moves_widths, self._load = layout, moves_widths, self._load_of(self.planned)
        self._planned_load = self._load.max()
        self.slow: dict[int, float] = {}  # This has each slow rank's slowness.
        self._patience: dict[int, int] = {}  # Each must be well for so many steps to have recovered.
        self._named_at: dict[int, float] = {}  # Each had this slowness when it was named.
        self.use(self.planned)

    def _load_of(self, division: Division) -> np.ndarray:
        return self._loads(division.widths).of(division.shares)

    def use(self, division: Division) -> None:
        """Takes `division` for the one in use from the next step on."""
        self.now, self._load = division, self._load if division == self.now else self._load_of(division)
        self._work_s: list[np.ndarray] = []
        self._settled: dict[int, float] = {}

    def _slowness(self, work_s: np.ndarray) -> np.ndarray:
        working, slowness = self._load > 0, np.ones_like(work_s)
        paces = work_s[..., working] / self._load[working]
        slowness[..., working] = paces / _typical(paces)
        return slowness

    def lost_s(self, work_s: np.ndarray, update_s: np.ndarray) -> float:
        """Returns how much sooner a step would have ended if every rank had the typical speed, jitter aside."""
        working = self._load > 0
        even_s = _typical(work_s[working] / self._load[working]) * self._planned_load
        even_s, slowest_s = (even_s + _typical(update_s)).item(), float((work_s + update_s).max())
        return max(slowest_s - even_s, 0) if self.slow or slowest_s > SLOW * even_s else 0.0

    def observe(self, work_s: np.ndarray) -> tuple[list[int], list[int]]:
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
            self.wanted = self._best(usual, recovered) if self.slow else self.planned
        return named, recovered

    def _has_recovered(self, rank: int) -> bool:
        if len(self._work_s) < self._patience[rank]:
            return False
        # Fixed costs weigh more on its fewer tokens, so it is also compared with itself just after the move.
        # Both of those times are noisy, so it need only have come most of the way back.
        near = max(WELL, self._named_at[rank] ** 0.4)
        bar = max(WELL, self._settled[rank] / self._named_at[rank] * near if self.now != self.planned else 0)
        return bool(np.quantile(self._slowness(np.array(self._work_s[-self._patience[rank] :]))[:, rank], 0.8) <= bar)

    def _best(self, slowness: np.ndarray, recovered: list[int]) -> Division:
        speeds = 1 / np.where(np.maximum(slowness, 1 / slowness) > WELL, slowness, 1)
        speeds[recovered] = 1
        best, best_time = self.now, (self._load / speeds).max()
        options = [(self.now.widths, WORTH_IT), (tuple(speeds.round(3).clip(1e-3).tolist()), WORTH_NEW_WIDTHS)]
        for widths, worth in options[: 1 + self.moves_widths]:
            division = Division(self._loads(widths).balanced(speeds) or self.now.shares, widths)
            if (time := (self._load_of(division) / speeds).max()) < worth * best_time:
                best, best_time = division, time
        return best
