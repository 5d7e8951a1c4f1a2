"""The plans that other trainers can express: the planner's standard recipes, with the settings that those have."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from math import isqrt
from typing import NamedTuple

from autotune.planner.space import WHOLE
from autotune.strategy import BlockStrategy, Strategy
from trainer.layout.ranges import partition
from trainer.layout.schedule import Schedule
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.models.source import ModelSource
from trainer.plan import SplitName, StepOptions, split_key


class ExportJob(NamedTuple):
    source: ModelSource
    world_size: int
    seq_len: int
    global_batch: int


def degree(sharding: BlockStrategy, key: str) -> int:
    """Returns a block's tp, cp or ep degree. It is 1 for the two kinds that the block does not use."""
    return sharding.tp if split_key(sharding.options.split) == key else 1


def sharding_words(sharding: BlockStrategy) -> str:
    return sharding.words[0] + (" by gather" if sharding.options.split == "ep" else "")


@dataclass(frozen=True)
class Mesh:
    """It has one sharding for the dense blocks and one for the expert blocks, on stages of equal numbers of ranks."""

    job: ExportJob
    dense: BlockStrategy  # With cp it is the attention's, and the other dense blocks are whole.
    experts: BlockStrategy  # It is WHOLE if the model has no experts.
    stages: tuple[int, ...]  # This counts the layers of each virtual stage.
    micro_batches: int = 1
    zero: int = 0
    recomputed_layers: int = 0  # So many of each stage's first layers are recomputed,
    recomputes_mlps: bool = False  # or else every MLP is.
    rounds: int = 1  # The stages take the virtual stages in turn, so many times.
    zero_bubble: bool = False

    def sharding_of(self, block: Block) -> BlockStrategy:
        if block.top_k:
            return self.experts
        return self.dense if block.mixes_sequence or self.cp == 1 else WHOLE

    @cached_property
    def recomputed(self) -> frozenset[str]:
        shape = self.job.source.shape
        if self.recomputes_mlps:
            return frozenset(block.name for block in shape.blocks if block.kind == "mlp")
        firsts = (index for stage in self.layers for index in stage[: self.recomputed_layers])
        return frozenset(block.name for index in firsts for block in shape.layers[index])

    def recomputing(self, blocks: Collection[str]) -> list["Mesh"]:
        """Lists its variants that recompute at least these blocks, from the one that recomputes least."""
        needed = {block.layer for block in self.job.source.shape.blocks if block.name in blocks}
        depth = max((n for stage in self.layers for n, index in enumerate(stage, 1) if index in needed), default=0)
        found: dict[frozenset[str], Mesh] = {}
        for layers, mlps in (depth, False), (0, True), (max(self.stages), False):
            variant = replace(self, recomputed_layers=layers, recomputes_mlps=mlps)
            found.setdefault(variant.recomputed, variant)
        return [found[names] for names in sorted(found, key=len) if names.issuperset(blocks)]

    @property
    def expert_blocks(self) -> list[Block]:
        """Lists one block of each class that has experts."""
        return [block for block, *_ in self.job.source.shape.classes.values() if block.top_k]

    @property
    def tp(self) -> int:
        return degree(self.dense, "tp")

    @property
    def cp(self) -> int:
        return degree(self.dense, "cp")

    @property
    def ep(self) -> int:
        return degree(self.experts, "ep")

    @property
    def expert_tp(self) -> int:
        return degree(self.experts, "tp")

    @property
    def pp(self) -> int:
        return len(self.stages) // self.rounds

    @property
    def schedule(self) -> Schedule:
        return Schedule(tuple(range(self.pp)) * self.rounds, self.zero_bubble)

    @property
    def stage_size(self) -> int:
        return self.job.world_size // self.pp

    @property
    def dp(self) -> int:
        return self.stage_size // self.dense.tp

    @property
    def rows(self) -> int:
        """Returns the number of sequences in one replica's micro-batch."""
        return self.job.global_batch // self.dp // self.micro_batches

    @property
    def layers(self) -> list[range]:
        return [range(stop - n, stop) for n, stop in zip(self.stages, accumulate(self.stages), strict=True)]

    @property
    def replicated(self) -> bool:
        """Says whether any weights are on several ranks, which ZeRO could shard them over."""
        return self.tp < self.stage_size or bool(self.experts.tp < self.stage_size and self.expert_blocks)

    @property
    def words(self) -> str:
        cp = f" × cp {self.cp}" if self.cp > 1 else ""
        experts = f"experts at {sharding_words(self.experts)}, " if self.expert_blocks else ""
        stages = f"{self.strategy.stage_words}, " if self.pp > 1 else ""
        stages += f"{self.schedule.name}, " if self.schedule.name else ""
        return (
            f"tp {self.tp}{cp} × pp {self.pp} × dp {self.dp}, {experts}{stages}{self.micro_batches} × {self.rows} "
            f"sequences a replica, ZeRO-{self.zero}, {len(self.recomputed)} blocks recomputed"
        )

    @property
    def strategy(self) -> Strategy:
        blocks = {}
        for block in self.job.source.shape.blocks:
            size, options = self.sharding_of(block)
            options = options._replace(recompute=block.name in self.recomputed, zero=self.zero)
            blocks[block.name] = BlockStrategy(size, options)
        step, owners = StepOptions(self.micro_batches, False, schedule=self.schedule.name), self.schedule.owners
        return Strategy(blocks, step, self.stages if self.pp > 1 else (), owners if self.rounds > 1 else ())

    def layout(self) -> Layout:
        stages = partition(range(self.job.world_size), self.pp)
        return self.strategy.layout(self.job.source.shape, stages, lambda ranks, n: partition(ranks, len(ranks) // n))


class Target(NamedTuple):
    name: str
    fault: Callable[[Mesh], str | None]  # It names one of the target's own rules that a mesh breaks.
    write: Callable[[Mesh], tuple[list[str], str]]  # It returns the notes for the user, and the text of the file.

    def why_not(self, mesh: Mesh) -> str | None:
        if (rows := mesh.job.global_batch) % (mesh.dp * mesh.micro_batches):
            return f"global_batch {rows} does not divide into {mesh.dp} replicas × {mesh.micro_batches} micro-batches"
        for block, *_ in mesh.job.source.shape.classes.values():
            if block.layer is not None and block.units % (tp := degree(mesh.sharding_of(block), "tp")):
                return f"tp {tp} does not divide {block.units} {'heads' if block.kind == 'attn' else 'channels'}"
            if block.top_k and block.experts % mesh.ep:
                return f"ep {mesh.ep} does not divide {block.experts} experts"
        return self.fault(mesh)

    def allowed(self, mesh: Mesh, recomputed: Collection[str] = ()) -> list[Mesh]:
        """Lists the variants of a mesh that recompute at least these blocks, and that the target can express."""
        return [] if self.why_not(mesh) else [each for each in mesh.recomputing(recomputed) if not self.why_not(each)]


def _divisors(number: int) -> list[int]:
    return sorted({d for low in range(1, isqrt(number) + 1) if number % low == 0 for d in (low, number // low)})


def meshes(job: ExportJob, like: Mesh | None = None) -> Iterator[Mesh]:
    """Yields every pair of shardings at each number of stages, under 1F1B with even stages, or with those of `like`."""
    shape = job.source.shape
    mixers = [block for block, *_ in shape.classes.values() if block.mixes_sequence]
    routed = [block for block, *_ in shape.classes.values() if block.top_k]
    most: dict[SplitName, int] = {"tp": shape.heads, "cp": min(b.units if "cp" in b.splits else 1 for b in mixers)}
    most_routed: dict[SplitName, int] = {"tp": min((b.units for b in routed), default=1)}
    for split in ("ep", "ep_all_to_all"):
        most_routed[split] = min((b.experts if split in b.splits else 1 for b in routed), default=1)
    for pp in _divisors(job.world_size):
        if pp > (len(shape.layers) if shape.pipelines else 1):
            break
        even = tuple(map(len, partition(range(len(shape.layers)), pp)))
        own = (
            [(like.stages, like.rounds, split) for split in (like.zero_bubble, False)] if like and like.pp == pp else []
        )
        listed, size = dict.fromkeys([*own, (even, 1, False)]), job.world_size // pp
        for dense, experts, (layers, rounds, split) in product(
            _shardings(size, most), _shardings(size, most_routed), listed
        ):
            yield Mesh(job, dense, experts, layers, rounds=rounds, zero_bubble=split)


def _shardings(ranks: int, most: dict[SplitName, int]) -> list[BlockStrategy]:
    """`most` has each split's highest degree."""
    return [WHOLE, *(BlockStrategy.of(n, split) for split in most for n in _divisors(ranks) if 1 < n <= most[split])]


def with_settings(mesh: Mesh) -> Iterator[Mesh]:
    """Yields the mesh at each ZeRO stage and number of micro-batches."""
    counts = _divisors(max(mesh.job.global_batch // mesh.dp, 1))
    zeros = (0, 1, 3) if mesh.replicated else (0,)
    return (replace(mesh, micro_batches=n, zero=zero) for zero in zeros for n in counts)


def expressible(job: ExportJob, target: Target, like: Mesh | None = None) -> Iterator[Mesh]:
    """Yields every mesh that a target takes, in every setting, recomputing nothing, every MLP or everything."""
    return (each for mesh in meshes(job, like) for bare in with_settings(mesh) for each in target.allowed(bare))
