"""Partitions ranges of indices or of ranks, and finds who holds each piece."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress, count, pairwise

Groups = tuple[range, ...]
Holdings = Sequence[tuple[range, ...]]  # For each rank, the spans of one parameter that it holds.


def partition(span: range, parts: int, align: int = 1) -> tuple[range, ...]:
    """Splits `span` into near-equal runs, at multiples of `align` from its start."""
    if parts == 1:  # A large world has many groups of one.
        return (span,)
    edges = [span.start + (2 * len(span) * i + parts * align) // (2 * parts * align) * align for i in range(parts)]
    return tuple(range(a, b) for a, b in pairwise([*edges, span.stop]))


def partition_by(span: range, weights: Sequence[float]) -> tuple[range, ...]:
    """Splits `span` into runs in proportion to `weights`."""
    if len(set(weights)) == 1:
        return partition(span, len(weights))
    *before, total = accumulate(weights)
    edges = [span.start + int(len(span) * weight / total + 0.5) for weight in before]
    return tuple(range(a, b) for a, b in pairwise([span.start, *edges, span.stop]))


def each_span(held: Holdings) -> list[tuple[int, range]]:
    """Lists each span with its rank. It is quick to pass over the ranks of other stages, which have none."""
    return [(rank, span) for rank in compress(count(), held) for span in held[rank]]


def pieces(held: Holdings, more_edges: Iterable[int] = ()) -> list[tuple[range, tuple[int, ...]]]:
    """Splits a parameter at every shard's edge, and gives each piece with the ranks that hold it."""
    listed = each_span(held)
    edges = sorted({edge for _, span in listed for edge in (span.start, span.stop)}.union(more_edges))
    holders: list[list[int]] = [[] for _ in edges[1:]]
    for rank, span in listed:
        for index in range(bisect_left(edges, span.start), bisect_left(edges, span.stop)):
            holders[index].append(rank)
    return [(range(a, b), tuple(ranks)) for (a, b), ranks in zip(pairwise(edges), holders, strict=True)]


def owned_spans(span: range, holders: Sequence[int], shares: Sequence[float] | None) -> tuple[range, ...]:
    """Splits a piece among its holders, evenly or by the ranks' `shares`."""
    return partition_by(span, [shares[rank] for rank in holders]) if shares else partition(span, len(holders))


def deal_out(held: Holdings, shares: Sequence[float] | None = None) -> Holdings:
    """Gives each index to just one of its holders."""
    owned: list[tuple[range, ...]] = [()] * len(held)
    for span, holders in pieces(held):
        for rank, share in zip(holders, owned_spans(span, holders, shares), strict=True):
            if share:
                owned[rank] += (share,)
    return owned


def local_offset(held: tuple[range, ...], span: range) -> int:
    """Returns where `span` starts in a shard that stores the spans `held` end to end."""
    return sum(min(max(span.start - part.start, 0), len(part)) for part in held)


def disjoint_families(rank_sets: Iterable[tuple[int, ...]]) -> list[list[tuple[int, ...]]]:
    """Sorts the sets into few families, in each of which no two share a rank. Sets of one shape go together."""
    families: list[tuple[set[int], list[tuple[int, ...]]]] = []
    for ranks in sorted(rank_sets, key=lambda ranks: (-len(ranks), ranks[-1] - ranks[0], ranks)):
        if not (family := next((family for family in families if family[0].isdisjoint(ranks)), None)):
            families.append(family := (set(), []))
        family[0].update(ranks)
        family[1].append(ranks)
    return [members for _, members in families]
