"""Reads token ids, and checks that they have not changed since the run started."""

import os
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from trainer.errors import RunError

LEAST_BLOCK, LARGEST_BLOCK, MOST_BLOCKS = 2**12, 2**22, 2**20
MOST_OPEN = 128
ALWAYS_CHECKED = 2**16  # Larger blocks are costly to read for one row, so they are checked only in a touched file.


class DataChanged(RunError):
    pass


@dataclass(frozen=True)
class TokenFile:
    """Describes a file of ids. ids.scanned() fills in the last three fields, with its state when the run starts."""

    path: Path
    dtype: str
    offset: int = 0
    count: int = 0
    stamp: tuple[int, int] = (0, 0)
    checksums: bytes = b""  # A CRC-32 for each block.


def block_tokens(count: int) -> int:
    return min(max(1 << (count // MOST_BLOCKS).bit_length(), LEAST_BLOCK), LARGEST_BLOCK)


def checksums(ids: np.ndarray, block: int) -> bytes:
    return b"".join(zlib.crc32(ids[at : at + block].data).to_bytes(4) for at in range(0, len(ids), block))


def stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_ctime_ns


class CheckedIds:
    """Reads one file's ids. The file stays open, so it is still read as it was if it is replaced or removed."""

    def __init__(self, file: TokenFile) -> None:
        self._file, self._dtype = file, np.dtype(file.dtype)
        self._descriptor: int | None = None

    def __len__(self) -> int:
        return self._file.count

    def __getitem__(self, span: slice) -> np.ndarray:
        (start, stop, _), block = span.indices(len(self)), block_tokens(len(self))
        try:
            if block > ALWAYS_CHECKED and stamp(self.hold()) == self._file.stamp:
                return self._read(start, stop)
            first, last = start // block, -(-stop // block)
            ids = self._read(first * block, min(last * block, len(self)))
        except OSError as error:
            raise DataChanged(f"The data {self._file.path} can no longer be read: {error.strerror}.") from error
        if checksums(ids, block) != self._file.checksums[4 * first : 4 * last]:
            raise DataChanged(f"The data {self._file.path} has changed since the run started. Put it back to resume.")
        return ids[start - first * block : stop - first * block]

    def hold(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._file.path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def let_go(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._close()

    def _read(self, start: int, stop: int) -> np.ndarray:
        size = self._dtype.itemsize
        content = os.pread(self.hold(), (stop - start) * size, self._file.offset + start * size)
        return np.frombuffer(content, self._dtype, len(content) // size)


class JoinedIds:
    """Reads a span of several files' concatenated ids. Only the first files stay open, to spare file descriptors."""

    def __init__(self, files: Sequence[TokenFile], span: range) -> None:
        self._files, self._span = [CheckedIds(file) for file in files], span
        self._starts = [0, *accumulate(file.count for file in files)]
        for file in self._files[:MOST_OPEN]:
            with suppress(OSError):  # The first read reports it.
                file.hold()

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, part: slice) -> np.ndarray:
        wanted, found = self._span[part], []
        for index in range(bisect_right(self._starts, wanted.start) - 1, bisect_right(self._starts, wanted.stop - 1)):
            file, start = self._files[index], self._starts[index]
            found.append(file[max(wanted.start - start, 0) : wanted.stop - start].astype(np.int64))
            if index >= MOST_OPEN:
                file.let_go()
        return np.concatenate(found)
