"""The ranks that a layout is costed on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from autotune.cost.footprint import HOST, MOMENTS
from autotune.cost.lookup import HardwareCosts, Lookup
from profiles.degrees import Hosts, hosts_of, spanned
from profiles.format import Profile
from trainer.limits import MemoryLimits


@dataclass(frozen=True)
class Topology:
    """In a world that is reduced by symmetry, a few of each stage's hosts stand for all of them."""

    costs: HardwareCosts
    hosts: Hosts = ()  # It may be empty for one host.
    speeds: tuple[float, ...] | None = None
    multiplicity: tuple[int, ...] = ()  # Each rank stands for so many ranks of the whole world.
    stand_ins: tuple[int, ...] = ()  # A reduced layout has the rank here that stands for each of the whole world's.
    # These are each rank's limit, and what a rank may offload, as shares of the largest limit.
    room: tuple[float, ...] | None = None
    host_room: float = 0.0

    @classmethod
    def of(cls, profile: Profile) -> "Topology":
        return cls(Lookup(profile), tuple(profile.hardware.hosts or ()), tuple(profile.speeds or ()) or None)

    def part(self, ranks: range) -> "Topology":
        """Returns a stage as a world of its own."""
        own = slice(ranks.start, ranks.stop)
        speeds, room = self.speeds and self.speeds[own], self.room and self.room[own]
        hosts = hosts_of(self.hosts, ranks)
        return replace(self, hosts=hosts, speeds=speeds, multiplicity=self.multiplicity[own], stand_ins=(), room=room)

    def within(self, limits: MemoryLimits) -> "Topology":
        room = tuple(size / limits.most for size in limits.by_rank) if limits.unequal else None
        return replace(self, room=room, host_room=limits.host_bytes / limits.most)

    @cached_property
    def tightness(self) -> np.ndarray:
        """This has a factor on bytes for each moment and rank, after which all must be within the largest limit."""
        factors = np.ones((len(MOMENTS), 1)) / np.array(self.room or [1.0])
        factors[HOST] = self.host_room and 1 / self.host_room
        return factors

    def count(self, ranks: Sequence[int]) -> int:
        """Counts the ranks that these stand for."""
        return sum(self.multiplicity[rank] for rank in ranks) if self.multiplicity else len(ranks)

    @cached_property
    def mean_multiplicity(self) -> Fraction:
        return Fraction(sum(self.multiplicity), len(self.multiplicity)) if self.multiplicity else Fraction(1)

    def replicas_s(self, op: str, ranks: tuple[int, ...], size_bytes: float) -> float:
        """Returns the time of a collective among these ranks and all that they stand for."""
        alike = defaultdict(list)
        for rank in ranks:
            alike[self.count([rank])].append(rank)
        hosts = sum(count * spanned(self.hosts, own) for count, own in alike.items())
        stride = ranks[1] - ranks[0] if ranks[1:] else 1
        return self.costs.collective_s(op, self.count(ranks), stride, size_bytes, hosts)
