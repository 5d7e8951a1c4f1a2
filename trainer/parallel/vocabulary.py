"""The embedding and the loss over a shard of the vocabulary (V rows; C is a chunk of tokens).

Both write their weight's gradient in place, outside autograd, so neither the full logits nor a second
vocabulary-sized gradient ever exists.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.layout.tokens import loss_chunks
from trainer.parallel.gradients import Products
from trainer.parallel.route import Route

IGNORED = -100  # transformers' label for a token with no loss.


@dataclass(frozen=True)
class VocabularyShard:
    weight: Tensor
    rows: range
    products: Products
    factor: float = 1.0  # On the embeddings, or on the logits.
    cap: float | None = None  # Logits become cap × tanh(logits / cap).

    def make_grad(self) -> None:
        """Under ZeRO the gradient exists only from its first use until it is scattered."""
        if self.weight.requires_grad and self.weight.grad is None:
            self.weight.grad = self.weight.new_zeros(self.weight.shape)

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row in this shard (any row, if it is in another shard), and whether it is here."""
        local = ids - self.rows.start
        return local.clamp(0, len(self.rows) - 1), (local >= 0) & (local < len(self.rows))

    @torch.no_grad()
    def embed(self, ids_T: Tensor, route: Route) -> Tensor:
        local_T, here_T = self._locate(ids_T)
        return route.scatter(self.weight.index_select(0, local_T).mul_(here_T[:, None] * self.factor)).float()

    @torch.no_grad()
    def embed_backward(self, ids_T: Tensor, grad_NH: Tensor, route: Route, padding_id: int | None) -> None:
        grad_TH = route.gather(grad_NH)
        if self.weight.grad is not None:
            local_T, here_T = self._locate(ids_T)
            if padding_id is not None:
                here_T &= ids_T != padding_id
            self.weight.grad.index_add_(0, local_T, grad_TH.float() * (here_T[:, None] * self.factor))

    @torch.no_grad()
    def loss(self, hidden_NH: Tensor, targets_T: Tensor, route: Route, scale: float) -> tuple[Tensor, Tensor]:
        """This rank's share of `scale` × the summed cross-entropy, and the whole loss's gradient at `hidden_NH`."""
        hidden_TH = route.gather(hidden_NH)
        weight_VH = self.weight.to(route.dtype)
        grad_TH = torch.empty_like(hidden_TH)
        loss = hidden_TH.new_zeros((), dtype=torch.float64)
        for chunk in loss_chunks(*hidden_TH.shape):
            loss += self._chunk_loss(hidden_TH[chunk], targets_T[chunk], weight_VH, grad_TH[chunk], route, scale)
        return loss * scale, route.scatter(grad_TH)

    @torch.no_grad()
    def summed_loss(self, hidden_NH: Tensor, targets_T: Tensor, route: Route) -> Tensor:
        """This rank's share of the summed cross-entropy, with no gradients."""
        hidden_TH, weight_VH = route.gather(hidden_NH), self.weight.to(route.dtype)
        loss = hidden_TH.new_zeros((), dtype=torch.float64)
        for chunk in loss_chunks(*hidden_TH.shape):
            loss += self._chunk_loss(hidden_TH[chunk], targets_T[chunk], weight_VH, None, route, 1.0)
        return loss

    def _chunk_loss(
        self,
        hidden_CH: Tensor,
        targets_C: Tensor,
        weight_VH: Tensor,
        grad_CH: Tensor | None,
        route: Route,
        scale: float,
    ) -> Tensor:
        local_C, here_C = self._locate(targets_C)
        logits_CV = (hidden_CH @ weight_VH.T).float()
        if self.factor != 1:
            logits_CV.mul_(self.factor)
            scale *= self.factor
        if self.cap:
            tanh_CV = logits_CV.div_(self.cap).tanh_()
            logits_CV = tanh_CV * self.cap
        target_logit_C = logits_CV.gather(1, local_C[:, None])[:, 0]
        top_C = logits_CV.amax(1)
        exp_CV = logits_CV.sub_(top_C[:, None]).exp_()
        normaliser_C = top_C + exp_CV.sum(1).log()
        if (size := len(route.group)) > 1:
            normaliser_C = route.links.all_gather(normaliser_C[None], route.group, [1] * size).logsumexp(0)
        loss = ((normaliser_C - target_logit_C) * here_C).sum(dtype=torch.float64)  # The target's holder counts it.
        if grad_CH is None:
            return loss

        # The gradient at the logits is softmax minus one-hot. It takes the logits' place in memory.
        grad_CV = exp_CV.mul_(((top_C - normaliser_C).exp() * (targets_C != IGNORED) * scale)[:, None])
        grad_CV = grad_CV.scatter_add_(1, local_C[:, None], here_C[:, None].float() * -scale)
        if self.cap:
            grad_CV.mul_(tanh_CV.square_().neg_().add_(1))
        grad_CV = grad_CV.to(route.dtype)
        torch.mm(grad_CV, weight_VH, out=grad_CH)
        self.products.add(self.weight, grad_CV.T, hidden_CH)
        return loss
