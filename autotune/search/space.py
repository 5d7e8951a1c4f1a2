"""The plans that the search can reach: for each class of identical blocks, how many of them take each degree."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement, permutations, product
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from profiles.degrees import block_degrees, degree_groups
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.plan import BlockPlan

# For each class, the degree of each of its blocks, falling with depth. The last layers end their backward first, so
# that is where a low degree's large gradient sums have the most compute to hide behind.
Degrees = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Candidate:
    degrees: Degrees
    micro_batches: int = 1
    recomputed: int = 0  # How many blocks, in the order of Space.recompute_order.
    zero: int = 0  # 1 puts every block under ZeRO-1. Each more puts one under ZeRO-3, in the order of Space.zero_order.


@dataclass(frozen=True)
class BlockClass:
    name: str
    members: tuple[tuple[str, ...], ...]  # Each member is a block, or the tied embed and head.
    options: tuple[int, ...]

    @property
    def stride(self) -> int:
        """Plans that differ in fewer members than this are too alike for a short trial to tell apart."""
        return math.ceil(len(self.members) / 4)

    def counter(self, degree: int) -> str:
        return f"{self.name}.layers_at_tp{degree}"


class Space:
    def __init__(self, shape: ModelShape, world_size: int, rows: int) -> None:
        self.shape, self.world_size = shape, world_size
        kinds = Counter(blocks[0].kind for blocks in shape.classes.values())
        self.classes = []
        for blocks in shape.classes.values():
            first, options = blocks[0], tuple(block_degrees(blocks[0], world_size))
            if shape.tied and first.kind == "embed":
                self.classes.append(BlockClass("vocabulary", (("embed", "head"),), options))
            elif not (shape.tied and first.kind == "head"):
                name = first.kind if kinds[first.kind] == 1 else f"{first.kind}_like_{first.layer}"
                self.classes.append(BlockClass(name, tuple((block.name,) for block in blocks), options))
        # An MLP frees more memory for its time than an attention does.
        self.recompute_order = [block.name for kind in ("mlp", "attn") for block in shape.blocks if block.kind == kind]
        # Largest first, as ZeRO-3 frees 4 to 8 bytes an element, and each block costs its gathers' latency.
        self._by_size = sorted(shape.blocks, key=lambda block: -sum(p.elements(p.whole) for p in block.params))
        sizes = {math.ceil(world_size * 2.0**power) for power in range(-world_size.bit_length(), rows.bit_length() + 1)}
        self.micro_batch_options = sorted({math.ceil(rows / size) for size in sizes})

    def uniform(self) -> list[Degrees]:
        shared = set.intersection(*(set(cls.options) for cls in self.classes))
        return [tuple((degree,) * len(cls.members) for cls in self.classes) for degree in sorted(shared)]

    def size(self) -> int:
        return math.prod(math.comb(len(c.members) + len(c.options) - 1, len(c.members)) for c in self.classes)

    def everything(self) -> Iterator[Degrees]:
        return product(*(combinations_with_replacement(cls.options[::-1], len(cls.members)) for cls in self.classes))

    def by_kind(self) -> Iterator[Degrees]:
        """Plans with one degree for each kind of block."""
        kinds = [cls.name.partition("_")[0] for cls in self.classes]
        options = {kind: cls.options for kind, cls in zip(kinds, self.classes, strict=True)}
        for choice in product(*options.values()):
            caps = dict(zip(options, choice, strict=True))
            yield tuple(
                (max(d for d in cls.options if d <= caps[kind]),) * len(cls.members)
                for kind, cls in zip(kinds, self.classes, strict=True)
            )

    def neighbours(self, degrees: Degrees) -> Iterator[Degrees]:
        """Plans in which one, some or all of the blocks of one class and degree take another degree."""
        for index, (cls, current) in enumerate(zip(self.classes, degrees, strict=True)):
            counts = Counter(current)
            for old, new in permutations(cls.options, 2):
                for moved in sorted({min(n, counts[old]) for n in (1, cls.stride, len(current))} - {0}):
                    changed = counts + Counter({new: moved}) - Counter({old: moved})
                    yield (*degrees[:index], tuple(sorted(changed.elements(), reverse=True)), *degrees[index + 1 :])

    def distinct(self, a: Degrees, b: Degrees) -> bool:
        return any(
            (Counter(x) - Counter(y)).total() >= cls.stride for cls, x, y in zip(self.classes, a, b, strict=True)
        )

    def distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {}
        for cls in self.classes:
            if len(cls.members) == 1:
                found[f"{cls.name}.tp"] = CategoricalDistribution(cls.options)
            else:
                found |= {cls.counter(degree): IntDistribution(0, len(cls.members)) for degree in cls.options[1:]}
        return found

    def to_params(self, degrees: Degrees) -> dict[str, int]:
        params = {}
        for cls, chosen in zip(self.classes, degrees, strict=True):
            if len(cls.members) == 1:
                params[f"{cls.name}.tp"] = chosen[0]
            else:
                params |= {cls.counter(degree): chosen.count(degree) for degree in cls.options[1:]}
        return params

    def as_trial(self, candidate: Candidate) -> tuple[dict[str, int], dict[str, BaseDistribution]]:
        """All that the search chooses, as the study shows it."""
        chosen = {"micro_batches": candidate.micro_batches, "recomputed_blocks": candidate.recomputed}
        chosen |= {"zero1": min(candidate.zero, 1), "zero3_blocks": max(candidate.zero - 1, 0)}
        ranges = {
            "micro_batches": IntDistribution(1, self.micro_batch_options[-1]),
            "recomputed_blocks": IntDistribution(0, len(self.recompute_order)),
            "zero1": IntDistribution(0, 1),
            "zero3_blocks": IntDistribution(0, len(self.shape.blocks)),
        }
        return self.to_params(candidate.degrees) | chosen, self.distributions() | ranges

    def from_params(self, params: Mapping[str, Any]) -> Degrees:
        """Blocks that are left over take degree 1. Counts that add up to too many are scaled down."""
        degrees: list[tuple[int, ...]] = []
        for cls in self.classes:
            size = len(cls.members)
            if size == 1:
                degrees.append((params[f"{cls.name}.tp"],))
                continue
            counts = {degree: params[cls.counter(degree)] for degree in cls.options[:0:-1]}
            total = max(sum(counts.values()), size)
            chosen = [degree for degree, count in counts.items() for _ in range(math.ceil(count * size / total))]
            degrees.append(tuple([*chosen, *[1] * size][:size]))
        return tuple(degrees)

    def tp(self, degrees: Degrees) -> dict[str, int]:
        chosen = {
            name: degree
            for cls, of_class in zip(self.classes, degrees, strict=True)
            for member, degree in zip(cls.members, of_class, strict=True)
            for name in member
        }
        return {block.name: chosen[block.name] for block in self.shape.blocks}

    def zero_order(self, degrees: Degrees) -> list[str]:
        """The blocks that have replicas. A tied head goes with the embedding."""
        tp, tied = self.tp(degrees), self.shape.tied
        return [b.name for b in self._by_size if tp[b.name] < self.world_size and not (tied and b.kind == "head")]

    def layout(self, candidate: Candidate) -> Layout:
        groups = {name: degree_groups(self.world_size, degree) for name, degree in self.tp(candidate.degrees).items()}
        recomputed = frozenset(self.recompute_order[: candidate.recomputed])
        order = self.zero_order(candidate.degrees) if candidate.zero else []
        zero = {name: 3 if place < candidate.zero else 1 for place, name in enumerate(order, 1)}
        if self.shape.tied and "embed" in zero:
            zero["head"] = zero["embed"]
        return Layout(self.shape, groups, recomputed, candidate.micro_batches, zero)

    def blocks(self, candidate: Candidate) -> dict[str, BlockPlan]:
        layout, blocks = self.layout(candidate), {}
        for name, groups in layout.groups.items():
            saving: dict[str, Any] = {"recompute": name in layout.recomputed or None, "zero": layout.zero.get(name)}
            if len(set(map(len, groups))) == 1:
                blocks[name] = BlockPlan(tp=len(groups[0]), **saving)
            else:
                blocks[name] = BlockPlan(groups=[list(group) for group in groups], **saving)
        return blocks
