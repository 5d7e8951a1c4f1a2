"""Random plans for small and unequal cards."""

from tests.tiny import random_pipeline, random_plan
from trainer import Plan

KINDS = ["optimizer", "weights", "activations"]


def with_offload(rng, plan):
    """Gives each block its own kinds, and the ranks unequal shares of the state."""
    fields = plan.model_dump(exclude_none=True)
    for block in fields["blocks"].values():
        block["offload"] = rng.sample(KINDS, rng.randint(0, 3))
    fields["offload"] = rng.sample(KINDS, rng.randint(1, 3))
    for end in ("embed", "head"):
        fields["blocks"].get(end, {}).pop("offload", None)
    if rng.random() < 0.6:
        fields["state_shares"] = [rng.choice([0.001, 1.0, 2.0, 5.0]) for _ in range(plan.world_size)]
    return Plan(**fields)


def offloading_plans(rng, world_size, tied):
    for micro_batches in (1, 3):
        yield with_offload(
            rng, random_plan(rng, world_size, tied=tied).model_copy(update={"micro_batches": micro_batches})
        )
    if world_size > 1:
        yield with_offload(rng, random_pipeline(rng, world_size, 2, 2))
