"""The plans that other trainers can express, and how any other plan differs from those."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product
from math import isqrt, prod
from typing import NamedTuple

from trainer.layout.shape import Block
from trainer.layout.shards import STATE_BYTES, Layout, partition, stage_ranks
from trainer.models.source import ModelSource


class ExportJob(NamedTuple):
    source: ModelSource
    world_size: int
    seq_len: int
    global_batch: int


@dataclass(frozen=True)
class Uniform:
    job: ExportJob
    tp: int
    stages: tuple[int, ...]  # The layers of each. They have equal numbers of ranks.
    micro_batches: int
    zero: int = 0
    whole: int = 0  # So many of each stage's first layers are recomputed,
    mlps: bool = False  # or else every MLP is.

    @property
    def pp(self) -> int:
        return len(self.stages)

    @property
    def dp(self) -> int:
        return self.job.world_size // self.tp // self.pp

    @property
    def rows(self) -> int:
        """Of one replica's micro-batch."""
        return self.job.global_batch // self.dp // self.micro_batches

    @property
    def layers(self) -> list[range]:
        return [range(stop - n, stop) for n, stop in zip(self.stages, accumulate(self.stages), strict=True)]

    @property
    def recomputed(self) -> frozenset[str]:
        chosen = (i for stage in self.layers for i in (stage if self.mlps else stage[: self.whole]))
        return frozenset(f"layers.{i}.{kind}" for i in chosen for kind in ("attn", "mlp")[self.mlps :])

    @property
    def words(self) -> str:
        stages = f"stages of {' + '.join(map(str, self.stages))} layers, " * (self.pp > 1)
        return (
            f"tp {self.tp} × pp {self.pp} × dp {self.dp}, {stages}{self.micro_batches} × {self.rows} sequences a "
            f"replica, ZeRO-{self.zero}, {len(self.recomputed)} blocks recomputed"
        )

    def layout(self) -> Layout:
        shape, spans = self.job.source.shape, partition(range(self.job.world_size), self.pp)
        cut = {ranks: partition(ranks, self.dp) for ranks in spans}
        groups = {n: cut[ranks] for n, ranks in stage_ranks(shape, list(zip(spans, self.stages, strict=True))).items()}
        zero = dict.fromkeys(groups if self.zero else (), self.zero)
        return Layout(shape, groups, self.recomputed, self.micro_batches, zero)

    def state_bytes(self) -> float:
        return _state_bytes(self.job, self.stages, lambda _: (self.tp, self.dp, self.zero))


class Target(NamedTuple):
    name: str
    fault: Callable[[Uniform], str | None]  # Which of its rules a plan breaks.
    write: Callable[[Uniform], tuple[list[str], str]]  # What to tell the user, and the text of the file.

    def why_not(self, plan: Uniform) -> str | None:
        if (rows := plan.job.global_batch) % (plan.dp * plan.micro_batches):
            return f"global_batch {rows} does not divide into {plan.dp} replicas × {plan.micro_batches} micro-batches"
        for block, *_ in plan.job.source.shape.classes.values():
            if block.layer is not None and block.units % plan.tp:
                return f"tp {plan.tp} does not divide {block.units} {'heads' if block.kind == 'attn' else 'channels'}"
        return self.fault(plan)


class Outline:
    """A layout with no ranks named."""

    def __init__(self, job: ExportJob, layout: Layout, stage_sizes: list[int] | None = None) -> None:
        """With `stage_sizes`, the layout is a smaller copy of one whose stages have so many ranks."""
        self.job, self.micro_batches = job, layout.micro_batches
        self.recomputed = layout.recomputed | layout.light  # Only full recomputation is sure to need no more memory.
        blocks, sizes = layout.shape.blocks, stage_sizes or [len(ranks) for ranks in layout.stages]
        self.stages = tuple(sum(layout.ranks(b) == ranks for b in blocks[1:-1:2]) for ranks in layout.stages)
        self.even = len(set(sizes)) == 1
        size, degrees = (
            dict(zip(layout.stages, sizes, strict=True)),
            {n: set(map(len, g)) for n, g in layout.groups.items()},
        )
        self.blocks = {}  # Each block's lowest degree, its replicas and its ZeRO stage.
        for block in blocks:
            replicas = len(layout.groups[block.name]) * size[layout.ranks(block)] // len(layout.ranks(block))
            applies = replicas > 1 and not (block.layer is None and layout.shape.tied and sizes[1:])
            self.blocks[block.name] = min(degrees[block.name]), replicas, layout.zero.get(block.name, 0) * applies
        alike = blocks[1:-1] if layout.shape.tied and sizes[1:] else blocks
        self.zeros = {zero for _, replicas, zero in (self.blocks[b.name] for b in alike) if replicas > 1} or {0}
        shares = layout.shares or ()
        features = {
            "a degree for each block": len({max(found) for found in degrees.values()}) > 1,
            "groups of unequal sizes": any(len(found) > 1 for found in degrees.values()),
            "stages of unequal numbers of ranks": not self.even,
            "unequal shares of the tokens": any(
                len(set(shares[stop - n : stop])) > 1 for n, stop in zip(sizes, accumulate(sizes), strict=True)
            ),
            "a ZeRO stage for each block": len(self.zeros) > 1,
            "light recomputation": bool(layout.light),
            "recomputation of chosen blocks": self.recomputed not in (u.recomputed for u in self._ways()),
        }
        self.features = [name for name, present in features.items() if present]

    def _ways(self) -> Iterator[Uniform]:
        bare = Uniform(self.job, self.blocks["embed"][0], self.stages, self.micro_batches, max(self.zeros))
        return recomputing(bare, self.recomputed)

    def uniform(self) -> Uniform | None:
        """The same plan, if it has that form."""
        return None if self.features else next(self._ways())

    def state_bytes(self) -> float:
        return _state_bytes(self.job, self.stages, lambda block: self.blocks[block.name])


def _state_bytes(job: ExportJob, stages: tuple[int, ...], cut: Callable[[Block], tuple[int, int, int]]) -> float:
    """Of the fullest rank, roughly."""

    def of(block: Block) -> float:
        degree, replicas, zero = cut(block)
        kept = {0: STATE_BYTES, 1: STATE_BYTES / 2, 3: 0}[zero]
        held = job.source.shape.blocks[0] if block.kind == "head" and job.source.shape.tied and stages[1:] else block
        return sum(prod(p.shape) for p in held.params) / degree * (kept + (STATE_BYTES - kept) / replicas)

    blocks = job.source.shape.blocks
    edges = [0, *(1 + 2 * stop for stop in accumulate(stages[:-1])), len(blocks)]
    return max(sum(map(of, blocks[a:b])) for a, b in pairwise(edges))


def recomputing(plan: Uniform, blocks: frozenset[str]) -> Iterator[Uniform]:
    """The ways to recompute at least these blocks, from the fewest blocks to all."""
    depth = [i - s.start + 1 for s in plan.layers for i in s if {f"layers.{i}.attn", f"layers.{i}.mlp"} & blocks]
    ways = [replace(plan, whole=max(depth, default=0)), replace(plan, mlps=True), replace(plan, whole=max(plan.stages))]
    return iter(sorted((way for way in ways if blocks <= way.recomputed), key=lambda way: len(way.recomputed)))


def divisors(number: int) -> list[int]:
    return sorted({d for low in range(1, isqrt(number) + 1) if number % low == 0 for d in (low, number // low)})


def meshes(job: ExportJob, near: Outline) -> Iterator[Uniform]:
    """Every degree and number of stages, with the layers cut evenly or as in `near`."""
    layers, heads = sum(near.stages), job.source.shape.blocks[1].units
    for tp, pp in product(divisors(job.world_size), repeat=2):
        if tp <= heads and pp <= layers and job.world_size % (tp * pp) == 0:
            own = [near.stages] * (near.even and pp == len(near.stages))
            for stages in dict.fromkeys([*own, tuple(map(len, partition(range(layers), pp)))]):
                yield Uniform(job, tp, stages, 1)


def settings(mesh: Uniform) -> Iterator[Uniform]:
    counts = divisors(max(mesh.job.global_batch // mesh.dp, 1))
    return (replace(mesh, micro_batches=n, zero=zero) for zero in ((0, 1, 3) if mesh.dp > 1 else (0,)) for n in counts)
