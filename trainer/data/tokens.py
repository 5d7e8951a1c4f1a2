"""Files of token ids: given, or made once from text."""

import hashlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.checked import LARGEST_BLOCK, CheckedIds, Seal, block_tokens, checksums, stamp
from trainer.data.text import TABLES, tokenize
from trainer.errors import InputError, one_line
from trainer.files import replacing


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: str
    offset: int = 0
    fingerprint: str = ""  # Of the ids, whatever their format.
    seal: Seal | None = None

    def open(self) -> CheckedIds:
        assert self.seal
        return CheckedIds(self.path, self.dtype, self.offset, self.seal)


@dataclass(frozen=True)
class DataOptions:
    tokenizer: Any
    text_column: str
    token_dtype: str | None
    cache: Path


def is_text(path: Path) -> bool:
    return path.suffix.lower() in (".txt", *TABLES)


def open_data(path: Path, options: DataOptions, vocabulary: int, seq_len: int) -> TokenFile:
    try:
        if is_text(path):
            tokens = _tokenized(path, options)
        elif path.suffix.lower() == ".npy":
            tokens = _open_npy(path, seq_len)
        elif path.suffix.lower() == ".bin":
            tokens = _open_bin(path, vocabulary, options.token_dtype)
        else:
            raise InputError(f"{path}: data is text (.txt, {', '.join(TABLES)}) or token ids (.npy, .bin).")
        return _scanned(tokens, path, vocabulary, seq_len)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or one_line(error)}.") from error


def _tokenized(path: Path, options: DataOptions) -> TokenFile:
    """The ids are kept under a hash of all that decides them, so a resumed run finds them."""
    key = hashlib.sha256(repr((path.suffix.lower(), options.text_column)).encode())
    with tempfile.TemporaryDirectory() as scratch:
        options.tokenizer.save_pretrained(scratch)
        for part in [path, *sorted(filter(Path.is_file, Path(scratch).iterdir()))]:
            with part.open("rb") as file:
                key.update(hashlib.file_digest(file, "sha256").digest())
    dtype = np.dtype("<u2" if max(options.tokenizer.get_vocab().values()) < 2**16 else "<u4")
    if not (target := options.cache / f"{key.hexdigest()[:16]}.{dtype.name}.bin").exists():
        options.cache.mkdir(exist_ok=True)
        with replacing(target) as made:
            tokenize(path, options.text_column, options.tokenizer, made, dtype.str)
    return TokenFile(target, dtype.str)


def _open_npy(path: Path, seq_len: int) -> TokenFile:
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


def _open_bin(path: Path, vocabulary: int, dtype: str | None) -> TokenFile:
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


def _scanned(tokens: TokenFile, origin: Path, vocabulary: int, seq_len: int) -> TokenFile:
    """With a hash and checksums of the ids, once all are known to be in the vocabulary."""
    count = (tokens.path.stat().st_size - tokens.offset) // np.dtype(tokens.dtype).itemsize
    if count < seq_len:
        raise InputError(f"{origin}: has {count} tokens, fewer than one sequence of {seq_len}.")
    digest, sums = hashlib.sha256(), []
    with tokens.path.open("rb") as file:
        file.seek(tokens.offset)
        before = stamp(file.fileno())
        while len(part := np.fromfile(file, tokens.dtype, LARGEST_BLOCK)):
            for extreme in (int(part.min()), int(part.max())):
                if not 0 <= extreme < vocabulary:
                    raise InputError(
                        f"{origin}: has the token id {extreme}, but the model's ids are 0 to {vocabulary - 1}. "
                        "Use the model's own tokenizer."
                    )
            digest.update(part.astype("<u4").data)
            sums.append(checksums(part, block_tokens(count)))
        if stamp(file.fileno()) != before:
            raise InputError(f"{origin}: changed while it was read. Wait until it is written.")
    return replace(tokens, fingerprint=digest.hexdigest()[:16], seal=Seal(count, before, b"".join(sums)))
