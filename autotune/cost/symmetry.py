"""Reduces a large world by symmetry. Each stage is tiled with hosts, and one tile of each kind stands for the rest."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from autotune.cost.topology import Topology
from profiles.degrees import host_ranks, hosts_of
from trainer.errors import InputError
from trainer.layout.ranges import Groups
from trainer.layout.shards import Layout

Tiles = dict[range, int]  # Each tile has the number of tiles that it stands for.
SMALL = 16  # A stage of so few ranks stays as it is.
WIDEST = 32  # The planner lets a group span hosts up to so many ranks.
MOST_RANKS = 2048  # A reduced stage has no more.


def tiles_of(topology: Topology, ranks: range, spanning: bool) -> Tiles:
    """Returns the tiles that serve any plan of a stage: its first hosts, and one of each other size."""
    hosts = hosts_of(topology.hosts, ranks)
    spans = [range(ranks.start + host.start, ranks.start + host.stop) for host in host_ranks(hosts)]
    if len(ranks) <= SMALL or topology.speeds or topology.room:
        return {ranks: 1}
    if len(set(hosts)) > 1:
        return {spans[hosts.index(size)]: count for size, count in Counter(hosts).items()}
    count = max(n for n in (1, 2, 4) if n == 1 or (spanning and len(hosts) % n == 0 and n * hosts[0] <= WIDEST))
    return {range(ranks.start, spans[count - 1].stop): len(hosts) // count}


def reduced_topology(topology: Topology, stages: Groups, kept: Sequence[Tiles]) -> tuple[Topology, Groups]:
    """`kept` has each stage's tiles. Returns their topology, and the stages there."""
    sizes = [sum(map(len, tiles)) for tiles in kept]
    small = tuple(range(a, b) for a, b in pairwise(accumulate(sizes, initial=0)))
    if small == stages:
        return topology, stages
    hosts = tuple(count for tiles in kept for tile in tiles for count in hosts_of(topology.hosts, tile))
    multiplicity = tuple(count for tiles in kept for tile, count in tiles.items() for _ in tile)
    return Topology(topology.costs, hosts, None, multiplicity, host_room=topology.host_room), small


def reduce_layout(layout: Layout, topology: Topology) -> tuple[Layout, Topology]:
    """A tile ends where a host and every block's group do."""
    kept, moved, first, stand_ins = [], {}, 0, list[int]()
    for ranks in layout.stages:
        groupings = list({id(g): g for g in (layout.groups[b.name] for b in layout.blocks_of(ranks[0]))}.values())
        host_ends = {ranks.start + host.stop for host in host_ranks(hosts_of(topology.hosts, ranks))}
        stops = [[group.stop for group in groups] for groups in groupings]
        ends = sorted(host_ends.intersection(*stops))
        unequal = topology.speeds or topology.room or layout.shares or layout.widths or layout.state_shares
        whole, tiled = len(ranks) <= SMALL or unequal, list[range]()
        kinds: dict[tuple[tuple[int, ...], ...], range] = {}
        for start, stop in pairwise([ranks.start, *([ranks.stop] if whole else ends)]):
            inside = (own[bisect_left(own, start + 1) : bisect_left(own, stop + 1)] for own in stops)
            kind = tuple(tuple(end - start for end in found) for found in inside)
            tiled.append(kinds.setdefault(kind, range(start, stop)))
        kept.append(tiles := Counter(tiled))
        starts = dict(zip(tiles, accumulate(map(len, tiles), initial=first), strict=False))
        stand_ins += (rank for tile in tiled for rank in range(starts[tile], starts[tile] + len(tile)))
        if (size := sum(map(len, tiles))) > MOST_RANKS:
            raise InputError(
                f"The plan has a stage with no pattern that repeats within {MOST_RANKS:,} ranks, which is the limit "
                "for a prediction. Leave out its shares and widths, or let its groups end where hosts do."
            )
        for index, groups in enumerate(groupings):
            sizes = [b - a for kind in kinds for a, b in pairwise([0, *kind[index]])]
            moved[id(groups)] = tuple(range(a, b) for a, b in pairwise(accumulate(sizes, initial=first)))
        first += size
    small = replace(reduced_topology(topology, layout.stages, kept)[0], stand_ins=tuple(stand_ins))
    return replace(layout, groups={name: moved[id(groups)] for name, groups in layout.groups.items()}), small
