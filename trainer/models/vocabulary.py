"""Grows the embedding and the head for tokens that were added to the tokenizer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainer.layout.shape import Block, ModelShape, Param, Segment
from trainer.models.files.stored import StoredTensor, stretches


def with_rows(shape: ModelShape, rows: int) -> ModelShape:
    def grown(param: Param) -> Param:
        by_token = param.segments == (Segment(shape.vocabulary, 1),)
        return replace(param, shape=(rows, *param.shape[1:]), segments=(Segment(rows, 1),)) if by_token else param

    def end(block: Block) -> Block:
        return replace(block, units=rows, params=tuple(map(grown, block.params)))

    return replace(shape, blocks=(end(shape.blocks[0]), *shape.blocks[1:-1], end(shape.blocks[-1])))


@dataclass(frozen=True)
class GrownTensor(StoredTensor):
    """Each new row is the mean of the `known` ones, as in transformers, so the model's predictions barely change."""

    stored: Tensor | StoredTensor
    known: int

    @cached_property
    def _mean(self) -> Tensor:
        """numpy sums in one thread, so that every rank gets the same bits."""
        spans = stretches(replace(self.param, shape=(self.known, *self.param.shape[1:])))
        parts = (self.stored.narrow(0, span.start, len(span)).detach().numpy() for span in spans)
        return torch.tensor(sum(part.sum(0, np.float64) for part in parts) / self.known, dtype=torch.float32)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        if dim:
            return self.narrow(0, 0, self.param.shape[0]).narrow(dim, start, length)
        kept = max(min(start + length, self.known) - start, 0)
        rows = self.stored.narrow(0, min(start, self.known), kept).detach()
        return torch.cat([rows, self._mean.expand(length - kept, *rows.shape[1:])]) if kept < length else rows
