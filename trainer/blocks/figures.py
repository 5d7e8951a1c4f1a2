"""Figures of each token's distribution, made from shards of its logits.

C counts tokens, V a shard's rows of the vocabulary, G the shards, and K the figures or their terms.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

TOKEN_FIGURES = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"  # These are TRL's names.


class ScoreForm(NamedTuple):
    """With `figures`, a token's score is its cross-entropy followed by TOKEN_FIGURES, and not that number alone."""

    temperature: float = 1.0
    figures: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (1 + len(TOKEN_FIGURES),) if self.figures else ()


PLAIN = ScoreForm()


def cross_entropies(scores_C: Tensor) -> Tensor:
    return scores_C if scores_C.ndim == 1 else scores_C[:, 0]


def shard_terms(logits_CV: Tensor, local_C: Tensor) -> Tensor:
    """It overwrites the logits, which are in fp32."""
    target_C, top_C, sum_C = logits_CV.gather(1, local_C[:, None])[:, 0], logits_CV.amax(1), logits_CV.sum(1)
    exp_CV = logits_CV.sub_(top_C[:, None]).exp()
    return torch.stack([target_C, top_C, sum_C, exp_CV.sum(1), vecdot(exp_CV, logits_CV), exp_CV.norm(dim=1) ** 2], 1)


def joined_figures(terms_GCK: Tensor, own_CK: Tensor, vocabulary: int) -> Tensor:
    """They are right for the tokens whose target is in the shard that has the terms `own_CK`."""
    _, top_GC, sum_GC, mass_GC, weighted_GC, squares_GC = terms_GCK.unbind(2)
    below_GC = top_GC - (top_C := top_GC.amax(0))
    mass_C = ((share_GC := below_GC.exp()) * mass_GC).sum(0)
    entropy_C = mass_C.log() - (share_GC * (weighted_GC + mass_GC * below_GC)).sum(0) / mass_C
    squares_C = (share_GC.square() * squares_GC).sum(0) / mass_C.square()
    return torch.stack([entropy_C, squares_C.log(), sum_GC.sum(0) / vocabulary, (own_CK[:, 0] >= top_C).float()], 1)
