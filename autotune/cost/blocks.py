"""What one block costs in time and memory, on the ranks of one stage. See docs/architecture.md."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from autotune.cost.footprint import Elements, footprint
from autotune.cost.host import host_s, term_s
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import degree_groups, spanned
from trainer.families import first_projections
from trainer.layout.actions import block_tally
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.order import BUCKET_ELEMENTS, COMMIT_ELEMENTS, held_alike
from trainer.layout.ranges import Groups, pieces
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import zero_stage
from trainer.layout.splits import split_of
from trainer.layout.splits.base import Exchange, Members, Phase, members_of, recomputation, size_of
from trainer.layout.tokens import TokenShards, micro_batch_sizes, shard_tokens
from trainer.plan import BlockOptions, SplitName
from trainer.tables import Uncut

Part = tuple[str, ...]  # A cause of time, and what it is of. The trials correct each part by a factor.
GRADIENT: Part = ("gradient",)
PACKING: Part = ("packing",)  # The copies around ZeRO's collectives.
ONCE = GRADIENT, ("optimizer",)  # The parts that do not come with each micro-batch.
Passes = tuple[tuple[TokenShards, int], ...]  # Each cut with its number of micro-batches. The last ends the step.
# The actions of a block that are priced for each micro-batch.
PRICED = [
    ("forward", "run"),
    ("forward", "fetch"),
    ("backward", "fetch"),
    ("backward", "scatter"),
]
ZERO_COPIES = 2.0  # Packing, unpacking and fresh pages, in copies of the bytes of a gather or a scatter.
LEAST_LIGHT = 0.02  # The least share of a forward that light recomputation costs.
MOST_CHUNKS, LEAST_CHUNK = 16, 256  # Chunks with fewer of a rank's tokens were measured to gain nothing.
WORTH_CHUNKS = 0.01  # Twice the chunks must save this share of a block's time.


def split_parts(kind: str, split: SplitName, degree: int) -> tuple[Part, Part]:
    """Those of a block's compute, and of its exchanges."""
    own = () if split == "tp" else (split,)
    return ("compute", kind, str(degree), *own), ("tp", kind, *own)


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
    def __init__(
        self,
        topology: Topology,
        shape: ModelShape,
        rows: int,
        seq_len: int,
        widths: Shares = None,
        seconded: bool = False,
        several_hosts: bool = False,
    ) -> None:
        """If the state is `seconded`, it has a second copy, which is on another of the world's `several_hosts`."""
        self._widths, self._seconded, self._several_hosts = widths, seconded, several_hosts
        self._topology, self._lookup = topology, topology.costs
        self._hosts, self._speeds = topology.hosts, topology.speeds
        self._shape, self._rows, self._seq_len, self._layers = shape, rows, seq_len, len(shape.layers)
        self._class = {block.name: name for name, blocks in shape.classes.items() for block in blocks}
        # Identical blocks under identical groups are costed once.
        self._cost, self._weights = cache(self._block_cost), cache(self._weight_cost)
        self._sizes, self._passes_s = cache(self._pass_sizes), cache(self._slowest_s)
        self._group, self._neighbours = cache(self._group_s), cache(self._neighbour_s)
        self._saved, self._chunks = cache(self._activations), cache(self._fastest_chunks)

    def passes(self, attention: Iterable[Groups], micro_batches: int, shares: Shares = None) -> Passes:
        groups, shares = set(attention), shares or shares_by_speed(self._speeds)
        return tuple((shard_tokens(groups, rows, self._seq_len, shares), n) for rows, n in self._sizes(micro_batches))

    def _pass_sizes(self, micro_batches: int) -> list[tuple[int, int]]:
        """Rows, and the micro-batches that have so many. Of the copies of a folded stage, the busiest counts."""
        counts, copies = Counter[int](), self._topology.mean_copies
        for rows, count in micro_batch_sizes(self._rows, micro_batches):
            counts[math.ceil(rows / copies)] += count
        return list(counts.items())

    def _members(self, group: range) -> tuple[Members, tuple[float, ...]]:
        """How it is cut, and its ranks' speeds."""
        return members_of(group, self._widths), self._speeds[group.start : group.stop] if self._speeds else ()

    def of(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockCost:
        return self._cost(self._class[block], groups, options, passes)

    def with_fastest_chunks(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockOptions:
        """By the block's own passes, so that each block's can be chosen alone."""
        return options._replace(
            chunks=self._chunks(self._class[block], groups, options._replace(zero=0, chunks=1), passes)
        )

    def _fastest_chunks(self, name: str, groups: Groups, whole: BlockOptions, passes: Passes) -> int:
        def times_s(chunks: int) -> tuple[float, float]:
            """All of it, and the waits."""
            options = whole._replace(chunks=chunks)
            found_s = np.dot(
                [n for _, n in passes], [self._passes_s(name, groups, options, cut)[:-1] for cut, _ in passes]
            )
            return found_s.sum(), found_s[-2:].sum()

        block, chunks = self._block(name), 1
        if len(groups) == groups[-1].stop or not split_of(block, whole.split).takes_chunks(block):
            return chunks
        owned = max(len(span) for cut, _ in passes for span in cut.owned)
        best_s, waits_s = times_s(chunks)
        while chunks < MOST_CHUNKS and owned >= 2 * chunks * LEAST_CHUNK and waits_s > WORTH_CHUNKS * best_s:
            more_s, waits_s = times_s(2 * chunks)
            if more_s > (1 - WORTH_CHUNKS) * best_s:
                break
            chunks, best_s = 2 * chunks, more_s
        return chunks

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
        own = self._weights(name, groups, zero, options.split)
        compute, traffic = split_parts(block.kind, options.split, degree)
        running = options._replace(zero=0)
        used = self._weights("embed", groups, zero, "tp") if block.kind == "head" and self._shape.tied else own
        issued = (
            options if lookup.host_factor and zero == 3 and used.gather_s else running
        )  # ZeRO takes the host's time.
        micro_batches, layer = sum(count for _, count in passes), block.layer is not None
        tally = block_tally(block.kind, zero, bool(self._shape.balanced_experts), micro_batches)
        forwards, gathers, regathers, scatters = (tally[action] / micro_batches for action in PRICED)
        copy_s = ZERO_COPIES * lookup.copied_byte_s * 4 * used.elements.gathered.max()
        packed = gathers + regathers + (scatters if used is own and own.elements.held.any() else 0)
        parts_s: dict[Part, float] = defaultdict(float)
        for cut, count in passes:
            forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s = self._passes_s(
                name, groups, issued, cut
            )
            parts_s[compute] += count * (forwards * forward_s + backward_s)
            parts_s["recompute",] += count * again_s
            parts_s[traffic] += count * (forwards * tp_forward_s + tp_backward_s)
            before_s, after_s = self._neighbours(name, cut)
            if zero == 3:
                backward_traffic_s = scatters * own.scatter_s + regathers * own.gather_s
                parts_s["zero",] += count * gathers * lookup.exposed_s(used.gather_s, before_s)
                parts_s["zero",] += count * lookup.exposed_s(backward_traffic_s, after_s)
                parts_s[PACKING] += count * copy_s * packed
                idle_s -= min(backward_traffic_s, after_s)
        if zero == 1 and used is own:
            parts_s["zero",] += tally["forward", "fetch"] * lookup.exposed_s(own.gather_s, before_s)
            parts_s[PACKING] += 3 * copy_s
        elements = own.elements
        updated = elements.whole + elements.owned + elements.seconded
        parts_s["optimizer",] = (updated / (self._speeds or 1)).max() * lookup.element_s
        parts_s[GRADIENT] = 2 * lookup.copied_byte_s * 4 * elements.staged.max()
        if sent_bytes := 4 * elements.seconded.max():  # After the backward, so nothing hides it.
            parts_s[GRADIENT] += lookup.collective_s("send_recv", 2, 1, sent_bytes, 1 + self._several_hosts)
        if block.kind == "embed":
            parts_s[GRADIENT] += self._topology.replicas_s(
                "all_reduce", tuple(range(groups[-1].stop)), 8 * COMMIT_ELEMENTS
            )

        # Nothing follows the embedding's sum, and little the first layer's. No sum runs beside the last layer.
        sums_s = own.sum_s + (tally["backward", "scatter"] * own.scatter_s if zero == 1 else 0)
        last = {"embed": 1.0, "attn": 1 / self._layers, "mlp": 0.5 / self._layers, "head": 0.0}[block.kind]
        hiding_s = idle_s * (1 - 1 / self._layers) if layer else 0.0
        backlog_s = sums_s - lookup.overlap * np.array([sums_s * (1 - last), hiding_s])

        activations = np.max([self._saved(name, groups, running._replace(chunks=1), cut) for cut, _ in passes], 0)
        if options.chunks > 1 and layer and not (block.projected or split_of(block, options.split).local):
            # Autograd holds the gradients of a stock module's matrices from its last chunk's backward to its first's.
            stock = (p for p in block.matrices if p.trainable and not (block.experts and block.is_routed(p)))
            activations[1] += lookup.token_bytes * sum(p.elements(p.whole) for p in stock) / min(map(len, groups))
        tied = None if used is own else used.elements
        memory = footprint(block.kind, zero, elements, tied, activations, micro_batches > 1, lookup.token_bytes)
        return BlockCost(
            {part: float(seconds) for part, seconds in parts_s.items()}, backlog_s, *memory, activations[0]
        )

    def _slowest_s(self, name: str, groups: Groups, options: BlockOptions, cut: TokenShards) -> tuple[float, ...]:
        distinct = {(*self._members(group), spanned(self._hosts, group), tuple(cut.counts(group))) for group in groups}
        return max((self._group(name, options, *each) for each in distinct), key=lambda times: sum(times[:-1]))

    def _group_s(
        self,
        name: str,
        options: BlockOptions,
        members: Members,
        speeds: tuple[float, ...],
        hosts: int,
        counts: tuple[int, ...],
    ) -> tuple[float, ...]:
        """Forward, backward and recomputation; what exchanges add to each phase; the backward's idle link time."""
        lookup, block, size, tokens = self._lookup, self._block(name), len(counts), sum(counts)
        options = options.in_group_of(size)
        split = split_of(block, options.split)
        options = split.fitted(block, options, list(counts), self._seq_len)
        widths = list(map(len, split.units(block, members)))
        shards = set(zip(widths, speeds or [1.0] * size, strict=True))
        slowest_s = np.max([lookup.shard_s(name, size, n, tokens, options.split) / speed for n, speed in shards], 0)
        if repeats := split.repeats(self._shape, block, options, list(counts)):
            slowest_s += repeats * self._call_s(name, options.split, size, max(widths)) / min(speeds, default=1)
        forward_s, backward_s = slowest_s
        inputs_s, output_s, inner_s = (forward_s * share for share in self._shares(block))
        phases: tuple[Phase, ...] = "forward", "backward"
        exchanges = [split.exchanges(self._shape, block, phase, options, list(counts)) for phase in phases]
        launches_s = lookup.host_factor * host_s(block, options, size)

        def traffic_s(listed: list[Exchange]) -> np.ndarray:
            """All of it, and what is exposed."""
            total_s = np.zeros(2)
            for each, count in Counter(listed).items():
                time_s = lookup.collective_s(each.op, size, 1, each.elements * lookup.token_bytes, hosts)
                beside_s = each.beside_inputs * inputs_s + each.beside_output * output_s + each.beside_inner * inner_s
                # When the host has waited, the device has no work queued until the forward's kernels are launched.
                idle_s = lookup.host_factor * term_s("experts") / 3 if each.read else 0
                total_s += count * time_s, count * (lookup.exposed_s(time_s, beside_s) + idle_s)
            return total_s

        (_, tp_forward_s), (backward_traffic_s, tp_backward_s) = map(traffic_s, exchanges)
        again_s = forward_s - (0 if block.experts else output_s) if options.recompute else 0.0
        if recomputation(block, options) == "light":  # What it drops is made again by kernels that wait for memory.
            ways = options._replace(recompute=False), options
            kept, light = (lookup.shard_bytes(name, way, size, max(widths), tokens)[0] for way in ways)
            again_s = min(max((kept - light) * lookup.copied_byte_s, LEAST_LIGHT * forward_s), again_s)
        if block.layer is not None and tokens:  # The device cannot be faster than the host's launches.
            waiting_s = max(launches_s - forward_s - backward_s - again_s - tp_forward_s - tp_backward_s, 0)
            forward_s, backward_s = forward_s + waiting_s / 3, backward_s + 2 * waiting_s / 3
        idle_s = backward_s + again_s + tp_backward_s - backward_traffic_s
        return forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s

    def _call_s(self, name: str, split: SplitName, size: int, width: int) -> np.ndarray:
        """What one more call of a shard adds to each phase, for the same tokens.

        It is two calls of one sequence, less one call of two. At least, a call reads the weights in each phase, and
        reads and writes their fp32 gradient.
        """
        lookup, block = self._lookup, self._block(name)
        matrices = (self._block("embed") if block.kind == "head" and self._shape.tied else block).matrices
        weights = sum(param.elements(param.whole) for param in matrices) / size
        one_s, two_s = (lookup.shard_s(name, size, width, rows * self._seq_len, split) for rows in (1, 2))
        return np.maximum(
            2 * one_s - two_s, weights * lookup.copied_byte_s / 2 * (lookup.token_bytes + np.array([0, 8]))
        )

    def _shares(self, block: Block) -> tuple[float, float, float]:
        """Of a forward's arithmetic: that of the projections of its input, of its output's, and of the mixing."""
        if block.layer is None or block.table is None or isinstance(block.table, Uncut):
            return float(block.kind == "head"), 0.0, float(block.kind == "embed")
        used = {p.name: p.elements(p.whole) * block.share_used(p) for p in block.matrices}
        output, *inputs = used.values()
        reach = self._seq_len * self._lookup.attended_share
        scores = (block.state_size or reach) * output / self._shape.hidden if block.mixes_sequence else 0
        total = output + sum(inputs) + scores
        if block.projected:  # Latent attention's second projections run beside nothing.
            first = [f".{path}." for path in first_projections(block.table)]
            inputs = [size for name, size in used.items() if any(path in name for path in first)]
        return sum(inputs) / total, output / total, scores / total

    def _neighbour_s(self, name: str, cut: TokenShards) -> tuple[float, float]:
        """The forward before this block's and the backward after it, which hardly depend on their own degree."""
        if (block := self._block(name)).kind == "embed":
            return 0.0, 0.0
        blocks = self._shape.layer_blocks
        first = self._shape.layers[0][-1] if block.layer is None else blocks[0]
        other = self._block(next((b for b in (first, *blocks) if b.kind != block.kind), first).name)
        alone = degree_groups((len(cut.owned),), 1)
        forward_s, backward_s = self._lookup.shard_s(other.name, 1, other.units, max(len(cut.span(g)) for g in alone))
        return forward_s, backward_s

    def _activations(self, name: str, groups: Groups, options: BlockOptions, cut: TokenShards) -> np.ndarray:
        @cache
        def by_member(members: Members, tokens: int) -> list[np.ndarray]:
            own = options.in_group_of(size := size_of(members))
            widths = list(map(len, split_of(block, own.split).units(block, members)))
            found = {width: self._lookup.shard_bytes(name, own, size, width, tokens) for width in set(widths)}
            return [found[width] for width in widths]

        block = self._block(name)
        found = (by_member(members_of(group, self._widths), len(cut.span(group))) for group in groups)
        return np.transpose([each for own in found for each in own])

    def _weight_cost(self, name: str, groups: Groups, zero: int, way: SplitName) -> _Weights:
        lookup, block, world = self._lookup, self._block(name), groups[-1].stop
        split = split_of(block, way)
        by_holders: dict[tuple[tuple[int, ...], bool, bool], np.ndarray] = defaultdict(lambda: np.zeros(2))
        times, elements = np.zeros((3, world)), Elements(*np.zeros((10, world)))
        count_of, time_s = self._topology.count, self._topology.replicas_s
        for param in split.params(block):
            copies = math.ceil(split.copies(block, param, groups) * self._topology.mean_copies)
            found, cut = (
                pieces(split.holdings(block, param, groups, self._widths)),
                bool(zero_stage(param, copies, zero)),
            )
            alike = held_alike(found)
            for span, holders in found:
                owned = len(span) / count_of(holders)
                if way != "tp" and block.is_routed(param):
                    owned = math.ceil(owned)  # ZeRO shares out whole experts, and the fullest owner counts.
                by_holders[holders, cut, param.trainable] += param.elements(span), owned * param.elements(range(1))
                summed = count_of(holders) > 1 and param.trainable and not cut
                elements.staged[list(holders)] += param.elements(span) if summed and holders not in alike else 0
        for (holders, cut, trained), (count, share) in by_holders.items():
            ranks, padded = list(holders), share * count_of(holders)
            # Its partner is taken to be a rank like it, so it keeps as much for another as it sends.
            if self._seconded and (cut or self._exposed(holders)):
                (elements.seconded if trained else elements.frozen_seconded)[ranks] += share
            if cut:
                elements.padding[ranks] += padded - count if lookup.token_bytes < 4 else 0  # bf16 is a GPU's.
                times[2, ranks] += time_s("all_gather", holders, lookup.token_bytes * padded)
            if cut and trained:
                elements.held[ranks] += count
                elements.owned[ranks] += share
                times[1, ranks] += time_s("reduce_scatter", holders, 4 * padded)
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

    def _exposed(self, holders: tuple[int, ...]) -> bool:
        """Whether one loss could take them all."""
        if not self._several_hosts:
            return len(holders) == 1
        return self._topology.count(holders) == len(holders) and spanned(self._hosts, holders) == 1
