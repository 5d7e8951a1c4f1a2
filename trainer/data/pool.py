"""Maps a function over batches in forked processes, in order.

Each process has a pipe of its own, so its death is an end of file. In concurrent.futures they share one, and a process
that dies in the middle of a message leaves the reader waiting for ever.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from trainer.errors import RunError

Given = TypeVar("Given")
Made = TypeVar("Made")


def mapped(function: Callable[[Given], Made], batches: Iterable[Given], processes: int) -> Iterator[Made]:
    """Closing the iterator ends the processes. An error of `function` is raised here."""
    busy = deque[Connection]()
    with ExitStack() as stack:
        for batch in batches:
            if len(busy) < processes:
                pipe, done = stack.enter_context(_process(function)), []
            else:
                done = [_result(pipe := busy.popleft())]
            with _noticing_deaths():
                pipe.send(batch)
            busy.append(pipe)
            yield from done
        yield from map(_result, busy)


@contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise RunError("A process that was tokenizing has died. It may have run out of memory.") from error


def _result(pipe: Connection) -> Any:
    with _noticing_deaths():
        made, error = pipe.recv()
    if error:
        raise error
    return made


@contextmanager
def _process(function: Callable[[Given], Made]) -> Iterator[Connection]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with ours:
        with theirs:
            (process := context.Process(target=_serve, args=(function, theirs), daemon=True)).start()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _serve(function: Callable[[Given], Made], pipe: Connection) -> None:
    """The process holds its parent's locks, so it must not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    while True:
        batch = pipe.recv()
        try:
            pipe.send((function(batch), None))
        except Exception as error:
            pipe.send((None, error))
