"""Opens a run's data as checked files of token ids. Text and chats are tokenized once, and then come from the cache."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cache import cached, copied, file_digests, json_digest, tokenizer_digests
from trainer.data.checked import JoinedIds, TokenFile
from trainer.data.ids import open_ids, scanned
from trainer.data.packing import (
    ID_BITS,
    Packing,
    RowRules,
    document_ends,
    examples_in,
    length_of,
    pack,
    scored_count,
    sides_of,
)
from trainer.data.reading.kinds import IDS, is_compressed
from trainer.data.reading.sources import DataSource, naming_the_file
from trainer.data.text import Encoder
from trainer.data.tokenizing import Reading, Tokenizing
from trainer.errors import InputError

NEAR_TOKENS = 2**18
Bar = Callable[[str], AbstractContextManager[Callable[[float], None]]]  # It makes a progress bar with a title.


def no_bar(_: str) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class DataOptions:
    vocabulary: int
    seq_len: int
    cache: Path
    tokenizer: Any = None
    eos: int | None = None
    reading: Reading = field(default_factory=Reading)
    token_dtype: str | None = None
    overlong: str | None = None  # What to do with an example that is too long. None refuses it.
    model_length: int | None = None  # The most tokens that the model is made for.
    copy_to: Path | None = None  # Where the ranks read what is cached, if they may not see the cache.
    bar: Bar = no_bar
    packs: Packing = True
    known: dict[str, "Tokens"] = field(default_factory=dict)  # This data is tokenized already, by its name.

    @property
    def packing(self) -> RowRules:
        return RowRules(self.seq_len, min(self.seq_len, self.model_length or self.seq_len), self.overlong, self.packs)


@dataclass(frozen=True)
class ChatCounts:
    examples: int  # These train, whole or in part.
    overlong: int
    without_labels: int  # These are left out.
    given_tokens: int
    given_scored: int
    tokens: int
    scored: int


@dataclass(frozen=True)
class Corpus:
    files: tuple[TokenFile, ...]
    span: range  # This part of the files' concatenated ids is used.
    fingerprint: str  # It hashes the ids, whatever their format.
    chats: ChatCounts | None = None  # If it is set, the files hold rows of examples, with packing.py's flags.
    packed: Packing = True
    origin: str = ""  # It is equal for the same files under the same options, whichever release reads them.
    rows: Counter[str] = field(default_factory=Counter)  # These are the counts of tokenizing.py's Tally.

    def open(self) -> JoinedIds:
        return JoinedIds(self.files, self.span)


@dataclass(frozen=True)
class Tokens:
    """Describes the cache's entry for some sources of text or chats."""

    path: Path
    origin: str
    dtype: str
    chats: bool
    longest: int  # The longest example has this many tokens.
    rows: Counter[str]

    def require_within(self, name: str, length: int, bound: str, remedy: str) -> None:
        """Refuses examples of more than `length` tokens. `bound` says where that length comes from."""
        if self.longest <= length:
            return
        over = count = past = scored = 0
        for words in examples_in(self.path):
            if labels := scored_count(words):
                count, scored = count + 1, scored + labels
                over += length_of(words) > length
                past += sum(scored_count(side[length:]) for side in sides_of(words))
        raise InputError(
            f"{name}: {over:,} of its {count:,} examples are longer than {bound}, and the longest has {self.longest:,} "
            f"tokens. {past / scored:.1%} of the scored tokens ({past:,}) lie past that length. {remedy}, or say what "
            "to do with those examples: --overlong cut, drop or split."
        )


def is_text(source: DataSource) -> bool:
    return source.kind not in IDS or is_compressed(source.name)


def open_data(
    name: str, sources: Sequence[DataSource], options: DataOptions, held_out: float = 0
) -> tuple[Corpus, Corpus | None]:
    """Returns the data, and the fraction of it that is held out, if any."""
    digest, files, origins, rows = hashlib.sha256(), [], [], Counter[str]()
    with naming_the_file(name):
        for text, group in groupby(sources, is_text):
            alike = list(group)
            if not text:
                if (form := options.reading.data_format) in ("chat", "pairs"):
                    raise InputError(f"{alike[0].name}: holds token ids, but --data-format is {form}.")
                reading = options.vocabulary, options.seq_len, options.token_dtype
                opened = ((each.name, open_ids(each.files[0], *reading)) for each in alike)
                files += [scanned(file, origin, options.vocabulary, digest) for origin, file in opened]
                origins.append(digest.hexdigest())
                continue
            if (tokens := options.known.get(name) or tokenized(alike, options)).chats:
                if len(alike) < len(sources):
                    raise InputError(f"{name}: has both chats and token ids. A run takes one of the two.")
                return _examples(name, tokens, options, held_out)
            files.append(cached_ids(name, tokens.path, tokens.dtype, options, digest))
            origins.append(tokens.origin)
            rows += tokens.rows
    count, seq_len = sum(file.count for file in files), options.seq_len
    whole = Corpus(tuple(files), range(count), digest.hexdigest()[:16], origin=json_digest(origins), rows=rows)
    if count < 2:
        raise InputError(f"{name}: has {count} tokens, so there is nothing to predict.")
    if not held_out:
        return whole, None
    if options.packs == "no rows" and (kept := _nearest_edge(whole, round(count * (1 - held_out)), options.eos)):
        return _divided(whole, kept, f"at {kept}")
    seq_len = 2 if options.packs == "no rows" else seq_len  # It is one run of text.
    if (kept := count // seq_len - max(round(count // seq_len * held_out), 1)) < 1:
        raise InputError(f"{name}: has {count} tokens, too few to train on a sequence of {seq_len} and hold out one.")
    return _divided(whole, kept * seq_len, str(kept))


def _divided(whole: Corpus, tokens: int, mark: str) -> tuple[Corpus, Corpus]:
    training = replace(whole, span=range(tokens), fingerprint=f"{whole.fingerprint}:{mark}")
    return training, replace(whole, span=whole.span[tokens:], rows=Counter())


def _nearest_edge(whole: Corpus, wanted: int, eos: int | None) -> int | None:
    """Returns the edge between two documents that is nearest to this place, if any is near."""
    start, stop = max(wanted - NEAR_TOKENS, 0), min(wanted + NEAR_TOKENS, len(whole.span) - 2)
    edges = start + 1 + np.flatnonzero(document_ends(whole.open()[start:stop], eos)) if stop > start else ()
    return int(min(edges, key=lambda edge: abs(edge - wanted))) if len(edges) else None


def cached_ids(name: str, path: Path, dtype: str, options: DataOptions, digest: Any) -> TokenFile:
    visible = copied(path, options.copy_to) if options.copy_to else path
    return scanned(TokenFile(visible, dtype), name, options.vocabulary, digest, ID_BITS if dtype == "<u4" else None)


def tokenized(sources: Sequence[DataSource], options: DataOptions) -> Tokens:
    """Tokenizes the sources, unless the cache has them. The result does not depend on the length of a row."""

    def make(folder: Path) -> dict[str, Any]:
        encoder = Encoder(options.tokenizer, options.eos)
        tokenizing = Tokenizing(encoder, options.reading)
        with options.bar("Tokenizing") as advance, (folder / "ids.bin").open("wb") as file:
            tokenizing.write(sources, file, folder.parent, advance)
        if file_stamps() != stamps:
            raise InputError(f"{sources[0].name}: changed while it was read. Wait until it is written.")
        tally, reading = tokenizing.tally, options.reading
        unmarked = encoder.eos is None and tally.counts["documents"] > 1 and not encoder.opening
        if unmarked and not (reading.separate or reading.unusable == "keep"):
            raise InputError(
                f"{sources[0].name}: the tokenizer has no token that starts or ends a text, so the documents would run "
                "together. Give --separate-documents, or `--unusable keep` to join them as they are."
            )
        chats = bool(tokenizing.chats)
        return {"chats": chats, "dtype": tokenizing.dtype, "longest": tally.longest, "rows": tally.counts}

    def file_stamps() -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]

    paths = [file for source in sources for file in source.files]
    with naming_the_file(sources[0].name):
        stamps = file_stamps()
        kinds = [
            (each.kind, each.split, len(each.files), is_compressed(each.name) and each.rules.splits) for each in sources
        ]
        key = [file_digests(paths), kinds, tokenizer_digests(options.tokenizer), options.eos, astuple(options.reading)]
        entry, facts = cached(options.cache, key, make)
    return Tokens(
        entry / "ids.bin", json_digest(key), facts["dtype"], facts["chats"], facts["longest"], Counter(facts["rows"])
    )


def _examples(name: str, tokens: Tokens, options: DataOptions, held_out: float) -> tuple[Corpus, Corpus | None]:
    how = options.packing
    if tokens.longest <= how.longest:
        how = replace(how, longest=how.seq_len, overlong=None)  # The same rows get the same key.
    elif not how.overlong and how.longest == options.model_length:
        bound = f"the {how.longest:,} tokens that the model is made for"
        tokens.require_within(name, how.longest, bound, "Take a model for longer texts")
    elif not how.overlong:
        needed = min(tokens.longest, options.model_length or tokens.longest)
        bound, remedy = f"a row of {how.longest:,} tokens", f"Use rows of at least {needed}"
        if how.packs == "no rows":
            bound, remedy = f"the seq_len of {how.longest:,} tokens", f"Use a --seq-len of at least {needed}"
        tokens.require_within(name, how.longest, bound, f"{remedy}, as a job with no --seq-len and no plan does")
    key = [tokens.path.parent.name, astuple(how), held_out]
    training, others = packed(name, key, examples_in(tokens.path), how, held_out, options)
    return replace(training, origin=json_digest([tokens.origin, *key[1:]]), rows=tokens.rows), others


def packed(
    name: str, key: object, examples: Iterable[np.ndarray], how: RowRules, held_out: float, options: DataOptions
) -> tuple[Corpus, Corpus | None]:
    """Packs examples into rows, unless the cache has them. `key` must cover everything that decides the rows."""

    def make(folder: Path) -> dict[str, Any]:
        with (folder / "training.bin").open("wb") as training, (folder / "held-out.bin").open("wb") as others:
            return {"counts": pack(examples, how, held_out, training, others)}

    entry, facts = cached(options.cache, key, make)

    def side(which: str) -> Corpus:
        counts = ChatCounts(*(facts["counts"].get(f"{which} {key}", 0) for key in ChatCounts.__annotations__))
        if counts.overlong and not counts.examples:
            raise InputError(
                f"{name}: --overlong {how.overlong} leaves no answer of a {which} chat in {how.longest} tokens. "
                "Use longer rows, or --overlong split."
            )
        if not counts.examples and held_out and facts["counts"].keys() & {"training examples", "held-out examples"}:
            raise InputError(f"{name}: has too few chats for --eval-fraction {held_out:g}: no {which} chat is left.")
        if not counts.examples:
            raise InputError(f"{name}: no chat has an answer that is scored. Check the roles and their marks.")
        file = cached_ids(name, entry / f"{which}.bin", "<u4", options, digest := hashlib.sha256(b"chats"))
        return Corpus((file,), range(file.count), digest.hexdigest()[:16], counts, options.packs)

    return side("training"), side("held-out") if held_out else None
