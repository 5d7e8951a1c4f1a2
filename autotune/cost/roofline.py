"""A shard's time and memory on a known GPU, from its arithmetic and the bytes that it moves. See docs/prediction.md."""

from functools import cache
from typing import NamedTuple

import numpy as np

from autotune.cost.lookup import OPTIMIZER_BYTES, HardwareCosts
from profiles.known import Gpu
from profiles.network import Network
from trainer.layout.shape import Block
from trainer.layout.splits import ShardSize, loss_chunks, split_of
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions
from trainer.tables import Uncut


class Fit(NamedTuple):
    """The first two are fitted to published runs of a 1B model on H100s, and are taken to hold for every GPU."""

    matmul: float = 0.448  # The share of the peak that a product reaches.
    launch_s: float = 2.12e-3
    overlap: float = 0.5  # Assumed. It is a trainer's own, and that of those runs fits to 0.


FITTED = Fit()
ATTENTION = 0.6  # Assumed: attention's speed over a product's,
MEMORY = 0.8  # and the share of the memory's bandwidth that a kernel reaches.
STATE_PRODUCTS = 4  # Assumed: a recurrent mixer's multiplications for a token, for each element of its state.


class Arithmetic:
    def __init__(self, source: ModelSource, seq_len: int) -> None:
        self.shape, self._config, self._seq_len = source.shape, source.text_config, seq_len
        self.trained = not source.lora  # Whether the matrices get gradients. The adapters' own products are left out.
        self.blocks = {block.name: block for block in source.shape.blocks}
        self.shard = cache(lambda name, units: self._shard(self.blocks[name], units))

    def _shard(self, block: Block, units: int) -> ShardSize:
        hidden = self.shape.hidden
        if block.layer is None:
            weights = self.shape.vocabulary * units // block.units * (hidden + block.more_out)
            return ShardSize(weights, weights if block.kind == "head" else 0, 0, 0, 0, 0)
        # Heads that do not divide may straddle one more KV head, and the slowest shard counts.
        firsts = range(block.units - units + 1 if block.kind == "attn" and block.units % units else 1)
        held = {p: max(p.elements(*p.spans(range(n, n + units), block.units)) for n in firsts) for p in block.matrices}
        output, *inputs = [count * block.share_used(param) for param, count in held.items()] or [0]
        width = hidden if isinstance(block.table, Uncut) else output / hidden
        window = getattr(self._config, "sliding_window", None) if block.variant != "full_attention" else None
        reach = min(window or self._seq_len, self._seq_len)
        keys = reach - reach**2 / (2 * self._seq_len)  # That a token sees, on average.
        scores = width * (STATE_PRODUCTS * block.state_size or 2 * keys) if block.mixes_sequence else 0
        used = output + sum(inputs)
        return ShardSize(sum(held.values()), used, sum(inputs) / hidden, output / hidden, scores, block.top_k)

    @property
    def token_flops(self) -> float:
        """Forward and backward, with causal attention and no recomputation."""
        whole = (self.shard(name, block.units) for name, block in self.blocks.items())
        return 2 * sum((3 if self.trained else 2) * shard.used + 3 * shard.scores for shard in whole)


class Roofline(HardwareCosts):
    token_bytes = 2

    def __init__(self, gpu: Gpu, network: Network, arithmetic: Arithmetic, fit: Fit = FITTED) -> None:
        self._network, self._arithmetic, self.launch_s, self.overlap = network, arithmetic, fit.launch_s, fit.overlap
        self._product_s, self._byte_s = 2 / (fit.matmul * gpu.flops), 1 / (MEMORY * gpu.memory_bytes_per_s)
        self.element_s = OPTIMIZER_BYTES * self._byte_s

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        return self._network.time_s(op, ranks, hosts, size_bytes)

    def shard_s(self, block: str, degree: int, units: int, tokens: int) -> np.ndarray:
        """Norms, activations and the loss are fused. Each pass reads the weights, and adds to fp32 gradients."""
        shard, hidden = self._arithmetic.shard(block, units), self._arithmetic.shape.hidden
        products_s = tokens * (shard.used + shard.scores / ATTENTION) * self._product_s
        frozen = not self._arithmetic.trained
        moved = 8 * hidden * tokens / degree
        if block == "embed":
            return np.array([6, 16]) * hidden * tokens * self._byte_s
        if block == "head":  # Its gradients come with the loss, a chunk at a time.
            chunks = -(-tokens // loss_chunks(1, hidden)[0].stop)
            loss_bytes = 6 * shard.weights / hidden * tokens + 12 * shard.weights * chunks
            if frozen:
                products_s, loss_bytes = products_s * 2 / 3, loss_bytes - 8 * shard.weights * chunks
            return np.array([3 * products_s + (moved + loss_bytes) * self._byte_s, 2 * moved * self._byte_s])
        moved += 2 * tokens * (shard.inputs + shard.output + 4 * shard.experts * hidden)
        weight_bytes = np.array([2, 2 if frozen else 10]) * (shard.weights if tokens else 0)
        saved_s = np.array([0, tokens * shard.used * self._product_s if frozen else 0])
        return np.array([1, 2]) * products_s - saved_s + (np.array([1, 2]) * moved + weight_bytes) * self._byte_s

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        own = self._arithmetic.blocks[block]
        size = self._arithmetic.shard(block, units)
        hidden = self._arithmetic.shape.hidden
        return np.array(split_of(own).activation_bytes(own, options, size, hidden, tokens, degree))
