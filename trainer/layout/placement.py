"""Says which ranks keep the state of each piece of a parameter, and its replica. See docs/recovery.md."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from trainer.layout.ranges import Holdings, deal_out, each_span, partition, pieces
from trainer.layout.transfers import Transfer


def partners(places: Sequence[int]) -> list[int]:
    """Pairs each rank with one in another place. None is the partner of two, unless a place has most of the ranks."""
    sizes = Counter(places)
    position = {place: index for index, (place, _) in enumerate(sizes.most_common())}
    order, largest = sorted(range(len(places)), key=lambda rank: position[places[rank]]), max(sizes.values())
    first, others = order[:largest], order[largest:]
    shifted = others + first if largest <= len(others) else [others[n % len(others)] for n in range(largest)] + first
    return [partner for _, partner in sorted(zip(order, shifted, strict=False))]


@lru_cache(maxsize=16)
def _pairing(hosts: tuple[int, ...], world_size: int) -> tuple[Sequence[int], list[int]]:
    """Returns each rank's place, which is lost as a whole, and its partner. On a single host, a place is one rank."""
    places = hosts if min(hosts) < max(hosts) else range(world_size)
    return places, partners(places)


class StatePlacement:
    """Places one parameter's state. `hosts` has each rank's host, or one for all, or is None for no replica."""

    def __init__(
        self, held: Holdings, zero: bool, hosts: tuple[int, ...] | None, shares: Sequence[float] | None = None
    ) -> None:
        self._held, self._zero, self._hosts = held, zero, hosts
        self.owners = deal_out(held, shares) if zero else held

    @cached_property
    def routes(self) -> list[Transfer]:
        """Each piece whose owners could all be lost together goes from them, in shares, to their partners."""
        if not self._hosts or len(self.owners) == 1:
            return []
        places, partner = _pairing(self._hosts, len(self.owners))
        if self._zero:  # Each span has one owner. There are many, so they are not split into pieces again.
            owned = sorted(each_span(self.owners), key=lambda entry: entry[1].start)
            return [Transfer(rank, partner[rank], span) for rank, span in owned]
        return [
            Transfer(rank, partner[rank], share)
            for span, holders in pieces(self.owners)
            if all(places[rank] == places[holders[0]] for rank in holders)
            for rank, share in zip(holders, partition(span, len(holders)) if holders[1:] else (span,), strict=True)
            if share
        ]

    @cached_property
    def replicas(self) -> Holdings:
        """These are the spans of other ranks' state that each rank keeps a replica of."""
        found: list[tuple[range, ...]] = [()] * len(self.owners)
        for route in self.routes:
            found[route.target] += (route.span,)
        return found

    @cached_property
    def keepers(self) -> Holdings:
        """These are each rank's own spans and its replicas, in order."""
        both = zip(self.owners, self.replicas, strict=True)
        return [tuple(sorted(own + more, key=lambda span: span.start)) if more else own for own, more in both]

    @cached_property
    def counts(self) -> np.ndarray:
        """This counts the indices that each rank holds, that it owns, and that it keeps a replica of."""
        listed = _table(each_span(self._held)), *self._tables
        return np.array([np.bincount(ranks, stops - starts, len(self._held)) for ranks, starts, stops in listed], int)

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        return _table(each_span(self.owners)), _table([(route.target, route.span) for route in self.routes])

    def fewest(self, present: np.ndarray) -> int:
        """Counts the keepers of the index that has the fewest. `present` has 1 for each rank that counts."""
        ranks, starts, stops = np.hstack(self._tables)
        begun, ended = (np.bincount(edges, present[ranks], stops.max() + 1) for edges in (starts, stops))
        return int((begun - ended).cumsum()[:-1].min())


def _table(spans: list[tuple[int, range]]) -> np.ndarray:
    """Returns three rows, with the spans' ranks, starts and stops."""
    return np.array([[rank for rank, _ in spans], [s.start for _, s in spans], [s.stop for _, s in spans]], int)
