"""The plans that the search can reach: for each class of identical blocks, how many of them take each choice."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, product
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import Hosts, block_degrees, degree_groups, hosts_of, stage_groups
from trainer.layout.balance import shares_by_speed
from trainer.layout.ranges import Groups
from trainer.layout.shape import Kind, ModelShape
from trainer.layout.shards import Layout
from trainer.layout.tokens import attention_groups
from trainer.plan import RECOMPUTATIONS, BlockOptions, Recompute, StepOptions


@dataclass(frozen=True)
class BlockClass:
    name: str
    kind: Kind
    members: tuple[tuple[str, ...], ...]  # Each member is a block, or the tied embed and head.
    degrees: tuple[int, ...]
    recomputations: tuple[Recompute, ...] = (False,)

    def counter(self, degree: int) -> str:
        return f"{self.name}.layers_at_tp{degree}"


def micro_batch_counts(ranks: int, rows: int) -> list[int]:
    """Those that give each rank a power of two of sequences, or of a sequence."""
    sizes = {math.ceil(ranks * 2.0**power) for power in range(-ranks.bit_length(), rows.bit_length() + 1)}
    return sorted({math.ceil(rows / size) for size in sizes})


class Space:
    def __init__(
        self,
        shape: ModelShape,
        world_size: int,
        rows: int,
        degrees_only: bool = False,
        surviving: bool = False,
        speeds: Sequence[float] | None = None,
        hosts: Hosts = (),
        folded: Groups = (),
        degrees: Collection[int] = (),
        compiled: bool = False,
        compiled_by_default: bool = False,
    ) -> None:
        """With `surviving`, it has only the plans that keep a second copy of all their state.

        A world that is `folded` has these stages, and each stands for several copies of itself.
        `degrees` narrows the usual ones. `compiled` is how the profile ran, and `compiled_by_default` is how the
        device runs a plan that does not say.
        """
        self.compiled, self._compiled_by_default = compiled, compiled_by_default
        self._folded = folded
        self.surviving, self._speeds, self.hosts = surviving, speeds, hosts or (world_size,)
        self.shape, self.world_size, self._degrees_only = shape, world_size, degrees_only
        self.zero_stages = (0, 3) if shape.adapters else (0, 1, 3)  # Stage 1 cuts only what frozen weights lack.
        kinds = Counter(blocks[0].kind for blocks in shape.classes.values())
        self.classes = []
        for blocks in shape.classes.values():
            first, options = blocks[0], tuple(block_degrees(blocks[0], self.hosts))
            options = tuple(degree for degree in options if degree < world_size or not surviving)
            options = tuple(degree for degree in options if degree in degrees or not degrees)
            if shape.tied and first.kind == "embed":
                self.classes.append(BlockClass("vocabulary", "embed", (("embed", "head"),), options))
            elif not (shape.tied and first.kind == "head"):
                name = first.kind if kinds[first.kind] == 1 else f"{first.kind}_like_{first.layer}"
                ways = tuple(way for way in RECOMPUTATIONS if way != "light" or first.keeps_matmuls)
                members = tuple((block.name,) for block in blocks)
                self.classes.append(
                    BlockClass(name, first.kind, members, options, (False,) if first.layer is None else ways)
                )
        self.micro_batch_options = [1] if degrees_only else micro_batch_counts(world_size, rows)

    def has_replicas(self, degree: int, ranks: int) -> bool:
        return degree < ranks or bool(self._folded)

    def stage_ranks(self, stages: int) -> Groups:
        return self._folded or stage_groups(self.hosts, stages)

    def choices(self, cls: BlockClass) -> list[BlockStrategy]:
        """A block with one group has no replicas for ZeRO, and the vocabulary has nothing to recompute."""
        if self._degrees_only:
            return list(map(BlockStrategy, cls.degrees))
        return [
            BlockStrategy(degree, BlockOptions(recompute=recompute, zero=zero))
            for degree in cls.degrees
            for recompute in cls.recomputations
            for zero in (self.zero_stages if self.has_replicas(degree, self.world_size) and not self.surviving else [0])
        ]

    def strategy(self, by_class: Iterable[Iterable[BlockStrategy]], micro_batches: int = 1) -> Strategy:
        """From each class's choices, which are made to fall with depth.

        The last layers end their backward first, so that is where a low degree's large gradient sums have the most
        compute to hide behind.
        """

        def depth_order(block: BlockStrategy) -> tuple[int, ...]:
            return block.tp, block.options.recompute is True, block.options.zero, bool(block.options.recompute)

        found = {
            name: choice
            for cls, choices in zip(self.classes, by_class, strict=True)
            for member, choice in zip(cls.members, sorted(choices, key=depth_order, reverse=True), strict=True)
            for name in member
        }
        blocks = {block.name: found[block.name] for block in self.shape.blocks}
        return Strategy(blocks, StepOptions(micro_batches, self.compiled))

    def degrees(self, strategy: Strategy) -> list[list[int]]:
        """For each class, the degree of each of its members."""
        return [[strategy.blocks[name].tp for name, *_ in cls.members] for cls in self.classes]

    def bare(self, strategy: Strategy) -> Strategy:
        """Its degrees alone, with no stages and every option at its default."""
        return Strategy(
            {name: BlockStrategy(tp) for name, tp in strategy.tp.items()}, StepOptions(compile=self.compiled)
        )

    def _of_degrees(self, by_class: Iterable[Iterable[int]]) -> Strategy:
        return self.strategy(map(BlockStrategy, degrees) for degrees in by_class)

    def uniform(self) -> list[Strategy]:
        shared = set.intersection(*(set(cls.degrees) for cls in self.classes))
        return [self._of_degrees([degree] * len(cls.members) for cls in self.classes) for degree in sorted(shared)]

    def everything(self) -> Iterator[Strategy]:
        """That is bare."""
        by_class = (combinations_with_replacement(cls.degrees[::-1], len(cls.members)) for cls in self.classes)
        return map(self._of_degrees, product(*by_class))

    def neighbours(self, strategy: Strategy) -> Iterator[Strategy]:
        """Bare ones, in which one class takes the next degree up or down, in all its members or in half of them."""
        degrees = self.degrees(strategy)
        for index, (cls, current) in enumerate(zip(self.classes, degrees, strict=True)):
            half = len(current) // 2
            for step, moved in ((1, slice(None)), (-1, slice(None)), (1, slice(half, None)), (-1, slice(half or 1))):
                places = [cls.degrees.index(degree) for degree in current]
                places[moved] = [min(max(place + step, 0), len(cls.degrees) - 1) for place in places[moved]]
                yield self._of_degrees([*degrees[:index], [cls.degrees[p] for p in places], *degrees[index + 1 :]])

    def distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {}
        for cls in self.classes:
            if len(cls.members) == 1:
                found[f"{cls.name}.tp"] = CategoricalDistribution(cls.degrees)
            else:
                found |= {cls.counter(degree): IntDistribution(0, len(cls.members)) for degree in cls.degrees[1:]}
        return found

    def to_params(self, strategy: Strategy) -> dict[str, int]:
        params = {}
        for cls, chosen in zip(self.classes, self.degrees(strategy), strict=True):
            if len(cls.members) == 1:
                params[f"{cls.name}.tp"] = chosen[0]
            else:
                params |= {cls.counter(degree): chosen.count(degree) for degree in cls.degrees[1:]}
        return params

    def as_trial(self, strategy: Strategy) -> tuple[dict[str, int], dict[str, BaseDistribution]]:
        """What the search chooses, in counts, as the study shows it."""
        flat = [strategy.blocks[name].options for cls in self.classes for name, *_ in cls.members]
        blocks, step = len(self.shape.blocks), strategy.step
        chosen = {
            "micro_batches": (
                step.micro_batches,
                IntDistribution(1, max(*self.micro_batch_options, step.micro_batches)),
            ),
            "recomputed_blocks": (sum(own.recompute is True for own in flat), IntDistribution(0, blocks - 2)),
            "light_blocks": (sum(own.recompute == "light" for own in flat), IntDistribution(0, blocks - 2)),
            "zero1": (int(any(own.zero for own in flat)), IntDistribution(0, 1)),
            "zero3_blocks": (sum(own.zero == 3 for own in flat), IntDistribution(0, blocks)),
            "stages": (len(strategy.stages) or 1, IntDistribution(1, self.world_size)),
            "compile": (1 if step.compile else 0, IntDistribution(0, 1)),
        }
        params = self.to_params(strategy) | {name: value for name, (value, _) in chosen.items()}
        return params, self.distributions() | {name: values for name, (_, values) in chosen.items()}

    def from_params(self, params: Mapping[str, Any]) -> Strategy:
        """Blocks that are left over take degree 1. Counts that add up to too many are scaled down."""
        degrees: list[tuple[int, ...]] = []
        for cls in self.classes:
            size = len(cls.members)
            if size == 1:
                degrees.append((params[f"{cls.name}.tp"],))
                continue
            counts = {degree: params[cls.counter(degree)] for degree in cls.degrees[:0:-1]}
            total = max(sum(counts.values()), size)
            chosen = [degree for degree, count in counts.items() for _ in range(math.ceil(count * size / total))]
            degrees.append(tuple([*chosen, *[1] * size][:size]))
        return self._of_degrees(degrees)

    def strategy_for(self, layout: Layout) -> Strategy | None:
        """None if the search cannot reach it. Its shares and its compiling are the search's to choose."""
        found = Strategy.of(layout, self.compiled)
        known = all(set(own) <= set(cls.degrees) for cls, own in zip(self.classes, self.degrees(found), strict=True))
        return found if known and self.layout(found).groups == layout.groups else None

    def layout(self, strategy: Strategy) -> Layout:
        if strategy.step.compile == self._compiled_by_default:
            strategy = strategy.with_step(compile=None)
        stages = self.stage_ranks(len(strategy.stages) or 1)
        layout = strategy.layout(
            self.shape, stages, lambda own, tp: degree_groups(hosts_of(self.hosts, own), tp, own[0])
        )
        return (
            replace(layout, shares=shares_by_speed(attention_groups(layout), self._speeds)) if self._speeds else layout
        )
