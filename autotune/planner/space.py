"""The plans that the planner can reach: for each class of identical blocks, how many of them take each choice."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from autotune.cost.model import CostModel
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import Hosts, block_degrees, degree_groups, hosts_of, stage_groups
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.ranges import Groups
from trainer.layout.shape import Kind, ModelShape
from trainer.layout.shards import Layout
from trainer.layout.splits import split_of
from trainer.layout.splits.base import members_of
from trainer.plan import RECOMPUTATIONS, Offload, Recompute, SplitName, StepOptions

WHOLE = BlockStrategy()
Offer = tuple[tuple[BlockStrategy, ...], ...]  # It lists the shardings that each class may take.


@dataclass(frozen=True)
class BlockClass:
    name: str
    kind: Kind
    members: tuple[tuple[str, ...], ...]  # Each member is a block, or the tied embed and head.
    shardings: tuple[BlockStrategy, ...]  # A sharding is a split and a degree. Those of tp come first.
    recomputations: tuple[Recompute, ...] = (False,)
    routed: bool = False  # This is true of a mixture of experts.


@dataclass(frozen=True)
class Constraints:
    """What a command asks of its plans. This is all that tells a search from a prediction, a recovery or an export."""

    copies: int = 1
    surviving: bool = False  # The replicas must hold all state twice.
    like: Strategy | None = None  # Only its number of stages, its splits, and degrees near its own or 1 are offered.
    among: Sequence[Strategy] | None = None  # No other plans are offered.
    deadline: float = math.inf  # The best plan so far is taken at this time, by time.monotonic().
    compiled: bool = False  # This is how the profile ran.
    compiled_by_default: bool = False  # This is how the device runs a plan that does not say.
    degrees_only: bool = False  # No option is chosen but the splits and the degrees.
    offloading: bool = False  # The planner sets this and the next from the memory.
    state_shares: Shares = None


ANY = Constraints()


class PlanFamily(NamedTuple):
    """Plans of one family use the same kinds of parallelism, so the cost model errs alike on them."""

    attention: SplitName
    experts: SplitName
    recipe_degree: int  # This is the attention's degree in a standard recipe, and 0 in any other plan.
    stages: int = 1
    spanning: bool = False  # It has groups across hosts.

    @property
    def standard(self) -> bool:
        """Says whether the whole model has one tp, cp, ep and pipeline degree, as in Megatron."""
        return bool(self.recipe_degree)

    @property
    def uniform(self) -> bool:
        return self.standard and self.attention == self.experts == "tp"


Among = Callable[[PlanFamily], bool]  # It picks some of the families.


def is_standard(family: PlanFamily) -> bool:
    return family.standard


def is_uniform(family: PlanFamily) -> bool:
    return family.uniform


def is_custom(family: PlanFamily) -> bool:
    return not family.standard


def micro_batch_counts(ranks: int, rows: int) -> list[int]:
    """Returns the numbers of micro-batches that give each rank a power of two of sequences, or of a sequence."""
    sizes = {math.ceil(ranks * 2.0**power) for power in range(-ranks.bit_length(), rows.bit_length() + 1)}
    return sorted({math.ceil(rows / size) for size in sizes})


class Space:
    def __init__(
        self,
        shape: ModelShape,
        world_size: int,
        rows: int,
        asked: Constraints = ANY,
        speeds: Sequence[float] | None = None,
        hosts: Hosts = (),
        reduced: Groups = (),
        degrees: Collection[int] = (),
        splits: Collection[tuple[str, SplitName]] = (),
    ) -> None:
        """A world that is reduced by symmetry gives its stages in `reduced`.

        `degrees` narrows the usual degrees. `splits` has those besides tp that are offered, as CostModel.splits does.
        """
        self.shape, self.world_size, self.asked = shape, world_size, asked
        self._reduced, self._speeds, self.hosts = reduced, speeds, hosts or (world_size,)
        kinds = Counter(blocks[0].kind for blocks in shape.classes.values())
        self.classes = []
        for blocks in shape.classes.values():
            first = blocks[0]
            shardings = tuple(
                BlockStrategy.of(degree, split)
                for split in first.splits
                for degree in block_degrees(first, self.hosts, split)
                if split == "tp" or (first.name, split) in splits
                if degree < world_size or split == "cp" or reduced or not asked.surviving
                if degree in degrees or not degrees
            )
            if shape.tied and first.kind == "embed":
                self.classes.append(BlockClass("vocabulary", "embed", (("embed", "head"),), shardings))
            elif not (shape.tied and first.kind == "head"):
                name = first.kind if kinds[first.kind] == 1 else f"{first.kind}_like_{first.layer}"
                members = tuple((block.name,) for block in blocks)
                able = (how for how in RECOMPUTATIONS if how != "light" or first.keeps_matmuls)
                recomputations = (False,) if first.layer is None else tuple(able)
                self.classes.append(BlockClass(name, first.kind, members, shardings, recomputations, bool(first.top_k)))
        self.micro_batch_options = [1] if asked.degrees_only else micro_batch_counts(world_size, rows)

    def _has_replicas(self, cls: BlockClass, sharding: BlockStrategy, ranks: int) -> bool:
        """Says whether any of the class's matrices has a second holder among so many ranks."""
        if sharding.tp < ranks or self._reduced:
            return True
        block = self.shape.classes[cls.members[0][0]][0]
        split, one = split_of(block, sharding.options.split), (range(ranks),)
        return any(split.replicas(block, matrix, one) > 1 for matrix in block.matrices)

    def stage_ranks(self, stages: int) -> Groups:
        return self._reduced or stage_groups(self.hosts, stages)

    def choices(self, cls: BlockClass, ranks: int | None = None) -> list[BlockStrategy]:
        """Returns each sharding with each of its options, on all ranks or on a stage of so many."""
        if self.asked.degrees_only:
            return list(cls.shardings)
        # ZeRO-1 shards the optimizer's state, which frozen weights lack.
        zero_stages = (0,) if self.asked.surviving else (0, 3) if self.shape.adapters else (0, 1, 3)
        found = [
            BlockStrategy(sharding.tp, sharding.options._replace(recompute=recompute, zero=zero))
            for sharding in cls.shardings
            for recompute in cls.recomputations
            for zero in (zero_stages if self._has_replicas(cls, sharding, ranks or self.world_size) else [0])
        ]
        return found + [other for choice in found if self.asked.offloading for other in self._offloaded(choice)]

    def _offloaded(self, choice: BlockStrategy) -> Iterator[BlockStrategy]:
        """Offloaded state is always sharded. Activations take longer to copy than to make, so only inputs leave."""
        options = choice.options
        states: list[tuple[Offload, ...]] = [()]
        if not (options.zero or self.asked.surviving):
            states += [("weights",)] if self.shape.adapters else [("optimizer",), ("weights",)]
        saved: list[tuple[Offload, ...]] = [(), ("activations",)] if options.recompute is True else [()]
        for offload in filter(None, (state + more for state in states for more in saved)):
            yield choice._replace(options=options._replace(offload=offload))

    def strategy(self, by_class: Iterable[Iterable[BlockStrategy]], micro_batches: int = 1) -> Strategy:
        """Deals each class's choices to its members, so that the degrees fall with depth.

        The last layers end their backward first, so that is where a low degree's large gradient sums have the most
        compute to hide behind.
        """

        def depth_order(block: BlockStrategy) -> tuple[object, ...]:
            own = block.options
            return block.tp, own.split, own.offload, own.recompute is True, own.zero, bool(own.recompute)

        found = {
            name: choice
            for cls, choices in zip(self.classes, by_class, strict=True)
            for member, choice in zip(cls.members, sorted(choices, key=depth_order, reverse=True), strict=True)
            for name in member
        }
        return self.by_name(found, micro_batches)

    def by_name(self, choices: Mapping[str, BlockStrategy], micro_batches: int) -> Strategy:
        blocks = {block.name: choices[block.name] for block in self.shape.blocks}
        return Strategy(blocks, StepOptions(micro_batches, self.asked.compiled, self.asked.copies))

    def by_class(self, choices: Iterable[BlockStrategy], micro_batches: int = 1) -> Strategy:
        """Returns the plan in which all members of a class take that class's choice."""
        alike = ([choice] * len(cls.members) for cls, choice in zip(self.classes, choices, strict=True))
        return self.strategy(alike, micro_batches)

    def shardings(self, strategy: Strategy) -> list[list[BlockStrategy]]:
        """Returns the split and degree of each member of each class."""
        return [[strategy.blocks[name].sharding for name, *_ in cls.members] for cls in self.classes]

    def plain(self, strategy: Strategy) -> Strategy:
        """Keeps a plan's splits and degrees, and drops its stages and all that saves memory."""
        blocks = {name: block.sharding for name, block in strategy.blocks.items()}
        return Strategy(blocks, strategy.step._replace(micro_batches=1, schedule=None))

    def chunked(self, model: CostModel, strategy: Strategy) -> Strategy:
        """Gives each block its fastest number of chunks, so that the solver does not have to choose that."""
        return (
            strategy if self.asked.degrees_only else strategy.with_chunks(model.fastest_chunks(self.layout(strategy)))
        )

    def _recipe(self, attention: BlockStrategy, experts: BlockStrategy | None) -> Offer:
        """Under cp the other dense blocks are whole, and with no ep the experts are sharded as those are."""
        dense = attention if attention.options.split == "tp" else WHOLE
        return tuple((attention if c.kind == "attn" else (c.routed and experts) or dense,) for c in self.classes)

    def _offered(self, wanted: Iterable[BlockClass]) -> list[BlockStrategy]:
        return sorted({sharding for cls in wanted for sharding in cls.shardings})

    @cached_property
    def offers(self) -> list[tuple[PlanFamily, Offer]]:
        """Lists every standard recipe, and then each pair of splits with free degrees."""
        mixers = self._offered(cls for cls in self.classes if cls.kind == "attn")
        experts = self._offered(cls for cls in self.classes if cls.routed)
        found = []
        for attention, ep in product(mixers, [None, *(each for each in experts if each.options.split != "tp")]):
            offer = self._recipe(attention, ep)
            if all(own in cls.shardings for cls, (own,) in zip(self.classes, offer, strict=True)):
                found.append((PlanFamily(attention.options.split, (ep or WHOLE).options.split, attention.tp), offer))

        def free(cls: BlockClass, family: PlanFamily) -> tuple[BlockStrategy, ...]:
            split = family.attention if cls.kind == "attn" else family.experts
            able, usual = (tuple(s for s in cls.shardings if s.options.split == name) for name in (split, "tp"))
            return able or usual

        for splits in product(*(sorted({s.options.split for s in own or [WHOLE]}) for own in (mixers, experts))):
            family = PlanFamily(splits[0], splits[1], 0)
            found.append((family, tuple(free(cls, family) for cls in self.classes)))
        return found

    def family(self, strategy: Strategy) -> PlanFamily:
        used = tuple(tuple(set(own)) for own in self.shardings(strategy))
        mixers = [
            sharding for cls, own in zip(self.classes, used, strict=True) if cls.kind == "attn" for sharding in own
        ]
        attention = next((sharding for sharding in mixers if sharding.options.split == "cp"), [*mixers, WHOLE][0])
        ep = min((each for own in used for each in own if each.options.split not in ("tp", "cp")), default=None)
        degree = attention.tp if used == self._recipe(attention, ep) else 0
        spanning = max(strategy.tp.values()) > max(self.hosts)
        return PlanFamily(attention.options.split, (ep or WHOLE).options.split, degree, strategy.pp, spanning)

    def uniform(self) -> list[Strategy]:
        """Returns the plain plan of each uniform degree, from the lowest."""
        return [self.by_class(own for (own,) in offer) for family, offer in self.offers if family.uniform]

    def neighbours(self, strategy: Strategy) -> Iterator[Offer]:
        """Yields the plan's commonest shardings, with one class at the next degree or under another split."""
        centre = [(Counter(own).most_common(1)[0][0],) for own in self.shardings(strategy)]
        for index, (cls, (own,)) in enumerate(zip(self.classes, centre, strict=True)):
            ladder = [other for other in cls.shardings if other.tp == 1 or other.options.split == own.options.split]
            lower, higher = [s for s in ladder if s.tp < own.tp], [s for s in ladder if s.tp > own.tp]
            others = (other for other in cls.shardings if other.tp == own.tp and other != own)
            yield from ((*centre[:index], (s,), *centre[index + 1 :]) for s in (*lower[-1:], *higher[:1], *others))

    def strategy_for(self, layout: Layout) -> Strategy | None:
        """Returns None if the space lacks this layout. Its shares and its compiling are the search's to choose."""
        found = Strategy.of(layout, self.asked.compiled)
        known = all(set(own) <= set(c.shardings) for c, own in zip(self.classes, self.shardings(found), strict=True))
        return found if known and self.layout(found).groups == layout.groups else None

    def layout(self, strategy: Strategy) -> Layout:
        if strategy.step.compile == self.asked.compiled_by_default:
            strategy = strategy.with_step(compile=None)
        stages = self.stage_ranks(strategy.pp)
        layout = strategy.layout(
            self.shape, stages, lambda own, tp: degree_groups(hosts_of(self.hosts, own), tp, own[0])
        )
        if self.asked.state_shares and layout.shards_state:
            layout = replace(layout, state_shares=self.asked.state_shares)
        if not (shares := shares_by_speed(self._speeds)):
            return layout
        unequal = any(members_of(group, shares) != len(group) for own in set(layout.groups.values()) for group in own)
        return replace(layout, shares=shares, widths=shares if unequal else None)
