"""Who sends what to whom, so that a mixer can work on documents that are split.

A rank holds a row for each of its group's tokens and each of its heads. It wants some rows of the other groups too.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from trainer.layout.documents.pieces import Piece, Pieces
from trainer.layout.ranges import Groups, partition


class Want(NamedTuple):
    document: int
    tokens: range  # These are places in the document.
    heads: range


class Fetch(NamedTuple):
    """One rank's part of an exchange."""

    wants: list[Want]
    sent: np.ndarray  # It sends these of its rows, to one peer after another.
    sends: dict[int, int]  # These count the rows for each peer, in the order of their ranks.
    receives: dict[int, int]
    picked: np.ndarray  # The wants are these rows, of its own followed by those that arrive.


class _Lot(NamedTuple):
    """A rectangle of a want's rows, which one rank holds."""

    source: int
    want: int
    first: int  # It starts at this token of the want.
    tokens: range  # These are places in the micro-batch.
    heads: range


class MixerRows:
    """Describes how one mixer's rows lie on the ranks. `heads_of` gives the heads that a rank holds."""

    def __init__(self, pieces: Pieces, groups: Groups, heads_of: Callable[[int], range], rank: int) -> None:
        self._pieces, self._groups, self._heads_of, self._rank = pieces, groups, cache(heads_of), rank
        self._starts = [pieces.shards.span(group).start for group in groups]
        self.span = pieces.shards.span(next(group for group in groups if rank in group))
        self._split = pieces.split_in(self.span)

    def _group(self, piece: Piece) -> range:
        return self._groups[bisect_right(self._starts, piece.flat.start) - 1]

    def keys(self, window: int | None) -> Fetch:
        """Attention wants the keys and the values that its pieces' queries see."""

        def wants(document: int, pieces: list[Piece]) -> Iterator[tuple[int, Want]]:
            seen: dict[range, list[range]] = defaultdict(list)
            for piece in pieces:
                first, own = max(piece.within.start + 1 - window, 0) if window else 0, seen[self._group(piece)]
                own.append(range(own.pop().start if own and own[-1].stop >= first else first, piece.within.stop))
            for group, spans in seen.items():
                yield from ((rank, Want(document, span, self._heads_of(rank))) for rank in group for span in spans)

        return self._fetch(wants)

    def sequences(self) -> Fetch:
        """A recurrence wants a whole document. So the ranks that have its pieces share out its heads."""

        def wants(document: int, pieces: list[Piece]) -> Iterator[tuple[int, Want]]:
            groups = list(dict.fromkeys(map(self._group, pieces)))
            held = [self._heads_of(rank) for group in groups for rank in group]
            for ends in pairwise(sorted({0, *(heads.stop for heads in held)})):
                for group, heads in zip(groups, partition(range(*ends), len(groups)), strict=True):
                    if heads:
                        yield self._holder(group, heads.start), Want(document, range(pieces[-1].within.stop), heads)

        return self._fetch(wants)

    def _holder(self, group: range, head: int, wanter: int = -1) -> int:
        """Where several members hold a KV head, any copy serves, since their gradients are summed."""
        members = [wanter, *group] if wanter in group else group
        return next(rank for rank in members if head in self._heads_of(rank))

    def _lots(self, rank: int, wants: Sequence[Want]) -> Iterator[_Lot]:
        for number, (document, wanted, heads) in enumerate(wants):
            for piece in self._split[document]:
                start, stop = max(piece.within.start, wanted.start), min(piece.within.stop, wanted.stop)
                shift, group = piece.flat.start - piece.within.start, self._group(piece)
                if start >= stop or self._rank not in (rank, *group):
                    continue
                holders = {head: self._holder(group, head, rank) for head in heads}
                for source, alike in groupby(heads, holders.__getitem__):
                    own, tokens = list(alike), range(start + shift, stop + shift)
                    yield _Lot(source, number, start - wanted.start, tokens, range(own[0], own[-1] + 1))

    def _rows(self, lot: _Lot) -> np.ndarray:
        """Returns the numbers of this rank's rows, by token and head."""
        held, tokens = self._heads_of(self._rank), np.arange(lot.tokens.start, lot.tokens.stop) - self.span.start
        return np.asarray(tokens[:, None] * len(held) + np.arange(lot.heads.start, lot.heads.stop) - held.start)

    def _fetch(self, wants_of: Callable[[int, list[Piece]], Iterator[tuple[int, Want]]]) -> Fetch:
        wants: dict[int, list[Want]] = defaultdict(list)
        for document, pieces in self._split.items():
            for rank, want in wants_of(document, pieces):
                wants[rank].append(want)
        own, none = wants.pop(self._rank, []), np.empty(0, int)
        sent = {
            rank: np.concatenate(rows)
            for rank in sorted(wants)
            if (rows := [self._rows(lot).ravel() for lot in self._lots(rank, wants[rank]) if lot.source == self._rank])
        }
        picked = [np.empty((len(want.tokens), len(want.heads)), int) for want in own]
        receives, count = defaultdict[int, int](int), len(self.span) * len(self._heads_of(self._rank))
        for lot in sorted(self._lots(self._rank, own), key=lambda lot: lot.source):
            head = lot.heads.start - own[lot.want].heads.start
            place = picked[lot.want][lot.first : lot.first + len(lot.tokens), head : head + len(lot.heads)]
            if lot.source == self._rank:
                place[:] = self._rows(lot)
            else:
                place[:] = np.arange(count, count + place.size).reshape(place.shape)
                receives[lot.source] += place.size
                count += place.size
        sends = {rank: len(rows) for rank, rows in sent.items()}
        return Fetch(
            own, np.concatenate([none, *sent.values()]), sends, dict(receives), np.concatenate([none, *picked], None)
        )
