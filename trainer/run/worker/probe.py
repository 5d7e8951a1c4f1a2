"""Times single links, one at a time, while the training stands.

A peer that is late, as on a busy host, must not pass for a slow link. So the two ends meet before each timed swap, a
link that seems slow is tried again for a while, and the scatter of the meetings' times is not held against it. A slow
link delays every message alike.
"""

import math
import time
from collections.abc import Mapping
from itertools import count
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.comm.groups import Transport, exchange
from trainer.comm.world import synchronize
from trainer.layout.traffic import Link
from trainer.resilience.congestion import WELL

PROBE_BYTES = {"cpu": 2**20, "cuda": 2**26}
REPEATS = 4  # The first may have to connect.
PATIENCE_S = 0.5


def probe_links(best_s: Mapping[Link, float | None], device: torch.device, transport: Transport) -> dict[Link, float]:
    """Returns, for each of this rank's links, the least time to swap PROBE_BYTES with its other end."""
    rank, times_s = dist.get_rank(), dict[Link, float]()
    buffers = torch.zeros(2, PROBE_BYTES[device.type], dtype=torch.uint8, device=device)
    for link, usual_s in best_s.items():
        dist.barrier()
        if rank in link:
            times_s[link] = _probe(transport, sum(link) - rank, buffers, usual_s)
    return times_s


def _probe(transport: Transport, peer: int, buffers: Tensor, usual_s: float | None) -> float:
    def swap(pair: Tensor) -> float:
        start = time.perf_counter()
        exchange(transport, [(peer, pair[0])], [(peer, pair[1])])
        synchronize(pair.device)
        return time.perf_counter() - start

    swap_s, meetings_s, deadline = math.inf, [], time.monotonic() + PATIENCE_S
    for done in count():
        doubtful = usual_s is not None and swap_s > WELL * usual_s
        wishes = buffers.new_full((2, 1), done < REPEATS or (doubtful and time.monotonic() < deadline))
        swap(wishes)
        if not wishes.any():
            break
        meetings_s.append(swap(wishes))
        swap_s = min(swap_s, swap(buffers))
    return max(swap_s - (fmean(meetings_s) - min(meetings_s)), usual_s) if usual_s and doubtful else swap_s
