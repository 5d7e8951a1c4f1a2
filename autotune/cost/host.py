"""The host's time to issue a block's forward and backward to a GPU, which cannot run them any faster.

`benchmarks/cuda/host.py` measures the table on the null GPU, as differences between plans. See docs/gpu.md.
"""

from typing import NamedTuple

from trainer.layout.shape import Block
from trainer.layout.splits.base import recomputation
from trainer.plan import BlockOptions

# The table is scaled to a host on which a layer of stock transformers' Llama takes this long. That is an assumption,
# between the 0.56 and the 1.8 ms that two processors have measured.
STOCK_LAYER_S = 1e-3
DRIVER_S = 4e-6  # This time for a launch is assumed, since the null GPU's driver takes no time.


class HostTerm(NamedTuple):
    time_s: float
    launches: int


TERMS = {
    "dense": HostTerm(530e-6, 23),  # A block in a group of one.
    "experts": HostTerm(1770e-6, 117),
    "gather": HostTerm(305e-6, 3),  # What a group adds to a block, by its exchange of tokens.
    "cp": HostTerm(1680e-6, 32),
    "ep_all_to_all": HostTerm(1770e-6, 50),
    "chunk": HostTerm(255e-6, 17),  # For each past the first, where only the projections run in chunks.
    "light": HostTerm(1030e-6, 3),
    "recompute": HostTerm(1180e-6, 7),
    "zero": HostTerm(435e-6, 15),  # At stage 3. Offloaded state is assumed to take as much.
    "lora": HostTerm(245e-6, 31),
}


def term_s(name: str) -> float:
    return TERMS[name].time_s + DRIVER_S * TERMS[name].launches


def host_s(block: Block, options: BlockOptions, group_size: int) -> float:
    """`options` must be fitted to the group, and have ZeRO only if the block has replicas.

    A recurrent mixer was not measured, and counts as a dense block.
    """
    module_s, again = term_s("experts" if block.top_k else "dense"), recomputation(block, options)
    module_s += term_s("lora") * any(param.is_adapter for param in block.params)
    module_s += term_s("light" if again == "light" else "recompute") * bool(again)
    exchange_s = term_s(options.split if options.split in TERMS else "gather") * (group_size > 1)
    whole_s = term_s("chunk") if block.projected else module_s + exchange_s
    chunk_s = exchange_s if options.split == "cp" else whole_s
    return module_s + exchange_s + (options.chunks - 1) * chunk_s + term_s("zero") * (options.zero_stage > 1)
