"""These are the strategies by which a group shards a block. The trainer and the cost model both ask them.

A split has no state and imports no torch. It puts together the operations that blocks/block.py offers it.
"""

from trainer.layout.shape import Block
from trainer.layout.splits.base import Split
from trainer.layout.splits.context import ContextParallel
from trainer.layout.splits.experts import ExpertAllToAll, ExpertParallel
from trainer.layout.splits.tensor import TensorParallel
from trainer.layout.splits.vocabulary import VocabularyParallel
from trainer.plan import SplitName

VOCABULARY_PARALLEL, CONTEXT_PARALLEL = VocabularyParallel(), ContextParallel()
SPLITS: dict[SplitName, Split] = {
    "tp": TensorParallel(),
    "ep": ExpertParallel(),
    "ep_all_to_all": ExpertAllToAll(),
    "cp": CONTEXT_PARALLEL,
}


def split_of(block: Block, name: SplitName = "tp") -> Split:
    return VOCABULARY_PARALLEL if block.layer is None else SPLITS[name]


def usual_exchange(block: Block, group_size: int) -> SplitName:
    """Chooses the exchange for an entry that leaves it open.

    A gather never makes the host wait, but its traffic and its buffers on a GPU grow with the group, and an all-to-
    all's do not.
    """
    return "ep" if group_size <= min(2, block.top_k, block.units) else "ep_all_to_all"
