"""Times the link to host memory and AdamW's update there, on all ranks at once, since they share both."""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from profiles.format import OffloadSample
from trainer.comm.world import DTYPES, default_precision, synchronize
from trainer.engine.engine import fused_adamw
from trainer.state.host import host_zeros

ELEMENTS = {"cuda": 2**25, "cpu": 2**21}
REPEATS = 3


def measure_offload(device: torch.device) -> OffloadSample:
    size, pinned = [ELEMENTS[device.type]], device.type == "cuda"
    master = torch.nn.Parameter(host_zeros(size, torch.float32, False))
    master.grad = grad = host_zeros(size, torch.float32, pinned)
    on_device, optimizer = torch.full(size, 1e-3, device=device), fused_adamw([master])
    uploaded = torch.empty(size, dtype=DTYPES[default_precision(device.type)])

    def timed_s(work: Callable[[], object]) -> float:
        times_s = []
        dist.barrier()
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            work()
            synchronize(device)
            times_s.append(time.perf_counter() - start)
        return median(times_s[1:])

    def update() -> None:
        optimizer.step()
        if uploaded.dtype != master.dtype:
            uploaded.copy_(master.detach())

    link_s = timed_s(lambda: (grad.copy_(on_device, non_blocking=True), on_device.copy_(grad, non_blocking=True)))
    grad.fill_(1e-3)  # The square root of zero takes a slow path on some CPUs.
    return OffloadSample(byte_s=link_s / (2 * grad.nbytes), element_s=timed_s(update) / len(master))
