"""Takes out of the held-out data what the training data has too.

Both are compared in passages. A chat or a document is one, and a long text is cut where its own tokens say, so the
same text gives the same passages wherever it stands.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cache import cached
from trainer.data.corpus import Corpus, DataOptions, cached_ids, packed
from trainer.data.packing import ID_BITS, PADDING, STARTS, TOGGLES_END, examples_in
from trainer.errors import InputError

BLOCK_TOKENS = 2**22
WINDOW_TOKENS, MEAN_PASSAGE_BITS = 4, 8  # By its hash, one in 256 runs of 4 tokens ends a passage.
LEAST_PASSAGE = 32  # A shorter part of a document may be in both by chance.
MOST_SHARED = 0.5  # Of the held-out tokens.


def truly_held_out(name: str, training: Corpus, held_out: Corpus, options: DataOptions) -> tuple[Corpus, int]:
    """Returns the held-out data without what is trained on, and the count of its tokens that are."""

    def make(folder: Path) -> dict[str, Any]:
        shared, counts = _shared(training, held_out, options.eos), {"shared": 0, "own": 0}
        is_shared = False  # A short passage counts only after one that is shared.
        with (folder / "ids.bin").open("wb") as file:
            for words, edges, compared in _passages(held_out, options.eos):
                for (start, stop), is_compared in zip(pairwise(edges), compared, strict=True):
                    if words[start] & PADDING:
                        continue
                    is_shared = (is_compared or is_shared) and _digest(words[start:stop], options.eos) in shared
                    counts["shared" if is_shared else "own"] += int(stop - start)
                    if shared and not is_shared:
                        file.write(words[start:stop].data)
        return counts

    key = ["held out", training.fingerprint, held_out.fingerprint, held_out.span.start, options.eos]
    entry, counts = cached(options.cache, key, make)
    shared, own, unusable = counts["shared"], counts["own"], options.reading.unusable
    if not shared or (own < 2 and unusable == "keep"):
        return held_out, shared
    if own < 2 or (shared > MOST_SHARED * (shared + own) and not unusable):
        drop = "" if own < 2 else " `--unusable drop` evaluates on the rest."
        raise InputError(
            f"{name}: {shared / (shared + own):.0%} of the held-out tokens are in the training data too, so they are "
            f"not held out. Give --eval-data that the run does not train on.{drop}"
        )
    if held_out.chats:
        how = replace(options.packing, longest=options.seq_len, overlong=None)
        return packed(name, [key, "packed"], examples_in(entry / "ids.bin"), how, 0, options)[0], shared
    file = cached_ids(name, entry / "ids.bin", "<u4", options, digest := hashlib.sha256())
    return Corpus((file,), range(file.count), digest.hexdigest()[:16], rows=held_out.rows), shared


def _shared(training: Corpus, held_out: Corpus, eos: int | None) -> set[bytes]:
    """Returns the digests of the passages in both. Sums rule out most of the training's, at NumPy's speed."""
    sums, digests = [], set[bytes]()
    for words, edges, _ in _passages(held_out, eos):
        sums.append(_sums(words, edges, eos))
        digests.update(_digest(words[start:stop], eos) for start, stop in pairwise(edges) if not words[start] & PADDING)
    known, found = np.unique(np.concatenate(sums)), set[bytes]()
    for words, edges, _ in _passages(training, eos):
        own = _sums(words, edges, eos)
        likely = np.flatnonzero(known[np.searchsorted(known, own) % len(known)] == own)
        found |= digests.intersection(_digest(words[edges[at] : edges[at + 1]], eos) for at in likely)
    return found


def _passages(corpus: Corpus, eos: int | None) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields words, the edges of their passages, and whether each passage is telling enough to compare."""
    ids, start, opens = corpus.open(), 0, True
    while start < len(ids):
        words = ids[start : start + BLOCK_TOKENS].astype("<u4")
        if corpus.chats:
            documents = cuts = np.append(words & STARTS != 0, True)
        else:
            plain = words & ID_BITS
            documents = np.append(opens, (plain == eos) ^ (words & TOGGLES_END != 0))
            cuts = documents.copy()
            cuts[WINDOW_TOKENS:] |= _window_hashes(plain) >> (32 - MEAN_PASSAGE_BITS) == 0
            cuts = _outside_short_documents(cuts, documents)
        documents[-1] |= (is_last := start + len(words) == len(ids))
        cuts[0] = cuts[-1] = True
        edges = np.flatnonzero(cuts)
        edges = edges if is_last or len(edges) == 2 else edges[:-1]  # The next block starts with the unfinished one.
        whole = documents[edges[:-1]] & documents[edges[1:]]
        yield words[: edges[-1]], edges, whole | (np.diff(edges) >= LEAST_PASSAGE)
        start, opens = start + int(edges[-1]), bool(documents[edges[-1]])


def _window_hashes(ids: np.ndarray) -> np.ndarray:
    hashes = np.ones(max(len(ids) - WINDOW_TOKENS + 1, 0), np.uint32)
    for offset in range(WINDOW_TOKENS):
        hashes += ids[offset : offset + len(hashes)]
        hashes *= np.uint32(0x9E3779B1)
    return hashes


def _outside_short_documents(cuts: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Drops the cuts that are near a document's edge, so that a short document is one passage."""
    inner, outer = np.flatnonzero(cuts & ~documents), np.flatnonzero(documents)
    if len(outer):
        after = np.searchsorted(outer, inner)
        near = np.minimum(*(np.abs(outer[np.clip(at, 0, len(outer) - 1)] - inner) for at in (after - 1, after)))
        cuts[inner[near < LEAST_PASSAGE]] = False
    return cuts


def _sums(words: np.ndarray, edges: np.ndarray, eos: int | None) -> np.ndarray:
    plain = words & ID_BITS
    return np.asarray(np.add.reduceat(plain * plain * (plain != eos), edges[:-1], dtype=np.uint64))


def _digest(words: np.ndarray, eos: int | None) -> bytes:
    """A file's last document may lack the end-of-text token that it has elsewhere."""
    plain = words & ID_BITS
    return hashlib.blake2b(plain[plain != eos].data, digest_size=16).digest()
