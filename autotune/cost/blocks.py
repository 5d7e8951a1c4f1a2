"""What one block costs in time and memory, on the ranks of one stage. See docs/cost-model.md."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from autotune.cost.footprint import Elements, footprint
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import degree_groups, spanned
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.order import BUCKET_ELEMENTS, COMMIT_ELEMENTS, held_alike
from trainer.layout.ranges import Groups, pieces
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import zero_stage
from trainer.layout.splits import Phase, recomputation, split_of
from trainer.layout.tokens import TokenCut, cut_tokens, micro_batch_sizes
from trainer.plan import BlockOptions
from trainer.tables import Uncut

Part = tuple[str, ...]  # A cause of time, and what it is of. The trials correct each part by a factor.
GRADIENT: Part = ("gradient",)
ONCE = GRADIENT, ("optimizer",)  # The parts that do not come with each micro-batch.
Passes = tuple[tuple[TokenCut, int], ...]  # Each cut with its number of micro-batches. The last ends the step.
ZERO_COPIES = 2.0  # Packing, unpacking and fresh pages, in copies of the bytes of a gather or a scatter.
LEAST_LIGHT = 0.02  # The least share of a forward that light recomputation costs.


@dataclass(frozen=True)
class BlockCost:
    parts_s: dict[Part, float]
    # Its terms of the time that the gradient sums add: if they keep up with the backward, and if they fall behind.
    backlog_s: np.ndarray
    held_bytes: np.ndarray
    passing_bytes: np.ndarray
    saved_bytes: np.ndarray  # For each more micro-batch that waits for its backward.


@dataclass(frozen=True)
class _Weights:
    """One block's parameters, and the busiest rank's time for each collective on them."""

    elements: Elements
    sum_s: float
    scatter_s: float
    gather_s: float


class BlockCosts:
    def __init__(self, topology: Topology, shape: ModelShape, rows: int, seq_len: int) -> None:
        self._topology, self._lookup = topology, topology.costs
        self._hosts, self._speeds = topology.hosts, topology.speeds
        self._shape, self._rows, self._seq_len, self._layers = shape, rows, seq_len, len(shape.layers)
        self._class = {block.name: name for name, blocks in shape.classes.items() for block in blocks}
        # Identical blocks under identical groups are costed once.
        self._cost, self._weights = cache(self._block_cost), cache(self._weight_cost)
        self._sizes = cache(self._pass_sizes)

    def passes(self, attention: Iterable[Groups], micro_batches: int, shares: Shares = None) -> Passes:
        groups = set(attention)
        shares = shares or shares_by_speed(groups, self._speeds)
        return tuple((cut_tokens(groups, rows, self._seq_len, shares), n) for rows, n in self._sizes(micro_batches))

    def _pass_sizes(self, micro_batches: int) -> list[tuple[int, int]]:
        """Rows, and the micro-batches that have so many. Of the copies of a folded stage, the busiest counts."""
        counts, copies = Counter[int](), self._topology.mean_copies
        for rows, count in micro_batch_sizes(self._rows, micro_batches):
            counts[math.ceil(rows / copies)] += count
        return list(counts.items())

    def _speed(self, group: range) -> float:
        return min(self._speeds[group.start : group.stop]) if self._speeds else 1.0

    def of(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockCost:
        return self._cost(self._class[block], groups, options, passes)

    def pass_times_s(self, strategy: Strategy, ranks: int) -> list[float]:
        """By block, without ZeRO's traffic."""
        hosts = self._hosts or (ranks,)
        ways = [(self._class[name], block) for name, block in strategy.blocks.items()]
        attention = {degree_groups(hosts, own.tp) for name, own in set(ways) if self._block(name).mixes_sequence}
        passes, times_s = self.passes(attention, strategy.step.micro_batches), {}
        for name, block in set(ways):
            cost = self._cost(name, degree_groups(hosts, block.tp), block.options._replace(zero=0), passes)
            times_s[name, block] = sum(seconds for part, seconds in cost.parts_s.items() if part not in ONCE)
        return [times_s[way] for way in ways]

    def _block(self, name: str) -> Block:
        """The first that is identical to this one."""
        return self._shape.classes[self._class[name]][0]

    def _block_cost(self, name: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockCost:
        lookup, block, degree, zero = self._lookup, self._block(name), max(map(len, groups)), options.zero
        own = self._weights(name, groups, zero)
        used = self._weights("embed", groups, zero) if block.kind == "head" and self._shape.tied else own
        micro_batches, layer = sum(count for _, count in passes), block.layer is not None
        # With an auxiliary loss, all passes but one have a second forward, with no head.
        forwards = 2 - 1 / micro_batches if self._shape.balanced_experts and block.kind != "head" else 1
        copy_s = ZERO_COPIES * lookup.copied_byte_s * 4 * used.elements.gathered.max()
        scatters = used is own and own.elements.held.any()
        parts_s: dict[Part, float] = defaultdict(float)
        for cut, count in passes:
            distinct = {
                (self._speed(group), spanned(self._hosts, group), *cut.counts(group)): group for group in groups
            }.values()
            forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s = max(
                (self._group_s(block, group, options, cut) for group in distinct), key=lambda times: sum(times[:-1])
            )
            parts_s["compute", block.kind, str(degree)] += count * (forwards * forward_s + backward_s)
            parts_s["recompute",] += count * again_s
            parts_s["tp", block.kind] += count * (forwards * tp_forward_s + tp_backward_s)
            before_s, after_s = self._neighbour_s(block, cut)
            if zero == 3:
                gather_s, backward_traffic_s = used.gather_s, own.scatter_s + (own.gather_s if layer else 0)
                parts_s["zero",] += count * forwards * (lookup.exposed_s(gather_s, before_s) + copy_s)
                parts_s["zero",] += count * lookup.exposed_s(backward_traffic_s, after_s)
                parts_s["zero",] += count * copy_s * [layer, scatters].count(True)
                idle_s -= min(backward_traffic_s, after_s)
        if zero == 1 and used is own:
            parts_s["zero",] += lookup.exposed_s(own.gather_s, before_s) + 3 * copy_s
        elements = own.elements
        parts_s["optimizer",] = ((elements.whole + elements.owned) / (self._speeds or 1)).max() * lookup.element_s
        parts_s[GRADIENT] = 2 * lookup.copied_byte_s * 4 * elements.staged.max()
        if block.kind == "embed":
            parts_s[GRADIENT] += self._topology.replicas_s(
                "all_reduce", tuple(range(groups[-1].stop)), 8 * COMMIT_ELEMENTS
            )

        # Nothing follows the embedding's sum, and little the first layer's. No sum runs beside the last layer.
        sums_s = own.sum_s + (own.scatter_s if zero == 1 else 0)
        last = {"embed": 1.0, "attn": 1 / self._layers, "mlp": 0.5 / self._layers, "head": 0.0}[block.kind]
        hiding_s = idle_s * (1 - 1 / self._layers) if layer else 0.0
        backlog_s = sums_s - lookup.overlap * np.array([sums_s * (1 - last), hiding_s])

        activations = np.max([self._activations(block, groups, options, cut) for cut, _ in passes], 0)
        tied = None if used is own else used.elements
        memory = footprint(block.kind, zero, elements, tied, activations, micro_batches > 1, lookup.token_bytes)
        return BlockCost(
            {part: float(seconds) for part, seconds in parts_s.items()}, backlog_s, *memory, activations[0]
        )

    def _group_s(self, block: Block, group: range, options: BlockOptions, cut: TokenCut) -> tuple[float, ...]:
        """Forward, backward and recomputation; what exchanges add to each phase; the backward's idle link time."""
        lookup, split, size, tokens = self._lookup, split_of(block), len(group), len(cut.span(group))
        widths, hosts = set(map(len, split.units(block, size))), spanned(self._hosts, group)
        slowest_s = np.max([lookup.shard_s(block.name, size, width, tokens) for width in widths], 0)
        forward_s, backward_s = slowest_s / self._speed(group)
        inputs_s, output_s = (forward_s * share for share in self._projection_shares(block))

        def traffic_s(phase: Phase) -> np.ndarray:
            """All of it, and what is exposed."""
            total_s = np.zeros(2)
            for each, count in Counter(split.exchanges(self._shape, block, phase, options, cut.counts(group))).items():
                time_s = lookup.collective_s(each.op, size, 1, each.elements * lookup.token_bytes, hosts)
                beside_s = each.beside_inputs * inputs_s + each.beside_output * output_s
                total_s += count * time_s, count * lookup.exposed_s(time_s, beside_s)
            return total_s

        (_, tp_forward_s), (backward_traffic_s, tp_backward_s) = traffic_s("forward"), traffic_s("backward")
        again_s = forward_s - output_s if options.recompute else 0.0
        if (
            recomputation(block, options) == "light"
        ):  # What it drops is made again by kernels that only wait for memory.
            ways = options._replace(recompute=False), options
            kept, light = (lookup.shard_bytes(block.name, way, size, max(widths), tokens)[0] for way in ways)
            again_s = min(max((kept - light) * lookup.copied_byte_s, LEAST_LIGHT * forward_s), again_s)
        if block.layer is not None and tokens:  # The host launches the exchanges too, so they wait with the rest.
            waiting_s = max(lookup.launch_s - forward_s - backward_s - tp_forward_s - tp_backward_s, 0)
            forward_s, backward_s = forward_s + waiting_s / 3, backward_s + 2 * waiting_s / 3
            again_s += waiting_s / 3 if options.recompute else 0
        idle_s = backward_s + again_s + tp_backward_s - backward_traffic_s
        return forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s

    def _projection_shares(self, block: Block) -> tuple[float, float]:
        """Of a forward's arithmetic: the input projections', and the output projection's."""
        if block.layer is None or isinstance(block.table, Uncut):
            return 0.0, 0.0
        output, *inputs = (p.elements(p.whole) * block.share_used(p) for p in block.matrices)
        scores = (block.state_size or self._seq_len) * output / self._shape.hidden if block.mixes_sequence else 0
        total = output + sum(inputs) + scores
        return sum(inputs) / total, output / total

    def _neighbour_s(self, block: Block, cut: TokenCut) -> tuple[float, float]:
        """The forward before this block's and the backward after it, which hardly depend on their own degree."""
        if block.kind == "embed":
            return 0.0, 0.0
        blocks = self._shape.layer_blocks
        first = self._shape.layers[0][-1] if block.layer is None else blocks[0]
        other = self._block(next((b for b in (first, *blocks) if b.kind != block.kind), first).name)
        alone = degree_groups((len(cut.owned),), 1)
        forward_s, backward_s = self._lookup.shard_s(other.name, 1, other.units, max(len(cut.span(g)) for g in alone))
        return forward_s, backward_s

    def _activations(self, block: Block, groups: Groups, options: BlockOptions, cut: TokenCut) -> np.ndarray:
        return np.transpose(
            [
                self._lookup.shard_bytes(block.name, options, len(group), len(units), len(cut.span(group)))
                for group in groups
                for units in split_of(block).units(block, len(group))
            ]
        )

    def _weight_cost(self, name: str, groups: Groups, zero: int) -> _Weights:
        lookup, block, world = self._lookup, self._block(name), groups[-1].stop
        by_holders: dict[tuple[tuple[int, ...], bool, bool], int] = defaultdict(int)
        times, elements = np.zeros((3, world)), Elements(*np.zeros((7, world)))
        count_of, time_s = self._topology.count, self._topology.replicas_s
        replicas = groups * 2 if self._topology.mean_copies > 1 else groups  # Only whether there are several matters.
        for param in block.params:
            found, cut = pieces(split_of(block).holdings(block, param, groups)), bool(zero_stage(param, replicas, zero))
            alike = held_alike(found)
            for span, holders in found:
                by_holders[holders, cut, param.trainable] += param.elements(span)
                summed = count_of(holders) > 1 and param.trainable and not cut
                elements.staged[list(holders)] += param.elements(span) if summed and holders not in alike else 0
        for (holders, cut, trained), count in by_holders.items():
            ranks, share = list(holders), count / count_of(holders)
            if cut:
                times[2, ranks] += time_s("all_gather", holders, lookup.token_bytes * count)
            if cut and trained:
                elements.held[ranks] += count
                elements.owned[ranks] += share
                times[1, ranks] += time_s("reduce_scatter", holders, 4 * count)
            elif cut:
                elements.frozen_gathered[ranks] += count
                elements.frozen_sent[ranks] += share
                elements.frozen[ranks] += share
            elif trained:
                elements.whole[ranks] += count
                bucket = max(count, BUCKET_ELEMENTS)  # Small pieces share a bucket, and its latency.
                times[0, ranks] += time_s("all_reduce", holders, 4 * bucket) * count / bucket
            else:
                elements.frozen[ranks] += count
        return _Weights(elements, *times.max(1))
