"""Times attention on a job's long documents, which a probe's few tokens cannot hold.

A probe's samples are then given the time of the keys that its tokens did not see.
"""

from functools import cache
from statistics import median

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from profiles.format import BlockSample
from trainer.batch import Batch
from trainer.blocks.attention.tiles import ANY_SHAPE
from trainer.comm.clock import Stopwatch
from trainer.comm.world import DTYPES, default_precision
from trainer.layout.documents.load import DocumentLoad, histogram, mean_keys
from trainer.layout.shape import Block, ModelShape

SHORTEST, LONGEST = 256, {"cpu": 4096, "cuda": 32768}
REPEATS = 3


def _pair_s(readers: int, size: int, length: int, device: torch.device) -> tuple[float, float]:
    """Returns the forward's and the backward's time for a query and a key, in one head."""
    dtype = DTYPES[default_precision(device.type)]
    sizes = ((1, heads, length, size) for heads in (readers, 1, 1))
    query, key, value = (torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in sizes)
    watch = Stopwatch(device)
    for _ in range(1 + REPEATS):
        with sdpa_kernel(ANY_SHAPE):
            output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        watch.mark("forward")
        output.backward(query.detach())
        watch.mark("backward")
    laps_s = [lap_s / (readers * length**2 / 2) for _, lap_s in watch.laps_s()]
    return median(laps_s[2::2]), median(laps_s[3::2])


class LongDocuments:
    """`rows` are those that the probes run on."""

    def __init__(self, shape: ModelShape, load: DocumentLoad, rows: Batch, device: torch.device) -> None:
        self._blocks, self._load, self._device = {block.name: block for block in shape.blocks}, load, device
        documents = rows.documents()
        assert documents
        self._probed, self._pair_s = histogram(documents.lengths), cache(_pair_s)

    def _token_s(self, block: Block) -> tuple[float, ...]:
        assert block.kernel
        keys = mean_keys(self._load.lengths, block.window)
        length = min(max(2 ** round(2 * keys).bit_length() // 2, SHORTEST), LONGEST[self._device.type])
        # Eight heads at least, or a GPU would not be busy.
        readers = max(block.units // block.kernel.kv_heads, 8 if self._device.type == "cuda" else 1)
        more = max(keys - mean_keys(self._probed, block.window), 0)
        return tuple(more * each for each in self._pair_s(readers, block.kernel.key_size, length, self._device))

    def added_to(self, sample: BlockSample) -> BlockSample:
        if not (block := self._blocks[sample.block]).kernel or sample.recompute:
            return sample
        more_s = zip(("forward_s", "backward_s"), self._token_s(block), strict=True)
        work = sample.tokens * sample.units
        return sample.model_copy(update={key: getattr(sample, key) + work * token_s for key, token_s in more_s})
