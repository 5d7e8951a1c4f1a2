"""The ways in which a group of ranks shares a block. The trainer and the cost model both ask these objects.

A split has no state and imports no torch. It puts together the operations that parallel/block.py offers it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from trainer.layout.ranges import Groups, Holdings, partition
from trainer.layout.shape import UNIT_NAMES, Block, ModelShape, Param, Segment
from trainer.plan import BlockOptions, Recompute, SplitName
from trainer.tables import Attention, Experts, Recurrent

Op = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"]
Phase = Literal["forward", "backward"]
OVERLAP_ROWS = 64


class Exchange(NamedTuple):
    """One collective inside a group, and the matmuls that run beside it, in forwards of the shard's projections."""

    op: Op
    # Of the whole tensor: after a gather, before a scatter. Of an all-to-all, the most that a member sends or gets, its
    # own part included. Where that depends on the routing, it is what an even one gives.
    elements: int
    beside_inputs: float = 0.0
    beside_output: float = 0.0
    read: bool = False  # Whether the host waits for its result.


class ShardSize(NamedTuple):
    """A token is one of the group's. If a rank multiplies only some of those, each counts in part."""

    weights: float  # Its matrices' elements.
    used: float  # Those that a token is multiplied by: with experts, not all.
    inputs: float  # The widths of a token's products: from the input projections,
    output: float  # and into the output projection.
    scores: float  # Attention's multiplications for a token.
    experts: float  # The rows that a token has in the experts' buffers. 0 if the block has none.


class Split(ABC):
    local = False  # Whether the stock module runs on a rank's own tokens, and exchanges them inside.

    def total(self, block: Block) -> int:
        """Its units: heads, channels, experts or rows."""
        return block.units

    def limit(self, block: Block) -> tuple[int, str]:
        """The most ranks of a group, and what the block has so many of."""
        return block.units, UNIT_NAMES[block.kind]

    def units(self, block: Block, group_size: int) -> tuple[range, ...]:
        """Those of each member of a group."""
        return _cut_width(block.units, group_size, not block.mixes_sequence)

    def widths(self, block: Block, group_size: int) -> tuple[range, ...]:
        """The heads, channels or rows that each member holds of all but the routed experts."""
        whole = (range(block.units),) * group_size
        return whole if self.local else _cut_width(block.units, group_size, not block.mixes_sequence)

    def params(self, block: Block) -> tuple[Param, ...]:
        """Each with the dimension along which this cuts it."""
        return block.params

    def spans(self, block: Block, param: Param, group_size: int, member: int) -> tuple[range, ...]:
        """`param` is one of params()."""
        return param.spans(self.widths(block, group_size)[member], block.units)

    def reread(self, block: Block, counts: list[int]) -> int:
        """The weights that a member goes through a second time to hide an exchange, which a profile does not time."""
        return 0

    def copies(self, block: Block, param: Param, groups: Groups) -> int:
        """The replicas of a matrix."""
        return groups[-1].stop - groups[0].start if self.local and not block.is_routed(param) else len(groups)

    def holdings(self, block: Block, param: Param, groups: Groups) -> Holdings:
        by_size = {n: [self.spans(block, param, n, member) for member in range(n)] for n in set(map(len, groups))}
        return [spans for group in groups for spans in by_size[len(group)]]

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
            inside = light and shard.has_experts  # They drop their activation themselves.
            compute = partial(shard.gather_and_compute, fused=inside or not light)
            if inside or not options.recompute:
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
        if recomputation(block, options) == "light" and block.experts:
            return [first, last]
        if options.recompute == "light" and projected:  # Only the input projections' weight gradients need the tokens.
            return [first, *norms, gather(projected - own, 0), last]
        return [first, gather(), *norms, *norms, last] if options.recompute else [first, *norms, last]

    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        own = hidden * tokens / group_size
        gathered = own if self.local else hidden * tokens
        inputs, output = 2 * tokens * size.inputs, 2 * tokens * size.output
        saved, least = 2 * own + 2 * gathered + inputs + output, 2 * own  # That is the residual stream.
        light = least + inputs
        if block.mixes_sequence:
            spread = output if self.local else 0  # The kernel keeps its output, and the projection what comes back.
            norms = isinstance(block.table, Attention | Recurrent) and (block.table.shared or block.spanning_norms)
            normed = inputs if norms else 0  # What goes into a norm of the heads is kept, and what comes out.
            saved, light = saved + spread + normed, light + output + spread + normed
            peak = saved + inputs + output + 2 * gathered + 2 * own
            peak += inputs if self.local and options.recompute is True else 0  # They are made again, and exchanged.
        elif size.experts:
            # The norm's output is kept, and the rows that have arrived. Each token is copied for its experts.
            least, copies = 4 * own, 2 * size.experts * tokens * (block.expert_width if block.experts else hidden)
            saved += 2 * tokens * self._arriving(block, group_size) * block.expert_width if self.local else 0
            if isinstance(block.table, Experts) and block.table.shared_expert:  # Such a block's router reads fp32.
                saved += 4 * gathered
            light = saved - output
            if not block.experts:  # transformers keeps those copies.
                saved, light = saved + 3 * copies, least + inputs + copies
            # The weights' gradient is made in bf16, and then added.
            peak = saved + max(inputs, 4 * size.weights / 3) + copies + 4 * gathered
        else:
            peak = saved + inputs + 4 * own - (2 * gathered if options.recompute == "light" else 0)
        return {False: saved, "light": light, True: least}[recomputation(block, options)], peak

    @staticmethod
    def _arriving(block: Block, group_size: int) -> float:
        """The share of a group's tokens that take any expert of its fullest member, if the routing is even."""
        others = block.experts - -(-block.experts // group_size)
        return 1 - math.comb(others, block.top_k) / max(math.comb(block.experts, block.top_k), 1)


class ExpertParallel(TensorParallel):
    """Each member holds whole experts, and channels of a shared expert. It exchanges as tensor parallelism does."""

    def total(self, block: Block) -> int:
        return block.experts

    def limit(self, block: Block) -> tuple[int, str]:
        experts = block.experts, "experts"
        return experts if self.local else min(experts, super().limit(block), key=lambda limit: limit[0])

    def units(self, block: Block, group_size: int) -> tuple[range, ...]:
        return _cut_width(block.experts, group_size, False)

    def params(self, block: Block) -> tuple[Param, ...]:
        by_expert = (Segment(block.experts, 1),)
        return tuple(replace(p, dim=0, segments=by_expert) if block.is_routed(p) else p for p in block.params)

    def spans(self, block: Block, param: Param, group_size: int, member: int) -> tuple[range, ...]:
        if block.is_routed(param):
            return (self.units(block, group_size)[member],)
        return super().spans(block, param, group_size, member)


class ExpertAllToAll(ExpertParallel):
    """Each member routes its own tokens, and sends each of them once to every member that has any of its experts.

    A shared expert is whole, and takes a rank's own tokens.
    """

    local = True

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        if shard.route.span and recomputation(block, options) is True:
            # A recomputation that stopped early would leave out the last exchange in some families alone.
            return shard.keeping_inputs(partial(shard.gather_and_compute, fused=True), own_NH, early_stop=False)
        return super().run(block, options, shard, own_NH)

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        size = len(counts)
        rows = round(size * max(counts) * self._arriving(block, size))
        tokens, routing = (Exchange("all_to_all", rows * width) for width in (block.expert_width, 2 * block.top_k))
        own = min(counts) / sum(counts) if own_pairs_first(counts) else 0.0
        forward = [tokens._replace(beside_inputs=own), routing, tokens._replace(beside_output=own)]
        if phase == "forward":
            return [Exchange("all_gather", 2 * size * size, read=True), *forward]
        own *= 2 if block.params[0].trainable else 1
        backward = [tokens._replace(beside_output=own), tokens._replace(beside_inputs=own), routing]
        return [*forward, *backward] if recomputation(block, options) is True else backward

    def reread(self, block: Block, counts: list[int]) -> int:
        routed = sum(param.elements(param.whole) for param in block.matrices if block.is_routed(param))
        return routed // len(counts) if own_pairs_first(counts) else 0


class ContextParallel(TensorParallel):
    """DeepSpeed Ulysses: each member holds the whole attention, and projects its own tokens.

    Before the kernel, an all-to-all trades its tokens of all heads for all tokens of its heads. Another trades back.
    """

    local = True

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
VOCABULARY_PARALLEL, CONTEXT_PARALLEL = VocabularyParallel(), ContextParallel()
SPLITS: dict[SplitName, Split] = {
    "tp": TensorParallel(),
    "ep": ExpertParallel(),
    "ep_all_to_all": ExpertAllToAll(),
    "cp": CONTEXT_PARALLEL,
}


def recomputation(block: Block, options: BlockOptions) -> Recompute:
    return options.recompute if block.keeps_matmuls else bool(options.recompute)


def split_of(block: Block, name: SplitName = "tp") -> Split:
    return VOCABULARY_PARALLEL if block.layer is None else SPLITS[name]


def usual_exchange(block: Block, group_size: int) -> SplitName:
    """For an entry that leaves it open. A gather never makes the host wait, but its traffic and its buffers on a GPU
    grow with the group, and an all-to-all's do not."""
    return "ep" if group_size <= min(2, block.top_k, block.units) else "ep_all_to_all"


@lru_cache(maxsize=1024)
def _cut_width(units: int, parts: int, aligned: bool) -> tuple[range, ...]:
    # Matrix kernels want round widths. Rounding may cost a shard one part in 16 at most.
    align = next(a for a in (128, 8, 1) if a == 1 or (aligned and units >= 16 * a * parts))
    return partition(range(units), parts, align)


def own_rows_first(owned: int) -> bool:
    """Whether a rank multiplies its own tokens apart, beside an exchange. Each product reads the whole weight."""
    return owned >= OVERLAP_ROWS


def own_pairs_first(counts: list[int]) -> bool:
    """The same for experts, beside an all-to-all. In a larger group, too little of a rank's work is its own tokens'."""
    return len(counts) == 2 and own_rows_first(min(counts))


def loss_chunks(tokens: int, hidden: int) -> list[slice]:
    """The loss takes this many tokens at a time, so its logits are about half the size of the head's shard.

    Each chunk reads and writes that shard's fp32 gradient. On a GPU, the matmul hides that only with some 2,000 tokens.
    """
    size = max(hidden // 2, 2048 if hidden >= 1024 else 32)
    return [slice(start, start + size) for start in range(0, tokens, size)]
