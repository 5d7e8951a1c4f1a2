"""A micro-batch's sequences form one flat run of tokens, and each rank owns a shard of it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from trainer.layout.ranges import Groups, partition, partition_by
from trainer.layout.shards import Layout
from trainer.layout.transfers import Transfer, transfers


@dataclass(frozen=True)
class TokenShards:
    owned: tuple[range, ...]  # By rank. The parts of each stage cover the tokens once. A part may be empty.

    def span(self, group: range) -> range:
        return range(self.owned[group[0]].start, self.owned[group[-1]].stop)

    def counts(self, group: range) -> list[int]:
        return [len(self.owned[rank]) for rank in group]


def attention_groups(layout: Layout) -> set[Groups]:
    """A stage with no mixer counts as one group, unless a stock forward needs whole sequences on each rank."""
    found = {layout.groups[block.name] for block in layout.shape.blocks if block.mixes_sequence}
    mixing = {groups[0].start for groups in found}
    whole = layout.shape.table.found and layout.shape.table.found.whole
    return found | {partition(own, len(own) if whole else 1) for own in layout.stages if own.start not in mixing}


def sequence_owners(attention: Iterable[Groups]) -> list[range]:
    """Returns the runs of ranks that own whole sequences between them."""
    edges = sorted({0} | {group.stop for groups in attention for group in groups})
    return [range(first, stop) for first, stop in pairwise(edges)]


def shard_tokens(
    attention: Collection[Groups], rows: int, seq_len: int, shares: Sequence[float] | None = None
) -> TokenShards:
    """Shares out the tokens in each stage, as nearly as it can while every attention group owns whole sequences."""
    runs = sequence_owners(attention)
    shares = shares or [1] * runs[-1].stop
    stages = pairwise(sorted({0} | {groups[-1].stop for groups in attention}))
    by_rank = [part for first, stop in stages for part in partition_by(range(rows), shares[first:stop])]
    owned: list[range] = []
    for run in runs:
        tokens = range(by_rank[run[0]].start * seq_len, by_rank[run[-1]].stop * seq_len)
        owned += partition_by(tokens, shares[run.start : run.stop])
    return TokenShards(tuple(owned))


def micro_batch_rows(rows: int, micro_batches: int) -> tuple[range, ...]:
    return partition(range(rows), min(micro_batches, rows))


def micro_batch_sizes(rows: int, micro_batches: int) -> list[tuple[int, int]]:
    """Counts the micro-batches of each size, without listing them. The last micro-batch's size comes last."""
    parts = min(micro_batches, rows)
    size, larger = divmod(rows, parts)
    last = rows - (2 * rows * (parts - 1) + parts) // (2 * parts)
    counts = [(size, parts - larger), (size + 1, larger)]
    return sorted((entry for entry in counts if entry[1]), key=lambda entry: entry[0] == last)


def token_shards(layout: Layout, rows: int, seq_len: int) -> TokenShards:
    return shard_tokens(attention_groups(layout), rows, seq_len, layout.shares)


def edge_transfers(layout: Layout, stages: tuple[int, int], rows: int, seq_len: int) -> list[Transfer]:
    """Says who sends which tokens to whom, from the first of these stages to the second."""
    owned, ends = token_shards(layout, rows, seq_len).owned, (layout.stages[stage] for stage in stages)
    return transfers(*([(part,) if rank in own and part else () for rank, part in enumerate(owned)] for own in ends))


def rows_needed(layout: Layout, rank: int, rows: int, seq_len: int) -> list[int]:
    """Lists the rows of a step's batch whose tokens reach this rank."""
    needed: list[int] = []
    for part in micro_batch_rows(rows, layout.micro_batches):
        shards = token_shards(layout, len(part), seq_len)
        spans = [span for block in layout.blocks_of(rank) if (span := shards.span(layout.group(block, rank)))]
        if spans:
            first, stop = min(span.start for span in spans), max(span.stop for span in spans)
            needed += part[first // seq_len : -(-stop // seq_len)]
    return needed
