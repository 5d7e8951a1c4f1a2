"""What the turns so far say of each plan's step time, with the machine's drift taken out.

It is a Gaussian process on the log of the time. A turn's mean is its plan's, plus a drift that all plans share, plus
noise. The sizes of the last two are not known, so the result is a mean over a grid of them, weighted by their evidence.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from scipy.linalg import solve_triangular

K = TypeVar("K", bound=Hashable)

# These are relative standard deviations: of a turn beyond what its steps explain, of the drift, and of a blunder.
NOISES, DRIFTS, BLUNDERS = np.array(list(product(np.geomspace(0.003, 0.25, 6), (0.005, 0.04, 0.12), (0, 0.25)))).T
BLUNDER_ODDS = 0.03  # A blunder is an expectation that is far more wrong than its error says.
DRIFT_STEPS = 20  # In so many steps, the drift keeps 1/e of its value.
USUAL_SCATTER = 0.03  # This is a step's, and counts as one more measurement of that.
OUTLIER = 3.0  # A step counts as at most so many standard deviations from its turn's median.
TOKENS_WEIGHT = 0.02  # Until the batches show otherwise, a step's time is in proportion to its tokens.
CONFIDENCE, USUAL_GAIN = 0.95, 0.1


@dataclass(frozen=True)
class Turn(Generic[K]):
    """The timed steps of one plan, in a row."""

    plan: K
    times_s: Sequence[float]
    tokens: Sequence[int] = ()  # Each step has so many. It is empty if they are all alike.
    after_a_break: bool = False  # Then the drift has nothing to do with that of the turn before.

    @classmethod
    def stored(cls, plan: K, fields: Mapping[str, Any]) -> "Turn[K]":
        return cls(
            plan, fields["times_s"], fields.get("work", fields.get("tokens", ())), fields.get("after_a_break", False)
        )


class Comparison(NamedTuple):
    low: float
    speedup: float
    high: float


def _readings(turns: Sequence[Turn[K]]) -> tuple[np.ndarray, float]:
    """Returns each turn's mean log time, for a batch of the usual size, and the variance of one step around it."""
    logs = [np.log(turn.times_s) for turn in turns]
    sizes = [np.log(np.maximum(turn.tokens or [1] * len(turn.times_s), 1)) for turn in turns]
    x, y = (np.concatenate([own - own.mean() for own in values]) for values in (sizes, logs))
    slope, usual = np.clip((x @ y + TOKENS_WEIGHT) / (x @ x + TOKENS_WEIGHT), 0, 1), np.concatenate(sizes).mean()
    logs = [own - slope * (size - usual) for own, size in zip(logs, sizes, strict=True)]
    if not len(changes := np.concatenate([np.diff(own) for own in logs])):
        return np.concatenate(logs), 0.0
    reach = OUTLIER * max(float(np.median(abs(changes))), USUAL_SCATTER)
    logs = [np.clip(own, np.median(own) - reach, np.median(own) + reach) for own in logs]
    squares = sum(len(own) * own.var() for own in logs)
    return np.array([own.mean() for own in logs]), (squares + USUAL_SCATTER**2) / (len(changes) + 1)


class Standings(Generic[K]):
    def __init__(
        self,
        turns: Sequence[Turn[K]],
        expected_s: dict[K, float] | None = None,
        errors: np.ndarray | None = None,
    ) -> None:
        """`errors` is the covariance of the relative errors of `expected_s`. Without both, only the turns count."""
        if expected_s is None or errors is None:
            expected_s = {turn.plan: turns[0].times_s[0] for turn in turns}
            errors = 100 * np.eye(len(expected_s))
        self._index = {plan: index for index, plan in enumerate(expected_s)}
        self._mean, self._covariance = np.log(list(expected_s.values())), errors + 1  # They may all be off alike.
        self._step_variance, self._turn_variance = USUAL_SCATTER**2, 0.0
        if turns:
            self._learn(turns)

    def _learn(self, turns: Sequence[Turn[K]]) -> None:
        readings, self._step_variance = _readings(turns)
        ran, steps = [self._index[turn.plan] for turn in turns], np.array([len(turn.times_s) for turn in turns])
        clock = np.cumsum(steps + 1 + [100 * DRIFT_STEPS * turn.after_a_break for turn in turns]) - steps / 2
        drift = DRIFTS[:, None, None] ** 2 * np.exp(-abs(clock[:, None] - clock) / DRIFT_STEPS)
        noise = (NOISES[:, None] ** 2 + self._step_variance / steps)[:, None] * np.eye(len(turns))
        priors = self._covariance + BLUNDERS[:, None, None] ** 2 * np.diag(np.isin(range(len(self._mean)), ran))
        roots = np.linalg.cholesky(priors[:, ran][:, :, ran] + drift + noise)
        off = np.tile(readings - self._mean[ran], (len(priors), 1))
        whitened = solve_triangular(roots, np.dstack([off, priors[:, ran]]), lower=True, check_finite=False)
        surprise, links = whitened[:, :, 0], whitened[:, :, 1:]
        evidence = -(surprise**2).sum(1) / 2 - np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(1)
        weights = np.exp(evidence - evidence.max()) * np.where(BLUNDERS, BLUNDER_ODDS, 1)
        if self._step_variance:  # Turns seldom scatter much more than their steps do.
            weights /= np.maximum(NOISES**2 / self._step_variance, 1)
        weights /= weights.sum()
        shifts = np.einsum("gt,gtp->gp", surprise, links)
        shift = weights @ shifts
        weighted = (np.sqrt(weights)[:, None, None] * links).reshape(-1, len(self._mean))
        left = np.tensordot(weights, priors, 1) - weighted.T @ weighted
        self._mean = self._mean + shift
        self._covariance = left + (weights * (shifts - shift).T) @ (shifts - shift)
        # Between neighbouring turns, some of the drift is noise too.
        self._turn_variance = math.exp(weights @ np.log(NOISES**2 + DRIFTS**2 * steps.mean() / DRIFT_STEPS / 2))

    def time_s(self, plan: K) -> float:
        return math.exp(self._mean[self._index[plan]])

    def gap(self, plan: K, rival: K) -> tuple[float, float]:
        """Returns the mean and the standard deviation of the log of its time over the rival's."""
        a, b, covariance = self._index[plan], self._index[rival], self._covariance
        variance = covariance[a, a] + covariance[b, b] - 2 * covariance[a, b]
        return float(self._mean[a] - self._mean[b]), math.sqrt(max(variance, 1e-12))

    def likely_gain(self, plan: K, leader: K, steps: int = 1, turns: float = math.inf) -> float:
        """Returns the share of a step that is gained, on average, by taking the faster after more turns of each."""
        behind, doubt = self.gap(plan, leader)
        blur = 2 * (self._turn_variance + self._step_variance / steps) / turns
        movement = doubt**2 / math.sqrt(doubt**2 + blur)
        z = abs(behind) / movement
        return movement * (math.exp(-z * z / 2) / math.sqrt(2 * math.pi) - z * math.erfc(z / math.sqrt(2)) / 2)


def compare(measured: Standings[K], plan: K, rival: K, chances: int = 1) -> Comparison:
    """Returns how many times as fast as its rival a plan is. It was picked as the best of `chances` plans.

    The interval is a confidence sequence, Robbins' normal mixture: it holds however often it is looked at.
    """
    gain, doubt = measured.gap(rival, plan)
    ratio = (doubt / USUAL_GAIN) ** 2
    margin = doubt * math.sqrt((1 + ratio) * (math.log(1 + 1 / ratio) + 2 * math.log(chances / (1 - CONFIDENCE))))
    return Comparison(*(math.exp(gain + side * min(margin, math.log(100))) for side in (-1, 0, 1)))
