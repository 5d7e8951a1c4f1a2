"""The best plan, by a profile, for fewer ranks than it was measured on."""

from collections.abc import Iterator

from autotune.cost.model import CostModel
from autotune.search.sampler import Sampler
from autotune.search.space import Space
from profiles.format import Profile
from trainer.layout.shape import ModelShape
from trainer.layout.shards import as_plan, resolve
from trainer.plan import Plan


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
