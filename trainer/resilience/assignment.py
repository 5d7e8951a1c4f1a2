"""Which worker stands for which rank of the full plan: spares take empty seats, and damage is packed together.

A *domain* is the smallest run of seats that no block's group leaves.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise

from trainer.layout.ranges import Groups
from trainer.layout.shards import Layout

Seats = list[int | None]
Suffice = Callable[[Iterable[int]], bool]  # Whether a world of these workers could get all of the state.


def domains_of(layout: Layout) -> list[Groups]:
    """By stage."""
    found = []
    for ranks in layout.stages:
        cuts = {layout.groups[block.name] for block in layout.blocks_of(ranks[0])}
        ends = sorted(set.intersection(*({group.stop for group in groups} for groups in cuts)))
        found.append(tuple(range(*pair) for pair in pairwise([ranks.start, *ends])))
    return found


class Seating:
    def __init__(self, stages: Sequence[Groups], hosts: Sequence[int]) -> None:
        """`stages` has each one's domains, and `hosts` each worker's host."""
        self._stages, self._domains = stages, [domain for domains in stages for domain in domains]
        self._seats: Seats = list(range(self._domains[-1].stop))
        # If the plan's groups cross hosts anyway, any worker may sit anywhere.
        crossing = any(len(set(hosts[domain.start : domain.stop])) > 1 for domain in self._domains)
        self._hosts = [0] * len(hosts) if crossing else hosts

    def has_room(self, seated: Collection[int], others: Collection[int], suffice: Suffice) -> bool:
        """Whether more than the `seated` workers could train, with these others at hand."""
        found = self._filled({*seated, *others}, suffice)
        return len(found) - found.count(None) > len(seated)

    def arrange(self, present: set[int], suffice: Suffice) -> dict[int, int]:
        """The next world: each worker's seat, in the order of the ranks."""
        self._seats = self._packed(self._filled(present, suffice))
        return {worker: seat for seat, worker in enumerate(self._seats) if worker is not None}

    def _filled(self, present: set[int], suffice: Suffice) -> Seats:
        """A domain stays on one host. If its own has no spare, it may move as a whole to one that has enough."""
        seats = [worker if worker in present else None for worker in self._seats]
        free: dict[int, list[int]] = defaultdict(list)
        for worker in sorted(present.difference(seats)):
            free[self._hosts[worker]].append(worker)

        def seated(domain: range) -> list[int]:
            return [worker for worker in seats[domain.start : domain.stop] if worker is not None]

        def fill(domain: range, workers: list[int]) -> None:
            for seat in domain:
                if seats[seat] is None and workers:
                    seats[seat] = workers.pop(0)

        damaged = [domain for domain in self._domains if free and len(seated(domain)) < len(domain)]
        for domain in damaged:
            for seat in domain:  # Its first worker may be back.
                host = self._hosts[seat]
                if seats[seat] is None and seat in free[host] and all(self._hosts[w] == host for w in seated(domain)):
                    free[host].remove(seat)
                    seats[seat] = seat
        for domain in filter(seated, damaged):
            fill(domain, free[self._hosts[seated(domain)[0]]])
        for domain in sorted(damaged, key=lambda domain: len(seated(domain))):
            leaving, most = seated(domain), max(free.values(), key=len)
            gains = len(leaving) < min(len(most), len(domain))
            if gains and (not leaving or suffice({w for w in seats if w is not None}.difference(leaving))):
                seats[domain.start : domain.stop] = [None] * len(domain)
                fill(domain, most)
                for worker in leaving:
                    free[self._hosts[worker]].append(worker)
        return seats

    def _packed(self, seats: Seats) -> Seats:
        """A pipeline has its slowest stage's speed. So the worst domains share the last replica, and so on."""
        stages = self._stages
        if len(stages) == 1 or len(stages[0]) == 1 or len({(len(own), len(d)) for own in stages for d in own}) > 1:
            return seats
        found = [(stage, seats[d.start : d.stop]) for stage, domains in enumerate(stages) for d in domains]
        damaged = sorted((entry for entry in found if None in entry[1]), key=lambda entry: -entry[1].count(None))
        rows: list[list[Seats]] = [[] for _ in stages]
        # Each keeps its stage if it can, since another stage's state has to be sent to it.
        for first in range(0, len(damaged), len(stages)):
            _deal(damaged[first : first + len(stages)], rows, first // len(stages) + 1)
        tails, rows = [own[::-1] for own in rows], [list(own) for own in rows]
        _deal([entry for entry in found if None not in entry[1]], rows, len(stages[0]))
        return [worker for own, tail in zip(rows, tails, strict=True) for d in own[len(tail) :] + tail for worker in d]


def _deal(domains: list[tuple[int, Seats]], rows: list[list[Seats]], most: int) -> None:
    """Adds each to its own stage's row, or if that has `most` already, to another."""
    moved: list[Seats] = []
    for stage, domain in domains:
        (rows[stage] if len(rows[stage]) < most else moved).append(domain)
    for row in rows:
        while moved and len(row) < most:
            row.append(moved.pop())
