"""Turns sources into one file of ids, or of examples' words, on every core, and accounts for each row."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainer.data.chat.examples import ChatEncoder
from trainer.data.chat.forms import Chat, reasoning_of
from trainer.data.chat.pairs import Pair
from trainer.data.items import COLUMNS, Content, Document, NoColumn, Tokenized, content_of
from trainer.data.packing import SCORED, document_words, length_of
from trainer.data.pool import mapped
from trainer.data.reading.kinds import PLAIN, TEXT
from trainer.data.reading.rows import Row, rows_of
from trainer.data.reading.sources import DataSource, unpacked
from trainer.data.text import Encoder
from trainer.errors import InputError

BATCH_CHARS = 2**18
MAX_PROCESSES = 32
HOPELESS_ROWS = 1000  # If so many first rows are all unusable, the rest is not read.


@dataclass(frozen=True)
class Reading:
    """These options decide the ids, together with the files and the tokenizer."""

    text_column: str = "text"
    data_format: str | None = None  # "text", "chat" or "pairs", or None to tell from the columns.
    unusable: str | None = None  # "drop" or "keep". None refuses.
    separate: bool = False  # Whether documents will be kept apart.


@dataclass(frozen=True)
class PlainText:
    chunk: str  # It is empty at the end of a file that other text follows.
    opens: bool = False


@dataclass(frozen=True)
class Unreadable:
    cause: str


Item = tuple[str, PlainText | Unreadable | Content]  # The string says where the item is in its file.


@dataclass
class Tally:
    # The keys are rows, unreadable, incomplete, documents and with_dropped_reasoning.
    counts: Counter[str] = field(default_factory=Counter)
    first_fault: str = ""
    longest: int = 0  # The longest example has this many tokens.

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.first_fault, self.longest = self.first_fault or other.first_fault, max(self.longest, other.longest)

    @property
    def unusable(self) -> int:
        return self.counts["unreadable"] + self.counts["incomplete"]

    def refusal(self, of_what: str) -> InputError:
        keep = ", and `--unusable keep` trains on what is left of them" if self.counts["incomplete"] else ""
        return InputError(
            f"{self.first_fault}. {self.unusable:,} of {of_what} {self.counts['rows']:,} rows cannot be trained as "
            f"they are. `--unusable drop` leaves those out{keep}."
        )


class Tokenizing:
    def __init__(self, encoder: Encoder, reading: Reading) -> None:
        self._encoder, self._reading, self._chats = encoder, reading, ChatEncoder(encoder)
        known = encoder.tokenizer is not None
        self._narrow = known and not reading.separate and max(encoder.tokenizer.get_vocab().values()) < 2**16
        self.chats: bool | None = None  # Whether the rows are examples with labels. It is known from the first row on.
        self.tally = Tally()

    @property
    def dtype(self) -> str:
        return "<u2" if self._narrow and not self.chats else "<u4"

    def write(self, sources: Sequence[DataSource], file: BinaryIO, scratch: Path, at: Callable[[float], None]) -> None:
        refuses, tally = not self._reading.unusable, self.tally
        with closing(self._encoded(_batched(self._items(sources, scratch, at)))) as results:
            for content, found in results:
                file.write(content)
                tally.add(found)
                if refuses and tally.unusable == tally.counts["rows"] >= HOPELESS_ROWS:
                    raise tally.refusal("the first")
        if tally.unusable and refuses:
            raise tally.refusal("the")
        if tally.unusable and not file.tell():
            raise InputError(f"{tally.first_fault}. No row is left to train on.")

    def _encoded(self, batches: Iterator[list[Item]]) -> Generator[tuple[bytes, Tally]]:
        first = list(islice(batches, 2))
        processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES) if first[1:] else 1
        work = ((batch, self.dtype) for batch in chain(first, batches))
        if processes == 1:
            yield from map(self.encode, work)
        else:
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive the fork.
            yield from mapped(self.encode, work, processes)

    def _items(self, sources: Sequence[DataSource], scratch: Path, at: Callable[[float], None]) -> Iterator[Item]:
        sizes, done = [sum(file.stat().st_size for file in source.files) for source in sources], 0
        total, unended = max(sum(sizes), 1), list[Item]()

        def advance(fraction: float) -> None:
            at((done + fraction * size) / total)

        for packed, size in zip(sources, sizes, strict=True):
            for source in unpacked(packed, scratch):
                items = self._chunks(source, advance) if source.kind in PLAIN else self._rows(source, advance)
                if first := list(islice(items, 1)):
                    yield from chain(unended, first, items)
                    unended = [(source.name, PlainText(""))] if source.kind in PLAIN else []
            done += size

    def _chunks(self, source: DataSource, advance: Callable[[float], None]) -> Iterator[Item]:
        for number, (_, row) in enumerate(rows_of(source, ["chunk"], advance)):
            self._require_tokenizer(source.name)
            if clash := self._settle(chats=False):
                raise InputError(f"{source.name}{clash}. Name only those files.")
            yield source.name, PlainText(row["chunk"], opens=not number)

    def _rows(self, source: DataSource, advance: Callable[[float], None]) -> Iterator[Item]:
        column, has_template = self._reading.text_column, bool(getattr(self._encoder.tokenizer, "chat_template", None))
        for place, row in rows_of(source, [column, *COLUMNS], advance):
            where = f"{source.name}: {place}"
            try:
                content = content_of(row, column, self._reading.data_format, has_template)
            except NoColumn as error:
                if place == "the header":
                    raise InputError(f"{where} {error}.") from error
                yield where, Unreadable(f" {error}")
            except ValueError as error:
                yield where, Unreadable(f": {error}")
            else:
                if content and not (isinstance(content, Chat) and not content.messages and not self.chats):
                    if not isinstance(content, Tokenized):
                        self._require_tokenizer(where)
                    yield where, self._of_the_datas_kind(content, row)

    def _of_the_datas_kind(self, content: Content, row: Row) -> Content | Unreadable:
        chats = content.labelled if isinstance(content, Tokenized) else isinstance(content, Chat | Pair)
        if not (clash := self._settle(chats)):
            return content
        with suppress(ValueError):
            if chats and isinstance(text := content_of(row, self._reading.text_column, "text", True), Document):
                return Document(text.text, f"it{clash}")
        return Unreadable(clash)

    def _settle(self, chats: bool) -> str:
        """Lets the first row decide between text and chats, and returns the fault of a row of the other kind."""
        fitting = (None, "chat", "pairs") if chats else (None, "text")
        if self.chats not in (None, chats) or self._reading.data_format not in fitting:
            found, others = ("a chat", "text") if chats else ("text", "chats")
            return f" is {found}, but the data is {others}, and a run takes one of the two"
        self.chats = chats
        return ""

    def _require_tokenizer(self, where: str) -> None:
        if self._encoder.tokenizer is None:
            raise InputError(f"{where} has no input_ids, and the model has no tokenizer. Name one with --tokenizer.")

    def encode(self, work: tuple[list[Item], str]) -> tuple[bytes, Tally]:
        (items, dtype), parts, tally = work, list[np.ndarray](), Tally()
        for where, item in items:
            if isinstance(item, PlainText):
                parts.append(self._plain(item))
                continue
            if isinstance(item, Unreadable):
                found, fault = None, item.cause
            else:
                try:
                    found, lost = self._row(item, tally)
                    fault = lost and f": {lost}"
                except UnicodeError as error:
                    found, fault = None, f": its text is not valid Unicode: {error}"
                except ValueError as error:
                    found, fault = None, f": {str(error).rstrip('.')}"
            tally.counts["rows"] += 1
            if fault:
                tally.counts["unreadable" if found is None else "incomplete"] += 1
                tally.first_fault = tally.first_fault or where + fault
            if found and (not fault or self._reading.unusable == "keep"):
                parts += found
                tally.longest = max([tally.longest, *(length_of(each) for each in found if (each & SCORED).any())])
        return b"".join(part.astype(dtype).tobytes() for part in parts), tally

    def _plain(self, text: PlainText) -> np.ndarray:
        encoder = self._encoder
        if not text.chunk:
            return encoder.ended(np.empty(0, "<u4"))
        return encoder.opened(encoder.ids(text.chunk)) if text.opens else encoder.ids(text.chunk)

    def _row(self, content: Content, tally: Tally) -> tuple[list[np.ndarray], str]:
        """Returns a row's examples or documents, and a description of what they lose of the row."""
        if isinstance(content, Chat):
            words, rendered = self._chats.words(content)
            tally.counts["with_dropped_reasoning"] += rendered.dropped_reasoning
            return [words], content.lost or rendered.lost
        if isinstance(content, Pair):
            words, lost = self._chats.pair_words(content)
            return [words], lost
        if isinstance(content, Document):
            content.text.encode()
            documents = [self._encoder.document(content.text)]
            tally.counts["documents"] += 1
        elif content.labelled:
            return content.parts, content.lost
        else:
            documents = content.parts
            if (largest := max(map(np.max, documents), default=0)) >= 2**16 and self._narrow:
                raise ValueError(f"it has the token id {largest}, which the tokenizer does not have")
        if self._reading.separate:
            documents = [document_words(ids, self._encoder.eos) for ids in documents]
        return documents, content.lost


def first_row(source: DataSource, reading: Reading) -> Row | None:
    """Returns a table's first row. A compressed one is unpacked for that. Its faults are named later."""
    with suppress(InputError, OSError, ValueError), tempfile.TemporaryDirectory() as scratch:
        for table in (each for each in unpacked(source, Path(scratch)) if each.kind in TEXT and each.kind not in PLAIN):
            for _, row in rows_of(table, [reading.text_column, *COLUMNS], lambda _: None):
                return row
    return None


def first_content(source: DataSource, reading: Reading) -> Content | None:
    with suppress(ValueError):
        if row := first_row(source, reading):
            return content_of(row, reading.text_column, reading.data_format, True)
    return None


def _batched(items: Iterator[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + _size(item[1])) >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(content: PlainText | Unreadable | Content) -> int:
    """Estimates the work of encoding an item, in characters."""
    if isinstance(content, Chat):
        return 256 + sum(len(turn["content"]) + len(reasoning_of(turn)) for turn in content.messages)
    if isinstance(content, Pair):
        return _size(content.chosen) + _size(content.rejected)
    if isinstance(content, Tokenized):
        return 16 + sum(map(len, content.parts))
    if isinstance(content, Unreadable):
        return 256
    return 16 + len(content.text if isinstance(content, Document) else content.chunk)
