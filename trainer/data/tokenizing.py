"""Turns sources into one file of ids, or of chats' words, on every core."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainer.data.chats import COLUMNS, LISTS, Chat, chat_of, is_chat, unused_columns
from trainer.data.packing import words_of
from trainer.data.rows import Row, matches, rows_of
from trainer.data.sources import DataSource, unpacked
from trainer.data.template import Template
from trainer.data.text import Encoder
from trainer.errors import InputError, RunError

BATCH_CHARS = 2**18
MAX_PROCESSES = 32
NO_TEMPLATE = "The tokenizer has no chat template. Give one with --chat-template, or a tokenizer with --tokenizer."


@dataclass(frozen=True)
class PlainText:
    chunk: str  # Empty between two files.


Item = tuple[str, PlainText | str | Chat]  # After its place. A string is a document.


class Tokenizing:
    """`data_format` is "text" or "chat", or None to tell from the columns."""

    def __init__(self, encoder: Encoder, column: str, data_format: str | None) -> None:
        self._encoder, self._column, self._format = encoder, column, data_format
        self._narrow = max(encoder.tokenizer.get_vocab().values()) < 2**16
        self.chats: bool | None = None  # Known from the first row on.
        self.notes: dict[str, str] = {}  # Warnings, by their kind.

    @property
    def dtype(self) -> str:
        return "<u2" if self._narrow and not self.chats else "<u4"

    def write(self, sources: Sequence[DataSource], file: BinaryIO, scratch: Path, at: Callable[[float], None]) -> None:
        batches = _batched(self._items(sources, scratch, at))
        first = list(islice(batches, 2))
        processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES) if first[1:] else 1
        if processes == 1:
            file.writelines(map(self.encode, chain(first, batches)))
            return
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive the fork.
        pending = deque[Future[bytes]]()
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _enter_pool, (self,)) as pool:
            try:
                for batch in chain(first, batches):
                    pending.append(pool.submit(_encode_in_pool, batch))
                    if len(pending) > 2 * processes:
                        file.write(pending.popleft().result())
                file.writelines(future.result() for future in pending)
            except BrokenProcessPool as error:
                raise RunError("A process that was tokenizing has died. It may have run out of memory.") from error

    def _items(self, sources: Sequence[DataSource], scratch: Path, at: Callable[[float], None]) -> Iterator[Item]:
        sizes, done, texts = [sum(file.stat().st_size for file in source.files) for source in sources], 0, 0
        total = max(sum(sizes), 1)

        def advance(fraction: float) -> None:
            at((done + fraction * size) / total)

        for packed, size in zip(sources, sizes, strict=True):
            for source in unpacked(packed, scratch):
                if source.kind == ".txt":
                    self._settle(source.name, chats=False)
                    if texts:
                        yield source.name, PlainText("")
                    texts += 1
                    chunks = rows_of(source, ["chunk"], advance)
                    yield from ((source.name, PlainText(row["chunk"])) for _, row in chunks)
                    continue
                for place, row in rows_of(source, [self._column, *COLUMNS], advance):
                    where = f"{source.name}: {place}"
                    if item := self._item(where, row):
                        self._settle(where, isinstance(item, Chat))
                        yield where, item
            done += size
        if texts and self._encoder.opening:
            self.notes["bos"] = (
                "The tokenizer starts each document with a special token, which a .txt file does not get, since it has "
                "no documents. Put one document on each line of a .jsonl file instead."
            )

    def _settle(self, where: str, chats: bool) -> None:
        if self.chats not in (None, chats) or self._format not in (None, "chat" if chats else "text"):
            found, others = ("a chat", "text") if chats else ("text", "chats")
            raise InputError(f"{where} is {found}, but the data is {others}. A run takes one of the two.")
        self.chats = chats

    def _item(self, where: str, row: Row) -> str | Chat | None:
        if len(found := matches(self._column, list(row))) > 1:
            raise InputError(f"{where} has {len(found)} columns called {self._column!r}. Rename all but one.")
        value = row[found[0]] if found else None
        listed = isinstance(value, list) and value and isinstance(value[0], dict)
        if not found and self._column != "text":
            raise InputError(f"{where} has no column {self._column!r}. Its columns are {list(row)!s:.300}.")
        if self._format != "text" and (listed or (is_chat(row) and (self._format or not found))):
            if listed:
                row = {name: row[name] for name in row if name.lower() not in LISTS and name != found[0]}
                row["messages"] = value
            if self.chats is None and (unused := unused_columns(row)):
                self.notes["unused"] = f"{where}: the columns {unused!s:.200} are no part of its chat, and are ignored."
            try:
                return chat_of(row)
            except ValueError as error:
                raise InputError(f"{where}: {error}.") from error
        if not found or self._format == "chat":
            raise InputError(
                f"{where} has no column {self._column!r}, and is no chat. Its columns are {list(row)!s:.300}. Name the "
                "text's with --text-column. A chat has messages, conversations, instruction and output, or prompt and "
                "completion."
            )
        if not isinstance(value, str | None):
            raise InputError(f"{where}: {self._column} is {value!r:.60}, which is not text.")
        if self.chats is None and not self._format and self._column == "text" and is_chat(row):
            self.notes["columns"] = (
                f"{where} has a chat's columns and also 'text'. That text is trained on, all of it, and a row with "
                "none is left out. To train on the chat's answers, add --data-format chat."
            )
        return value if value and not value.isspace() else None

    def encode(self, items: list[Item]) -> bytes:
        return b"".join(self._ids(*item).astype(self.dtype).tobytes() for item in items)

    def _ids(self, where: str, item: PlainText | str | Chat) -> np.ndarray:
        encoder = self._encoder
        if isinstance(item, PlainText):
            return encoder.ids(item.chunk) if item.chunk else encoder.ended(np.empty(0, "<u4"))
        try:
            if isinstance(item, Chat):
                return self._words(item)
            item.encode()
            return encoder.document(item)
        except UnicodeError as error:
            raise InputError(f"{where}: its text is not valid Unicode: {error}.") from error
        except ValueError as error:
            raise InputError(f"{where}: {str(error).rstrip('.')}.") from error

    @cached_property
    def _template(self) -> Template:
        return Template(self._encoder.tokenizer)

    def _words(self, chat: Chat) -> np.ndarray:
        encoder = self._encoder
        if not chat.scored:
            return words_of(np.zeros(1, "<u4"), np.zeros(1, bool))  # To be counted.
        if encoder.tokenizer.chat_template:
            return words_of(*self._scored(*self._template.render(chat)))
        if not chat.bare:
            raise ValueError(NO_TEMPLATE)
        text = "".join(chat.bare)
        ids, scored = self._scored(text, [(len(chat.bare[0]), len(text))])
        whole = encoder.ended(opened := encoder.opened(ids))
        ends = np.zeros(len(opened) - len(ids), bool), scored, np.ones(len(whole) - len(opened), bool)
        return words_of(whole, np.concatenate(ends))

    def _scored(self, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """A token is scored if any of it is in a span."""
        text.encode()
        if not self._encoder.tokenizer.is_fast:
            edges = [0, *chain(*spans), len(text)]
            parts = [self._encoder.ids(text[start:stop]) for start, stop in pairwise(edges)]
            return np.concatenate(parts), np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts)))
        ids, places = self._encoder.located(text)
        scored = np.zeros(len(ids), bool)
        for start, stop in spans:
            scored |= (places[:, 1] > start) & (places[:, 0] < stop)
        return ids, scored


def _batched(items: Iterator[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        content = item[1]
        if isinstance(content, Chat):
            size += 256 + sum(len(turn["content"]) for turn in content.messages)
        else:
            size += 16 + len(content if isinstance(content, str) else content.chunk)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


_pools_own: Any = None


def _enter_pool(tokenizing: Tokenizing) -> None:
    """The process holds its parent's locks, so it must not outlive it."""
    global _pools_own
    _pools_own = tokenizing
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode_in_pool(items: list[Item]) -> bytes:
    return bytes(_pools_own.encode(items))
