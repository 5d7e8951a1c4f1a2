"""A run's data as checked files of ids: given, or made once from text and chats."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trainer.data.cache import cached, copied, file_digests, tokenizer_digests
from trainer.data.checked import JoinedIds
from trainer.data.ids import TokenFile, open_ids, scanned
from trainer.data.packing import ID_BITS, pack
from trainer.data.sources import IDS, DataSource, is_compressed
from trainer.data.text import Encoder
from trainer.data.tokenizing import Tokenizing
from trainer.errors import InputError, one_line

Bar = Callable[[str], AbstractContextManager[Callable[[float], None]]]  # From a title to a progress bar.


def no_bar(_: str) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class DataOptions:
    vocabulary: int
    seq_len: int
    cache: Path
    tokenizer: Any = None
    eos: int | None = None
    text_column: str = "text"
    data_format: str | None = None
    token_dtype: str | None = None
    as_released: bool = False  # For a run that was begun before headers and special tokens were mended.
    copy_to: Path | None = None  # Where the ranks read what is cached, if they may not see the cache.
    bar: Bar = no_bar
    packs: bool = True  # If not, each example gets a row of its own.


@dataclass(frozen=True)
class ChatCounts:
    examples: int
    cut: int  # Of those, at seq_len.
    without_labels: int  # These are left out.
    tokens: int
    scored: int


@dataclass(frozen=True)
class Corpus:
    files: tuple[TokenFile, ...]
    span: range  # Of their ids, end to end.
    fingerprint: str  # Of the ids, whatever their format.
    chats: ChatCounts | None = None  # If set, it is rows of packed examples, in packing.py's words.
    packed: bool = True

    def open(self) -> JoinedIds:
        return JoinedIds([file.open() for file in self.files], self.span)


def is_text(source: DataSource) -> bool:
    return source.kind not in IDS or is_compressed(source.name)


def open_data(
    name: str, sources: Sequence[DataSource], options: DataOptions, held_out: float = 0
) -> tuple[Corpus, Corpus | None]:
    """With the fraction of it that is held out, if any."""
    digest, files = hashlib.sha256(), []
    try:
        for text, group in groupby(sources, is_text):
            alike = list(group)
            if not text:
                if options.data_format == "chat":
                    raise InputError(f"{alike[0].name}: holds token ids, but --data-format is chat.")
                reading = options.vocabulary, options.seq_len, options.token_dtype, options.as_released
                opened = ((each.name, open_ids(each.files[0], *reading)) for each in alike)
                files += [scanned(file, origin, options.vocabulary, digest) for origin, file in opened]
                continue
            entry, facts = _tokenized(alike, options)
            if facts["chats"]:
                if len(alike) < len(sources):
                    raise InputError(f"{name}: has both chats and token ids. A run takes one of the two.")
                return _packed(name, entry, options, held_out)
            file = TokenFile(_visible(entry / "ids.bin", options), facts["dtype"])
            files.append(scanned(file, name, options.vocabulary, digest))
    except OSError as error:
        raise InputError(f"{error.filename or name}: {error.strerror or one_line(error)}.") from error
    count, seq_len = sum(file.count for file in files), options.seq_len
    whole = Corpus(tuple(files), range(count), digest.hexdigest()[:16])
    if count < seq_len:
        raise InputError(f"{name}: has {count} tokens, fewer than one sequence of {seq_len}.")
    if not held_out:
        return whole, None
    if (rows := count // seq_len - max(round(count // seq_len * held_out), 1)) < 1:
        raise InputError(f"{name}: has {count} tokens, too few to train on a sequence of {seq_len} and hold out one.")
    training = replace(whole, span=range(rows * seq_len), fingerprint=f"{whole.fingerprint}:{rows}")
    return training, replace(whole, span=range(rows * seq_len, count))


def _visible(file: Path, options: DataOptions) -> Path:
    return copied(file, options.copy_to) if options.copy_to else file


def _tokenized(sources: Sequence[DataSource], options: DataOptions) -> tuple[Path, dict[str, Any]]:
    def make(folder: Path) -> dict[str, Any]:
        encoder = Encoder(options.tokenizer, options.eos, options.as_released)
        tokenizing = Tokenizing(encoder, options.text_column, options.data_format)
        with options.bar("Tokenizing") as advance, (folder / "ids.bin").open("wb") as file:
            tokenizing.write(sources, file, folder.parent, advance)
        if file_stamps() != stamps:
            raise InputError(f"{sources[0].name}: changed while it was read. Wait until it is written.")
        if encoder.eos is None and not tokenizing.chats and sources[0].kind != ".txt":
            tokenizing.notes["eos"] = "There is no end-of-text token, so nothing marks where a document ends."
        return {"chats": bool(tokenizing.chats), "dtype": tokenizing.dtype, "notes": list(tokenizing.notes.values())}

    def file_stamps() -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]

    paths = [file for source in sources for file in source.files]
    stamps, kinds = (
        file_stamps(),
        [(each.kind, each.split, len(each.files), is_compressed(each.name) and each.usual) for each in sources],
    )
    reading = options.text_column, options.data_format, options.eos, options.as_released
    entry, facts = cached(
        options.cache, [file_digests(paths), kinds, tokenizer_digests(options.tokenizer), reading], make
    )
    for note in facts["notes"]:
        warnings.warn(note, stacklevel=3)
    return entry, facts


def _packed(name: str, examples: Path, options: DataOptions, held_out: float) -> tuple[Corpus, Corpus | None]:
    def make(folder: Path) -> dict[str, Any]:
        with (folder / "training.bin").open("wb") as training, (folder / "held-out.bin").open("wb") as others:
            return {"counts": pack(examples / "ids.bin", options.seq_len, held_out, options.packs, training, others)}

    entry, facts = cached(options.cache, [examples.name, options.seq_len, held_out, options.packs], make)

    def side(which: str) -> Corpus:
        counts = ChatCounts(*(facts["counts"].get(f"{which} {key}", 0) for key in ChatCounts.__annotations__))
        if not counts.examples:
            if not counts.without_labels and held_out:
                raise InputError(
                    f"{name}: has too few chats for --eval-fraction {held_out:g}: no {which} chat is left."
                )
            raise InputError(
                f"{name}: no {which} chat has an answer within its first {options.seq_len} tokens. "
                "Check the roles, and --seq-len."
            )
        digest, rows = hashlib.sha256(b"chats"), TokenFile(_visible(entry / f"{which}.bin", options), "<u4")
        file = scanned(rows, name, options.vocabulary, digest, ID_BITS)
        return Corpus((file,), range(file.count), digest.hexdigest()[:16], counts, options.packs)

    return side("training"), side("held-out") if held_out else None
