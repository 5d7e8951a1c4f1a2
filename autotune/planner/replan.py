"""Plans for a world that has changed since its profile was made, by losing ranks or by slower links."""

import time
from collections import Counter
from collections.abc import Iterator

from autotune.cost.lookup import HardwareCosts, Lookup
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.planner.space import ANY, Constraints
from autotune.strategy import Strategy
from profiles.degrees import Hosts
from profiles.format import CollectiveSample, Profile
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shape import ModelShape
from trainer.limits import MemoryLimits
from trainer.plan import Plan
from trainer.run.controller.tuner import ClusterState

MOST_FREE = 8  # More ranks stay near the tuned plan, which is far quicker to solve and moves less state.
MOST_S = 5.0  # The survivors wait so long for a plan that replicates its state, and as long again for any other.


def topology_in(cluster: ClusterState, profile: Profile) -> Topology:
    """Every link of a slow one's kind, inside hosts or between them, is taken to be as slow."""
    host_of = [host for host, ranks in enumerate(profile.hardware.ranks_by_host) for _ in range(ranks)]
    inside = any(host_of[a] == host_of[b] for a, b in cluster.slow_links)

    def slowed(sample: CollectiveSample) -> CollectiveSample:
        share = 1 if sample.op == "send_recv" else (1 - 1 / sample.ranks) * (2 if sample.op == "all_reduce" else 1)
        least_s = share * sample.bytes * cluster.byte_s if inside or sample.between_hosts else 0
        return sample.model_copy(update={"time_s": max(sample.time_s, least_s)})

    costs = Lookup(profile.model_copy(update={"collectives": list(map(slowed, profile.collectives))}))
    hosts = tuple(Counter(host_of[worker] for worker in cluster.workers).values())
    speeds = tuple(profile.speeds[worker] for worker in cluster.workers) if profile.speeds else None
    return Topology(costs, hosts, speeds)


class Advice:
    """Gives a run the planner's choice for the ranks that are left. Replicated state stays replicated, if that fits."""

    def __init__(self, costs: HardwareCosts, plan: Plan, shape: ModelShape, limits: MemoryLimits) -> None:
        assert plan.size
        self._costs, self._plan, self._shape, self._limits = costs, plan, shape, limits.for_any_rank()
        self._size, self._layout = plan.size, resolve(plan, shape)
        self._flat: dict[Hosts, Strategy] = {}  # With no stages, it does not matter which host has lost the rank.

    def _planner(self, hosts: Hosts, asked: Constraints = ANY) -> Planner:
        """It takes the ranks to be equally fast, and as small as the smallest. The run finds those that are slow."""
        size = self._size.in_rows(sum(hosts), bool(self._costs.documents))
        return Planner(Topology(self._costs, hosts).within(self._limits), self._shape, *size, self._limits.most, asked)

    def _solve(self, hosts: Hosts) -> Strategy | None:
        own = self._plan.copies
        has_replicas = own == 1 and sum(hosts) > 1 and self._layout.survives
        like = Strategy.of(self._layout) if sum(hosts) > MOST_FREE else None
        for copies, surviving in dict.fromkeys([(own, has_replicas), (own, False), (1, False)]):
            asked = Constraints(copies, surviving, like, deadline=time.monotonic() + MOST_S)
            if found := self._planner(hosts, asked).best():
                return found.strategy
        return None

    def __call__(self, hosts: Hosts) -> Iterator[Plan]:
        if best := self._flat.get(sizes := tuple(sorted(hosts))) or self._solve(hosts):
            if not best.stages:
                self._flat[sizes] = best
            yield as_plan(self._planner(hosts).space.layout(best)).model_copy(update={"compile": self._plan.compile})
