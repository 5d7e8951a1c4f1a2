"""Divides a step's batch into micro-batches: by its rows if they are all alike, and otherwise by its documents."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.comm.groups import Messages
from trainer.comm.world import upload
from trainer.engine.model import ShardedModel
from trainer.layout.documents.step import PlacedStage, Placer
from trainer.layout.documents.work import Documents
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.tokens import edge_transfers, micro_batch_rows
from trainer.plan import Plan
from trainer.tables import Recurrent

# Under a plan for rows that has cp, a step is placed only if no document has over so many times a rank's tokens.
MOST_FETCHED = 2
Crossing = tuple[list[tuple[int, int]], Tensor | None]


class Spread(NamedTuple):
    """Describes a step's documents, and how evenly they were placed. All are 0 for a step of plain rows."""

    documents: int = 0
    longest: int = 0
    imbalance: float = 0.0  # The busiest rank's predicted arithmetic over the mean, summed over the micro-batches.
    work: float = 0.0  # Their arithmetic is that of so many scored tokens with no attention.


class MicroBatches(ABC):
    """These are the micro-batches of one step, as one rank sees them."""

    spread = Spread()

    def __init__(self, whole: Batch, layout: Layout, rank: int, device: torch.device) -> None:
        self.whole, self.layout, self._rank, self._device = whole, layout, rank, device
        self._stage = layout.stage_of(rank)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, part: int) -> Batch: ...

    @abstractmethod
    def places(self, part: int) -> slice | Tensor:
        """Says where a micro-batch's tokens are among the step's flattened ones."""

    def put(self, values_RS: Tensor, part: int, own: Tensor) -> Tensor:
        """Writes a micro-batch's values, one for each token, into the step's."""
        values_RS.flatten(0, 1)[self.places(part)] = own.flatten(0, 1)
        return values_RS

    def name(self, part: int) -> int:
        """Returns the number from which its dropout is drawn."""
        return part

    @abstractmethod
    def crossing(self, part: int, other: int) -> Crossing:
        """Lists the ranks of the `other` stage that have any of this rank's tokens, each with their number.

        The tokens travel in the order of the index, or as they lie if there is none.
        """

    def outgoing(self, part: int, other: int, tokens_NH: Tensor) -> Messages:
        peers, order_N = self.crossing(part, other)
        return _by_peer(peers, tokens_NH.contiguous() if order_N is None else tokens_NH.index_select(0, order_N))

    def incoming(self, part: int, other: int, dtype: torch.dtype) -> tuple[Tensor, Messages]:
        """Returns a buffer, and its parts that the peers fill. A rank that owns no token carries one row of zeros."""
        peers, _ = self.crossing(part, other)
        size = max(sum(count for _, count in peers), 1), self.layout.shape.hidden
        buffer_NH = torch.zeros(size, dtype=dtype, device=self._device)
        return buffer_NH, _by_peer(peers, buffer_NH)

    def in_own_order(self, part: int, other: int, buffer_NH: Tensor) -> Tensor:
        order_N = self.crossing(part, other)[1]
        return buffer_NH if order_N is None else torch.empty_like(buffer_NH).index_copy_(0, order_N, buffer_NH)


def _by_peer(peers: list[tuple[int, int]], tokens_NH: Tensor) -> Messages:
    counts = [count for _, count in peers]
    return list(zip((peer for peer, _ in peers), tokens_NH.split(counts), strict=True)) if peers else []


class ByRows(MicroBatches):
    def __init__(self, whole: Batch, layout: Layout, rank: int, device: torch.device) -> None:
        super().__init__(whole, layout, rank, device)
        self._rows, self._seq_len = micro_batch_rows(len(whole.ids), layout.micro_batches), whole.ids.shape[1]

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, part: int) -> Batch:
        return self.whole.rows(self._rows[part])

    def places(self, part: int) -> slice:
        return slice(self._rows[part].start * self._seq_len, self._rows[part].stop * self._seq_len)

    def name(self, part: int) -> int:
        return self._rows[part].start

    def crossing(self, part: int, other: int) -> Crossing:
        moves = edge_transfers(self.layout, (self._stage, other), len(self._rows[part]), self._seq_len)
        return [(move.target, len(move.span)) for move in moves if move.source == self._rank], None


class ByDocuments(MicroBatches):
    def __init__(
        self, whole: Batch, documents: Documents, placer: Placer, planned_tokens: int, rank: int, device: torch.device
    ) -> None:
        super().__init__(whole, placer.layout, rank, device)
        self._documents, self._placer = documents, placer
        self._chosen = placer.micro_batches(documents, planned_tokens)
        self._placed: dict[tuple[int, int], PlacedStage] = {}
        self._crossings: dict[tuple[int, int], Crossing] = {}
        own = [self._placement(part, self._stage) for part in range(len(self))]
        self._places = [torch.from_numpy(each.pieces.places(documents.firsts)) for each in own]
        even = placer.rates.costs(documents.lengths, documents.scored).sum()
        imbalance = float(sum(each.slowest for each in own) / even)
        self.spread = Spread(
            len(documents.lengths),
            int(documents.lengths.max()),
            imbalance,
            float(even / (placer.rates.token + placer.rates.label)),
        )

    def __len__(self) -> int:
        return len(self._chosen)

    def _placement(self, part: int, stage: int) -> PlacedStage:
        if (part, stage) not in self._placed:
            self._placed[part, stage] = self._placer.place(
                self._documents, self._chosen[part], stage, self.whole.turned
            )
        return self._placed[part, stage]

    def batch(self, part: int) -> Batch:
        pieces = self._placement(part, self._stage).pieces
        begins = torch.zeros(1, len(self._places[part]), dtype=torch.bool)
        begins[0, pieces.edges[:-1]] = True
        return replace(self.whole.taken(self._places[part]), begins=begins, pieces=pieces)

    def places(self, part: int) -> Tensor:
        return upload(self._places[part], self._device)

    def crossing(self, part: int, other: int) -> Crossing:
        if (part, other) not in self._crossings:
            self._crossings[part, other] = self._peers(part, other)
        return self._crossings[part, other]

    def _peers(self, part: int, other: int) -> Crossing:
        """Both ends put the tokens that they share in the order of the step's batch."""
        span = self._placement(part, self._stage).pieces.shards.owned[self._rank]
        theirs, ranks = self._placement(part, other).pieces, self.layout.stages[other]
        if not span:
            return [], None
        owners = np.empty(self.whole.ids.numel(), np.int32)
        owners[theirs.places(self._documents.firsts)] = np.repeat(ranks, theirs.shards.counts(ranks))
        own = self._places[part][span.start : span.stop].numpy()
        peers, counts = np.unique(owners[own], return_counts=True)
        order_N = upload(torch.from_numpy(np.lexsort((own, owners[own]))), self._device)
        return list(zip(peers.tolist(), counts.tolist(), strict=True)), order_N


def _reads_padding(block: Block) -> bool:
    """A recurrent mixer clears its input at the padding. A bias then fills that, and the convolution carries it on."""
    biases = tuple(f".{path}.bias" for path in block.table.inputs) if isinstance(block.table, Recurrent) else ()
    return any(param.name.endswith(biases) for param in block.params)


class Divider:
    """Divides each batch under a plan. It keeps what it has made of the next step's, if it was shown that early."""

    def __init__(self, model: ShardedModel, plan: Plan) -> None:
        self._model, self._placer = model, Placer(model.layout)
        self._planned = plan.batch_tokens
        # A plan for rows that has cp was sized with no fetched keys, so this has the ranks of its largest such stage.
        layout = model.layout
        stages = (layout.ranks(block) for block in layout.shape.blocks if layout.options_of(block.name).split == "cp")
        self._in_context = 0 if plan.batch_tokens else max(map(len, stages), default=0)
        self._ahead: tuple[Batch, MicroBatches] | None = None
        self._reads_padding = any(map(_reads_padding, layout.shape.blocks))

    def look_ahead(self, batch: Batch) -> None:
        self._ahead = batch, self(batch)

    def __call__(self, batch: Batch) -> MicroBatches:
        model, layout = self._model, self._model.layout
        if self._ahead and self._ahead[0] is batch and self._ahead[1].layout is layout:
            return self._ahead[1]
        documents, rows = batch.documents() if model.places else None, math.ceil(len(batch.ids) / layout.micro_batches)
        if self._reads_padding and batch.mask is not None and not batch.mask[:, 0].all():
            documents = None
        row_tokens = rows * batch.ids.shape[1]  # A micro-batch would have so many, if it stayed in its rows.
        if not documents or (
            self._in_context and documents.lengths.max() > MOST_FETCHED * row_tokens / self._in_context
        ):
            return ByRows(batch, layout, model.comm.rank, model.device)
        if self._placer.layout is not layout:  # The ranks have new shares.
            self._placer = Placer(layout)
        planned = self._planned or row_tokens * layout.micro_batches
        return ByDocuments(model.prepared(batch), documents, self._placer, planned, model.comm.rank, model.device)
