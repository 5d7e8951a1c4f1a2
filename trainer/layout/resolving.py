"""Applies a plan to a model, which gives its layout, and writes a layout as a plan again."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from trainer.errors import InputError
from trainer.layout.ranges import Groups, partition
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import Layout, stage_ranks
from trainer.layout.splits import split_of, usual_exchange
from trainer.plan import (
    BY_RANK,
    GROUP_KEYS,
    BlockOptions,
    BlockPlan,
    Plan,
    SplitName,
    Stage,
    split_key,
)
from trainer.units import counted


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
    listed = zip(layout.virtual_stages, layout.stage_layers, strict=True)
    stages = [Stage(ranks=list(ranks), layers=layers) for (ranks, _), layers in listed]
    by_rank: dict[str, Any] = {key: list(given) for key in BY_RANK if (given := getattr(layout, key))}
    plan = Plan(
        world_size=layout.world_size,
        stages=stages if len(stages) > 1 else None,
        blocks=blocks,
        **layout.step._asdict(),
        **by_rank,
    )
    return plan.placed(layout.hosts)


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
