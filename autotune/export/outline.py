"""How any plan differs from those that other trainers can express."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from math import gcd, lcm

import numpy as np

from autotune.export.mesh import ExportJob, Mesh, degree, sharding_words
from autotune.planner.space import WHOLE
from autotune.strategy import BlockStrategy, Strategy
from trainer.errors import InputError
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.plan import Plan, Stage, chosen_options

# An export says that it gives up any other option. Chunks are no part of a layout, and get a line of their own.
KNOWN_OPTIONS = "micro_batches", "compile", "recompute", "zero", "split", "chunks", "schedule"


class Outline:
    def __init__(self, job: ExportJob, layout: Layout, stage_sizes: list[int] | None = None) -> None:
        """With `stage_sizes`, the layout is a smaller copy of one whose stages have so many ranks."""
        self.job, self.micro_batches = job, layout.micro_batches
        # Light recomputation counts as full, since only that is sure to need no more memory.
        self.recomputed = frozenset(layout.having("recompute"))
        blocks, sizes = layout.shape.blocks, stage_sizes or [len(ranks) for ranks in layout.stages]
        self.stages, self.chunked = layout.stage_layers, bool(layout.having("chunks"))
        owners, rounds = layout.schedule.owners, len(self.stages) // len(sizes)
        if not (in_rounds := owners == tuple(range(len(sizes))) * rounds):  # Each stage's layers are put together.
            self.stages, rounds = tuple(np.bincount(owners, self.stages).astype(int).tolist()), 1
        self.even = len(set(sizes)) == 1
        size = dict(zip(layout.stages, sizes, strict=True))
        degrees = {n: set(map(len, g)) for n, g in layout.groups.items()}
        self.shardings = shardings = {name: own.sharding for name, own in Strategy.of(layout).blocks.items()}
        self.blocks = {}  # It has the fewest shards of each block's weights, their replicas, and its ZeRO stage.
        for block in blocks:
            ranks, whole = layout.ranks(block), shardings[block.name].options.split == "cp"
            replicas = size[ranks] if whole else len(layout.groups[block.name]) * size[ranks] // len(ranks)
            applies = replicas > 1 and not (block.layer is None and layout.ties_stages)
            zero = layout.options_of(block.name).zero if applies else 0
            self.blocks[block.name] = 1 if whole else min(degrees[block.name]), replicas, zero
        alike = layout.shape.layer_blocks if layout.ties_stages else blocks
        self.zeros = {zero for _, replicas, zero in (self.blocks[b.name] for b in alike) if replicas > 1} or {0}
        mixers = [shardings[block.name] for block in blocks if block.mixes_sequence]
        routed = [shardings[block.name] for block in blocks if block.top_k]
        bare = Mesh(job, _usual(mixers), _usual(routed), self.stages, self.micro_batches, max(self.zeros))
        bare = replace(bare, rounds=rounds, zero_bubble=layout.schedule.zero_bubble)
        self.mesh = bare.recomputing(self.recomputed)[0]  # It has the commonest shardings.
        context = {degree(own, "cp") for own in mixers} - {1}
        tensor = {own.tp for b in blocks if not b.top_k and degree(own := shardings[b.name], "cp") == 1}
        shares = layout.shares or ()
        features = {
            "a degree for each block": max(map(len, (tensor, context, {own.tp for own in routed}))) > 1,
            "a split for each expert block": len({own.options.split for own in routed}) > 1,
            "context parallelism in chosen layers": context and any(degree(own, "cp") == 1 for own in mixers),
            "cp in attention with tp in other dense blocks": context and max(tensor) > 1,
            "groups of unequal sizes": any(len(found) > 1 for found in degrees.values()),
            "stages of unequal numbers of ranks": not self.even,
            "virtual stages that do not go round the stages in turn": not in_rounds,
            "unequal shares of the tokens": any(
                len(set(shares[stop - n : stop])) > 1 for n, stop in zip(sizes, accumulate(sizes), strict=True)
            ),
            "unequal widths": len(set(layout.widths or ())) > 1,
            "a ZeRO stage for each block": len(self.zeros) > 1,
            "light recomputation": "light" in layout.having("recompute").values(),
            "recomputation of chosen blocks": self.recomputed != self.mesh.recomputed,
        }
        chosen = chain(chosen_options(layout.step), *map(chosen_options, layout.options.values()))
        features |= {f'the option "{name}"': True for name in chosen if name not in KNOWN_OPTIONS}
        self.features = [name for name, present in features.items() if present]

    def as_mesh(self) -> Mesh | None:
        """Returns the same plan as a mesh, if it has that form."""
        return None if self.features else self.mesh

    def dropped_by(self, mesh: Mesh) -> int:
        """Counts which of cp and ep this plan has and the mesh lacks."""
        return (self.mesh.cp > 1 == mesh.cp) + (self.mesh.ep > 1 == mesh.ep)

    def changed_by(self, mesh: Mesh) -> list[str]:
        """Names this plan's cp, ep and pipeline, where the mesh has another."""
        pairs = (self.mesh.dense, mesh.dense), (self.mesh.experts, mesh.experts)
        lost = [f"its {sharding_words(own)}" for own, other in pairs if own.options.split != "tp" and own != other]
        lost += [f"its pipeline of {self.mesh.pp} stages"] * (self.mesh.pp not in (1, mesh.pp))
        return lost + ["its schedule"] * (self.mesh.rounds > mesh.rounds or self.mesh.zero_bubble > mesh.zero_bubble)


def _usual(shardings: Iterable[BlockStrategy]) -> BlockStrategy:
    """Returns the commonest of those with cp or ep, or else the commonest of all."""
    counts = Counter(shardings)
    return max(counts, key=lambda own: (own.options.split != "tp", counts[own]), default=WHOLE)


def outline(plan: Plan, job: ExportJob) -> Outline:
    """Listing every group of a large world is slow, so each stage keeps only as many ranks as its degrees need."""
    entries, shape = [plan.default, *plan.blocks.values()], job.source.shape
    stages = plan.stages or [Stage(ranks=list(range(plan.world_size)), layers=len(shape.layers))]
    period, sizes = (
        lcm(*(entry.degree or 1 for entry in entries)),
        {stage.ranks[0]: len(stage.ranks) for stage in stages},
    )
    edges = accumulate((gcd(size, 2 * period) for size in sizes.values()), initial=0)
    kept = dict(zip(sizes, pairwise(edges), strict=True))
    small = [Stage(ranks=list(range(*kept[stage.ranks[0]])), layers=stage.layers) for stage in stages]
    if not (plan.widths or any(entry.listed_groups for entry in entries)):
        with suppress(InputError):  # The plan itself is then refused, with its own numbers.
            reduced = resolve(plan.model_copy(update={"stages": small}), shape)
            return Outline(job, reduced, list(sizes.values()))
    return Outline(job, resolve(plan, shape))
