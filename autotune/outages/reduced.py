"""What a plan's replica is, and its speed at a reduced degree by the cost model."""

from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

from autotune.scale.cluster import Cluster
from autotune.scale.predict import model_to_predict, predict_layout
from autotune.search.cost import CostModel, Prediction
from autotune.search.site import Site
from profiles.degrees import degree_groups
from trainer.errors import InputError
from trainer.layout.shards import Layout, resolve
from trainer.plan import Plan
from trainer.units import format_bytes


class Replica:
    """One domain of each stage. A domain is as wide as the plan's widest group."""

    def __init__(self, layout: Layout, site: Site, size: tuple[int, int], limit_bytes: int, origin: str) -> None:
        self._layout, self._site, self._size, self._limit_bytes = layout, site, size, limit_bytes
        self._degrees = {name: len(groups[0]) for name, groups in layout.groups.items()}
        self.tp, ranks = max(self._degrees.values()), len(layout.stages[0])
        even = all(len(g) * len(g[0]) == ranks and self.tp % len(g[0]) == 0 for g in layout.groups.values())
        if not even or any(len(stage) != ranks for stage in layout.stages) or layout.shares:
            raise InputError(
                f"{origin}: has groups, stages or shares of unequal sizes, so its replicas differ. Give an even plan."
            )
        self.gpus, self._count = self.tp * len(layout.stages), ranks // self.tp
        self.batch = -(-size[0] // self._count)
        # With ZeRO, or with one replica, some state has a single holder.
        self.survives = all(len(g) > 1 and not layout.zero.get(name) for name, g in layout.groups.items())
        whole = predict_layout(layout, site, *size)
        if whole.peak_memory_bytes > limit_bytes:
            raise InputError(
                f"{origin}: is predicted to need {format_bytes(whole.peak_memory_bytes)} a rank, of "
                f"{format_bytes(limit_bytes)}, with no GPU out. Check --hardware and --memory-limit."
            )
        self.step_s = whole.step_time_s

    def _predict(self, ranks: int, recompute: bool) -> Prediction:
        layout, node = self._layout, max(self._site.hosts)
        hosts = (node,) * (ranks // node) + (ranks % node,) * bool(ranks % node)
        firsts = dict(zip(layout.stages, accumulate([ranks] * len(layout.stages), initial=0), strict=False))
        groups = {
            block.name: degree_groups(hosts, min(self._degrees[block.name], ranks), firsts[layout.ranks(block)])
            for block in layout.shape.blocks
        }
        everything = frozenset(block.name for block in layout.shape.blocks[1:-1])
        small = replace(layout, groups=groups, recomputed=everything if recompute else layout.recomputed)
        site = Site(self._site.costs, hosts * len(firsts), None, (Fraction(self._count),) * ranks * len(firsts))
        return CostModel(site, layout.shape, *self._size).predict(small)

    def speed(self, lost: int) -> float:
        """The slowest stage sets the pace, so all are costed as reduced. It recomputes if it must, to fit."""
        if lost >= self.tp:
            return 0.0
        whole = self._predict(self.tp, False)
        for recompute in (False, True):
            if (found := self._predict(self.tp - lost, recompute)).peak_memory_bytes <= self._limit_bytes:
                return min(whole.step_time_s / found.step_time_s, 1.0)
        return 0.0


def replica_of(plan: Plan, cluster: Cluster, model: str | None, limit_bytes: int | None, trusted: bool) -> Replica:
    source, size = model_to_predict(plan, model, trusted)
    site = cluster.site(source, size[1], plan.world_size)
    return Replica(resolve(plan, source.shape), site, size, limit_bytes or cluster.usable_bytes, plan._origin)
