"""Times each collective by group and size, through the trainer's own comm, with all groups busy at once."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from profiles.degrees import Hosts, degree_groups, world_degrees
from profiles.format import CollectiveOp, CollectiveSample, LinkSummary
from trainer.comm.groups import ProcessGroups, exchange
from trainer.comm.world import synchronize
from trainer.layout.order import BUCKET_ELEMENTS
from trainer.workers.worker import Worker

SMALLEST_BYTES = 2**10
LARGEST_BYTES = {"cpu": 2**25, "cuda": 2**28}
LONGEST_S = 0.1  # The sizes stop growing once one takes this long.


@dataclass(frozen=True)
class Sweep:
    op: CollectiveOp
    groups: tuple[range, ...]  # A rank that is in none of them only waits.
    between_hosts: bool


def plan_sweeps(hosts: Hosts) -> list[Sweep]:
    sweeps, world_size = [], sum(hosts)
    ops: tuple[CollectiveOp, ...] = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
    host_of = [host for host, count in enumerate(hosts) for _ in range(count)]

    def crosses(group: range) -> bool:
        return host_of[group[0]] != host_of[group[-1]]

    def add(op: CollectiveOp, groups: Iterable[range]) -> None:
        shared = tuple(group for group in groups if len(group) > 1)
        if shared:
            sweeps.append(Sweep(op, shared, any(map(crosses, shared))))

    for degree in world_degrees(hosts)[1:]:
        for op in ops:
            add(op, degree_groups(hosts, degree))
        if world_size % degree == 0:  # Between hosts, the replicas of all shards share a link, under ZeRO too.
            for op in ops[:3] if hosts[1:] else ops[2:3]:
                add(op, (range(first, world_size, degree) for first in range(degree)))
    add("send_recv", (group for group in degree_groups(hosts, 2) if not crosses(group)))
    if hosts[1:]:
        add("send_recv", (range(rank, rank + hosts[0] + 1, hosts[0]) for rank in range(min(hosts[:2]))))
    return sweeps


def measure_sweep(worker: Worker, sweep: Sweep) -> list[CollectiveSample]:
    """Each time is that of the slowest rank, and is put down to the largest group."""
    rank_sets = list(map(tuple, sweep.groups))
    mine = next((ranks for ranks in rank_sets if worker.rank in ranks), ())
    largest = max(sweep.groups, key=len)
    summing = sweep.op == "all_reduce"
    samples: list[CollectiveSample] = []
    comm = ProcessGroups(worker.device, [] if summing else rank_sets, rank_sets if summing else [])
    link: dict[str, Any] = {"op": sweep.op, "ranks": len(largest), "stride": largest.step}
    link["between_hosts"] = sweep.between_hosts or None
    size = SMALLEST_BYTES
    while size <= LARGEST_BYTES[worker.device.type] and not (samples and samples[-1].time_s > LONGEST_S):
        share = size // 4 // len(largest)
        call = _call(comm, sweep.op, mine, share, worker.device) if mine else lambda: None
        samples.append(CollectiveSample(**link, bytes=4 * share * len(largest), time_s=_time(worker, call)))
        size *= 8
    comm.close()
    torch.cuda.empty_cache()  # NCCL cannot use what torch has cached.
    return samples


def _call(comm: ProcessGroups, op: CollectiveOp, ranks: tuple[int, ...], share: int, device: torch.device) -> Callable:
    """As in nccl-tests, the size is that of the whole tensor: after a gather, and before a scatter."""
    whole, counts = torch.zeros(share * len(ranks), device=device), [share] * len(ranks)
    if op == "all_gather":
        return lambda: comm.all_gather(whole[:share], ranks, counts)
    if op == "reduce_scatter":
        return lambda: comm.start_scatter(whole, ranks, counts)()
    if op == "all_reduce":
        return lambda: comm.all_reduce(whole, ranks)()
    received, group = torch.empty_like(whole), comm.token_groups[ranks]
    if op == "all_to_all":
        return lambda: dist.all_to_all_single(received, whole, group=group)
    peer = sum(ranks) - comm.rank
    return lambda: exchange(comm.transport, [(peer, whole)], [(peer, received)], group)


def _time(worker: Worker, call: Callable[[], object]) -> float:
    def lap_s(calls: int) -> float:
        dist.barrier()
        synchronize(worker.device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(worker.device)
        slowest = torch.tensor((time.perf_counter() - start) / calls, device=worker.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    if (first_s := lap_s(1)) > LONGEST_S:  # So long a call varies little, but a first one may also connect its ranks.
        return min(first_s, lap_s(1))
    calls = min(max(int(0.02 / first_s), 1), 20)  # This is the same on every rank.
    return median(lap_s(calls) for _ in range(3))


def measure_overlap(worker: Worker) -> float:
    """Returns the share of a bucket's sum that as much compute beside it hides. Shared cores hide little."""
    if worker.world_size == 1:
        return 1.0
    world, cuda = tuple(range(worker.world_size)), worker.device.type == "cuda"
    bucket = torch.zeros(BUCKET_ELEMENTS * (16 if cuda else 1), device=worker.device)
    side = 2048 if cuda else 384
    matrix = torch.rand(side, side, device=worker.device, dtype=torch.bfloat16 if cuda else torch.float32)
    comm = ProcessGroups(worker.device, [], [world])
    sum_s = _time(worker, lambda: comm.all_reduce(bucket, world)())
    products = max(round(sum_s / _time(worker, lambda: matrix @ matrix)), 1)

    def compute() -> None:
        for _ in range(products):
            matrix @ matrix

    def both() -> None:
        finish = comm.all_reduce(bucket, world)
        compute()
        finish()

    compute_s, both_s = _time(worker, compute), _time(worker, both)
    comm.close()
    return min(max((sum_s + compute_s - both_s) / min(sum_s, compute_s), 0.0), 1.0)


def summarize(sweep: list[CollectiveSample]) -> LinkSummary:
    smallest, largest = sweep[0], sweep[-1]
    group = smallest.model_dump(include={"op", "ranks", "stride", "between_hosts"})
    return LinkSummary(**group, latency_s=smallest.time_s, bandwidth_bytes_per_s=largest.bytes / largest.time_s)
