"""Packs whole examples into rows. A word of 32 bits holds a token's id and its flags."""

import zlib
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

STARTS, SCORED, PADDING = (np.uint32(1 << bit) for bit in (31, 30, 29))
ID_BITS = (1 << 29) - 1
# Examples are packed among those near them. Each such window can waste a part of one row.
WINDOW_TOKENS, WINDOW_ROWS = 2**22, 128


def words_of(ids: np.ndarray, scored: np.ndarray) -> np.ndarray:
    words = ids | scored * SCORED
    words[:1] = ids[:1] | STARTS  # Nothing predicts it.
    return words


def pack(
    examples: Path, seq_len: int, held_out: float, packs: bool, training: BinaryIO, others: BinaryIO
) -> Counter[str]:
    """An example is held out by a hash of its tokens, so its copies are too. It returns counts for each side."""
    counts = Counter[str]()
    windows: dict[str, list[np.ndarray]] = {"training": [], "held-out": []}
    sizes, files = dict.fromkeys(windows, 0), dict(zip(windows, (training, others), strict=True))
    for words in _examples(examples):
        side = "held-out" if held_out and zlib.crc32(words.data) < held_out * 2**32 else "training"
        kept = words[:seq_len]
        if not (scored := np.count_nonzero(kept & SCORED)):
            counts[f"{side} without_labels"] += 1
            continue
        counts.update({f"{side} examples": 1, f"{side} cut": int(len(words) > seq_len)})
        counts.update({f"{side} tokens": len(kept), f"{side} scored": int(scored)})
        windows[side].append(kept.copy())
        sizes[side] += len(kept)
        if not packs or sizes[side] >= max(WINDOW_TOKENS, WINDOW_ROWS * seq_len):
            _write_rows(windows[side], seq_len, files[side])
            windows[side], sizes[side] = [], 0
    for side, window in windows.items():
        _write_rows(window, seq_len, files[side])
    return counts


def _examples(path: Path) -> Iterator[np.ndarray]:
    rest = np.empty(0, "<u4")
    with path.open("rb") as file:
        while len(part := np.fromfile(file, "<u4", 2**20)):
            words = np.concatenate([rest, part])
            *whole, rest = np.split(words, np.flatnonzero(words & STARTS)[1:])
            yield from whole
    if len(rest):
        yield rest


def _write_rows(examples: list[np.ndarray], seq_len: int, file: BinaryIO) -> None:
    """Best fit, from the longest down."""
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
