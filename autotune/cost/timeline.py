"""Acts out a pipeline's schedule with each pass's predicted time. The trainer executes the same list."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from trainer.layout.schedule import STEADY_ROUNDS, WORKS, Pass, Schedule, following

Crossings = Mapping[tuple[int, int], float]  # This has the time of a micro-batch's send, for each two stages.


def ends_s(schedule: Schedule, parts: int, works_s: np.ndarray, crossings_s: Crossings, overlap: float) -> np.ndarray:
    """Returns when each stage ends its last pass. `works_s` has one micro-batch's times, by virtual stage and work.

    A send takes from the compute of both its stages all but the share `overlap` of its time.
    """
    if not schedule.zero_bubble:
        works_s = works_s @ np.array([[1, 0, 0], [0, 1, 0], [0, 1, 0]])
    if parts <= (steady := 2 * STEADY_ROUNDS * schedule.round):  # Unequal passes take longer to settle.
        return _acted(schedule, parts, works_s, crossings_s, overlap)
    half_s, whole_s = (_acted(schedule, count, works_s, crossings_s, overlap) for count in (steady // 2, steady))
    busiest_s = np.bincount(schedule.owners, works_s.sum(1)).max()
    each_s: float = max((whole_s.max() - half_s.max()) / (steady // 2), busiest_s)
    return whole_s + (parts - steady) * each_s


@lru_cache(maxsize=256)
def _numbered(schedule: Schedule, parts: int) -> list[tuple[int, int, int, int]]:
    """Returns the order in plain numbers, since the planner acts it out hundreds of times.

    Each entry has its stage, a swap's other stage or 0, the place of its time among those of the passes or of the
    links, and the entry that a pass waits for, or -1.
    """
    links, carriers = {ends: place for place, ends in enumerate(schedule.links)}, dict[Pass, int]()
    found, owners, works = (
        list[tuple[int, int, int, int]](),
        schedule.owners,
        {work: at for at, work in enumerate(WORKS)},
    )
    for number, step in enumerate(schedule.steps(parts)):
        if len(step) == 3:
            work, _, virtual = step
            found.append((owners[virtual], 0, len(WORKS) * virtual + works[work], carriers.pop(step, -1)))
        else:
            ends, carried = step
            for done in carried:
                carriers[following(done)] = number
            found.append((*ends, links[ends], -1))
    return found


def _acted(schedule: Schedule, parts: int, works_s: np.ndarray, crossings_s: Crossings, overlap: float) -> np.ndarray:
    passes_s, sends_s = works_s.ravel().tolist(), [float(crossings_s.get(ends, 0)) for ends in schedule.links]
    entries, clocks_s, links_s = _numbered(schedule, parts), [0.0] * schedule.stages, [0.0] * len(sends_s)
    arrivals_s, takes_s = [0.0] * (len(entries) + 1), [(1 - overlap) * send_s for send_s in sends_s]
    for number, (stage, other, place, awaited) in enumerate(entries):
        own_s = clocks_s[stage]
        if other:  # A swap begins when both stages have launched it, and the swap before it has ended.
            other_s, free_s, taken_s = clocks_s[other], links_s[place], takes_s[place]
            begun_s = own_s if own_s > other_s else other_s
            links_s[place] = arrivals_s[number] = (begun_s if begun_s > free_s else free_s) + sends_s[place]
            clocks_s[stage], clocks_s[other] = own_s + taken_s, other_s + taken_s
        else:
            clocks_s[stage] = (own_s if own_s > arrivals_s[awaited] else arrivals_s[awaited]) + passes_s[place]
    return np.array(clocks_s)
