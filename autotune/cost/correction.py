"""What the trials say of the cost model: a factor on each part of the step's time, with its uncertainty.

It is a Bayesian linear regression. The factors start at 1, and share one wide error beside their own.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from autotune.cost.blocks import Part
from autotune.cost.model import Prediction

# Standard deviations, relative.
SHARED_ERROR = 0.3
ERRORS = {"compute": 0.08, "recompute": 0.3, "tp": 0.4, "gradient": 0.15, "zero": 0.15, "optimizer": 0.25}
ERRORS |= {"packing": 0.6, "bubble": 0.25, "edges": 0.4}
# Gradient sums and ZeRO use the same links, so most of their error is shared. Otherwise one noisy trial with a little
# ZeRO would set the price of plans that do little else.
REPLICAS, REPLICAS_ERROR = ("gradient", "zero"), 0.37
TRIAL_NOISE = 0.04
PRUNED_NOISE = 0.1  # Such a trial has a step or two, and was cut because those were slow.
OWN_ERROR = 0.03  # Of each plan, beyond what any factor explains.
LEAST_FACTOR = 0.05


def _factor_errors(parts: Sequence[Part]) -> np.ndarray:
    """Their covariance, without the error that all share."""
    replicas = np.array([REPLICAS_ERROR if part[0] in REPLICAS else 0.0 for part in parts])
    return np.outer(replicas, replicas) + np.diag([ERRORS[part[0]] ** 2 for part in parts])


def relative_errors(predictions: Sequence[Prediction]) -> np.ndarray:
    """Their covariance before any trial. Plans that spend their time alike are wrong alike."""
    parts = sorted({part for prediction in predictions for part in prediction.parts_s})
    shares = np.array([[p.parts_s.get(part, 0) / p.step_time_s for part in parts] for p in predictions], ndmin=2)
    return shares @ _factor_errors(parts) @ shares.T + OWN_ERROR**2 * np.eye(len(predictions))


class Correction:
    def __init__(self, parts: Iterable[Part], measured: Sequence[tuple[Prediction, float, bool]]) -> None:
        """Each measurement has its prediction, its time, and whether it was pruned."""
        self._parts = sorted(parts)
        scale = median(time_s / prediction.step_time_s for prediction, time_s, _ in measured) if measured else 1.0
        prior = scale**2 * (SHARED_ERROR**2 + _factor_errors(self._parts))
        shares = np.reshape([self._vector(p) / time_s for p, time_s, _ in measured], (-1, len(self._parts)))
        noise = np.diag([(PRUNED_NOISE if pruned else TRIAL_NOISE) ** 2 for *_, pruned in measured])
        gain = prior @ shares.T @ np.linalg.inv(shares @ prior @ shares.T + noise)
        self._least = LEAST_FACTOR * scale
        self._mean = np.maximum(scale + gain @ (1 - scale * shares.sum(1)), self._least)
        self._covariance = prior - gain @ shares @ prior

    def _vector(self, prediction: Prediction) -> np.ndarray:
        return np.array([prediction.parts_s.get(part, 0.0) for part in self._parts])

    @property
    def factors(self) -> dict[Part, float]:
        return dict(zip(self._parts, self._mean, strict=True))

    def draw(self, rng: np.random.Generator) -> dict[Part, float]:
        """Factors that the trials do not rule out."""
        drawn = rng.multivariate_normal(self._mean, self._covariance, check_valid="ignore")
        return dict(zip(self._parts, np.maximum(drawn, self._least), strict=True))

    def time_s(self, prediction: Prediction) -> float:
        return float(self._vector(prediction) @ self._mean)

    def doubt_s(self, a: Prediction, b: Prediction) -> float:
        """The standard deviation of the difference between two plans' times."""
        difference = self._vector(a) - self._vector(b)
        return math.sqrt(max(difference @ self._covariance @ difference, 0))
