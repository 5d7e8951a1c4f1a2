"""What every split must say of a block, with the answers that most of them give."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from trainer.layout.chunks import chunk_counts, of_whole_sequences
from trainer.layout.ranges import Groups, Holdings, partition
from trainer.layout.shape import UNIT_NAMES, Block, ModelShape, Param
from trainer.plan import BlockOptions, Recompute

Op = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"]
Phase = Literal["forward", "backward"]
Members = int | tuple[float, ...]  # A group is its size if it is sharded evenly, or else its shares of the width.
OVERLAP_ROWS = 64


class Exchange(NamedTuple):
    """One collective inside a group, and the work that runs beside it, in forwards of each part of the shard."""

    op: Op
    # Of the whole tensor: after a gather, before a scatter. Of an all-to-all, the most that a member sends or gets, its
    # own part included. Where that depends on the routing, it is what an even one gives.
    elements: int
    beside_inputs: float = 0.0
    beside_output: float = 0.0
    beside_inner: float = 0.0  # Attention's kernel, or the embedding's lookup.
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
        """Counts the block's units, which are heads, channels, experts or rows."""
        return block.units

    def limit(self, block: Block) -> tuple[int, str]:
        """Returns the most ranks that a group can have, and the name of what the block has so many of."""
        return block.units, UNIT_NAMES[block.kind]

    def units(self, block: Block, members: Members) -> tuple[range, ...]:
        """Returns each member's units."""
        return shard_width(block.units, size_of(members) if self.local else members, not block.mixes_sequence)

    def widths(self, block: Block, members: Members) -> tuple[range, ...]:
        """Returns the heads, channels or rows that each member holds of all but the routed experts."""
        whole = (range(block.units),) * size_of(members)
        return whole if self.local else shard_width(block.units, members, not block.mixes_sequence)

    def params(self, block: Block) -> tuple[Param, ...]:
        """Returns the block's parameters, each with the dimension along which this strategy shards it."""
        return block.params

    def spans(self, block: Block, param: Param, members: Members, member: int) -> tuple[range, ...]:
        """`param` is one of params()."""
        return param.spans(self.widths(block, members)[member], block.units)

    def by_sequence(self, block: Block) -> bool:
        """A chunk must have whole sequences if the stock module of a mixer runs on it."""
        return block.mixes_sequence and not (block.projected or self.local)

    def takes_chunks(self, block: Block) -> bool:
        """A norm over all heads would put a collective of its own between the chunks of a whole module."""
        return block.chunkable and not (self.by_sequence(block) and block.spanning_norms)

    def fitted(self, block: Block, options: BlockOptions, counts: list[int], seq_len: int) -> BlockOptions:
        """Limits the options to the chunks that a group makes if its members own `counts` tokens."""
        if options.chunks == 1 or (self.local and block.mixes_sequence):  # The chunks of cp are heads, not tokens.
            return options
        most = of_whole_sequences(counts, options.chunks, seq_len) if self.by_sequence(block) else options.chunks
        return options._replace(chunks=len(chunk_counts(counts, most)))

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        """Counts the calls that a member makes of its shard to hide an exchange, past the one that a profile times."""
        return 0

    def replicas(self, block: Block, param: Param, groups: Groups) -> int:
        """Counts the replicas of a matrix."""
        return groups[-1].stop - groups[0].start if self.local and not block.is_routed(param) else len(groups)

    def holdings(self, block: Block, param: Param, groups: Groups, widths: Sequence[float] | None = None) -> Holdings:
        shardings = [members_of(group, widths) for group in groups]
        found = {
            members: [self.spans(block, param, members, member) for member in range(size_of(members))]
            for members in set(shardings)
        }
        return [spans for members in shardings for spans in found[members]]

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        """Takes a rank's own tokens through a layer's block, with the operations of a blocks.block.ShardCall."""
        raise NotImplementedError

    def exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        """Lists the collectives of one group, in order. `options` must be fitted() to it."""
        return self._exchanges(shape, block, phase, options, counts) if len(counts) > 1 and any(counts) else []

    @abstractmethod
    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]: ...

    @abstractmethod
    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """Estimates a shard's saved and peak bytes, fused and in bf16, for when there is no profile.

        The tests compare it with what the trainer allocates on the null GPU.
        """


def recomputation(block: Block, options: BlockOptions) -> Recompute:
    return options.recompute if block.keeps_matmuls else bool(options.recompute)


def members_of(group: range, widths: Sequence[float] | None) -> Members:
    own = tuple(widths[group.start : group.stop]) if widths else ()
    return own if len(set(own)) > 1 else len(group)


def size_of(members: Members) -> int:
    return members if isinstance(members, int) else len(members)


@lru_cache(maxsize=1024)
def shard_width(units: int, members: Members, aligned: bool) -> tuple[range, ...]:
    # Matrix kernels want round widths. Rounding may cost a shard one part in 16 at most.
    parts = size_of(members)
    align = next(a for a in (128, 8, 1) if a == 1 or (aligned and units >= 16 * a * parts))
    if isinstance(members, int):
        return partition(range(units), parts, align)
    # Each member has one unit at least, and the group ends with its last, so the rest go where they end soonest.
    whole, total = -(-units // align), sum(members)
    counts = [max(int((whole - parts) * share / total), 1) for share in members]
    for _ in range(whole - sum(counts)):
        counts[min(range(parts), key=lambda member: (counts[member] + 1) / members[member])] += 1
    return tuple(range(a, min(b, units)) for a, b in pairwise(align * edge for edge in accumulate(counts, initial=0)))


def own_rows_first(owned: int, group_size: int, chunks: int) -> bool:
    """Says whether a rank multiplies its own tokens apart, beside an exchange.

    That splits a product into several, each of which reads the whole weight and takes the host's time. In a large group
    it hides little, and chunks hide most of an exchange without it.
    """
    return owned >= OVERLAP_ROWS and group_size <= (4 if chunks == 1 else 2)
