"""A shard's time and memory on a known GPU, from its arithmetic and the bytes that it moves. See docs/prediction.md."""

import math
from functools import cache
from itertools import starmap
from typing import NamedTuple

import numpy as np

from autotune.cost.lookup import HardwareCosts, assumed_offload
from profiles.known import MATMUL_DEPTHS, SMALLEST_MATMUL, Gpu
from profiles.network import Network
from trainer.data.workload import Workload
from trainer.layout.shape import Block, Param
from trainer.layout.splits import split_of
from trainer.layout.splits.base import ShardSize
from trainer.layout.splits.vocabulary import loss_chunk_tokens
from trainer.layout.state import UPDATE_BYTES
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, SplitName
from trainer.tables import Uncut

# These are assumed. None is fitted to a step's time.
ATTENTION = 0.6  # Attention's speed over a large matmul's.
MEMORY = 0.8  # The share of the memory's bandwidth that a kernel reaches.
OVERLAP = 0.5  # The share of a collective that compute beside it hides.
LAUNCH_S = 12e-6  # Each matmul of a loop over experts takes this long at least.
TILE = 128, 64, 128  # A matmul computes whole tiles: of rows, of the inner width, and of the outer.
STATE_PRODUCTS = 4  # A recurrent mixer's multiplications for a token, for each element of its state.
UNPACK_BYTES = {"nf4": 4, "fp4": 4, "mxfp4": 16}  # To unpack an element reads and writes so much.
LOAD_SPREAD = 0.25  # The standard deviation of an expert's tokens, over their mean.


class Product(NamedTuple):
    """A shard's matrix, or one for each of its experts."""

    matrices: int
    rows: float  # Each matrix takes so many for each token of the group.
    inner: int
    outer: int

    @property
    def elements(self) -> int:
        return self.matrices * self.inner * self.outer


def busiest_load(experts: int, ranks: int) -> float:
    """Returns the busiest rank's tokens over the mean, if each of these ranks has so many experts."""
    return 1 + LOAD_SPREAD * math.sqrt(2 * math.log(ranks) / experts)


class Arithmetic:
    def __init__(self, source: ModelSource, seq_len: int, workload: Workload | None = None) -> None:
        """With no `workload`, each row is one document of `seq_len` tokens, and all of them are scored."""
        self.shape = source.shape
        self.workload = workload or Workload.plain(seq_len)
        self.trained = not source.lora  # Whether the matrices get gradients. The adapters' own products are left out.
        self.blocks = {block.name: block for block in source.shape.blocks}
        self.shard, self.products = cache(self._shard), cache(self._products)

    def _products(self, name: str, units: int, split: SplitName = "tp", degree: int = 1) -> dict[Param, Product]:
        block = self.blocks[name]
        strategy, found = split_of(block, split), {}
        width = units if split == "tp" else max(map(len, strategy.widths(block, degree)))
        # Heads that do not divide may straddle one more KV head, and the slowest shard counts.
        firsts = range(block.units - width + 1 if block.kind == "attn" and block.units % width else 1)
        for param in (p for p in block.matrices if len(p.shape) == 3 or not block.is_routed(p)):
            *experts, outer, inner = max(param.shape_of(*param.spans(range(n, n + width), block.units)) for n in firsts)
            rows = block.share_used(param)
            if split != "tp" and block.is_routed(param):
                found[param] = Product(units, rows * busiest_load(units, degree), *param.shape[:0:-1])
            else:
                found[param] = Product(math.prod(experts), rows / (degree if strategy.local else 1), inner, outer)
        return found

    def _shard(self, name: str, units: int, split: SplitName = "tp", degree: int = 1) -> ShardSize:
        block, hidden = self.blocks[name], self.shape.hidden
        if block.layer is None:
            weights = self.shape.vocabulary * units // block.units * (hidden + block.more_out)
            return ShardSize(weights, weights * self.workload.scored_share if block.kind == "head" else 0, 0, 0, 0, 0)
        products = self.products(name, units, split, degree)
        routed: float = block.top_k
        if split == "ep":  # With no wait for the sizes, its buffers have room for any routing.
            routed = min(block.top_k, units)
        elif split == "ep_all_to_all":
            routed = units * products[block.params[0]].rows

        def columns(param: Param, each: Product) -> float:
            """Counts a token's columns on the sharded side of the matrix."""
            if block.is_routed(param):
                return routed * each.inner * each.outer / block.expert_width
            if len(param.shape) == 2 and not isinstance(block.table, Uncut):
                return each.rows * (each.outer, each.inner)[param.dim]
            return math.prod(each) / hidden

        output, *inputs = list(starmap(columns, products.items())) or [0]
        width = hidden if isinstance(block.table, Uncut) else output
        width *= degree * units / block.units if split == "cp" else 1  # Its heads need not be an even share.
        keys = self.workload.mean_keys(block.window)
        scores = width * (STATE_PRODUCTS * block.state_size or 2 * keys) if block.mixes_sequence else 0
        weights = sum(each.elements for each in products.values())
        return ShardSize(weights, sum(map(math.prod, products.values())), sum(inputs), output, scores, routed)

    @property
    def token_flops(self) -> float:
        """Counts the forward and the backward, with causal attention and no recomputation."""
        whole = (self.shard(name, block.units) for name, block in self.blocks.items())
        return 2 * sum((3 if self.trained else 2) * shard.used + 3 * shard.scores for shard in whole)


def matmul_s(gpu: Gpu, rows: float, inner: float, outer: float, result_bytes: int = 2) -> float:
    """Uses the measured rate. A matmul with more bytes to a FLOP than the smallest measured one is slower."""
    if not rows * inner * outer:
        return 0.0
    rate = 1e12 * float(np.interp(inner, MATMUL_DEPTHS, gpu.matmul_tflops))

    def terms_s(m: float, k: float, n: float, result_bytes: int) -> tuple[float, float]:
        tiled = math.prod(math.ceil(size / tile) * tile for size, tile in zip((m, k, n), TILE, strict=True))
        return 2 * tiled / rate, (2 * k * (m + n) + result_bytes * m * n) / (MEMORY * gpu.memory_bytes_per_s)

    (arithmetic_s, memory_s), smallest = terms_s(rows, inner, outer, result_bytes), terms_s(*SMALLEST_MATMUL, 2)
    return max(arithmetic_s, memory_s, (arithmetic_s + memory_s) * smallest[0] / sum(smallest))


class Roofline(HardwareCosts):
    token_bytes, overlap = 2, OVERLAP

    def __init__(self, gpu: Gpu, network: Network, arithmetic: Arithmetic, ranks_on_host: int = 8) -> None:
        self.offload = assumed_offload(gpu.host_bytes_per_s, ranks_on_host)
        self._gpu, self._network, self._arithmetic = gpu, network, arithmetic
        self._score_s = 2e-12 / (ATTENTION * float(np.median(gpu.matmul_tflops)))
        self._byte_s = 1 / (MEMORY * gpu.memory_bytes_per_s)
        self.attended_share, self.documents = arithmetic.workload.attended_share, arithmetic.workload.load
        self.element_s = UPDATE_BYTES * self._byte_s
        classes = arithmetic.shape.classes.items()
        self.splits = {(name, split) for name, (block, *_) in classes for split in block.splits[1:]}
        self.splits -= {(name, "cp") for name, _ in classes if self.documents}  # It would be the same as tp 1.
        self._shard_s, self._product_s = cache(self._time_s), cache(self._matmuls_s)

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        return self._network.time_s(op, ranks, hosts, size_bytes)

    def shard_s(self, block: str, degree: int, units: int, tokens: int, split: SplitName = "tp") -> np.ndarray:
        return self._shard_s(block, degree, units, tokens, split)

    def _matmuls_s(self, rows: float, inner: int, outer: int) -> np.ndarray:
        """Times the forward and the backward. A weight's gradient is read and written in fp32."""
        weight_s = matmul_s(self._gpu, outer, rows, inner, 8) if self._arithmetic.trained else 0
        return np.array([matmul_s(self._gpu, rows, inner, outer), matmul_s(self._gpu, rows, outer, inner) + weight_s])

    def _time_s(self, name: str, degree: int, units: int, tokens: int, split: SplitName) -> np.ndarray:
        """Norms, activations and the loss are fused."""
        shard, hidden = self._arithmetic.shard(name, units, split, degree), self._arithmetic.shape.hidden
        moved = 8 * hidden * tokens / degree
        if name == "embed" or not tokens:
            return np.array([6, 16]) * hidden * tokens * self._byte_s
        if name == "head":  # Its gradients come with the loss, a chunk at a time.
            rows, chunks = int(shard.weights / hidden), math.ceil(tokens / loss_chunk_tokens(hidden))
            scored = tokens * self._arithmetic.workload.scored_share  # The others get no logits.
            products_s = chunks * self._product_s(scored / chunks, hidden, rows).sum()
            return np.array([products_s + (moved + 6 * rows * scored) * self._byte_s, 2 * moved * self._byte_s])
        block: Block = self._arithmetic.blocks[name]
        total_s = np.array([1.0, 2.0]) * tokens * shard.scores * self._score_s
        for param, each in self._arithmetic.products(name, units, split, degree).items():
            looped = each.matrices > 1 and not self._gpu.groups_matmuls
            product_s = self._product_s(each.rows * tokens, each.inner, each.outer)
            total_s += each.matrices * np.maximum(product_s, np.array([1, 2]) * (LAUNCH_S if looped else 0))
            if param.quantized:
                total_s += UNPACK_BYTES[param.quantized.format] * each.elements * self._byte_s
            if block.is_routed(param) and self._arithmetic.trained:  # Their gradient is made in bf16, and then added.
                total_s[1] += 4 * each.elements * self._byte_s
        moved += 2 * tokens * (shard.inputs + shard.output + 3 * shard.experts * hidden)
        copied = {"cp": 4 * shard.inputs + 2 * shard.output, "ep_all_to_all": 3 * min(shard.experts, 1) * hidden}
        packed = 2 * tokens * copied.get(split, 0)  # An all-to-all needs these copies.
        return total_s + (np.array([1, 2]) * moved + packed) * self._byte_s

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        own, hidden = self._arithmetic.blocks[block], self._arithmetic.shape.hidden
        size = self._arithmetic.shard(block, units, options.split, degree)
        saved, peak = split_of(own, options.split).activation_bytes(own, options, size, hidden, tokens, degree)
        products = self._arithmetic.products(block, units, options.split, degree) if own.layer is not None else {}
        return np.array([saved, peak + 2 * sum(each.elements for param, each in products.items() if param.quantized)])
