"""A block cut by width: each member of a group holds some of its heads or channels."""

from functools import partial
from typing import Any

from trainer.layout.shape import Block, ModelShape
from trainer.layout.splits.base import Exchange, Phase, ShardSize, Split, own_rows_first, recomputation
from trainer.plan import BlockOptions
from trainer.tables import Attention, Experts, Recurrent


class TensorParallel(Split):
    """Megatron's tensor and sequence parallelism: gather the tokens, compute a shard, and scatter the sum."""

    def run(self, block: Block, options: BlockOptions, shard: Any, own_NH: Any) -> Any:
        """What this launches must be what _exchanges() lists."""
        light, keeping_inputs = recomputation(block, options) == "light", shard.keeping_inputs
        if not shard.has_projections:
            # Selective checkpointing cannot keep the matmuls of a compiled graph.
            inside = light and shard.has_experts  # They drop their activation themselves.
            compute = partial(shard.gather_and_compute, fused=inside or not light)
            if inside or not options.recompute:
                return shard.route.scatter(compute(own_NH))
            return shard.route.scatter((shard.keeping_matmuls if light else keeping_inputs)(compute, own_NH))
        enter, inner, leave = partial(shard.gather_and_project, regather=light), shard.inner, shard.project_and_scatter
        if light and block.mixes_sequence:
            result = leave(inner(*keeping_inputs(enter, own_NH)))
        elif light:
            result = keeping_inputs(lambda *products: leave(inner(*products)), *keeping_inputs(enter, own_NH))
        elif options.recompute:
            result = keeping_inputs(lambda kept: leave(inner(*enter(kept))), own_NH)
        else:
            result = leave(inner(*enter(own_NH)))
        return shard.route.padded(result)

    def _exchanges(
        self, shape: ModelShape, block: Block, phase: Phase, options: BlockOptions, counts: list[int]
    ) -> list[Exchange]:
        tokens, projected = sum(counts), float(block.projected)
        own = projected * min(counts) / tokens if own_rows_first(min(counts)) else 0.0
        entering, leaving = (tokens * (shape.hidden + more) for more in (block.more_in, block.more_out))
        gather, scatter = partial(Exchange, "all_gather", entering), partial(Exchange, "reduce_scatter", entering)
        norms = [Exchange("all_gather", len(counts) * tokens)] * block.spanning_norms
        if phase == "forward":
            return [gather(own, 0), *norms, Exchange("reduce_scatter", leaving, 0, own)]
        first, last = Exchange("all_gather", leaving, 0, 2 * own), scatter(projected + own, 0)
        if not block.params[0].trainable:  # No weight's gradient fills the waits.
            first, last = first._replace(beside_output=own), scatter(own, 0)
        if recomputation(block, options) == "light" and block.experts:
            return [first, last]
        if options.recompute == "light" and projected:  # Only the input projections' weight gradients need the tokens.
            return [first, *norms, gather(projected - own, 0), last]
        return [first, gather(), *norms, *norms, last] if options.recompute else [first, *norms, last]

    def activation_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, hidden: int, tokens: int, group_size: int
    ) -> tuple[float, float]:
        own = hidden * tokens / group_size
        gathered = own if self.local else hidden * tokens
        inputs, output = 2 * tokens * size.inputs, 2 * tokens * size.output
        exchanged, remade = self._exchanged_bytes(block, options, size, tokens, group_size)
        least = 2 * own  # That is the residual stream.
        saved, light = least + 2 * gathered + inputs + output + exchanged, least + inputs
        if block.mixes_sequence:
            norms = isinstance(block.table, Attention | Recurrent) and (block.table.shared or block.spanning_norms)
            normed = inputs if norms else 0  # What goes into a norm of the heads is kept, and what comes out.
            saved, light = saved + normed, light + output + exchanged + normed
            peak = saved + inputs + output + 2 * gathered + 2 * own
        elif size.experts:
            # The norm's output is kept. Each token is copied for its experts.
            least, copies = 4 * own, 2 * size.experts * tokens * (block.expert_width if block.experts else hidden)
            if isinstance(block.table, Experts) and block.table.shared_expert:  # Such a block's router reads fp32.
                saved += 4 * gathered
            light = saved - output
            if not block.experts:  # transformers keeps those copies.
                saved, light = saved + 3 * copies, least + inputs + copies
            # The weights' gradient is made in bf16, and then added.
            peak = saved + max(inputs, 4 * size.weights / 3) + copies + 4 * gathered
        else:
            peak = saved + inputs + 4 * own - (2 * gathered if options.recompute == "light" else 0)
        return {False: saved, "light": light, True: least}[recomputation(block, options)], peak + remade

    def _exchanged_bytes(
        self, block: Block, options: BlockOptions, size: ShardSize, tokens: int, group_size: int
    ) -> tuple[float, float]:
        """What the exchanges inside a module add to its saved bytes, and what more they add to its peak."""
        return 0, 0
