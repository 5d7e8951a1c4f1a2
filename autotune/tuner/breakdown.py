"""A measured step's time, by kind of block and by cause."""

from collections import Counter
from collections.abc import Mapping

from trainer.layout.ranges import pieces
from trainer.layout.shards import Layout

CAUSES = ("compute", "tp_traffic", "gradient_traffic", "optimizer")
Breakdown = dict[str, dict[str, float]]  # By kind, then by cause.


def split_by_kind(laps_s: Mapping[tuple[str, str], float], layout: Layout) -> Breakdown:
    """Traffic counts only while a rank waits for it.

    The update and the wait for gradient buckets serve all blocks at once, so they are shared out by elements.
    """
    kinds = {block.name: block.kind for block in layout.shape.blocks}
    causes = (*CAUSES, "pipeline") if len(layout.stages) > 1 else CAUSES
    split: Breakdown = {kind: dict.fromkeys(causes, 0.0) for kind in kinds.values()}
    updated, summed = Counter[str](), Counter[str]()
    for name, (block, param) in layout.params.items():
        for span, holders in pieces(layout.holdings(name)) if param.trainable else ():
            updated[block.kind] += param.elements(span) * (1 if layout.zero_of(name) else len(holders))
            summed[block.kind] += param.elements(span) * (len(holders) - 1)
    for (block_name, lap), seconds in laps_s.items():
        if lap == "pipeline":  # The bubble and the swaps, which are no block's.
            split.setdefault("edges", dict.fromkeys(causes, 0.0))["pipeline"] += seconds
        elif block_name:
            split[kinds[block_name]][CAUSES[("work", "tp", "gradient").index(lap)]] += seconds
        else:
            cause, shares = ("optimizer", updated) if lap == "work" else ("gradient_traffic", +summed or updated)
            for kind, elements in shares.items():
                split[kind][cause] += seconds * elements / shares.total()
    return split
