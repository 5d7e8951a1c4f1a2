"""GPUs that can be planned for with no profile. docs/prediction.md has the source of each figure."""

import re
from typing import NamedTuple

from profiles.network import Curve, Network

MATMUL_DEPTHS = 2048, 4096, 8192, 16384  # The inner widths of the measured matmuls,
SMALLEST_MATMUL = 4096, 2048, 2048  # and the rows, inner width and outer width of the smallest.


class Gpu(NamedTuple):
    name: str
    device: str  # A pattern for the name that its driver gives.
    memory_gib: float
    flops: float  # Dense bf16, at its peak.
    matmul_tflops: tuple[float, ...]  # Measured, for each of MATMUL_DEPTHS.
    memory_bytes_per_s: float
    network_gbps: float  # Each GPU's own card.
    all_gather: Curve  # Inside a host. It serves every other collective but the next.
    all_reduce: Curve
    groups_matmuls: bool = True  # Whether torch has a kernel for all experts at once, or launches one for each.
    host_bytes_per_s: float = 25e9  # PCIe 4.0 with 16 lanes carries about this much each way, and 5.0 twice that.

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
        _fitted(8.16, 0.924, 30.1, 178, 0.201), _fitted(8.03, 0.926, 25.0, 216, 0.0855), groups_matmuls=False),
    Gpu("h100-sxm", "H100 80GB HBM3|H100.SXM", 80, 989e12, (746, 776, 754, 737), 3350e9, 400,
        _fitted(4.24, 0.896, 13.3, 289, 0.207), _fitted(4.23, 0.829, 12.1, 337, 0.205), host_bytes_per_s=50e9),
    Gpu("h200-sxm", "H200$", 141, 989e12, (746, 776, 754, 737), 4800e9, 400,
        _fitted(3.96, 1.09, 11.0, 287, 0.216), _fitted(4.18, 0.882, 10.3, 338, 0.204), host_bytes_per_s=50e9),
    Gpu("b200", r"\bB200", 180, 2250e12, (1484, 1532, 1472, 1539), 8000e9, 400,
        _fitted(7.35, 1.37, 16.5, 580, 0.183), _fitted(7.23, 1.29, 14.3, 654, 0.0789), host_bytes_per_s=50e9),
    Gpu("l40s", "L40S", 45, 362e12, (220, 217, 212, 200), 864e9, 200,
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
