"""The search takes each block's fastest number of chunks, so that is no choice of the solver's or of Optuna's."""

from autotune.cost.blocks import BlockCosts, Passes
from autotune.cost.model import CostModel
from autotune.planner.space import Space
from autotune.strategy import Strategy
from trainer.layout.ranges import Groups
from trainer.plan import BlockOptions


def chunked(space: Space, model: CostModel, strategy: Strategy) -> Strategy:
    return strategy if space.degrees_only else strategy.with_chunks(model.fastest_chunks(space.layout(strategy)))


def chunked_options(
    space: Space, costs: BlockCosts, block: str, groups: Groups, options: BlockOptions, passes: Passes
) -> BlockOptions:
    """What chunked() will give one block."""
    return options if space.degrees_only else costs.with_fastest_chunks(block, groups, options, passes)
