"""The plans with the least predicted time, for a world of any size. It is the search's solver, on a folded world."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from autotune.cost.model import CostModel, Prediction
from autotune.cost.symmetry import SMALL, Tiles, reduced_topology
from autotune.cost.topology import Topology
from autotune.search.pipelines import stage_times_s, ways, with_cut
from autotune.search.solver import Solver
from autotune.search.space import Space, micro_batch_counts
from autotune.strategy import Strategy
from profiles.degrees import host_ranks, hosts_of, stage_groups, world_degrees
from trainer.layout.shape import ModelShape

MOST_STAGES, WIDEST = 64, 32  # A group may span hosts up to so many ranks.
MOST_DEGREES = 7  # Past this, each degree divides the next. Others would cut the tokens in too many ways.
TIE = 1.005  # Within this the simpler plan is first: the model cannot tell them apart.


@dataclass(frozen=True)
class Found:
    strategy: Strategy
    prediction: Prediction

    @property
    def time_s(self) -> float:
        return self.prediction.step_time_s


class Planner:
    def __init__(self, topology: Topology, shape: ModelShape, rows: int, seq_len: int, limit_bytes: int) -> None:
        self._topology, self._shape, self._rows = topology, shape, rows
        self._seq_len, self._limit_bytes = seq_len, limit_bytes
        self._world_size = world_size = sum(topology.hosts)
        self._world, self._cut = cache(self._folded), cache(self._with_cut)
        layers, hosts = len(shape.layers) if shape.pipelines else 1, len(topology.hosts)
        even = (lambda n: hosts % n == 0) if hosts > 2 * MOST_STAGES else (lambda n: world_size % n == 0)
        self._stage_counts = [
            count
            for count in range(2, min(layers, world_size, MOST_STAGES) + 1)
            if count.bit_count() == 1 or (even(count) and (hosts % count == 0 or count % hosts == 0))
        ]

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

    def _folded(self, stages: int) -> tuple[Space, CostModel]:
        ranks = stage_groups(self._topology.hosts, stages)
        alike = len({hosts_of(self._topology.hosts, stage) for stage in ranks}) == 1
        topology, small = reduced_topology(self._topology, ranks, [self._tiles(stage, alike) for stage in ranks])
        own, folded = [hosts_of(self._topology.hosts, stage) for stage in ranks], small if topology.copies else ()
        # The real groups repeat a tile's only if they stay inside hosts, or the tile's hosts are all alike.
        ragged = folded and len({*self._topology.hosts}) > 1
        degrees = world_degrees((max(topology.hosts),) if ragged else hosts_of(topology.hosts, max(small, key=len)))
        if len(degrees) > MOST_DEGREES:
            chain = [1]
            for degree in degrees:
                if degree > chain[-1] and not degree % chain[-1] and not degrees[-1] % degree:
                    chain.append(degree)
            degrees = chain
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
        )
        space.micro_batch_options = sorted(
            {min(n, most) for size in sizes for n in micro_batch_counts(size, self._rows)}
        )
        return space, CostModel(topology, self._shape, self._rows, self._seq_len)

    @cached_property
    def space(self) -> Space:
        """Of the whole world."""
        return Space(
            self._shape, self._world_size, self._rows, speeds=self._topology.speeds, hosts=self._topology.hosts
        )

    def fits(self) -> bool:
        if self._shape.least_state_bytes > self._limit_bytes * self._world_size:
            return False
        frugal = (
            (stages, savings[-1]) for stages in self._stage_counts for savings in ways(self._world(stages)[0], stages)
        )
        return any(self._can_fit(*entry) for entry in frugal) or bool(next(self._flat(), None))

    def best(self, count: int) -> tuple[list[Found], Found | None]:
        """The fastest few, and the fastest of one degree."""
        if not self.fits():
            return [], None
        found: dict[Strategy, Found] = {}

        def to_beat_s(uniform: bool) -> float:
            last_s = sorted([*(entry.time_s for entry in found.values()), *[math.inf] * count])[count - 1]
            uniform_s = min((entry.time_s for entry in found.values() if entry.strategy.uniform), default=math.inf)
            return max(last_s, uniform_s) if uniform else last_s

        for bound_s, stages, way in sorted(self._pipelines(), key=lambda entry: entry[0]):
            if bound_s <= to_beat_s(way.uniform) and self._can_fit(stages, way) and (entry := self._cut(stages, way)):
                found[entry.strategy] = entry
        found = {entry.strategy: entry for entry in self._flat(TIE * to_beat_s(True))} | found
        ranked = sorted(found.values(), key=lambda entry: entry.time_s * (1 if entry.strategy.uniform else TIE))
        return ranked[:count], next((entry for entry in ranked if entry.strategy.uniform), None)

    def _flat(self, to_beat_s: float = math.inf) -> Iterator[Found]:
        """With no pipeline: the optimum, and the best of each uniform degree."""
        space, model = self._world(1)
        solver = Solver(space, model)
        for degrees in (None, *space.uniform()):
            if strategy := solver.fastest(self._limit_bytes, {}, degrees, to_beat_s):
                yield Found(strategy, model.predict(space.layout(strategy)))
            elif degrees is None:
                return

    def _pipelines(self) -> Iterator[tuple[float, int, Strategy]]:
        """Each with a lower bound on its time, and its number of stages."""
        for stages in self._stage_counts:
            space, model = self._world(stages)
            for way in (way for savings in ways(space, stages) for way in savings):
                layer_s, first_s, last_s = stage_times_s(space, model, way, stages)
                total_s = layer_s.min(0).sum() + first_s + last_s
                slowest_s = max(total_s / stages, layer_s.min() * math.ceil(layer_s.shape[1] / stages))
                yield slowest_s + (total_s - slowest_s) / way.step.micro_batches, stages, way

    def _can_fit(self, stages: int, way: Strategy) -> bool:
        """With the smallest micro-batches."""
        return bool(self._cut(stages, way.with_step(micro_batches=self._world(stages)[0].micro_batch_options[-1])))

    def _with_cut(self, stages: int, way: Strategy) -> Found | None:
        space, model = self._world(stages)
        strategy = with_cut(space, model, way, stages, self._limit_bytes)
        return Found(strategy, model.predict(space.layout(strategy))) if strategy else None
