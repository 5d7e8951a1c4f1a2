"""The embedding and the loss over a shard of the vocabulary (V rows; C is a chunk of tokens).

Both write their weight's gradient in place, outside autograd, so neither the full logits nor a second
vocabulary-sized gradient ever exists.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.blocks.figures import ScoreForm, joined_figures, shard_terms
from trainer.blocks.fusion import fuse
from trainer.blocks.matrix import AlignedHead, Matrix, add_product
from trainer.comm.chunks import Chunks
from trainer.comm.route import Route
from trainer.comm.world import upload
from trainer.data.packing import IGNORED
from trainer.layout.shape import ModelShape
from trainer.layout.splits.vocabulary import loss_chunk_tokens
from trainer.models.lora.token_rows import WithTokenRows
from trainer.private.pytorch import mark_rows_dynamic
from trainer.state.gradients import WeightGradients

# It returns softmax minus one-hot, from the whole vocabulary's log-normaliser and the weights of those two terms.
Gradient = Callable[[Tensor, Tensor, Tensor], Tensor]
CACHED_LOGITS = 2**18  # So many stay in a CPU's cache from one pass over them to the next.


class LogitForm(NamedTuple):
    rows: int  # The logits' columns past these are zeros that stand for no token, and so are the gradient's.
    factor: float
    cap: float | None  # Logits become cap × tanh(logits / cap).


class VocabularyShard:
    """Some rows of the embedding or of the head. `factor` multiplies the embeddings, or the logits.

    A frozen matrix may have a few trained rows, and every rank holds all of those. It adds only to the gradients of
    the ones in its shard, so the sum over the holders counts each token once.
    """

    def __init__(self, module: Any, rows: range, factor: float) -> None:
        self._weight, self._rows, self._factor = module.weight, rows, factor
        tokens = module.token_ids if isinstance(module, WithTokenRows) else ()
        here = [(place, token - rows.start) for place, token in enumerate(tokens) if token in rows]
        self._trained: Tensor | None = module.token_rows if here else None
        if here:
            self._places, self._local = torch.tensor(here, device=module.token_rows.device).unbind(1)

    @contextmanager
    def _with_trained_rows(self) -> Iterator[None]:
        """Puts them into the shard for a while. Checkpoints and replicas of the state see only its frozen values."""
        if self._trained is None:
            yield
            return
        frozen = self._weight.index_select(0, self._local)
        self._weight.index_copy_(0, self._local, self._trained.index_select(0, self._places).to(frozen.dtype))
        try:
            yield
        finally:
            self._weight.index_copy_(0, self._local, frozen)

    def _add_to_trained_rows(self, left: Tensor, right: Tensor) -> None:
        if self._trained is not None and (grad := self._trained.grad) is not None:
            add_product(own := grad.new_empty(len(left), grad.shape[1]), left, right, overwrite=True)
            grad.index_add_(0, self._places, own)

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's row in this shard (any row, if it is in another shard), and whether it is here."""
        local = ids - self._rows.start
        return local.clamp(0, len(self._rows) - 1), (local >= 0) & (local < len(self._rows))


class EmbeddingShard(VocabularyShard):
    def __init__(self, module: Any, rows: range) -> None:
        super().__init__(module, rows, float(getattr(module, "embed_scale", 1)))  # Gemma's has a scale.
        self._padding_id = module.padding_idx  # That row is not trained.

    @torch.no_grad()
    def embed(self, ids_T: Tensor, chunks: Chunks) -> Tensor:
        local_T, here_T = self._locate(chunks.for_work(ids_T))
        factor_T1 = here_T[:, None] * self._factor

        def look_up(rows: slice, out: Tensor) -> None:
            torch.index_select(self._weight, 0, local_T[rows], out=out).mul_(factor_T1[rows])

        with self._with_trained_rows():
            return chunks.route.padded(chunks.scatter_from(look_up, self._weight.shape[1])())

    @torch.no_grad()
    def embed_backward(self, ids_T: Tensor, grad_NH: Tensor, chunks: Chunks) -> None:
        if self._weight.requires_grad and self._weight.grad is None:  # Under ZeRO it exists only until it is scattered.
            self._weight.grad = self._weight.new_zeros(self._weight.shape, dtype=torch.float32)
        local_T, here_T = self._locate(ids_T := chunks.for_work(ids_T))
        if self._padding_id is not None:
            here_T &= ids_T != self._padding_id
        factor_T1 = here_T[:, None] * self._factor

        def add(rows: slice, grads: Tensor) -> None:
            if self._weight.grad is not None:
                self._weight.grad.index_add_(0, local_T[rows], grads * factor_T1[rows])
            elif self._trained is not None:
                scaled = grads * factor_T1[rows]
                self._add_to_trained_rows((self._local[:, None] == local_T[rows]).to(scaled.dtype), scaled)

        chunks.gather_into(add, chunks.route.sendable(grad_NH), backward=True)


class HeadShard(VocabularyShard):
    def __init__(
        self, module: Any, rows: range, shape: ModelShape, fused: bool, grads: WeightGradients, scoring: ScoreForm
    ) -> None:
        super().__init__(module, rows, shape.logit_scale / scoring.temperature)
        self._form = LogitForm(len(rows), self._factor, shape.logit_cap and shape.logit_cap / scoring.temperature)
        self._matrix, self._vocabulary = Matrix(module.weight, module.bias, False, grads), shape.vocabulary
        self._softmax = partial(_fused_softmax, [fuse(_statistics), fuse(_gradient)]) if fused else _softmax_in_place
        self._terms = partial(_at_any_length, fuse(_terms)) if fused and scoring.figures else _terms_by_blocks
        self._scoring = scoring

    @torch.no_grad()
    def loss(
        self, hidden_NH: Tensor, targets_T: Tensor, chunks: Chunks, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's share of each token's score, and the gradient of the cross-entropies' sum.

        `targets_T` is on the host. `scale` is a token's weight in that sum: one for all, or one for each. With one for
        each, the caller has had the scores already, so these have no figures.
        """
        route, losses, shape = chunks.route, [], () if isinstance(scale, Tensor) else self._scoring.shape
        scale_T = upload(targets_T != IGNORED, hidden_NH.device) * (scale * self._factor)

        def score(arriving: Iterator[Tensor]) -> Iterator[Tensor]:
            for hidden, targets, scales in zip(arriving, chunks.dealt(targets_T), chunks.dealt(scale_T), strict=True):
                grad = torch.empty_like(hidden)
                losses.append(self._losses(hidden, targets, route, shape, (scales, grad)))
                yield grad

        with self._with_trained_rows():
            grad_NH = chunks.through(score, hidden_NH)
        return chunks.joined(losses), grad_NH

    @torch.no_grad()
    def token_losses(self, hidden_NH: Tensor, targets_T: Tensor, route: Route) -> Tensor:
        """Returns this rank's share of each token's score, with no gradients."""
        with self._with_trained_rows():
            return self._losses(route.gather(hidden_NH), targets_T, route, self._scoring.shape, None)

    def _losses(
        self,
        hidden_TH: Tensor,
        on_host_T: Tensor,
        route: Route,
        shape: tuple[int, ...],
        backward: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """`backward` is the tokens' weights, and the place for their gradient."""
        targets_T = upload(on_host_T, hidden_TH.device)
        losses_T = hidden_TH.new_zeros(len(hidden_TH), *shape, dtype=torch.float32)
        size = loss_chunk_tokens(hidden_TH.shape[1])
        for rows in (slice(start, start + size) for start in range(0, len(hidden_TH), size)):
            kept = _worth_scoring(on_host_T[rows], hidden_TH.device)
            own = (backward[0][rows], backward[1][rows]) if backward else None
            losses_T[rows][kept] = self._chunk_loss(hidden_TH[rows], targets_T[rows], kept, route, bool(shape), own)
        return losses_T

    def _chunk_loss(
        self,
        hidden: Tensor,
        targets: Tensor,
        kept: slice | Tensor,
        route: Route,
        figures: bool,
        backward: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        def of_group(own_C: Tensor) -> Tensor:
            """A collective's size does not depend on the labels."""
            sent = own_C.new_zeros(len(targets), *own_C.shape[1:])
            sent[kept] = own_C
            return route.comm.all_gather(sent[None], route.group, [1] * len(route.group))[:, kept]

        hidden_CH, (local_C, here_C) = hidden[kept], self._locate(targets[kept])
        head = AlignedHead(self._matrix)
        softmax = self._softmax if len(hidden_CH) > 1 else _softmax_in_place  # One token would get a graph of its own.
        padded_CV, alone = head.logits(hidden_CH), len(route.group) == 1
        if figures:
            terms_CK = (self._terms if len(hidden_CH) > 1 else _terms)(padded_CV, local_C, self._form)
            figures_CK = joined_figures(terms_CK[None] if alone else of_group(terms_CK), terms_CK, self._vocabulary)
        target_logit_C, normaliser_C, gradient = softmax(padded_CV, local_C, self._form)
        del padded_CV
        normaliser_C = normaliser_C if alone else of_group(normaliser_C).logsumexp(0)
        if backward:
            scale_C, grad = backward[0][kept], backward[1]
            grad_CV = gradient(normaliser_C, scale_C, here_C * scale_C).to(route.dtype)
            del gradient  # It holds the logits.
            if isinstance(kept, slice):
                head.backward(grad_CV, grad)
            else:
                grad.zero_().index_copy_(0, kept, head.backward(grad_CV, torch.empty_like(hidden_CH)))
            head.accumulate(hidden_CH, grad_CV)
            if self._trained is not None:
                self._add_to_trained_rows(grad_CV.index_select(1, self._local).T, hidden_CH)
        losses_C = (normaliser_C - target_logit_C) * here_C  # The target's holder counts it.
        return torch.column_stack([losses_C, figures_CK * here_C[:, None]]) if figures else losses_C


def _worth_scoring(targets: Tensor, device: torch.device) -> slice | Tensor:
    """Prompts and padding get no logits. A few are kept, so that the count is round and is never 0."""
    count = max(-(-int((targets.numpy() != IGNORED).sum()) // 8), 1) * 8
    if count > 0.95 * len(targets):
        return slice(None)
    return upload((targets == IGNORED).argsort(stable=True)[:count], device)


def _softmax_in_place(padded_CV: Tensor, local_C: Tensor, form: LogitForm) -> tuple[Tensor, Tensor, Gradient]:
    """Returns the target's logit, this shard's log-normaliser, and a gradient that takes the logits' memory."""
    padded_CV, (rows, factor, cap) = padded_CV.float(), form
    logits_CV = padded_CV[:, :rows]
    if factor != 1:
        logits_CV.mul_(factor)
    if cap:
        tanh_CV = logits_CV.div(cap).tanh_()
        torch.mul(tanh_CV, cap, out=logits_CV)
    target_logit_C = logits_CV.gather(1, local_C[:, None])[:, 0]
    top_C = logits_CV.amax(1)
    exp_CV = logits_CV.sub_(top_C[:, None]).exp_()

    def gradient(normaliser_C: Tensor, scale_C: Tensor, hit_C: Tensor) -> Tensor:
        exp_CV.mul_(((top_C - normaliser_C).exp() * scale_C)[:, None])
        exp_CV.scatter_add_(1, local_C[:, None], -hit_C[:, None])
        if cap:
            exp_CV.mul_(tanh_CV.square_().neg_().add_(1))
        return padded_CV

    return target_logit_C, top_C + exp_CV.sum(1).log(), gradient


def _fused_softmax(fused: list[Callable[..., Any]], *logits: Any) -> tuple[Tensor, Tensor, Gradient]:
    """Does the same in two kernels, which each read the logits as the matmul left them, and make no fp32 copy."""
    statistics, gradient = (partial(_at_any_length, kernel, *logits) for kernel in fused)
    target_logit_C, normaliser_C = statistics()
    return target_logit_C, normaliser_C, gradient


def _at_any_length(fused: Callable[..., Any], *args: Any) -> Any:
    """The number of scored tokens changes with each batch, so the first graph must serve them all."""
    tensors = [each.detach() if isinstance(each, Tensor) else each for each in args]  # A view's base would be guarded.
    for tensor in (each for each in tensors if isinstance(each, Tensor)):
        mark_rows_dynamic(tensor)
    return fused(*tensors)


def _final(logits_CV: Tensor, form: LogitForm) -> Tensor:
    scaled_CV = logits_CV.float() * form.factor
    return (scaled_CV / form.cap).tanh() * form.cap if form.cap else scaled_CV


def _terms(padded_CV: Tensor, local_C: Tensor, form: LogitForm) -> Tensor:
    return shard_terms(_final(padded_CV[:, : form.rows], form), local_C)


def _terms_by_blocks(padded_CV: Tensor, local_C: Tensor, form: LogitForm) -> Tensor:
    size = max(CACHED_LOGITS // form.rows, 1) if padded_CV.is_cpu else len(padded_CV)
    return torch.cat([_terms(*block, form) for block in zip(padded_CV.split(size), local_C.split(size), strict=True)])


def _statistics(padded_CV: Tensor, local_C: Tensor, form: LogitForm) -> tuple[Tensor, Tensor]:
    target_logit_C = _final(padded_CV.gather(1, local_C[:, None])[:, 0], form)
    return target_logit_C, _final(padded_CV[:, : form.rows], form).logsumexp(1)


def _gradient(
    padded_CV: Tensor, local_C: Tensor, form: LogitForm, normaliser_C: Tensor, scale_C: Tensor, hit_C: Tensor
) -> Tensor:
    final_CV, row_V = _final(padded_CV, form), torch.arange(padded_CV.shape[1], device=padded_CV.device)
    grad_CV = (final_CV - normaliser_C[:, None]).exp() * scale_C[:, None] - (row_V == local_C[:, None]) * hit_C[:, None]
    grad_CV = grad_CV * (1 - (final_CV / form.cap).square()) if form.cap else grad_CV
    return torch.where(row_V < form.rows, grad_CV, 0).to(padded_CV.dtype)
