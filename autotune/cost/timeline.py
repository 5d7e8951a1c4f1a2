"""Acts out a pipeline's schedule with each pass's predicted time. The trainer executes the same list."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from trainer.layout.schedule import STEADY_ROUNDS, WORKS, Compute, Schedule, Swap, Work

Crossings = Mapping[tuple[int, int], float]  # This has the time of a micro-batch's send, for each two stages.


def ends_s(schedule: Schedule, parts: int, works_s: np.ndarray, crossings_s: Crossings, overlap: float) -> np.ndarray:
    """Returns when each stage ends its last pass. `works_s` has one micro-batch's times, by virtual stage and work.

    A send takes from the compute of both its stages all but the share `overlap` of its time.
    """
    if not schedule.zero_bubble:
        works_s = works_s @ np.array([[1, 0, 0], [0, 1, 0], [0, 1, 0]])
    times_s = [dict(zip(WORKS, own, strict=True)) for own in works_s.tolist()]
    if parts <= (steady := STEADY_ROUNDS * schedule.round):
        return _acted(schedule, parts, times_s, crossings_s, overlap)
    half_s, whole_s = (_acted(schedule, count, times_s, crossings_s, overlap) for count in (steady // 2, steady))
    busiest_s = np.bincount(schedule.owners, works_s.sum(1)).max()
    each_s: float = max((whole_s.max() - half_s.max()) / (steady // 2), busiest_s)
    return whole_s + (parts - steady) * each_s


def _acted(
    schedule: Schedule, parts: int, times_s: list[dict[Work, float]], crossings_s: Crossings, overlap: float
) -> np.ndarray:
    clocks_s, owners = [0.0] * schedule.stages, schedule.owners
    arrivals_s, links_s = dict[Compute, float](), defaultdict[tuple[int, int], float](float)
    for each in schedule.order(parts):
        if isinstance(each, Swap):  # It begins when both stages have launched it, and the swap before it has ended.
            (low, high), crossing_s = each.ends, crossings_s.get(each.ends, 0)
            links_s[low, high] = ended_s = max(clocks_s[low], clocks_s[high], links_s[low, high]) + crossing_s
            clocks_s[low] += (1 - overlap) * crossing_s
            clocks_s[high] += (1 - overlap) * crossing_s
            for compute in each.carried:
                arrivals_s[compute.following] = ended_s
        else:
            stage = owners[each.virtual]
            clocks_s[stage] = max(clocks_s[stage], arrivals_s.pop(each, 0)) + times_s[each.virtual][each.work]
    return np.array(clocks_s)
