"""Accounts for a run's wall time by cause, under each policy. A *domain* is the GPUs of one tensor-parallel group."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from autotune.cost.failures import WHOLE_JOB, best_interval_s
from autotune.goodput.faults import Faults
from autotune.goodput.options import SimulatedJob

POLICIES = ("restart", "drop-replica", "ntp", "ntp-power")
COVERED = 0.99  # The spares that are needed keep the full speed for this share of the time.
# A restart holds the best of the spares that cover these shares of the time.
SPARE_SHARES = (0.5, 0.8, 0.9, 0.95, 0.98, COVERED, 0.997, 0.999)


def rollback_share(job: SimulatedJob) -> float:
    """Returns the share of failures that take every replica of some state, and so need a checkpoint."""
    if job.rollback_share is not None:
        return job.rollback_share
    return WHOLE_JOB if (job.replicas > 1 if job.survives is None else job.survives) else 1


@dataclass(frozen=True)
class Outcome:
    throughput_loss: float
    shares: dict[str, float]  # These divide the GPU time, the spares' included, and sum to 1.
    spares_needed: int
    spares: int
    checkpoint_interval_s: float | None
    speeds: np.ndarray  # Each holds from one of the history's moments to the next.


class FaultHistory:
    """Holds the cluster's state from each event to the next."""

    def __init__(self, job: SimulatedJob, faults: Faults, stragglers: Faults) -> None:
        count, self.span_s = len(faults.firsts), faults.span_s
        times_s = np.concatenate([[-np.inf], faults.starts_s, faults.ends_s, stragglers.starts_s, stragglers.ends_s])
        order = np.argsort(times_s, kind="stable")  # So a fault of no length starts before it ends.
        order = order[times_s[order] <= self.span_s]
        self.at_s, self.during = np.maximum(times_s[order], 0), times_s[order] >= 0
        self.struck = (order >= 1) & (order <= count) & self.during
        self.lengths_s = np.diff(self.at_s, append=self.span_s)
        self.slow_replicas, self.down = np.zeros((2, len(order)), int)
        # These are each event's changes to the number of domains, and of replicas, that have each number of GPUs out.
        changes: dict[str, list[tuple[int, int, int]]] = {"domains": [], "replicas": []}
        out, slow, lost = Counter[int](), Counter[int](), Counter[int]()
        damage: dict[int, Counter[int]] = defaultdict(Counter)
        firsts, sizes, slowed = faults.firsts.tolist(), faults.sizes.tolist(), stragglers.firsts.tolist()
        for moment, event in enumerate((order[1:] - 1).tolist(), 1):
            if event >= 2 * count:
                ending, index = divmod(event - 2 * count, len(slowed))
                slow[replica := slowed[index] // job.replica_gpus] += 1 - 2 * ending
                self.slow_replicas[moment] = -(not slow[replica]) if ending else slow[replica] == 1
                continue
            ending, index = divmod(event, count)
            sign = 1 - 2 * ending
            for gpu in range(firsts[index], firsts[index] + sizes[index]):
                out[gpu] += sign
                if out[gpu] == 1 - ending:
                    levels, before = damage[gpu // job.replica_gpus], lost[gpu // job.tp]
                    worst = max(+levels, default=0)
                    levels[before] -= 1
                    levels[before + sign] += 1
                    lost[gpu // job.tp] += sign
                    self.down[moment] += sign
                    changes["domains"].append((moment, max(before, before + sign), sign))
                    if (now := max(+levels, default=0)) != worst:
                        changes["replicas"].append((moment, max(now, worst), sign))
        self.slow_replicas, self.down = self.slow_replicas.cumsum(), self.down.cumsum()
        self._changes = {unit: np.array(found, int).reshape(-1, 3).T for unit, found in changes.items()}
        self.worst = int(self._changes["domains"][1].max(initial=0))

    def at_least(self, unit: str, lost: int) -> np.ndarray:
        """Counts the units that lack at least so many GPUs at each moment. A replica goes by its worst domain."""
        moments, levels, signs = self._changes[unit]
        return np.bincount(moments[levels == lost], signs[levels == lost], len(self.at_s)).cumsum().astype(int)

    def mean(self, values: np.ndarray) -> float:
        return float(values @ self.lengths_s / self.span_s)

    def usually_at_most(self, values: np.ndarray, share: float = COVERED) -> float:
        order = np.argsort(values)
        return float(values[order][np.searchsorted(self.lengths_s[order].cumsum(), share * self.span_s)])


def _speeds(job: SimulatedJob, history: FaultHistory, policy: str, spare_domains: int) -> np.ndarray:
    """Returns the speed at each moment, relative to that with no GPU out. Spares replace the worst domains."""
    if policy == "restart":
        return 1.0 * (history.at_least("domains", 1) <= spare_domains)
    # Assumed: a clock goes with the cube root of the power.
    gain = (1 + job.power_boost) ** (1 / 3) if policy == "ntp-power" else 1
    shedding, waiting = np.ones((2, len(history.at_s)))
    before, shed_before, domains = 1.0, 1.0, job.replica_gpus // job.tp
    for lost in range(1, history.worst + 1):
        speed = 0.0 if policy == "drop-replica" else min(job.speed(lost) * gain, before)
        shed = int(speed * job.replica_batch + 1e-9) / job.replica_batch if job.replica_batch else speed
        left = np.maximum(history.at_least("domains", lost) - spare_domains, 0)
        hit = -(-left // domains) if job.pack else np.minimum(history.at_least("replicas", lost), left)
        shedding -= hit / job.replicas * (shed_before - shed)
        if not speed:
            waiting *= 1 - hit / job.replicas
            break
        waiting[hit > 0] = speed  # Where a whole sequence is too much to shed, the others wait instead.
        before, shed_before = speed, shed
    return np.maximum(shedding, waiting).clip(0, 1)


def simulate(job: SimulatedJob, history: FaultHistory, policy: str, rolls: np.ndarray) -> Outcome:
    """Simulates one policy. `rolls` has a number from 0 to 1 for each moment, and is the same for every policy."""
    damaged = history.at_least("domains", 1)
    needed = int(history.usually_at_most(damaged)) * job.tp
    if policy != "restart":  # Whole replicas may make up for the loss with fewer GPUs.
        short = history.usually_at_most((1 - _speeds(job, history, policy, 0)) * job.replicas)
        needed = min(needed, int(np.ceil(short - 1e-9)) * job.replica_gpus)
    options = {job.spares or 0}
    if job.spares is None and policy == "restart":
        options |= {int(history.usually_at_most(damaged, share)) * job.tp for share in SPARE_SHARES}
    outcomes = (_with_spares(job, history, policy, rolls, spares, needed) for spares in sorted(options))
    return max(outcomes, key=lambda outcome: outcome.shares["productive"])


def _with_spares(
    job: SimulatedJob, history: FaultHistory, policy: str, rolls: np.ndarray, spares: int, needed: int
) -> Outcome:
    speeds = _speeds(job, history, policy, spares // job.tp)
    covered = history.at_least("domains", 1) <= spares // job.tp
    slow = history.slow_replicas > 0 if policy == "restart" else history.slow_replicas / job.replicas
    rates = speeds * (1 - slow * (1 - 1 / job.straggler_slowdown))

    # A fault in a domain that is idle already stops nothing, unless a spare has its place. A repair is a change too.
    levels = range(1, history.worst + 1)
    idle = next((lost for lost in levels if not policy.startswith("ntp") or not job.speed(lost)), history.worst)
    harm = sum((history.at_least("domains", lost) for lost in levels[:idle]), np.zeros(len(speeds), int))
    change = np.diff(harm, prepend=0) * history.during
    change[history.struck & covered] = 1
    running, was_running = speeds > 0, np.append(True, speeds[:-1] > 0)
    failed, resumed = (change > 0) & was_running, running & ~was_running & history.during
    back = failed & (~running | (rolls < (1 if policy == "restart" else rollback_share(job))))
    regrouping_s = (change != 0) * (policy != "restart") * job.regroup_s + failed * job.step_s / 2
    pauses_s = np.where(back | resumed, job.restart_s, regrouping_s) * running
    free_s = np.maximum.accumulate(history.at_s + pauses_s)
    paused_s = (free_s - history.at_s).clip(0, history.lengths_s) * running
    active_s = (history.lengths_s - paused_s) * running

    clock_s, work_s = np.append(0, active_s.cumsum()), np.append(0, (active_s * rates).cumsum())
    returns = np.flatnonzero(back)
    returns = returns[np.diff(clock_s[returns], prepend=0) > 0]  # With no work in between, two faults are one.
    interval_s, stall_s = job.checkpoint_interval_s, job.checkpoint_stall_s
    if not interval_s and len(returns):
        interval_s = max(best_interval_s(stall_s, clock_s[-1] / len(returns)), job.step_s, 1e-3)
    repeated_s = stalls_s = 0.0
    if interval_s:
        since_s = np.append(0, clock_s[returns])[:-1]
        saved_s = clock_s[returns] - (clock_s[returns] - since_s) % (interval_s + stall_s)
        repeated_s = float((work_s[returns] - np.interp(saved_s, clock_s, work_s)).sum())
        stalls_s = (work_s[-1] - repeated_s) * stall_s / (interval_s + stall_s)
    seconds = {
        "productive": work_s[-1] - repeated_s - stalls_s,
        "lost_capacity": (history.lengths_s - paused_s) @ (1 - speeds),
        "straggler_waits": active_s @ (speeds - rates),
        "recovery": paused_s.sum(),
        "repeated_work": repeated_s,
        "checkpoint_stalls": stalls_s,
        "spares": history.span_s * spares / job.gpus,
    }
    shares = {cause: float(value / (history.span_s + seconds["spares"])) for cause, value in seconds.items()}
    return Outcome(history.mean(1 - speeds), shares, needed, spares, interval_s, speeds)
