"""The one global order of a step's collectives. Each rank issues those that it is in, in this order.

NCCL can deadlock when two ranks launch on two communicators in different orders. So a gradient bucket is
launched at a fixed place, at the end of one block's backward or early in the next, and not when it happens to be ready.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from trainer.layout.chunks import chunk_counts
from trainer.layout.ranges import pieces
from trainer.layout.schedule import Swap, interleaved
from trainer.layout.shape import Block, Param
from trainer.layout.shards import Layout
from trainer.layout.splits.base import Op, Phase
from trainer.layout.tokens import TokenCut, layout_cut, micro_batch_rows

Reach = Literal["layers", "head", "backward", "only backward"]  # Where a pass ends.

COMMIT_ELEMENTS = 4  # The squared gradient norm, the loss, and the ranks' votes to pause and to save.
BUCKET_ELEMENTS = 2**21  # 8 MiB of fp32. A bucket closes at the first block's end past this size, or sooner.


BucketKey = tuple[tuple[int, ...], bool]  # A bucket's holders, and whether it is in place.


@dataclass
class Bucket:
    """Gradient pieces that have the same holders, and are summed among them in one collective."""

    holders: tuple[int, ...]
    after: str = ""  # The block whose backward completes it.
    elements: int = 0
    pieces: list[tuple[str, range]] = field(default_factory=list)
    in_place: bool = False  # Its pieces are whole shards, which are equal on all its holders.


@dataclass(frozen=True)
class Collective:
    op: Op
    ranks: tuple[int, ...]
    elements: int  # Of the whole tensor: after a gather, before a scatter.


def held_alike(found: Sequence[tuple[range, tuple[int, ...]]]) -> set[tuple[int, ...]]:
    """Of one parameter's pieces, the sets of holders whose members hold nothing else of it."""
    distinct = {holders for _, holders in found}
    sets = Counter(rank for holders in distinct for rank in holders)
    return {holders for holders in distinct if all(sets[rank] == 1 for rank in holders)}


def first_in_line(layout: Layout) -> dict[str, str]:
    """For each block whose gradient buckets let the backward's next block go first, that block.

    It can do little until its tokens have come, while a bucket has the rest of the backward. So a bucket waits for one
    of its collectives for each chunk that its group takes.
    """
    return {
        block.name: following.name
        for ranks in layout.stages
        for following, block in pairwise(layout.blocks_of(ranks[0]))
        if min(map(len, layout.groups[following.name])) > 1
        and not (following.mixes_sequence and layout.split(following).local)  # It begins with a projection.
    }


def gradient_buckets(layout: Layout) -> list[Bucket]:
    """Every piece of every trained parameter that is not under ZeRO, once, in launch order.

    Buckets shrink towards the first layer, since less and less of the backward is left to hide them. They are also
    small where tokens share the link, so that less of one is left when the next tokens leave.
    """
    backward, yielding = layout.shape.blocks[::-1], first_in_line(layout)
    entries: dict[str, list[tuple[BucketKey, Param, range]]] = {b.name: [] for b in backward}
    left = Counter[BucketKey]()
    for name, (block, param) in layout.params.items():
        if param.trainable and not layout.zero_of(name):
            alike = held_alike(found := pieces(layout.holdings(name)))
            for span, holders in found:
                entries[block.name].append(((holders, holders in alike), param, span))
                left[holders, holders in alike] += 0 if block.kind == "embed" else param.elements(span)
    buckets: list[Bucket] = []
    filling: dict[BucketKey, Bucket] = {}
    for block in backward:
        for key, param, span in entries[block.name]:
            if key not in filling:
                filling[key] = Bucket(key[0], in_place=key[1])
                buckets.append(filling[key])
            bucket = filling[key]
            bucket.pieces.append((param.name, span))
            bucket.elements += param.elements(span)
            bucket.after = block.name
            left[key] -= param.elements(span)
        least, most = BUCKET_ELEMENTS // 16, 0 if block.name in yielding else BUCKET_ELEMENTS
        filling = {key: own for key, own in filling.items() if own.elements < max(min(left[key], most), least)}
    position = {block.name: index for index, block in enumerate(backward)}
    return sorted(buckets, key=lambda bucket: position[bucket.after])


def zero_buckets(layout: Layout, block: Block, trained_only: bool) -> list[Bucket]:
    """A block's pieces that are under ZeRO. Their holders gather the weights, and scatter the gradients' sum."""
    buckets: dict[tuple[int, ...], Bucket] = {}
    for param in layout.split(block).params(block):
        if layout.zero_of(param.name) and (param.trainable or not trained_only):
            for span, holders in pieces(layout.holdings(param.name)):
                bucket = buckets.setdefault(holders, Bucket(holders, block.name))
                bucket.pieces.append((param.name, span))
                bucket.elements += param.elements(span)
    return list(buckets.values())


def weight_uses(blocks: Sequence[Block], tied: bool, reach: Reach) -> list[str]:
    """Of a stage's blocks, those whose weights a pass needs, in order. ZeRO gathers each while the one before runs.

    A whole model's backward follows its forward at once, so their uses are one list.
    """
    forward = ["embed" if block.kind == "head" and tied else block.name for block in blocks]
    backward = [block.name for block in blocks[::-1] if block.layer is not None]
    if reach == "layers":
        return forward[: -1 if blocks[-1].kind == "head" else None]
    return {"head": forward, "backward": forward + backward, "only backward": backward}[reach]


def step_order(layout: Layout, rows: int, seq_len: int) -> Iterator[Collective]:
    shape, world, stages = layout.shape, tuple(range(layout.world_size)), len(layout.stages)
    named, gathered = {block.name: block for block in shape.blocks}, set()
    by_stage = [layout.blocks_of(ranks[0]) for ranks in layout.stages]
    passes, experts = micro_batch_rows(rows, layout.micro_batches), shape.balanced_experts
    buckets = [bucket for bucket in gradient_buckets(layout) if len(bucket.holders) > 1]
    yielding = first_in_line(layout)
    uses: Iterator[str] = iter(())

    def under_zero(op: Op, block: Block, *zero: int) -> Iterator[Collective]:
        if layout.options_of(block.name).zero in zero:
            for bucket in zero_buckets(layout, block, trained_only=op == "reduce_scatter"):
                yield Collective(op, bucket.holders, bucket.elements)

    def gather_next() -> Iterator[Collective]:
        if name := next(uses, None):
            yield from under_zero("all_gather", named[name], *((3,) if name in gathered else (1, 3)))
            gathered.add(name)

    def exchanges(block: Block, phase: Phase, cut: TokenCut, held: Sequence[Collective] = ()) -> Iterator[Collective]:
        """The `held` collectives follow each group's first ones."""
        if phase == "forward" or block.layer is not None:
            yield from gather_next()
        split, options, rest = layout.split(block), layout.options_of(block.name), list(held)
        for group in layout.groups[block.name]:
            fitted = split.fitted(block, options, counts := cut.counts(group), seq_len)
            listed = split.exchanges(shape, block, phase, fitted, counts)
            own = [Collective(exchange.op, tuple(group), exchange.elements) for exchange in listed]
            first = len(chunk_counts(counts, fitted.chunks))
            yield from own[:first]
            rest += own[first:]
        yield from rest

    def run(parts: Sequence[range], counting: bool) -> Iterator[Collective]:
        nonlocal uses
        for stage, action in interleaved(stages, len(parts), not counting):
            if isinstance(action, Swap):
                carried = sum(len(parts[part]) for part in action[1:] if part is not None)
                yield Collective("send_recv", layout.edges[action.edge], carried * seq_len * shape.hidden)
                continue
            blocks, cut = by_stage[stage], layout_cut(layout, len(parts[action.part]), seq_len)
            if reach := "layers" if counting else training_reach(stages, action.phase):
                uses = iter(weight_uses(blocks, shape.tied, reach))
                yield from gather_next()
            if action.phase == "forward":
                for block in (block for block in blocks if not (counting and block.kind == "head")):
                    yield from exchanges(block, "forward", cut)
                if experts and not counting and action.part == 0 and stages == 1 and len(world) > 1:
                    yield Collective("all_reduce", world, experts)
                continue
            last, held = action.part == len(parts) - 1, list[Collective]()
            for block in reversed(blocks):
                yield from exchanges(block, "backward", cut, held)
                due = (bucket for bucket in buckets if last and bucket.after == block.name)
                sums = [Collective("all_reduce", bucket.holders, bucket.elements) for bucket in due]
                held, now = (sums, []) if block.name in yielding else ([], sums)
                yield from now
                yield from under_zero("reduce_scatter", block, *((1, 3) if last else (3,)))

    if experts:
        yield from run(counted_first(passes, stages), counting=True)
        if stages > 1:
            yield Collective("all_reduce", world, experts)
    yield from run(passes, counting=False)
    if len(world) > 1:
        yield Collective("all_reduce", world, COMMIT_ELEMENTS)


def training_reach(stages: int, phase: Phase) -> Reach | None:
    """The uses of weights that begin with this phase of a micro-batch."""
    if stages == 1:
        return "backward" if phase == "forward" else None
    return "head" if phase == "forward" else "only backward"


def counted_first(passes: Sequence[range], stages: int) -> Sequence[range]:
    """The routers' choices are counted before any backward. With no stages, the first forward does that for itself."""
    return passes[1:] if stages == 1 else passes


def communicators(layout: Layout, buckets: Sequence[Bucket]) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The sets of ranks that exchange tokens, and those that sum gradients or gather weights, in order."""
    replicas = {bucket.holders for block in layout.shape.blocks for bucket in zero_buckets(layout, block, False)}
    tokens = {tuple(group) for groups in set(layout.groups.values()) for group in groups if len(group) > 1}
    gradients = {bucket.holders for bucket in buckets} | {tuple(range(layout.world_size))}
    return sorted(tokens | set(layout.edges)), sorted(ranks for ranks in gradients | replicas if len(ranks) > 1)
