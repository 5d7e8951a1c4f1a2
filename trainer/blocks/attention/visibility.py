"""The keys that each query sees, in packed rows, padding and sliding windows. R counts rows, and S a row's tokens.

It is worked out on the host, once for all layers, so that no kernel makes the host wait.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.nn.attention.flex_attention import BlockMask

from trainer.batch import Batch
from trainer.blocks.attention.flex import block_mask
from trainer.comm.world import has_bf16, upload
from trainer.private.pytorch import mark_rows_dynamic

TILE = {"cpu": 128, "cuda": 512}


@dataclass(frozen=True)
class Window:
    """What the stock model is given when it asks for a mask. InputRecorder puts a Visibility in its place."""

    size: int | None


class Visibility:
    """A module that is given one gets its rows end to end, as one row. So its graph serves a batch of any shape."""

    def __init__(
        self,
        batch: Batch,
        window: int | None,
        capped: bool,
        sinks: bool,
        device: torch.device,
        fused: bool,
        before: int = 0,
    ) -> None:
        """A batch that is one piece of a document has so many keys `before` its own."""
        self.before = before
        self.window, self.fused, self._capped, self._device = window, fused, capped, device
        self.on_ampere = device.type == "cuda" and has_bf16(device)  # Later GPUs count too.
        self.size = rows, length = batch.ids.shape
        index_S = torch.arange(length)
        starts_RS, self._keys_RS = _documents(batch, capped)
        nearest_S = index_S + before + 1 - (window or before + length)
        self._first_RS = first_RS = (starts_RS * index_S).cummax(1).values.maximum(nearest_S)
        self.blind_RS: Tensor | None = None  # This marks padding that sees no key at all, if any of it is scored.
        if batch.mask is not None:
            before_RS = F.pad((batch.mask != 0).cumsum(1), (1, 0))
            blind_RS = before_RS[:, 1:] == before_RS.gather(1, first_RS)
            self.blind_RS = upload(blind_RS, device) if (blind_RS & batch.scored).any() else None
        self.has_holes = self._keys_RS is not None
        self.causal = not (capped or sinks or before or first_RS.any() or self.has_holes) and self.blind_RS is None

        edges = F.pad(starts_RS.flatten().nonzero()[:, 0], (0, 1), value=rows * length).int()
        self.edges, self.lengths = upload(edges, device), edges.diff().tolist()
        # A graph must depend on neither the number of documents nor the longest. It would take a 1 for a constant.
        mark_rows_dynamic(self.edges)
        self.longest = DynamicInt(max(*self.lengths, 2))
        if before:
            self.key_edges = upload(torch.tensor([0, before + length], dtype=torch.int32), device)

    @cached_property
    def first_RS(self) -> Tensor:
        """This has the first key that each query may see."""
        return upload(self._first_RS, self._device)

    @cached_property
    def keys_RS(self) -> Tensor | None:
        """This marks the tokens that are keys, unless all of them are."""
        return None if self._keys_RS is None else upload(self._keys_RS, self._device)

    @cached_property
    def blocks(self) -> BlockMask:
        return block_mask(self.first_RS, self.keys_RS, self.before)

    @cached_property
    def tiles(self) -> list[tuple[slice, slice]]:
        """This has each tile's queries, and the keys that any of them sees."""
        length, tile, found = self.size[1], TILE[self._device.type], []
        # In transformers' eager kernel, a query that sees no key attends to its whole row.
        whole = self._capped and self.blind_RS is not None
        for start in range(0, length, tile):
            queries = slice(start, min(start + tile, length))
            keys = slice(int(self._first_RS[:, queries].min()), self.before + queries.stop)
            found.append((queries, slice(0, length) if whole else keys))
        return found


class Section(NamedTuple):
    """Some of a group's tokens: a run of whole documents, or one piece of a split `document`."""

    document: int | None
    keys: range  # A piece sees these tokens of its document.
    size: int
    seen: Visibility


class SplitVisibility:
    """Takes the place of a Visibility among ranks that may have pieces of one document."""

    def __init__(self, batch: Batch, span: range, window: int | None, seen_in: Callable[..., Visibility]) -> None:
        """`batch` has the tokens `span` of a placed micro-batch. `seen_in` takes a part of that, and its `before`."""
        self.window, self.sections, pieces, at = window, list[Section](), batch.pieces, span.start
        assert pieces

        def add(stop: int, document: int | None = None, keys: range = range(0)) -> None:
            if size := stop - at:
                own = batch.taken(slice(at - span.start, stop - span.start))
                self.sections.append(Section(document, keys, size, seen_in(own, before=max(len(keys) - size, 0))))

        numbers = pieces.numbers(span)
        for document, within, flat in map(pieces.piece, numbers[~pieces.whole[numbers]]):
            add(flat.start)
            at = flat.start
            add(flat.stop, document, range(max(within.start + 1 - window, 0) if window else 0, within.stop))
            at = flat.stop
        add(span.stop)


def _documents(batch: Batch, capped: bool) -> tuple[Tensor, Tensor | None]:
    """Marks where each document starts, and also the keys if the starts do not say it all.

    As in transformers, positions that do not follow on start a document only in a batch with no attention mask.
    """
    if batch.mask is None:
        return batch.starts, None
    starts_RS = torch.zeros(batch.ids.shape, dtype=torch.bool)
    starts_RS[:, 0] = True
    real_RS = batch.mask != 0
    count_RS = real_RS.cumsum(1)
    after_gap_RS = (~real_RS & (count_RS > 0)).cumsum(1) > 0
    if capped or (after_gap_RS & (real_RS | batch.scored)).any():
        return starts_RS, real_RS
    # Padding on the left is a document of its own. That on the right comes after every token that counts.
    return starts_RS | (real_RS & (count_RS == 1)), None
