"""Finds the links that stay slow. The ranks' waiting gives the suspicion, and a probe of each link the proof."""

from collections import deque
from collections.abc import Mapping
from statistics import median

from trainer.layout.traffic import Link

WINDOW = 6  # So many steps in a row must have unusual waits.
SLOW, WELL = 3.0, 1.75  # A link is named at the first ratio to its best time, and recovers below the second.
NOTABLE = 0.1  # A wait is unusual only if it has grown by this share of a step.
RECHECK_S, PROBE_SHARE = 10.0, 0.01  # The least time between probes, and the most of the run that they may take.


class Congestion:
    """It keeps what is known of the links, each of which is a pair of workers."""

    def __init__(self) -> None:
        self.best_s: dict[Link, float] = {}
        self.slow: dict[Link, float] = {}
        self.unwatched = False  # Whether a link may have changed while the waits had no usual value to show it by.
        self._next_probe = 0.0
        self.new_world()

    def new_world(self) -> None:
        self._exposed_s, self._usual_s, self._streak = deque[float](maxlen=WINDOW), float("inf"), 0

    def observe(self, exposed_s: float, step_time_s: float) -> float:
        """Takes the least that any rank waited in a step. Returns the part of that which is unusual."""
        unusual = exposed_s > max(2 * self._usual_s, self._usual_s + NOTABLE * step_time_s)
        self._streak = self._streak + 1 if unusual else 0
        self._exposed_s.append(exposed_s)
        if len(self._exposed_s) >= WINDOW // 2:
            self._usual_s = min(self._usual_s, median(self._exposed_s))
        return exposed_s - self._usual_s if unusual else 0.0

    def probe_due(self, now: float) -> bool:
        suspected = self.slow or self.unwatched or self._streak >= WINDOW
        return bool(self.best_s and suspected) and now >= self._next_probe

    def judge(self, times_s: Mapping[Link, float], start: float, now: float) -> tuple[list[Link], list[Link]]:
        """Takes a probe that began at `start`. Returns the links that have become slow, and those that recovered."""
        self.unwatched = False
        if self.best_s:
            self._next_probe = now + max(RECHECK_S, (now - start) / PROBE_SHARE)
        self.best_s |= {link: min(time_s, self.best_s.get(link, time_s)) for link, time_s in times_s.items()}
        ratios, before = {link: time_s / self.best_s[link] for link, time_s in times_s.items()}, self.slow
        self.slow = {link: ratio for link, ratio in ratios.items() if ratio >= (WELL if link in before else SLOW)}
        if not self.slow and self._streak >= WINDOW:  # No link is the cause, so this is the usual from now on.
            self.new_world()
        return sorted(self.slow.keys() - before.keys()), sorted(before.keys() & ratios.keys() - self.slow.keys())
