"""Predicts a layout's step time and peak memory from a profile. See docs/architecture.md.

Both are sums over the blocks, and maxima of such sums. That is what lets solver.py minimise them exactly.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np

from autotune.cost.blocks import GRADIENT, ONCE, BlockCosts, Part, Passes
from autotune.cost.documents import as_placed
from autotune.cost.footprint import HOST
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import spanned
from profiles.format import Profile
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.documents.work import Rates
from trainer.layout.ranges import Groups
from trainer.layout.schedule import in_flight
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.layout.state import ElementBytes
from trainer.plan import BlockOptions

BlockCounts = tuple[tuple[tuple[str, Groups, BlockOptions], int], ...]  # It has each distinct block of a stage once.


@dataclass(frozen=True)
class Prediction:
    parts_s: dict[Part, float]
    # Each rank's peak and offloaded bytes count here as the same share of the largest limit that they are of their own.
    stage_peaks_bytes: list[int]
    rank_peaks_bytes: Sequence[int] = ()
    offloaded_bytes: Sequence[int] = ()  # By rank.

    @property
    def needed_bytes(self) -> int:
        """The plan fits if this is within the largest limit."""
        return max(self.stage_peaks_bytes)

    @property
    def peak_memory_bytes(self) -> int:
        return max(self.rank_peaks_bytes or self.stage_peaks_bytes)

    @property
    def step_time_s(self) -> float:
        return sum(self.parts_s.values())


class CostModel:
    def __init__(
        self,
        on: Profile | Topology,
        shape: ModelShape,
        rows: int,
        seq_len: int,
        copies: int = 1,
        state_shares: Shares = None,
    ) -> None:
        """The solver's plans have `copies`, `state_shares`, and widths by the ranks' speeds. A layout has its own."""
        self.topology = topology = on if isinstance(on, Topology) else Topology.of(on)
        self._lookup, self._hosts, self._shape = topology.costs, topology.hosts, shape
        self._rows, self._seq_len = rows, seq_len
        apart = len(topology.hosts) > 1 or topology.mean_multiplicity > 1
        # Stages that are alike share their costs.
        shared = cache(
            lambda part, widths, copied, state: BlockCosts(part, shape, rows, seq_len, widths, copied, apart, state)
        )
        self._costs = cache(lambda ranks, *sharding: shared(topology.part(ranks), *sharding))
        self._stage, self._edge_s = cache(self._stage_costs), cache(self._crossing_s)
        self.splits, self.copies, self._widths = self._lookup.splits, copies, shares_by_speed(topology.speeds)
        self._state_shares = state_shares
        self.blocks: BlockCosts = shared(topology, self._widths, copies > 1, state_shares)  # It is for no pipeline.

    @cached_property
    def _rates(self) -> Rates:
        return Rates.of(self._shape)

    def of_stage(self, ranks: range, layout: Layout | None = None) -> BlockCosts:
        widths, state_shares, replicated = self._widths, self._state_shares, self.copies > 1
        if layout:
            widths, state_shares = layout.widths, layout.state_shares
            replicated = layout.step.copies > 1 and self.topology.count(range(min(layout.world_size, 2))) > 1
        own = slice(ranks.start, ranks.stop)
        return self._costs(ranks, widths and widths[own], replicated, state_shares and state_shares[own])

    def _stage_groups(self, layout: Layout, ranks: range) -> tuple[dict[str, Groups], Passes]:
        """Returns each block's groups and the passes, as if the stage were the whole world."""
        blocks = layout.stage_blocks[ranks]
        own = {block.name: _from_zero(layout.groups[block.name]) for block in blocks}
        shares = layout.shares and layout.shares[ranks.start : ranks.stop]
        mixers = [own[block.name] for block in blocks if block.mixes_sequence] or [(range(len(ranks)),)]
        return own, self.of_stage(ranks).passes(mixers, layout.micro_batches, shares)

    def fastest_chunks(self, layout: Layout) -> dict[str, int]:
        """Returns the fastest number of chunks for each block."""
        found: dict[str, int] = {}
        for ranks in layout.stages:
            model, (own, passes) = self.of_stage(ranks, layout), self._stage_groups(layout, ranks)
            for name, groups in own.items():
                found[name] = model.with_fastest_chunks(name, groups, layout.options_of(name), passes).chunks
        return found

    def pass_times_s(self, strategy: Strategy, stages: Groups) -> np.ndarray:
        """Returns each block's time for all micro-batches, by stage and block."""
        models = [(self.of_stage(ranks), len(ranks)) for ranks in stages]
        times_s = {(model, size): model.pass_times_s(strategy, size) for model, size in set(models)}
        return np.array([times_s[stage] for stage in models])

    def predict(self, layout: Layout) -> Prediction:
        layout = as_placed(layout) if self._lookup.documents else layout
        stages = [self._predict_stage(layout, index) for index in range(len(layout.stages))]
        by_moment = np.hstack([own for _, own in stages])
        needed = (by_moment * self.topology.tightness[:, : layout.world_size]).max(0)
        peaks = [int(needed[ranks.start : ranks.stop].max()) for ranks in layout.stages]
        memory = peaks, *(own.astype(int).tolist() for own in (by_moment[:HOST].max(0), by_moment[HOST]))
        if len(stages) == 1:
            return Prediction(stages[0][0], *memory)
        # The slowest stage runs every micro-batch. Before and after that, one passes through each of the others.
        parts = min(self._rows, layout.micro_batches)
        edges_s = [self._edge_s(earlier, later, parts) for earlier, later in pairwise(layout.stages)]
        swaps_s = [parts * sum(edges_s[max(index - 1, 0) : index + 1]) for index in range(len(stages))]
        busy_s = [sum(s for part, s in parts_s.items() if part not in ONCE) for parts_s, _ in stages]
        slowest = int(np.argmax(np.add(busy_s, swaps_s)))
        last_done = max((own for own, _ in stages[: slowest + 1]), key=lambda own: sum(own[part] for part in ONCE))
        parts_s = stages[slowest][0] | {part: last_done[part] for part in ONCE}
        parts_s["bubble",] = (sum(busy_s) - busy_s[slowest]) / parts
        if load := self._lookup.documents:  # The costliest micro-batch comes first, and the others follow it closely.
            parts_s["bubble",] *= load.slowest_part(self._rates, self._rows * self._seq_len, parts)
        parts_s["edges",] = swaps_s[slowest] + sum(edges_s)
        if self._shape.tied and self._shape.blocks[0].params[0].trainable:
            groups = [*layout.groups["embed"], *layout.groups["head"]]
            shard_bytes = 4 * self._shape.vocabulary * self._shape.hidden / min(map(len, groups))
            firsts = tuple(group[0] for group in groups)
            parts_s[GRADIENT] += self.topology.replicas_s("all_reduce", firsts, shard_bytes)
        return Prediction(parts_s, *memory)

    def _crossing_s(self, earlier: range, later: range, parts: int) -> float:
        """Returns the time for one of so many micro-batches to pass from a stage to the next."""
        crossing_bytes = self._lookup.token_bytes * self._shape.hidden * self._seq_len * self._rows / parts
        senders = min(self.topology.count(earlier), self.topology.count(later))
        hosts = spanned(self._hosts, (earlier[0], later[-1]))
        return self._lookup.collective_s("send_recv", 2, 1, crossing_bytes / senders, hosts)

    def _predict_stage(self, layout: Layout, index: int) -> tuple[dict[Part, float], np.ndarray]:
        ranks, shape = layout.stages[index], self._shape
        own, passes = self._stage_groups(layout, ranks)
        shared = ("embed", "head") if shape.tied and len(layout.stages) > 1 else ()  # It is never offloaded.
        options = {name: layout.options_of(name) for name in own}
        options |= {name: options[name]._replace(offload=()) for name in shared if name in own}
        counts = Counter((shape.class_of[name], groups, options[name]) for name, groups in own.items())
        parts, tokens, load = sum(count for _, count in passes), self._rows * self._seq_len, self._lookup.documents
        waiting: float = in_flight(index, len(layout.stages), parts + (load.more_parts(tokens) if load else 0)) - 1
        waiting = min(waiting, load.beside_heaviest(tokens, parts)) if load else waiting
        parts_s, peaks = self._stage(self.of_stage(ranks, layout), tuple(counts.items()), passes, waiting)
        parts_s = dict(parts_s)
        if "head" in own and shape.tied and index:  # This stage has a copy of the embedding.
            elements = np.array([len(layout.units(shape.blocks[-1], rank)) for rank in ranks]) * shape.hidden
            trained, weight = shape.blocks[0].params[0].trainable, self._lookup.token_bytes
            peaks = peaks.copy()
            peaks[:HOST] += (ElementBytes(weight) if trained else ElementBytes.frozen(weight)).unsharded(0) * elements
            parts_s["optimizer",] += trained * float(elements.max()) * self._lookup.element_s
        return parts_s, peaks

    def _stage_costs(
        self, costs: BlockCosts, counts: BlockCounts, passes: Passes, waiting: float
    ) -> tuple[dict[Part, float], np.ndarray]:
        """Returns a stage's times, and its bytes by moment and rank, while so many more micro-batches are `waiting`."""
        parts_s: dict[Part, float] = defaultdict(float)
        backlog_s, held, passing = np.zeros(2), np.zeros(()), dict[str, np.ndarray]()
        for (name, groups, options), count in counts:
            cost, kind = costs.of(name, groups, options, passes), self._shape.classes[name][0].kind
            for part, seconds in cost.parts_s.items():
                parts_s[part] += count * seconds
            backlog_s = backlog_s + count * cost.backlog_s
            held = held + count * (cost.held_bytes + waiting * cost.saved_bytes)
            passing[kind] = np.maximum(passing.get(kind, cost.passing_bytes), cost.passing_bytes)
        parts_s[GRADIENT] += float(backlog_s.max())
        return parts_s, held + sum(passing.values())


@lru_cache(maxsize=4096)
def _from_zero(groups: Groups) -> Groups:
    return tuple(range(group.start - groups[0].start, group.stop - groups[0].start) for group in groups)
