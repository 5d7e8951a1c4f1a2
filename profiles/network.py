"""A collective's time for any size and ranks, from a few fitted parameters. See docs/prediction.md."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from profiles.format import CollectiveSample

RINGS = ("all_gather", "reduce_scatter", "all_reduce")
TREE_RANKS = 128  # Assumed: past this an all-reduce is a tree, whose latency grows with the logarithm of the ranks.
PRIOR = (5e-6, 2e-6, 2e-6)  # For the times that the samples leave open, as when all of them are large.
PRIOR_WEIGHT = 0.02
# Past REACH times the ranks that were measured, a collective may be slower by this power of that ratio. A fit to 32
# ranks was 2.7 times too fast for an all-gather on 2,000.
REACH, DOUBT = 2, 0.25


class Curve(NamedTuple):
    latency_s: float
    step_s: float  # For each step of the ring.
    ramp_s: float  # A middling message is slower than latency and bandwidth say, by √(ramp_s × its transfer time).
    bytes_per_s: float  # Inside a host, the bus bandwidth of 2 ranks. Between hosts, one rank's.
    scaling: float = 0.0  # The bandwidth goes with this power of the ranks on a host,
    fitted_ranks: tuple[float, float] = (1, 1)  # within this range, and no further.

    def bandwidth(self, ranks_on_a_host: float, base: int) -> float:
        least, most = self.fitted_ranks
        return self.bytes_per_s * (min(max(ranks_on_a_host, least), most) / base) ** self.scaling


def bus_factor(op: str, ranks: int) -> float:
    """Returns the share of the size that each rank sends, which is nccl-tests' busbw over algbw."""
    return 1.0 if op == "send_recv" else (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


@dataclass(frozen=True)
class Network:
    inside: Mapping[str, Curve] = field(default_factory=dict)
    between: Mapping[str, Curve] = field(default_factory=dict)
    measured_ranks: int = 80  # The most that the curves between hosts were fitted to.
    doubting: bool = False  # Whether it gives the slow end of the range, far past those.

    def time_s(self, op: str, ranks: int, hosts: int, size_bytes: float) -> float:
        """Each GPU has a network card of its own, so a ring with more ranks on a host has more of them."""
        if ranks == 1:
            return 0.0
        curve, together = _nearest(self.between if hosts > 1 else self.inside, op), ranks / hosts
        transfer_s = size_bytes * bus_factor(op, ranks) / curve.bandwidth(together, 1 if hosts > 1 else 2)
        if hosts > 1 and op in RINGS:
            transfer_s /= together
            if together > 1 and self.inside:  # The ring runs through the host too.
                inner = _nearest(self.inside, "all_gather").bandwidth(together, 2)
                transfer_s = max(transfer_s, size_bytes * bus_factor(op, ranks) / inner)
        elif hosts > 1 and op == "all_to_all":
            transfer_s *= (ranks - together) / (ranks - 1)
        steps: float = 1 if op == "send_recv" else ranks - 1
        if op == "all_reduce":
            steps = 2 * min(steps, TREE_RANKS * (1 + math.log2(max(ranks / TREE_RANKS, 1))))
        far = self.doubting and hosts > 1 and ranks > REACH * self.measured_ranks
        slower: float = (ranks / self.measured_ranks) ** DOUBT if far else 1
        return slower * (curve.latency_s + steps * curve.step_s + transfer_s + math.sqrt(curve.ramp_s * transfer_s))

    def refitted(self, samples: Iterable[CollectiveSample]) -> "Network":
        """The samples' curves take the place of these. A ring that has no samples takes another's that has."""
        network, measured = self, list(samples)
        for side in ("inside", "between"):
            own = [s for s in measured if ((s.hosts or 1) > 1) == (side == "between")]
            fitted: dict[str, Curve] = {
                op: _fit(network, side, [s for s in own if s.op == op]) for op in sorted({s.op for s in own})
            }
            rings = {op: _nearest(fitted, op) for op in RINGS if fitted.keys() & set(RINGS)}
            network = Network(**{**vars(network), side: {**getattr(network, side), **rings, **fitted}})
        between = (s.ranks for s in measured if (s.hosts or 1) > 1 and s.op in RINGS)
        return replace(network, measured_ranks=max(between, default=self.measured_ranks))


def _nearest(curves: Mapping[str, Curve], op: str) -> Curve:
    return next(curves[name] for name in (op, *RINGS, *curves) if name in curves)


def _fit(network: Network, side: str, samples: Sequence[CollectiveSample]) -> Curve:
    """Fits the logarithm of the time by least squares, so that small and large sizes count alike."""
    op, together = samples[0].op, [sample.ranks / (sample.hosts or 1) for sample in samples]
    largest = [(s, n) for s, n in zip(samples, together, strict=True) if s.bytes * 4 > max(t.bytes for t in samples)]
    cards = side == "between" and op in RINGS
    rate = median(s.bytes * bus_factor(op, s.ranks) / s.time_s / (n if cards else 1) for s, n in largest)
    start = np.array([*np.log([*PRIOR, rate]), 0.0])

    def curve(values: np.ndarray) -> Curve:
        return Curve._make([*np.exp(values[:4]).tolist(), float(values[4]), (min(together) / 2, max(together) * 2)])

    def errors(values: np.ndarray) -> np.ndarray:
        trial = Network(**{**vars(network), side: {op: curve(values)}})
        logs = [math.log(trial.time_s(op, s.ranks, s.hosts or 1, s.bytes) / s.time_s) for s in samples]
        return np.concatenate([logs, PRIOR_WEIGHT * (values - start)])

    reach = np.array([20, 20, 20, 20, 4])
    return curve(least_squares(errors, start, bounds=(start - reach, start + reach), loss="soft_l1", f_scale=0.1).x)
