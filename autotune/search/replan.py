"""What a profile says of a world that has changed since: fewer ranks, or slower links."""

from collections import Counter
from collections.abc import Iterator

from autotune.cost.lookup import Lookup
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.search.sampler import Sampler
from autotune.search.space import Space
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


def fewer_ranks_model(profile: Profile, plan: Plan, shape: ModelShape) -> CostModel:
    assert plan.global_batch and plan.seq_len
    return CostModel(profile.model_copy(update={"speeds": None}), shape, plan.global_batch, plan.seq_len)


def advise(profile: Profile, plan: Plan, shape: ModelShape, limit_bytes: int, world_size: int) -> Iterator[Plan]:
    """A plan that has a second copy of its state keeps one, if that fits."""
    if profile.hardware.hosts:  # The count alone does not say which ranks share a host.
        return
    model, survives = fewer_ranks_model(profile, plan, shape), resolve(plan, shape).survives
    for surviving in (True, False) if survives and world_size > 1 else (False,):
        space = Space(shape, world_size, plan.global_batch or 1, surviving=surviving, splits=model.splits)
        if best := Sampler(space, model, limit_bytes, seed=0).optimum():
            yield as_plan(space.layout(best)).model_copy(update={"compile": plan.compile})
            return
