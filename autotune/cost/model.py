"""Predicts a layout's step time and peak memory from a profile. See docs/architecture.md.

Both are sums over the blocks, and maxima of such sums. That is what lets solver.py minimise them exactly.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from autotune.cost.blocks import GRADIENT, OFFLOAD, BlockCosts, Part, Passes
from autotune.cost.documents import as_placed
from autotune.cost.footprint import HOST, LOSS
from autotune.cost.timeline import ends_s
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import spanned
from profiles.format import Profile
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.documents.work import Rates
from trainer.layout.ranges import Groups
from trainer.layout.schedule import Schedule
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.layout.state import ElementBytes
from trainer.plan import BlockOptions

# It has each distinct block of a virtual stage once.
BlockCounts = tuple[tuple[tuple[str, Groups, BlockOptions], int], ...]
OPTIMIZER: Part = ("optimizer",)


@dataclass(frozen=True, eq=False)
class _Blocks:
    """The sums over a virtual stage's blocks. Bytes are by moment and rank."""

    parts_s: dict[Part, float]
    works_s: np.ndarray
    backlog_s: np.ndarray
    held_bytes: np.ndarray
    waiting_bytes: np.ndarray  # A micro-batch adds the first until its backward, the second until its weights' pass.
    passing_bytes: dict[str, np.ndarray]  # They are the largest of each kind of block.


class _Stage(NamedTuple):
    parts_s: dict[Part, float]
    works_s: list[np.ndarray]  # By virtual stage.
    peaks_bytes: np.ndarray  # By moment and rank.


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
        self._summed, self.crossing_s = cache(self._sum_blocks), cache(self._crossing_s)
        self._joined = lru_cache(maxsize=4096)(self._join_virtual)  # Most stages of a plan are as in the one before.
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
        layout, stages = self._stages(layout)
        by_moment = np.hstack([stage.peaks_bytes for stage in stages])
        by_rank = (own.astype(int).tolist() for own in (by_moment[:HOST].max(0), by_moment[HOST]))
        parts_s = self._pipeline_s(layout, stages) if stages[1:] else dict(stages[0].parts_s)
        return Prediction(parts_s, self._needed(layout, stages), *by_rank)

    def stage_peaks_bytes(self, layout: Layout) -> list[int]:
        """Gives that part of a prediction alone, which is quicker."""
        return self._needed(*self._stages(layout))

    def stage_parts_s(self, layout: Layout) -> list[dict[Part, float]]:
        """Returns each stage's own time, without what the schedule and the sends add."""
        return [stage.parts_s for stage in self._stages(layout)[1]]

    def _stages(self, layout: Layout) -> tuple[Layout, list[_Stage]]:
        layout = as_placed(layout) if self._lookup.documents else layout
        return layout, [self._predict_stage(layout, index) for index in range(len(layout.stages))]

    def _needed(self, layout: Layout, stages: list[_Stage]) -> list[int]:
        by_moment = np.hstack([stage.peaks_bytes for stage in stages])
        needed = (by_moment * self.topology.tightness[:, : layout.world_size]).max(0)
        return [int(needed[ranks.start : ranks.stop].max()) for ranks in layout.stages]

    def _pipeline_s(self, layout: Layout, stages: list[_Stage]) -> dict[Part, float]:
        """The parts are the busiest stage's, and what the schedule, the sends and the end of the step add to those."""
        schedule, parts = layout.schedule, min(self._rows, layout.micro_batches)
        own = [iter(stage.works_s) for stage in stages]
        works_s = np.array([next(own[owner]) for owner in schedule.owners])
        crossings_s = {(a, b): self.crossing_s(layout.stages[a], layout.stages[b], parts) for a, b in schedule.links}
        silent_s, ended_s = (
            ends_s(schedule, parts, works_s / parts, each, self._lookup.send_overlap) for each in ({}, crossings_s)
        )
        busy_s = np.bincount(schedule.owners, works_s.sum(1))
        parts_s = dict(stages[busy_s.argmax()].parts_s)
        parts_s["bubble",] = max(float(silent_s.max() - busy_s.max()), 0)
        if load := self._lookup.documents:  # The costliest micro-batch comes first, and the others follow it closely.
            parts_s["bubble",] *= load.slowest_part(self._rates, self._rows * self._seq_len, parts)
        parts_s["edges",] = max(float(ended_s.max() - silent_s.max()), 0)
        parts_s[GRADIENT] = float((ended_s + [stage.parts_s[GRADIENT] for stage in stages]).max() - ended_s.max())
        parts_s[OPTIMIZER] = max(stage.parts_s[OPTIMIZER] for stage in stages)  # It follows the step's closing sum.
        if layout.ties_stages and self._shape.blocks[0].params[0].trainable:
            groups = [*layout.groups["embed"], *layout.groups["head"]]
            shard_bytes = 4 * self._shape.vocabulary * self._shape.hidden / min(map(len, groups))
            firsts = tuple(group[0] for group in groups)
            parts_s[GRADIENT] += self.topology.replicas_s("all_reduce", firsts, shard_bytes)
        return parts_s

    def _crossing_s(self, earlier: range, later: range, parts: int) -> float:
        """Returns the time for one of so many micro-batches to pass from a stage to the next."""
        crossing_bytes = self._lookup.token_bytes * self._shape.hidden * self._seq_len * self._rows / parts
        senders = min(self.topology.count(earlier), self.topology.count(later))
        hosts = spanned(self._hosts, (earlier[0], later[-1]))
        return self._lookup.collective_s("send_recv", 2, 1, crossing_bytes / senders, hosts)

    def _predict_stage(self, layout: Layout, index: int) -> _Stage:
        ranks, shape, schedule = layout.stages[index], self._shape, layout.schedule
        (own, passes), costs = self._stage_groups(layout, ranks), self.of_stage(ranks, layout)
        shared = ("embed", "head") if layout.ties_stages else ()  # It is never offloaded.
        found: list[_Blocks] = []
        for virtual in schedule.virtual_of(index):
            counts: dict[tuple[str, Groups, BlockOptions], int] = {}
            for block in layout.virtual_stages[virtual].blocks:
                options = layout.options_of(name := block.name)
                key = shape.class_of[name], own[name], options._replace(offload=()) if name in shared else options
                counts[key] = counts.get(key, 0) + 1
            found.append(self._summed(costs, tuple(counts.items()), passes, len(layout.stages) > 1))
        stage = self._joined(tuple(found), schedule, index, sum(count for _, count in passes))
        if "head" not in own or not shared:
            return stage
        # This stage has a copy of the embedding.
        parts_s, peaks = dict(stage.parts_s), stage.peaks_bytes.copy()
        elements = np.array([len(layout.units(shape.blocks[-1], rank)) for rank in ranks]) * shape.hidden
        trained, weight = shape.blocks[0].params[0].trainable, self._lookup.token_bytes
        peaks[:HOST] += (ElementBytes(weight) if trained else ElementBytes.frozen(weight)).unsharded(0) * elements
        parts_s[OPTIMIZER] += trained * float(elements.max()) * self._lookup.element_s
        return _Stage(parts_s, stage.works_s, peaks)

    def _join_virtual(self, found: tuple[_Blocks, ...], schedule: Schedule, index: int, parts: int) -> _Stage:
        parts_s: dict[Part, float] = defaultdict(float)
        passing: dict[str, np.ndarray] = {}
        for each in found:
            for part, seconds in each.parts_s.items():
                parts_s[part] += seconds
            passing |= {kind: np.maximum(passing.get(kind, size), size) for kind, size in each.passing_bytes.items()}
        parts_s[GRADIENT] += float(np.max(sum(each.backlog_s for each in found)))
        peaks = self._waiting_bytes(schedule, index, found, parts)
        peaks = peaks + sum(each.held_bytes for each in found) + sum(passing.values())
        return _Stage(dict(parts_s), [each.works_s for each in found], peaks)

    def _waiting_bytes(self, schedule: Schedule, index: int, found: Sequence[_Blocks], parts: int) -> np.ndarray:
        """Returns what a stage holds at its fullest, besides the one micro-batch that each block's own costs have."""
        if schedule.stages == 1:
            return np.zeros(())
        tokens, load = self._rows * self._seq_len, self._lookup.documents
        counts = schedule.held(parts + (load.more_parts(tokens) if load else 0))[index] - [[1], [0]]
        sizes = np.array([each.waiting_bytes for each in found]).swapaxes(0, 1)
        own = sizes[:, :, LOSS].max(-1)
        if schedule.zero_bubble:  # The backward that begins leaves its operands too, as it frees what it saved.
            counts = counts + np.array([[0], [1]]) * np.maximum(1 - own[0] / np.maximum(own[1], 1), 0) / len(found)
        fullest = counts[(counts * own).sum((1, 2)).argmax()]
        if load and (waiting := fullest.sum() / len(found)) > 0:
            fullest = fullest * min(self.most_waiting(parts) / waiting, 1)
        return np.asarray(np.einsum("wv,wvmr->mr", fullest, sizes))

    def most_waiting(self, parts: int) -> float:
        """Returns the most tokens that a step has beside its largest micro-batch, in units of that."""
        load = self._lookup.documents
        return load.beside_heaviest(self._rows * self._seq_len, parts) if load else parts - 1

    def _sum_blocks(self, costs: BlockCosts, counts: BlockCounts, passes: Passes, pipelined: bool) -> _Blocks:
        parts_s: dict[Part, float] = defaultdict(float)
        sums, passing = [np.zeros(())] * 4, dict[str, np.ndarray]()
        blocks = sum(count for _, count in counts)
        for (name, groups, options), count in counts:
            cost, kind = costs.of(name, groups, options, passes), self._shape.classes[name][0].kind
            for part, seconds in cost.parts_s.items():
                parts_s[part] += count * seconds
            # Nothing is fetched ahead from one pass to the next, so a mean block's transfers are not hidden.
            if opening_s := pipelined * cost.opening_s / blocks:
                parts_s[OFFLOAD if options.offload else ("zero",)] += count * opening_s
            works_s = cost.works_s + opening_s * np.array([0.5, 0.5, 0])
            memory = costs.bytes_of(name, groups, options, passes)
            terms = works_s, cost.backlog_s, memory.held, np.array([memory.saved, memory.deferred])
            sums = [total + count * term for total, term in zip(sums, terms, strict=True)]
            passing[kind] = np.maximum(passing.get(kind, memory.passing), memory.passing)
        works_s, backlog_s, held, waiting = sums
        return _Blocks(parts_s, works_s, backlog_s, held, waiting, passing)


@lru_cache(maxsize=4096)
def _from_zero(groups: Groups) -> Groups:
    return tuple(range(group.start - groups[0].start, group.stop - groups[0].start) for group in groups)
