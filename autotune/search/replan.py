"""What a profile says of a world that has changed since: fewer ranks, or slower links."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

from autotune.cost.lookup import Lookup
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.search.sampler import Sampler
from autotune.search.space import Space
from autotune.strategy import Strategy
from profiles.degrees import Hosts
from profiles.format import CollectiveSample, Profile
from trainer.layout.shape import ModelShape
from trainer.layout.shards import as_plan, resolve
from trainer.plan import Plan
from trainer.run.tuner import Situation


def model_in(situation: Situation, profile: Profile, shape: ModelShape, rows: int, seq_len: int) -> CostModel:
    """Every link of a slow one's kind, inside hosts or between them, is taken to be as slow."""
    host_of = [host for host, ranks in enumerate(profile.hardware.ranks_by_host) for _ in range(ranks)]
    inside = any(host_of[a] == host_of[b] for a, b in situation.slow_links)

    def slowed(sample: CollectiveSample) -> CollectiveSample:
        share = 1 if sample.op == "send_recv" else (1 - 1 / sample.ranks) * (2 if sample.op == "all_reduce" else 1)
        least_s = share * sample.bytes * situation.byte_s if inside or sample.between_hosts else 0
        return sample.model_copy(update={"time_s": max(sample.time_s, least_s)})

    costs = Lookup(profile.model_copy(update={"collectives": list(map(slowed, profile.collectives))}))
    hosts = tuple(Counter(host_of[worker] for worker in situation.workers).values())
    speeds = tuple(profile.speeds[worker] for worker in situation.workers) if profile.speeds else None
    return CostModel(Topology(costs, hosts, speeds), shape, rows, seq_len)


class Advice:
    """The solver's plan for the ranks that are left. A plan that has a second copy keeps one, if that fits."""

    def __init__(self, profile: Profile, plan: Plan, shape: ModelShape, limit_bytes: int) -> None:
        self._costs, self._plan, self._shape, self._limit_bytes = Lookup(profile), plan, shape, limit_bytes
        self._solved = cache(self._solve)

    def model(self, hosts: Hosts, copies: int = 1) -> CostModel:
        """It takes the ranks to be equally fast. The run finds those that are not."""
        assert self._plan.global_batch and self._plan.seq_len
        return CostModel(Topology(self._costs, hosts), self._shape, self._plan.global_batch, self._plan.seq_len, copies)

    def _space(self, hosts: Hosts, copies: int, surviving: bool = False) -> Space:
        rows, splits = self._plan.global_batch or 1, self._costs.splits
        return Space(self._shape, sum(hosts), rows, surviving=surviving, hosts=hosts, splits=splits, copies=copies)

    def _solve(self, hosts: Hosts) -> Strategy | None:
        has_replicas = self._plan.copies == 1 and sum(hosts) > 1 and resolve(self._plan, self._shape).survives
        for copies, surviving in dict.fromkeys(
            [(self._plan.copies, has_replicas), (self._plan.copies, False), (1, False)]
        ):
            space = self._space(hosts, copies, surviving)
            if best := Sampler(space, self.model(hosts, copies), self._limit_bytes, seed=0).optimum():
                return best
        return None

    def __call__(self, hosts: Hosts) -> Iterator[Plan]:
        """With no stages, it does not matter which host has lost the rank. So one solution serves for all."""
        best = self._solved(tuple(sorted(hosts, reverse=True)))
        if best and best.stages:
            best = self._solved(hosts)
        if best:
            layout = self._space(hosts, best.step.copies).layout(best)
            yield as_plan(layout).model_copy(update={"compile": self._plan.compile})
