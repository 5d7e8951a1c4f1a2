"""The degrees that are profiled, and so searched."""

from functools import cache

from trainer.layout.shape import Block
from trainer.layout.shards import Groups, split


@cache
def degree_groups(world_size: int, degree: int) -> Groups:
    """The fewest near-equal groups of at most `degree` ranks: 4 and 3, for degree 4 on 7 ranks."""
    return split(range(world_size), -(-world_size // degree))


def world_degrees(world_size: int) -> list[int]:
    """The divisors of the world size, and the uneven degrees nearest to the powers of two."""
    asked = [d for d in range(1, world_size + 1) if world_size % d == 0 or d.bit_count() == 1]
    return sorted({max(map(len, degree_groups(world_size, degree))) for degree in asked})


def block_degrees(block: Block, world_size: int) -> list[int]:
    return [degree for degree in world_degrees(world_size) if degree <= block.units]
