"""Shards a block by width: each member of a group holds some of its heads or channels."""

from functools import partial
from typing import Any

from trainer.families import is_latent
from trainer.layout.chunks import chunk_counts, ordered, shared_out
from trainer.layout.shape import Block, ModelShape
from trainer.layout.splits.base import Exchange, Op, Phase, ShardSize, Split, own_rows_first, recomputation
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
            compute = partial(shard.whole_module, fused=inside or not light)
            if inside or not options.recompute:
                return compute(own_NH)
            return (shard.keeping_matmuls if light else keeping_inputs)(compute, own_NH)
        enter, inner, leave = partial(shard.gather_and_project, regather=light), shard.inner, shard.project_and_scatter
        if light and is_latent(block.table) and not self.local:  # Its keys and values are copies of products.
            result = leave(shard.keeping_matmuls(partial(inner, fused=False), *keeping_inputs(enter, own_NH)))
        elif light and block.mixes_sequence and not block.state_size:  # A recurrence keeps too much to be left out.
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
        tokens, sizes = sum(counts), list(map(sum, chunk_counts(counts, options.chunks)))
        chunks, projected = len(sizes), float(block.projected)
        own = projected * min(counts) / tokens if own_rows_first(min(counts), len(counts), chunks) else 0.0
        # A gather runs beside the matmuls that read it, and a scatter beside those that make it. A module that runs
        # whole has half of its work for each.
        later = (1 - own) * (1 - 1 / chunks) if projected else 0.5
        entering, leaving = (shape.hidden + more for more in (block.more_in, block.more_out))

        def listed(op: Op, shares: list[float], *, at_input: bool, backward: bool) -> list[Exchange]:
            """Lists the exchanges at the block's input, or at its output."""
            width, inputs, output = (entering, 1, 1 - projected) if at_input else (leaving, 1 - projected, 1)
            pairs = zip(ordered(sizes, backward), shares if op == "all_gather" else shares[::-1], strict=True)
            return [Exchange(op, size * width, share * inputs, share * output) for size, share in pairs]

        gathers = partial(listed, "all_gather", at_input=True, backward=False)
        norms = [Exchange("all_gather", len(counts) * tokens)] * block.spanning_norms
        if phase == "forward":
            shares = shared_out(own, later, chunks)
            return [*gathers(shares), *norms, *listed("reduce_scatter", shares, at_input=False, backward=False)]
        work = 2 if block.params[0].trainable else 1  # The weights' gradients fill the waits too.
        first = listed("all_gather", shared_out(work * own, work * later, chunks), at_input=False, backward=True)
        scatters = partial(listed, "reduce_scatter", at_input=True, backward=True)
        own_work = own + (work - 1) * projected
        if options.recompute == "light" and projected:  # Only the input projections' weight gradients need the tokens.
            return [*first, *norms, *gathers([(1 - own) / chunks] * chunks), *scatters(shared_out(own_work, 0, chunks))]
        last = scatters(shared_out(own_work, later if projected else work * later, chunks))
        if not options.recompute or (recomputation(block, options) == "light" and block.experts):
            return [*first, *norms, *last]
        return [*first, *gathers(shared_out(0, later, chunks)), *norms, *norms, *last]

    def repeats(self, shape: ModelShape, block: Block, options: BlockOptions, counts: list[int]) -> float:
        if block.projected and own_rows_first(min(counts), len(counts), options.chunks):
            return (options.chunks - 1) / 2  # Its own tokens take a matmul in any case, so a profile's call has two.
        return options.chunks - 1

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
            # It comes either while the gradients are gathered, or while the kernel's are copied to their layout.
            peak = saved + inputs + output + 2 * own + max(2 * gathered, inputs + output)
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
        """Returns what the exchanges inside a module add to its saved bytes, and what more they add to its peak."""
        return 0, 0
