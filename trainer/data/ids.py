"""Opens files of token ids: raw ones, NumPy's, and those of Megatron, llm.c and LitGPT."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.checked import LARGEST_BLOCK, TokenFile, block_tokens, checksums, stamp
from trainer.errors import InputError, one_line

LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # The key is the header's magic number and version.
MEGATRON, LIT = b"MMIDIDX\0\0", b"LITPKDS"
TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Both formats use these codes.


def open_ids(path: Path, vocabulary: int, seq_len: int, dtype: str | None) -> TokenFile:
    with path.open("rb") as file:
        head = file.read(1024)
    if path.suffix.lower() == ".npy" and not _is_raw(head):
        return _open_npy(path, seq_len)
    if described := _described(path, head):
        if dtype and np.dtype(dtype).itemsize != np.dtype(described.dtype).itemsize:
            raise InputError(f"{path}: holds {np.dtype(described.dtype).name} ids, but --token-dtype is {dtype}.")
        return described
    return _open_raw(path, vocabulary, dtype)


def _is_raw(head: bytes) -> bool:
    """OLMo's files are raw ids under NumPy's suffix. Text, an archive or a pickle is no such file."""
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in head)
    return not (is_text or head.startswith((b"\x93NUMPY", b"PK\3\4", b"\x80\4\x95", b"\x80\5\x95")))


def _described(path: Path, head: bytes) -> TokenFile | None:
    """Opens a file whose header or index states its type, and checks its size. It returns None for any other file."""
    index, origin = path.with_suffix(".idx"), "its header"
    try:
        if dtype := LLM_C.get(struct.unpack_from("<2i", head.ljust(8))):
            offset, count = 1024, struct.unpack_from("<i", head, 8)[0]
        elif head.startswith(LIT):
            _, code, count = struct.unpack_from("<QBQ", head, len(LIT))
            dtype, offset = TYPE_CODES[code], 24
        elif index.is_file() and (start := np.fromfile(index, "u1", 34).tobytes()).startswith(MEGATRON):
            origin = index.name
            _, code, sequences, _ = struct.unpack_from("<QBQQ", start, len(MEGATRON))
            dtype, offset, count = TYPE_CODES[code], 0, 0
            if sequences:  # The lengths are followed by the places, in bytes.
                length = np.fromfile(index, "<i4", 1, offset=30 + 4 * sequences)[0]
                place = np.fromfile(index, "<i8", 1, offset=26 + 12 * sequences)[0]
                count = int(place) // np.dtype(dtype).itemsize + int(length)
        else:
            return None
    except (struct.error, LookupError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: {origin} is cut short, or names a type that is no integer.") from error
    if (size := path.stat().st_size) != offset + count * np.dtype(dtype).itemsize:
        raise InputError(f"{path}: has {size:,} bytes, but {origin} says {count:,} ids of {np.dtype(dtype).name}.")
    return TokenFile(path, np.dtype(dtype).str, offset)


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


def _open_raw(path: Path, vocabulary: int, dtype: str | None) -> TokenFile:
    """A raw file does not say how wide its ids are. The custom is the narrowest width that holds the vocabulary."""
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


def scanned(tokens: TokenFile, origin: object, vocabulary: int, digest: Any, id_bits: int | None = None) -> TokenFile:
    """Checks that every id is in the vocabulary, and returns the file with its checksums. `digest` gets the ids too."""
    count, sums = (tokens.path.stat().st_size - tokens.offset) // np.dtype(tokens.dtype).itemsize, []
    with tokens.path.open("rb") as file:
        file.seek(tokens.offset)
        before = stamp(file.fileno())
        while len(part := np.fromfile(file, tokens.dtype, LARGEST_BLOCK)):
            ids = part & id_bits if id_bits else part
            for extreme in (int(ids.min()), int(ids.max())):
                if not 0 <= extreme < vocabulary:
                    raise InputError(
                        f"{origin}: has the token id {extreme}, but the model's ids are 0 to {vocabulary - 1}. "
                        "Use the model's own tokenizer."
                    )
            digest.update(part.astype("<u4").data)
            sums.append(checksums(part, block_tokens(count)))
        if stamp(file.fileno()) != before:
            raise InputError(f"{origin}: changed while it was read. Wait until it is written.")
    return replace(tokens, count=count, stamp=before, checksums=b"".join(sums))
