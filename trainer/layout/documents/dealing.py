"""Deals documents to bins, which are micro-batches or ranks, so that both the cost and the tokens are even.

Tokens decide the memory, so a bin's have a limit. The large documents go first, one at a time, and one that fits no bin
is split. The small ones then fill what is left, many at a time.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

SLACK = 0.06  # A bin may have this much more than its share of the tokens, or this much less.
MOST_TOKENS = 1 + 2 * SLACK  # One small document may take it past that, so memory is planned for this.
TOLERANCE = 0.03  # A document stays whole if its bin then passes its share of the cost by no more than this.
LEAST_PART = 64  # A bin's part of a split document has about so many tokens at least.
# A document is small if it has less than the first of these shares of a bin, both in cost and in tokens.
TIERS = SLACK, 1 / 64, 1 / 256, 1 / 2048, 0
CAUTIONS = 0, 0.4, 0.8  # An uneven result is dealt again with long documents spread wider, which sends more keys.
GOLDEN = (5**0.5 - 1) / 2  # The multiples of this, modulo 1, are spread as evenly as any can be.


class Dealt(NamedTuple):
    bins: np.ndarray  # This has each document's bin, or -1 if it is split.
    parts: dict[int, list[tuple[int, int]]]  # For each split document, this has its bins with their tokens.
    tokens: np.ndarray  # These two are by bin.
    costs: np.ndarray


def deal(lengths: np.ndarray, costs: np.ndarray, weights: np.ndarray, splitting: bool) -> Dealt:
    """Each bin's share is in proportion to its weight."""
    if len(weights) == 1 or not len(lengths):
        totals = (np.full(len(weights), each.sum(), float) for each in (lengths, costs))
        return Dealt(np.zeros(len(lengths), int), {}, *totals)
    shares = weights / weights.sum()
    sizes = np.maximum(costs / costs.sum(), lengths / lengths.sum()) / max(shares.min(), shares.mean() / 4)
    order = np.argsort(-sizes, kind="stable")
    edges = np.searchsorted(-sizes[order], -np.array(TIERS), "right")
    # A bin that a long document has made costly is filled with the cheapest tokens: those of the first third.
    cheapest = np.argsort(costs / lengths, kind="stable")
    third = cheapest[: 1 + np.searchsorted(lengths[cheapest].cumsum(), lengths.sum() / 3)]
    lean, mean = costs[third].sum() / lengths[third].sum(), costs.sum() / lengths.sum()
    best, least = None, np.inf
    for caution in CAUTIONS:
        bins = _Bins(lengths, costs, shares, lean + caution * (mean - lean))
        for document in order[: edges[0]].tolist():
            bins.add_large(document, splitting)
        for start, stop in pairwise(edges):
            if stop > start:
                bins.add_small(order[start:stop])
        if (excess := (bins.dealt.costs / shares).max() / costs.sum() - 1) < least - TOLERANCE:
            best, least = bins.dealt, excess
        if least <= 2 * TOLERANCE or not splitting:
            break
    assert best
    return best


class _Bins:
    def __init__(self, lengths: np.ndarray, costs: np.ndarray, shares: np.ndarray, lean: float) -> None:
        """`lean` is the cost of each token that is expected to fill a bin after its large documents."""
        self._lengths, self._costs, self._shares, self._lean = lengths, costs, shares, lean
        self.dealt = Dealt(np.full(len(lengths), -1), {}, np.zeros(len(shares)), np.zeros(len(shares)))
        self._least, self._most = (np.ceil(shares * lengths.sum() * (1 + side * SLACK)) for side in (-1, 1))
        self._most_whole = self._most + LEAST_PART / 2  # Splitting off less than this would make too small a part.
        self._even = shares * costs.sum()
        self._allowed = self._even + np.maximum(TOLERANCE * self._even, self._lean * LEAST_PART / 2)

    def _room(self, density: float, levels: np.ndarray, most: np.ndarray) -> np.ndarray:
        """Counts the tokens of this cost that each bin can take, and still end at its level once it is filled."""
        tokens, spare = self.dealt.tokens, levels - self.dealt.costs
        room = np.minimum(most - tokens, spare / density)
        if density > self._lean:
            lacking = np.maximum(self._least - tokens, 0)
            room = np.minimum(room, (spare - lacking * self._lean) / (density - self._lean))
        return np.asarray(room)

    def add_large(self, document: int, splitting: bool) -> None:
        bins, parts, tokens, costs = self.dealt
        length, cost = int(self._lengths[document]), float(self._costs[document])
        most, loads = self._most_whole if splitting else self._most, (costs + cost) / self._shares
        fits = self._room(cost / length, self._allowed, most) >= length
        place = int(np.where(fits, loads, np.inf).argmin())
        if not fits[place] and splitting and len(shared := self._parts(length, cost / length)) > 1:
            parts[document] = shared
            for place, count in shared:
                tokens[place] += count
                costs[place] += cost * count / length
            return
        if not fits[place]:
            fits = tokens + length <= most
            place = int((np.where(fits, loads, np.inf) if fits.any() else (tokens + length) / self._shares).argmin())
        bins[document] = place
        tokens[place] += length
        costs[place] += cost

    def _parts(self, length: int, density: float) -> list[tuple[int, int]]:
        """Takes the fewest bins that have room for the document between them."""
        rooms = (self._room(density, levels, self._most).clip(0) for levels in (self._even, self._allowed))
        if (room := next((each for each in rooms if each.sum() >= length), None)) is None:
            room = self._quotas(length, density)
        order = np.argsort(-room, kind="stable")
        count = min(1 + int(np.searchsorted(room[order].cumsum(), length)), length // LEAST_PART)
        chosen = np.sort(order[: max(count, 1)])
        ends = np.rint((offered := room[chosen].cumsum()) * length / offered[-1]).astype(int).tolist()
        runs = zip(chosen.tolist(), pairwise([0, *ends]), strict=True)
        return [(place, stop - start) for place, (start, stop) in runs if stop > start]

    def _quotas(self, total: int, density: float, margin: int = 0) -> np.ndarray:
        """Shares out so many tokens of this cost as water would, which raises the cheapest bins to one level.

        Each bin keeps `margin` tokens of its limit free, if the others have room.
        """
        costs, room = self.dealt.costs, (self._most - self.dealt.tokens).clip(0)
        room = spare if (spare := (room - margin).clip(0)).sum() >= total else room
        levels = np.sort(np.append(costs, costs + room * density) / np.tile(self._shares, 2))

        def taken(level: np.ndarray) -> np.ndarray:
            return np.asarray(((level[..., None] * self._shares - costs) / density).clip(0, room))

        return taken(np.array(np.interp(total, taken(levels).sum(1), levels)))

    def add_small(self, documents: np.ndarray) -> None:
        """They come from the largest down. They are mixed, so that any run of them costs what the others do."""
        bins, _, tokens, costs = self.dealt
        documents = documents[np.argsort(np.arange(len(documents)) * GOLDEN % 1, kind="stable")]
        lengths, own = self._lengths[documents], self._costs[documents]
        quotas = self._quotas(lengths.sum(), own.sum() / lengths.sum(), lengths.max())
        order = np.argsort(-quotas, kind="stable")
        places = np.searchsorted(quotas[order].cumsum(), lengths.cumsum() - lengths / 2)
        bins[documents] = chosen = order[places.clip(max=len(order) - 1)]
        tokens += np.bincount(chosen, lengths, len(order))
        costs += np.bincount(chosen, own, len(order))
