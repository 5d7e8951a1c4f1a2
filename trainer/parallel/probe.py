"""Times single links, one at a time, while the training stands."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from trainer.layout.traffic import Link
from trainer.parallel.links import exchange
from trainer.parallel.world import synchronize

PROBE_BYTES = {"cpu": 2**20, "cuda": 2**26}
REPEATS = 4  # The first may have to connect.


def probe_links(links: Sequence[Link], device: torch.device) -> dict[Link, float]:
    """For each link whose lower rank this is: the least time to swap PROBE_BYTES with the other."""
    rank, times_s = dist.get_rank(), dict[Link, float]()
    sent, received = torch.zeros(2, PROBE_BYTES[device.type], dtype=torch.uint8, device=device)
    for link in links:
        dist.barrier()
        for _ in range(REPEATS * (rank in link)):
            start, peer = time.perf_counter(), sum(link) - rank
            exchange([(peer, sent)], [(peer, received)])
            synchronize(device)
            times_s[link] = min(time.perf_counter() - start, times_s.get(link, float("inf")))
    return {link: time_s for link, time_s in times_s.items() if link[0] == rank}
