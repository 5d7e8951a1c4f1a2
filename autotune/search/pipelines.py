"""The pipelines worth a trial: for each number of stages and each way to run a stage, the best cut of the layers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

import numpy as np

from autotune.search.cost import CostModel
from autotune.search.space import Candidate, Choice, Space
from profiles.degrees import degree_groups, hosts_of, stage_groups, world_degrees

MOST_STAGES = 16


def best_cut(layer_s: np.ndarray, first_s: float, last_s: float, most: Sequence[int]) -> tuple[int, ...] | None:
    """The layers of each stage that make the slowest the fastest. `layer_s` is by stage and layer.

    The first and last stage have their vocabulary's time too, and no stage has more layers than `most`.
    """
    stages, layers = layer_s.shape
    slowest, back, ends = np.where(np.arange(layers + 1), np.inf, 0.0), [], np.arange(layers + 1)
    for stage in range(stages):
        before_s, sizes = np.append(0, np.cumsum(layer_s[stage])), ends[None] - ends[:, None]  # By start and end.
        own_s = before_s[None] - before_s[:, None] + first_s * (stage == 0) + last_s * (stage == stages - 1)
        both_s = np.where((sizes > 0) & (sizes <= most[stage]), np.maximum(own_s, slowest[:, None]), np.inf)
        slowest = both_s.min(0)
        back.append(both_s.argmin(0))
    if slowest[-1] == np.inf:
        return None
    edges = [layers]
    for starts in back[::-1]:
        edges.insert(0, int(starts[edges[0]]))
    return tuple(np.diff(edges).tolist())


def pipelines(space: Space, model: CostModel, limit_bytes: float) -> Iterator[Candidate]:
    """Each fits the limit. Within one, the layers' blocks have one degree, and the vocabulary has one."""
    layers = len(space.shape.blocks) // 2 - 1
    for stages in sorted({*world_degrees((space.world_size,)), len(space.hosts)}):
        if not 1 < stages <= min(layers, MOST_STAGES):
            continue
        own_hosts = [hosts_of(space.hosts, ranks) for ranks in stage_groups(space.hosts, stages)]
        smallest, known = min(map(sum, own_hosts)), set.intersection(*(set(cls.options) for cls in space.classes))
        # A smaller stage takes smaller groups, which the profile and the correction must know too.
        sizes = {d: {max(map(len, degree_groups(hosts, d))) for hosts in own_hosts} for d in sorted(known)}
        degrees = [degree for degree, found in sizes.items() if degree in found and found <= known]
        degrees = [degree for degree in degrees if degree < smallest or not space.surviving]
        for degree, micro_batches in product(degrees, space.micro_batch_options):
            ends = {degree} if space.surviving else {degree, max(degrees)}
            for end in sorted(ends) if micro_batches > 1 else ():
                # Memory is saved in ways that cost more and more time, so the first that fits is taken.
                savings = product((False, True), (0, 1) if degree < smallest and not space.surviving else (0,))
                ways = (_candidate(space, Choice(degree, *saving), end, micro_batches) for saving in savings)
                cut = (_with_cut(space, model, way, stages, limit_bytes) for way in ways)
                yield from islice(filter(None, cut), 1)


def _candidate(space: Space, layer: Choice, end: int, micro_batches: int) -> Candidate:
    vocabulary = Choice(end, False, layer.zero if end == layer.degree else 0)
    choices = ((layer if cls.kind in ("attn", "mlp") else vocabulary,) * len(cls.members) for cls in space.classes)
    return Candidate(tuple(choices), micro_batches)


def _with_cut(space: Space, model: CostModel, way: Candidate, stages: int, limit_bytes: float) -> Candidate | None:
    """A stage that is over the limit is allowed one layer fewer, until all fit."""
    flat, layers = space.layout(way), len(space.shape.blocks) // 2 - 1
    times_s = [model.pass_times_s(flat, ranks) for ranks in stage_groups(space.hosts, stages)]
    layer_s, most = np.array([np.add(found[1:-1:2], found[2:-1:2]) for found in times_s]), [layers] * stages
    while cut := best_cut(layer_s, times_s[0][0], times_s[-1][-1], most):
        peaks = model.predict(space.layout(candidate := replace(way, stages=cut))).stage_peaks_bytes
        if max(peaks) <= limit_bytes:
            return candidate
        for stage, peak in enumerate(peaks):
            most[stage] = (
                min(cut[stage] - 1, math.ceil(cut[stage] * limit_bytes / peak)) if peak > limit_bytes else most[stage]
            )
    return None
