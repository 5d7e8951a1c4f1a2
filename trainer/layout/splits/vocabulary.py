"""The embedding and the head, cut by rows of the vocabulary."""

from trainer.layout.chunks import chunk_counts, shared_out
from trainer.layout.shape import Block, ModelShape
from trainer.layout.splits.base import Exchange, Op, Phase, ShardSize, Split
from trainer.plan import BlockOptions


class VocabularyParallel(Split):
    """parallel/vocabulary.py runs these blocks, outside autograd."""

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        if block.kind == "embed":  # Every rank has the token ids, and they have no gradient.
            op: Op = "reduce_scatter" if phase == "forward" else "all_gather"
            return [Exchange(op, sum(counts) * width) for width in (shape.hidden, block.more_out) if width]
        if phase == "backward":  # The loss makes its gradients as it goes.
            return []
        by_chunk = self._loss_sizes(shape, options, counts)
        # A normaliser is shared after each product of the logits, and waits for all that was launched before it.
        logits, chunks = 1 / 3 / sum(map(len, by_chunk)), len(by_chunk)
        besides = zip(by_chunk, shared_out(0, logits, chunks), strict=True)
        found = [Exchange("all_gather", sum(sizes) * shape.hidden, beside) for sizes, beside in besides]
        for number, sizes in enumerate(by_chunk, 1):
            found += [Exchange("all_gather", len(counts) * size) for size in sizes]
            found.append(Exchange("reduce_scatter", sum(sizes) * shape.hidden, logits if number < chunks else 0))
        return found

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        whole = len(loss_chunks(sum(counts), shape.hidden))
        return sum(map(len, self._loss_sizes(shape, options, counts))) - whole if options.chunks > 1 else 0

    @staticmethod
    def _loss_sizes(shape: ModelShape, options: BlockOptions, counts: list[int]) -> list[list[int]]:
        """For each chunk of the exchange, the tokens of each product of the logits."""
        spans = (range(sum(cut)) for cut in chunk_counts(counts, options.chunks))
        return [[len(span[rows]) for rows in loss_chunks(len(span), shape.hidden)] for span in spans]

    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        gathered, own = hidden * tokens, hidden * tokens / group_size
        if block.kind == "embed":
            return 2 * own, 6 * gathered + 7 * own
        logits = 4 * size.weights / hidden * min(tokens, loss_chunks(1, hidden)[0].stop)  # A chunk's, and its gradient.
        return 4 * own, logits + 4 * gathered + 2 * own


def loss_chunks(tokens: int, hidden: int) -> list[slice]:
    """The loss takes this many tokens at a time, so its logits are about half the size of the head's shard.

    Each chunk reads and writes that shard's fp32 gradient. On a GPU, the matmul hides that only with some 2,000 tokens.
    """
    size = max(hidden // 2, 2048 if hidden >= 1024 else 32)
    return [slice(start, start + size) for start in range(0, tokens, size)]
