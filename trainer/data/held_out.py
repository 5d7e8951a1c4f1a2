"""Removes from the held-out data whatever the training data has too.

The two are compared in passages. A passage is a chat, a table's row or a line of plain text. Text with no such
boundaries is split by a rolling hash of its tokens, so the same text gives the same passages wherever it stands.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data.cache import cached
from trainer.data.corpus import Corpus, DataOptions, cached_ids, packed
from trainer.data.packing import ID_BITS, PADDING, STARTS, document_ends, examples_in
from trainer.errors import InputError

BLOCK_TOKENS = 2**22
WINDOW_TOKENS, MEAN_PASSAGE_BITS = 4, 8  # By its hash, one in 256 runs of 4 tokens ends a passage.
LONGEST_WHOLE = 1024  # A longer line or document of token ids is split into passages.
LEAST_LINE, LEAST_PASSAGE = 8, 32  # Shorter ones may be in both by chance.
MOST_SHARED = 0.5  # By default, data with a larger share of such passages is refused.


def truly_held_out(name: str, training: Corpus, held_out: Corpus, options: DataOptions) -> tuple[Corpus, int]:
    """Returns the held-out data without what is trained on, and the count of its tokens that are."""
    by_rows = bool(training.rows["rows"])

    def make(folder: Path) -> dict[str, Any]:
        cutting = Cutting(options.eos, by_rows, [] if by_rows else _line_ends(options.tokenizer))
        shared, counts = _shared(training, held_out, cutting), Counter[str]()
        is_shared = False  # A short passage counts only after one that is shared.
        with (folder / "ids.bin").open("wb") as file:
            for words, edges, compared in _passages(held_out, cutting):
                for (start, stop), is_compared in zip(pairwise(edges.tolist()), compared, strict=True):
                    if words[start] & PADDING:
                        continue
                    is_shared = (is_compared or is_shared) and _digest(words[start:stop], options.eos) in shared
                    side = "shared" if is_shared else "own"
                    counts.update({side: int(is_compared), f"{side} tokens": stop - start})
                    if shared and not is_shared:
                        file.write(words[start:stop].data)
        return {"counts": counts}

    key = ["held out", training.fingerprint, held_out.fingerprint, held_out.span.start, options.eos, by_rows]
    entry, facts = cached(options.cache, key, make)
    counts, unusable = Counter[str](facts["counts"]), options.reading.unusable
    shared, none_left = counts["shared tokens"], not counts["own"] or counts["own tokens"] < 2
    if not shared or (none_left and unusable == "keep"):
        return held_out, shared
    if none_left or ((share := counts["shared"] / (counts["shared"] + counts["own"])) > MOST_SHARED and not unusable):
        drop = "" if none_left else " `--unusable drop` evaluates on the rest."
        raise InputError(
            f"{name}: {1 if none_left else share:.0%} of the held-out rows are in the training data too, so they are "
            f"not held out. Give --eval-data that the run does not train on.{drop}"
        )
    if held_out.chats:
        how = replace(options.packing, longest=options.seq_len, overlong=None)
        return packed(name, [key, "packed"], examples_in(entry / "ids.bin"), how, 0, options)[0], shared
    file = cached_ids(name, entry / "ids.bin", "<u4", options, digest := hashlib.sha256())
    return Corpus((file,), range(file.count), digest.hexdigest()[:16], rows=held_out.rows), shared


class Cutting(NamedTuple):
    eos: int | None
    by_rows: bool  # Whether the documents are a table's rows, which are compared whole.
    line_ends: list[int]


def _line_ends(tokenizer: Any) -> list[int]:
    """Returns the tokens that end with a line break, as each kind of tokenizer spells that."""
    vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
    return [index for token, index in vocabulary.items() if token.endswith(("\n", "\u010a", "<0x0A>"))]


def _shared(training: Corpus, held_out: Corpus, cutting: Cutting) -> set[bytes]:
    """Returns the digests of the passages in both. Sums rule out most of the training's, at NumPy's speed."""
    sums, digests, eos = [], set[bytes](), cutting.eos
    for words, edges, _ in _passages(held_out, cutting):
        sums.append(_sums(words, edges, eos))
        digests.update(_digest(words[start:stop], eos) for start, stop in pairwise(edges) if not words[start] & PADDING)
    known, found = np.unique(np.concatenate(sums)), set[bytes]()
    for words, edges, _ in _passages(training, cutting):
        own = _sums(words, edges, eos)
        likely = np.flatnonzero(known[np.searchsorted(known, own) % len(known)] == own)
        found |= digests.intersection(_digest(words[edges[at] : edges[at + 1]], eos) for at in likely)
    return found


def _passages(corpus: Corpus, cutting: Cutting) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields words, the edges of their passages, and whether each passage is long enough to compare."""
    ids, start, opens = corpus.open(), 0, True
    while start < len(ids):
        words = ids[start : start + BLOCK_TOKENS].astype("<u4")
        is_last, plain = start + len(words) == len(ids), words & ID_BITS
        if corpus.chats:
            natural = np.append(words & STARTS != 0, True)
        else:
            natural = np.append(opens, document_ends(words, cutting.eos) | np.isin(plain, cutting.line_ends))
        cuts = natural.copy()
        if not (corpus.chats or cutting.by_rows):
            inner = np.flatnonzero(_window_hashes(plain) >> (32 - MEAN_PASSAGE_BITS) == 0) + WINDOW_TOKENS
            outer = np.concatenate([[-LONGEST_WHOLE], np.flatnonzero(natural), [len(words) + LONGEST_WHOLE + 1]])
            cuts[inner[np.diff(outer)[np.searchsorted(outer, inner, "right") - 1] > LONGEST_WHOLE]] = True
        natural[-1] |= is_last
        cuts[0] = cuts[-1] = True
        edges = np.flatnonzero(cuts)
        edges = edges if is_last or len(edges) == 2 else edges[:-1]  # The next block starts with the unfinished one.
        least = np.where(natural[edges[:-1]] & natural[edges[1:]], 0 if cutting.by_rows else LEAST_LINE, LEAST_PASSAGE)
        yield words[: edges[-1]], edges, np.diff(edges) >= least
        start, opens = start + int(edges[-1]), bool(natural[edges[-1]])


def _window_hashes(ids: np.ndarray) -> np.ndarray:
    hashes = np.ones(max(len(ids) - WINDOW_TOKENS + 1, 0), np.uint32)
    for offset in range(WINDOW_TOKENS):
        hashes += ids[offset : offset + len(hashes)]
        hashes *= np.uint32(0x9E3779B1)
    return hashes


def _sums(words: np.ndarray, edges: np.ndarray, eos: int | None) -> np.ndarray:
    plain = words & ID_BITS
    return np.asarray(np.add.reduceat(plain * plain * (plain != eos), edges[:-1], dtype=np.uint64))


def _digest(words: np.ndarray, eos: int | None) -> bytes:
    """A file's last document may lack the end-of-text token that it has elsewhere."""
    plain = words & ID_BITS
    return hashlib.blake2b(plain[plain != eos].data, digest_size=16).digest()
