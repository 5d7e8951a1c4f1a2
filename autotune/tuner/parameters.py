"""A plan as the parameters of an Optuna trial. They are counts, which the dashboard can plot."""

from typing import Any, get_args

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.planner.space import Space
from autotune.strategy import Strategy
from trainer.plan import SplitName


def parameters(space: Space, strategy: Strategy) -> dict[str, tuple[Any, BaseDistribution]]:
    """Returns each parameter's value and distribution. Optuna wants the same categories in every trial of a study."""
    found: dict[str, tuple[Any, BaseDistribution]] = {}

    def add_count(name: str, value: int, most: int, least: int = 0) -> None:
        found[name] = value, IntDistribution(least, max(most, value))

    for cls, chosen in zip(space.classes, space.shardings(strategy), strict=True):
        if len(cls.members) > 1:
            for each in cls.shardings[1:]:
                add_count(f"{cls.name}.layers_at_{each.options.split}{each.tp}", chosen.count(each), len(cls.members))
            continue
        degrees = sorted({each.tp for each in cls.shardings})  # A stage may have a degree that the world lacks.
        found[f"{cls.name}.tp"] = max(d for d in degrees if d <= chosen[0].tp), CategoricalDistribution(degrees)
        if any(each.options.split != "tp" for each in cls.shardings):
            found[f"{cls.name}.split"] = chosen[0].options.split, CategoricalDistribution(get_args(SplitName))
    options = [strategy.blocks[name].options for cls in space.classes for name, *_ in cls.members]
    blocks = len(space.shape.blocks)
    add_count("micro_batches", strategy.step.micro_batches, max(space.micro_batch_options), 1)
    add_count("recomputed_blocks", sum(own.recompute is True for own in options), blocks - 2)
    add_count("light_blocks", sum(own.recompute == "light" for own in options), blocks - 2)
    add_count("zero1", int(any(own.zero for own in options)), 1)
    add_count("zero3_blocks", sum(own.zero == 3 for own in options), blocks)
    if space.asked.offloading:
        add_count("offloaded_blocks", sum(bool(own.offload) for own in options), blocks)
    add_count("stages", strategy.pp, space.world_size, 1)
    add_count("virtual_stages", -(-len(strategy.stages) // strategy.pp) or 1, len(space.shape.layers), 1)
    add_count("zero_bubble", int(strategy.step.schedule == "zero-bubble"), 1)
    add_count("compile", int(bool(strategy.step.compile)), 1)
    return found
