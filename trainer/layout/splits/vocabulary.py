"""The embedding and the head, cut by rows of the vocabulary."""

from trainer.layout.shape import Block, ModelShape
from trainer.layout.splits.base import Exchange, Op, Phase, ShardSize, Split
from trainer.plan import BlockOptions

GATHER_AND_SCATTER: tuple[Op, Op] = "all_gather", "reduce_scatter"


class VocabularyParallel(Split):
    """parallel/vocabulary.py runs these blocks, outside autograd."""

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        tokens = range(sum(counts))
        gather, scatter = (Exchange(op, len(tokens) * shape.hidden) for op in GATHER_AND_SCATTER)
        if block.kind == "embed":  # Every rank has the token ids, and they have no gradient.
            one, widths = scatter if phase == "forward" else gather, filter(None, (shape.hidden, block.more_out))
            return [one._replace(elements=len(tokens) * width) for width in widths]
        # The loss makes its gradients as it goes, and shares a normaliser for each chunk.
        sizes = (len(counts) * len(tokens[chunk]) for chunk in loss_chunks(len(tokens), shape.hidden))
        return [gather, *(Exchange("all_gather", size) for size in sizes), scatter] if phase == "forward" else []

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
