"""The supervisor's side of workers that come and go one at a time. A worker's number is its rank in the full world."""

import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from trainer.errors import RunError
from trainer.workers.launcher import SERVER_DIED, Launch, Launcher

TICK_S = 0.1
STOPPED_S = 5.0  # A worker that a signal has stopped for this long is lost.
ANSWER_S = 15.0  # A server may take 10 s to reap a worker.
PATIENT_S = 1800.0  # For a worker that has said that it is busy: loading, compiling, or waiting for the disk.

Message = tuple[int, str, Any]  # The worker, the kind and the value. The kind "lost" is its last, with the reason.


@dataclass
class _Member:
    pid: int
    pipe: Connection
    heard_at: float
    busy: bool = True


@contextmanager
def hire(launcher: Launcher, launch: Launch) -> Iterator["WorkerGroup"]:
    """No worker outlives it."""
    failure = None
    with launcher.serving(replace(launch, stopped_s=STOPPED_S)) as servers:
        crew = WorkerGroup(launcher, servers)
        try:
            yield crew
        except RunError as error:  # The servers are sound, and can be used again.
            failure = error
        crew.close()
    if failure:
        raise failure


class WorkerGroup:
    def __init__(self, launcher: Launcher, servers: dict[int, Connection]) -> None:
        self._cluster, self.hostname, self._end_own_server = launcher.cluster, launcher.hostname, launcher.close
        self._servers = servers  # By worker, while they answer.
        self._members: dict[int, _Member] = {}
        self._lost: list[Message] = []
        self._now = 0.0  # A clock that stands while this process does, as when a job is suspended.

    @property
    def pids(self) -> dict[int, int]:
        return {worker: member.pid for worker, member in self._members.items()}

    @property
    def startable(self) -> set[int]:
        return set(self._servers)

    def start(self, worker: int) -> None:
        """If that fails, listen() gives its loss."""
        try:
            (server := self._servers[worker]).send(("start", worker))
            if self._cluster and worker in self._cluster.agents:
                pid, pipe = _answer(server, PATIENT_S), self._cluster.accept_worker(worker)
            else:
                pipe, theirs = Pipe()
                with theirs:
                    send_handle(server, theirs.fileno(), 0)
                pid = _answer(server, PATIENT_S)
        except (KeyError, EOFError, OSError):
            self._lost.append((worker, "lost", self._lose_server(worker)))
            return
        with socket.socket(fileno=os.dup(pipe.fileno())) as same:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # A worker may freeze in the middle of a message.
                same.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 30, 0))
        self._members[worker] = _Member(pid, pipe, self._now)

    def end(self, worker: int, reason: str | None = None, hung: bool = False) -> None:
        """Kills it, if it still lives. listen() then gives its loss. One that has `hung` first logs its stack."""
        with self._members.pop(worker).pipe:
            try:
                (server := self._servers[worker]).send(("end hung" if hung else "end", worker))
                how = _answer(server, ANSWER_S)
            except (KeyError, EOFError, OSError):
                reason, how = None, self._lose_server(worker)
        self._lost.append((worker, "lost", reason or how))

    def _lose_server(self, worker: int) -> str:
        if server := self._servers.get(worker):
            self._servers = {other: pipe for other, pipe in self._servers.items() if pipe is not server}
        if not (self._cluster and worker in self._cluster.agents):
            self._end_own_server()
            return f"is lost: {SERVER_DIED}, or froze"
        self._cluster.agents[worker].close()  # If it was only frozen, it then ends its worker and itself.
        return f"is lost with its host, {self.hostname(worker)}, or with the link to that"

    def close(self) -> None:
        for server in (servers := set(self._servers.values())):
            with suppress(OSError):
                server.send(None)
        for server in servers:
            try:
                _answer(server, ANSWER_S)
            except (EOFError, OSError):
                self._lose_server(next(worker for worker, pipe in self._servers.items() if pipe is server))
        while self._members:
            self._members.popitem()[1].pipe.close()

    def tell(self, workers: Iterable[int], kind: str, value: Any = None) -> None:
        for worker in self._members.keys() & set(workers):
            try:
                self._members[worker].pipe.send((kind, value))
                self._members[worker].heard_at = self._now
            except BlockingIOError:
                self.end(worker, "stopped answering")
            except OSError:  # It has died. Its last messages are still to be read.
                pass

    def silent(self, workers: Iterable[int], timeout_s: float) -> list[int]:
        return [
            worker
            for worker in workers
            if (member := self._members.get(worker))
            and self._now - member.heard_at > max(timeout_s, PATIENT_S * member.busy)
        ]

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
        messages, self._lost = messages + self._lost, []
        return messages


def _answer(server: Connection, timeout_s: float) -> Any:
    if not server.poll(timeout_s):
        raise TimeoutError
    return server.recv()
