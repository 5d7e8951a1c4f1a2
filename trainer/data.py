"""Training data: one flat run of token ids, from which each step's rows depend only on the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import InputError, one_line

TEXT_CHUNK_CHARS = 2**20
SCAN_TOKENS = 2**24


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: str
    offset: int = 0

    def open(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset)


def tokenize(text: Path, tokenizer: Any, target: Path) -> TokenFile:
    """Writes the ids of a UTF-8 text to `target`, a megabyte of lines at a time, with no special tokens added."""
    try:
        with text.open(encoding="utf-8-sig") as lines, target.open("wb") as ids:
            while chunk := lines.read(TEXT_CHUNK_CHARS) + lines.readline(TEXT_CHUNK_CHARS):
                if "\0" in chunk:
                    raise UnicodeError("it holds NUL bytes")
                np.array(tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"], "<u4").tofile(ids)
    except UnicodeError as error:
        raise InputError(f"{text}: is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return TokenFile(target, "<u4")


def open_npy(path: Path, seq_len: int) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot be read as a NumPy array: {one_line(error)}.") from error
    if array.dtype.kind not in "iu":
        raise InputError(f"{path}: holds {array.dtype} values, but token ids are integers.")
    if not array.flags.c_contiguous:
        raise InputError(f"{path}: is stored in Fortran order. Save numpy.ascontiguousarray(ids).")
    if array.ndim > 1 and min(array.shape) > 1 and array.shape[-1] % seq_len:
        raise InputError(
            f"{path}: has rows of {array.shape[-1]} tokens, which the plan's seq_len of {seq_len} would cut across. "
            "If that is what you want, save ids.ravel()."
        )
    return TokenFile(path, array.dtype.str, array.offset)


def open_bin(path: Path, vocabulary: int, dtype: str | None) -> TokenFile:
    """A .bin file does not say how wide its ids are. The custom is the narrowest width that holds the vocabulary."""
    chosen = np.dtype(dtype or ("uint16" if vocabulary <= 2**16 else "uint32")).newbyteorder("<")
    if (size := path.stat().st_size) % chosen.itemsize:
        raise InputError(f"{path}: has {size} bytes, which is no whole number of {chosen.name} ids. See --token-dtype.")
    start = np.fromfile(path, chosen, 4096)
    if dtype is None and len(start) > 1 and np.count_nonzero(start[1::2] > 3) == 0:
        raise InputError(
            f"{path}: read as {chosen.name}, every second id is near 0, so the ids are probably wider. "
            "Give their type with --token-dtype."
        )
    return TokenFile(path, chosen.str)


def check_tokens(tokens: TokenFile, origin: Path, vocabulary: int, seq_len: int) -> int:
    """Returns the number of tokens, once all are known to be in the vocabulary."""
    count = (tokens.path.stat().st_size - tokens.offset) // np.dtype(tokens.dtype).itemsize
    if count < seq_len:
        raise InputError(f"{origin}: has {count} tokens, fewer than one sequence of {seq_len}.")
    ids = tokens.open()
    for start in range(0, count, SCAN_TOKENS):
        part = ids[start : start + SCAN_TOKENS]
        for extreme in (int(part.min()), int(part.max())):
            if not 0 <= extreme < vocabulary:
                raise InputError(
                    f"{origin}: has the token id {extreme}, but the model's ids are 0 to {vocabulary - 1}. "
                    "Use the model's own tokenizer."
                )
    return count


def data_batches(tokens: TokenFile, rows: int, seq_len: int, seed: int) -> Iterator[np.ndarray]:
    """Cuts the tokens into sequences, and goes through them again and again, in a new order each time."""
    ids = tokens.open()
    sequences = ids[: len(ids) // seq_len * seq_len].reshape(-1, seq_len)
    order, epoch = np.empty(0, np.int64), 0
    while True:
        while len(order) < rows:
            order = np.concatenate([order, np.random.default_rng([seed, epoch]).permutation(len(sequences))])
            epoch += 1
        yield np.array(sequences[order[:rows]], np.int64)
        order = order[rows:]


def random_batches(vocabulary: int, rows: int, seq_len: int, seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    while True:
        yield generator.integers(vocabulary, size=(rows, seq_len))
