"""The times of single kernels on a known GPU. `benchmarks.cost.kernels` fits them to published tables.

The constants here say how a kernel's speed depends on its shape. They are fitted on the H100, and serve every GPU.
The functions also take arrays of shapes.
"""

from typing import Any, NamedTuple

import numpy as np

from profiles.known import MATMUL_DEPTHS, Gpu

TILE = 128, 64, 128  # A matmul computes whole tiles: of rows, of the inner width, and of the outer.
HEAD_SIZES = 64, 128, 256
# Fused element-wise kernels reach these shares of the memory's bandwidth, by the bytes that they must move.
FORWARD_SHARE, BACKWARD_SHARE, LOSS_SHARE = 0.88, 0.38, 0.24
SPEED_SPREAD = 0.034  # A GPU's speed under load has this standard deviation, by the scatter of a B200's large matmuls.


class MatmulShape(NamedTuple):
    launch_s: float = 2.7e-6
    memory_share: float = 0.8  # A thin matmul reaches this share of the memory's bandwidth.
    sharpness: float = 3.7  # Its time is this norm of the arithmetic's time and the memory's.


class AttentionShape(NamedTuple):
    launch_s: float = 16e-6
    idle_queries: float = 9200  # Processors that have no work in the last wave cost as much as so many more queries.
    narrow: float = 0.78  # This is the speed with heads of 64, over that with heads of 128,
    wide: float = 1.16  # and this with heads of 256.


MATMUL, ATTENTION = MatmulShape(), AttentionShape()


def matmul_s(
    gpu: Gpu,
    rows: Any,
    inner: Any,
    outer: Any,
    result_bytes: Any = 2,
    matrices: Any = 1,
    share: float = 1.0,
    shape: MatmulShape = MATMUL,
) -> Any:
    """Times one kernel for so many `matrices`, which reaches this `share` of the rate of a short burst."""
    tiled = 2.0 * matrices
    for size, tile in zip((rows, inner, outer), TILE, strict=True):
        tiled = tiled * -(-size // tile) * tile
    arithmetic_s = tiled / (1e12 * share * np.interp(inner, MATMUL_DEPTHS, gpu.matmul_tflops))
    moved_bytes = matrices * (2 * inner * (rows + outer) + result_bytes * rows * outer)
    memory_s = moved_bytes / (shape.memory_share * gpu.memory_bytes_per_s)
    both_s = (arithmetic_s**shape.sharpness + memory_s**shape.sharpness) ** (1 / shape.sharpness)
    return (shape.launch_s + both_s) * (tiled > 0)


def grouped_s(gpu: Gpu, rows: Any, inner: Any, outer: Any, result_bytes: Any, matrices: Any) -> Any:
    share, each_s = gpu.training.grouped_share, gpu.training.expert_s
    return matmul_s(gpu, rows, inner, outer, result_bytes, matrices, share) + matrices * each_s * (rows * inner > 0)


def attention_s(gpu: Gpu, queries: Any, keys: Any, size: Any, backward: bool, shape: AttentionShape = ATTENTION) -> Any:
    """`queries` counts those of all heads, and each sees so many `keys` on average. A backward has five products."""
    share, idle_keys = gpu.training.attention[backward]
    rate = 1e12 * share * np.median(gpu.matmul_tflops) * np.interp(size, HEAD_SIZES, (shape.narrow, 1, shape.wide))
    return shape.launch_s + (10 if backward else 4) * (queries + shape.idle_queries) * (keys + idle_keys) * size / rate
