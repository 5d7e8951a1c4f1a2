"""metrics.jsonl, with a line for each committed step, and other logs of its form."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.files import set_aside


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path, self._unwritten = path, b""

    def append(self, fields: dict[str, Any]) -> None:
        """Adds a line. On a full disk the lines wait in memory, and the training goes on."""
        self._unwritten += json.dumps(_as_json(fields)).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        with suppress(OSError):
            self.write()

    def write(self) -> None:
        """Writes the lines that wait, or raises OSError."""
        if self._unwritten:
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]

    def rewind(self, step: int) -> None:
        """Drops the steps after a checkpoint, and needs no disk space. With no checkpoint, sets the file aside."""
        path, kept_bytes, unended = self._path, 0, b""
        if step == 0 and path.exists():
            set_aside(path, f"{path.stem}.{{}}{path.suffix}")
        with suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    unended = line
                elif _step_of(line) <= step:
                    kept_bytes = lines.tell()
            os.truncate(path, kept_bytes)
        waiting = (unended + self._unwritten).splitlines()
        self._unwritten = b"".join(line + b"\n" for line in waiting if _step_of(line) <= step)
        self.flush()


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_lines(path: Path, problems: list[str]) -> Iterator[dict[str, Any]]:
    """Yields each line's object. A kill can tear a line, so one that cannot be read is only noted in `problems`."""
    unread = []
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                if line.strip():
                    unread.append(number)
    if unread:
        problems.append(
            f"{path}: {len(unread)} of its lines are no JSON objects, from line {unread[0]}, and are left out."
        )


def _step_of(line: bytes) -> float:
    with suppress(ValueError, KeyError, TypeError):  # A kill can tear the last line.
        return float(json.loads(line)["step"])
    return math.inf
