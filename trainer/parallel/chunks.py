"""Runs a block's work beside its exchanges, a chunk of the group's tokens at a time.

Every gather is launched at once, and each chunk's scatter as soon as its rows are made. A block launches its chunks
in one order whether or not it runs its projections itself, since ranks may differ in that.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from trainer.layout.chunks import chunk_counts, ordered
from trainer.layout.splits.base import own_rows_first
from trainer.parallel.groups import Pending
from trainer.parallel.route import Route

RowWork = Callable[[slice, Tensor], None]  # Gets some of the group's rows, and a tensor that has those rows.


def parts_of(rows: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """A split into one part would still cost a copy in the backward."""
    return rows.split(list(sizes)) if sizes[1:] else [rows]


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if parts[1:] else parts[0]


@dataclass(frozen=True)
class Chunk:
    route: Route  # As if the group had no other tokens.
    starts: Sequence[int]  # Where each member's part begins among the group's rows.

    def runs(self, own: bool) -> list[tuple[slice, slice]]:
        """Its longest runs of rows, each with its place in the group and in the chunk. `own` includes this rank's."""
        route, found = self.route, list[tuple[slice, slice]]()
        for rank, start, end, count in zip(
            route.group, self.starts, accumulate(route.counts), route.counts, strict=True
        ):
            if count and (own or rank != route.comm.rank):
                there, here = slice(start, start + count), slice(end - count, end)
                if found and (found[-1][0].stop, found[-1][1].stop) == (there.start, here.start):
                    before = found.pop()
                    there, here = slice(before[0].start, there.stop), slice(before[1].start, here.stop)
                found.append((there, here))
        return found


class Chunks:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._all: list[Chunk] = []
        starts = [0, *accumulate(route.counts[:-1])]
        for counts in chunk_counts(route.counts, route.chunks if route.exchanges else 1):
            self._all.append(Chunk(replace(route, counts=counts, span=range(sum(counts)), chunks=1), starts))
            starts = [start + count for start, count in zip(starts, counts, strict=True)]
        self._owned = [chunk.route.owned for chunk in self._all]
        self._own_apart = route.exchanges and own_rows_first(route.owned)

    def sequences(self, seq_len: int) -> list[tuple[int, ...]]:
        """Each chunk's rows of the micro-batch, if it has whole ones."""
        first = self._route.span.start
        return [
            tuple(
                at // seq_len
                for run, _ in chunk.runs(own=True)
                for at in range(first + run.start, first + run.stop, seq_len)
            )
            for chunk in self._all
        ]

    def dealt(self, values_T: Tensor) -> list[Tensor]:
        """Each chunk's rows of a tensor that has all of the group's."""
        if (count := len(self._all)) == 1:
            return [values_T]
        pieces = values_T.split([*chain(*zip(*(chunk.route.counts for chunk in self._all), strict=True))])
        return [torch.cat(pieces[number::count]) for number in range(count)]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of dealt()."""
        if len(parts) == 1:
            return parts[0]
        pieces = (part.split(chunk.route.counts) for part, chunk in zip(parts, self._all, strict=True))
        return torch.cat([*chain(*zip(*pieces, strict=True))])

    def through(
        self, work: Callable[[Iterator[Tensor]], Iterator[Tensor]], own_NH: Tensor, again: bool = False
    ) -> Tensor:
        """Gathers, computes and scatters, under autograd. `work` turns each chunk's tokens into its partial sums.

        `again` is for a recomputation, which wants only the tensors that are saved.
        """
        route, own_NH = self._route, self._route.sendable(own_NH)
        if not route.exchanges:
            (result_NH,) = work(iter([own_NH]))
            return route.padded(result_NH)
        parts = zip(self._all, parts_of(own_NH, self._owned), strict=True)
        arriving = [chunk.route.launch_gather(part) for chunk, part in parts]
        sums = zip(self._all, work(arrive() for arrive in arriving), strict=True)
        leaving = [chunk.route.launch_scatter(partial.to(route.dtype)) for chunk, partial in sums if not again]
        return own_NH.new_empty(0) if again else route.padded(concatenated([finish() for finish in leaving]))

    def start_gather(self, own_NH: Tensor, backward: bool = False) -> Iterator[Tensor]:
        """Launches every chunk's gather, outside autograd. Each step of the result waits for one."""
        parts = list(zip(self._all, parts_of(own_NH, self._owned), strict=True))
        pending = deque(chunk.route.start_gather(part) for chunk, part in ordered(parts, backward))
        return (pending.popleft()() for _ in parts)

    def runs(self, gathered: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """The group's rows, from each chunk's tokens. To join those would take a copy of them all."""
        for chunk, tokens in zip(self._all, gathered, strict=True):
            yield from ((there, tokens[here]) for there, here in chunk.runs(own=True))

    def gather_into(self, use: RowWork, own_NH: Tensor, backward: bool = False, keep: bool = False) -> list[Tensor]:
        """Gives each of the group's rows to `use` once, this rank's own first. With `keep`, it returns the chunks."""
        arriving, kept = self.start_gather(own_NH, backward), []
        if self._own_apart:
            use(self._route.own, own_NH)
        for chunk, tokens in zip(ordered(self._all, backward), arriving, strict=True):
            for there, here in chunk.runs(not self._own_apart):
                use(there, tokens[here])
            kept += [tokens] if keep else []
        return kept

    def scatter_from(self, fill: RowWork, hidden: int, device: torch.device, backward: bool = False) -> Pending:
        """Scatters the rows that `fill` writes. It writes this rank's own last."""
        route, pending = self._route, []
        for chunk in ordered(self._all, backward):
            partial = torch.empty(len(chunk.route.span), hidden, dtype=route.dtype, device=device)
            for there, here in chunk.runs(not self._own_apart):
                fill(there, partial[here])
            pending.append(chunk.route.start_scatter(partial, own=not self._own_apart))
        if not self._own_apart:
            return lambda: concatenated(ordered([finish() for finish in pending], backward))
        fill(route.own, own_NH := partial.new_empty(route.owned, hidden))

        def add_others() -> Tensor:
            for place, finish in zip(ordered(own_NH.split(self._owned), backward), pending, strict=True):
                place.add_(finish())
            return own_NH

        return add_others
