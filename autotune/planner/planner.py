"""The plans with the least predicted time, for a world of any size. It is the search's solver, on a folded world."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, product, takewhile

from autotune.cost.model import CostModel, Prediction
from autotune.cost.symmetry import SMALL, Tiles, reduced_topology
from autotune.cost.topology import Topology
from autotune.planner.pipelines import PipelineSet, pipeline_sets
from autotune.planner.solver import Solver
from autotune.planner.space import Space, micro_batch_counts
from autotune.strategy import Strategy
from profiles.degrees import host_ranks, hosts_of, stage_groups, world_degrees
from trainer.layout.shape import ModelShape

MOST_STAGES, WIDEST = 64, 32  # A group may span hosts up to so many ranks.
MOST_DEGREES = 7  # Past this, each degree divides the next. Others would cut the tokens in too many ways.
# A simpler plan comes first, unless the other is predicted to gain this much: for blocks that differ by class, and
# again for blocks that differ by layer. It is about the cost model's error where that has been measured.
MIXING = 1.05
SPANNING = 1.2  # For groups across hosts, whose exchanges wait for a shared network in every block.


@dataclass(frozen=True)
class Found:
    strategy: Strategy
    prediction: Prediction
    handicap: float

    @property
    def time_s(self) -> float:
        return self.prediction.step_time_s

    @property
    def judged_s(self) -> float:
        return self.time_s * self.handicap


@dataclass(frozen=True)
class Constraints:
    """What a run that is under way asks of its next plan."""

    copies: int = 1
    surviving: bool = False  # As in Space.
    like: Strategy | None = None  # Only its number of stages, its splits, and degrees near its own or 1 are offered.
    deadline: float = math.inf  # By time.monotonic(). The best plan so far is then taken.


ANY = Constraints()


class _Shortlist:
    """All plans that could be first, among the `count` fastest, or the fastest uniform."""

    def __init__(self, count: int) -> None:
        self._count, self._found = count, dict[object, Found]()

    def wants(self, uniform: bool) -> bool:
        return True

    def fastest(self) -> list[Found]:
        return sorted(self._found.values(), key=lambda entry: entry.time_s)

    def keep(self, entry: Found, shape: ModelShape) -> None:
        """Of the plans that split their layers alike, only the best is of interest."""
        ways = frozenset((block.kind, entry.strategy.blocks[block.name].way) for block in shape.layer_blocks)
        key = ways, len(entry.strategy.stages), entry.handicap
        self._found[key] = min(self._found.get(key, entry), entry, key=lambda each: each.time_s)

    def to_beat_s(self, uniform: bool, spanning: bool) -> float:
        found = self.fastest()
        uniform_s = next((entry.time_s for entry in found if entry.strategy.uniform), math.inf)
        last_s = found[self._count - 1].time_s if len(found) >= self._count else math.inf
        first_s = min((entry.judged_s for entry in found), default=math.inf)
        return max(last_s, first_s / (SPANNING if spanning else 1), uniform_s if uniform else 0)


class _UniformOnly(_Shortlist):
    def wants(self, uniform: bool) -> bool:
        return uniform

    def to_beat_s(self, uniform: bool, spanning: bool) -> float:
        return next((entry.time_s for entry in self.fastest() if entry.strategy.uniform), math.inf)


class Planner:
    def __init__(
        self, topology: Topology, shape: ModelShape, rows: int, seq_len: int, limit_bytes: int, asked: Constraints = ANY
    ) -> None:
        self._topology, self._shape, self._rows, self._asked = topology, shape, rows, asked
        self._seq_len, self._limit_bytes = seq_len, limit_bytes
        self._world_size = world_size = sum(topology.hosts)
        self._world = cache(self._folded)
        self._solver = cache(lambda spanning: Solver(*self._world(1, spanning), asked.deadline))
        layers, hosts = len(shape.layers) if shape.pipelines else 1, len(topology.hosts)
        even = (lambda n: hosts % n == 0) if hosts > 2 * MOST_STAGES else (lambda n: world_size % n == 0)
        stage_counts = [
            count
            for count in range(2, min(layers, world_size, MOST_STAGES) + 1)
            if count.bit_count() == 1 or (even(count) and (hosts % count == 0 or count % hosts == 0))
        ]
        # Each number of stages, with groups inside hosts, and with any groups if a stage has several hosts.
        self._worlds = [(n, wide) for wide in (False, True) for n in (1, *stage_counts) if n < hosts or not wide]
        if like := asked.like:
            self._worlds = [(min(len(like.stages) or 1, world_size), max(like.tp.values()) > max(topology.hosts))]

    def _in_time(self, _: object = None) -> bool:
        return time.monotonic() < self._asked.deadline

    def _tiles(self, ranks: range, spanning: bool) -> Tiles:
        """Its first hosts, and one that is not full."""
        hosts = hosts_of(self._topology.hosts, ranks)
        spans = [range(ranks.start + host.start, ranks.start + host.stop) for host in host_ranks(hosts)]
        if len(ranks) <= SMALL or self._topology.speeds:
            return {ranks: 1}
        if len(set(hosts)) > 1:
            return {spans[hosts.index(size)]: count for size, count in Counter(hosts).items()}
        count = max(n for n in (1, 2, 4) if n == 1 or (spanning and len(hosts) % n == 0 and n * hosts[0] <= WIDEST))
        return {range(ranks.start, spans[count - 1].stop): len(hosts) // count}

    def _folded(self, stages: int, spanning: bool) -> tuple[Space, CostModel]:
        ranks = stage_groups(self._topology.hosts, stages)
        alike = len({hosts_of(self._topology.hosts, stage) for stage in ranks}) == 1
        topology, small = reduced_topology(
            self._topology, ranks, [self._tiles(stage, alike and spanning) for stage in ranks]
        )
        own, folded = [hosts_of(self._topology.hosts, stage) for stage in ranks], small if topology.copies else ()
        # The real groups repeat a tile's only if they stay inside hosts, or the tile's hosts are all alike.
        ragged = folded and len({*self._topology.hosts}) > 1
        degrees = world_degrees((max(topology.hosts),) if ragged else hosts_of(topology.hosts, max(small, key=len)))
        degrees = [degree for degree in degrees if spanning or degree <= max(topology.hosts)]
        if len(degrees) > MOST_DEGREES:
            chain = [1]
            for degree in degrees:
                if degree > chain[-1] and not degree % chain[-1] and not degrees[-1] % degree:
                    chain.append(degree)
            degrees = chain
        splits = topology.costs.splits
        if like := self._asked.like:
            degrees = sorted({max(d for d in degrees if d <= own) for own in {1, *like.tp.values()}})
            splits = {entry for entry in splits if entry[1] in like.having("split").values()}
        sizes = {min(map(sum, own)), min(len(hosts) * max(hosts) for hosts in own)}
        # With more micro-batches, a tile would have no sequence.
        most = math.ceil(self._rows / min(topology.part(stage).mean_copies for stage in small))
        space = Space(
            self._shape,
            small[-1].stop,
            most,
            speeds=topology.speeds,
            hosts=topology.hosts,
            folded=folded,
            degrees=degrees,
            splits=splits,
            surviving=self._asked.surviving,
            copies=self._asked.copies,
        )
        space.micro_batch_options = sorted(
            {min(n, most) for size in sizes for n in micro_batch_counts(size, self._rows)}
        )
        return space, CostModel(topology, self._shape, self._rows, self._seq_len, self._asked.copies)

    @cached_property
    def space(self) -> Space:
        """Of the whole world."""
        return Space(
            self._shape, self._world_size, self._rows, speeds=self._topology.speeds, hosts=self._topology.hosts
        )

    def fits(self) -> bool:
        if self._shape.least_state_bytes > self._limit_bytes * self._world_size:
            return False
        limit = self._limit_bytes
        for stages, spanning in self._worlds:
            if stages == 1 and self._solver(spanning).fastest(limit, {}):
                return True
            space, model = self._world(stages, spanning)
            for each in pipeline_sets(space, model, stages) if stages > 1 else ():
                if any(each.fitted(way, limit) for _, way in list(each.frontier(limit))[::-1][:2]):
                    return True
        return False

    def best(self, count: int) -> tuple[list[Found], Found | None]:
        """The plan to take and then the fastest others, and the fastest uniform plan."""
        if self._shape.least_state_bytes > self._limit_bytes * self._world_size:
            return [], None
        found = self._search(self._limit_bytes, _Shortlist(count))
        if not found:
            return [], None
        first = min(found, key=lambda entry: entry.judged_s)
        others = (entry for entry in found if entry is not first)
        return [first, *others][:count], next((entry for entry in found if entry.strategy.uniform), None)

    def best_uniform(self, limit_bytes: float) -> Found | None:
        """Under another limit."""
        return next(iter(self._search(limit_bytes, _UniformOnly(1))), None)

    def _search(self, limit_bytes: float, shortlist: _Shortlist) -> list[Found]:
        """The fastest come first."""
        self._add_pipelines(limit_bytes, shortlist)
        self._add_flat_plans(limit_bytes, shortlist)
        return shortlist.fastest()

    def _add_pipelines(self, limit_bytes: float, shortlist: _Shortlist) -> None:
        """A set of them is opened, and then each of its plans is fitted, in the order of a bound on their time."""
        waiting: list[tuple[float, int, bool, PipelineSet, Iterator[tuple[float, Strategy]], Strategy | None]] = []
        for stages, spanning in (world for world in self._worlds if world[0] > 1):
            for each in takewhile(self._in_time, pipeline_sets(*self._world(stages, spanning), stages)):
                if shortlist.wants(each.uniform):
                    waiting.append((each.at_least_s(), len(waiting), spanning, each, each.frontier(limit_bytes), None))
        heapq.heapify(waiting)
        while waiting and self._in_time():
            bound_s, number, spanning, each, rest, way = heapq.heappop(waiting)
            if bound_s > shortlist.to_beat_s(each.uniform, spanning):
                continue
            if way and (strategy := each.fitted(way, limit_bytes)):
                shortlist.keep(self._found(each.space, each.model, strategy), self._shape)
            if following := next(rest, None):
                heapq.heappush(waiting, (following[0], number, spanning, each, rest, following[1]))

    def _add_flat_plans(self, limit_bytes: float, shortlist: _Shortlist) -> None:
        for spanning in (wide for stages, wide in self._worlds if stages == 1):
            (space, model), solver = self._world(1, spanning), self._solver(spanning)
            wanted: list[Strategy | None] = [*space.uniform(), *space.one_split, None]  # The last is the slowest.
            for ways in takewhile(self._in_time, wanted):
                if not shortlist.wants(uniform := bool(ways and ways.uniform)):
                    continue
                if strategy := solver.fastest(limit_bytes, {}, ways, shortlist.to_beat_s(uniform, spanning)):
                    shortlist.keep(self._found(space, model, strategy), self._shape)
                    wanted += self._simpler(space, strategy) if ways is None else []

    def _simpler(self, space: Space, strategy: Strategy) -> list[Strategy]:
        """Bare ones, in which each class has one of the ways that it has here."""
        commonest = ([way for way, _ in Counter(ways).most_common(2)] for ways in space.ways(strategy))
        return [bare for bare in map(space.by_class, islice(product(*commonest), 8)) if bare != space.bare(strategy)]

    def _found(self, space: Space, model: CostModel, strategy: Strategy) -> Found:
        by_layer = any(len(set(ways)) > 1 for ways in space.ways(strategy))
        simple = strategy.uniform or space.bare(strategy) in space.one_split
        handicap = 1.0 if simple else MIXING**2 if by_layer else MIXING
        handicap *= SPANNING if max(strategy.tp.values()) > max(self._topology.hosts) else 1
        return Found(strategy, model.predict(space.layout(strategy)), handicap)
