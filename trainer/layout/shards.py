"""The layout: which range of which parameter each rank holds under a plan."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from trainer.errors import InputError
from trainer.layout.placement import StatePlacement
from trainer.layout.ranges import Groups, Holdings, partition
from trainer.layout.shape import Block, ModelShape, Param
from trainer.layout.splits import split_of, usual_exchange
from trainer.layout.splits.base import Split, members_of
from trainer.plan import (
    BY_RANK,
    GROUP_KEYS,
    BlockOptions,
    BlockPlan,
    Plan,
    Recompute,
    SplitName,
    Stage,
    StepOptions,
    chosen_options,
    split_key,
)
from trainer.units import counted

PLAIN = BlockOptions()


def zero_stage(param: Param, replicas: int, options: BlockOptions) -> int:
    """ZeRO shards a block's matrices among its replicas. Norms, biases and routers are too small to be worth it.

    An offloaded matrix has a stage even if it has one holder, since it moves at the same moments.
    """
    stage = options.zero_stage
    applies = (replicas > 1 or options.state_on_host) and param.is_matrix and (param.trainable or stage == 3)
    return stage if applies else 0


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
            groups = self.groups.get(name) if own != own.in_group_of(1) else None
            if groups and len(groups) == groups[-1].stop - groups[0].start:  # Groups of one rank split nothing.
                options[name] = own.in_group_of(1)
        object.__setattr__(self, "options", {name: own for name, own in options.items() if own != PLAIN})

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
        return self.groups["head"][-1].stop

    def ranks(self, block: Block) -> range:
        """Returns the ranks of the block's stage."""
        return range(self.groups[block.name][0].start, self.groups[block.name][-1].stop)

    @cached_property
    def stages(self) -> tuple[range, ...]:
        """This has each stage's ranks. A layout with no pipeline has one stage."""
        return tuple(self.stage_blocks)

    @cached_property
    def stage_blocks(self) -> dict[range, list[Block]]:
        return {ranks: list(blocks) for ranks, blocks in groupby(self.shape.blocks, self.ranks)}

    @property
    def stage_layers(self) -> tuple[int, ...]:
        return tuple(Counter(self.ranks(layer[0]) for layer in self.shape.layers).values())

    @cached_property
    def edges(self) -> list[tuple[int, ...]]:
        return [(*earlier, *later) for earlier, later in pairwise(self.stages)]

    def stage_of(self, rank: int) -> int:
        return next(index for index, ranks in enumerate(self.stages) if rank in ranks)

    def blocks_of(self, rank: int) -> list[Block]:
        return self.stage_blocks[self.stages[self.stage_of(rank)]]

    def _users(self, name: str) -> list[Block]:
        """A tied matrix is held in the first stage and in the last, and so are its trained rows."""
        block, param = self.params[name]
        shared = self.shape.tied and (param.segments or param.token_ids)
        spans = block.kind == "embed" and shared and len(self.stages) > 1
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


def resolve(plan: Plan, shape: ModelShape) -> Layout:
    """Applies a plan to a model, or refuses it."""
    origin = plan.origin
    if plan.tuned_on and plan.tuned_on.model_fingerprint != shape.fingerprint:
        raise InputError(
            f"{origin}: was tuned for {plan.model} ({plan.tuned_on.model}), but this model has another shape "
            f"({shape.summary}). Tune a plan for this model."
        )
    shape.require_length(plan.seq_len or 0, origin)
    if (plan.batch_tokens or plan.placement == "documents") and not shape.built_in:
        raise InputError(
            f"{origin}: only a built-in family's documents can be placed freely, as a step sized in tokens needs. "
            f"{shape.tier_words} Size the step with global_batch, and leave placement out."
        )
    chosen: dict[str, BlockPlan] = {}
    known = [block.name for block in shape.blocks]
    for pattern, entry in plan.blocks.items():
        names = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
        if not names:
            raise InputError(
                f"{origin}: the pattern {pattern!r} matches no block. The blocks are embed, layers.I.attn, "
                f"layers.I.mlp and head, with I from 0 to {shape.blocks[-2].layer}."
            )
        chosen.update(dict.fromkeys(names, entry))
    stages = _stage_ranks(plan, shape)
    tied = shape.tied and stages["embed"] == stages["head"]
    if tied and (named := chosen.get("embed") or chosen.get("head")):
        chosen = {"embed": named, "head": named} | chosen

    usual = plan.default.split
    if usual != "tp" and not any(usual in block.splits for block in shape.blocks):
        raise InputError(
            f"{origin}: default has {split_key(usual)}, which the model cannot take: {_lacking(shape.blocks, usual)}."
        )
    whole = plan.default.model_copy(update=dict.fromkeys((*GROUP_KEYS, "exchange")))
    widest = plan.default.degree or max(map(len, plan.default.listed_groups or [[]]))

    def takes_default(block: Block) -> bool:
        """A degree of cp that suits the attention may be past a recurrence's units."""
        too_few = usual == "cp" and block.by_document and widest > block.units
        return block.units > 1 and usual in block.splits and not too_few

    entries = {b.name: chosen.get(b.name, plan.default if takes_default(b) else whole) for b in shape.blocks}
    groups: dict[str, Groups] = {}
    made: dict[object, Groups] = {}  # Blocks that are sharded alike share their groups, which may be thousands.
    listings = {id(entry): entry.listed_groups for entry in entries.values()}
    numbers: dict[object, int] = {}
    numbered = {key: numbers.setdefault(tuple(map(tuple, own or ())), len(numbers)) for key, own in listings.items()}
    for name, entry in entries.items():
        key = stages[name], entry.degree, entry.listed_groups is None, numbered[id(entry)]
        if key not in made:
            made[key] = _groups(entry, stages[name], f"{origin}: {name}")
        groups[name] = made[key]
    options = {name: plan.options_of(entry) for name, entry in entries.items()}
    for name in ("embed", "head"):  # They save nothing for a backward.
        offload = tuple(kind for kind in options[name].offload if kind != "activations")
        options[name] = options[name]._replace(recompute=False, offload=offload)
    if tied and len({(groups[name], options[name].zero, options[name].offload) for name in ("embed", "head")}) > 1:
        raise InputError(
            f"{origin}: embed and head have different groups, zero or offload, but this model ties their weights. "
            "Give both the same."
        )
    for block in shape.blocks:
        if (largest := max(map(len, groups[block.name]))) > block.units == 1 and shape.table.found:
            raise InputError(
                f"{origin}: {block.name} has a group of {largest} ranks, but it cannot be sharded. {shape.tier_words}"
            )
        if (split := options[block.name].split) not in block.splits:
            raise InputError(
                f"{origin}: {block.name} has {split_key(split)}, which it cannot take: {_lacking([block], split)}. "
                "Give the block an entry of its own after that pattern, or use default, which leaves such blocks whole."
            )
        if split == "ep" and not entries[block.name].exchange:
            options[block.name] = options[block.name]._replace(split=usual_exchange(block, largest))
        if not (strategy := split_of(block, options[block.name].split)).takes_chunks(block):
            options[block.name] = options[block.name]._replace(chunks=1)
        most, units = strategy.limit(block)
        if largest > most:
            raise InputError(
                f"{origin}: {block.name} has a group of {largest} ranks, but the block has {most} {units}. "
                f"Use at most {most} ranks a group."
            )
    by_rank: dict[str, Any] = {key: tuple(given) for key in BY_RANK if (given := getattr(plan, key))}
    return Layout(shape, groups, options, plan.step_options, hosts=plan.hosts, **by_rank)


def _lacking(blocks: Sequence[Block], split: SplitName) -> str:
    if split == "cp":
        has, part = any(block.mixes_sequence for block in blocks), "attention"
    else:
        has, part = any(block.top_k for block in blocks), "experts"
    return f"{split_key(split)} needs the stock {part} of a built-in family" if has else f"it has no {part}"


def as_plan(layout: Layout) -> Plan:
    """Returns the plan that resolves to `layout`. It names every block."""

    @cache
    def entry(groups: Groups, options: BlockOptions) -> BlockPlan:
        return BlockPlan.of(len(groups[0]) if len(set(map(len, groups))) == 1 else list(map(list, groups)), options)

    blocks = {name: entry(groups, layout.options_of(name)) for name, groups in layout.groups.items()}
    stages = [Stage(ranks=list(r), layers=n) for r, n in zip(layout.stages, layout.stage_layers, strict=True)]
    by_rank: dict[str, Any] = {key: list(given) for key in BY_RANK if (given := getattr(layout, key))}
    plan = Plan(
        world_size=layout.world_size,
        stages=stages if len(stages) > 1 else None,
        blocks=blocks,
        **layout.step._asdict(),
        **by_rank,
    )
    return plan.placed(layout.hosts)


def stage_ranks(shape: ModelShape, stages: Sequence[tuple[range, int]]) -> dict[str, range]:
    """Maps each block to its stage's ranks, given each stage's ranks and number of layers."""
    by_layer = (ranks for ranks, layers in stages for _ in range(layers))
    inner = {block.name: ranks for layer, ranks in zip(shape.layers, by_layer, strict=True) for block in layer}
    return {"embed": stages[0][0], **inner, "head": stages[-1][0]}


def _stage_ranks(plan: Plan, shape: ModelShape) -> dict[str, range]:
    layers = len(shape.layers)
    stages = [(range(stage.ranks[0], stage.ranks[-1] + 1), stage.layers) for stage in plan.stages or ()]
    if stages and (listed := sum(count for _, count in stages)) != layers:
        raise InputError(f"{plan.origin}: its stages have {listed} layers in all, but the model has {layers}.")
    if stages[1:] and not shape.pipelines:
        raise InputError(f"{plan.origin}: has stages, but this model cannot be split between its layers. Use none.")
    return stage_ranks(shape, stages or [(range(plan.world_size), layers)])


def _groups(entry: BlockPlan, ranks: range, origin: str) -> Groups:
    if (listed := entry.listed_groups) is not None:  # One entry may serve several stages.
        entry = BlockPlan(groups=[group for group in listed if any(r in ranks for r in group)] or listed)
    if fault := entry.fault(ranks, f"the {counted(len(ranks), 'rank')} of its stage"):
        raise InputError(f"{origin} {fault}")
    if entry.groups is not None:
        return tuple(range(group[0], group[-1] + 1) for group in entry.groups)
    return partition(ranks, len(ranks) // (entry.degree or 1))
