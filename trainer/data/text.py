"""Text files and tables of documents, streamed through a tokenizer into a file of ids."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow
import pyarrow.parquet

from trainer.errors import InputError, one_line

CHUNK_CHARS = 2**20
MAX_DOCUMENT_CHARS = 2**26

Documents = Iterator[tuple[str, object]]  # Each value of the text column, after its place in the file.


def tokenize(path: Path, column: str, tokenizer: Any, target: Path, dtype: str) -> None:
    with target.open("wb") as file:
        try:
            for ids in _plain(path, tokenizer) if path.suffix.lower() == ".txt" else _packed(path, column, tokenizer):
                file.write(np.array(ids, dtype).tobytes())
        except UnicodeError as error:
            raise InputError(f"{path}: is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _plain(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    with path.open(encoding="utf-8-sig") as lines:
        while chunk := lines.read(CHUNK_CHARS) + lines.readline(CHUNK_CHARS):
            if "\0" in chunk:
                raise UnicodeError("it holds NUL bytes")
            yield tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"]


def _packed(path: Path, column: str, tokenizer: Any) -> Iterator[list[int]]:
    """Each document has the tokenizer's own special tokens, and ends in one end-of-text token."""

    def encode(texts: list[str]) -> Iterator[list[int]]:
        for ids in tokenizer(texts, verbose=False)["input_ids"] if texts else ():
            yield ids if tokenizer.eos_token_id in (None, *ids[-1:]) else [*ids, tokenizer.eos_token_id]

    texts: list[str] = []
    size = 0
    for place, text in TABLES[path.suffix.lower()](path, column):
        if not isinstance(text, str | None):
            raise InputError(f"{path}: {place}: {column} is {text!r:.60}, which is not text.")
        if text and not text.isspace():
            try:
                size += len(text.encode())
            except UnicodeError as error:
                raise InputError(f"{path}: {place}: {column} is not valid Unicode: {error}.") from error
            texts.append(text)
        if size > CHUNK_CHARS:
            yield from encode(texts)
            texts, size = [], 0
    yield from encode(texts)


def _matches(column: str, columns: Sequence[str]) -> list[str]:
    return [name for name in columns if name == column] or [name for name in columns if name.lower() == column.lower()]


def _find_column(where: object, column: str, columns: Sequence[str]) -> str:
    if not (found := _matches(column, columns)):
        raise InputError(
            f"{where} has no column {column!r}. Its columns are {list(columns)!s:.300}. Name one with --text-column."
        )
    if len(found) > 1:
        raise InputError(f"{where} has {len(found)} columns called {column!r}. Rename all but one.")
    return found[0]


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_DOCUMENT_CHARS):
        if len(line) == MAX_DOCUMENT_CHARS:
            raise InputError(f"{path}: has a line that is longer than the limit of {MAX_DOCUMENT_CHARS:,} characters.")
        yield line


def _jsonl(path: Path, column: str) -> Documents:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(_lines(path, file), 1):
            if line.isspace():
                continue
            try:
                row = json.loads(line.lstrip("\ufeff"))  # Joined files have a byte-order mark at each joint.
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise InputError(f"{path}: line {number} is not JSON: {cause}. Put one object on each line.") from error
            if not isinstance(row, dict):
                raise InputError(f"{path}: line {number} holds a {type(row).__name__}. Put one object on each line.")
            yield f"line {number}", row[_find_column(f"{path}: line {number}", column, list(row))]


def _csv(path: Path, column: str) -> Documents:
    def names(cells: list[str]) -> list[str]:
        return [cell.strip(' "\ufeff') for cell in cells]

    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate(_lines(path, file), 1)
        first, header = next(((n, line) for n, line in lines if line.strip(" ,;\t|\n") not in ("", "sep=")), (1, ""))
        # The separator is the one under which the header has the column.
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        split = {separator: names(next(csv.reader([header], delimiter=separator))) for separator in separators}
        separator = max(split, key=lambda sep: (bool(_matches(column, split[sep])), len(split[sep])))
        columns = split[separator]
        place = columns.index(_find_column(f"{path}:", column, columns))
        spaced = f"{separator} " in header
        rows = csv.reader((line for _, line in lines), delimiter=separator, strict=True, skipinitialspace=spaced)
        try:
            for row in rows:
                if not any(cell.strip() for cell in row) or names(row) == columns:  # Joined files repeat the header.
                    continue
                if len(row) < len(columns) or any(row[len(columns) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the header {len(columns)}")
                if separator == "\t" and _swallows_rows(row):
                    raise csv.Error("a quote that opens on an earlier line ends here, and seems to swallow whole rows")
                yield f"line {first + rows.line_num}", row[place]
        except csv.Error as error:
            raise InputError(
                f"{path}: line {first + rows.line_num}: {error}. Put double quotes around text that holds "
                f"{separator!r} or quotes, and double the quotes inside it."
            ) from error


def _swallows_rows(row: list[str]) -> bool:
    """Tab-separated files are often written with no quoting, so a quote in their text may be only text."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _parquet(path: Path, column: str) -> Documents:
    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file) as table:
            column = _find_column(f"{path}:", column, table.schema_arrow.names)
            texts = chain.from_iterable(part[0].to_pylist() for part in table.iter_batches(1024, columns=[column]))
            yield from ((f"row {number}", text) for number, text in enumerate(texts, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: cannot be read as Parquet: {one_line(error)}") from error


TABLES: dict[str, Callable[[Path, str], Documents]] = {
    ".jsonl": _jsonl,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
