"""A micro-batch as a flat run of pieces. A piece is a whole document, or a stretch of one that is split."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainer.layout.tokens import TokenShards


class Piece(NamedTuple):
    document: int
    within: range  # These are its tokens' places in the document,
    flat: range  # and these in the micro-batch.


@dataclass(frozen=True, eq=False)
class Pieces:
    """Each array has an entry for each piece, in the micro-batch's order. No piece lies across two mixers' groups."""

    documents: np.ndarray
    offsets: np.ndarray  # It starts at this token of its document.
    sizes: np.ndarray
    whole: np.ndarray  # This marks the pieces that are all of their document.
    shards: TokenShards

    @classmethod
    def in_order(cls, starts: np.ndarray, shards: TokenShards, ranks: range) -> "Pieces":
        """Splits documents that lie end to end wherever one of these ranks' tokens end. `starts` marks each's first."""
        firsts = np.flatnonzero(starts)
        edges = np.union1d(firsts, [shards.owned[rank].stop for rank in ranks])
        documents = np.searchsorted(firsts, edges[:-1], "right") - 1
        whole = np.bincount(documents)[documents] == 1
        return cls(documents, edges[:-1] - firsts[documents], np.diff(edges), whole, shards)

    @cached_property
    def edges(self) -> np.ndarray:
        return np.append(0, self.sizes.cumsum())

    def places(self, firsts: np.ndarray) -> np.ndarray:
        """Returns each token's place in the step's batch, in which the documents start at `firsts`."""
        return np.repeat(firsts[self.documents] + self.offsets - self.edges[:-1], self.sizes) + np.arange(
            self.edges[-1]
        )

    def numbers(self, span: range) -> np.ndarray:
        """Lists the pieces of a group's tokens."""
        return np.arange(*np.searchsorted(self.edges, [span.start, span.stop]))

    def piece(self, number: int) -> Piece:
        offset, at, size = (int(each[number]) for each in (self.offsets, self.edges, self.sizes))
        return Piece(int(self.documents[number]), range(offset, offset + size), range(at, at + size))

    @cached_property
    def _split(self) -> dict[int, list[Piece]]:
        found = defaultdict(list)
        for piece in map(self.piece, np.flatnonzero(~self.whole).tolist()):
            found[piece.document].append(piece)
        return {document: sorted(own, key=lambda piece: piece.within.start) for document, own in found.items()}

    def split_in(self, span: range) -> dict[int, list[Piece]]:
        """Returns all pieces of each split document that has one among these tokens, in the document's order."""
        numbers = self.numbers(span)
        return {own: self._split[own] for own in np.unique(self.documents[numbers[~self.whole[numbers]]]).tolist()}
