"""Shards a block by expert: each member of a group holds some of its routed experts, whole."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.layout.chunks import chunk_counts, ordered, shared_out
from trainer.layout.shape import Block, ModelShape, Param, Segment
from trainer.layout.splits.base import Exchange, Members, Phase, ShardSize, own_rows_first, recomputation, shard_width
from trainer.layout.splits.tensor import TensorParallel
from trainer.plan import BlockOptions


class ExpertParallel(TensorParallel):
    """Each member holds whole experts, and channels of a shared expert. It exchanges as tensor parallelism does."""

    def total(self, block: Block) -> int:
        return block.experts

    def limit(self, block: Block) -> tuple[int, str]:
        experts = block.experts, "experts"
        return experts if self.local else min(experts, super().limit(block), key=lambda limit: limit[0])

    def units(self, block: Block, members: Members) -> tuple[range, ...]:
        return shard_width(block.experts, members, False)

    def params(self, block: Block) -> tuple[Param, ...]:
        by_expert = (Segment(block.experts, 1),)
        return tuple(replace(p, dim=0, segments=by_expert) if block.is_routed(p) else p for p in block.params)

    def spans(self, block: Block, param: Param, members: Members, member: int) -> tuple[range, ...]:
        if block.is_routed(param):
            return (self.units(block, members)[member],)
        return super().spans(block, param, members, member)


class ExpertAllToAll(ExpertParallel):
    """Each member routes its own tokens, and sends each of them once to every member that has any of its experts.

    A shared expert is whole, and takes a rank's own tokens.
    """

    local = True

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        if shard.route.span and recomputation(block, options) is True:
            # A recomputation that stopped early would leave out the last exchange in some families alone.
            return shard.keeping_inputs(partial(shard.whole_module, fused=True), own_NH, early_stop=False)
        return super().run(block, options, shard, own_NH)

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        size, chunks = len(counts), chunk_counts(counts, options.chunks)
        rows = [round(size * max(chunk) * self._arriving(block, size)) for chunk in chunks]
        own = min(counts) / sum(counts) if own_pairs_first(counts) else 0.0
        # Of the rest of the work, half runs beside the later chunks' way there, and half beside the earlier ones' back.
        shares = list(zip(shared_out(own, 0, len(chunks)), shared_out(0, (1 - own) / 2, len(chunks)), strict=True))
        # A shared expert hides nothing.
        used = {param: param.elements(param.whole) * block.share_used(param) for param in block.matrices}
        routed = sum(n for param, n in used.items() if block.is_routed(param)) / sum(used.values())

        def listed(*, at_input: bool, backward: bool) -> list[Exchange]:
            """Lists the exchanges at the experts' input, which carry the routing too, or at their output."""
            found, work = [], routed * (2 if backward and block.params[0].trainable else 1)
            arriving = at_input != backward
            for count, (apart, both) in zip(ordered(rows, backward), shares if arriving else shares[::-1], strict=True):
                inputs, output = (both + apart, both) if at_input else (both, both + apart)
                found.append(Exchange("all_to_all", count * block.expert_width, work * inputs, work * output))
                found += [Exchange("all_to_all", count * 2 * block.top_k)] if at_input else []
            return found

        forward = [*listed(at_input=True, backward=False), *listed(at_input=False, backward=False)]
        if phase == "forward":
            return [Exchange("all_gather", 2 * len(chunks) * size * size, read=True), *forward]
        backward = [*listed(at_input=False, backward=True), *listed(at_input=True, backward=True)]
        return [*forward, *backward] if recomputation(block, options) is True else backward

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        return super().repeats(shape, block, options, counts) + (1 if own_pairs_first(counts) else 0)

    def _exchanged_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """The rows that have arrived are kept."""
        return 2 * tokens * self._arriving(block, group_size) * block.expert_width, 0

    @staticmethod
    def _arriving(block: Block, group_size: int) -> float:
        """Returns the share of a group's tokens that take any expert of its fullest member, if routing is even."""
        others = block.experts - -(-block.experts // group_size)
        return 1 - math.comb(others, block.top_k) / max(math.comb(block.experts, block.top_k), 1)


def own_pairs_first(counts: list[int]) -> bool:
    """Does for an all-to-all what own_rows_first() does. In a larger group, too little work stays on its rank."""
    return len(counts) == 2 and own_rows_first(min(counts), 2, 1)
