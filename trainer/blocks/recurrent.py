"""Runs a recurrent mixer on each document alone. T counts a group's tokens, U units, and W a width.

Its convolution and its state would carry one packed document into the next. So between its projections, documents of
similar length become the rows of one call. For a split document, each rank that has a piece runs some of the units.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.blocks.attention.heads import keep_states
from trainer.comm.fetch import Fetcher
from trainer.comm.world import upload
from trainer.layout.documents.fetching import Want
from trainer.layout.documents.pieces import Pieces
from trainer.layout.ranges import local_offset
from trainer.layout.shape import Block, Param
from trainer.models.kernels import forward_without_hub
from trainer.models.parts import output_of

SCAN_CHUNK = 64  # The kernels fill a row up to a multiple of this in any case.
LEAST_FILLED = 0.75  # A document shares a call with longer ones if it fills this much of their row.


class DocumentRows:
    """Lays the whole documents among a group's tokens out as rows. What fills a row comes last, so it has no effect."""

    def __init__(self, pieces: Pieces, span: range, mask_RS: Tensor | None, device: torch.device) -> None:
        """With the micro-batch's attention mask, each document is one of its rows."""
        self.tokens, self.mask_RS = len(span), None if mask_RS is None else upload(mask_RS, device)
        self.mask_T1 = None if self.mask_RS is None else self.mask_RS.view(-1, 1)[span.start : span.stop]
        numbers = pieces.numbers(span)
        numbers = numbers[pieces.whole[numbers]]
        numbers = numbers[np.argsort(-pieces.sizes[numbers], kind="stable")]
        self._firsts, self._lengths, self._device = pieces.edges[numbers] - span.start, pieces.sizes[numbers], device

    def _calls(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the tokens of each call's rows, and marks those that are not filling."""
        chunks, start = -(-self._lengths // SCAN_CHUNK), 0
        while start < len(chunks):
            stop = int(np.searchsorted(-chunks, -LEAST_FILLED * chunks[start], "right"))
            places, lengths = np.arange(self._lengths[start]), self._lengths[start:stop, None]
            yield self._firsts[start:stop, None] + np.minimum(places, lengths - 1), places < lengths
            start = stop

    @cached_property
    def _plan(self) -> tuple[list[tuple[int, ...]], list[Tensor]]:
        tokens, real = zip(*self._calls(), strict=True)
        taken, kept = np.concatenate(tokens, None), np.flatnonzero(np.concatenate(real, None))
        indices = [upload(torch.from_numpy(each), self._device) for each in (taken, kept, taken[kept])]
        return [each.shape for each in tokens], indices

    def __bool__(self) -> bool:
        return bool(len(self._lengths))

    def run(self, function: Callable[..., Tensor], inputs_TW: Sequence[Tensor]) -> Tensor:
        """Calls `function` on rows of each input, and of any mask. The tokens of split documents get zeros."""
        sizes, (taken, kept, places) = self._plan
        counts = [rows * length for rows, length in sizes]
        calls = zip(*(each.index_select(0, taken).split(counts) for each in inputs_TW), strict=True)
        masks = [None] * len(sizes) if self.mask_T1 is None else self.mask_T1.index_select(0, taken).split(counts)
        outputs = (
            function(
                *(each.unflatten(0, size) for each in own), attention_mask=mask if mask is None else mask.view(size)
            )
            for size, own, mask in zip(sizes, calls, masks, strict=True)
        )
        results = torch.cat([output_of(each).flatten(0, 1) for each in outputs])
        return results.new_zeros(len(inputs_TW[0]), results.shape[1]).index_copy(
            0, places, results.index_select(0, kept)
        )


class Recurrence:
    """Takes the place of a stock mixer's forward. The rank holds these `units` of it."""

    def __init__(self, module: Any, block: Block, units: range) -> None:
        self._module, self._total, self._units = module, block.units, units
        table: Any = block.table
        self._table, self._width = table, block.params[0].segments[0].size  # That is the width of a unit's output.
        self._params = {
            path: _param_at(block, path) for path in (*(f"{p}.weight" for p in table.inputs), *table.per_head)
        }
        self._sections = [[segment.size for segment in self._params[f"{p}.weight"].segments] for p in table.inputs]

    @torch.compiler.disable
    def __call__(self, tokens_1TH: Tensor, rows: DocumentRows, fetcher: Fetcher | None) -> Tensor:
        module, count = self._module, rows.tokens  # A rank that owns no token has one row of zeros.
        if rows.mask_T1 is not None and count:
            tokens_1TH = (tokens_1TH * rows.mask_T1).to(tokens_1TH.dtype)
        products_TW = [module.get_submodule(path)(tokens_1TH)[0, :count] for path in self._table.inputs]
        finish = self._start_split(products_TW, rows, fetcher) if fetcher and not fetcher.idle else None
        parts_TW = [rows.run(self._between(self._units), products_TW)] if rows else []
        parts_TW += [finish()] if finish else []
        inner_TW = reduce(torch.add, parts_TW)
        output: Tensor = module.get_submodule(self._table.output)(
            (inner_TW if count else pad(inner_TW, (0, 0, 0, 1)))[None]
        )
        return output

    def _start_split(self, products_TW: list[Tensor], rows: DocumentRows, fetcher: Fetcher) -> Callable[[], Tensor]:
        """Sends the products of the split documents. A row of that exchange is what one unit reads of one token."""
        held, sizes = len(self._units), self._sections
        sections = (each.split([held * size for size in own], 1) for each, own in zip(products_TW, sizes, strict=True))
        arrive = fetcher.bring(
            torch.cat([part.unflatten(1, (held, -1)) for own in sections for part in own], 2).flatten(0, 1)
        )

        def attend(want: Want, wanted: Tensor) -> Tensor:
            by_input = zip(
                wanted.unflatten(0, (1, -1, len(want.heads))).split(list(map(sum, sizes)), 3), sizes, strict=True
            )
            products = (torch.cat([part.flatten(2) for part in each.split(own, 3)], 2) for each, own in by_input)
            mask = None if rows.mask_RS is None else rows.mask_RS[want.document, None]
            return self._between(want.heads)(*products, attention_mask=mask).reshape(-1, self._width).to(wanted.dtype)

        def finish() -> Tensor:
            *wanted, none = arrive().split([*(len(want.tokens) * len(want.heads) for want in fetcher.wants), 0])
            results = torch.cat([*map(attend, fetcher.wants, wanted), none[:, :1].expand(0, self._width)])
            return fetcher.give_back(results, rows.tokens * held).view(rows.tokens, held * self._width)

        return finish

    def _between(self, units: range) -> Callable[..., Tensor]:
        """Returns what the stock forward does between its projections, for some of this rank's units."""
        table, mixer = self._table, copy.copy(self._module)
        # In training, Mamba-2 would run one kernel that includes the output projection.
        vars(mixer).update({table.output: lambda inner: inner, "training": False})
        vars(mixer).pop("forward", None)
        if units != self._units:
            keep_states(mixer, table, len(units))
            for path in table.per_head:
                owner, (home, _, name), param = mixer, path.rpartition("."), self._params[path]
                if home:
                    owner = vars(mixer)[home] = copy.copy(getattr(mixer, home))
                whole, held = getattr(owner, name), param.spans(self._units, self._total)
                spans = param.spans(units, self._total)
                vars(owner)[name] = torch.cat([whole.narrow(0, local_offset(held, s), len(s)) for s in spans])

        def run(*products: Tensor, attention_mask: Tensor | None) -> Tensor:
            """The forward takes nothing but the batch's shape from its input."""
            vars(mixer).update({path: lambda _, own=own: own for path, own in zip(table.inputs, products, strict=True)})
            try:
                return output_of(forward_without_hub(mixer)(products[0], attention_mask=attention_mask))
            finally:
                vars(mixer).update(dict.fromkeys(table.inputs))

        return run


def _param_at(block: Block, path: str) -> Param:
    assert block.table
    return next(param for param in block.params if param.name.endswith(f".{block.table.module}.{path}"))
