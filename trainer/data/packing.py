"""Packs whole examples into rows. A word of 32 bits holds a token's id and its flags."""

import zlib
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

STARTS, SCORED, PADDING = (np.uint32(1 << bit) for bit in (31, 30, 29))
TOGGLES_END = SCORED  # In text, it marks an end with no end-of-text token, or such a token that is no end.
RESTARTS = PADDING  # A pair is stored as one example, never in rows. This marks the first token of its rejected side.
IGNORED = -100  # transformers' label for a token with no loss.
ID_BITS = (1 << 29) - 1
# Examples are packed among those near them. Each such window can waste a part of one row.
WINDOW_TOKENS, WINDOW_ROWS = 2**22, 128
Packing = bool | Literal["no rows"]  # With False each example has its own row, and with no rows they lie end to end.


def words_of(ids: np.ndarray, scored: np.ndarray) -> np.ndarray:
    words = ids | scored * SCORED
    words[:1] = ids[:1] | STARTS  # Nothing predicts it.
    return words


def joined_pair(chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    words = np.concatenate([chosen, rejected])
    words[len(chosen)] ^= STARTS | RESTARTS
    return words


def sides_of(words: np.ndarray) -> list[np.ndarray]:
    """Returns the two sequences of a pair, or else the example itself."""
    second = int((words & RESTARTS).argmax())
    return [words[:second], words[second:]] if second else [words]


def length_of(words: np.ndarray) -> int:
    return max(map(len, sides_of(words)))


def document_words(ids: np.ndarray, eos: int | None) -> np.ndarray:
    """Marks where a document's end is not where an end-of-text token is."""
    toggled = ids == eos
    toggled[-1:] ^= True
    return np.asarray(ids | toggled * TOGGLES_END)


def document_ends(words: np.ndarray, eos: int | None) -> np.ndarray:
    """Marks the last token of each document of text."""
    return np.asarray((words & ID_BITS == eos) ^ (words & TOGGLES_END != 0))


@dataclass(frozen=True)
class RowRules:
    seq_len: int
    longest: int  # An example may have this many tokens.
    overlong: str | None  # What to do with a longer one: "cut", "drop" or "split".
    packs: Packing


def pack(
    examples: Iterable[np.ndarray], how: RowRules, held_out: float, training: BinaryIO, others: BinaryIO
) -> Counter[str]:
    """Writes the examples as rows to the two files, and returns counts for each.

    An example is held out by a hash of its tokens, so its duplicates are held out too.
    """
    counts, seq_len = Counter[str](), how.seq_len
    windows: dict[str, list[np.ndarray]] = {"training": [], "held-out": []}
    sizes, files = dict.fromkeys(windows, 0), dict(zip(windows, (training, others), strict=True))
    for words in examples:
        side = "held-out" if held_out and zlib.crc32(words.data) < held_out * 2**32 else "training"
        if not (given := scored_count(words)):
            counts[f"{side} without_labels"] += 1
            continue
        pieces = [piece.copy() for piece in _fitted(words, how) if scored_count(piece)]
        counts.update({f"{side} given_tokens": len(words), f"{side} given_scored": given})
        counts.update({f"{side} examples": int(bool(pieces)), f"{side} overlong": int(length_of(words) > how.longest)})
        for piece in pieces:
            counts.update({f"{side} tokens": len(piece), f"{side} scored": scored_count(piece)})
            if how.packs == "no rows":
                files[side].write(piece.astype("<u4").data)
                continue
            windows[side].append(piece)
            sizes[side] += len(piece)
            if not how.packs or sizes[side] >= max(WINDOW_TOKENS, WINDOW_ROWS * seq_len):
                _write_rows(windows[side], seq_len, files[side])
                windows[side], sizes[side] = [], 0
    for side, window in windows.items():
        _write_rows(window, seq_len, files[side])
    return counts


def scored_count(words: np.ndarray) -> int:
    return int(np.count_nonzero(words & SCORED))


def _fitted(words: np.ndarray, how: RowRules) -> list[np.ndarray]:
    """Each piece of a split starts with the last token of the one before, so that every label stays."""
    if length_of(words) <= how.longest:
        return [words]
    if (sides := sides_of(words))[1:]:  # A pair that is cut must keep some of each answer.
        cut = [side[: how.longest] for side in sides]
        return [np.concatenate(cut)] if how.overlong == "cut" and all(map(scored_count, cut)) else []
    if how.overlong == "cut":
        return [words[: how.longest]]
    starts = range(0, len(words) - 1, max(how.longest - 1, 1)) if how.overlong == "split" else ()
    pieces = (words[start : start + how.longest] for start in starts)
    return [words_of(piece & ID_BITS, piece & SCORED != 0) for piece in pieces]


def examples_in(path: Path) -> Iterator[np.ndarray]:
    rest = np.empty(0, "<u4")
    with path.open("rb") as file:
        while len(part := np.fromfile(file, "<u4", max(2**20, len(rest)))):
            words = np.concatenate([rest, part])
            *whole, rest = np.split(words, np.flatnonzero(words & STARTS)[1:])
            yield from whole
    if len(rest):
        yield rest


def _write_rows(examples: list[np.ndarray], seq_len: int, file: BinaryIO) -> None:
    """Packs the examples by best-fit decreasing, and pads each row."""
    rows: list[list[np.ndarray]] = []
    room: list[tuple[int, int]] = []  # Each row's free tokens and its number, in order.
    for words in sorted(examples, key=len, reverse=True):
        if (at := bisect_left(room, (len(words), 0))) < len(room):
            free, row = room.pop(at)
        else:
            free, row = seq_len, len(rows)
            rows.append([])
        rows[row].append(words)
        insort(room, (free - len(words), row))
    for held in rows:
        padding = np.full(seq_len - sum(map(len, held)), PADDING)
        padding[:1] |= STARTS
        file.write(np.concatenate([*held, padding]).astype("<u4").data)
