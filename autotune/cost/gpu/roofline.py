"""A shard's time and memory on a known GPU, from the kernels that it runs and the bytes that it keeps."""

import math
from functools import cache

import numpy as np

from autotune.cost.gpu.arithmetic import Arithmetic, slowest_of
from autotune.cost.gpu.kernels import (
    BACKWARD_SHARE,
    FORWARD_SHARE,
    HEAD_SIZES,
    LOSS_SHARE,
    SPEED_SPREAD,
    attention_s,
    grouped_s,
    matmul_s,
)
from autotune.cost.lookup import HardwareCosts, assumed_offload
from profiles.known import Gpu
from profiles.network import Network
from trainer.layout.shape import Block
from trainer.layout.splits import split_of
from trainer.layout.splits.vocabulary import loss_chunk_tokens
from trainer.layout.state import UPDATE_BYTES
from trainer.plan import BlockOptions, SplitName

# These are assumed. None is fitted to a step's time.
OVERLAP = 0.5  # Compute beside a collective hides this share of it, since they share the processors and the memory.
SEND_OVERLAP = 0.9  # A send between two stages takes far fewer processors.
RECURRENCE = 0.6  # A recurrence reaches this share of a matmul's rate.
PACKED = 0.6  # Packed rows get FlashAttention 2. From Hopper on, that has this share of the best kernel's rate.
LAUNCH_S = 12e-6  # Each matmul of a loop over experts takes this long at least.
UNPACK_BYTES = {"nf4": 4, "fp4": 4, "mxfp4": 16}  # To unpack an element reads and writes so much.
BACKWARD_BYTES = 1.6  # A norm's or an activation's backward moves so many times the bytes of its forward.


class Roofline(HardwareCosts):
    token_bytes, overlap = 2, OVERLAP

    def __init__(
        self, gpu: Gpu, network: Network, arithmetic: Arithmetic, ranks_on_host: int = 8, world_size: int = 1
    ) -> None:
        self.offload = assumed_offload(gpu.host_bytes_per_s, ranks_on_host)
        self._gpu, self._network, self._arithmetic = gpu, network, arithmetic
        self._in_training = Network(dict(gpu.training.collectives if network.inside == gpu.network.inside else ()))
        self._slowest = 1 + SPEED_SPREAD * slowest_of(world_size)  # Each step waits for the slowest rank.
        self._bytes_s = 1 / (gpu.memory_bytes_per_s * np.array([FORWARD_SHARE, BACKWARD_SHARE]))  # By phase.
        self.attended_share, self.documents = arithmetic.workload.attended_share, arithmetic.workload.load
        self.element_s = UPDATE_BYTES * float(self._bytes_s[0])
        classes = arithmetic.shape.classes.items()
        self.splits = {(name, split) for name, (block, *_) in classes for split in block.splits[1:]}
        self.splits -= {(name, "cp") for name, _ in classes if self.documents}  # It would be the same as tp 1.
        self._shard_s, self._product_s = cache(self._time_s), cache(self._matmuls_s)

    @property
    def send_overlap(self) -> float:
        return SEND_OVERLAP

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        networks = [self._network] + [self._in_training] * (hosts == 1 and op in self._in_training.inside)
        return max(network.time_s(op, ranks, hosts, size_bytes) for network in networks)

    def shard_s(self, block: str, degree: int, units: int, tokens: int, split: SplitName = "tp") -> np.ndarray:
        return self._slowest * self._shard_s(block, degree, units, tokens, split)

    def _matmuls_s(self, rows: float, inner: int, outer: int, matrices: int = 1) -> np.ndarray:
        """Times the forward and the backward. A weight's gradient is read and written in fp32."""

        def one_s(*sizes: *tuple[float, float, float, int]) -> float:
            if matrices == 1:
                return float(matmul_s(self._gpu, *sizes, share=self._gpu.training.sustained))
            looped_s = matrices * LAUNCH_S * (not self._gpu.groups_matmuls)
            return max(float(grouped_s(self._gpu, *sizes, matrices)), looped_s)

        weight_s = one_s(outer, rows, inner, 8) if self._arithmetic.trained else 0
        return np.array([one_s(rows, inner, outer, 2), one_s(rows, outer, inner, 2) + weight_s])

    def _mixing_s(self, block: Block, scores: float) -> np.ndarray:
        """Times attention's kernel or a recurrence, whose forward has so many multiplications."""
        gpu, workload = self._gpu, self._arithmetic.workload
        if block.state_size:
            rate = 1e12 * RECURRENCE * gpu.training.sustained * float(np.median(gpu.matmul_tflops))
            return np.array([2, 4]) * scores / rate
        keys = workload.mean_keys(block.window)
        size = (block.kernel.key_size + block.kernel.value_size) / 2 if block.kernel else HEAD_SIZES[1]
        queries = scores / (2 * keys * (block.kernel.value_size if block.kernel else size))
        packed = gpu.groups_matmuls and (self.documents or self.attended_share < 1)
        times_s = np.array([attention_s(gpu, queries, keys, size, backward) for backward in (False, True)])
        return times_s / (PACKED if packed else 1)

    def _time_s(self, name: str, degree: int, units: int, tokens: int, split: SplitName) -> np.ndarray:
        """Norms, activations and the loss are fused."""
        shard, hidden = self._arithmetic.shard(name, units, split, degree), self._arithmetic.shape.hidden
        moved, (byte_s, back_byte_s) = 8 * hidden * tokens / degree, self._bytes_s
        if name == "embed" or not tokens:
            return np.array([6 * byte_s, 16 * byte_s]) * hidden * tokens
        if name == "head":  # Its gradients come with the loss, a chunk at a time.
            rows, chunks = int(shard.weights / hidden), math.ceil(tokens / loss_chunk_tokens(hidden))
            scored = tokens * self._arithmetic.workload.scored_share  # The others get no logits.
            products_s = chunks * self._product_s(scored / chunks, hidden, rows).sum()
            loss_s = 6 * rows * scored / (LOSS_SHARE * self._gpu.memory_bytes_per_s)
            return np.array([products_s + loss_s + moved * byte_s, BACKWARD_BYTES * moved * back_byte_s])
        block: Block = self._arithmetic.blocks[name]
        total_s = self._mixing_s(block, tokens * shard.scores) if shard.scores else np.zeros(2)
        for param, each in self._arithmetic.products(name, units, split, degree).items():
            total_s += self._product_s(each.rows * tokens, each.inner, each.outer, each.matrices)
            if param.quantized:
                total_s += UNPACK_BYTES[param.quantized.format] * each.elements * byte_s
            if block.is_routed(param) and self._arithmetic.trained:  # Their gradient is made in bf16, and then added.
                total_s[1] += 4 * each.elements * byte_s
        moved += 2 * tokens * (shard.inputs + shard.output + 3 * shard.experts * hidden)
        copied = {"cp": 4 * shard.inputs + 2 * shard.output, "ep_all_to_all": 3 * min(shard.experts, 1) * hidden}
        packed = 2 * tokens * copied.get(split, 0)  # An all-to-all needs these copies.
        return np.asarray(total_s + np.array([1, BACKWARD_BYTES]) * moved * self._bytes_s + packed * byte_s)

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        own, hidden = self._arithmetic.blocks[block], self._arithmetic.shape.hidden
        size = self._arithmetic.shard(block, units, options.split, degree)
        saved, peak = split_of(own, options.split).activation_bytes(own, options, size, hidden, tokens, degree)
        products = self._arithmetic.products(block, units, options.split, degree) if own.layer is not None else {}
        return np.array([saved, peak + 2 * sum(each.elements for param, each in products.items() if param.quantized)])
