"""How any plan differs from those that other trainers can express."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, chain
from math import gcd, lcm

from autotune.export.mesh import Cut, ExportJob, Mesh
from trainer.errors import InputError
from trainer.layout.shards import Layout, resolve
from trainer.plan import Plan, Stage, chosen_options

# An export says that it gives up any other. Chunks are no part of a layout, and get a line of their own.
KNOWN_OPTIONS = "micro_batches", "compile", "recompute", "zero", "split", "chunks"


class Outline:
    """How a layout compares with the meshes."""

    def __init__(self, job: ExportJob, layout: Layout, stage_sizes: list[int] | None = None) -> None:
        """With `stage_sizes`, the layout is a smaller copy of one whose stages have so many ranks."""
        self.job, self.micro_batches = job, layout.micro_batches
        # Light recomputation counts as full, since only that is sure to need no more memory.
        self.recomputed = frozenset(layout.having("recompute"))
        blocks, sizes = layout.shape.blocks, stage_sizes or [len(ranks) for ranks in layout.stages]
        self.stages, self.chunked = layout.stage_layers, bool(layout.having("chunks"))
        self.even = len(set(sizes)) == 1
        size = dict(zip(layout.stages, sizes, strict=True))
        degrees = {n: set(map(len, g)) for n, g in layout.groups.items()}
        self.cuts = {name: Cut(max(found), layout.options_of(name).split) for name, found in degrees.items()}
        self.blocks = {}  # The fewest shards of each block's weights, their replicas, and its ZeRO stage.
        for block in blocks:
            ranks, whole = layout.ranks(block), self.cuts[block.name].split == "cp"
            replicas = size[ranks] if whole else len(layout.groups[block.name]) * size[ranks] // len(ranks)
            applies = replicas > 1 and not (block.layer is None and layout.shape.tied and sizes[1:])
            zero = layout.options_of(block.name).zero if applies else 0
            self.blocks[block.name] = 1 if whole else min(degrees[block.name]), replicas, zero
        alike = layout.shape.layer_blocks if layout.shape.tied and sizes[1:] else blocks
        self.zeros = {zero for _, replicas, zero in (self.blocks[b.name] for b in alike) if replicas > 1} or {0}
        mixers = [self.cuts[block.name] for block in blocks if block.mixes_sequence]
        routed = [self.cuts[block.name] for block in blocks if block.top_k]
        self.dense, self.experts = _usual(mixers), _usual(routed)
        context = {cut.cp for cut in mixers if cut.cp > 1}
        tensor = {cut.tp for block in blocks if not block.top_k and (cut := self.cuts[block.name]).cp == 1}
        shares = layout.shares or ()
        features = {
            "a degree for each block": max(map(len, (tensor, context, {cut.degree for cut in routed}))) > 1,
            "a split for each expert block": len({cut.split for cut in routed}) > 1,
            "context parallelism in chosen layers": context and any(cut.cp == 1 for cut in mixers),
            "cp in attention with tp in other dense blocks": context and max(tensor) > 1,
            "groups of unequal sizes": any(len(found) > 1 for found in degrees.values()),
            "stages of unequal numbers of ranks": not self.even,
            "unequal shares of the tokens": any(
                len(set(shares[stop - n : stop])) > 1 for n, stop in zip(sizes, accumulate(sizes), strict=True)
            ),
            "unequal widths": len(set(layout.widths or ())) > 1,
            "a ZeRO stage for each block": len(self.zeros) > 1,
            "light recomputation": "light" in layout.having("recompute").values(),
            "recomputation of chosen blocks": self.recomputed not in (u.recomputed for u in self._ways()),
        }
        chosen = chain(chosen_options(layout.step), *map(chosen_options, layout.options.values()))
        features |= {f'the option "{name}"': True for name in chosen if name not in KNOWN_OPTIONS}
        self.features = [name for name, present in features.items() if present]

    def _ways(self) -> Iterator[Mesh]:
        bare = Mesh(self.job, self.dense, self.experts, self.stages, self.micro_batches, max(self.zeros))
        return bare.recomputing(self.recomputed)

    def as_mesh(self) -> Mesh | None:
        """The same plan, if it has that form."""
        return None if self.features else next(self._ways())

    def dropped_by(self, mesh: Mesh) -> list[str]:
        """Which of cp and ep this has and the mesh lacks."""
        pairs = {"cp": (self.dense.cp, mesh.cp), "ep": (self.experts.ep, mesh.ep)}
        return [name for name, (own, other) in pairs.items() if own > 1 == other]

    def changed_by(self, mesh: Mesh) -> list[str]:
        """In words: this plan's cp, ep and pipeline, where the mesh has another."""
        pairs = (self.dense, mesh.dense), (self.experts, mesh.experts)
        lost = [f"its {own.words}" for own, other in pairs if own.split != "tp" and own != other]
        return lost + ([f"its pipeline of {len(self.stages)} stages"] if len(self.stages) not in (1, mesh.pp) else [])


def _usual(cuts: Iterable[Cut]) -> Cut:
    """The most common of those with cp or ep, or else of all."""
    counts = Counter(cuts)
    return max(counts, key=lambda cut: (cut.split != "tp", counts[cut]), default=Cut())


def outline(plan: Plan, job: ExportJob) -> Outline:
    """Listing every group of a large world is slow, so each stage keeps only as many ranks as its degrees need."""
    entries, shape = [plan.default, *plan.blocks.values()], job.source.shape
    stages = plan.stages or [Stage(ranks=list(range(plan.world_size)), layers=len(shape.layers))]
    period, small, first = lcm(*(entry.degree or 1 for entry in entries)), [], 0
    for stage in stages:
        size = gcd(len(stage.ranks), 2 * period)
        small.append(Stage(ranks=list(range(first, first := first + size)), layers=stage.layers))
    if not (plan.widths or any(entry.listed_groups for entry in entries)):
        with suppress(InputError):  # The plan itself is then refused, with its own numbers.
            return Outline(
                job, resolve(plan.model_copy(update={"stages": small}), shape), [len(s.ranks) for s in stages]
            )
    return Outline(job, resolve(plan, shape))
