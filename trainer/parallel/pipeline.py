"""Runs a rank's part of a step's micro-batches, and moves tokens over the edges between stages."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainer.layout.schedule import Compute, Swap, program
from trainer.layout.shards import Layout
from trainer.layout.tokens import edge_transfers, micro_batch_rows
from trainer.parallel.groups import ProcessGroups

# Each takes a micro-batch's number and what has come for it from the neighbouring stage, and returns what goes on.
Work = Callable[[int, Tensor | None], Tensor | None]


def connect_edges(layout: Layout, comm: ProcessGroups, device: torch.device, rows: int, seq_len: int) -> None:
    """NCCL connects two ranks at their first send. This makes those of a batch of this size, with a number each."""
    sizes = set(map(len, micro_batch_rows(rows, layout.micro_batches)))
    for edge, ranks in enumerate(layout.edges):
        if comm.rank in ranks:
            moves = (move for size in sizes for move in edge_transfers(layout, edge, size, seq_len, False)[1])
            pairs = {(move.source, move.target) for move in moves}
            peers = sorted(sum(pair) - comm.rank for pair in pairs if comm.rank in pair)
            sends, receives = ([(peer, torch.zeros(1, device=device)) for peer in peers] for _ in range(2))
            comm.swap(ranks, sends, receives)


def run_passes(
    layout: Layout,
    comm: ProcessGroups,
    device: torch.device,
    dtype: torch.dtype,
    sizes: Sequence[tuple[int, int]],
    forward: Work,
    backward: Work | None = None,
) -> None:
    """`sizes` has each micro-batch's rows and length. With no stages, each has its forward and then its backward."""
    rank, stage = comm.rank, layout.stage_of(comm.rank)
    leaving: dict[Compute, Tensor | None] = {}
    arrived: dict[Compute, Tensor] = {}
    for action in program(stage, len(layout.stages), len(sizes), backward is not None):
        if isinstance(action, Compute):
            work = forward if action.phase == "forward" else backward
            assert work
            leaving[action] = work(action.part, arrived.pop(action, None))
            if stage == (len(layout.stages) - 1 if action.phase == "forward" else 0):
                del leaving[action]
            continue
        sends, receives = [], []
        for run in _carried(action):
            owned, moves = edge_transfers(layout, action.edge, *sizes[run.part], run.phase == "backward")
            sending = (run.phase == "forward") == (action.edge == stage)
            if not sending:  # A rank that owns no token carries one row of zeros.
                arrived[run] = torch.zeros(max(len(owned[rank]), 1), layout.shape.hidden, dtype=dtype, device=device)
            tokens_NH, first = leaving.pop(run) if sending else arrived[run], owned[rank].start
            assert tokens_NH is not None
            for move in moves:
                rows = tokens_NH[move.span.start - first : move.span.stop - first]
                sends += [(move.target, rows.to(dtype).contiguous())] if move.source == rank else []
                receives += [(move.source, rows)] if move.target == rank else []
        comm.swap(layout.edges[action.edge], sends, receives)


def _carried(swap: Swap) -> list[Compute]:
    runs = [] if swap.forward is None else [Compute("forward", swap.forward)]
    return runs if swap.backward is None else [*runs, Compute("backward", swap.backward)]
