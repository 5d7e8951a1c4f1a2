"""GPUs that can be planned for with no profile. docs/prediction.md has the source of each figure."""

import re
from typing import NamedTuple

from profiles.network import Curve, Network

MATMUL_DEPTHS = 2048, 4096, 8192, 16384  # These are the inner widths of the measured matmuls.


class TrainingKernels(NamedTuple):
    """A GPU's kernels in training. Each share is of its rate for a short burst of large matmuls."""

    sustained: float  # Under a lasting load the clocks fall, and a matmul keeps this share.
    grouped_share: float
    expert_s: float  # Each matrix of a grouped matmul adds this time.
    # For the forward and the backward: attention's share, and the keys that would take as long as a query's overhead.
    attention: tuple[tuple[float, float], ...]
    # A second measurement of a host's collectives may have been made for training. The slower of the two counts.
    collectives: tuple[tuple[str, Curve], ...] = ()


A100 = TrainingKernels(0.9, 0.92, 4.9e-6, ((0.94, 740), (0.83, 750)))
B200 = TrainingKernels(0.72, 0.68, 3.8e-6, ((0.73, 410), (0.6, 27)))
B200 = B200._replace(
    collectives=(
        ("all_gather", Curve(23.1e-6, 9.18e-6, 0, 651e9)),
        ("reduce_scatter", Curve(25.6e-6, 8.03e-6, 0, 651e9)),
        ("all_reduce", Curve(22.2e-6, 5.52e-6, 0, 717e9)),
        ("all_to_all", Curve(0, 7.3e-6, 0, 577e9)),
    )
)
# The H100's tables have only bursts and forwards. Its sustained share and its backward are the other two's means.
H100 = TrainingKernels(0.82, 0.82 * 0.78, 1e-6, ((0.82 * 0.92, 600), (0.82 * 0.92 * 0.85, 350)))
# A card whose rate is given or assumed as a lasting one takes the A100's kernels, relative to its matmuls.
OTHERS = TrainingKernels(1, 1, A100.expert_s, tuple((share / A100.sustained, keys) for share, keys in A100.attention))


class Gpu(NamedTuple):
    name: str
    device: str  # A pattern for the name that its driver gives.
    memory_gib: float
    flops: float  # Dense bf16, at its peak.
    matmul_tflops: tuple[float, ...]  # A short burst reaches these, for each of MATMUL_DEPTHS.
    memory_bytes_per_s: float
    network_gbps: float  # Each GPU's own card.
    all_gather: Curve  # Inside a host. It serves every other collective but the next.
    all_reduce: Curve
    groups_matmuls: bool = True  # Whether torch has a kernel for all experts at once, or launches one for each.
    host_bytes_per_s: float = 25e9  # PCIe 4.0 with 16 lanes carries about this much each way, and 5.0 twice that.
    training: TrainingKernels = OTHERS

    @property
    def network(self) -> Network:
        return Network({"all_gather": self.all_gather, "all_reduce": self.all_reduce}, between_hosts(self.network_gbps))


def _fitted(latency_us: float, step_us: float, ramp_us: float, gb_per_s: float, scaling: float) -> Curve:
    return Curve(latency_us / 1e6, step_us / 1e6, ramp_us / 1e6, gb_per_s * 1e9, scaling, (2, 8))


def pcie_curve(gb_per_s: float) -> Curve:
    """The latencies are the L40S's. The loss of a third on 8 cards is that of A100s on PCIe."""
    return _fitted(5.13, 0.871, 2.87, gb_per_s, -0.3)


def on_pcie(
    name: str,
    device: str,
    memory_gib: float,
    tflops: float,
    matmul_share: float,
    memory_gb_per_s: float,
    host_gb_per_s: float = 25,
    link_gb_per_s: float | None = None,
) -> Gpu:
    """Unless their link is given, cards are assumed to talk through host memory, at half of PCIe's rate."""
    curve, rates = pcie_curve(link_gb_per_s or host_gb_per_s / 2), (matmul_share * tflops,) * len(MATMUL_DEPTHS)
    return Gpu(
        name,
        device,
        memory_gib,
        tflops * 1e12,
        rates,
        memory_gb_per_s * 1e9,
        200,
        curve,
        curve,
        False,
        host_gb_per_s * 1e9,
    )


# fmt: off
KNOWN = {gpu.name: gpu for gpu in [
    Gpu("a100-sxm", "A100.SXM", 80, 312e12, (245, 247, 255, 253), 2039e9, 200,
        _fitted(8.16, 0.924, 30.1, 178, 0.201), _fitted(8.03, 0.926, 25.0, 216, 0.0855), False, training=A100),
    Gpu("h100-sxm", "H100 80GB HBM3|H100.SXM", 80, 989e12, (756, 783, 759, 749), 3350e9, 400,
        _fitted(4.24, 0.896, 13.3, 289, 0.207), _fitted(4.23, 0.829, 12.1, 337, 0.205), True, 50e9, H100),
    Gpu("h200-sxm", "H200$", 141, 989e12, (756, 783, 759, 749), 4800e9, 400,
        _fitted(3.96, 1.09, 11.0, 287, 0.216), _fitted(4.18, 0.882, 10.3, 338, 0.204), True, 50e9, H100),
    Gpu("b200", r"\bB200", 180, 2250e12, (1560, 1560, 1480, 1520), 8000e9, 400,
        _fitted(7.35, 1.37, 16.5, 580, 0.183), _fitted(7.23, 1.29, 14.3, 654, 0.0789), True, 50e9, B200),
    Gpu("l40s", "L40S", 45, 362e12, (222, 217, 209, 199), 864e9, 200,
        _fitted(5.13, 0.871, 2.87, 20.1, -2.03), _fitted(3.74, 1.07, 2.83, 20.2, -1.89), groups_matmuls=False),
    on_pcie("a100-pcie", "A100 80GB PCIe", 80, 312, 0.75, 1935, 25, 20),
    on_pcie("a100-pcie-40gb", "A100.PCIE.40GB", 40, 312, 0.75, 1555, 25, 20),
    on_pcie("a10", r"\bA10$", 22.5, 125, 0.6, 600, 25, 20),
    on_pcie("l4", r"\bL4$", 22.5, 121, 0.5, 300, 25, 20),
    on_pcie("rtx3090", "RTX 3090$", 24, 71, 0.95, 936),
    on_pcie("rtx4090", "RTX 4090$", 24, 165.2, 0.95, 1008),
    on_pcie("rtx5090", "RTX 5090$", 32, 209.5, 0.95, 1792, 50),
    on_pcie("rtx-pro-6000", "RTX PRO 6000", 96, 503.8, 0.75, 1792, 50, 40),
]}
# fmt: on
KNOWN["a100-sxm-40gb"] = KNOWN["a100-sxm"]._replace(
    name="a100-sxm-40gb", device="A100.SXM.*40GB", memory_gib=40, memory_bytes_per_s=1555e9
)
_H100 = KNOWN["h100-sxm"]
KNOWN["h800-sxm"] = _H100._replace(  # Its NVLink has 400 GB/s of the H100's 900.
    name="h800-sxm",
    device=r"H800$|H800.SXM",
    all_gather=_H100.all_gather._replace(bytes_per_s=_H100.all_gather.bytes_per_s * 4 / 9),
    all_reduce=_H100.all_reduce._replace(bytes_per_s=_H100.all_reduce.bytes_per_s * 4 / 9),
)


def between_hosts(gbps: float) -> dict[str, Curve]:
    """The latencies, and the shares of the line's rate, are those of 80 H100s at 400 Gbit/s."""
    line = gbps * 1e9 / 8
    return {
        "all_gather": Curve(1.4e-6, 6.6e-6, 0.3e-6, 0.97 * line),
        "all_reduce": Curve(78e-6, 3.2e-6, 0.6e-6, 0.97 * line),
        "send_recv": Curve(4.8e-6, 2e-6, 1.2e-6, 0.5 * line),
    }


def gpu_named(device: str) -> Gpu | None:
    gpu = next((gpu for gpu in reversed(KNOWN.values()) if re.search(gpu.device, device)), None)
    size = re.search(r"(\d+)GB", device)
    return gpu._replace(memory_gib=int(size[1])) if gpu and size else gpu
