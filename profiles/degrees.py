"""The degrees that are profiled, and so searched, and where their groups lie."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from operator import attrgetter

from trainer.layout.ranges import Groups, partition
from trainer.layout.shape import Block
from trainer.layout.splits import split_of
from trainer.plan import SplitName

Hosts = tuple[int, ...]  # The number of ranks on each, in the order of the ranks.


@cache
def host_ranks(hosts: Hosts) -> Groups:
    return tuple(range(a, b) for a, b in pairwise(accumulate(hosts, initial=0)))


def fill_hosts(ranks: int, host_size: int) -> Hosts:
    return tuple(min(host_size, left) for left in range(ranks, 0, -host_size))


def spanned(hosts: Hosts, ranks: Iterable[int]) -> int:
    """Counts the hosts that these ranks are on."""
    spans = host_ranks(hosts)
    return len({bisect_right(spans, rank, key=attrgetter("start")) for rank in ranks})


@lru_cache(maxsize=4096)
def hosts_of(hosts: Hosts, ranks: range) -> Hosts:
    """Returns the hosts of these ranks, as a world of their own."""
    spans = host_ranks(hosts)
    first, stop = (bisect_right(spans, rank, key=attrgetter("start")) for rank in (ranks.start, ranks.stop - 1))
    overlaps = (range(max(h.start, ranks.start), min(h.stop, ranks.stop)) for h in spans[max(first - 1, 0) : stop])
    return tuple(filter(None, map(len, overlaps)))


@cache
def degree_groups(hosts: Hosts, degree: int, first: int = 0) -> Groups:
    """Makes the fewest near-equal groups of at most `degree` ranks: 4 and 3, for degree 4 on 7 ranks.

    Groups that one host can hold stay inside their hosts. The ranks are numbered from `first`.
    """
    spans = host_ranks(hosts if degree <= max(hosts) else (sum(hosts),))
    return tuple(g for s in spans for g in partition(range(first + s.start, first + s.stop), -(-len(s) // degree)))


def stage_groups(hosts: Hosts, stages: int) -> Groups:
    """Returns each stage's ranks. Stages end where hosts do, if their numbers allow."""
    spans = host_ranks(hosts)
    if stages <= len(hosts):
        return tuple(range(spans[part[0]].start, spans[part[-1]].stop) for part in partition(range(len(hosts)), stages))
    if stages % len(hosts) == 0 and min(hosts) * len(hosts) >= stages:
        return tuple(ranks for span in spans for ranks in partition(span, stages // len(hosts)))
    return partition(range(sum(hosts)), stages)


@cache
def world_degrees(hosts: Hosts) -> list[int]:
    """Lists the divisors of the world's and the hosts' sizes, and the uneven degrees nearest to the powers of two."""
    sizes = {sum(hosts), *hosts}
    asked = [d for d in range(1, sum(hosts) + 1) if any(size % d == 0 for size in sizes) or d.bit_count() == 1]
    found = {max(map(len, degree_groups(hosts, degree))) for degree in asked}
    return sorted(degree for degree in found if max(map(len, degree_groups(hosts, degree))) == degree)


def block_degrees(block: Block, hosts: Hosts, split: SplitName = "tp") -> list[int]:
    """Degree 1 is listed under tp alone."""
    most, _ = split_of(block, split).limit(block)
    return [degree for degree in world_degrees(hosts)[0 if split == "tp" else 1 :] if degree <= most]
