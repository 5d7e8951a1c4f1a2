"""Fits the known GPUs' kernels to published tables of single kernels: python -m benchmarks.cost.kernels [CASE...]

Each case prints what it fits, and gives the errors of what the source has stored. No step's time is read here.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from autotune.cost.gpu import kernels
from autotune.cost.gpu.kernels import AttentionShape, MatmulShape, attention_s, grouped_s, matmul_s
from benchmarks.report import Figures, report
from profiles.known import KNOWN, Gpu
from tests.public import DATA

H100, OPS = KNOWN["h100-sxm"], DATA / "gpu-ops"
# SimuMax times training's own kernels, for long enough that the clocks fall. Its A100 is on PCIe.
IN_TRAINING = {"b200": "b200_bf16_ceperm.json", "a100-sxm": "a100_pcie.json"}


def fitted(name: str, times_s: Callable[..., Any], measured_s: Any, stored: Sequence[float]) -> Figures:
    def errors(logs: np.ndarray) -> Any:
        return np.log(times_s(*np.exp(logs)) / measured_s)

    best = np.exp(least_squares(errors, np.log(stored), loss="soft_l1", f_scale=0.1).x)
    print(f"{name}: {len(measured_s):,} shapes fit {', '.join(f'{value:.3g}' for value in best)}")
    median, most = np.quantile(abs(times_s(*stored) / measured_s - 1), [0.5, 0.9])
    yield f"{name}: median error", median, "", True
    yield f"{name}: its 90th percentile", most, "", True


def _vllm(name: str, query: str) -> pd.DataFrame:
    return pd.read_parquet(next(OPS.glob(f"{name}*.parquet"))).query(query)


def _simumax(gpu: str, op: str) -> pd.DataFrame:
    table = json.loads((OPS / IN_TRAINING[gpu]).read_text())["accelerator"]["op"][op]
    return pd.DataFrame(
        {key: int(value) if value.isdigit() else value for key, value in re.findall(r"(\w+)=(\w+)", shape)}
        | {"rate": share * table["tflops"] * 1e12}
        for shape, share in table["accurate_efficient_factor"].items()
    )


def _with(gpu: Gpu, **changes: Any) -> Gpu:
    return gpu._replace(training=gpu.training._replace(**changes))


def matmuls(out: Path) -> Figures:
    def by_shape(*shape: float) -> Any:
        return matmul_s(H100, thin.m, thin.k, thin.n, shape=MatmulShape(*shape))

    def by_depth(gpu: Gpu, rows: pd.DataFrame, *tflops: float) -> Any:
        return matmul_s(gpu._replace(matmul_tflops=tflops), rows.m, rows.k, rows.n)

    def sustained(gpu: Gpu, rows: pd.DataFrame, share: float) -> Any:
        return matmul_s(gpu, rows.m, rows.k, rows.n, np.where(rows.layout == "NT", 8, 2), share=share)

    thin = _vllm("h100_sxm_gemm", "gemm_dtype == 'bfloat16' and m >= 256")
    yield from fitted("h100-sxm, widths from 32", by_shape, thin.latency / 1e3, kernels.MATMUL)
    for name, rows in pd.read_csv(DATA / "matmul/gemm_bf16.csv").groupby("hardware"):
        gpu = KNOWN[name]
        yield from fitted(f"{name}, bursts", partial(by_depth, gpu, rows), rows.latency_ms / 1e3, gpu.matmul_tflops)
    for name in IN_TRAINING:
        gpu, rows = KNOWN[name], _simumax(name, "matmul")
        measured_s = 2.0 * rows.m * rows.k * rows.n / rows.rate
        yield from fitted(f"{name}, sustained", partial(sustained, gpu, rows), measured_s, [gpu.training.sustained])
        large = (2.0 * rows.m * rows.k * rows.n > 3e12) & (rows.layout != "NT")
        yield f"{name}: scatter of the large ones' rates", np.log(rows.rate[large]).std(), "", True


def grouped(out: Path) -> Figures:
    def own(gpu: Gpu, sizes: Sequence[Any], share: float, each_s: float) -> Any:
        return grouped_s(_with(gpu, grouped_share=share, expert_s=each_s), *sizes)

    for name in IN_TRAINING:
        gpu, rows = KNOWN[name], _simumax(name, "group_matmul")
        weights, forward = rows.stage == "bwd_grad_w", rows.stage == "fwd"
        inner = np.select([weights, forward], [rows.M, rows.K], rows.N)
        sizes = np.where(weights, rows.N, rows.M), inner, np.where(forward, rows.N, rows.K), 2 + 6 * weights, rows.ng
        measured_s, stored = 2.0 * rows.ng * rows.M * rows.N * rows.K / rows.rate, gpu.training
        yield from fitted(name, partial(own, gpu, sizes), measured_s, [stored.grouped_share, stored.expert_s])

    def layer_s(share: float) -> Any:
        """vLLM's layer also has the activation, and sums each token's results."""
        gpu, pairs, width = (
            _with(H100, grouped_share=share),
            moe.num_tokens * moe.topk,
            moe.inter_size / moe.moe_tp_size,
        )
        sizes = (moe.hidden_size, 2 * width), (width, moe.hidden_size)
        moved_s = 2 * pairs * (3 * width + moe.hidden_size) / kernels.FORWARD_SHARE / gpu.memory_bytes_per_s
        return moved_s + sum(grouped_s(gpu, pairs / moe.num_experts, *each, 2, moe.num_experts) for each in sizes)

    even = "moe_dtype == 'bfloat16' and distribution == 'balanced' and num_tokens >= 2048 and moe_ep_size == 1"
    moe = _vllm("h100_sxm_moe", even)
    yield from fitted(
        "h100-sxm, bursts", layer_s, moe.latency / 1e3, [H100.training.grouped_share / H100.training.sustained]
    )


def attention(out: Path) -> Figures:
    def own(gpu: Gpu, sizes: Sequence[Any], backward: bool, share: float, idle_keys: float, *shape: float) -> Any:
        both = ((share, idle_keys),) * 2
        return attention_s(_with(gpu, attention=both), *sizes, backward, AttentionShape(*shape))

    long = "kv_cache_dtype == 'bfloat16' and isl >= 512 and head_dim <= 256 and batch_size * isl >= 2048"
    rows, (share, idle_keys) = _vllm("h100_sxm_attention", long), H100.training.attention[0]
    reach = np.minimum(rows.isl, rows.window_size.where(rows.window_size > 0, rows.isl))
    sizes = rows.batch_size * rows.isl * rows.num_heads, reach - reach**2 / 2 / rows.isl, rows.head_dim
    burst = share / H100.training.sustained, idle_keys, *kernels.ATTENTION
    yield from fitted("h100-sxm, forward bursts", partial(own, H100, sizes, False), rows.latency / 1e3, burst)
    for name in IN_TRAINING:
        for backward, op in enumerate(("sdp_fwd", "sdp_bwd")):
            gpu, rows = KNOWN[name], _simumax(name, op)
            sizes = rows.seq_len * rows.head_num, rows.seq_len / 2, (rows.qk_head_dim + rows.v_head_dim) / 2
            measured_s = (20.0 if backward else 8.0) * sizes[0] * sizes[1] * sizes[2] / rows.rate  # It counts no mask.
            times_s = partial(own, gpu, sizes, bool(backward))
            yield from fitted(f"{name}, {op}", times_s, measured_s, gpu.training.attention[backward])


def element_wise(out: Path) -> Figures:
    """Liger's fused kernels at their largest sizes, each with the bytes that an element must move in bf16."""
    table = pd.read_csv(OPS / "liger.csv").query("gpu_name.str.contains('H100') and metric_name == 'speed'")
    table = table.query("kernel_provider == 'liger'").sort_values("x_value")

    def element_s(kernel: str, mode: str) -> float:
        row = table.query("kernel_name == @kernel and kernel_operation_mode == @mode").iloc[-1]
        sizes = json.loads(row.extra_benchmark_config_str)
        return row.y_value_50 / 1e3 / (row.x_value * sizes["S"] * sizes["B"])

    moved = {"megatron_rms_norm": (4, 6), "megatron_swiglu": (6, 10)}
    forward_s = np.array([element_s(kernel, "forward") for kernel in moved])
    backward_s = np.array([element_s(kernel, "full") for kernel in moved]) - forward_s
    loss_s = np.array([element_s("megatron_cross_entropy", "full")])
    least_s = np.transpose(list(moved.values())) / H100.memory_bytes_per_s
    yield from fitted("forward", lambda share: least_s[0] / share, forward_s, [kernels.FORWARD_SHARE])
    yield from fitted("backward", lambda share: least_s[1] / share, backward_s, [kernels.BACKWARD_SHARE])
    yield from fitted("loss", lambda share: 6 / H100.memory_bytes_per_s / share, loss_s, [kernels.LOSS_SHARE])


if __name__ == "__main__":
    report({case.__name__: case for case in (matmuls, grouped, attention, element_wise)})
