"""The planner predicts the best plan of each family, for every command and for a world of any size.

It works on the topology reduced by symmetry, so its time does not grow with the number of ranks.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, islice, product, takewhile

from autotune.cost.model import CostModel, Prediction
from autotune.cost.symmetry import reduced_topology, tiles_of
from autotune.cost.topology import Topology
from autotune.planner.pipelines import Search, pipeline_offers
from autotune.planner.solver import Factors, Solver, weighted_s
from autotune.planner.space import ANY, Among, Constraints, Offer, PlanFamily, Space, micro_batch_counts
from autotune.strategy import Strategy
from profiles.degrees import hosts_of, stage_groups, world_degrees
from trainer.layout.balance import shares_by_room
from trainer.layout.shape import ModelShape

MOST_STAGES = 64
MOST_DEGREES = 7  # Past this, each degree divides the next. Others would divide the tokens in too many ways.
MOST_OFFLOADING = 16  # A larger world is offered offloading only if its state takes half of its memory.
# The best of many predictions flatters, so a simpler plan comes first unless the other gains this much. That holds for
# degrees that differ by class, again for those that differ by layer, and for saving memory where there is enough.
# Needless ZeRO-3 counts twice: its gathers share the link with all other traffic, and hide less well than predicted.
# Offloading counts once, since it takes host memory and makes a save stall the next update.
MIXING = 1.05
SPANNING = 1.2  # This is for groups across hosts, whose exchanges wait for a shared network in every block.


@dataclass(frozen=True)
class Candidate:
    strategy: Strategy
    family: PlanFamily
    prediction: Prediction
    time_s: float  # This is the predicted time, with the factors that the planner was given.
    handicap: float

    @property
    def judged_s(self) -> float:
        return self.time_s * self.handicap


class _Shortlist:
    """It keeps what has been found, and says how fast a plan must be to be of interest."""

    def __init__(self, families: int, goals: Collection[Among]) -> None:
        self._families, self._goals = families, goals
        self.found: dict[Strategy, Candidate] = {}
        self._best_s: dict[PlanFamily, float] = {}
        self._bars_s: dict[PlanFamily, float] = {}

    def keep(self, entry: Candidate) -> None:
        self.found[entry.strategy] = entry
        self._best_s[entry.family] = min(self._best_s.get(entry.family, math.inf), entry.time_s)
        self._bars_s.clear()

    def to_beat_s(self, family: PlanFamily) -> float:
        if family not in self._bars_s:
            ranked_s = [*sorted(self._best_s.values()), *[math.inf] * (self._families + 1)]
            first_s = min((entry.judged_s for entry in self.found.values()), default=math.inf)
            bars_s = [ranked_s[self._families - 1], first_s / (SPANNING if family.spanning else 1)] * bool(
                self._families
            )
            for wanted in self._goals:
                if wanted(family):
                    bars_s.append(min((s for own, s in self._best_s.items() if wanted(own)), default=math.inf))
            self._bars_s[family] = min(max(bars_s, default=0), self._best_s.get(family, math.inf))
        return self._bars_s[family]


class Planner:
    def __init__(
        self, topology: Topology, shape: ModelShape, rows: int, seq_len: int, limit_bytes: int, asked: Constraints = ANY
    ) -> None:
        """`limit_bytes` is the largest of the ranks' limits, and the topology has the others as shares of it."""
        self.topology, self._shape, self._rows = topology, shape, rows
        self._seq_len, self.limit_bytes = seq_len, limit_bytes
        self._world_size = world_size = sum(topology.hosts)
        self._room = sum(topology.room or [world_size])  # It is all the memory, in units of the limit.
        tight = world_size <= MOST_OFFLOADING or shape.least_state_bytes > self._room * limit_bytes / 2
        if topology.host_room and tight:
            asked, self._room = replace(asked, offloading=True), self._room + topology.host_room * world_size
        if topology.room:
            limits = [limit_bytes * share for share in topology.room]
            asked = replace(asked, state_shares=shares_by_room(limits, topology.speeds, shape.least_state_bytes))
        self._asked = asked
        self._world, self.predict = cache(self._reduced), cache(self._predict)
        self.family, self.handicap = cache(lambda strategy: self.space.family(strategy)), cache(self._handicap)
        self._solver = cache(lambda spanning: Solver(*self._world(1, spanning)))
        self._pipelines = cache(lambda stages, spanning: list(pipeline_offers(*self._world(stages, spanning), stages)))
        layers, hosts = len(shape.layers) if shape.pipelines else 1, len(topology.hosts)
        even = (lambda n: hosts % n == 0) if hosts > 2 * MOST_STAGES else (lambda n: world_size % n == 0)
        stage_counts = [
            stages
            for stages in range(2, min(layers, world_size, MOST_STAGES) + 1)
            if stages.bit_count() == 1 or (even(stages) and (hosts % stages == 0 or stages % hosts == 0))
        ]
        # Each number of stages has a world with groups inside hosts, and one with any groups if a stage has several.
        self._worlds = [(n, wide) for wide in (False, True) for n in (1, *stage_counts) if n < hosts or not wide]
        if like := asked.like:
            self._worlds = [(min(like.pp, world_size), max(like.tp.values()) > max(topology.hosts))]

    @property
    def total_bytes(self) -> float:
        return self._room * self.limit_bytes

    @cached_property
    def space(self) -> Space:
        """This is the whole world's, and turns a strategy into its layout."""
        on = self.topology
        return Space(
            self._shape, self._world_size, self._rows, self._asked, on.speeds, on.hosts, splits=on.costs.splits
        )

    def _reduced(self, stages: int, spanning: bool) -> tuple[Space, CostModel]:
        whole, ranks = self.topology, stage_groups(self.topology.hosts, stages)
        own = [hosts_of(whole.hosts, stage) for stage in ranks]
        tiles = [tiles_of(whole, stage, len(set(own)) == 1 and spanning) for stage in ranks]
        topology, small = reduced_topology(whole, ranks, tiles)
        reduced = small if topology.multiplicity else ()
        # The real groups repeat a tile's only if they stay inside hosts, or the tile's hosts are all alike.
        ragged = reduced and len({*whole.hosts}) > 1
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
        # With more micro-batches, a tile would have no sequence.
        most = math.ceil(self._rows / min(topology.part(stage).mean_multiplicity for stage in small))
        space = Space(
            self._shape, small[-1].stop, most, self._asked, topology.speeds, topology.hosts, reduced, degrees, splits
        )
        if not self._asked.degrees_only:
            sizes = {min(map(sum, own)), min(len(hosts) * max(hosts) for hosts in own)}
            counts = {min(n, most) for size in sizes for n in micro_batch_counts(size, self._rows)}
            space.micro_batch_options = sorted(counts)
        return space, CostModel(
            topology, self._shape, self._rows, self._seq_len, self._asked.copies, self._asked.state_shares
        )

    def _world_of(self, strategy: Strategy) -> tuple[Space, CostModel]:
        family = self.family(strategy)
        return self._world(family.stages, family.spanning)

    def _predict(self, strategy: Strategy) -> Prediction:
        space, model = self._world_of(strategy)
        return model.predict(space.layout(strategy))

    def _plain(self, strategy: Strategy) -> Strategy:
        space, model = self._world_of(plain := self.space.plain(strategy))
        return space.chunked(model, plain)

    def _handicap(self, strategy: Strategy) -> float:
        family, by_layer = self.family(strategy), any(len(set(own)) > 1 for own in self.space.shardings(strategy))
        saving = not strategy.stages and bool(strategy.having("zero") or strategy.step.micro_batches > 1)
        needless = saving and self.predict(self._plain(strategy)).needed_bytes <= self.limit_bytes
        doubts = [not family.standard, by_layer, needless, needless and 3 in strategy.having("zero").values()]
        doubts.append(bool(strategy.having("offload")))
        return MIXING ** doubts.count(True) * (SPANNING if family.spanning else 1)

    def _candidate(self, strategy: Strategy, factors: Factors) -> Candidate:
        prediction = self.predict(strategy)
        time_s = weighted_s(prediction.parts_s, factors)
        return Candidate(strategy, self.family(strategy), prediction, time_s, self.handicap(strategy))

    def best(self) -> Candidate | None:
        return next(iter(self.candidates(1)), None)

    def fits(self) -> bool:
        """Says whether any plan fits. Of the pipelines it tries only the leanest, with the most micro-batches."""
        limit_bytes = self.limit_bytes
        if self._shape.least_state_bytes > limit_bytes * self._room:
            return False
        for stages, spanning in self._worlds:
            if stages == 1:
                if self._solver(spanning).fits(limit_bytes):
                    return True
                continue
            most = {offer: each for family, offer, each in self._pipelines(stages, spanning) if not family.standard}
            if any(each.fits(limit_bytes, offer) for offer, each in most.items()):
                return True
        return False

    def candidates(
        self,
        families: int,
        goals: Collection[Among] = (),
        factors: Factors | None = None,
        limit_bytes: float | None = None,
    ) -> list[Candidate]:
        """Returns plans that fit, with the one to take first.

        They include the best plan of so many of the fastest families, and the best among each goal's families.
        """
        limit_bytes = self.limit_bytes if limit_bytes is None else limit_bytes
        found = self._search(_Shortlist(families, goals), factors or {}, limit_bytes)
        return sorted(found, key=lambda entry: entry.judged_s)

    def near(self, strategy: Strategy, factors: Factors, limit_bytes: float) -> Iterator[Strategy]:
        """Yields the best plan for each of a plan's neighbours. A pipeline's neighbours have no stages."""
        spanning = self.family(strategy).spanning
        for offer in self._world(1, spanning)[0].neighbours(strategy):
            yield from self._solved(spanning, offer, factors, limit_bytes, math.inf)

    def smallest(self) -> list[Strategy]:
        """Returns the widest standard recipe of each pair of splits, with all that saves memory, from the smallest."""
        spanning = (1, True) in self._worlds
        offers = self._world(1, spanning)[0].offers
        widest = {(family.attention, family.experts): offer for family, offer in offers if family.standard}
        return sorted(map(self._solver(spanning).smallest, widest.values()), key=lambda s: self.predict(s).needed_bytes)

    def _in_time(self, _: object = None) -> bool:
        return time.monotonic() < self._asked.deadline

    def _search(self, shortlist: _Shortlist, factors: Factors, limit_bytes: float) -> list[Candidate]:
        if self._asked.among is not None:
            listed = (self._candidate(strategy, factors) for strategy in self._asked.among)
            return [entry for entry in listed if entry.prediction.needed_bytes <= limit_bytes]
        if self._shape.least_state_bytes > limit_bytes * self._room:
            return []
        # Each spares the next much work. Standard recipes are the quickest to solve, and free degrees the slowest.
        for search in (partial(self._flat, True), self._pipelined, partial(self._flat, False)):
            for strategy in search(shortlist, factors, limit_bytes):
                shortlist.keep(self._candidate(strategy, factors))
        return list(shortlist.found.values())

    def _spans(self, offer: Offer) -> bool:
        return max(sharding.tp for own in offer for sharding in own) > max(self.topology.hosts)

    def _pipelined(self, shortlist: _Shortlist, factors: Factors, limit_bytes: float) -> Iterator[Strategy]:
        """Opens each offer, and then fits each plan on its frontier, in the order of their hoped-for times."""
        waiting: list[tuple[float, int, PlanFamily, Search, Strategy | None]] = []
        numbers, weights = count(), frozenset(factors.items())
        for stages, spanning in (world for world in self._worlds if world[0] > 1):
            inside = max(self.topology.hosts) if spanning and not self._asked.like else 0  # Another world has those.
            for family, offer, each in takewhile(self._in_time, self._pipelines(stages, spanning)):
                family = family._replace(spanning=spanning)
                if (self._asked.like or spanning == self._spans(offer)) and shortlist.to_beat_s(family):
                    searches = each.searches(limit_bytes, weights, offer, inside)
                    waiting += ((hoped_s, next(numbers), family, search, None) for hoped_s, search in searches)
        heapq.heapify(waiting)
        while waiting and self._in_time():
            hoped_s, _, family, search, strategy = heapq.heappop(waiting)
            if hoped_s > shortlist.to_beat_s(family):
                continue
            if strategy:
                yield strategy
            elif found := next(search, None):
                heapq.heappush(waiting, (found[0], next(numbers), family, search, found[1]))
                if found[1]:  # The search goes on, however slow that plan is.
                    heapq.heappush(waiting, (hoped_s, next(numbers), family, search, None))

    def _flat(self, standard: bool, shortlist: _Shortlist, factors: Factors, limit_bytes: float) -> Iterator[Strategy]:
        for spanning in (wide for stages, wide in self._worlds if stages == 1):
            space, solver = self._world(1, spanning)[0], self._solver(spanning)
            offers = [each for each in space.offers if self._asked.like or spanning == self._spans(each[1])]
            offers = [each for each in offers if each[0].standard == standard]
            offers.sort(key=lambda each: solver.at_least_s(factors, each[1]))
            for family, offer in takewhile(self._in_time, offers):
                to_beat_s = shortlist.to_beat_s(family._replace(spanning=spanning))
                for strategy in self._solved(spanning, offer, factors, limit_bytes, to_beat_s):
                    yield strategy
                    for simpler in self._alike_by_class(strategy):
                        as_good_s = MIXING * self._candidate(strategy, factors).time_s
                        yield from self._solved(spanning, simpler, factors, limit_bytes, as_good_s)

    def _solved(
        self, spanning: bool, offer: Offer, factors: Factors, limit_bytes: float, to_beat_s: float
    ) -> Iterator[Strategy]:
        """Yields the offer's fastest plan, and the same degrees with nothing that saves memory, if that fits."""
        if strategy := self._solver(spanning).fastest(limit_bytes, factors, offer, to_beat_s):
            yield strategy
            plain = self._plain(strategy)
            if plain != strategy and self.predict(plain).needed_bytes <= limit_bytes:
                yield plain

    def _alike_by_class(self, strategy: Strategy) -> list[Offer]:
        """For a plan whose layers differ, returns offers in which each class has one of its shardings."""
        commonest = [[(own,) for own, _ in Counter(each).most_common(2)] for each in self.space.shardings(strategy)]
        return list(islice(product(*commonest), 8)) if any(len(own) > 1 for own in commonest) else []
