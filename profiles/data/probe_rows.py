"""The rows that a probe runs on: the job's own, or random ones.

A probe has no collectives, so no other rank adds its embeddings, and every token must be one that this rank holds.
"""

from dataclasses import replace

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.layout.shape import Param
from trainer.models.files.stored import StoredTensor, stretches


def random_rows(count: int, seq_len: int, held: range, vocabulary: int) -> Batch:
    ids = torch.randint(held.start, held.stop, (count, seq_len))
    return Batch(ids, torch.randint_like(ids, vocabulary))


class OwnRows:
    """Where the rank holds a part of the vocabulary, the rows' tokens are given new ids inside that part.

    If there are more distinct tokens than it has room for, the rarest share the ids of the commonest.
    """

    def __init__(self, rows: Batch, held: range, vocabulary: int) -> None:
        self._rows, self._tokens = rows, torch.empty(0, dtype=torch.long)
        if len(held) < vocabulary:
            tokens, places, counts = rows.ids.unique(return_inverse=True, return_counts=True)
            order = counts.argsort(descending=True, stable=True)
            self._tokens = tokens[order[: len(held)]]  # The one that each of the shard's first rows stands for.
            self._rows = replace(rows, ids=held.start + order.argsort()[places] % len(held))

    def first(self, count: int) -> Batch:
        return self._rows.rows(range(count))

    def move_embeddings(self, param: Param, whole: Tensor | StoredTensor, shard: Tensor) -> None:
        """Copies each token's real embedding to its new id, so that the routers see what they will in training."""
        for span in stretches(param):
            (places,) = ((self._tokens >= span.start) & (self._tokens < span.stop)).nonzero(as_tuple=True)
            if len(places):
                found = whole.narrow(0, span.start, len(span))[self._tokens[places] - span.start]
                shard.detach()[places] = found.detach().to(shard)
