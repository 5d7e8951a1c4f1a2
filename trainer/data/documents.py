"""Steps that are sets of documents: where a corpus's documents are, and which of them each step takes."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.batches import StepRows
from trainer.data.cache import cached, copied
from trainer.data.corpus import Corpus, DataOptions
from trainer.data.packing import ID_BITS, RESTARTS, SCORED, STARTS, document_ends
from trainer.units import counted, part_of

SCANNED_TOKENS, SHUFFLED_AT_ONCE = 2**22, 2**16
ROUNDS = 4


def _document_starts(corpus: Corpus, separator: int | None) -> Iterator[np.ndarray]:
    """Yields the places of all documents but the first, and last that of the corpus's end."""
    ids = corpus.open()
    for start in range(0, len(ids), SCANNED_TOKENS):
        words = ids[start : start + SCANNED_TOKENS]
        found = (
            np.flatnonzero(words & STARTS) if separator is None else np.flatnonzero(document_ends(words, separator)) + 1
        )
        yield start + found[(start + found > 0) & (start + found < len(ids))]
    yield np.array([len(ids)])


def index_documents(corpus: Corpus, separator: int | None, options: DataOptions) -> Path:
    """Returns a file of the documents' edges, unless the cache has it. Text is split where it is too long."""

    def make(folder: Path) -> dict[str, Any]:
        last = 0
        with (folder / "edges.bin").open("wb") as file:
            file.write(bytes(8))
            for stops in filter(len, _document_starts(corpus, None if corpus.chats else separator)):
                starts, last = np.append(last, stops[:-1]), stops[-1]
                long = (stops - starts > longest) & (not corpus.chats)  # Each side of a pair fits by itself.
                cuts = (np.arange(a + longest, b, longest) for a, b in zip(starts[long], stops[long], strict=True))
                file.write(np.sort(np.concatenate([stops, *cuts])).astype("<i8").data)
        return {}

    longest = options.packing.longest
    key = ["documents", corpus.fingerprint, corpus.span.start, corpus.span.stop, separator, longest]
    path = cached(options.cache, key, make)[0] / "edges.bin"
    return copied(path, options.copy_to) if options.copy_to else path


def shuffled_places(places: np.ndarray, count: int, key: str) -> np.ndarray:
    """Returns where each goes in a permutation of range(count). Stored runs resume in it, so it must not change.

    It is a Feistel network with SplitMix64's mixing, which is applied until the result lands in range.
    """
    half, found = max(((count - 1).bit_length() + 1) // 2, 3), places.astype(np.uint64)
    keys = np.frombuffer(hashlib.blake2b(key.encode(), digest_size=8 * ROUNDS).digest(), "<u8")
    todo, mask = np.arange(len(found)), (1 << half) - 1
    while len(todo):
        left, right = found[todo] >> half, found[todo] & mask
        for own in keys:
            mixed = right + own
            mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed ^ mixed >> 31) & mask
        found[todo] = left << half | right
        todo = todo[found[todo] >= count]
    return found.astype(np.int64)


@dataclass
class DocumentOrder:
    """Shuffles the documents for each epoch, and divides them into steps by the seed alone.

    A step ends before the document that would take it past `step_tokens`, unless it would then be less than half
    full. It also ends with its epoch.
    """

    path: Path  # It has the documents' edges.
    step_tokens: int
    seed: int
    _ends: list[int] = field(default_factory=list, compare=False)  # These count the documents up to each step's end.

    def __getstate__(self) -> dict[str, Any]:
        """Each worker opens the file itself."""
        return {name: value for name, value in vars(self).items() if name != "edges"} | {"_ends": []}

    @cached_property
    def edges(self) -> np.ndarray:
        return np.memmap(self.path, "<i8", "r")

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    @property
    def tokens(self) -> int:
        return int(self.edges[-1])

    def longest(self) -> tuple[int, int]:
        """Returns the start and the length of the longest document."""
        found = []
        for first in range(0, self.count, SCANNED_TOKENS):
            lengths = np.diff(edges := self.edges[first : first + SCANNED_TOKENS + 1])
            found.append((int(edges[lengths.argmax()]), int(lengths.max())))
        return max(found, key=lambda span: span[1])

    @property
    def words(self) -> str:
        """This describes the lengths, from a sample of them."""
        lengths = np.sort(self.spans(0, min(self.count, SHUFFLED_AT_ONCE))[1])
        heavy = lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)]
        return (
            f"{counted(self.count, 'document')}, with a median of {lengths[len(lengths) // 2]:,} tokens and a "
            f"longest of {self.longest()[1]:,}. Half of the tokens are in documents of {heavy:,} or more"
        )

    def spans(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts and the lengths of these documents of one epoch, which are counted over all epochs."""
        epoch, place = divmod(first, self.count)
        chosen = shuffled_places(np.arange(place, place + stop - first), self.count, f"{self.seed} {epoch}")
        return np.asarray(self.edges[chosen]), np.asarray(self.edges[chosen + 1] - self.edges[chosen])

    def _left_in_epoch(self, first: int) -> int:
        return self.count - first % self.count

    def _add_steps(self) -> None:
        first, found = self._ends[-1] if self._ends else 0, list[int]()
        left, size = self._left_in_epoch(first), SHUFFLED_AT_ONCE
        while not found:
            totals, at = np.append(0, self.spans(first, first + min(size, left))[1].cumsum()), 0
            while at < len(totals) - 1:
                stop = int(np.searchsorted(totals, totals[at] + self.step_tokens, "right")) - 1
                if stop == len(totals) - 1 and size < left:  # The step may go on past these documents.
                    break
                found.append(at := min(stop + (2 * int(totals[stop] - totals[at]) < self.step_tokens), len(totals) - 1))
            size *= 2
        self._ends += [first + stop for stop in found]

    def documents(self, step: int) -> tuple[int, int]:
        """Returns the first of a step's documents, and the one after its last. Steps count from 0."""
        while len(self._ends) <= step:
            self._add_steps()
        return self._ends[step - 1] if step else 0, self._ends[step]

    def taken(self, steps: int) -> int:
        """Counts the documents of so many steps."""
        return self.documents(steps)[0]

    def steps_in(self, epochs: float) -> int:
        wanted = part_of(self.count, epochs)
        while not self._ends or self._ends[-1] < wanted:
            self._add_steps()
        return bisect_left(self._ends, wanted) + bool(wanted)

    def is_short(self, step: int) -> bool:
        """An epoch's last step may have few tokens."""
        first, stop = self.documents(step)
        return bool(first % self.count and not stop % self.count)


class DocumentBatches:
    """Reads each step's documents as one row."""

    def __init__(self, corpus: Corpus, order: DocumentOrder) -> None:
        self._ids, self._chats, self.order = corpus.open(), bool(corpus.chats), order

    def read(self, step: int, needed: Callable[[int], Sequence[int]] = range) -> StepRows:
        """Every rank reads all of a step, so `needed` is not asked."""
        return self.joined(*self.order.spans(*self.order.documents(step)))

    def first_steps(self, count: int, needed: Callable[[int], Sequence[int]] = range) -> Iterator[StepRows]:
        """Yields up to so many batches, in which no document comes twice."""
        return map(self.read, range(min(count, self.order.steps_in(1))))

    def joined(self, starts: np.ndarray, lengths: np.ndarray) -> StepRows:
        words = np.concatenate([self._ids[a : a + n] for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)])
        positions = np.arange(len(words)) - np.repeat(lengths.cumsum() - lengths, lengths)
        if self._chats:
            positions -= positions[
                np.maximum.accumulate(((positions == 0) | (words & RESTARTS != 0)) * np.arange(len(words)))
            ]
        scored = words & SCORED != 0 if self._chats else positions > 0
        return StepRows((words & ID_BITS)[None], scored[None], positions[None])
