"""Runs a block's work beside its exchanges, a chunk of the group's tokens at a time.

Every gather is launched at once, and each chunk's scatter as soon as its rows are made. A block launches its chunks
in one order whether or not it runs its projections itself, since ranks may differ in that.

Every member has a part of every chunk. So that one matmul can take a whole chunk, the work keeps its rows in *chunk
order*: one chunk after another. A rank that multiplies its own tokens first needs them together, and keeps the group's.

Built-in dense blocks run only their projections by chunk, and other blocks their whole module.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain

import torch
from torch import Tensor

from trainer.comm.groups import Pending
from trainer.comm.route import Route
from trainer.comm.world import upload
from trainer.layout.chunks import chunk_counts, ordered
from trainer.layout.splits.base import own_rows_first

RowWork = Callable[[slice, Tensor], None]  # Gets some of the rows, in the work's order, and a tensor that has them.
Runs = list[tuple[slice, slice]]  # Each run of rows, with its place in the work's order and in its chunk.
ALL = slice(None)


def parts_of(rows: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """A split into one part would still cost a copy in the backward."""
    return rows.split_with_sizes(sizes) if sizes[1:] else [rows]


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if parts[1:] else parts[0]


def rows_at(values: Tensor, rows: slice) -> Tensor:
    """Even a view of every row would cost the host a third of a launch."""
    return values if rows is ALL else values[rows]


def _runs(chunk: Route, starts: Sequence[int], total: int, own: bool) -> Runs:
    """Lists a chunk's longest runs, if its members' parts begin at `starts`. `own` adds this rank's rows."""
    found: Runs = []
    for rank, start, end, count in zip(chunk.group, starts, accumulate(chunk.counts), chunk.counts, strict=True):
        if count and (own or rank != chunk.comm.rank):
            there, here = slice(start, start + count), slice(end - count, end)
            if found and (found[-1][0].stop, found[-1][1].stop) == (there.start, here.start):
                before = found.pop()
                there, here = slice(before[0].start, there.stop), slice(before[1].start, here.stop)
            found.append((there, here))
    whole, filled = slice(0, total), slice(0, len(chunk.span))
    return [(ALL if there == whole else there, ALL if here == filled else here) for there, here in found]


class Chunks:
    """A route's chunks. They are worked out once, and serve every block that takes that route."""

    def __init__(self, route: Route, device: torch.device) -> None:
        self.route, self._device = route, device
        by_chunk = chunk_counts(route.counts, route.chunks if route.exchanges else 1)
        self._all = [replace(route, counts=counts, span=range(sum(counts)), chunks=1) for counts in by_chunk]
        self._owned = [chunk.owned for chunk in self._all]
        self._own_apart = route.exchanges and own_rows_first(route.owned, len(route.group), len(by_chunk))
        self._in_chunk_order = len(by_chunk) > 1 and not self._own_apart
        starts, first = [0, *accumulate(route.counts[:-1])], 0
        self._starts: list[list[int]] = []  # For each chunk, where each member's part begins among the group's rows.
        self._runs: list[Runs] = []
        self._travelling: list[Runs] = []  # The same, less this rank's own if it takes those apart.
        for chunk in self._all:
            places = list(accumulate(chunk.counts[:-1], initial=first)) if self._in_chunk_order else starts
            self._runs.append(_runs(chunk, places, len(route.span), own=True))
            self._travelling.append(_runs(chunk, places, len(route.span), own=not self._own_apart))
            self._starts.append(starts)
            starts = [start + count for start, count in zip(starts, chunk.counts, strict=True)]
            first += len(chunk.span)

    def __len__(self) -> int:
        return len(self._all)

    @cached_property
    def alone(self) -> "Chunks":
        return Chunks(self.route.alone(), self._device)

    def sequences(self, seq_len: int) -> list[tuple[int, ...]]:
        """Lists each chunk's rows of the micro-batch, if the chunks have whole sequences."""
        first = self.route.span.start
        return [
            tuple(
                at // seq_len
                for start, count in zip(starts, chunk.counts, strict=True)
                for at in range(first + start, first + start + count, seq_len)
            )
            for chunk, starts in zip(self._all, self._starts, strict=True)
        ]

    def dealt(self, values_T: Tensor) -> list[Tensor]:
        """Splits a tensor that has all of the group's rows into each chunk's."""
        if (count := len(self._all)) == 1:
            return [values_T]
        pieces = values_T.split([*chain(*zip(*(chunk.counts for chunk in self._all), strict=True))])
        return [torch.cat(pieces[number::count]) for number in range(count)]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undoes dealt()."""
        if len(parts) == 1:
            return parts[0]
        pieces = (part.split(chunk.counts) for part, chunk in zip(parts, self._all, strict=True))
        return torch.cat([*chain(*zip(*pieces, strict=True))])

    @cached_property
    def _orders(self) -> Sequence[Tensor]:
        """These are the group's rows in chunk order, and the inverse permutation."""
        order_T = torch.cat(self.dealt(torch.arange(len(self.route.span))))
        return upload(torch.stack([order_T, order_T.argsort()]), self._device).unbind()

    def for_work(self, values_T: Tensor) -> Tensor:
        """Puts the group's rows in the order that a RowWork counts them in."""
        return values_T.index_select(0, self._orders[0]) if self._in_chunk_order else values_T

    def from_work(self, values_T: Tensor) -> Tensor:
        """Undoes for_work()."""
        return values_T.index_select(0, self._orders[1]) if self._in_chunk_order else values_T

    def through(
        self, work: Callable[[Iterator[Tensor]], Iterator[Tensor]], own_NH: Tensor, again: bool = False
    ) -> Tensor:
        """Gathers, computes and scatters, under autograd. `work` turns each chunk's tokens into its partial sums.

        `again` is for a recomputation, which wants only the tensors that are saved.
        """
        route, own_NH = self.route, self.route.sendable(own_NH)
        if not route.exchanges:
            (result_NH,) = work(iter([own_NH]))
            return route.padded(result_NH)
        parts = zip(self._all, parts_of(own_NH, self._owned), strict=True)
        arriving = [chunk.launch_gather(part) for chunk, part in parts]
        sums = zip(self._all, work(arrive() for arrive in arriving), strict=True)
        leaving = [chunk.launch_scatter(partial.to(route.dtype)) for chunk, partial in sums if not again]
        return own_NH.new_empty(0) if again else route.padded(concatenated([finish() for finish in leaving]))

    def start_gather(self, own_NH: Tensor, backward: bool = False) -> Iterator[Tensor]:
        """Launches every chunk's gather, outside autograd. Each step of the result waits for one."""
        parts = list(zip(self._all, parts_of(own_NH, self._owned), strict=True))
        pending = deque(chunk.start_gather(part) for chunk, part in ordered(parts, backward))
        return (pending.popleft()() for _ in parts)

    def runs(self, gathered: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Yields the group's rows from each chunk's tokens. To join those would take a copy of them all."""
        for runs, tokens in zip(self._runs, gathered, strict=True):
            for there, here in runs:
                yield there, rows_at(tokens, here)

    def gather_into(self, use: RowWork, own_NH: Tensor, backward: bool = False, keep: bool = False) -> list[Tensor]:
        """Gives each of the group's rows to `use` once, this rank's own first. With `keep`, it returns the chunks."""
        arriving = self.start_gather(own_NH, backward) if self.route.exchanges else [own_NH]
        kept = []
        if self._own_apart:
            use(self.route.own, own_NH)
        for runs, tokens in zip(ordered(self._travelling, backward), arriving, strict=True):
            for there, here in runs:
                use(there, rows_at(tokens, here))
            kept += [tokens] if keep else []
        return kept

    def scatter_from(self, fill: RowWork, hidden: int, backward: bool = False) -> Pending:
        """Scatters the rows that `fill` writes. It writes this rank's own last."""
        route, pending = self.route, []
        for chunk, runs in zip(ordered(self._all, backward), ordered(self._travelling, backward), strict=True):
            partial = torch.empty(len(chunk.span), hidden, dtype=route.dtype, device=self._device)
            for there, here in runs:
                fill(there, rows_at(partial, here))
            pending.append(chunk.start_scatter(partial, own=not self._own_apart))
        if not self._own_apart:
            return lambda: concatenated(ordered([finish() for finish in pending], backward))
        fill(route.own, own_NH := partial.new_empty(route.owned, hidden))

        def add_others() -> Tensor:
            for place, finish in zip(ordered(parts_of(own_NH, self._owned), backward), pending, strict=True):
                place.add_(finish())
            return own_NH

        return add_others
