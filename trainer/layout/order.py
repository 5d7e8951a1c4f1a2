"""The one global order of a step's collectives. Each rank issues those that it is in, in this order.

NCCL can deadlock when two ranks launch on two communicators in different orders. So a gradient bucket is
launched at a fixed place, at the end of one block's backward or early in the next, and not when it happens to be ready.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import TypeVar

from trainer.layout.actions import BALANCE, StateAction, first_in_line, step_actions
from trainer.layout.documents.step import exchanging_pools
from trainer.layout.ranges import pieces
from trainer.layout.schedule import Swap
from trainer.layout.shape import Block, Param
from trainer.layout.shards import Layout
from trainer.layout.splits.base import Op, Phase
from trainer.layout.tokens import TokenShards, micro_batch_rows, token_shards

T = TypeVar("T")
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
    """Given one parameter's pieces, returns the sets of holders whose members hold nothing else of it."""
    distinct = {holders for _, holders in found}
    sets = Counter(rank for holders in distinct for rank in holders)
    return {holders for holders in distinct if all(sets[rank] == 1 for rank in holders)}


def gradient_buckets(layout: Layout) -> list[Bucket]:
    """Buckets every piece of every trained parameter that is not under ZeRO, once, in launch order.

    Buckets shrink towards the first layer, since less and less of the backward is left to hide them. They are also
    small where tokens share the link, so that less of one is left when the next tokens leave.
    """
    backward, yielding = layout.shape.blocks[::-1], first_in_line(layout, layout.shape.blocks)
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
    """Buckets a block's pieces under ZeRO. Their holders gather the weights, and scatter the gradients' sum."""
    buckets: dict[tuple[tuple[int, ...], bool], Bucket] = {}
    for _, param in (layout.params[each.name] for each in block.params):
        if layout.zero_of(param.name) and (param.trainable or not trained_only):
            for span, holders in pieces(layout.holdings(param.name)):
                bucket = buckets.setdefault((holders, bool(param.unpacked)), Bucket(holders, block.name))  # One dtype.
                bucket.pieces.append((param.name, span))
                bucket.elements += param.elements(span)
    return list(buckets.values())


def interleaved(lists: Sequence[Sequence[T]]) -> Iterator[tuple[int, T]]:
    """Merges the stages' lists into one order that keeps each of them. An action that stages share comes once."""

    def sharers(stage: int, action: T) -> Sequence[int]:
        if isinstance(action, Swap):
            return action.ends
        return range(len(lists)) if action == BALANCE else (stage,)

    stacks = [list(actions)[::-1] for actions in lists]
    while left := sum(map(len, stacks)):
        for stage, stack in enumerate(stacks):
            while stack and all(stacks[other][-1:] == stack[-1:] for other in sharers(stage, stack[-1])):
                yield stage, (action := stack[-1])
                for other in sharers(stage, action):
                    stacks[other].pop()
        assert sum(map(len, stacks)) < left, "The stages wait for each other."


def step_order(layout: Layout, rows: int, seq_len: int) -> Iterator[Collective]:
    """Yields the collectives of every stage's actions, and of the splits' exchanges inside each block."""
    shape, world = layout.shape, tuple(range(layout.world_size))
    named = {block.name: block for block in shape.blocks}
    passes, buckets = micro_batch_rows(rows, layout.micro_batches), gradient_buckets(layout)

    @cache
    def launched(stage: int, action: StateAction) -> list[Collective]:
        if action.verb in ("gather", "scatter"):
            op: Op = "all_gather" if action.verb == "gather" else "reduce_scatter"
            found = zero_buckets(layout, named[action.block], trained_only=action.verb == "scatter")
            return [Collective(op, bucket.holders, bucket.elements) for bucket in found if bucket.holders[1:]]
        if action.verb == "reduce":  # A bucket that two stages share is listed for the first, which comes to it last.
            due = (each for each in buckets if each.after == action.block and each.holders[0] in layout.stages[stage])
            return [Collective("all_reduce", each.holders, each.elements) for each in due if len(each.holders) > 1]
        return [Collective("all_reduce", world, shape.balanced_experts)] if action == BALANCE and world[1:] else []

    def exchanges(block: Block, phase: Phase, shards: TokenShards, held: Sequence[Collective]) -> Iterator[Collective]:
        """The `held` collectives follow each group's first one for each chunk."""
        split, rest = layout.split(block), list(held)
        for group in layout.groups[block.name]:
            fitted = split.fitted(block, layout.options_of(block.name), counts := shards.counts(group), seq_len)
            listed = split.exchanges(shape, block, phase, fitted, counts)
            own = [Collective(exchange.op, tuple(group), exchange.elements) for exchange in listed]
            yield from own[: fitted.chunks]
            rest += own[fitted.chunks :]
        yield from rest

    # No stage waits for the first one's last pass, so that can come after all else.
    (*first, closing), *others = (step_actions(layout, stage, len(passes)) for stage in range(len(layout.stages)))
    for stage, action in chain(interleaved([first, *others]), [(0, closing)]):
        if isinstance(action, Swap):
            carried = sum(len(passes[each.part]) for each in action.carried)
            yield Collective("send_recv", layout.edges[action.ends], carried * seq_len * shape.hidden)
        elif isinstance(action, StateAction):
            yield from launched(stage, action)
        else:
            (work, part, _), held = action.compute, list[Collective]()
            shards = token_shards(layout, len(passes[part]), seq_len)
            for name, (before, after) in action.blocks.items():
                yield from (one for each in before for one in launched(stage, each))
                yield from () if work == "weights" else exchanges(named[name], work, shards, held)
                yield from (one for each in after if not each.behind for one in launched(stage, each))
                held = [one for each in after if each.behind for one in launched(stage, each)]
    if len(world) > 1:
        yield Collective("all_reduce", world, COMMIT_ELEMENTS)


def communicators(layout: Layout, buckets: Sequence[Bucket]) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Lists the sets of ranks that exchange tokens, and those that sum gradients or gather weights, in order."""
    replicas = {bucket.holders for block in layout.shape.blocks for bucket in zero_buckets(layout, block, False)}
    tokens = {tuple(group) for groups in set(layout.groups.values()) for group in groups if len(group) > 1}
    gradients = {bucket.holders for bucket in buckets} | {tuple(range(layout.world_size))}
    tokens |= set(map(tuple, exchanging_pools(layout)))
    tokens |= set(layout.edges.values())
    return sorted(tokens), sorted(ranks for ranks in gradients | replicas if len(ranks) > 1)
