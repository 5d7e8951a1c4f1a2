"""Reads the rows of a source.

`datasets` reads Parquet and Arrow. Its readers of JSON and CSV change values: "007" becomes 7.0, a date a timestamp,
and a tool's argument 1 becomes 1.0 if another row has a fraction there. So those formats are read here.
"""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import TextIOWrapper
from itertools import count
from typing import Any, TextIO

from trainer.data.chat.forms import MEDIA
from trainer.data.reading.kinds import PLAIN, is_compressed
from trainer.data.reading.sources import DataSource, library
from trainer.errors import InputError

CHUNK_CHARS = 2**20
MAX_DOCUMENT_CHARS = 2**26
SPACE = re.compile(r"\s*")

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # The string says where the row is in its file.


def rows_of(source: DataSource, wanted: Sequence[str], at: Callable[[float], None]) -> Rows:
    """Yields a source's rows, and reports the fraction that has been read to `at`.

    `wanted` lists the columns that may be used, with the text's first. Plain text comes in chunks, in the text's
    column. Stored runs depend on where those chunks end.
    """
    if source.kind in (".parquet", ".arrow"):
        yield from _table(source, wanted, at)
        return
    size = source.files[0].stat().st_size or 1
    try:
        with source.files[0].open("rb") as raw, TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file:
            for number, row in enumerate(READERS[source.kind](source.name, file, wanted)):
                if number % 64 == 0:
                    at(raw.tell() / size)
                yield row
    except UnicodeError as error:
        raise InputError(f"{source.name}: is not Unicode text ({error}). Save it as UTF-8.") from error


def is_readable(text: DataSource) -> bool:
    """Says whether a file of plain text can be decoded. A compressed one is taken to be."""
    with suppress(InputError, OSError):
        return is_compressed(text.name) or all(rows_of(text, ["chunk"], lambda _: None))
    return False


def matches(column: str, columns: Sequence[str]) -> list[str]:
    return [name for name in columns if name == column] or [name for name in columns if name.lower() == column.lower()]


def _plain(path: str, file: TextIO, wanted: Sequence[str]) -> Rows:
    while chunk := file.read(CHUNK_CHARS) + file.readline(CHUNK_CHARS):
        if "\0" in chunk:
            raise UnicodeError("it holds NUL bytes")
        yield "", {wanted[0]: chunk}


def _lines(path: str, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_DOCUMENT_CHARS + 1):
        if len(line) - line.endswith("\n") > MAX_DOCUMENT_CHARS:
            raise InputError(f"{path}: has a line that is longer than the limit of {MAX_DOCUMENT_CHARS:,} characters.")
        yield line


def _json(path: str, file: TextIO, _: Sequence[str]) -> Rows:
    """Reads a list of objects, or an object on each line. People use both .json and .jsonl for either form."""
    listed = file.read(CHUNK_CHARS).lstrip().startswith("[")
    file.seek(0)
    for place, row in _items(path, file) if listed else _line_values(path, file):
        if not isinstance(row, dict):
            raise InputError(f"{path}: {place} holds a {type(row).__name__}. Each row must be an object.")
        yield place, row


def _line_values(path: str, file: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path, file), 1):
        if line := line.lstrip("\ufeff").strip():  # Joined files have a byte-order mark at each joint.
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}: line {number} is not JSON: {getattr(error, 'msg', error)}. "
                    "Put one object on each line, or all of them in one list with no object around it."
                ) from error


def _items(path: str, file: TextIO) -> Iterator[tuple[str, Any]]:
    """Yields the items of one JSON list, without holding the whole list in memory."""
    decoder, text, at = json.JSONDecoder(), file.read(CHUNK_CHARS).lstrip()[1:], 0

    def past_space(start: int) -> int:
        return SPACE.match(text, start).end()  # type: ignore[union-attr]

    for number in count(1):
        while True:
            try:
                if text.startswith("]", at := past_space(at)):
                    if (text[at + 1 :] + file.read(CHUNK_CHARS)).strip():
                        raise InputError(f"{path}: goes on after the end of its list. Make it one list.")
                    return
                row, end = decoder.raw_decode(text, at)
                if end - at > MAX_DOCUMENT_CHARS:
                    raise _too_long(f"{path}: item {number}")
                if (after := text[(end := past_space(end)) : end + 1]) not in (",", "]"):
                    raise json.JSONDecodeError("a comma or the list's end must follow it", text, end)
                break
            except InputError:
                raise
            except (ValueError, RecursionError) as error:
                text, at = _longer(f"{path}: item {number}", text[at:], file, error), 0
        at = end + (after == ",")
        yield f"item {number}", row


def _longer(where: str, text: str, file: TextIO, error: Exception) -> str:
    """Returns the text with more of the file, or refuses the item if it has reached the limit or the end."""
    cause = str(getattr(error, "msg", error))
    at_the_end = not isinstance(error, json.JSONDecodeError) or len(error.doc) - error.pos < 16
    if (at_the_end or cause.startswith("Unterminated")) and len(text) > MAX_DOCUMENT_CHARS:
        raise _too_long(where)
    if len(text) <= MAX_DOCUMENT_CHARS and (more := file.read(max(len(text), CHUNK_CHARS))):
        return text + more
    raise InputError(f"{where} is not JSON, or is cut short: {cause}.") from error


def _too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than the limit of {MAX_DOCUMENT_CHARS:,} characters.")


def _csv(path: str, file: TextIO, wanted: Sequence[str]) -> Rows:
    def names(cells: list[str]) -> list[str]:
        return [cell.strip(' "\ufeff') for cell in cells]

    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    lines = enumerate(_lines(path, file), 1)
    first, header = next(((n, line) for n, line in lines if line.strip(" ,;\t|\n") not in ("", "sep=")), (1, ""))
    # The separator is the one under which the header has a column that is wanted.
    separators = "\t,;|" if path.lower().endswith(".tsv") else ",;\t|"
    split = {separator: names(next(csv.reader([header], delimiter=separator))) for separator in separators}
    separator = max(split, key=lambda sep: (any(matches(name, split[sep]) for name in wanted), len(split[sep])))
    columns = split[separator]
    for name in wanted:
        if len(found := matches(name, columns)) > 1:
            raise InputError(f"{path}: has {len(found)} columns called {name!r}. Rename all but one.")
    if not any(matches(name, columns) for name in wanted):
        yield "the header", dict.fromkeys(columns)  # To be refused with their names.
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
            yield f"line {first + rows.line_num}", dict(zip(columns, row, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{path}: line {first + rows.line_num}: {error}. Put double quotes around text that holds "
            f"{separator!r} or quotes, and double the quotes inside it."
        ) from error


def _swallows_rows(row: list[str]) -> bool:
    """Tab-separated files are often written with no quoting, so a quote in their text may be only text."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines)


def _table(source: DataSource, wanted: Sequence[str], at: Callable[[float], None]) -> Rows:
    import pyarrow.parquet

    with library(source.name) as datasets:
        if source.kind == ".parquet":
            pattern = glob.escape(str(source.files[0].absolute()))
            table = datasets.IterableDataset.from_parquet(pattern, batch_size=256)
            total = pyarrow.parquet.read_metadata(source.files[0]).num_rows
        else:
            table = datasets.Dataset.from_file(str(source.files[0])) if source.dataset is None else source.dataset
            total = len(table)
        blank = dict.fromkeys(table.column_names)
        used = sorted({column for name in wanted for column in matches(name, table.column_names)})
        if all(name.lower() in MEDIA for name in used):
            yield "the header", blank  # To be refused with their names.
        # Images and sound stay as they are stored, since only their presence matters.
        stored = [name for name in used if name.lower() in MEDIA]
        read = [table.select_columns([name for name in used if name not in stored]).with_format(None).iter(256)]
        if stored:
            read.append(part.to_pydict() for part in table.select_columns(stored).with_format("arrow").iter(256))
        for first, parts in enumerate(zip(*read, strict=True)):
            at(256 * first / total)
            part = {name: values for each in parts for name, values in each.items()}
            for number, values in enumerate(zip(*part.values(), strict=True), 256 * first + 1):
                yield f"row {number}", blank | dict(zip(part, map(_without_nulls, values), strict=True))


def _without_nulls(value: Any) -> Any:
    """Drops null fields, since Arrow gives each object every key that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    nested = isinstance(value, list) and value and not isinstance(value[0], int)
    return list(map(_without_nulls, value)) if nested else value


READERS: dict[str, Callable[[str, TextIO, Sequence[str]], Rows]] = {
    **dict.fromkeys(PLAIN, _plain),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".csv", ".tsv"), _csv),
}
