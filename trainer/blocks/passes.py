"""What the blocks need to know of the micro-batch in progress."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.blocks.experts import Balance
from trainer.blocks.recurrent import DocumentRows
from trainer.comm.chunks import Chunks
from trainer.comm.fetch import Fetcher
from trainer.comm.world import upload
from trainer.layout.documents.fetching import MixerRows
from trainer.layout.documents.pieces import Pieces
from trainer.layout.documents.step import mixer_groups
from trainer.layout.shape import Block, Segment
from trainer.layout.shards import Layout
from trainer.layout.tokens import TokenShards

T = TypeVar("T")


@dataclass(frozen=True)
class Pass:
    chunks: dict[str, Chunks]  # By block.
    batch: Batch
    shards: TokenShards
    layout: Layout
    virtual: int  # The virtual stage that it runs through.
    balance: Balance | None
    counted_N: Tensor | None  # With `balance`, this marks the rank's tokens that are not padding.
    seed: int  # It is the same on every rank.
    device: torch.device
    pool: range | None = None  # If the documents are placed, one may be split among these ranks.
    loads: dict[str, Tensor] | None = None  # If it is set, each block adds up there the tokens that choose each expert.
    lent: dict[str, Tensor] = field(default_factory=dict)  # Blocks leave these for later ones.
    _shared: dict[object, Any] = field(default_factory=dict)

    def _once(self, key: object, make: Callable[[], T]) -> T:
        """Layers that are sharded alike share what is made for the first of them."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    @property
    def seq_len(self) -> int:
        return self.batch.ids.shape[1]

    @property
    def placed(self) -> bool:
        return self.batch.pieces is not None

    @cached_property
    def packed(self) -> bool:
        return self.batch.mask is None and not self.batch.is_plain and bool(self.batch.starts[:, 1:].any())

    def real(self, span: range) -> Tensor:
        """Returns 1 for each of these tokens, or 0 if it is padding."""
        return self._once(
            span, lambda: upload(self.batch.real.reshape(-1)[span.start : span.stop].double(), self.device)
        )

    def by_document(self, block: Block) -> bool:
        """Says whether a block is a recurrence whose stock forward cannot take this pass's tokens as they are."""
        return block.by_document and (self.placed or self.layout.split(block).local or self.packed)

    def _pieces(self, block: Block) -> Pieces:
        """In a batch of rows, only cp splits documents."""
        if self.batch.pieces:
            return self.batch.pieces
        ranks = self.layout.ranks(block)[0 if self.layout.split(block).local else -1 :]
        starts = self.batch.starts.numpy() if self.packed else np.arange(self.batch.ids.numel()) % self.seq_len == 0
        return self._once(("pieces", ranks), lambda: Pieces.in_order(starts, self.shards, ranks))

    def document_rows(self, block: Block) -> DocumentRows:
        """Under cp, a rank's stock module has only its own tokens."""
        route, local = self.chunks[block.name].route, self.layout.split(block).local
        span = self.shards.owned[route.comm.rank] if local else route.span
        return self._once((span, local), lambda: DocumentRows(self._pieces(block), span, self.batch.mask, self.device))

    def fetcher(self, block: Block, window: int | None = None) -> Fetcher:
        """Returns a mixer's exchange for the split documents."""
        layout, route = self.layout, self.chunks[block.name].route
        heads, local = block.kernel.kv_heads if block.kernel else block.units, layout.split(block).local

        def heads_of(rank: int) -> range:
            return range(heads) if local else Segment(heads, 1).slots_of(layout.units(block, rank), block.units)

        def make() -> Fetcher:
            rows = MixerRows(self._pieces(block), mixer_groups(layout, block), heads_of, route.comm.rank)
            fetch, everyone = rows.keys(window) if block.kernel else rows.sequences(), local and not self.placed
            return Fetcher(fetch, route.comm, self.pool or route.group, everyone, self.device)

        return self._once((id(layout.groups[block.name]), local, block.units, block.kernel, window), make)
