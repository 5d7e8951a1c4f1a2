"""A shard's time and memory on a known GPU, from its arithmetic and the bytes that it moves. See docs/scale.md."""

from functools import cache
from typing import NamedTuple

import numpy as np

from autotune.search.lookup import OPTIMIZER_BYTES, Costs
from profiles.known import Gpu
from profiles.network import Network
from trainer.layout.shape import Block
from trainer.layout.tokens import loss_chunks
from trainer.models.source import ModelSource


class Fit(NamedTuple):
    """The first two are fitted to published runs of a 1B model on H100s, and are taken to hold for every GPU."""

    matmul: float = 0.503  # The share of the peak that a product reaches.
    launch_s: float = 2.07e-3
    overlap: float = 0.5  # Assumed. It is a trainer's own, and that of those runs fits to 0.


FITTED = Fit()
ATTENTION = 0.6  # Assumed: attention's speed over a product's,
MEMORY = 0.8  # and the share of the memory's bandwidth that a kernel reaches.


class Shard(NamedTuple):
    weights: float  # Its matrices' elements.
    used: float  # Those that a token is multiplied by: with experts, not all.
    inputs: float  # The widths of a token's products: from the input projections,
    output: float  # and into the output projection.
    scores: float  # Attention's multiplications for a token.
    experts: int  # For a token. 0 if the block has none.


class Arithmetic:
    def __init__(self, source: ModelSource, seq_len: int) -> None:
        self.shape, self._config, self._seq_len = source.shape, source.config, seq_len
        self.blocks = {block.name: block for block in source.shape.blocks}
        self.shard = cache(lambda name, units: self._shard(self.blocks[name], units))

    def _shard(self, block: Block, units: int) -> Shard:
        hidden = self.shape.hidden
        if block.layer is None:
            return Shard(units * hidden, units * hidden * (block.kind == "head"), 0, 0, 0, 0)
        matrices = [p for p in block.params if p.segments and len(p.shape) > 1]
        # Heads that do not divide may straddle one more KV head, and the slowest shard counts.
        firsts = range(block.units - units + 1 if block.kind == "attn" and block.units % units else 1)
        output, *inputs = (
            max(p.elements(*p.spans(range(n, n + units), block.units)) for n in firsts) for p in matrices
        )
        experts = self._config.num_experts_per_tok if len(matrices[0].shape) == 3 else 0
        share, weights = experts / matrices[0].shape[0] if experts else 1, output + sum(inputs)
        window = getattr(self._config, "sliding_window", None) if block.variant != "full_attention" else None
        reach = min(window or self._seq_len, self._seq_len)
        keys = reach - reach**2 / (2 * self._seq_len)  # That a token sees, on average.
        scores = 2 * keys * output / hidden * (block.kind == "attn")
        return Shard(weights, share * weights, share * sum(inputs) / hidden, share * output / hidden, scores, experts)

    @property
    def token_flops(self) -> float:
        """Forward and backward, with causal attention and no recomputation."""
        whole = (self.shard(name, block.units) for name, block in self.blocks.items())
        return 6 * sum(shard.used + shard.scores for shard in whole)


class Roofline(Costs):
    token_bytes = 2

    def __init__(self, gpu: Gpu, network: Network, arithmetic: Arithmetic, fit: Fit = FITTED) -> None:
        self._network, self._arithmetic, self.launch_s, self.overlap = network, arithmetic, fit.launch_s, fit.overlap
        self._product_s, self._byte_s = 2 / (fit.matmul * gpu.flops), 1 / (MEMORY * gpu.memory_bytes_per_s)
        self.element_s = OPTIMIZER_BYTES * self._byte_s

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        return self._network.time_s(op, ranks, hosts, size_bytes)

    def shard_s(self, block: str, degree: int, units: int, tokens: int) -> np.ndarray:
        """Norms, activations and the loss count as fused kernels. Each pass casts the fp32 weights, and adds to their
        fp32 gradients."""
        shard, hidden = self._arithmetic.shard(block, units), self._arithmetic.shape.hidden
        products_s = tokens * (shard.used + shard.scores / ATTENTION) * self._product_s
        moved = 14 * hidden * tokens / degree
        if block == "embed":
            return np.array([1, 2]) * 10 * hidden * tokens * self._byte_s
        if block == "head":  # Its gradients come with the loss, a chunk at a time.
            chunks = -(-tokens // loss_chunks(1, hidden)[0].stop)
            loss_bytes = 20 * units * tokens + shard.weights * (6 * bool(tokens) + 12 * chunks)
            return np.array([3 * products_s + (moved + loss_bytes) * self._byte_s, 2 * moved * self._byte_s])
        moved += 2 * tokens * (shard.inputs + shard.output + 4 * shard.experts * hidden)
        moved_s = (np.array([1, 2]) * moved + np.array([6, 18]) * shard.weights * bool(tokens)) * self._byte_s
        return np.array([1, 2]) * products_s + moved_s

    def shard_bytes(self, block: str, recompute: bool, degree: int, units: int, tokens: int) -> np.ndarray:
        """Of this trainer in bf16, over its fp32 residual stream. The tests compare it with the trainer's own count."""
        shard, hidden = self._arithmetic.shard(block, units), self._arithmetic.shape.hidden
        gathered, own = hidden * tokens, hidden * tokens / degree
        if block == "embed":
            return np.array([6 * own, 10 * gathered + 18 * own])
        if block == "head":
            logits = 6 * units * min(tokens, loss_chunks(1, hidden)[0].stop)
            return np.array([9 * own, 4 * shard.weights + logits + 4 * gathered + 8 * own])
        gated = block.endswith("mlp") and shard.inputs > 1.5 * shard.output
        saved = 2 * gathered + 8 * own + 2 * tokens * (shard.inputs + (1 + gated) * shard.output)
        if shard.experts:  # Their casts are kept, and each token's copies on the way in and out.
            saved += 2 * shard.weights + 4 * shard.experts * gathered
        peak = saved + 3 * gathered + 4 * own + 4 * tokens * shard.output + 1.5 * shard.weights
        return np.array([12 * own, peak + 6 * own] if recompute else [saved, peak])
