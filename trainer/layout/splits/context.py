"""Shards a block by sequence: each member of a group holds all of it, and takes a part of each sequence."""

from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from trainer.layout.chunks import ordered, shared_out
from trainer.layout.ranges import partition
from trainer.layout.shape import Block, ModelShape, Segment
from trainer.layout.splits.base import Exchange, Phase, ShardSize, recomputation
from trainer.layout.splits.tensor import TensorParallel
from trainer.plan import BlockOptions


class Heads(NamedTuple):
    """One member's part of a chunk."""

    queries: range
    read: range  # Their KV heads. Neighbours may share one.
    sent: range  # The same, or none if the chunk before has brought them to this member.
    there: int  # The width of a token on the way to the kernel,
    back: int  # and on the way back.


class ContextParallel(TensorParallel):
    """DeepSpeed Ulysses: each member holds the whole attention, and projects its own tokens.

    Before the kernel, an all-to-all trades its tokens of all heads for all tokens of its heads. Another trades back.
    A chunk has all tokens, and some of each member's heads.
    """

    local = True

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        light = recomputation(block, options) == "light"
        if light and block.by_document:
            options = options._replace(recompute=True)
        elif light and block.projected and not shard.has_projections:
            options = options._replace(recompute=False)  # It would repeat exchanges that a peer with no hooks does not.
        return super().run(block, options, shard, own_NH)

    def heads(self, block: Block, group_size: int, chunks: int) -> list[tuple[Heads, ...]]:
        """Lists the heads by chunk and member. Each has a head in every chunk, so there may be fewer than `chunks`."""
        assert block.kernel
        (kv_heads, key, value), members = block.kernel, self.units(block, group_size)
        chunks = min(chunks, *map(len, members)) if group_size > 1 else 1

        def of_member(own: range) -> list[Heads]:
            queries = _chunk_heads(own, block.units // kv_heads, chunks)
            read = [Segment(kv_heads, 1).slots_of(part, block.units) for part in queries]
            sent = accumulate(read, lambda before, needed: range(before.stop, needed.stop))
            return [
                Heads(part, needed, new, len(part) * key + len(new) * (key + value), len(part) * value)
                for part, needed, new in zip(queries, read, sent, strict=True)
            ]

        return list(zip(*map(of_member, members), strict=True))

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        if block.by_document:
            return self._of_recurrence(block, phase, options, counts)
        chunks = self.heads(block, len(counts), options.chunks)

        def most(widths: list[int]) -> int:
            return max(max(counts) * sum(widths), sum(counts) * max(widths))

        def listed(arriving: list[int], leaving: list[int], backward: bool) -> list[Exchange]:
            """Half of the kernels run beside the later chunks' arrival, and half beside the earlier ones' return."""
            shares = shared_out(0, (1 + backward) * (1 - 1 / len(chunks)) / 2, len(chunks))
            sizes = *ordered(arriving, backward), *ordered(leaving, backward)
            pairs = zip(sizes, (*shares, *shares[::-1]), strict=True)
            return [Exchange("all_to_all", size, beside_inner=share) for size, share in pairs]

        there = [most([own.there for own in chunk]) for chunk in chunks]
        back = [most([own.back for own in chunk]) for chunk in chunks]
        forward, backward = listed(there, back, False), listed(back, there, True)
        kept = not options.recompute or (recomputation(block, options) == "light" and block.projected)
        return forward if phase == "forward" else backward if kept else [*forward, *backward]

    @staticmethod
    def _of_recurrence(block: Block, phase: Phase, options: BlockOptions, counts: list[int]) -> list[Exchange]:
        """These sizes are for sequences that span the group. One that lies on a single rank does not travel."""
        output, *inputs = (param.shape[param.dim] for param in block.matrices)
        forward = [Exchange("all_to_all", max(counts) * width) for width in (sum(inputs), output)]
        return forward if phase == "forward" else [*forward * bool(options.recompute), *forward[::-1]]

    def takes_chunks(self, block: Block) -> bool:
        return super().takes_chunks(block) and not block.by_document

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        """Only the kernel is called again, and it has no weights."""
        return 0

    def _exchanged_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """The kernel keeps its output, and the projection what comes back. A recomputation trades the inputs again."""
        return 2 * tokens * size.output, 2 * tokens * size.inputs if options.recompute is True else 0


def _chunk_heads(heads: range, readers: int, chunks: int) -> list[range]:
    """A part has all readers of its KV heads, or some of one's. Otherwise a kernel would need copies of them."""
    edges = [heads.start, *(head for head in heads[1:] if not head % readers), heads.stop]
    runs = [range(*pair) for pair in pairwise(edges)]
    if chunks <= len(runs):
        return [range(runs[own[0]].start, runs[own[-1]].stop) for own in partition(range(len(runs)), chunks)]
    parts = dict.fromkeys(runs, 1)
    for _ in range(chunks - len(runs)):
        parts[max(runs, key=lambda run: len(run) / parts[run])] += 1
    return list(chain(*map(partition, runs, parts.values())))
