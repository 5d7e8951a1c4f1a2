"""The time of one block's forward and backward in one group of ranks, with its exchanges."""

from collections import Counter
from functools import cache, lru_cache

import numpy as np

from autotune.cost.host import host_s, term_s
from autotune.cost.lookup import HardwareCosts
from trainer.families import first_projections
from trainer.layout.shape import ModelShape
from trainer.layout.splits import split_of
from trainer.layout.splits.base import Members, Phase, recomputation
from trainer.plan import BlockOptions, SplitName
from trainer.tables import Uncut

GroupLoad = tuple[Members, tuple[float, ...], int, tuple[int, ...]]  # It has the widths, speeds, hosts and tokens.
LEAST_LIGHT = 0.02  # Light recomputation costs at least this share of a forward.
DEFERRED = 0.45  # The weights' gradients are half of a backward's matmuls, and it has element-wise work besides.


class GroupCosts:
    """These do not depend on the world, so the stages of all pipelines share them. `name` is a class of blocks."""

    def __init__(self, lookup: HardwareCosts, shape: ModelShape, seq_len: int) -> None:
        self._lookup, self._shape, self._seq_len = lookup, shape, seq_len
        self.times_s, self._call_s, self._shares = cache(self._group_s), cache(self._repeat_s), cache(self._flop_shares)

    def _group_s(self, name: str, options: BlockOptions, load: GroupLoad) -> tuple[float, ...]:
        """Times the forward, backward and recomputation, what exchanges add to each phase, and the idle link."""
        (members, speeds, hosts, counts), lookup = load, self._lookup
        block, size, tokens = self._shape.classes[name][0], len(counts), sum(counts)
        options = options.in_group_of(size)
        split = split_of(block, options.split)
        options = split.fitted(block, options, list(counts), self._seq_len)
        widths = list(map(len, split.units(block, members)))
        shards = set(zip(widths, speeds or [1.0] * size, strict=True))
        slowest_s = np.max([lookup.shard_s(name, size, n, tokens, options.split) / speed for n, speed in shards], 0)
        if repeats := split.repeats(self._shape, block, options, list(counts)):
            slowest_s += repeats * self._call_s(name, options.split, size, max(widths)) / min(speeds, default=1)
        forward_s, backward_s = slowest_s.tolist()
        inputs_s, output_s, inner_s = (forward_s * share for share in self._shares(name))
        launches_s = lookup.host_factor * host_s(block, options, size)

        def traffic_s(phase: Phase) -> tuple[float, float]:
            """Returns the time of a phase's exchanges, and the part of it that nothing hides."""
            total_s = exposed_s = 0.0
            for each, count in Counter(split.exchanges(self._shape, block, phase, options, list(counts))).items():
                time_s = lookup.collective_s(each.op, size, 1, each.elements * lookup.token_bytes, hosts)
                beside_s = each.beside_inputs * inputs_s + each.beside_output * output_s + each.beside_inner * inner_s
                # When the host has waited, the device has no work queued until the forward's kernels are launched.
                idle_s = lookup.host_factor * term_s("experts") / 3 if each.read else 0
                total_s += count * time_s
                exposed_s += count * (lookup.exposed_s(time_s, beside_s) + idle_s)
            return total_s, exposed_s

        (_, tp_forward_s), (backward_traffic_s, tp_backward_s) = traffic_s("forward"), traffic_s("backward")
        again_s = forward_s - (0 if block.experts else output_s) if options.recompute else 0.0
        if recomputation(block, options) == "light":  # What it drops is made again by kernels that wait for memory.
            both = options._replace(recompute=False), options
            kept, light = (lookup.shard_bytes(name, each, size, max(widths), tokens)[0] for each in both)
            again_s = min(max((kept - light) * lookup.copied_byte_s, LEAST_LIGHT * forward_s), again_s)
        if block.layer is not None and tokens:  # The device cannot be faster than the host's launches.
            waiting_s = max(launches_s - forward_s - backward_s - again_s - tp_forward_s - tp_backward_s, 0)
            forward_s, backward_s = forward_s + waiting_s / 3, backward_s + 2 * waiting_s / 3
        idle_s = backward_s + again_s + tp_backward_s - backward_traffic_s
        return forward_s, backward_s, again_s, tp_forward_s, tp_backward_s, idle_s

    def _repeat_s(self, name: str, split: SplitName, size: int, width: int) -> np.ndarray:
        """Returns what one more call of a shard adds to each phase, for the same tokens.

        It is two calls of one sequence, less one call of two. At least, a call reads the weights in each phase, and
        reads and writes their fp32 gradient.
        """
        lookup, block = self._lookup, self._shape.classes[name][0]
        matrices = (self._shape.blocks[0] if block.kind == "head" and self._shape.tied else block).matrices
        weights = sum(param.elements(param.whole) for param in matrices) / size
        one_s, two_s = (lookup.shard_s(name, size, width, rows * self._seq_len, split) for rows in (1, 2))
        least_s = weights * lookup.copied_byte_s / 2 * (lookup.token_bytes + np.array([0, 8]))
        return np.maximum(2 * one_s - two_s, least_s)

    def deferred_share(self, name: str) -> float:
        """Returns the share of a backward that a zero-bubble schedule leaves to the weights' pass."""
        inputs, output, _ = self._shares(name)
        return DEFERRED * (inputs + output) * bool(self._shape.classes[name][0].deferred_matrices)

    def _flop_shares(self, name: str) -> tuple[float, float, float]:
        """Divides a forward's arithmetic among the input projections, the output projection and the mixing."""
        block = self._shape.classes[name][0]
        if block.layer is None or block.table is None or isinstance(block.table, Uncut):
            return float(block.kind == "head"), 0.0, float(block.kind == "embed")
        used = {p.name: p.elements(p.whole) * block.share_used(p) for p in block.matrices}
        output, *inputs = used.values()
        reach = self._seq_len * self._lookup.attended_share
        scores = (block.state_size or reach) * output / self._shape.hidden if block.mixes_sequence else 0
        total = output + sum(inputs) + scores
        if block.projected:  # Latent attention's second projections run beside nothing.
            first = [f".{path}." for path in first_projections(block.table)]
            inputs = [size for matrix, size in used.items() if any(path in matrix for path in first)]
        return sum(inputs) / total, output / total, scores / total


group_costs = lru_cache(maxsize=2)(GroupCosts)
