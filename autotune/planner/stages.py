"""Divides a pipeline's layers among its stages, and sets each stage's recomputation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

import numpy as np

from autotune.cost.model import CostModel
from autotune.planner.space import Space
from autotune.strategy import BlockStrategy, Strategy
from trainer.layout.schedule import Schedule
from trainer.plan import Recompute


def fewest_layers(stages: int, rounds: int) -> list[int]:
    """A stage has a layer for each of its rounds, but the embedding or the head may have a round to itself."""
    return [max(rounds - (stage in (0, stages - 1)), 1) for stage in range(stages)]


def best_cut(
    layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int], rounds: int = 1
) -> tuple[int, ...] | None:
    """Divides the layers so that the slowest stage is as fast as it can be. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    sizes = ends[None] - ends[:, None]  # By start and end.
    bounds = list(zip(fewest_layers(stages, rounds), most, strict=True))
    barred = {(low, high): np.where((sizes >= low) & (sizes <= high), 0, np.inf) for low, high in set(bounds)}
    for stage in range(stages):
        before_s = np.append(0, np.cumsum(layer_s[stage]))
        own_s = before_s[None] - before_s[:, None] + (first_s if stage == 0 else 0)
        own_s += last_s if stage == stages - 1 else 0
        both_s = np.maximum(own_s, slowest[:, None], out=own_s) + barred[bounds[stage]]
        back.append(both_s.argmin(0))
        slowest = both_s[back[-1], ends]
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def in_rounds(layers: Sequence[int], rounds: int, head: float) -> tuple[int, ...]:
    """Divides each stage's layers among its virtual stages. The last of all has the `head`, worth so many layers.

    The stages work through a round in step, so their larger virtual stages are in the same rounds.
    """

    def evenly(count: int, parts: int) -> list[int]:
        return [count // parts + (place < count % parts) for place in range(parts)]

    last = min(max(round((layers[-1] + head) / rounds - head), 0), layers[-1] - rounds + 1)
    by_stage = [*(evenly(count, rounds) for count in layers[:-1]), [*evenly(layers[-1] - last, rounds - 1), last]]
    by_stage[0].sort(key=bool)  # Only its first may be empty.
    return tuple(chain(*zip(*by_stage, strict=True)))


def can_relax(choice: BlockStrategy) -> bool:
    """A block that offloads its inputs goes on recomputing, or it would have to copy all of its activations."""
    return bool(choice.options.recompute) and "activations" not in choice.options.offload


def relaxed(space: Space, model: CostModel, strategy: Strategy, limit_bytes: float) -> Strategy:
    """A later stage holds fewer micro-batches. Each stage's blocks give up recomputation in turn, while it fits."""
    steps: list[list[tuple[str, Recompute]]] = []
    for own in space.layout(strategy).stage_blocks.values():
        blocks = [block for block in reversed(own) if block.layer is not None]
        blocks = [b for b in sorted(blocks, key=attrgetter("kind")) if can_relax(strategy.blocks[b.name])]
        lighter = (b for b in blocks if b.keeps_matmuls and strategy.blocks[b.name].options.recompute is True)
        steps.append([(block.name, "light") for block in lighter])
        steps[-1] += [(block.name, False) for block in blocks]

    def after(counts: Sequence[int]) -> Strategy:
        blocks = dict(strategy.blocks)
        for name, recompute in (step for own, count in zip(steps, counts, strict=True) for step in own[:count]):
            blocks[name] = blocks[name]._replace(options=blocks[name].options._replace(recompute=recompute))
        return replace(strategy, blocks=blocks)

    low, high = np.zeros(len(steps), int), np.array(list(map(len, steps)))
    while (low < high).any():  # This bisects in every stage at once.
        middle = (low + high + 1) // 2
        fits = np.array(model.stage_peaks_bytes(space.layout(after(middle.tolist())))) <= limit_bytes
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    return after(low.tolist())


def with_stages(
    space: Space, model: CostModel, choices: Strategy, schedule: Schedule, limit_bytes: float
) -> tuple[Strategy, bool] | None:
    """A stage that is over the limit is allowed fewer layers, until all fit. It also says whether any was over."""
    stages, rounds = schedule.stages, schedule.rounds
    times_s = model.pass_times_s(choices, space.stage_ranks(stages))
    firsts, most = np.cumsum([0, *map(len, space.shape.layers[:-1])]), [len(space.shape.layers)] * stages
    layer_s = np.add.reduceat(times_s[:, 1:-1], firsts, axis=1)
    choices = replace(choices, owners=schedule.owners * schedule.interleaved).with_step(schedule=schedule.name)
    while layers := best_cut(layer_s, times_s[0, 0], times_s[-1, -1], most, rounds):
        strategy = replace(choices, stages=in_rounds(layers, rounds, times_s[-1, -1] / layer_s[-1].mean()))
        if max(peaks := model.stage_peaks_bytes(space.layout(strategy))) <= limit_bytes:
            return strategy, min(most) < len(space.shape.layers)
        for stage, peak in enumerate(peaks):
            if peak > limit_bytes:
                most[stage] = min(layers[stage] - 1, math.ceil(layers[stage] * limit_bytes / peak))
    return None
