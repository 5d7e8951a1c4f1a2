"""Makes one step of the engine from all the batches that a stock trainer accumulates.

If the stock code is known, so are the rows that it will ask for, and its losses are made inside the engine's own step.
Other code gets each batch scored when it asks, which costs one more forward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.engine.engine import Commit
from trainer.engine.own_loss import Weigher
from trainer.errors import InputError
from trainer.inside.forward import Rows, StandIn, rows_of

PLAIN = "transformers.trainer", "trl.trainer.sft_trainer"
PREFERENCES = "trl.trainer.dpo_trainer", "trl.trainer.kto_trainer"
MAKING_THE_LOSS = {"training_step", "compute_loss", "_compute_loss", "_compute_kl_logps", "_prepare_inputs"}


def known_loss(trainer: Any) -> str | None:
    """Returns the module of the trainer's loss, unless other code has a part in it."""
    methods = [vars(kind)[name] for kind in type(trainer).__mro__ for name in MAKING_THE_LOSS & vars(kind).keys()]
    homes = [getattr(method, "__globals__", {}).get("__name__", "") for method in methods]  # A patch shows there.
    homes = [home for home in homes if not home.startswith("trainer.inside.")]
    return homes[0] if {*homes} <= {*PLAIN, *PREFERENCES} and not MAKING_THE_LOSS & vars(trainer).keys() else None


class StockLoss(Weigher):
    def __init__(self, weights: Callable[[Tensor], Tensor]) -> None:
        self._weights = weights

    def weights(self, losses_RS: Tensor) -> Tensor:
        self.share = losses_RS.new_zeros(())  # The stock trainer counts its loss.
        return self._weights(losses_RS)


class AccumulatedStep:
    """`stock` is the stock training_step for one batch, which makes the loss and its backward."""

    def __init__(self, policy: StandIn, stock: Callable[[Rows], Tensor]) -> None:
        self._policy, self._engine, self._stock = policy, policy.sharded.engine, stock
        self.losses: list[Tensor] = []
        self.commit: Commit
        self.auxiliary = 0.0  # The routers' weighted loss.

    def from_calls(self) -> None:
        """Follows the stock steps of all the batches."""
        if any(param.grad is not None for param in self._policy.sharded.originals.values()):
            raise InputError("with_plan cannot honour a loss that reads the model's parameters, which are in shards.")
        whole, places = self._policy.join([call.rows for call in self._policy.calls] or [_no_call()])
        self.commit = self._engine.forward_backward(whole, own=self._policy.take_weights(whole, places))
        self.auxiliary = self.commit.result.loss

    def foreseen(self, batches: Sequence[Rows], labels: int | None = None) -> None:
        """If the loss is the mean cross-entropy over so many `labels`, the gradients need not wait for it."""

        def run_stock(shares_RSK: Tensor) -> None:
            policy.offer(several, places, shares_RSK)
            self.losses = [self._stock(batch) for batch in batches]

        def weights(shares_RSK: Tensor) -> Tensor:
            run_stock(shares_RSK)
            return policy.take_weights(whole, places)

        policy, several = self._policy, [rows_of(batch) for batch in batches]
        whole, places = policy.join(several)
        if labels != whole.labels:
            self.commit = self._engine.forward_backward(whole, own=StockLoss(weights))
            self.auxiliary = self.commit.result.loss
            return
        self.commit = self._engine.forward_backward(whole, scores=(scores_RSK := self._engine.model.no_scores(whole)))
        run_stock(scores_RSK)
        policy.calls.clear()
        if self._engine.layout.shape.balanced_experts:  # The scores are summed over the ranks by now.
            total = torch.atleast_3d(scores_RSK)[..., 0].sum(dtype=torch.float64)
            self.auxiliary = self.commit.result.loss - float(total) / max(whole.labels, 1)


def score_ahead(batches: Sequence[Rows], policy: StandIn, reference: StandIn | None, precomputed: bool) -> None:
    """Scores all that DPO and KTO ask for with no gradient, since the engine cannot do that inside its step."""
    mismatched = [rows_of(batch, "KL_") for batch in batches if "KL_input_ids" in batch]
    if mismatched:
        policy.score(mismatched)
    if not precomputed:
        (reference or policy).score([*map(rows_of, batches), *mismatched], reference is None)


def _no_call() -> Rows:
    raise InputError("The loss of this step has not called the model with labels, so it has no gradient.")
