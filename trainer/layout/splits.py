"""The ways in which a group of ranks shares a block. The trainer and the cost model both ask these objects.

A split has no state and imports no torch. It puts together the operations that parallel/block.py offers it.
"""

from abc import ABC, abstractmethod
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from trainer.layout.ranges import Groups, Holdings, partition
from trainer.layout.shape import Block, ModelShape, Param
from trainer.plan import BlockOptions, Recompute

Op = Literal["all_gather", "reduce_scatter", "all_reduce", "send_recv"]
Phase = Literal["forward", "backward"]
OVERLAP_ROWS = 64


class Exchange(NamedTuple):
    """One collective inside a group, and the matmuls that run beside it, in forwards of the shard's projections."""

    op: Op
    elements: int  # Of the whole tensor: after a gather, before a scatter.
    beside_inputs: float = 0.0
    beside_output: float = 0.0


class ShardSize(NamedTuple):
    weights: float  # Its matrices' elements.
    used: float  # Those that a token is multiplied by: with experts, not all.
    inputs: float  # The widths of a token's products: from the input projections,
    output: float  # and into the output projection.
    scores: float  # Attention's multiplications for a token.
    experts: int  # For a token. 0 if the block has none.


class Split(ABC):
    def units(self, block: Block, group_size: int) -> tuple[range, ...]:
        """The heads, channels or rows of each member of a group."""
        return _cut_width(block.units, group_size, not block.mixes_sequence)

    def holdings(self, block: Block, param: Param, groups: Groups) -> Holdings:
        return [param.spans(units, block.units) for group in groups for units in self.units(block, len(group))]

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        """Takes a rank's own tokens through a layer's block, with the operations of a parallel.block.ShardCall."""
        raise NotImplementedError

    def exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        """The collectives of one group, in order. Its members own `counts` tokens."""
        return self._exchanges(shape, block, phase, options, counts) if len(counts) > 1 and any(counts) else []

    @abstractmethod
    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]: ...

    @abstractmethod
    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """What a shard saves for its backward, and its peak, fused and in bf16. It serves where there is no profile.

        The tests compare it with the trainer's own count on a fake GPU.
        """


class TensorParallel(Split):
    """Megatron's tensor and sequence parallelism: gather the tokens, compute a shard, and scatter the sum."""

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        """What this launches must be what _exchanges() lists."""
        light, keeping_inputs = recomputation(block, options) == "light", shard.keeping_inputs
        if not shard.has_projections:
            # Selective checkpointing cannot keep the matmuls of a compiled graph.
            compute = partial(shard.gather_and_compute, fused=not light)
            if not options.recompute:
                return shard.route.scatter(compute(own_NH))
            return shard.route.scatter((shard.keeping_matmuls if light else keeping_inputs)(compute, own_NH))
        enter, inner, leave = partial(shard.gather_and_project, regather=light), shard.inner, shard.project_and_scatter
        if light and block.mixes_sequence:
            result = leave(inner(*keeping_inputs(enter, own_NH)))
        elif light:
            result = keeping_inputs(lambda *products: leave(inner(*products)), *keeping_inputs(enter, own_NH))
        elif options.recompute:
            result = keeping_inputs(lambda kept: leave(inner(*enter(kept))), own_NH)
        else:
            result = leave(inner(*enter(own_NH)))
        return shard.route.padded(result)

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        tokens, projected = sum(counts), float(block.projected)
        own = projected * min(counts) / tokens if own_rows_first(min(counts)) else 0.0
        entering, leaving = (tokens * (shape.hidden + more) for more in (block.more_in, block.more_out))
        gather, scatter = partial(Exchange, "all_gather", entering), partial(Exchange, "reduce_scatter", entering)
        norms = [Exchange("all_gather", len(counts) * tokens)] * block.spanning_norms
        if phase == "forward":
            return [gather(own, 0), *norms, Exchange("reduce_scatter", leaving, 0, own)]
        first, last = Exchange("all_gather", leaving, 0, 2 * own), scatter(projected + own, 0)
        if not block.params[0].trainable:  # No weight's gradient fills the waits.
            first, last = first._replace(beside_output=own), scatter(own, 0)
        if options.recompute == "light" and projected:  # Only the input projections' weight gradients need the tokens.
            return [first, *norms, gather(projected - own, 0), last]
        return [first, gather(), *norms, *norms, last] if options.recompute else [first, *norms, last]

    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        gathered, own = hidden * tokens, hidden * tokens / group_size
        inputs, output = 2 * tokens * size.inputs, 2 * tokens * size.output
        copies = size.experts * gathered  # Of each token, on the way to its experts and back.
        saved = 2 * own + 2 * gathered + inputs + output + 6 * copies
        least = 4 * own if size.experts else 2 * own  # The residual stream and, before experts, the norm's output.
        light = least + inputs + 2 * copies
        if block.mixes_sequence:
            light, peak = light + output, saved + inputs + output + 2 * gathered + 2 * own
        elif size.experts:  # Autograd makes their gradient in bf16, and then in fp32.
            peak = max(saved + inputs, 4 * size.weights + 2 * own) + 3 * copies
        else:
            peak = saved + inputs + 4 * own - (2 * gathered if options.recompute == "light" else 0)
        return {False: saved, "light": light, True: least}[recomputation(block, options)], peak


class VocabularyParallel(Split):
    """The embedding and the head, cut by rows. parallel/vocabulary.py runs them, outside autograd."""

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


GATHER_AND_SCATTER: tuple[Op, Op] = "all_gather", "reduce_scatter"
TENSOR_PARALLEL, VOCABULARY_PARALLEL = TensorParallel(), VocabularyParallel()


def recomputation(block: Block, options: BlockOptions) -> Recompute:
    return options.recompute if block.keeps_matmuls else bool(options.recompute)


def split_of(block: Block) -> Split:
    return VOCABULARY_PARALLEL if block.layer is None else TENSOR_PARALLEL


@lru_cache(maxsize=1024)
def _cut_width(units: int, parts: int, aligned: bool) -> tuple[range, ...]:
    # Matrix kernels want round widths. Rounding may cost a shard one part in 16 at most.
    align = next(a for a in (128, 8, 1) if a == 1 or (aligned and units >= 16 * a * parts))
    return partition(range(units), parts, align)


def own_rows_first(owned: int) -> bool:
    """Whether a rank multiplies its own tokens apart, beside an exchange. Each product reads the whole weight."""
    return owned >= OVERLAP_ROWS


def loss_chunks(tokens: int, hidden: int) -> list[slice]:
    """The loss takes this many tokens at a time, so its logits are about half the size of the head's shard.

    Each chunk reads and writes that shard's fp32 gradient. On a GPU, the matmul hides that only with some 2,000 tokens.
    """
    size = max(hidden // 2, 2048 if hidden >= 1024 else 32)
    return [slice(start, start + size) for start in range(0, tokens, size)]
