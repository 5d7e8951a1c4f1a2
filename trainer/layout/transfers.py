"""Transfers: who sends which range to whom, to get a parameter from one layout to another."""

from typing import NamedTuple

from trainer.layout.ranges import Holdings, pieces


class Transfer(NamedTuple):
    source: int
    target: int  # Equal to `source` for a copy inside a rank.
    span: range


def on_rank_zero(whole: range, world_size: int) -> Holdings:
    return [(whole,)] + [()] * (world_size - 1)


def transfers(before: Holdings, after: Holdings) -> list[Transfer]:
    """Nothing is sent that its target holds already, and a piece's holders take turns to send it."""
    edges = {edge for spans in (*before, *after) for span in spans for edge in (span.start, span.stop)}
    moves = []
    for (span, holders), (_, targets) in zip(pieces(before, edges), pieces(after, edges), strict=True):
        if targets and not holders:
            raise LookupError(f"No rank holds the indices {span.start} to {span.stop - 1}.")
        has = set(holders)
        moves += [Transfer(rank, rank, span) for rank in targets if rank in has]
        lacking = (rank for rank in targets if rank not in has)
        moves += [Transfer(holders[turn % len(holders)], rank, span) for turn, rank in enumerate(lacking)]
    return moves
