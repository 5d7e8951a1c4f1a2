"""Finds the tokens that pretraining gave no row of their own. No adapter on the layers can tell them from others."""

from collections.abc import Collection

import torch
from torch import Tensor

from trainer.layout.shape import Param
from trainer.models.files.stored import StoredTensor, stretches
from trainer.models.source import ModelSource

NEAR = 0.1  # As a share of the typical distance between a row and the mean of all rows.


def untrained_tokens(source: ModelSource, used: Tensor, added: Collection[int]) -> tuple[int, ...]:
    """Returns those of the ids `used` whose row in the embedding or in the head is not their own.

    Any token's row may equal another's. The row of a token that was `added` to the vocabulary may also be nearly
    another's, or nearly zero or the mean row, which is how new tokens are usually started.
    """
    ends = source.shape.blocks[0], *([] if source.shape.tied else [source.shape.blocks[-1]])
    matrices = {block.params[0].name: block.params[0] for block in ends}
    suspects = used[torch.isin(used, torch.tensor(list(added), dtype=torch.long))]
    found = set[int]()
    for name, weight in source.weights(list(matrices)):
        found.update(used[_has_twin(matrices[name], weight)[used]].tolist())
        if len(suspects):
            found.update(suspects[_is_indistinct(matrices[name], weight, suspects)].tolist())
    return tuple(sorted(found))


def _rows(weight: Tensor | StoredTensor, span: range) -> Tensor:
    return weight.narrow(0, span.start, len(span)).detach()


def _has_twin(param: Param, weight: Tensor | StoredTensor) -> Tensor:
    """Says for each row whether another is equal to it, by a hash of its bits."""
    factors = torch.randint(2**62, param.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
    hashes = [((_rows(weight, span) + 0.0).view(torch.int32) * factors).sum(1) for span in stretches(param)]
    _, kinds, counts = torch.cat(hashes).unique(return_inverse=True, return_counts=True)
    shared: Tensor = counts[kinds] > 1
    return shared


def _is_indistinct(param: Param, weight: Tensor | StoredTensor, ids: Tensor) -> Tensor:
    own = torch.cat([_rows(weight, range(token, token + 1)) for token in ids.tolist()]).double()
    nearest, total, squares = own.norm(dim=1), torch.zeros_like(own[0]), 0.0
    for span in stretches(param):
        rows = _rows(weight, span).double()
        itself = ids[:, None] == torch.arange(span.start, span.stop)
        nearest = nearest.minimum(torch.cdist(own, rows).masked_fill(itself, torch.inf).amin(1))
        total, squares = total + rows.sum(0), squares + rows.square().sum().item()
    mean = total / len(param.whole)
    typical = (squares / len(param.whole) - mean.square().sum()).sqrt()
    near: Tensor = nearest.minimum((own - mean).norm(dim=1)) < NEAR * typical
    return near
