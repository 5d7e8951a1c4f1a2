"""What split documents add to a mixer's time and memory.

For a step that is sized in tokens, the probes run on short rows of the job's documents. The profile times attention on
one long document, and adds the keys that those rows lack. The model spreads the tokens evenly, adds the fetched keys by
the lengths' histogram, and sizes memory for the longest document.
"""

from dataclasses import replace

import numpy as np

from autotune.cost.topology import Topology
from profiles.degrees import spanned
from trainer.layout.documents.dealing import LEAST_PART
from trainer.layout.documents.step import POOL_RANKS, mixer_groups
from trainer.layout.ranges import Groups
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.plan import BlockOptions

BESIDE = 0.25  # About this share of a mixer's time is for whole documents, which are computed while the rest travel.
FETCH_COPIES = 3  # The rows that arrive are copied twice before a kernel reads them.


def as_placed(layout: Layout) -> Layout:
    """When documents are placed, cp is the same as tp 1."""
    mixers = [block for block in layout.shape.layer_blocks if layout.options_of(block.name).split == "cp"]
    return replace(layout, groups=layout.groups | {block.name: mixer_groups(layout, block) for block in mixers})


def _width(block: Block, degree: int) -> float:
    """Counts the elements of one token that a rank fetches."""
    if kernel := block.kernel:
        return -(-kernel.kv_heads // degree) * (kernel.key_size + kernel.value_size)
    return sum(param.shape[param.dim] for param in block.matrices) / degree


def fetch_s(on: Topology, block: Block, groups: Groups, options: BlockOptions, tokens: float, busy_s: float) -> float:
    """Returns what the exchanges add to a forward and a backward of `busy_s`, in which each group has `tokens`."""
    load, degree = on.costs.documents, max(map(len, groups))
    if not load or not block.mixes_sequence or (count := round(len(groups) * on.mean_multiplicity)) == 1:
        return 0.0
    share = load.spanned(tokens, count, block.window)[0 if block.kernel else 1]
    if not (size_bytes := on.costs.token_bytes * share * tokens * _width(block, degree)):
        return 0.0
    peers = min(count, max(POOL_RANKS // degree, 2))
    hosts = min(
        max(spanned(on.hosts, range(groups[-1].stop)), peers * degree // max(on.hosts or (peers * degree,))), peers
    )
    # An all-to-all's size includes the part that a rank keeps.
    each_s = on.costs.collective_s("all_to_all", peers, degree, size_bytes * peers / (peers - 1), hosts)
    return on.costs.exposed_s((2 + (options.recompute is True)) * each_s, BESIDE * busy_s)


def fetched_bytes(on: Topology, block: Block, groups: Groups, options: BlockOptions, tokens: float) -> np.ndarray:
    """Returns the saved and the peak bytes that the longest document adds, beside a group's own `tokens`."""
    load, count = on.costs.documents, round(len(groups) * on.mean_multiplicity)
    if not load or not block.mixes_sequence or count == 1 or load.longest < 2 * LEAST_PART:
        return np.zeros((2, 1))
    rows = min(load.longest, tokens + 2 * (block.window or load.longest)) if block.kernel else tokens
    size = on.costs.token_bytes * rows * _width(block, max(map(len, groups)))
    saved = size if block.kernel and options.recompute is not True else 0
    return np.array([[saved], [FETCH_COPIES * size]])
