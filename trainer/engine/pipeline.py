"""Runs a rank's part of a step's micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.blocks.experts import Balance
from trainer.engine.edges import Edges
from trainer.engine.layers import BlockHooks, unwatched
from trainer.engine.micro_batches import MicroBatches
from trainer.engine.model import InFlight, Scale, ShardedModel
from trainer.engine.own_loss import Weigher
from trainer.layout.actions import Action, RunPass, StateAction, step_actions
from trainer.layout.schedule import Swap
from trainer.models.weights import derive_seed, seed_device
from trainer.state.gradients import Gradients

# It runs a pass on what has come from the neighbouring stage, and returns what goes on to the other neighbour.
Work = Callable[[RunPass, Tensor | None, BlockHooks], Tensor | None]


class Pipeline:
    """Executes the list of layout/actions.py, which decides all of the order. A plan with no pipeline has one stage."""

    def __init__(self, model: ShardedModel, gradients: Gradients) -> None:
        self._model, self._gradients, self._comm = model, gradients, model.comm
        self._stage = model.layout.stage_of(model.comm.rank)
        self._actions = cache(partial(step_actions, model.layout, self._stage))

    def accumulate(
        self,
        parts: MicroBatches,
        seed: int,
        step: int,
        own: Weigher | Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        """Adds every micro-batch's gradients to the shards', and returns this rank's share of the loss.

        `own` makes each token's weight in the cross-entropy, or has them, and the loss then leaves that part out. With
        no `own`, `scores` gets this rank's share of each token's score.
        """

        def start(part: int, virtual: int) -> Batch:
            # Ranks hold different heads or tokens, and virtual stages different layers, so their dropout must differ.
            again = [virtual] * (virtual != self._stage)
            seed_device(model.device, derive_seed(seed, step, self._comm.rank, parts.name(part), *again))
            model.seed = derive_seed(seed, step, parts.name(part))
            return parts.batch(part)

        def own_weights(losses: Tensor) -> Tensor:
            assert isinstance(own, Weigher)
            return own.weights(parts.put(model.no_scores(whole), 0, losses)).flatten()[parts.places(0)]

        model, whole, flights = self._model, parts.whole, dict[tuple[int, int], InFlight]()
        scales: Sequence[Scale] = [1 / max(whole.labels, 1)] * len(parts)
        if isinstance(own, Weigher) and len(parts) == len(model.layout.stages) == 1:
            scales = [own_weights]
        elif own is not None:  # A weigher needs every token's score before the first backward, and so one more forward.
            weights = (own.weights(self._token_losses(parts, start)) if isinstance(own, Weigher) else own).flatten()
            scales = [weights[parts.places(part)] for part in range(len(parts))]
        loss, balance = torch.zeros((), dtype=torch.float64, device=model.device), model.new_balance()

        def work(action: RunPass, arrived_NH: Tensor | None, hooks: BlockHooks) -> Tensor | None:
            _, part, virtual = action.compute
            if action.goal == "count":
                return model.count_choices(start(part, virtual), virtual, arrived_NH, hooks, balance)
            if action.goal == "backward":
                return model.backward(flights.pop((part, virtual)), arrived_NH, hooks)
            if action.goal == "weights":
                model.weight_grads.catch_up(action.blocks, hooks.end)
                return None
            flight = model.forward(batch := start(part, virtual), virtual, arrived_NH, scales[part], hooks, balance)
            flights[part, virtual] = flight
            loss.add_(flight.loss)
            if scores is not None and flight.scores_T is not None:
                parts.put(scores, part, model.among_all(batch, flight.scores_T))
            return flight.hidden_NH.detach()

        try:
            self._execute(self._actions(len(parts), training=True), parts, work, balance)
        finally:
            self._comm.on_tokens = None  # After an error, an evaluation's tokens must not launch this step's buckets.
            model.weight_grads.drop_deferred()
        return loss + own.share if isinstance(own, Weigher) else loss

    def evaluate(self, parts: MicroBatches) -> Tensor:
        """Returns this rank's share of each token's score, with dropout off."""
        self._model.zero.refresh_copies()
        with self.without_dropout():
            return self._token_losses(parts, lambda part, _: parts.batch(part))

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        self._model.base.eval()
        try:
            yield
        finally:
            self._model.base.train()

    def _token_losses(self, parts: MicroBatches, start: Callable[[int, int], Batch]) -> Tensor:
        model, losses_RS = self._model, self._model.no_scores(parts.whole)

        def work(action: RunPass, arrived_NH: Tensor | None, hooks: BlockHooks) -> Tensor:
            _, part, virtual = action.compute
            result = model.token_losses(start(part, virtual), virtual, arrived_NH, hooks)
            if "head" in action.blocks:
                parts.put(losses_RS, part, result)
            return result

        self._execute(self._actions(len(parts), training=False), parts, work)
        return losses_RS

    def _execute(self, actions: list[Action], parts: MicroBatches, work: Work, balance: Balance | None = None) -> None:
        edges = Edges(parts, self._comm, self._model.dtype)
        for action in actions:
            if isinstance(action, StateAction):
                self._perform([action], balance)
            elif isinstance(action, Swap):
                edges.start(action)
            else:
                edges.put(action.compute, work(action, edges.take(action.compute), self._hooks(action, balance)))
        edges.finish()

    def _hooks(self, action: RunPass, balance: Balance | None) -> BlockHooks:
        return BlockHooks(
            lambda block: self._perform(action.blocks[block].before, balance),
            lambda block: self._perform(action.blocks[block].after, balance),
            unwatched if action.goal in ("count", "score") else self._mark,
        )

    def _mark(self, phase: str, block: str) -> None:
        self._comm.mark("work", block)

    def _perform(self, actions: Sequence[StateAction], balance: Balance | None) -> None:
        zero = self._model.zero
        for verb, block, behind in actions:
            match verb:
                case "reduce":
                    self._gradients.launch(block, self._model.chunks_of(behind) if behind else 0)
                case "gather":
                    zero.gather(block)
                case "fetch":
                    zero.fetch(block)
                case "free":
                    zero.free(block)
                case "scatter":
                    zero.scatter(block)
                case "drain":
                    zero.drain()
                case "balance":
                    assert balance
                    balance.settle()
