"""The shapes of a shard's matmuls, and its attention's work, from the model's config alone."""

import math
from functools import cache
from itertools import starmap
from statistics import NormalDist
from typing import NamedTuple

from trainer.data.workload import Workload
from trainer.layout.shape import Param
from trainer.layout.splits import split_of
from trainer.layout.splits.base import ShardSize
from trainer.models.source import ModelSource
from trainer.plan import SplitName
from trainer.tables import Uncut

STATE_PRODUCTS = 4  # A recurrent mixer's multiplications for a token, for each element of its state.
LOAD_SPREAD = 0.25  # The standard deviation of an expert's tokens is assumed to be this share of their mean.


class Product(NamedTuple):
    """A shard's matrix, or one for each of its experts."""

    matrices: int
    rows: float  # Each matrix takes so many for each token of the group.
    inner: int
    outer: int

    @property
    def elements(self) -> int:
        return self.matrices * self.inner * self.outer


def slowest_of(count: int) -> float:
    """Returns by how many standard deviations the largest of so many draws exceeds their mean, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def busiest_load(experts: int, ranks: int) -> float:
    """Returns the busiest rank's tokens over the mean, if each of these ranks has so many experts."""
    return 1 + LOAD_SPREAD * slowest_of(ranks) / math.sqrt(experts)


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
