"""The search takes each block's fastest number of chunks, so that is no choice of the solver's or of Optuna's."""

from dataclasses import replace

from autotune.cost.blocks import BlockCost, BlockCosts, Passes
from autotune.cost.model import CostModel
from autotune.search.space import Space
from autotune.strategy import Strategy
from trainer.layout.ranges import Groups
from trainer.plan import BlockOptions


def chunked(space: Space, model: CostModel, strategy: Strategy) -> Strategy:
    counts = {} if space.degrees_only else model.fastest_chunks(space.layout(strategy))
    blocks = {
        name: block._replace(options=block.options._replace(chunks=counts.get(name, 1)))
        for name, block in strategy.blocks.items()
    }
    return replace(strategy, blocks=blocks)


def chunked_cost(
    space: Space, costs: BlockCosts, block: str, groups: Groups, options: BlockOptions, passes: Passes
) -> BlockCost:
    """With the chunks that chunked() will give it."""
    chunks = 1 if space.degrees_only else costs.fastest_chunks(block, groups, options.split, passes)
    return costs.of(block, groups, options._replace(chunks=chunks), passes)
