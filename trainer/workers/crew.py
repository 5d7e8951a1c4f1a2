"""The supervisor's side of workers that come and go one at a time. A worker's number is its device's."""

import os
import signal
import socket
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from trainer.workers.launcher import how_it_ended

TICK_S = 0.1
STOPPED_S = 5.0  # A worker that a signal has stopped for this long is lost.
PATIENT_S = 1800.0  # For a worker that has said that it is busy: loading, compiling, or waiting for the disk.

Message = tuple[int, str, Any]  # The worker, the kind and the value. The kind "lost" is its last, with the reason.


@dataclass
class _Member:
    pid: int
    pipe: Connection
    heard_at: float
    ran_at: float
    busy: bool = True


class Crew:
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._members: dict[int, _Member] = {}
        self._lost: list[Message] = []
        self._now = self._checked_at = 0.0  # A clock that stands while this process does, as when a job is suspended.

    @property
    def pids(self) -> dict[int, int]:
        return {worker: member.pid for worker, member in self._members.items()}

    def start(self, worker: int) -> None:
        ours, theirs = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # A worker may freeze in the middle of a message.
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 30, 0))
        with theirs:
            self._server.send(("start", worker))
            send_handle(self._server, theirs.fileno(), 0)
        self._members[worker] = _Member(self._server.recv(), Connection(ours.detach()), self._now, self._now)

    def end(self, worker: int, reason: str | None = None) -> None:
        """Kills it, if it still lives. listen() then gives its loss."""
        self._members.pop(worker).pipe.close()
        self._server.send(("end", worker))
        code = self._server.recv()
        self._lost.append((worker, "lost", reason or ("stopped answering" if code is None else how_it_ended(code))))

    def close(self) -> None:
        self._server.send(None)
        self._server.recv()
        while self._members:
            self._members.popitem()[1].pipe.close()

    def tell(self, workers: Iterable[int], kind: str, value: Any = None) -> None:
        for worker in self._members.keys() & set(workers):
            try:
                self._members[worker].pipe.send((kind, value))
                self._members[worker].heard_at = self._now
            except ConnectionError:  # It has died. Its last messages are still to be read.
                pass
            except BlockingIOError:
                self.end(worker, "stopped answering")

    def silent(self, workers: Iterable[int], timeout_s: float) -> list[int]:
        return [
            worker
            for worker in workers
            if (member := self._members.get(worker))
            and self._now - member.heard_at > max(timeout_s, PATIENT_S * member.busy)
        ]

    def log_stack(self, worker: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._members[worker].pid, signal.SIGUSR1)
        time.sleep(0.05)

    def listen(self) -> list[Message]:
        """Waits a tick at most."""
        start, messages = time.monotonic(), []
        ready = wait([member.pipe for member in self._members.values()], 0 if self._lost else TICK_S)
        self._now += min(time.monotonic() - start, 2 * TICK_S)
        for worker, member in list(self._members.items()):
            if member.pipe not in ready:
                continue
            try:
                kind, value = member.pipe.recv()
            except (EOFError, OSError) as error:
                kind, value = "lost", "stopped answering" if isinstance(error, BlockingIOError) else None
            if kind == "lost":
                self.end(worker, value)
            elif kind in ("fenced", "saved"):  # From its other threads, which say nothing of the main one.
                messages.append((worker, kind, value))
            else:
                member.heard_at, member.busy = self._now, kind == "busy"
                messages.append((worker, kind, value))
        if self._now - self._checked_at >= TICK_S:
            self._checked_at = self._now
            self._end_the_stopped()
        messages, self._lost = messages + self._lost, []
        return messages

    def _end_the_stopped(self) -> None:
        for worker, member in list(self._members.items()):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(member.pid).status() != psutil.STATUS_STOPPED:
                    member.ran_at = self._now
                elif self._now - member.ran_at > STOPPED_S:
                    self.end(worker, f"hung: a signal had stopped it for {STOPPED_S:g} s")
