"""The plans that other trainers can express."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from math import isqrt
from typing import NamedTuple

from autotune.strategy import BlockStrategy, Strategy
from trainer.layout.ranges import partition
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, SplitName, StepOptions

EXCHANGES: dict[SplitName, str] = {"ep": "gather", "ep_all_to_all": "all-to-all"}


class ExportJob(NamedTuple):
    source: ModelSource
    world_size: int
    seq_len: int
    global_batch: int


class Cut(NamedTuple):
    """How many ranks share a block, and in which way. One rank always has the split tp."""

    degree: int = 1
    split: SplitName = "tp"

    @property
    def tp(self) -> int:
        return self.degree if self.split == "tp" else 1

    @property
    def cp(self) -> int:
        return self.degree if self.split == "cp" else 1

    @property
    def ep(self) -> int:
        return self.degree if self.split in EXCHANGES else 1

    @property
    def shards(self) -> int:
        """Of the weights."""
        return self.degree // self.cp

    @property
    def words(self) -> str:
        return f"ep {self.ep} by {EXCHANGES[self.split]}" if self.ep > 1 else f"{self.split} {self.degree}"


@dataclass(frozen=True)
class Mesh:
    """One cut for the dense blocks and one for the expert blocks, on stages of equal numbers of ranks."""

    job: ExportJob
    dense: Cut  # With cp it is the attention's, and the other dense blocks are whole.
    experts: Cut  # One rank, if the model has none.
    stages: tuple[int, ...]
    micro_batches: int = 1
    zero: int = 0
    recomputed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, job: ExportJob, tp: int, stages: tuple[int, ...], micro_batches: int = 1, zero: int = 0) -> "Mesh":
        """With every block at one tensor-parallel degree."""
        return cls(job, Cut(tp), Cut(tp if job.source.shape.routed else 1), stages, micro_batches, zero)

    def cut_of(self, block: Block) -> Cut:
        if block.top_k:
            return self.experts
        return self.dense if block.mixes_sequence else Cut(self.tp)

    def recomputing(self, blocks: Collection[str]) -> Iterator["Mesh"]:
        """From the fewest blocks to all, the ways to recompute at least these: first layers, every MLP, or all."""
        ways = self._first_layers(self._depth(blocks)), self._mlps, self._first_layers(max(self.stages))
        for way in sorted(dict.fromkeys(ways), key=len):
            if way.issuperset(blocks):
                yield replace(self, recomputed=way)

    def _depth(self, blocks: Collection[str]) -> int:
        layers = self.job.source.shape.layers
        depths = (
            n for stage in self.layers for n, i in enumerate(stage, 1) if any(b.name in blocks for b in layers[i])
        )
        return max(depths, default=0) if blocks else 0

    def _first_layers(self, count: int) -> frozenset[str]:
        layers = self.job.source.shape.layers
        return frozenset(block.name for stage in self.layers for i in stage[:count] for block in layers[i])

    @property
    def _mlps(self) -> frozenset[str]:
        return frozenset(block.name for block in self.job.source.shape.blocks if block.kind == "mlp")

    @property
    def mlps(self) -> bool:
        """Whether it recomputes every MLP, and nothing else."""
        return bool(self.recomputed) and self.recomputed == self._mlps

    @property
    def whole(self) -> int:
        """Or else, how many of each stage's first layers it recomputes."""
        return 0 if self.mlps else self._depth(self.recomputed)

    @property
    def expert_blocks(self) -> list[Block]:
        """One of each class."""
        return [block for block, *_ in self.job.source.shape.classes.values() if block.top_k]

    @property
    def tp(self) -> int:
        return self.dense.tp

    @property
    def cp(self) -> int:
        return self.dense.cp

    @property
    def ep(self) -> int:
        return self.experts.ep

    @property
    def pp(self) -> int:
        return len(self.stages)

    @property
    def stage_size(self) -> int:
        return self.job.world_size // self.pp

    @property
    def dp(self) -> int:
        """The groups of ranks that read different sequences."""
        return self.stage_size // self.dense.degree

    @property
    def rows(self) -> int:
        """Of one replica's micro-batch."""
        return self.job.global_batch // self.dp // self.micro_batches

    @property
    def layers(self) -> list[range]:
        return [range(stop - n, stop) for n, stop in zip(self.stages, accumulate(self.stages), strict=True)]

    @property
    def replicated(self) -> bool:
        """Whether any weights have a second holder, for ZeRO to share them with."""
        return self.tp < self.stage_size or bool(self.experts.degree < self.stage_size and self.expert_blocks)

    @property
    def words(self) -> str:
        cp = f" × cp {self.cp}" if self.cp > 1 else ""
        experts = f"experts at {self.experts.words}, " if self.expert_blocks else ""
        stages = f"stages of {' + '.join(map(str, self.stages))} layers, " if self.pp > 1 else ""
        return (
            f"tp {self.tp}{cp} × pp {self.pp} × dp {self.dp}, {experts}{stages}{self.micro_batches} × {self.rows} "
            f"sequences a replica, ZeRO-{self.zero}, {len(self.recomputed)} blocks recomputed"
        )

    @property
    def strategy(self) -> Strategy:
        blocks = {}
        for block in self.job.source.shape.blocks:
            degree, split = self.cut_of(block)
            options = BlockOptions(recompute=block.name in self.recomputed, zero=self.zero, split=split)
            blocks[block.name] = BlockStrategy(degree, options)
        return Strategy(blocks, StepOptions(self.micro_batches, False), self.stages if self.pp > 1 else ())

    def layout(self) -> Layout:
        stages = partition(range(self.job.world_size), self.pp)
        return self.strategy.layout(self.job.source.shape, stages, lambda ranks, n: partition(ranks, len(ranks) // n))


class Target(NamedTuple):
    name: str
    fault: Callable[[Mesh], str | None]  # Which of its rules a plan breaks.
    write: Callable[[Mesh], tuple[list[str], str]]  # What to tell the user, and the text of the file.

    def why_not(self, plan: Mesh) -> str | None:
        if (rows := plan.job.global_batch) % (plan.dp * plan.micro_batches):
            return f"global_batch {rows} does not divide into {plan.dp} replicas × {plan.micro_batches} micro-batches"
        for block, *_ in plan.job.source.shape.classes.values():
            cut = plan.cut_of(block)
            if block.layer is not None and block.units % cut.tp:
                return f"tp {cut.tp} does not divide {block.units} {'heads' if block.kind == 'attn' else 'channels'}"
            if block.experts % cut.ep:
                return f"ep {cut.ep} does not divide {block.experts} experts"
        return self.fault(plan)


def divisors(number: int) -> list[int]:
    return sorted({d for low in range(1, isqrt(number) + 1) if number % low == 0 for d in (low, number // low)})


def meshes(job: ExportJob, stages: tuple[int, ...] | None = None) -> Iterator[Mesh]:
    """Every pair of cuts and number of stages, with the layers cut evenly or as in `stages`, and no other setting."""
    shape = job.source.shape
    mixers = [block for block, *_ in shape.classes.values() if block.mixes_sequence]
    routed = [block for block, *_ in shape.classes.values() if block.top_k]
    most: dict[SplitName, int] = {"tp": shape.heads, "cp": min(b.units if "cp" in b.splits else 1 for b in mixers)}
    most_routed: dict[SplitName, int] = {"tp": min((b.units for b in routed), default=1)}
    most_routed |= {way: min((b.experts if way in b.splits else 1 for b in routed), default=1) for way in EXCHANGES}
    for pp in divisors(job.world_size):
        if pp > (len(shape.layers) if shape.pipelines else 1):
            break
        even = tuple(map(len, partition(range(len(shape.layers)), pp)))
        listed = dict.fromkeys([stages, even] if stages and len(stages) == pp else [even])
        size = job.world_size // pp
        for dense, experts, layers in product(_cuts(size, most), _cuts(size, most_routed), listed):
            yield Mesh(job, dense, experts, layers)


def _cuts(ranks: int, most: dict[SplitName, int]) -> list[Cut]:
    """`most` has each split's highest degree."""
    return [Cut(), *(Cut(n, split) for split in most for n in divisors(ranks) if 1 < n <= most[split])]


def with_settings(mesh: Mesh) -> Iterator[Mesh]:
    """At each ZeRO stage and number of micro-batches."""
    counts = divisors(max(mesh.job.global_batch // mesh.dp, 1))
    zeros = (0, 1, 3) if mesh.replicated else (0,)
    return (Mesh(mesh.job, mesh.dense, mesh.experts, mesh.stages, n, zero) for zero in zeros for n in counts)


def expressible(job: ExportJob, target: Target, stages: tuple[int, ...] | None = None) -> Iterator[Mesh]:
    """Every mesh that a target takes, in every setting, recomputing nothing, every MLP or everything."""
    for mesh in meshes(job, stages):
        ways = [way.recomputed for way in mesh.recomputing(())]
        found = (replace(bare, recomputed=way) for bare in with_settings(mesh) for way in ways)
        yield from (way for way in found if not target.why_not(way))
