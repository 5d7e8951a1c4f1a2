"""The embedding and the loss over a shard of the vocabulary (V rows; C is a chunk of tokens).

Both write their weight's gradient in place, outside autograd, so neither the full logits nor a second
vocabulary-sized gradient ever exists.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.aligned_head import AlignedHead
from trainer.blocks.fusion import fuse
from trainer.comm.chunks import Chunks
from trainer.comm.route import Route
from trainer.comm.world import upload
from trainer.data.packing import IGNORED
from trainer.layout.splits.vocabulary import loss_chunks
from trainer.models.lora.token_rows import WithTokenRows
from trainer.private.pytorch import mark_rows_dynamic
from trainer.state.gradients import WeightGradients, add_product

# Softmax minus one-hot, from the whole vocabulary's log-normaliser and the weights of those two terms.
Gradient = Callable[[Tensor, Tensor, Tensor], Tensor]


class TrainedRows:
    """Those of a frozen matrix's trained rows that lie in a shard.

    Every rank holds all of the trained rows. It adds only to the gradients of those in its shard, so the sum over the
    holders counts each token once.
    """

    def __init__(self, module: WithTokenRows, rows: range) -> None:
        self._weight, self._values = module.weight, module.token_rows
        here = [(place, token - rows.start) for place, token in enumerate(module.token_ids) if token in rows]
        self._places, self._local = torch.tensor(here, device=self._values.device).unbind(1)

    @classmethod
    def of(cls, module: nn.Module, rows: range) -> "TrainedRows | None":
        has_some = isinstance(module, WithTokenRows) and any(token in rows for token in module.token_ids)
        return cls(module, rows) if has_some else None  # type: ignore[arg-type]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Puts them into the shard for a while. Checkpoints and copies of the state see only its frozen values."""
        frozen = self._weight.index_select(0, self._local)
        self._weight.index_copy_(0, self._local, self._values.index_select(0, self._places).to(frozen.dtype))
        try:
            yield
        finally:
            self._weight.index_copy_(0, self._local, frozen)

    def add_lookups(self, local_C: Tensor, grad_CH: Tensor) -> None:
        self._add((self._local[:, None] == local_C).to(grad_CH.dtype), grad_CH)

    def add_logits(self, hidden_CH: Tensor, grad_CV: Tensor) -> None:
        self._add(grad_CV.index_select(1, self._local).T, hidden_CH)

    def _add(self, left: Tensor, right: Tensor) -> None:
        if (grad := self._values.grad) is not None:
            add_product(own := grad.new_empty(len(left), grad.shape[1]), left, right, overwrite=True)
            grad.index_add_(0, self._places, own)


@dataclass(frozen=True)
class VocabularyShard:
    weight: Tensor
    rows: range
    weight_grads: WeightGradients
    factor: float = 1.0  # On the embeddings, or on the logits.
    cap: float | None = None  # Logits become cap × tanh(logits / cap).
    fused: bool = False
    bias: Tensor | None = None
    padding_id: int | None = None  # An embedding's row that is not trained.
    trained: TrainedRows | None = None

    def _with_trained_rows(self) -> AbstractContextManager[None]:
        return self.trained.in_place() if self.trained else nullcontext()

    def make_grad(self) -> None:
        """Under ZeRO the gradient exists only from its first use until it is scattered."""
        if self.weight.requires_grad and self.weight.grad is None:
            self.weight.grad = self.weight.new_zeros(self.weight.shape, dtype=torch.float32)

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row in this shard (any row, if it is in another shard), and whether it is here."""
        local = ids - self.rows.start
        return local.clamp(0, len(self.rows) - 1), (local >= 0) & (local < len(self.rows))

    @torch.no_grad()
    def embed(self, ids_T: Tensor, chunks: Chunks) -> Tensor:
        local_T, here_T = self._locate(chunks.for_work(ids_T))
        factor_T1 = here_T[:, None] * self.factor

        def look_up(rows: slice, out: Tensor) -> None:
            torch.index_select(self.weight, 0, local_T[rows], out=out).mul_(factor_T1[rows])

        with self._with_trained_rows():
            return chunks.route.padded(chunks.scatter_from(look_up, self.weight.shape[1])())

    @torch.no_grad()
    def embed_backward(self, ids_T: Tensor, grad_NH: Tensor, chunks: Chunks) -> None:
        local_T, here_T = self._locate(ids_T := chunks.for_work(ids_T))
        if self.padding_id is not None:
            here_T &= ids_T != self.padding_id
        factor_T1 = here_T[:, None] * self.factor

        def add(rows: slice, grads: Tensor) -> None:
            if self.weight.grad is not None:
                self.weight.grad.index_add_(0, local_T[rows], grads * factor_T1[rows])
            elif self.trained:
                self.trained.add_lookups(local_T[rows], grads * factor_T1[rows])

        chunks.gather_into(add, chunks.route.sendable(grad_NH), backward=True)

    @torch.no_grad()
    def loss(
        self, hidden_NH: Tensor, targets_T: Tensor, chunks: Chunks, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """This rank's share of each token's cross-entropy, and the gradient of their sum at `hidden_NH`.

        `targets_T` is on the host. `scale` is a token's weight in that sum: one for all, or one for each.
        """
        route, losses = chunks.route, []
        scale_T = upload(targets_T != IGNORED, hidden_NH.device) * (scale * self.factor)

        def score(arriving: Iterator[Tensor]) -> Iterator[Tensor]:
            for hidden, targets, scales in zip(arriving, chunks.dealt(targets_T), chunks.dealt(scale_T), strict=True):
                losses.append(self._losses(hidden, targets, route, (scales, grad := torch.empty_like(hidden))))
                yield grad

        with self._with_trained_rows():
            grad_NH = chunks.through(score, hidden_NH)
        return chunks.joined(losses), grad_NH

    @torch.no_grad()
    def token_losses(self, hidden_NH: Tensor, targets_T: Tensor, route: Route) -> Tensor:
        """This rank's share of each token's cross-entropy, with no gradients."""
        with self._with_trained_rows():
            return self._losses(route.gather(hidden_NH), targets_T, route, None)

    def _losses(
        self, hidden_TH: Tensor, on_host_T: Tensor, route: Route, backward: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """`backward` is the tokens' weights, and the place for their gradient."""
        targets_T = upload(on_host_T, hidden_TH.device)
        losses_T = hidden_TH.new_zeros(len(hidden_TH), dtype=torch.float32)
        for rows in loss_chunks(*hidden_TH.shape):
            kept = _worth_scoring(on_host_T[rows], hidden_TH.device)
            own = (backward[0][rows], backward[1][rows]) if backward else None
            losses_T[rows][kept] = self._chunk_loss(hidden_TH[rows], targets_T[rows], kept, route, own)
        return losses_T

    @cached_property
    def _softmax(self) -> Callable[..., tuple[Tensor, Tensor, Gradient]]:
        return partial(_fused_softmax, fuse(_statistics), fuse(_gradient)) if self.fused else _softmax_in_place

    def _chunk_loss(
        self,
        hidden: Tensor,
        targets: Tensor,
        kept: slice | Tensor,
        route: Route,
        backward: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        hidden_CH, (local_C, here_C) = hidden[kept], self._locate(targets[kept])
        head = AlignedHead(self.weight, self.bias)
        softmax = self._softmax if len(hidden_CH) > 1 else _softmax_in_place  # One token would get a graph of its own.
        target_logit_C, normaliser_C, gradient = softmax(
            head.logits(hidden_CH), len(self.rows), local_C, self.factor, self.cap
        )
        if (size := len(route.group)) > 1:  # A collective's size does not depend on the labels.
            sent = normaliser_C.new_zeros(len(targets))
            sent[kept] = normaliser_C
            normaliser_C = route.comm.all_gather(sent[None], route.group, [1] * size).logsumexp(0)[kept]
        if backward:
            scale_C, grad = backward[0][kept], backward[1]
            grad_CV = gradient(normaliser_C, scale_C, here_C * scale_C).to(route.dtype)
            del gradient  # It holds the logits.
            if isinstance(kept, slice):
                head.project_back(grad_CV, grad)
            else:
                grad.zero_().index_copy_(0, kept, head.project_back(grad_CV, torch.empty_like(hidden_CH)))
            head.accumulate(self.weight_grads, hidden_CH, grad_CV)
            if self.trained:
                self.trained.add_logits(hidden_CH, grad_CV)
        return (normaliser_C - target_logit_C) * here_C  # The target's holder counts it.


def _worth_scoring(targets: Tensor, device: torch.device) -> slice | Tensor:
    """Prompts and padding get no logits. A few are kept, so that the count is round and is never 0."""
    count = max(-(-int((targets.numpy() != IGNORED).sum()) // 8), 1) * 8
    if count > 0.95 * len(targets):
        return slice(None)
    return upload((targets == IGNORED).argsort(stable=True)[:count], device)


def _softmax_in_place(
    padded_CV: Tensor, rows: int, local_C: Tensor, factor: float, cap: float | None
) -> tuple[Tensor, Tensor, Gradient]:
    """The target's logit, this shard's log-normaliser, and the gradient, which takes the logits' place in memory.

    The logits' columns past `rows` are zeros that stand for no token, and so are the gradient's.
    """
    padded_CV = padded_CV.float()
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


def _fused_softmax(
    statistics: Callable[..., tuple[Tensor, Tensor]], gradient: Callable[..., Tensor], *logits: Any
) -> tuple[Tensor, Tensor, Gradient]:
    """The same in two kernels, which each read the logits as the matmul left them, and make no fp32 copy."""
    target_logit_C, normaliser_C = _at_any_length(statistics, *logits)
    return target_logit_C, normaliser_C, partial(_at_any_length, gradient, *logits)


def _at_any_length(fused: Callable[..., Any], *args: Any) -> Any:
    """The number of scored tokens changes with each batch, so the first graph must serve them all."""
    tensors = [each.detach() if isinstance(each, Tensor) else each for each in args]  # A view's base would be guarded.
    for tensor in (each for each in tensors if isinstance(each, Tensor)):
        mark_rows_dynamic(tensor)
    return fused(*tensors)


def _final(logits_CV: Tensor, factor: float, cap: float | None) -> Tensor:
    scaled_CV = logits_CV.float() * factor
    return (scaled_CV / cap).tanh() * cap if cap else scaled_CV


def _statistics(
    padded_CV: Tensor, rows: int, local_C: Tensor, factor: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    target_logit_C = _final(padded_CV.gather(1, local_C[:, None])[:, 0], factor, cap)
    return target_logit_C, _final(padded_CV[:, :rows], factor, cap).logsumexp(1)


def _gradient(
    padded_CV: Tensor,
    rows: int,
    local_C: Tensor,
    factor: float,
    cap: float | None,
    normaliser_C: Tensor,
    scale_C: Tensor,
    hit_C: Tensor,
) -> Tensor:
    final_CV, row_V = _final(padded_CV, factor, cap), torch.arange(padded_CV.shape[1], device=padded_CV.device)
    grad_CV = (final_CV - normaliser_C[:, None]).exp() * scale_C[:, None] - (row_V == local_C[:, None]) * hit_C[:, None]
    grad_CV = grad_CV * (1 - (final_CV / cap).square()) if cap else grad_CV
    return torch.where(row_V < rows, grad_CV, 0).to(padded_CV.dtype)
