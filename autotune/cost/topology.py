"""The ranks that a layout is costed on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from autotune.cost.lookup import HardwareCosts, Lookup
from profiles.degrees import Hosts, hosts_of, spanned
from profiles.format import Profile


@dataclass(frozen=True)
class Topology:
    """In a world that is reduced by symmetry, a few of each stage's hosts stand for all of them."""

    costs: HardwareCosts
    hosts: Hosts = ()  # It may be empty for one host.
    speeds: tuple[float, ...] | None = None
    multiplicity: tuple[int, ...] = ()  # Each rank stands for so many ranks of the whole world.

    @classmethod
    def of(cls, profile: Profile) -> "Topology":
        return cls(Lookup(profile), tuple(profile.hardware.hosts or ()), tuple(profile.speeds or ()) or None)

    def part(self, ranks: range) -> "Topology":
        """Returns a stage as a world of its own."""
        own = slice(ranks.start, ranks.stop)
        speeds = self.speeds and self.speeds[own]
        return replace(self, hosts=hosts_of(self.hosts, ranks), speeds=speeds, multiplicity=self.multiplicity[own])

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
