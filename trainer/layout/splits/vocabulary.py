"""Shards the embedding and the head by rows of the vocabulary."""

from collections import Counter

from trainer.layout.chunks import chunk_counts, ordered, shared_out
from trainer.layout.shape import Block, ModelShape
from trainer.layout.splits.base import Exchange, Op, Phase, ShardSize, Split, own_rows_first
from trainer.plan import BlockOptions


class VocabularyParallel(Split):
    """blocks/vocabulary.py runs these blocks, outside autograd."""

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        if block.kind == "embed":
            return self._of_embedding(shape, block, phase == "backward", options.chunks, counts)
        if phase == "backward":  # The loss makes its gradients as it goes.
            return []
        by_chunk = self._loss_sizes(shape, options, counts)
        # A normaliser is shared after each product of the logits, and waits for all that was launched before it.
        logits, chunks = 1 / 3 / sum(map(len, by_chunk)), len(by_chunk)
        besides = zip(by_chunk, shared_out(0, logits, chunks), strict=True)
        found = [Exchange("all_gather", sum(sizes) * shape.hidden, beside) for sizes, beside in besides]
        for number, sizes in enumerate(by_chunk, 1):
            for size, count in Counter(sizes).items():  # Only the last may be smaller.
                found += [Exchange("all_gather", len(counts) * size)] * count
            found.append(Exchange("reduce_scatter", sum(sizes) * shape.hidden, logits if number < chunks else 0))
        return found

    @staticmethod
    def _of_embedding(
        shape: ModelShape, block: Block, backward: bool, chunks: int, counts: list[int]
    ) -> list[Exchange]:
        """Every rank has the token ids, and they have no gradient."""
        sizes = ordered(list(map(sum, chunk_counts(counts, chunks))), backward)
        own = min(counts) / sum(counts) if own_rows_first(min(counts), len(counts), len(sizes)) else 0.0
        shares = ordered(shared_out(own, (1 - own) * (1 - 1 / len(sizes)), len(sizes)), not backward)
        op: Op = "all_gather" if backward else "reduce_scatter"
        widths = list(filter(None, (shape.hidden, block.more_out)))
        return [
            Exchange(op, size * width, beside_inner=share * width / sum(widths))
            for width in widths
            for size, share in zip(sizes, shares, strict=True)
        ]

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        if block.kind == "embed" or options.chunks == 1:  # A lookup reads only its own rows of the weight.
            return 0
        whole = -(-sum(counts) // loss_chunk_tokens(shape.hidden))
        return sum(map(len, self._loss_sizes(shape, options, counts))) - whole

    @staticmethod
    def _loss_sizes(shape: ModelShape, options: BlockOptions, counts: list[int]) -> list[list[int]]:
        """Lists the tokens of each product of the logits, for each chunk of the exchange."""
        size = loss_chunk_tokens(shape.hidden)
        parts = (divmod(sum(chunk), size) for chunk in chunk_counts(counts, options.chunks))
        return [[size] * whole + [rest] * bool(rest) for whole, rest in parts]

    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        gathered, own = hidden * tokens, hidden * tokens / group_size
        if block.kind == "embed":
            # The gathered gradient, and its fp32 copy. That is made for the rank's own rows, and then for the others.
            return 2 * own, 2 * gathered * (group_size > 1) + 4 * max(gathered - own, own) + 8 * own
        logits = 4 * size.weights / hidden * min(tokens, loss_chunk_tokens(hidden))  # A chunk's, and its gradient.
        return 4 * own, logits + 4 * gathered + 2 * own


def loss_chunk_tokens(hidden: int) -> int:
    """The loss takes this many tokens at a time, so its logits are about half the size of the head's shard.

    Each chunk reads and writes that shard's fp32 gradient. On a GPU, the matmul hides that only with some 2,000 tokens.
    """
    return max(hidden // 2, 2048 if hidden >= 1024 else 32)
