"""The layout: which range of which parameter each rank holds under a plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from trainer.layout.placement import StatePlacement
from trainer.layout.ranges import Groups, Holdings
from trainer.layout.schedule import Schedule
from trainer.layout.shape import Block, ModelShape, Param
from trainer.layout.splits import split_of
from trainer.layout.splits.base import Split, members_of
from trainer.plan import (
    BlockOptions,
    Recompute,
    StepOptions,
    chosen_options,
)

PLAIN = BlockOptions()


def zero_stage(param: Param, replicas: int, options: BlockOptions) -> int:
    """ZeRO shards a block's matrices among its replicas. Norms, biases and routers are too small to be worth it.

    An offloaded matrix has a stage even if it has one holder, since it moves at the same moments.
    """
    stage = options.zero_stage
    applies = (replicas > 1 or options.state_on_host) and param.is_matrix and (param.trainable or stage == 3)
    return stage if applies else 0


class VirtualStage(NamedTuple):
    ranks: range
    blocks: list[Block]


@dataclass(frozen=True)
class Layout:
    shape: ModelShape
    groups: dict[str, Groups]
    options: dict[str, BlockOptions] = field(default_factory=dict)  # It leaves out the blocks at the defaults.
    step: StepOptions = field(default_factory=StepOptions)
    shares: tuple[float, ...] | None = None  # Each rank's share of the tokens. None means even shares.
    widths: tuple[float, ...] | None = None  # Each rank's share of its groups' units.
    hosts: tuple[int, ...] | None = field(default=None, compare=False)  # Each rank's host. None means one host.
    state_shares: tuple[float, ...] | None = None  # Each rank's share of the state that its holders shard.

    def __post_init__(self) -> None:
        options = dict(self.options)
        for name, own in options.items():
            groups = self.groups.get(name) if own.chunks > 1 or own.split != "tp" else None
            if groups and len(groups) == groups[-1].stop - groups[0].start:  # Groups of one rank split nothing.
                options[name] = own.in_group_of(1)
        object.__setattr__(self, "options", {name: own for name, own in options.items() if own != PLAIN})
        # A schedule has one name, also after a pipeline has lost its stages.
        object.__setattr__(self, "step", self.step._replace(schedule=self.schedule.name))

    def split(self, block: Block) -> Split:
        return split_of(block, self.options_of(block.name).split)

    def options_of(self, block: str) -> BlockOptions:
        return self.options.get(block, PLAIN)

    def having(self, option: str) -> dict[str, Any]:
        """Returns the blocks in which an option is not at its default, each with its value."""
        return {name: chosen[option] for name, own in self.options.items() if option in (chosen := chosen_options(own))}

    def with_option(self, option: str, values: Mapping[str, Any]) -> "Layout":
        """Sets an option in the blocks that `values` names. The other blocks keep theirs."""
        changed = {name: self.options_of(name)._replace(**{option: value}) for name, value in values.items()}
        return replace(self, options=self.options | changed)

    def recomputing(self, level: Recompute) -> "Layout":
        """Returns a layout in which every layer recomputes at least this much."""
        blocks = (block.name for block in self.shape.layer_blocks if self.options_of(block.name).recompute is not True)
        return self.with_option("recompute", dict.fromkeys(blocks, level)) if level else self

    def with_micro_batches(self, count: int) -> "Layout":
        return replace(self, step=self.step._replace(micro_batches=count))

    @property
    def micro_batches(self) -> int:
        return self.step.micro_batches

    @property
    def places(self) -> bool:
        """This says whether a step's documents may leave their rows. Only our own attention kernel allows that."""
        return self.shape.built_in and self.step.placement != "rows"

    @property
    def world_size(self) -> int:
        return self.stages[-1].stop

    def ranks(self, block: Block) -> range:
        """Returns the ranks of the block's stage."""
        return range(self.groups[block.name][0].start, self.groups[block.name][-1].stop)

    @cached_property
    def virtual_stages(self) -> list[VirtualStage]:
        """These are the model's runs of blocks that have the same ranks, in order."""
        return [VirtualStage(ranks, list(blocks)) for ranks, blocks in groupby(self.shape.blocks, self.ranks)]

    @cached_property
    def stages(self) -> tuple[range, ...]:
        """This has each stage's ranks once, in order. A layout with no pipeline has one stage."""
        return tuple(self.stage_blocks)

    @cached_property
    def stage_blocks(self) -> dict[range, list[Block]]:
        found: dict[range, list[Block]] = {}
        for ranks, blocks in self.virtual_stages:
            found.setdefault(ranks, []).extend(blocks)
        return found

    @property
    def stage_layers(self) -> tuple[int, ...]:
        """This counts each virtual stage's layers."""
        return tuple(len({block.layer for block in blocks} - {None}) for _, blocks in self.virtual_stages)

    @cached_property
    def schedule(self) -> Schedule:
        numbers = {ranks: stage for stage, ranks in enumerate(self.stages)}
        owners = tuple(numbers[ranks] for ranks, _ in self.virtual_stages)
        return Schedule(owners, len(owners) > 1 and self.step.schedule == "zero-bubble")

    @cached_property
    def edges(self) -> dict[tuple[int, int], tuple[int, ...]]:
        """This has the ranks of each two stages between which tokens pass."""
        return {(a, b): (*self.stages[a], *self.stages[b]) for a, b in self.schedule.links}

    @property
    def ties_stages(self) -> bool:
        """This says whether two stages hold a tied matrix."""
        return self.shape.tied and self.schedule.owners[-1] > 0

    def stage_of(self, rank: int) -> int:
        return next(index for index, ranks in enumerate(self.stages) if rank in ranks)

    def blocks_of(self, rank: int) -> list[Block]:
        return self.stage_blocks[self.stages[self.stage_of(rank)]]

    def _users(self, name: str) -> list[Block]:
        """A tied matrix is held in the first stage and in the last, and so are its trained rows."""
        block, param = self.params[name]
        spans = block.kind == "embed" and (param.segments or param.token_ids) and self.ties_stages
        return [block, self.shape.blocks[-1]] if spans else [block]

    @cached_property
    def params(self) -> dict[str, tuple[Block, Param]]:
        """These are the tensors that ranks hold, so a quantized parameter is packed."""
        return {p.name: (block, p.packed) for block in self.shape.blocks for p in self.split(block).params(block)}

    def group(self, block: Block, rank: int) -> range:
        return next(group for group in self.groups[block.name] if rank in group)

    def units(self, block: Block, rank: int) -> range:
        group = self.group(block, rank)
        return self.split(block).units(block, members_of(group, self.widths))[rank - group.start]

    def held(self, name: str, rank: int, unpacked: bool = False) -> tuple[range, ...]:
        block = next((user for user in self._users(name) if rank in self.ranks(user)), None)
        if not block:
            return ()
        group, param = self.group(block, rank), self.params[name][1]
        param = (unpacked and param.unpacked) or param
        return self.split(block).spans(block, param, members_of(group, self.widths), rank - group.start)

    def holdings(self, name: str) -> Holdings:
        found: list[tuple[range, ...]] = [()] * self.world_size
        _, param = self.params[name]
        for block in self._users(name):
            ranks, groups = self.ranks(block), self.groups[block.name]
            found[ranks.start : ranks.stop] = self.split(block).holdings(block, param, groups, self.widths)
        return found

    def zero_of(self, name: str) -> int:
        block, param = self.params[name]
        asked = PLAIN if self._users(name)[1:] else self.options_of(block.name)
        return zero_stage(param, self.split(block).replicas(block, param, self.groups[block.name]), asked)

    def on_host(self, name: str) -> bool:
        """Says whether a parameter's master, its gradient and its optimizer state are in host memory."""
        return self.options_of(self.params[name][0].name).state_on_host and bool(self.zero_of(name))

    @property
    def shards_state(self) -> bool:
        """This says whether any block has ZeRO, or offloaded state."""
        return any(own.zero_stage for own in self.options.values())

    @cached_property
    def first_alike(self) -> dict[str, str]:
        """This maps each parameter to the first one that is sharded in the same way."""
        first: dict[object, str] = {}
        distinct: dict[Groups, int] = {}
        numbers = {name: distinct.setdefault(groups, len(distinct)) for name, groups in self.groups.items()}

        def sharding(block: Block, param: Param) -> object:
            splits = [(numbers[b.name], self.split(b), b.mixes_sequence, b.units) for b in self._users(param.name)]
            return param.whole, param.segments, block.is_routed(param), self.zero_of(param.name), *splits

        return {name: first.setdefault(sharding(*entry), name) for name, entry in self.params.items()}

    @cached_property
    def _placements(self) -> dict[str, StatePlacement]:
        return {}

    def placement(self, name: str) -> StatePlacement:
        if (name := self.first_alike[name]) not in self._placements:
            hosts = self.hosts or (0,) if self.step.copies > 1 else None
            self._placements[name] = StatePlacement(
                self.holdings(name), bool(self.zero_of(name)), hosts, self.state_shares
            )
        return self._placements[name]

    def owners(self, name: str) -> Holdings:
        """Returns the spans that each rank updates, and keeps optimizer state for."""
        return self.placement(name).owners

    def owners_among(self, name: str, ranks: Sequence[int | None]) -> Holdings:
        """Returns a new world's owned spans and replicas, given its members' ranks here. A newcomer has None."""
        keepers = self.placement(name).keepers
        return [() if rank is None else keepers[rank] for rank in ranks]

    def fewest_replicas(self, ranks: Sequence[int] | None = None) -> int:
        """Counts the keepers of the least replicated piece of the state, among `ranks` or among all."""
        present = np.zeros(self.world_size, int)
        present[slice(None) if ranks is None else list(ranks)] = 1
        return min(self.placement(name).fewest(present) for name in set(self.first_alike.values()))

    @cached_property
    def survives(self) -> bool:
        """This says whether all of the state outlasts the loss of any one rank."""
        return self.fewest_replicas() > 1

    def state_bytes(self, weight_bytes: int = 4) -> list[int]:
        """Returns the bytes that each device keeps between steps, if it computes with weights of `weight_bytes`."""
        weights: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, int))  # For an index held, owned, replicated.
        for name, (_, param) in self.params.items():
            each = self.shape.element_bytes(param, weight_bytes)
            sizes = each.held(self.zero_of(name)), *((0, 0) if self.on_host(name) else (each.owned, each.replicated))
            weights[self.first_alike[name]] += param.elements(range(1)) * np.array(sizes)
        return list(map(int, np.sum([sizes @ self.placement(name).counts for name, sizes in weights.items()], 0)))

    def elements(self, rank: int) -> int:
        return sum(param.elements(*self.held(name, rank)) for name, (_, param) in self.params.items())


def stage_ranks(shape: ModelShape, stages: Sequence[tuple[range, int]]) -> dict[str, range]:
    """Maps each block to its stage's ranks, given each stage's ranks and number of layers."""
    by_layer = (ranks for ranks, layers in stages for _ in range(layers))
    inner = {block.name: ranks for layer, ranks in zip(shape.layers, by_layer, strict=True) for block in layer}
    return {"embed": stages[0][0], **inner, "head": stages[-1][0]}
