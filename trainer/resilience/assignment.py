"""Which worker stands for which rank of the full plan: spares take empty slots, and damage is packed together.

A *domain* is the smallest run of slots that no block's group leaves.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Self

from trainer.layout.ranges import Groups
from trainer.layout.shards import Layout

Slots = list[int | None]
Suffice = Callable[[Iterable[int]], bool]  # Whether a world of these workers could get all of the state.


def domains_of(layout: Layout) -> list[Groups]:
    """Returns each stage's domains."""
    found = []
    for ranks in layout.stages:
        shardings = {layout.groups[block.name] for block in layout.blocks_of(ranks[0])}
        ends = sorted(set.intersection(*({group.stop for group in groups} for groups in shardings)))
        found.append(tuple(range(*pair) for pair in pairwise([ranks.start, *ends])))
    return found


class RankAssignment:
    def __init__(self, stages: Sequence[Groups], hosts: Sequence[int]) -> None:
        """`stages` has each stage's domains, and `hosts` each worker's host."""
        self._stages, self._domains = stages, [domain for domains in stages for domain in domains]
        self._slots: Slots = list(range(self._domains[-1].stop))
        # If the plan's groups cross hosts anyway, any worker may take any slot.
        crossing = any(len(set(hosts[domain.start : domain.stop])) > 1 for domain in self._domains)
        self._hosts = [0] * len(hosts) if crossing else hosts
        self.hosts = hosts

    @classmethod
    def for_run(cls, layout: Layout, sizes: Sequence[int], workers: int, tunes: bool) -> Self:
        """`sizes` has the number of workers on each host, and may be empty for one host."""
        hosts = [host for host, count in enumerate(sizes) for _ in range(count)]
        hosts += [len(sizes)] * (workers - len(hosts))
        ends = sorted({min(end, layout.world_size) for end in (*accumulate(sizes, initial=0), workers)})
        whole_hosts = [tuple(range(*pair) for pair in pairwise(ends))]  # A tuner's groups may be that wide.
        return cls(whole_hosts if tunes else domains_of(layout), hosts)

    def has_room(self, placed: Collection[int], others: Collection[int], suffice: Suffice) -> bool:
        """Says whether more than the `placed` workers could train, with these others at hand."""
        found = self._filled({*placed, *others}, suffice)
        return len(found) - found.count(None) > len(placed)

    def arrange(self, present: set[int], suffice: Suffice) -> dict[int, int]:
        """Returns the next world: each worker's slot, in the order of the ranks."""
        self._slots = self._packed(self._filled(present, suffice))
        return {worker: slot for slot, worker in enumerate(self._slots) if worker is not None}

    def _filled(self, present: set[int], suffice: Suffice) -> Slots:
        """Fills the empty slots. A domain stays on one host, but may move as a whole to one that has enough spares."""
        slots = [worker if worker in present else None for worker in self._slots]
        free: dict[int, list[int]] = defaultdict(list)
        for worker in sorted(present.difference(slots)):
            free[self._hosts[worker]].append(worker)

        def placed(domain: range) -> list[int]:
            return [worker for worker in slots[domain.start : domain.stop] if worker is not None]

        def fill(domain: range, workers: list[int]) -> None:
            for slot in domain:
                if slots[slot] is None and workers:
                    slots[slot] = workers.pop(0)

        damaged = [domain for domain in self._domains if free and len(placed(domain)) < len(domain)]
        for domain in damaged:
            for slot in domain:  # Its first worker may be back.
                host = self._hosts[slot]
                if slots[slot] is None and slot in free[host] and all(self._hosts[w] == host for w in placed(domain)):
                    free[host].remove(slot)
                    slots[slot] = slot
        for domain in filter(placed, damaged):
            fill(domain, free[self._hosts[placed(domain)[0]]])
        for domain in sorted(damaged, key=lambda domain: len(placed(domain))):
            leaving, most = placed(domain), max(free.values(), key=len)
            gains = len(leaving) < min(len(most), len(domain))
            if gains and (not leaving or suffice({w for w in slots if w is not None}.difference(leaving))):
                slots[domain.start : domain.stop] = [None] * len(domain)
                fill(domain, most)
                for worker in leaving:
                    free[self._hosts[worker]].append(worker)
        return slots

    def _packed(self, slots: Slots) -> Slots:
        """Moves the most damaged domains into the last replicas, since a pipeline has its slowest stage's speed."""
        stages = self._stages
        if len(stages) == 1 or len(stages[0]) == 1 or len({(len(own), len(d)) for own in stages for d in own}) > 1:
            return slots
        found = [(stage, slots[d.start : d.stop]) for stage, domains in enumerate(stages) for d in domains]
        damaged = sorted((entry for entry in found if None in entry[1]), key=lambda entry: -entry[1].count(None))
        rows: list[list[Slots]] = [[] for _ in stages]
        # Each keeps its stage if it can, since another stage's state has to be sent to it.
        for first in range(0, len(damaged), len(stages)):
            _deal(damaged[first : first + len(stages)], rows, first // len(stages) + 1)
        tails, rows = [own[::-1] for own in rows], [list(own) for own in rows]
        _deal([entry for entry in found if None not in entry[1]], rows, len(stages[0]))
        return [worker for own, tail in zip(rows, tails, strict=True) for d in own[len(tail) :] + tail for worker in d]


def _deal(domains: list[tuple[int, Slots]], rows: list[list[Slots]], most: int) -> None:
    """Adds each domain to its own stage's row, or if that has `most` already, to another."""
    moved: list[Slots] = []
    for stage, domain in domains:
        (rows[stage] if len(rows[stage]) < most else moved).append(domain)
    for row in rows:
        while moved and len(row) < most:
            row.append(moved.pop())
