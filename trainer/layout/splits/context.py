"""A block cut by sequence: each member of a group holds all of it, and takes a part of each sequence."""

from trainer.layout.shape import Block, ModelShape, Segment
from trainer.layout.splits.base import Exchange, Phase, ShardSize, recomputation
from trainer.layout.splits.tensor import TensorParallel
from trainer.plan import BlockOptions


class ContextParallel(TensorParallel):
    """DeepSpeed Ulysses: each member holds the whole attention, and projects its own tokens.

    Before the kernel, an all-to-all trades its tokens of all heads for all tokens of its heads. Another trades back.
    """

    local = True

    def takes_chunks(self, block: Block) -> bool:
        return False

    def kv_heads(self, block: Block, group_size: int) -> list[range]:
        """Those that each member's heads read. Neighbours may share one."""
        assert block.kernel
        return [Segment(block.kernel.kv_heads, 1).slots_of(own, block.units) for own in self.units(block, group_size)]

    def columns(self, block: Block, group_size: int) -> tuple[list[int], list[int]]:
        """For each member, the width of a token on the way to its kernel, and on the way back."""
        assert block.kernel
        (_, key, value), heads = block.kernel, list(map(len, self.units(block, group_size)))
        shared = map(len, self.kv_heads(block, group_size))
        return [n * key + kv * (key + value) for n, kv in zip(heads, shared, strict=True)], [n * value for n in heads]

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        there, back = (
            Exchange("all_to_all", max(max(counts) * sum(widths), sum(counts) * max(widths)))
            for widths in self.columns(block, len(counts))
        )
        if phase == "forward":
            return [there, back]
        kept = not options.recompute or (recomputation(block, options) == "light" and block.projected)
        return [back, there] if kept else [there, back, back, there]

    def _exchanged_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """The kernel keeps its output, and the projection what comes back. A recomputation trades the inputs again."""
        return 2 * tokens * size.output, 2 * tokens * size.inputs if options.recompute is True else 0
