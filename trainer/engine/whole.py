"""A model with no table runs its own forward as it is, on this rank's sequences, with every layer whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.batch import Batch
from trainer.blocks.attention.rotary import ExampleRotary
from trainer.blocks.figures import ScoreForm, cross_entropies, joined_figures, shard_terms
from trainer.blocks.projections import draw_kept
from trainer.blocks.recompute import keeping_inputs
from trainer.comm.chunks import Chunks
from trainer.comm.route import Route
from trainer.comm.world import upload
from trainer.engine.layers import Layers, Reached
from trainer.layout.shards import Layout
from trainer.models.lora.projections import Adapted
from trainer.models.parts import output_of
from trainer.models.weights import derive_seed
from trainer.state.zero import Zero


class WholeLayers(Layers):
    def __init__(self, skeleton: Any, layout: Layout, rank: int, zero: Zero, dtype: torch.dtype) -> None:
        super().__init__(skeleton, layout, rank, zero, dtype)
        self.base, self._embedded, self._rotary = skeleton, torch.empty(0), ExampleRotary(skeleton)
        assert layout.shape.table.found
        if not layout.shape.table.found.own_ends:
            skeleton.get_input_embeddings().forward = lambda *_, **__: self._embedded.clone()
            skeleton.get_output_embeddings().forward = _reach
        for path, module in skeleton.named_modules():
            if isinstance(module, Adapted):
                module.draw_kept = partial(draw_kept, module, lambda path=path: derive_seed(self.now.seed, path, rank))
        self._wrap_layers()

    def _forward(self, batch: Batch, owned: range, embedded: list[Tensor]) -> Tensor:
        """A rank with no sequence runs the batch's first, whose result gets no gradient."""
        seq_len = batch.ids.shape[1]
        own = batch.rows(range(owned.start // seq_len, owned.stop // seq_len) or range(1))
        positions = own.position_ids if self._rotary.modules else own.positions
        given = {"input_ids": own.ids, "attention_mask": own.mask, "position_ids": positions}
        for start_NH in embedded:
            filled_NH = start_NH if owned else start_NH + torch.rand(seq_len, start_NH.shape[1], device=self._device)
            self._embedded = filled_NH.unflatten(0, own.ids.shape)
        try:
            inputs = {key: upload(value, self._device) for key, value in given.items() if value is not None}
            self._rotary.shown = (own, inputs["position_ids"]) if self._rotary.modules else None
            return output_of(self.base(**inputs, use_cache=False, return_dict=True).logits)
        finally:
            self._embedded = torch.empty(0)

    def _call_layer(self, index: int, stock: Callable[..., Any], hidden: Tensor, args: Any, kwargs: Any) -> Any:
        def run(kept: Tensor) -> Any:
            self._rotary.shown = shown  # In a pipeline, other micro-batches run before this one is recomputed.
            return stock(kept.clone(), *args, **kwargs)

        name, training, shown = self._own[index][0].name, torch.is_grad_enabled(), self._rotary.shown
        # Each hook needs a tensor of its own, to keep their order.
        self._tell_on_backward(hidden := hidden.clone().requires_grad_(training), name)
        with self._hooks.around(name):
            if training and self.now.layout.options_of(name).recompute:
                result = keeping_inputs(run, hidden)
            else:
                result = stock(hidden, *args, **kwargs)
        self._fetch_on_backward(output := output_of(result), name)
        if index != self._last:
            return result
        return output.clone() if isinstance(result, Tensor) else (output.clone(), *result[1:])


def _reach(hidden: Tensor, *_: Any, **__: Any) -> None:
    raise Reached(hidden)


class OwnHead:
    """Takes the place of a HeadShard, where the model's own head has made the logits."""

    def __init__(self, scoring: ScoreForm) -> None:
        self._scoring = scoring

    def token_losses(self, logits_NV: Tensor, targets_T: Tensor, route: Route) -> Tensor:
        logits_TV, targets_T = logits_NV[: len(targets_T)].float(), upload(targets_T, logits_NV.device)
        if self._scoring.temperature != 1:
            logits_TV = logits_TV / self._scoring.temperature
        losses_T = cross_entropy(logits_TV, targets_T, reduction="none")
        if not self._scoring.figures:
            return losses_T
        terms_TK = shard_terms(logits_TV.detach().clone(), targets_T.clamp(min=0))
        figures_TK = joined_figures(terms_TK[None], terms_TK, logits_TV.shape[1])
        return torch.column_stack([losses_T, figures_TK * (targets_T >= 0)[:, None]])

    def loss(
        self, logits_NV: Tensor, targets_T: Tensor, chunks: Chunks, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            scores_T = self.token_losses(kept_NV := logits_NV.detach().requires_grad_(), targets_T, chunks.route)
            return scores_T.detach(), torch.autograd.grad((cross_entropies(scores_T) * scale).sum(), kept_NV)[0]
