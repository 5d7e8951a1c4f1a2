"""Moves tokens over the edges between a pipeline's stages, beside the passes."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.comm.groups import ProcessGroups, first_sends
from trainer.engine.micro_batches import MicroBatches
from trainer.layout.documents.step import crossing_pairs
from trainer.layout.schedule import Compute, Swap
from trainer.layout.shards import Layout
from trainer.layout.tokens import edge_transfers, micro_batch_rows

MOST_SENDING = 4  # A send keeps its tokens until it is waited for, which happens so many sends later.


def connect_edges(layout: Layout, comm: ProcessGroups, device: torch.device, rows: int, seq_len: int) -> None:
    """NCCL connects two ranks at their first send. This makes those of a batch of this size, with a number each."""
    sizes = set(map(len, micro_batch_rows(rows, layout.micro_batches)))
    for edge, ranks in layout.edges.items():
        if comm.rank in ranks:
            moves = (move for size in sizes for move in edge_transfers(layout, edge, size, seq_len))
            pairs = {(move.source, move.target) for move in moves} | crossing_pairs(layout, edge)
            comm.start_swap(ranks, *first_sends(pairs | {pair[::-1] for pair in pairs}, device))()


class Edges:
    """It has one step's tokens on their way. Every wait is for a swap that is earlier in the schedule's one order."""

    def __init__(self, parts: MicroBatches, comm: ProcessGroups, dtype: torch.dtype) -> None:
        self._parts, self._comm, self._dtype = parts, comm, dtype
        self._owners, self._stage = parts.layout.schedule.owners, parts.layout.stage_of(comm.rank)
        self._leaving: dict[Compute, Tensor] = {}
        self._arriving: dict[Compute, tuple[Callable[[], None], int, Tensor]] = {}  # By the pass that takes them.
        self._sending = deque[Callable[[], None]]()

    def put(self, compute: Compute, result_NH: Tensor | None) -> None:
        """Keeps a pass's result for its swap, unless the pipeline ends there."""
        if result_NH is not None and 0 <= compute.following.virtual < len(self._owners):
            self._leaving[compute] = result_NH.to(self._dtype)

    def start(self, swap: Swap) -> None:
        other = sum(swap.ends) - self._stage
        sends, receives, buffers = list[tuple[int, Tensor]](), list[tuple[int, Tensor]](), {}
        for compute in swap.carried:
            if self._owners[compute.virtual] == self._stage:
                sends += self._parts.outgoing(compute.part, other, self._leaving.pop(compute))
            else:
                buffers[compute.following], own = self._parts.incoming(compute.part, other, self._dtype)
                receives += own
        wait = self._comm.start_swap(self._parts.layout.edges[swap.ends], sends, receives)
        self._arriving |= {compute: (wait, other, buffer) for compute, buffer in buffers.items()}
        if not buffers:
            self._sending.append(wait)
            self.finish(MOST_SENDING)

    def take(self, compute: Compute) -> Tensor | None:
        """Waits for what a pass takes from another stage, if it takes anything."""
        if compute not in self._arriving:
            return None
        wait, other, buffer_NH = self._arriving.pop(compute)
        wait()
        return self._parts.in_own_order(compute.part, other, buffer_NH)

    def finish(self, but: int = 0) -> None:
        while len(self._sending) > but:
            self._sending.popleft()()
