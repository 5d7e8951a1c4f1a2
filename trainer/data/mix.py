"""Orders several sources' documents or rows as one stream, in which each source has its share of the tokens.

Each source keeps its own shuffled epochs. An item is due when the middle of it, counted in its source's tokens, over
that source's share, is reached. So at any point, a source is within half an item of its share.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer.data.corpus import ChatCounts, Corpus
from trainer.data.documents import SHUFFLED_AT_ONCE, DocumentOrder
from trainer.data.order import Order
from trainer.errors import InputError

KEPT_STRETCHES = 4


@dataclass(frozen=True)
class MixSource:
    name: str
    share: float
    corpus: Corpus
    order: Order | DocumentOrder  # Rows are in steps of one.
    start: int  # So many of its documents or rows were trained on before this mix.

    @property
    def count(self) -> int:
        return self.order.rows if isinstance(self.order, Order) else self.order.count

    @property
    def tokens(self) -> int:
        return self.corpus.chats.tokens if self.corpus.chats else len(self.corpus.span)

    def items(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each document's start and length, or each row's number and the mean tokens of a row."""
        if isinstance(self.order, Order):
            return np.arange(first, first + count), np.full(count, self.tokens / self.count)
        edges = [first, *range(first - first % self.count + self.count, first + count, self.count), first + count]
        starts, lengths = zip(*map(self.order.spans, edges[:-1], edges[1:]), strict=True)
        return np.concatenate(starts), np.concatenate(lengths)


class _Mark(NamedTuple):
    """This is a place in the stream, with the items and the tokens that each source has given until there."""

    place: int
    items: np.ndarray
    tokens: np.ndarray


@dataclass
class Mix:
    sources: Sequence[MixSource]
    first_step: int  # The run had made so many steps when it moved to this mix.
    _marks: list[_Mark] = field(default_factory=list, compare=False)  # The stream is made in stretches between these.
    _kept: dict[int, tuple[np.ndarray, ...]] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self._marks.append(_Mark(0, np.array([each.start for each in self.sources]), np.zeros(len(self.sources))))
        if empty := [each.name for each in self.sources if not each.count]:
            raise InputError(f"{empty[0]}: has nothing to train on, so it cannot be in a mix.")
        if len({bool(each.corpus.chats) for each in self.sources}) > 1:
            chats, text = (
                next(each.name for each in self.sources if bool(each.corpus.chats) == kind) for kind in (1, 0)
            )
            raise InputError(f"{chats} has chats, and {text} has text. A mix takes one of the two.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    @cached_property
    def offsets(self) -> np.ndarray:
        """This says where each source's tokens begin in the joined corpus."""
        sizes = [sum(file.count for file in each.corpus.files) for each in self.sources]
        return np.cumsum([0, *sizes[:-1]]) + [each.corpus.span.start for each in self.sources]

    def joined(self, fingerprint: str, origin: str) -> Corpus:
        parts = [each.corpus for each in self.sources]
        files, counts = tuple(file for part in parts for file in part.files), [part.chats for part in parts]
        chats = (
            ChatCounts(*map(sum, zip(*(vars(each).values() for each in counts), strict=True))) if counts[0] else None
        )
        rows = sum((part.rows for part in parts[1:]), parts[0].rows)
        span = range(sum(file.count for file in files))
        return replace(parts[0], files=files, span=span, fingerprint=fingerprint, chats=chats, origin=origin, rows=rows)

    def own_step(self, step: int) -> int:
        """A survey of the data starts at step 0, and gets the mix's first steps."""
        return step - self.first_step if step >= self.first_step else step

    def _stretch(self, number: int) -> tuple[np.ndarray, ...]:
        if number not in self._kept:
            mark, rates = (
                self._marks[number],
                np.array([each.share * each.count / each.tokens for each in self.sources]),
            )
            counts = np.ceil(SHUFFLED_AT_ONCE * rates / rates.sum()).astype(int).tolist()
            found = [each.items(int(at), n) for each, at, n in zip(self.sources, mark.items, counts, strict=True)]
            due = [
                (before + lengths.cumsum() - lengths / 2) / each.share
                for each, before, (_, lengths) in zip(self.sources, mark.tokens, found, strict=True)
            ]
            times, (starts, lengths) = np.concatenate(due), map(np.concatenate, zip(*found, strict=True))
            order = times.argsort(kind="stable")[: np.count_nonzero(times <= min(each[-1] for each in due))]
            sources, size = np.repeat(range(len(counts)), counts)[order], len(counts)
            self._kept = dict(list(self._kept.items())[1 - KEPT_STRETCHES :])
            self._kept[number] = sources, starts[order], lengths[order]
            if number + 1 == len(self._marks):
                items, tokens = np.bincount(sources, None, size), np.bincount(sources, lengths[order], size)
                self._marks.append(_Mark(mark.place + len(order), mark.items + items, mark.tokens + tokens))
        return self._kept[number]

    def _stretch_at(self, place: int) -> int:
        while self._marks[-1].place <= place:
            self._stretch(len(self._marks) - 1)
        return bisect_right(self._marks, place, key=lambda mark: mark.place) - 1

    def items(self, first: int, stop: int) -> Iterator[np.ndarray]:
        """Yields the sources of these items of the stream, and then the two arrays of MixSource.items()."""
        found = []
        for number in range(self._stretch_at(first), self._stretch_at(max(stop - 1, first)) + 1):
            place = self._marks[number].place
            found.append([each[max(first - place, 0) : stop - place] for each in self._stretch(number)])
        return map(np.concatenate, zip(*found, strict=True))

    def positions(self, place: int) -> dict[str, int]:
        """Counts the items that each source has given before a place in the stream, by its fingerprint."""
        mark = self._marks[self._stretch_at(place)]
        counts = mark.items + np.bincount(next(self.items(mark.place, place)), None, len(self.sources))
        return dict(zip((each.corpus.fingerprint for each in self.sources), counts.tolist(), strict=True))


@dataclass
class MixedDocuments(DocumentOrder):
    """Its steps end as those of one source do. It has no epochs, so a count of them is only an estimate."""

    mix: Mix = field(kw_only=True)

    @property
    def count(self) -> int:
        return sum(each.count for each in self.mix.sources)

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.mix.sources)

    def longest(self) -> tuple[int, int]:
        orders = zip((each.order for each in self.mix.sources), self.mix.offsets.tolist(), strict=True)
        found = [(at, *order.longest()) for order, at in orders if isinstance(order, DocumentOrder)]
        at, start, length = max(found, key=lambda entry: entry[2])
        return at + start, length

    def spans(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        sources, starts, lengths = self.mix.items(first, stop)
        return self.mix.offsets[sources] + starts, lengths

    def _left_in_epoch(self, first: int) -> int:
        return 2**62

    def documents(self, step: int) -> tuple[int, int]:
        return super().documents(self.mix.own_step(step))

    def steps_in(self, epochs: float) -> int:
        return math.ceil(epochs * self.tokens / self.step_tokens)

    def is_short(self, step: int) -> bool:
        return False


@dataclass(frozen=True)
class MixedRows(Order):
    mix: Mix = field(kw_only=True)

    def _rows(self, step: int, first: int, stop: int) -> Iterator[tuple[Order, int, int]]:
        """Yields each row's source, that source's offset, and the row's number there."""
        sources, numbers, _ = self.mix.items(self.taken(step) + first, self.taken(step) + stop)
        for source, number in zip(sources.tolist(), numbers.tolist(), strict=True):
            order = self.mix.sources[source].order
            assert isinstance(order, Order)
            yield order, int(self.mix.offsets[source]), number

    def taken(self, steps: int) -> int:
        return self.mix.own_step(steps) * self.batch

    def has_short_row(self, step: int, rows: int) -> bool:
        return any(order.has_short_row(number, 1) for order, _, number in self._rows(step, 0, rows))

    def span(self, step: int, index: int) -> slice:
        ((order, offset, number),) = self._rows(step, index, index + 1)
        own = order.span(number, 0)
        return slice(offset + own.start, offset + own.stop)
