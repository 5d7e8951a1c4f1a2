"""The pipelines worth a trial: for each number of stages and each way to run a stage, the best cut of the layers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

import numpy as np

from autotune.cost.model import CostModel
from autotune.search.space import Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups, hosts_of, world_degrees
from trainer.plan import RECOMPUTATIONS, BlockOptions, StepOptions

MOST_STAGES = 16


def best_cut(layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int]) -> tuple[int, ...] | None:
    """The layers of each stage that make the slowest the fastest. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    for stage in range(stages):
        before_s, sizes = np.append(0, np.cumsum(layer_s[stage])), ends[None] - ends[:, None]  # By start and end.
        own_s = before_s[None] - before_s[:, None] + (first_s if stage == 0 else 0)
        own_s += last_s if stage == stages - 1 else 0
        both_s = np.where((sizes > 0) & (sizes <= most[stage]), np.maximum(own_s, slowest[:, None]), np.inf)
        slowest = both_s.min(0)
        back.append(both_s.argmin(0))
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def pipelines(space: Space, model: CostModel, limit_bytes: float) -> Iterator[Strategy]:
    """Each fits the limit. Within one, the layers' blocks have one degree, and the vocabulary has one."""
    for stages in sorted({*world_degrees((space.world_size,)), len(space.hosts)}):
        if 1 < stages <= min(len(space.shape.layers), MOST_STAGES) and space.shape.pipelines:
            for savings in ways(space, stages):
                yield from islice(filter(None, (with_cut(space, model, w, stages, limit_bytes) for w in savings)), 1)


def ways(space: Space, stages: int) -> Iterator[list[Strategy]]:
    """Each list has one way to run the stages, and then that with savings of memory that cost more and more time."""
    own_hosts = {hosts_of(space.hosts, ranks) for ranks in space.stage_ranks(stages)}
    smallest, known = min(map(sum, own_hosts)), set.intersection(*(set(cls.degrees) for cls in space.classes))
    # A smaller stage takes smaller groups, which the profile and the correction must know too.
    sizes = {d: {max(map(len, degree_groups(hosts, d))) for hosts in own_hosts} for d in sorted(known)}
    degrees = [degree for degree, found in sizes.items() if degree in found and found <= known]
    degrees = [degree for degree in degrees if degree < smallest or not space.surviving]
    for degree, micro_batches in product(degrees, space.micro_batch_options):
        ends = {degree} if space.surviving else {degree, max(degrees)}
        zeros = space.zero_stages[:-1] if space.has_replicas(degree, smallest) and not space.surviving else (0,)
        for end in sorted(ends) if micro_batches > 1 else ():
            savings = (BlockOptions(recompute=way, zero=zero) for way, zero in product(RECOMPUTATIONS, zeros))
            yield [_alike(space, BlockStrategy(degree, saving), end, micro_batches) for saving in savings]


def _alike(space: Space, layer: BlockStrategy, end: int, micro_batches: int) -> Strategy:
    """`end` is the vocabulary's degree."""
    vocabulary = BlockStrategy(end, BlockOptions(zero=layer.options.zero if end == layer.tp else 0))
    blocks = {block.name: vocabulary if block.layer is None else layer for block in space.shape.blocks}
    return Strategy(blocks, StepOptions(micro_batches, space.compiled))


def stage_times_s(space: Space, model: CostModel, way: Strategy, stages: int) -> tuple[np.ndarray, float, float]:
    """What best_cut() takes."""
    times_s = model.pass_times_s(way, space.stage_ranks(stages))
    firsts = np.cumsum([0, *map(len, space.shape.layers[:-1])])
    return np.add.reduceat(times_s[:, 1:-1], firsts, axis=1), times_s[0, 0], times_s[-1, -1]


def with_cut(space: Space, model: CostModel, way: Strategy, stages: int, limit_bytes: float) -> Strategy | None:
    """A stage that is over the limit is allowed fewer layers, until all fit."""
    times_s, most = stage_times_s(space, model, way, stages), [len(space.shape.layers)] * stages
    while cut := best_cut(*times_s, most):
        peaks = model.predict(space.layout(strategy := replace(way, stages=cut))).stage_peaks_bytes
        if max(peaks) <= limit_bytes:
            return strategy
        for stage, peak in enumerate(peaks):
            if peak > limit_bytes:
                most[stage] = min(cut[stage] - 1, math.ceil(cut[stage] * limit_bytes / peak))
    return None
