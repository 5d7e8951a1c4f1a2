"""The plans that other trainers can express, and how any other plan differs from those."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise, product
from math import isqrt, prod
from typing import NamedTuple

from autotune.strategy import BlockStrategy, Strategy
from trainer.layout.ranges import partition
from trainer.layout.shape import STATE_BYTES, Block
from trainer.layout.shards import Layout
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, StepOptions, chosen_options

KNOWN_OPTIONS = "micro_batches", "compile", "recompute", "zero"  # An export says that it gives up any other.


class ExportJob(NamedTuple):
    source: ModelSource
    world_size: int
    seq_len: int
    global_batch: int


@dataclass(frozen=True)
class Mesh:
    """A uniform strategy on stages of equal numbers of ranks, read in the terms of other trainers."""

    job: ExportJob
    strategy: Strategy

    @classmethod
    def of(cls, job: ExportJob, tp: int, stages: tuple[int, ...], micro_batches: int = 1, zero: int = 0) -> "Mesh":
        blocks = dict.fromkeys(
            (block.name for block in job.source.shape.blocks), BlockStrategy(tp, BlockOptions(zero=zero))
        )
        return cls(job, Strategy(blocks, StepOptions(micro_batches, False), stages))

    def recomputing(self, blocks: Collection[str]) -> Iterator["Mesh"]:
        """From the fewest blocks to all, the ways to recompute at least these: first layers, every MLP, or all."""
        first = self._first_layers(self._depth(blocks))
        for way in sorted([first, self._mlps, self._first_layers(max(self.stages))], key=len):
            if way.issuperset(blocks):
                full = self._embed._replace(options=self._embed.options._replace(recompute=True))
                yield replace(
                    self, strategy=replace(self.strategy, blocks=self.strategy.blocks | dict.fromkeys(way, full))
                )

    def _depth(self, blocks: Collection[str]) -> int:
        layers = self.job.source.shape.layers
        depths = (
            n for stage in self.layers for n, i in enumerate(stage, 1) if any(b.name in blocks for b in layers[i])
        )
        return max(depths, default=0)

    def _first_layers(self, count: int) -> set[str]:
        return {block.name for stage in self.layers for i in stage[:count] for block in self.job.source.shape.layers[i]}

    @property
    def _mlps(self) -> set[str]:
        return {block.name for block in self.job.source.shape.blocks if block.kind == "mlp"}

    @property
    def _embed(self) -> BlockStrategy:
        return self.strategy.blocks["embed"]

    @property
    def tp(self) -> int:
        return self._embed.tp

    @property
    def zero(self) -> int:
        return self._embed.options.zero

    @property
    def stages(self) -> tuple[int, ...]:
        return self.strategy.stages

    @property
    def micro_batches(self) -> int:
        return self.strategy.step.micro_batches

    @property
    def mlps(self) -> bool:
        """Whether it recomputes every MLP, and nothing else."""
        return self.recomputed == self._mlps

    @property
    def whole(self) -> int:
        """Or else, how many of each stage's first layers it recomputes."""
        return 0 if self.mlps else self._depth(self.recomputed)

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
        return frozenset(self.strategy.having("recompute"))

    @property
    def words(self) -> str:
        stages = f"stages of {' + '.join(map(str, self.stages))} layers, " if self.pp > 1 else ""
        return (
            f"tp {self.tp} × pp {self.pp} × dp {self.dp}, {stages}{self.micro_batches} × {self.rows} sequences a "
            f"replica, ZeRO-{self.zero}, {len(self.recomputed)} blocks recomputed"
        )

    def layout(self) -> Layout:
        stages = partition(range(self.job.world_size), self.pp)
        return self.strategy.layout(self.job.source.shape, stages, lambda ranks, _: partition(ranks, self.dp))

    def state_bytes(self) -> float:
        return _state_bytes(self.job, self.stages, lambda _: (self.tp, self.dp, self.zero))


class Target(NamedTuple):
    name: str
    fault: Callable[[Mesh], str | None]  # Which of its rules a plan breaks.
    write: Callable[[Mesh], tuple[list[str], str]]  # What to tell the user, and the text of the file.

    def why_not(self, plan: Mesh) -> str | None:
        if (rows := plan.job.global_batch) % (plan.dp * plan.micro_batches):
            return f"global_batch {rows} does not divide into {plan.dp} replicas × {plan.micro_batches} micro-batches"
        for block, *_ in plan.job.source.shape.classes.values():
            if block.layer is not None and block.units % plan.tp:
                return f"tp {plan.tp} does not divide {block.units} {'heads' if block.kind == 'attn' else 'channels'}"
        return self.fault(plan)


class Outline:
    """How a layout compares with the meshes."""

    def __init__(self, job: ExportJob, layout: Layout, stage_sizes: list[int] | None = None) -> None:
        """With `stage_sizes`, the layout is a smaller copy of one whose stages have so many ranks."""
        self.job, self.micro_batches = job, layout.micro_batches
        # Light recomputation counts as full, since only that is sure to need no more memory.
        self.recomputed = frozenset(layout.having("recompute"))
        blocks, sizes = layout.shape.blocks, stage_sizes or [len(ranks) for ranks in layout.stages]
        self.stages = layout.stage_layers
        self.even = len(set(sizes)) == 1
        size = dict(zip(layout.stages, sizes, strict=True))
        degrees = {n: set(map(len, g)) for n, g in layout.groups.items()}
        self.blocks = {}  # Each block's lowest degree, its replicas and its ZeRO stage.
        for block in blocks:
            replicas = len(layout.groups[block.name]) * size[layout.ranks(block)] // len(layout.ranks(block))
            applies = replicas > 1 and not (block.layer is None and layout.shape.tied and sizes[1:])
            zero = layout.options_of(block.name).zero if applies else 0
            self.blocks[block.name] = min(degrees[block.name]), replicas, zero
        alike = layout.shape.layer_blocks if layout.shape.tied and sizes[1:] else blocks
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
            "light recomputation": "light" in layout.having("recompute").values(),
            "recomputation of chosen blocks": self.recomputed not in (u.recomputed for u in self._ways()),
        }
        chosen = chain(chosen_options(layout.step), *map(chosen_options, layout.options.values()))
        features |= {f'the option "{name}"': True for name in chosen if name not in KNOWN_OPTIONS}
        self.features = [name for name, present in features.items() if present]

    def _ways(self) -> Iterator[Mesh]:
        bare = Mesh.of(self.job, self.blocks["embed"][0], self.stages, self.micro_batches, max(self.zeros))
        return bare.recomputing(self.recomputed)

    def uniform(self) -> Mesh | None:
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

    blocks, layers = job.source.shape.blocks, job.source.shape.layers
    edges = [0, *(1 + sum(map(len, layers[:stop])) for stop in accumulate(stages[:-1])), len(blocks)]
    return max(sum(map(of, blocks[a:b])) for a, b in pairwise(edges))


def divisors(number: int) -> list[int]:
    return sorted({d for low in range(1, isqrt(number) + 1) if number % low == 0 for d in (low, number // low)})


def meshes(job: ExportJob, near: Outline) -> Iterator[Mesh]:
    """Every degree and number of stages, with the layers cut evenly or as in `near`."""
    layers, heads = sum(near.stages), job.source.shape.heads
    for tp, pp in product(divisors(job.world_size), repeat=2):
        if tp <= heads and pp <= layers and job.world_size % (tp * pp) == 0:
            own = [near.stages] if near.even and pp == len(near.stages) else []
            for stages in dict.fromkeys([*own, tuple(map(len, partition(range(layers), pp)))]):
                yield Mesh.of(job, tp, stages)


def with_settings(mesh: Mesh) -> Iterator[Mesh]:
    counts = divisors(max(mesh.job.global_batch // mesh.dp, 1))
    return (
        Mesh.of(mesh.job, mesh.tp, mesh.stages, n, zero)
        for zero in ((0, 1, 3) if mesh.dp > 1 else (0,))
        for n in counts
    )
