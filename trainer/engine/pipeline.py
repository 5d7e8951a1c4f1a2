"""Runs a rank's part of a step's micro-batches, and moves tokens over the edges between stages."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.comm.first_sends import first_sends
from trainer.comm.groups import ProcessGroups
from trainer.engine.model import InFlight, Scale, ShardedModel
from trainer.engine.own_loss import OwnLoss
from trainer.layout.order import counted_first, first_in_line
from trainer.layout.schedule import Compute, Swap, program
from trainer.layout.shards import Layout
from trainer.layout.splits.base import Phase
from trainer.layout.tokens import edge_transfers, micro_batch_rows
from trainer.models.weights import derive_seed, seed_device
from trainer.state.gradients import Gradients

# Each takes a micro-batch's number and what has come for it from the neighbouring stage, and returns what goes on.
Work = Callable[[int, Tensor | None], Tensor | None]


def connect_edges(layout: Layout, comm: ProcessGroups, device: torch.device, rows: int, seq_len: int) -> None:
    """NCCL connects two ranks at their first send. This makes those of a batch of this size, with a number each."""
    sizes = set(map(len, micro_batch_rows(rows, layout.micro_batches)))
    for edge, ranks in enumerate(layout.edges):
        if comm.rank in ranks:
            moves = (move for size in sizes for move in edge_transfers(layout, edge, size, seq_len, False)[1])
            pairs = {(move.source, move.target) for move in moves}
            comm.swap(ranks, *first_sends(pairs | {pair[::-1] for pair in pairs}, device))


class Pipeline:
    """With no stages, each micro-batch has its forward and then its backward."""

    def __init__(self, model: ShardedModel, gradients: Gradients) -> None:
        self._model, self._gradients, self._comm = model, gradients, model.comm
        self._first_in_line = first_in_line(model.layout)

    def accumulate(self, whole: Batch, seed: int, step: int, own: OwnLoss | None = None) -> Tensor:
        """Adds every micro-batch's gradients to the shards', and returns this rank's share of the loss."""

        def start(rows: range) -> Batch:
            # Ranks hold different heads or tokens, so they must not draw the same dropout masks.
            seed_device(model.device, derive_seed(seed, step, self._comm.rank, rows.start))
            model.seed = derive_seed(seed, step, rows.start)
            return whole.rows(rows)

        model, stages, flights = self._model, self._model.layout.stages, dict[int, InFlight]()
        passes = micro_batch_rows(len(whole.ids), model.layout.micro_batches)
        scales: Sequence[Scale] = [1 / max(whole.labels, 1)] * len(passes)
        if own and len(passes) == len(stages) == 1:
            scales = [own.weights]
        elif own:  # The first backward needs every token's log-probability, so those take a forward of their own.
            scales = own.weights(self._token_losses(whole, start)).split(list(map(len, passes)))
        if balance := model.new_balance():
            counted = counted_first(passes, len(stages))
            self._run(whole, counted, lambda part, arrived: model.count_choices(start(counted[part]), arrived, balance))
            if len(stages) > 1:
                balance.settle()
        loss = torch.zeros((), dtype=torch.float64, device=model.device)

        def forward(part: int, arrived_NH: Tensor | None) -> Tensor:
            watch = partial(self._launch, False)
            flights[part] = model.forward(start(passes[part]), arrived_NH, scales[part], watch, balance)
            loss.add_(flights[part].loss)
            return flights[part].hidden_NH.detach()

        def backward(part: int, arrived_NH: Tensor | None) -> Tensor | None:
            return model.backward(flights.pop(part), arrived_NH, partial(self._launch, part == len(passes) - 1))

        try:
            self._run(whole, passes, forward, backward)
        finally:
            self._comm.on_tokens = None  # After an error, an evaluation's tokens must not launch this step's buckets.
        if self._comm.rank not in stages[0]:
            self._gradients.launch("embed")  # The last stage's copy of a tied matrix.
        return loss + own.share if own else loss

    @torch.inference_mode(False)  # What a pass caches must serve a later step too.
    def evaluate(self, whole: Batch) -> Tensor:
        """This rank's share of each token's cross-entropy, with dropout off."""
        self._model.zero.refresh_copies()
        self._model.base.eval()
        try:
            return self._token_losses(whole, whole.rows)
        finally:
            self._model.base.train()

    def _token_losses(self, whole: Batch, start: Callable[[range], Batch]) -> Tensor:
        model, passes = self._model, micro_batch_rows(len(whole.ids), self._model.layout.micro_batches)
        losses = torch.zeros(whole.ids.shape, device=model.device)

        def forward(part: int, arrived_NH: Tensor | None) -> Tensor:
            result = model.token_losses(start(rows := passes[part]), arrived_NH)
            if self._comm.rank in model.layout.stages[-1]:
                losses[rows.start : rows.stop] = result
            return result

        self._run(whole, passes, forward)
        return losses

    def _launch(self, last_pass: bool, phase: Phase, block: str) -> None:
        self._comm.mark("work", block)
        if phase == "backward":
            if last_pass:
                following = self._first_in_line.get(block)
                self._gradients.launch(block, self._model.chunks_of(following) if following else 0)
            self._model.zero.launch(block, last_pass)

    def _run(self, whole: Batch, passes: Sequence[range], forward: Work, backward: Work | None = None) -> None:
        layout, comm, device, dtype = self._model.layout, self._comm, self._model.device, self._model.dtype
        sizes = [(len(rows), whole.ids.shape[1]) for rows in passes]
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
                    arrived[run] = torch.zeros(
                        max(len(owned[rank]), 1), layout.shape.hidden, dtype=dtype, device=device
                    )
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
