"""A profile that is made by formula, for tests of the search's arithmetic."""

import math
import random

from autotune.cost.lookup import Lookup
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.planner.space import ANY
from profiles.degrees import block_degrees
from profiles.format import BlockSample, CollectiveSample, Hardware, OptimizerSample, Profile
from trainer.layout.splits import split_of

BYTES_PER_S = 1e7


def ideal_profile(shape, world_size, seed=None, recomputations=(False, "light", True), splits=False, **changes):
    """Compute that is linear in units and tokens, over links with no latency, and no overlap.

    A seed makes each figure up to twice or half that.
    """
    rng = random.Random(seed)

    def noisy(value):
        return value if seed is None else value * 2 ** rng.uniform(-1, 1)

    blocks = [
        BlockSample(
            block=name,
            split=split,
            degree=degree,
            units=len(units),
            tokens=1,
            recompute=recompute,
            forward_s=noisy(1e-5 * len(units) / split_of(block, split).total(block)),
            backward_s=noisy(2e-5 * len(units) / split_of(block, split).total(block)),
            saved_bytes=int(noisy({True: 100, "light": 900 // degree, False: 2000 // degree}[recompute])),
            peak_bytes=2000 // degree,
        )
        for name, (block, *_) in shape.classes.items()
        for split in block.splits[: None if splits else 1]
        for degree in block_degrees(block, (world_size,), split)
        for units in split_of(block, split).units(block, degree)
        for recompute in recomputations
    ]
    ops = ("all_gather", "reduce_scatter", "all_reduce", *(["all_to_all"] if splits else []))
    fields = {
        "precision": "fp32",
        "hardware": Hardware(device_type="cpu", devices=[]),
        "overlap": 0.0 if seed is None else rng.random(),
        "blocks": blocks,
        "collectives": [CollectiveSample(op=op, ranks=2, bytes=1, time_s=noisy(1 / BYTES_PER_S)) for op in ops],
        "optimizer": [OptimizerSample(elements=1, time_s=1e-12 if seed is None else noisy(1e-8))],
    }
    return Profile.model_construct(**fields | changes)


def planner_for(profile, shape, world_size, rows, seq_len, limit_bytes=2**40, asked=ANY):
    return Planner(Topology(Lookup(profile), (world_size,)), shape, rows, seq_len, limit_bytes, asked)


def pipelines(planner, limit_bytes=math.inf):
    """Returns the best pipeline of every family."""
    return [each.strategy for each in planner.candidates(1000, limit_bytes=limit_bytes) if each.strategy.stages]
