"""How much of a step's traffic each link carries, if every collective but an all-to-all runs as a ring."""

from collections import Counter
from itertools import combinations

from trainer.layout.order import step_order
from trainer.layout.shards import Layout

Link = tuple[int, int]  # Two ranks, the lower first.


def link_elements(layout: Layout, rows: int, seq_len: int) -> Counter[Link]:
    rings, meshes = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for collective in step_order(layout, rows, seq_len):
        if collective.op == "send_recv":  # It is put down to the link between the two stages' nearest ranks.
            earlier, later = (layout.stages[layout.stage_of(collective.ranks[end])] for end in (0, -1))
            rings[earlier[-1], later[0]] += collective.elements
        elif collective.op == "all_to_all":
            meshes[collective.ranks] += collective.elements
        else:
            rings[collective.ranks] += collective.elements * (2 if collective.op == "all_reduce" else 1)
    carried = Counter[Link]()
    for ranks, elements in meshes.items():
        carried.update(dict.fromkeys(combinations(ranks, 2), 2 * elements // len(ranks)))
    for ranks, elements in rings.items():
        for a, b in zip(ranks, (*ranks[1:], ranks[0]), strict=True):
            if a != b:
                carried[min(a, b), max(a, b)] += elements * (len(ranks) - 1) // len(ranks)
    return carried
