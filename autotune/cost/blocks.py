"""What one block costs in time and memory, on the ranks of one stage. See docs/architecture.md."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from autotune.cost.documents import fetch_s, fetched_bytes
from autotune.cost.footprint import HOST, Elements, footprint
from autotune.cost.groups import GroupLoad, group_costs
from autotune.cost.topology import Topology
from autotune.strategy import Strategy
from profiles.degrees import degree_groups, spanned
from trainer.layout.actions import block_tally
from trainer.layout.balance import Shares, shares_by_speed
from trainer.layout.order import BUCKET_ELEMENTS, COMMIT_ELEMENTS, held_alike
from trainer.layout.ranges import Groups, pieces
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import zero_stage
from trainer.layout.splits import split_of
from trainer.layout.splits.base import Members, members_of, size_of
from trainer.layout.state import ElementBytes
from trainer.layout.tokens import TokenShards, micro_batch_sizes, shard_tokens
from trainer.plan import BlockOptions, SplitName

Part = tuple[str, ...]  # A cause of time, and what it is of. The trials correct each part by a factor.
GRADIENT: Part = ("gradient",)
OFFLOAD: Part = ("offload",)
PACKING: Part = ("packing",)  # The copies around ZeRO's collectives.
ONCE = GRADIENT, ("optimizer",)  # The parts that do not come with each micro-batch.
Passes = tuple[tuple[TokenShards, int], ...]  # It counts the micro-batches of each size. The last ends the step.
Priced = tuple[str, Groups, BlockOptions, Passes]  # A block's name and these decide its cost.
# The actions of a block that are priced for each micro-batch.
PRICED = [
    ("forward", "run"),
    ("forward", "fetch"),
    ("backward", "fetch"),
    ("backward", "scatter"),
]
ZERO_COPIES = 2.0  # On a CPU, packing, unpacking and fresh pages cost so many copies of a gather or a scatter.
MOST_CHUNKS, LEAST_CHUNK = 16, 256  # Chunks with fewer of a rank's tokens were measured to gain nothing.
WORTH_CHUNKS = 0.01  # Twice the chunks must save this share of a block's time.


@dataclass(frozen=True)
class BlockCost:
    parts_s: dict[Part, float]
    # These are its terms of the time that the gradient sums add: if they keep up, and if they fall behind.
    backlog_s: np.ndarray
    works_s: np.ndarray  # This divides the time that comes with the micro-batches by the schedule's kinds of work.
    opening_s: float  # Its neighbours hide so much of its transfers. The block that opens a pass has none.


class BlockBytes(NamedTuple):
    """Each is by moment and rank. See footprint.py."""

    held: np.ndarray
    passing: np.ndarray
    saved: np.ndarray  # Each further micro-batch that waits for its backward adds these,
    deferred: np.ndarray  # and each that waits for its weights' pass adds these.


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
        on: Topology,
        shape: ModelShape,
        rows: int,
        seq_len: int,
        widths: Shares,
        replicated: bool,
        apart: bool,
        state_shares: Shares = None,
    ) -> None:
        """If the state is `replicated`, each piece has a replica. That is on another host if the ranks are `apart`."""
        self._widths, self._replicated, self._apart = widths, replicated, apart
        self._state_shares = np.array(state_shares or ())
        self._topology, self._lookup, self._hosts, self._speeds = on, on.costs, on.hosts, on.speeds
        self._shape, self._rows, self._seq_len, self._layers = shape, rows, seq_len, len(shape.layers)
        self._class, in_groups = shape.class_of, group_costs(on.costs, shape, seq_len)
        self._group, self._deferred_share = in_groups.times_s, in_groups.deferred_share
        # Identical blocks under identical groups are costed once.
        self._cost, self._bytes = cache(self._block_cost), cache(self._block_bytes)
        self._weights, self._own_and_used = cache(self._weight_cost), cache(self._weights_of)
        self._passes, self._passes_s = cache(self._token_shards), cache(self._slowest_s)
        self.with_fastest_chunks = cache(self._with_fastest_chunks)
        self._neighbours, self._distinct = cache(self._neighbour_s), cache(self._distinct_groups)
        self._saved, self._chunks = cache(self._activations), cache(self._fastest_chunks)

    def passes(self, attention: Iterable[Groups], micro_batches: int, shares: Shares = None) -> Passes:
        return self._passes(frozenset(attention), micro_batches, shares or shares_by_speed(self._speeds))

    def _token_shards(self, attention: frozenset[Groups], micro_batches: int, shares: Shares) -> Passes:
        """Of the replicas that a stage stands for when it is reduced by symmetry, the busiest counts."""
        if load := self._lookup.documents:  # They are spread as evenly as single tokens would be.
            tokens = self._rows * self._seq_len * load.filled / micro_batches / self._topology.mean_multiplicity
            return ((shard_tokens(attention, math.ceil(tokens), 1, shares), micro_batches),)
        counts = Counter[int]()
        for rows, count in micro_batch_sizes(self._rows, micro_batches):
            counts[math.ceil(rows / self._topology.mean_multiplicity)] += count
        return tuple((shard_tokens(attention, rows, self._seq_len, shares), n) for rows, n in counts.items())

    def of(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockCost:
        return self._cost(self._class[block], groups, options, passes)

    def bytes_of(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockBytes:
        return self._bytes(self._class[block], groups, options, passes)

    def _with_fastest_chunks(self, block: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockOptions:
        """Judges by the block's own passes, so that each block's chunks can be chosen alone."""
        whole = options._replace(zero=0, chunks=1, offload=())
        return options._replace(chunks=self._chunks(self._class[block], groups, whole, passes))

    def _fastest_chunks(self, name: str, groups: Groups, whole: BlockOptions, passes: Passes) -> int:
        """It ignores that hidden traffic leaves the links less idle time for the gradient sums."""

        def times_s(chunks: int) -> tuple[float, float]:
            """Returns the whole time, and the part of it that waits for exchanges."""
            found_s = [self._passes_s(name, groups, whole._replace(chunks=chunks), tokens)[:-1] for tokens, _ in passes]
            total_s = np.dot([n for _, n in passes], found_s)
            return total_s.sum(), total_s[-2:].sum()

        block, chunks = self._block(name), 1
        if len(groups) == groups[-1].stop or not split_of(block, whole.split).takes_chunks(block):
            return chunks
        owned = max(len(span) for shards, _ in passes for span in shards.owned)
        best_s, waits_s = times_s(chunks)
        while chunks < MOST_CHUNKS and owned >= 2 * chunks * LEAST_CHUNK and waits_s > WORTH_CHUNKS * best_s:
            more_s, waits_s = times_s(2 * chunks)
            if more_s > (1 - WORTH_CHUNKS) * best_s:
                break
            chunks, best_s = 2 * chunks, more_s
        return chunks

    def pass_times_s(self, strategy: Strategy, ranks: int) -> list[float]:
        """Returns each block's time for all micro-batches, without ZeRO's traffic."""
        hosts = self._hosts or (ranks,)
        chosen = [(self._class[name], block) for name, block in strategy.blocks.items()]
        attention = {degree_groups(hosts, own.tp) for name, own in set(chosen) if self._block(name).mixes_sequence}
        passes, times_s = self.passes(attention, strategy.step.micro_batches), {}
        for name, block in set(chosen):
            cost = self._cost(name, degree_groups(hosts, block.tp), block.options._replace(zero=0, offload=()), passes)
            times_s[name, block] = sum(seconds for part, seconds in cost.parts_s.items() if part not in ONCE)
        return [times_s[each] for each in chosen]

    def _block(self, name: str) -> Block:
        """Returns the first block that is identical to this one."""
        return self._shape.classes[self._class[name]][0]

    def _weights_of(self, name: str, groups: Groups, options: BlockOptions) -> tuple[_Weights, _Weights]:
        """Returns the block's own weights, and those that it uses. A tied head uses the embedding's."""
        state = BlockOptions(
            zero=options.zero, offload=tuple(kind for kind in options.offload if kind != "activations")
        )
        own, tied = self._weights(name, groups, state, options.split), self._shape.tied and name == "head"
        return own, self._weights("embed", groups, state, "tp") if tied else own

    def _block_cost(self, name: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockCost:
        lookup, block, degree, zero = self._lookup, self._block(name), max(map(len, groups)), options.zero_stage
        own, used = self._own_and_used(name, groups, options)
        split = () if options.split == "tp" else (options.split,)
        compute, traffic = ("compute", block.kind, str(degree), *split), ("tp", block.kind, *split)
        running = options._replace(zero=0, offload=())
        moves = zero > 1 and used.elements.gathered.any()
        issued = running._replace(zero=3) if lookup.host_factor and moves else running  # ZeRO busies the host.
        micro_batches, layer = sum(count for _, count in passes), block.layer is not None
        tally = block_tally(block.kind, zero, bool(self._shape.balanced_experts), micro_batches)
        forwards, gathers, regathers, scatters = (tally[action] / micro_batches for action in PRICED)
        copy_s = (1 if lookup.host_factor else ZERO_COPIES) * lookup.copied_byte_s * used.elements.gathered.max()
        packed = lookup.token_bytes * (gathers + regathers) + 4 * scatters * (used is own and own.elements.held.any())
        parts_s: dict[Part, float] = defaultdict(float)
        forwards_s = backwards_s = opening_s = 0.0
        for shards, count in passes:
            times_s = self._passes_s(name, groups, issued, shards)
            forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s = times_s
            parts_s[compute] += count * (forwards * forward_s + backward_s)
            forwards_s += count * forwards * (forward_s + tp_forward_s)
            backwards_s += count * backward_s
            parts_s["recompute",] += count * again_s
            parts_s[traffic] += count * (forwards * tp_forward_s + tp_backward_s)
            tokens = shards.owned[-1].stop / len(groups)
            parts_s[traffic] += count * fetch_s(self._topology, block, groups, options, tokens, forward_s + backward_s)
            before_s, after_s = self._neighbours(name, shards)
            transfers: list[tuple[Part, Callable[[float, float], float], float, float, float]] = []
            if options.state_on_host:
                uploaded = lookup.token_bytes * (used.elements.owned + used.elements.frozen_sent).max()
                copied = regathers * uploaded + scatters * 4 * own.elements.owned.max()
                transfers.append((OFFLOAD, lookup.offloading_s, gathers, uploaded, copied))
            if "activations" in options.offload:
                saved = self._saved(name, groups, running._replace(chunks=1), shards)[0].max()
                transfers.append((OFFLOAD, lookup.offloading_s, 1, saved, saved))
            if zero > 1:
                backward_traffic_s = scatters * own.scatter_s + regathers * own.gather_s
                transfers.append((("zero",), lookup.exposed_s, gathers, used.gather_s, backward_traffic_s))
                parts_s[PACKING] += count * copy_s * packed
                idle_s -= min(backward_traffic_s, after_s)
            for part, exposed_s, times, early, late in transfers:
                parts_s[part] += count * (beside_s := times * exposed_s(early, before_s) + exposed_s(late, after_s))
                opening_s += count * (times * exposed_s(early, 0) + exposed_s(late, 0) - beside_s)
        if zero == 1 and used is own:
            parts_s["zero",] += tally["forward", "fetch"] * lookup.exposed_s(own.gather_s, before_s)
            parts_s[PACKING] += (2 * lookup.token_bytes + 4) * copy_s
        elements = own.elements
        owned = elements.owned + elements.replicated
        updated = elements.whole + owned * (not options.state_on_host)
        parts_s["optimizer",] = (updated / (self._speeds or 1)).max() * lookup.element_s
        parts_s["optimizer",] += options.state_on_host * owned.max() * lookup.offload.element_s
        parts_s[GRADIENT] = 2 * lookup.copied_byte_s * 4 * elements.staged.max()
        if sent_bytes := 4 * elements.replicated.max():  # It is sent after the backward, so nothing hides it.
            parts_s[GRADIENT] += lookup.collective_s("send_recv", 2, 1, sent_bytes, 1 + self._apart)
        if block.kind == "embed":
            world = tuple(range(groups[-1].stop))
            parts_s[GRADIENT] += self._topology.replicas_s("all_reduce", world, 8 * COMMIT_ELEMENTS)

        # Nothing follows the embedding's sum, and little the first layer's. No sum runs beside the last layer.
        sums_s = own.sum_s + (tally["backward", "scatter"] * own.scatter_s if zero == 1 else 0)
        last = {"embed": 1.0, "attn": 1 / self._layers, "mlp": 0.5 / self._layers, "head": 0.0}[block.kind]
        hiding_s = idle_s * (1 - 1 / self._layers) if layer else 0.0
        backlog_s = sums_s - lookup.overlap * np.array([sums_s * (1 - last), hiding_s])
        parts_s = {part: float(seconds) for part, seconds in parts_s.items()}
        weights_s = backwards_s * self._deferred_share(name)
        rest_s = sum(seconds for part, seconds in parts_s.items() if part not in ONCE) - forwards_s - weights_s
        return BlockCost(parts_s, backlog_s, np.array([forwards_s, rest_s, weights_s]), opening_s)

    def _block_bytes(self, name: str, groups: Groups, options: BlockOptions, passes: Passes) -> BlockBytes:
        lookup, block, (own, used) = self._lookup, self._block(name), self._own_and_used(name, groups, options)
        unchunked, layer = options._replace(zero=0, offload=(), chunks=1), block.layer is not None
        activations = reduce(np.maximum, (self._saved(name, groups, unchunked, shards) for shards, _ in passes))
        if options.chunks > 1 and layer and not (block.projected or split_of(block, options.split).local):
            # Autograd holds the gradients of a stock module's matrices from its last chunk's backward to its first's.
            stock = (p for p in block.matrices if p.trainable and not (block.experts and block.is_routed(p)))
            more_bytes = lookup.token_bytes * sum(p.elements(p.whole) for p in stock) / min(map(len, groups))
            activations = activations + np.array([[0], [more_bytes]])
        tied, parts = None if used is own else used.elements, sum(count for _, count in passes)
        parts += lookup.documents.more_parts(self._rows * self._seq_len) if lookup.documents else 0
        memory = footprint(
            block.kind, options, own.elements, tied, activations, parts, ElementBytes(lookup.token_bytes)
        )
        deferred = np.zeros_like(memory[-1])
        deferred[:HOST] = lookup.token_bytes * self._operands(block, groups, options, passes)
        return BlockBytes(*memory, deferred)

    def _operands(self, block: Block, groups: Groups, options: BlockOptions, passes: Passes) -> float:
        """Counts the elements that a backward keeps for the matmuls which it leaves to the weights' pass."""
        if not (matrices := block.deferred_matrices):
            return 0
        hidden, size = self._shape.hidden, max(map(len, groups))
        tokens = max(len(shards.span(group)) for shards, _ in passes for group in groups)
        inner = sum(param.elements(param.whole) * block.share_used(param) for param in matrices) / hidden / size
        outputs = block.top_k / (1 if options.split == "tp" else size) if block.experts else 1
        inputs = 1 / size if options.split == "cp" else min(outputs, 1) if options.split == "ep_all_to_all" else 1
        return tokens * (inner + hidden * (inputs + (outputs if block.experts else inputs)))

    def _distinct_groups(self, groups: Groups, shards: TokenShards) -> set[GroupLoad]:
        def load(group: range) -> GroupLoad:
            speeds = self._speeds[group.start : group.stop] if self._speeds else ()
            return members_of(group, self._widths), speeds, spanned(self._hosts, group), tuple(shards.counts(group))

        return set(map(load, groups))

    def _slowest_s(self, name: str, groups: Groups, options: BlockOptions, shards: TokenShards) -> tuple[float, ...]:
        found = (self._group(name, options, load) for load in self._distinct(groups, shards))
        return max(found, key=lambda times: sum(times[:-1]))

    def _neighbour_s(self, name: str, shards: TokenShards) -> tuple[float, float]:
        """Returns the forward before this block's and the backward after it. Their own degree hardly matters."""
        if (block := self._block(name)).kind == "embed":
            return 0.0, 0.0
        blocks = self._shape.layer_blocks
        first = self._shape.layers[0][-1] if block.layer is None else blocks[0]
        other = self._block(next((b for b in (first, *blocks) if b.kind != block.kind), first).name)
        forward_s, backward_s = self._lookup.shard_s(other.name, 1, other.units, max(map(len, shards.owned)))
        return forward_s, backward_s

    def _activations(self, name: str, groups: Groups, options: BlockOptions, shards: TokenShards) -> np.ndarray:
        @cache
        def by_member(members: Members, tokens: int) -> list[np.ndarray]:
            own = options.in_group_of(size := size_of(members))
            widths = list(map(len, split_of(block, own.split).units(block, members)))
            found = {width: self._lookup.shard_bytes(name, own, size, width, tokens) for width in set(widths)}
            return [found[width] for width in widths]

        block, many, more = self._block(name), float(self._topology.mean_multiplicity), 1.0
        if load := self._lookup.documents:
            more = load.heaviest(shards.owned[-1].stop * many, round(groups[-1].stop * many))
        found = (by_member(members_of(group, self._widths), round(more * len(shards.span(group)))) for group in groups)
        fetched = fetched_bytes(self._topology, block, groups, options, more * shards.owned[-1].stop / len(groups))
        return np.asarray(np.transpose([each for own in found for each in own]) + fetched)

    def _weight_cost(self, name: str, groups: Groups, state: BlockOptions, strategy: SplitName) -> _Weights:
        """A quantized matrix counts as so many elements of a weight as have its bytes."""
        lookup, block, world = self._lookup, self._block(name), groups[-1].stop
        split = split_of(block, strategy)
        by_holders: dict[tuple[tuple[int, ...], bool, bool], Any] = defaultdict(float)
        times, elements = np.zeros((3, world)), Elements(*np.zeros((10, world)))
        count_of, time_s = self._topology.count, self._topology.replicas_s
        for param in (each.packed for each in split.params(block)):
            replicas = math.ceil(split.replicas(block, param, groups) * self._topology.mean_multiplicity)
            found = pieces(split.holdings(block, param, groups, self._widths))
            sharded, alike = bool(zero_stage(param, replicas, state)), held_alike(found)
            size = param.elements(range(1)) / (lookup.token_bytes if param.unpacked else 1)
            for span, holders in found:
                owned = len(span) * self._owned_shares(holders)
                if strategy != "tp" and block.is_routed(param):
                    owned = np.ceil(owned)  # ZeRO shares out whole experts, and the fullest owner counts.
                by_holders[holders, sharded, param.trainable] += size * np.append(len(span), owned)
                summed = count_of(holders) > 1 and param.trainable and not sharded
                elements.staged[list(holders)] += size * len(span) if summed and holders not in alike else 0
        for (holders, sharded, trained), sums in by_holders.items():
            count, share = sums[0], sums[1:]
            ranks, padded = list(holders), share.max() * count_of(holders)
            # Its partner is taken to be a rank like it, so it keeps as much for another as it sends.
            if self._replicated and (sharded or self._exposed(holders)):
                (elements.replicated if trained else elements.frozen)[ranks] += share
            if sharded:
                elements.padding[ranks] += padded - count if lookup.token_bytes < 4 else 0  # Only NCCL pads.
                elements.alone[ranks] += count * (count_of(holders) == 1)
                times[2, ranks] += time_s("all_gather", holders, lookup.token_bytes * padded)
            if sharded and trained:
                elements.held[ranks] += count
                elements.owned[ranks] += share
                times[1, ranks] += time_s("reduce_scatter", holders, 4 * padded)
            elif sharded:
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

    def _owned_shares(self, holders: tuple[int, ...]) -> np.ndarray:
        """Returns each holder's share of a piece, or one for all."""
        if not self._state_shares.size:
            return np.array([1 / self._topology.count(holders)])
        shares: np.ndarray = self._state_shares[list(holders)]
        return shares / shares.sum()

    def _exposed(self, holders: tuple[int, ...]) -> bool:
        """Says whether one failure could take all of these holders."""
        if not self._apart:
            return len(holders) == 1
        return self._topology.count(holders) == len(holders) and spanned(self._hosts, holders) == 1
