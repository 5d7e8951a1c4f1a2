"""Whether the ranks' devices differ in speed, from the same matrix products on all of them at once."""

import time
from statistics import median_high

import torch
import torch.distributed as dist

from trainer.comm.world import gathered, synchronize
from trainer.limits import MOST_UNEQUAL
from trainer.workers.devices import have_own_devices
from trainer.workers.worker import Worker

LAPS, LAP_S = 4, 0.05  # A lap outlasts a scheduler's time slice, so a core that is shared shows.
ALIKE = 1.2


def measure_speeds(worker: Worker) -> list[float] | None:
    """Returns each rank's speed over the median's, or None if all are alike."""
    if not 1 < worker.world_size <= MOST_UNEQUAL or not have_own_devices(worker.world_size, worker.device.type):
        return None
    cuda = worker.device.type == "cuda"
    side = 4096 if cuda else 256
    matrix = torch.rand(side, side, device=worker.device, dtype=torch.bfloat16 if cuda else torch.float32)

    def rate() -> float:
        dist.barrier()
        start, products = time.perf_counter(), 0
        while time.perf_counter() - start < LAP_S:
            matrix @ matrix
            synchronize(worker.device)
            products += 1
        return products / (time.perf_counter() - start)

    def speeds() -> list[float]:
        rates = gathered(max(rate() for _ in range(LAPS)))
        over = [rate / median_high(rates) for rate in rates]
        return [1.0 if max(speed, 1 / speed) < ALIKE else round(speed, 2) or 0.01 for speed in over]

    if set(first := speeds()) == {1}:
        return None
    time.sleep(0.5)  # A moment's disturbance must not shape a whole run.
    found = [min(a, b, key=lambda speed: max(speed, 1 / speed)) for a, b in zip(first, speeds(), strict=True)]
    return None if set(found) == {1} else found
