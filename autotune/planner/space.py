"""The plans that the search can reach: for each class of identical blocks, how many of them take each choice."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import Any, get_args

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import Hosts, block_degrees, degree_groups, hosts_of, stage_groups
from trainer.layout.balance import shares_by_speed
from trainer.layout.ranges import Groups
from trainer.layout.shape import Kind, ModelShape
from trainer.layout.shards import Layout
from trainer.layout.splits import split_of
from trainer.layout.splits.base import members_of
from trainer.plan import RECOMPUTATIONS, Recompute, SplitName, StepOptions


@dataclass(frozen=True)
class BlockClass:
    name: str
    kind: Kind
    members: tuple[tuple[str, ...], ...]  # Each member is a block, or the tied embed and head.
    ways: tuple[
        BlockStrategy, ...
    ]  # Its splits and degrees, with no other option. tp's come first, and 1 is the first.
    recomputations: tuple[Recompute, ...] = (False,)

    @property
    def degrees(self) -> tuple[int, ...]:
        """tp's."""
        return tuple(way.tp for way in self.ways if way.options.split == "tp")

    def counter(self, way: BlockStrategy) -> str:
        return f"{self.name}.layers_at_{way.options.split}{way.tp}"


def _next_degree(cls: BlockClass, way: BlockStrategy, step: int) -> BlockStrategy:
    ladder = [other for other in cls.ways if other.tp == 1 or other.options.split == way.options.split]
    return ladder[min(max(ladder.index(way) + step, 0), len(ladder) - 1)]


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
        splits: Collection[tuple[str, SplitName]] = (),
        copies: int = 1,
    ) -> None:
        """With `surviving`, it has only the plans whose replicas hold all state twice. All plans have `copies`.

        A world that is `folded` has these stages, and each stands for several copies of itself.
        `degrees` narrows the usual ones. `compiled` is how the profile ran, and `compiled_by_default` is how the
        device runs a plan that does not say. `splits` has those besides tp that are offered, as CostModel.splits does.
        """
        self.compiled, self._compiled_by_default = compiled, compiled_by_default
        self._folded, self._copies = folded, copies
        self.surviving, self._speeds, self.hosts = surviving, speeds, hosts or (world_size,)
        self.shape, self.world_size, self.degrees_only = shape, world_size, degrees_only
        self.zero_stages = (0, 3) if shape.adapters else (0, 1, 3)  # Stage 1 cuts only what frozen weights lack.
        kinds = Counter(blocks[0].kind for blocks in shape.classes.values())
        self.classes = []
        for blocks in shape.classes.values():
            first = blocks[0]
            options = tuple(
                BlockStrategy.of(degree, split)
                for split in first.splits
                for degree in block_degrees(first, self.hosts, split)
                if split == "tp" or (first.name, split) in splits
                if degree < world_size or split == "cp" or folded or not surviving
                if degree in degrees or not degrees
            )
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

    def has_replicas(self, cls: BlockClass, way: BlockStrategy, ranks: int) -> bool:
        """Of any of its matrices, on so many ranks."""
        block = self.shape.classes[cls.members[0][0]][0]
        split, one = split_of(block, way.options.split), (range(ranks),)
        return way.tp < ranks or bool(self._folded) or any(split.copies(block, p, one) > 1 for p in block.matrices)

    def stage_ranks(self, stages: int) -> Groups:
        return self._folded or stage_groups(self.hosts, stages)

    def choices(self, cls: BlockClass) -> list[BlockStrategy]:
        """ZeRO needs replicas, and the vocabulary has nothing to recompute."""
        if self.degrees_only:
            return list(cls.ways)
        stages = (0,) if self.surviving else self.zero_stages
        return [
            way._replace(options=way.options._replace(recompute=recompute, zero=zero))
            for way in cls.ways
            for recompute in cls.recomputations
            for zero in (stages if self.has_replicas(cls, way, self.world_size) else [0])
        ]

    def strategy(self, by_class: Iterable[Iterable[BlockStrategy]], micro_batches: int = 1) -> Strategy:
        """From each class's choices, which are made to fall with depth.

        The last layers end their backward first, so that is where a low degree's large gradient sums have the most
        compute to hide behind.
        """

        def depth_order(block: BlockStrategy) -> tuple[object, ...]:
            own = block.options
            return block.tp, own.split, own.recompute is True, own.zero, bool(own.recompute)

        found = {
            name: choice
            for cls, choices in zip(self.classes, by_class, strict=True)
            for member, choice in zip(cls.members, sorted(choices, key=depth_order, reverse=True), strict=True)
            for name in member
        }
        blocks = {block.name: found[block.name] for block in self.shape.blocks}
        return Strategy(blocks, StepOptions(micro_batches, self.compiled, self._copies))

    def ways(self, strategy: Strategy) -> list[list[BlockStrategy]]:
        """For each class, the split and degree of each of its members."""
        return [[strategy.blocks[name].way for name, *_ in cls.members] for cls in self.classes]

    def bare(self, strategy: Strategy) -> Strategy:
        """Its splits and degrees alone, with no stages and every other option at its default."""
        blocks = {name: block.way for name, block in strategy.blocks.items()}
        return Strategy(blocks, StepOptions(compile=self.compiled, copies=self._copies))

    def by_class(self, ways: Iterable[BlockStrategy], micro_batches: int = 1) -> Strategy:
        """All members of a class are alike."""
        alike = ([way] * len(cls.members) for cls, way in zip(self.classes, ways, strict=True))
        return self.strategy(alike, micro_batches)

    def uniform(self) -> list[Strategy]:
        shared = set.intersection(*(set(cls.degrees) for cls in self.classes))
        return [self.by_class([BlockStrategy(degree)] * len(self.classes)) for degree in sorted(shared)]

    @cached_property
    def one_split(self) -> list[Strategy]:
        """Those with ep or cp at one degree in every block that can take it, and all other blocks whole."""
        ways = sorted({way for cls in self.classes for way in cls.ways if way.options.split != "tp"})
        return [self.by_class(way if way in cls.ways else cls.ways[0] for cls in self.classes) for way in ways]

    def everything(self) -> Iterator[Strategy]:
        """That is bare."""
        by_class = (combinations_with_replacement(cls.ways[::-1], len(cls.members)) for cls in self.classes)
        return map(self.strategy, product(*by_class))

    def neighbours(self, strategy: Strategy) -> Iterator[Strategy]:
        """Bare ones, in which one class takes another split, or the next degree up or down in all members or half."""
        ways = self.ways(strategy)
        for index, (cls, current) in enumerate(zip(self.classes, ways, strict=True)):
            half, changes = len(current) // 2, []
            for step, moved in ((1, slice(None)), (-1, slice(None)), (1, slice(half, None)), (-1, slice(half or 1))):
                changes.append(changed := list(current))
                changed[moved] = [_next_degree(cls, way, step) for way in current[moved]]
            changes += [[way] * len(current) for way in cls.ways if way.tp == current[0].tp and way != current[0]]
            yield from (self.strategy([*ways[:index], changed, *ways[index + 1 :]]) for changed in changes)

    def distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {}
        for cls in self.classes:
            if len(cls.members) > 1:
                found |= {cls.counter(way): IntDistribution(0, len(cls.members)) for way in cls.ways[1:]}
                continue
            found[f"{cls.name}.tp"] = CategoricalDistribution(sorted({way.tp for way in cls.ways}))
            if len(cls.ways) > len(cls.degrees):
                found[f"{cls.name}.split"] = CategoricalDistribution(get_args(SplitName))
        return found

    def to_params(self, strategy: Strategy) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for cls, chosen in zip(self.classes, self.ways(strategy), strict=True):
            if len(cls.members) > 1:
                params |= {cls.counter(way): chosen.count(way) for way in cls.ways[1:]}
                continue
            params[f"{cls.name}.tp"] = chosen[0].tp
            if len(cls.ways) > len(cls.degrees):
                params[f"{cls.name}.split"] = chosen[0].options.split
        return params

    def as_trial(self, strategy: Strategy) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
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
        ways: list[list[BlockStrategy]] = []
        for cls in self.classes:
            size = len(cls.members)
            if size == 1:
                wanted = BlockStrategy.of(params[f"{cls.name}.tp"], params.get(f"{cls.name}.split", "tp"))
                ways.append([wanted if wanted in cls.ways else next(way for way in cls.ways if way.tp == wanted.tp)])
                continue
            counts = {way: params[cls.counter(way)] for way in cls.ways[:0:-1]}
            total = max(sum(counts.values()), size)
            chosen = [way for way, count in counts.items() for _ in range(math.ceil(count * size / total))]
            ways.append([*chosen, *[BlockStrategy()] * size][:size])
        return self.strategy(ways)

    def strategy_for(self, layout: Layout) -> Strategy | None:
        """None if the search cannot reach it. Its shares and its compiling are the search's to choose."""
        found = Strategy.of(layout, self.compiled)
        known = all(set(own) <= set(cls.ways) for cls, own in zip(self.classes, self.ways(found), strict=True))
        return found if known and self.layout(found).groups == layout.groups else None

    def layout(self, strategy: Strategy) -> Layout:
        if strategy.step.compile == self._compiled_by_default:
            strategy = strategy.with_step(compile=None)
        stages = self.stage_ranks(len(strategy.stages) or 1)
        layout = strategy.layout(
            self.shape, stages, lambda own, tp: degree_groups(hosts_of(self.hosts, own), tp, own[0])
        )
        if not (shares := shares_by_speed(self._speeds)):
            return layout
        unequal = any(members_of(group, shares) != len(group) for own in set(layout.groups.values()) for group in own)
        return replace(layout, shares=shares, widths=shares if unequal else None)
