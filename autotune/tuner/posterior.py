"""What the tuner believes of every plan's step time: the cost model's prediction, as the turns so far correct it.

One posterior holds a factor on each part of the predicted time, the error that a family shares, each plan's own error,
and the machine's drift. So a turn of one plan informs the estimates of all the plans that resemble it.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from autotune.cost.blocks import Part
from autotune.planner.planner import Planner
from autotune.strategy import Strategy
from autotune.study.standings import Standings, Turn

# These are relative standard deviations. Together they give the errors that docs/performance.md reports.
PART_ERRORS = {"compute": 0.08, "recompute": 0.3, "tp": 0.4, "gradient": 0.15, "zero": 0.15, "optimizer": 0.25}
PART_ERRORS |= {"packing": 0.6, "offload": 0.4, "bubble": 0.25, "edges": 0.4}
# Gradient sums and ZeRO use the same links, so most of their error is shared. Otherwise one noisy turn with a little
# ZeRO would set the price of plans that do little else.
REPLICAS, REPLICAS_ERROR = ("gradient", "zero"), 0.37
FAMILY_ERROR, OWN_ERROR = 0.05, 0.03
COMPILE_ERROR = 0.25  # Nothing predicts what torch.compile gains.
SCALE = "scale"  # This key stands for the factor that all parts share.


class Posterior(Standings[Hashable]):
    """Its keys are the plans, and the parts of their times. A part is like a plan that does nothing else."""

    def __init__(self, planner: Planner, turns: Sequence[Turn[Strategy]], untimed: Iterable[Strategy] = ()) -> None:
        plans = list(dict.fromkeys([*(turn.plan for turn in turns), *untimed]))
        predictions, size = list(map(planner.predict, plans)), len(plans)
        self._parts = parts = sorted({part for prediction in predictions for part in prediction.parts_s})
        shares = np.eye(size + len(parts) + 1, len(parts), -size)
        for row, prediction in zip(shares, predictions, strict=False):
            row[:] = [prediction.parts_s.get(part, 0) / prediction.step_time_s for part in parts]
        replicas = np.array([REPLICAS_ERROR * (part[0] in REPLICAS) for part in parts])
        errors = shares @ (np.outer(replicas, replicas) + np.diag([PART_ERRORS[p[0]] ** 2 for p in parts])) @ shares.T

        # The planner's handicap is a prior like any other. It has its own doubt, so measurements undo it.
        handicaps, families = np.array(list(map(planner.handicap, plans))), list(map(planner.family, plans))
        switched = np.array([plan.step.compile != planner.space.asked.compiled for plan in plans])
        errors[:size, :size] += (
            FAMILY_ERROR**2 * np.reshape([a == b for a in families for b in families], (size, size))
            + np.diag(OWN_ERROR**2 + (np.log(handicaps) / 2) ** 2)
            + COMPILE_ERROR**2 * np.outer(switched, switched)
        )
        expected_s: dict[Hashable, float] = {
            plan: prediction.step_time_s * handicap
            for plan, prediction, handicap in zip(plans, predictions, handicaps, strict=True)
        }
        super().__init__(turns, expected_s | dict.fromkeys([*parts, SCALE], 1.0), errors)  # type: ignore[arg-type]

    @property
    def factors(self) -> dict[Part, float]:
        return {part: math.exp(self.gap(part, SCALE)[0]) for part in self._parts}
