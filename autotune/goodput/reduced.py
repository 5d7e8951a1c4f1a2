"""Finds a plan's data-parallel replica, and predicts its speed at a reduced degree."""

import warnings
from dataclasses import replace
from functools import cache
from itertools import accumulate

from autotune.cost.figures import model_to_predict, predict_layout
from autotune.cost.hardware import PlannedCluster
from autotune.cost.model import CostModel, Prediction
from autotune.cost.topology import Topology
from autotune.goodput.options import SimulatedJob
from profiles.degrees import degree_groups, fill_hosts
from trainer.errors import InputError
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.limits import Sizes
from trainer.plan import RECOMPUTATIONS, Plan
from trainer.units import format_bytes


class Replica:
    """A replica has one domain in each stage. A domain is as wide as the plan's widest group."""

    def __init__(
        self, layout: Layout, topology: Topology, size: tuple[int, int], limit_bytes: int, origin: str
    ) -> None:
        self._layout, self._topology, self._size, self._limit_bytes = layout, topology, size, limit_bytes
        self._degrees = {name: len(groups[0]) for name, groups in layout.groups.items()}
        self.tp, ranks = max(self._degrees.values()), len(layout.stages[0])
        even = all(len(g) * len(g[0]) == ranks and self.tp % len(g[0]) == 0 for g in layout.groups.values())
        if not even or any(len(stage) != ranks for stage in layout.stages) or layout.shares or layout.widths:
            raise InputError(
                f"{origin}: has unequal groups, stages, shares or widths, so its replicas differ. Give an even plan."
            )
        self.gpus, self._count = self.tp * len(layout.stages), ranks // self.tp
        self.batch = -(-size[0] // self._count)
        # With ZeRO, or with one replica, some state has a single holder, unless the plan has state replicas.
        replicated = all(len(g) > 1 and not layout.options_of(name).zero_stage for name, g in layout.groups.items())
        self.survives = (replicated and self._count > 1) or layout.step.copies > 1
        whole = predict_layout(layout, topology, *size)
        if whole.peak_memory_bytes > limit_bytes:
            raise InputError(
                f"{origin}: is predicted to need {format_bytes(whole.peak_memory_bytes)} a rank, of "
                f"{format_bytes(limit_bytes)}, with no GPU out. Check --hardware and --memory-limit."
            )
        self.step_s = whole.step_time_s

    def _predict(self, layout: Layout, ranks: int) -> Prediction:
        hosts = fill_hosts(ranks, max(self._topology.hosts))
        firsts = dict(zip(layout.stages, accumulate([ranks] * len(layout.stages), initial=0), strict=False))
        groups = {
            block.name: degree_groups(hosts, min(self._degrees[block.name], ranks), firsts[layout.ranks(block)])
            for block in layout.shape.blocks
        }
        topology = Topology(self._topology.costs, hosts * len(firsts), None, (self._count,) * ranks * len(firsts))
        return CostModel(topology, layout.shape, *self._size).predict(replace(layout, groups=groups))

    def speed(self, lost: int) -> float:
        """Prices every stage as reduced, since the slowest sets the pace. The replica saves memory if it must."""
        if lost >= self.tp:
            return 0.0
        own = self._layout
        sharded = own.with_option("zero", {name: own.options_of(name).zero or 1 for name in own.groups})
        most = max(self.batch, own.micro_batches)
        passes = sorted({min(own.micro_batches * factor, most) for factor in (1, 2, 4, 8)})
        frugal = (
            base.recomputing(mode).with_micro_batches(n)
            for mode in RECOMPUTATIONS
            for base in (own, sharded)
            for n in passes
        )
        for layouts in ([own], frugal):
            found = [self._predict(layout, self.tp - lost) for layout in layouts]
            if times_s := [each.step_time_s for each in found if each.peak_memory_bytes <= self._limit_bytes]:
                return min(self._predict(own, self.tp).step_time_s / min(times_s), 1.0)
        least = format_bytes(min(each.peak_memory_bytes for each in found))
        warnings.warn(
            f"At degree {self.tp - lost} the plan needs at least {least} "
            f"a rank, of {format_bytes(self._limit_bytes)}, so such a replica is dropped. A plan for a lower "
            "--memory-limit leaves more room.",
            stacklevel=2,
        )
        return 0.0


def under_plan(
    job: SimulatedJob, plan: Plan, cluster: PlannedCluster, model: str | None, asked: Sizes | None, trusted: bool
) -> SimulatedJob:
    """Gives the job the plan's sizes and its predicted times."""
    source, size = model_to_predict(plan, model, trusted)
    topology = cluster.topology(source, size[1], plan.world_size)
    if (limits := cluster.limits(plan.world_size, asked)).unequal or cluster.mixed:
        raise InputError("The simulation is of equal GPUs. Give --hardware one kind, and --memory-limit one size.")
    replica = Replica(resolve(plan, source.shape), topology, size, limits.most, plan.origin)
    if (job.tp or replica.tp, job.replica_gpus or replica.gpus) != (replica.tp, replica.gpus):
        raise InputError(
            f"{plan.origin} has tp {replica.tp} and replicas of {replica.gpus} GPUs. Leave out those options."
        )
    job = replace(job, gpus=plan.world_size, tp=replica.tp, replica_gpus=replica.gpus, survives=replica.survives)
    batch = job.replica_batch or replica.batch
    return replace(job, replica_batch=batch, step_s=replica.step_s, predicted_speed=cache(replica.speed))
