"""metrics.jsonl, with a line for each committed step, and other logs of its form."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from trainer.files import replacing


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path, self._unwritten = path, b""

    def append(self, fields: dict[str, Any]) -> None:
        """On a full disk the lines wait in memory, and the training goes on."""
        self._unwritten += json.dumps(fields).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]


def read_lines(path: Path, problems: list[str]) -> Iterator[dict[str, Any]]:
    """A kill can tear a line, so those that cannot be read are passed over, and `problems` is told."""
    unread = []
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                unread += [number] * bool(line.strip())
    if unread:
        problems.append(
            f"{path}: {len(unread)} of its lines are no JSON objects, from line {unread[0]}, and are left out."
        )


def rewind(out: Path, step: int) -> None:
    """Drops the steps after a checkpoint, which will be repeated. With no checkpoint, sets the whole file aside."""
    if not (path := out / "metrics.jsonl").exists():
        return
    if step == 0:
        path.rename(next(aside for n in count(1) if not (aside := out / f"metrics.{n}.jsonl").exists()))
        return
    with path.open("rb") as lines, replacing(path) as made, made.open("wb") as kept:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # A kill can tear the last line.
                if json.loads(line)["step"] <= step:
                    kept.write(line.rstrip() + b"\n")
