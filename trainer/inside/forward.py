"""Stands in for a model's forward. Each rank passes its own rows as under DDP, and the engine scores them all.

The stock trainer makes its loss from the log-probabilities that it gets, and its backward ends at those. Their slopes
are then the tokens' weights in the engine's step. R counts rows, S a row's tokens, and K the parts of a score.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batch import KEYS, Batch
from trainer.blocks.figures import TOKEN_FIGURES
from trainer.comm.world import upload
from trainer.data.packing import IGNORED
from trainer.errors import InputError, RunError
from trainer.inside.sharded import ShardedObject

Rows = Mapping[str, Any]
# These say again what position_ids say, or ask for outputs that a step does without.
IDLE = {"use_cache", "return_dict", "num_items_in_batch", "fused_lm_head", "seq_lengths"}
IDLE |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
IDLE |= {"output_attentions", "output_hidden_states"}
MEDIA_MARKS = "token_type_ids", "mm_token_type_ids"  # In a multimodal model, all are 0 for text.
NO_LOGITS = (
    "with_plan cannot honour a loss that needs {}, which no rank has whole. Pass labels to the model, and make the "
    "loss from its `loss` or its `log_probs`."
)


class Scored(dict[str, Any]):
    """A model's output, with no logits. It is read by key, by attribute, or as a tuple that has the loss first."""

    def __missing__(self, key: str | int) -> Any:
        if key == 0:
            return self["loss"]
        raise InputError(NO_LOGITS.format(f"the model's output {key!r}"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == "logits" else super().get(key, default)


class Offer(NamedTuple):
    """Has the scores for a call that is still to come."""

    rows: Rows
    reference: bool  # Whether the adapters are off.
    scores_RSK: Tensor

    def serves(self, rows: Rows, reference: bool) -> bool:
        return reference == self.reference and all(self.rows[key].to(rows[key]).equal(rows[key]) for key in KEYS[:2])


class TrainedCall(NamedTuple):
    rows: Rows
    log_probs_RS: Tensor
    entropy_RS: Tensor | None


class StandIn:
    def __init__(self, sharded: ShardedObject) -> None:
        self.sharded, self._engine, base = sharded, sharded.engine, sharded.base
        self.calls: list[TrainedCall] = []  # Those with a gradient, in this step.
        self._offered: list[Offer] = []
        self._passes_on = False
        self._stock, self._patch = base.forward, vars(base).get("forward")
        base.forward = wraps(base.forward)(lambda *args, **kwargs: self._forward(*args, **kwargs))

    def remove(self) -> None:
        del self.sharded.base.forward
        vars(self.sharded.base).update({"forward": self._patch} if self._patch else {})

    @contextmanager
    def passing_on(self, passes: bool) -> Iterator[None]:
        """A callback may run on one rank alone, so its calls go to the whole model."""
        before, self._passes_on = self._passes_on, passes
        try:
            yield
        finally:
            self._passes_on = before

    def join(self, several: Sequence[Rows]) -> tuple[Batch, list[slice]]:
        """Returns the rows of all ranks, and the places of this rank's."""
        return self._engine.local_rows.join_each(lambda: [self._readable(rows) for rows in several])

    def _readable(self, rows: Rows) -> Rows:
        shape = self._engine.layout.shape
        for key, value in rows.items():
            is_text = key in MEDIA_MARKS and shape.encoders and not (value is not None and value.any())
            as_planned = key == "output_router_logits" and bool(value) == bool(shape.balanced_experts)
            if not (key in KEYS or key in IDLE or value is None or is_text or as_planned):
                raise InputError(f"with_plan cannot honour the model's input {key}. It takes {', '.join(KEYS)}.")
        return {key: rows.get(key) for key in KEYS}

    def score(self, several: Sequence[Rows], reference: bool = False) -> None:
        """Scores these batches in one pass with no dropout, for the calls that will ask for them."""
        whole, places = self.join(several)
        engine, swapped = self._engine, self.sharded.as_reference() if reference else nullcontext()
        with swapped, torch.autocast(engine.device.type, enabled=False):
            self.offer(several, places, engine.token_losses(whole), reference)

    def offer(self, several: Sequence[Rows], places: list[slice], shares_RSK: Tensor, reference: bool = False) -> None:
        """Takes this rank's share of each token's score."""
        scores_RSK = self._engine.comm.total(torch.atleast_3d(shares_RSK))
        for rows, place in zip(several, places, strict=True):
            self._offered.append(Offer(rows, reference, scores_RSK[place, : rows["input_ids"].shape[1] - 1]))

    def _forward(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **given: Any) -> Any:
        rows = given | {"input_ids": input_ids, "attention_mask": attention_mask}
        if self._passes_on or given.get("labels") is None:
            if torch.is_grad_enabled() and not self._passes_on:
                raise InputError(NO_LOGITS.format("the logits"))
            self.sharded.require_whole()
            return self._stock(**rows)
        reference = self.sharded.shows_reference
        if not self._offered:
            self.score([rows], reference)
        for index, offer in enumerate(self._offered):
            if offer.serves(rows, reference):
                return self._output(rows, self._offered.pop(index).scores_RSK)
        raise RunError("The stock trainer has asked for other rows than those of its batch.")

    def _output(self, rows: Rows, scores_RSK: Tensor) -> Scored:
        losses_RS, *figures = scores_RSK.unbind(2)
        training, mask_RS = torch.is_grad_enabled(), rows["labels"][:, 1:].to(losses_RS.device) != IGNORED
        found = Scored(zip(TOKEN_FIGURES, figures, strict=False), label_mask=mask_RS, aux_loss=None)
        found["log_probs"] = (log_probs_RS := (-losses_RS).requires_grad_(training)).clone()
        if figures:
            found.update(is_top1=found["is_top1"] > 0.5, entropy=found["entropy"].clone().requires_grad_(training))
        if training:
            self.calls.append(TrainedCall(rows, log_probs_RS, found.get("entropy")))
        count = rows.get("num_items_in_batch")
        found["loss"] = -log_probs_RS.sum() / (mask_RS.sum().clamp(min=1) if count is None else count)
        return found

    def take_weights(self, whole: Batch, places: list[slice]) -> Tensor:
        """Returns each token's weight in the cross-entropy. As under DDP, the ranks' gradients are averaged."""
        weights_RS, calls, self.calls = torch.zeros(whole.ids.shape, device=self._engine.device), self.calls, []
        for (_, log_probs_RS, entropy_RS), place in zip(calls, places, strict=True):
            if entropy_RS is not None and entropy_RS.grad is not None:
                raise InputError(NO_LOGITS.format("the gradient of the entropy"))
            if log_probs_RS.grad is not None:
                weights_RS[place, : log_probs_RS.shape[1]] = log_probs_RS.grad / -dist.get_world_size()
        return self._engine.comm.total(weights_RS.masked_fill_(upload(~whole.scored, weights_RS.device), 0))


def rows_of(batch: Rows, prefix: str = "") -> Rows:
    """Returns what the stock trainers pass to the model for a batch. KTO has a second set of rows under a prefix."""
    if f"{prefix}completion_mask" not in batch or "labels" in batch:
        return batch
    ids, mask, answers = (batch[prefix + key] for key in ("input_ids", "attention_mask", "completion_mask"))
    media = {key: value for key, value in batch.items() if key.startswith(("pixel", "image"))}
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(answers == 0, IGNORED), **media}
