"""Predicts a layout's step time and peak memory from a profile. See docs/architecture.md.

Both are sums over the blocks, and maxima of such sums. That is what lets solver.py minimise them exactly.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from autotune.cost.blocks import GRADIENT, ONCE, PACKING, BlockCost, BlockCosts, Part, Passes, split_parts
from autotune.cost.footprint import whole_bytes
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import spanned
from profiles.format import Profile
from trainer.layout.balance import shares_by_speed
from trainer.layout.ranges import Groups
from trainer.layout.schedule import in_flight
from trainer.layout.shape import UNIT_NAMES, Block, ModelShape
from trainer.layout.shards import Layout
from trainer.plan import SplitName


@dataclass(frozen=True)
class Prediction:
    parts_s: dict[Part, float]
    stage_peaks_bytes: list[int]

    @property
    def peak_memory_bytes(self) -> int:
        return max(self.stage_peaks_bytes)

    @property
    def step_time_s(self) -> float:
        return sum(self.parts_s.values())


class CostModel:
    def __init__(self, on: Profile | Topology, shape: ModelShape, rows: int, seq_len: int, copies: int = 1) -> None:
        """The solver's plans have `copies`, and widths by the ranks' speeds. A layout is predicted with its own."""
        self.topology = topology = on if isinstance(on, Topology) else Topology.of(on)
        self._lookup, self._hosts, self._shape = topology.costs, topology.hosts, shape
        self._rows, self._seq_len = rows, seq_len
        self._class = {block.name: name for name, blocks in shape.classes.items() for block in blocks}
        apart = len(topology.hosts) > 1 or topology.mean_copies > 1
        # Stages that are alike share theirs.
        self._costs = cache(lambda part, widths, n: BlockCosts(part, shape, rows, seq_len, widths, n > 1, apart))
        self._part, self.splits, self.copies = cache(topology.part), self._lookup.splits, copies
        self.blocks: BlockCosts = self._costs(topology, shares_by_speed(topology.speeds), copies)  # With no pipeline.

    def of_stage(self, ranks: range, layout: Layout | None = None) -> BlockCosts:
        widths = layout.widths if layout else shares_by_speed(self.topology.speeds)
        copies = min(layout.step.copies, self.topology.count(range(layout.world_size))) if layout else self.copies
        return self._costs(self._part(ranks), widths and widths[ranks.start : ranks.stop], copies)

    def parts(self, degrees: Iterable[int]) -> list[Part]:
        """All that a prediction can have."""
        parts: list[Part] = [("recompute",), ("zero",), ("optimizer",), ("bubble",), ("edges",), GRADIENT, PACKING]
        ways: list[tuple[str, SplitName]] = [(kind, "tp") for kind in UNIT_NAMES]
        ways += sorted({(self._shape.classes[name][0].kind, split) for name, split in self.splits})
        return [
            *parts,
            *dict.fromkeys(part for degree in degrees for way in ways for part in split_parts(*way, degree)),
        ]

    def swap_s(self, size_bytes: float) -> float:
        """For two ranks to send each other so much, between hosts if there are several."""
        ranks = min(sum(self._hosts) or 2, 2)
        return self._lookup.collective_s("send_recv", ranks, 1, size_bytes, min(len(self._hosts), 2))

    def _stage_groups(self, layout: Layout, ranks: range) -> tuple[dict[str, Groups], Passes]:
        """By block, as if the stage were the whole world."""
        blocks = layout.blocks_of(ranks[0])
        distinct = {layout.groups[block.name] for block in blocks}
        moved = {g: tuple(range(r.start - ranks[0], r.stop - ranks[0]) for r in g) for g in distinct}
        own = {block.name: moved[layout.groups[block.name]] for block in blocks}
        shares = layout.shares and layout.shares[ranks.start : ranks.stop]
        mixers = [own[block.name] for block in blocks if block.mixes_sequence] or [(range(len(ranks)),)]
        return own, self.of_stage(ranks).passes(mixers, layout.micro_batches, shares)

    def _stage_costs(self, layout: Layout, ranks: range) -> tuple[list[tuple[Block, BlockCost, int]], Passes]:
        """Each distinct block of a stage, with its count."""
        model, (own, passes) = self.of_stage(ranks, layout), self._stage_groups(layout, ranks)
        counts = Counter((self._class[name], groups, layout.options_of(name)) for name, groups in own.items())
        return [(self._shape.classes[key[0]][0], model.of(*key, passes), n) for key, n in counts.items()], passes

    def fastest_chunks(self, layout: Layout) -> dict[str, int]:
        """By block."""
        found: dict[str, int] = {}
        for ranks in layout.stages:
            model, (own, passes) = self.of_stage(ranks, layout), self._stage_groups(layout, ranks)
            found |= {
                n: model.with_fastest_chunks(n, groups, layout.options_of(n), passes).chunks
                for n, groups in own.items()
            }
        return found

    def pass_times_s(self, strategy: Strategy, stages: Groups) -> np.ndarray:
        """By stage and block: its time for all micro-batches there."""
        models = [(self.of_stage(ranks), len(ranks)) for ranks in stages]
        times_s = {(model, size): model.pass_times_s(strategy, size) for model, size in set(models)}
        return np.array([times_s[stage] for stage in models])

    def predict(self, layout: Layout) -> Prediction:
        stages = [self._predict_stage(layout, index) for index in range(len(layout.stages))]
        peaks = [peak for _, peak in stages]
        if len(stages) == 1:
            return Prediction(stages[0][0], peaks)
        # The slowest stage runs every micro-batch. Before and after that, one passes through each of the others.
        parts = min(self._rows, layout.micro_batches)
        crossing_bytes = self._lookup.token_bytes * self._shape.hidden * self._seq_len * self._rows / parts
        edges_s = []
        for earlier, later in pairwise(layout.stages):
            senders = min(self.topology.count(earlier), self.topology.count(later))
            hosts = spanned(self._hosts, (earlier[0], later[-1]))
            edges_s.append(self._lookup.collective_s("send_recv", 2, 1, crossing_bytes / senders, hosts))
        swaps_s = [parts * sum(edges_s[max(index - 1, 0) : index + 1]) for index in range(len(stages))]
        busy_s = [sum(s for part, s in parts_s.items() if part not in ONCE) for parts_s, _ in stages]
        slowest = int(np.argmax(np.add(busy_s, swaps_s)))
        last_done = max(
            (parts_s for parts_s, _ in stages[: slowest + 1]), key=lambda found: sum(found[p] for p in ONCE)
        )
        parts_s = stages[slowest][0] | {part: last_done[part] for part in ONCE}
        parts_s["bubble",] = (sum(busy_s) - busy_s[slowest]) / parts
        parts_s["edges",] = swaps_s[slowest] + sum(edges_s)
        if self._shape.tied and self._shape.blocks[0].params[0].trainable:
            groups = [*layout.groups["embed"], *layout.groups["head"]]
            shard_bytes = 4 * self._shape.vocabulary * self._shape.hidden / min(map(len, groups))
            parts_s[GRADIENT] += self.topology.replicas_s(
                "all_reduce", tuple(group[0] for group in groups), shard_bytes
            )
        return Prediction(parts_s, peaks)

    def _predict_stage(self, layout: Layout, index: int) -> tuple[dict[Part, float], int]:
        costs, passes = self._stage_costs(layout, layout.stages[index])
        waiting = in_flight(index, len(layout.stages), sum(count for _, count in passes)) - 1
        parts_s: dict[Part, float] = defaultdict(float)
        backlog_s, held, passing = np.zeros(2), np.zeros(()), dict[str, np.ndarray]()
        for block, cost, count in costs:
            for part, seconds in cost.parts_s.items():
                parts_s[part] += count * seconds
            backlog_s = backlog_s + count * cost.backlog_s
            held = held + count * (cost.held_bytes + waiting * cost.saved_bytes)
            passing[block.kind] = np.maximum(passing.get(block.kind, cost.passing_bytes), cost.passing_bytes)
            if block.kind == "head" and self._shape.tied and index:  # This stage has a copy of its own.
                elements = np.array([len(layout.units(block, r)) for r in layout.stages[index]]) * self._shape.hidden
                if self._shape.blocks[0].params[0].trainable:
                    held = held + whole_bytes(self._lookup.token_bytes) * elements
                    parts_s["optimizer",] += float(elements.max()) * self._lookup.element_s
                else:
                    held = held + self._lookup.token_bytes * elements
        parts_s[GRADIENT] += float(backlog_s.max())
        return dict(parts_s), int((held + sum(passing.values())).max())
