"""The supervisor's lines to its workers, which come and go. A worker's number is its place in the launch."""

import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Iterable, KeysView
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from trainer.workers.cluster import Cluster
from trainer.workers.launcher import Launcher
from trainer.workers.messages import End, Fork, Launch, LogStack, Lost, Message, Progress, Readings, Release

TICK_S = 0.1
ANSWER_S = 15.0  # A server may take 10 s to reap a worker.
PATIENT_S = 1800.0  # A worker that has said that it is busy may be silent for so long.


@dataclass(slots=True)
class _Line:
    pid: int
    pipe: Connection
    heard_at: float
    busy: bool


class WorkerGroup:
    def __init__(self, launcher: Launcher, launch: Launch, cluster: Cluster | None) -> None:
        self._launcher, self._cluster, self._lasting = launcher, cluster, launch.task.lasting
        self._servers = launcher.serve(launch)  # This has each worker's server, for as long as that answers.
        self._lines: dict[int, _Line] = {}
        self._epoll, self._workers = select.epoll(), dict[int, int]()  # The second maps descriptors to workers.
        self._lost: list[tuple[int, Message]] = []
        self._now = 0.0  # A clock that stands while this process does, as when a job is suspended.

    @property
    def pids(self) -> dict[int, int]:
        return {worker: line.pid for worker, line in self._lines.items()}

    @property
    def startable(self) -> KeysView[int]:
        return self._servers.keys()

    def runs(self, worker: int) -> bool:
        return worker in self._lines

    def is_remote(self, worker: int) -> bool:
        """Returns whether the worker's server is an agent."""
        return bool(self._cluster and worker in self._cluster.agents)

    def hostname(self, worker: int) -> str:
        return self._cluster.placements[worker].hostname if self._cluster else socket.gethostname()

    def start(self, worker: int) -> None:
        """Starts a worker. If that fails, listen() gives its loss."""
        try:
            (server := self._servers[worker]).send(Fork(worker))
            if self._cluster and self.is_remote(worker):
                pipe = self._cluster.accept_worker(worker, PATIENT_S)
            else:
                pipe, theirs = Pipe()
                with theirs:
                    send_handle(server, theirs.fileno(), 0)
            pid = _answer(server, PATIENT_S)
        except (KeyError, EOFError, OSError):
            self._lost.append((worker, Lost(self._lose_server(worker))))
            return
        with socket.socket(fileno=os.dup(pipe.fileno())) as same:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # A worker may freeze in the middle of a message.
                same.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 30, 0))
        self._lines[worker] = _Line(pid, pipe, self._now, busy=self._lasting)
        self._workers[pipe.fileno()] = worker
        self._epoll.register(pipe, select.EPOLLIN)

    def log_stacks(self, workers: Iterable[int]) -> None:
        """Has these workers log their stacks. Call it before any is ended, which would end the others' waits."""
        for worker in workers:
            try:
                if server := self._servers.get(worker):
                    server.send(LogStack(worker))
                    _answer(server, ANSWER_S)
            except (EOFError, OSError):
                self._lose_server(worker)

    def end(self, worker: int, reason: str | None = None) -> None:
        """Kills a worker, if it still lives. listen() then gives its loss."""
        with self._lines.pop(worker).pipe as pipe:
            self._epoll.unregister(pipe)
            try:
                (server := self._servers[worker]).send(End(worker))
                how = _answer(server, ANSWER_S)
            except (KeyError, EOFError, OSError):
                reason, how = None, self._lose_server(worker)
        self._lost.append((worker, Lost(reason or how)))

    def _lose_server(self, worker: int) -> str:
        server = self._servers.pop(worker, None)
        if not (self._cluster and self.is_remote(worker)):
            self._servers = {other: pipe for other, pipe in self._servers.items() if pipe is not server}
            self._launcher.close()  # The next launch starts another.
            return "is lost: the process that starts the ranks died, or froze"
        self._cluster.agents[worker].close()  # If it was only frozen, it then ends its worker and itself.
        return f"is lost with its host, {self.hostname(worker)}, or with the link to that"

    def close(self) -> None:
        for server in (servers := {server: worker for worker, server in self._servers.items()}):
            with suppress(OSError):
                server.send(Release())
        for server, worker in servers.items():
            try:
                _answer(server, ANSWER_S)
            except (EOFError, OSError):
                self._lose_server(worker)
        while self._lines:
            self._lines.popitem()[1].pipe.close()
        self._epoll.close()

    def tell(self, workers: Iterable[int], message: Message) -> None:
        pickled = pickle.dumps(message)
        for worker in workers:
            try:
                if line := self._lines.get(worker):
                    line.pipe.send_bytes(pickled)
                    line.heard_at = self._now
            except BlockingIOError:
                self.end(worker, "stopped answering")
            except OSError:  # It has died. Its last messages are still to be read.
                pass

    def silent(self, workers: Iterable[int], timeout_s: float) -> list[int]:
        return [
            worker
            for worker in workers
            if (line := self._lines.get(worker))
            and self._now - line.heard_at > max(timeout_s, PATIENT_S if line.busy else 0)
        ]

    def listen(self, wait_s: float = TICK_S) -> list[tuple[int, Message]]:
        """Returns at most one message from each worker. Its cost grows with the messages, and not with the world."""
        start, messages, readings = time.monotonic(), list[tuple[int, Message]](), Readings([], [])
        ready = self._epoll.poll(0 if self._lost else wait_s, len(self._lines) + 1)
        self._now += min(time.monotonic() - start, 2 * TICK_S)
        for worker in sorted(self._workers[descriptor] for descriptor, _ in ready):
            line = self._lines[worker]
            try:
                record = line.pipe.recv_bytes()
            except (EOFError, OSError) as error:
                self.end(worker, "stopped answering" if isinstance(error, BlockingIOError) else "")
                continue
            if not record[0]:
                line.heard_at, line.busy = self._now, False
                readings.workers.append(worker)
                readings.records.append(record)
                continue
            if isinstance(message := pickle.loads(record), Lost):
                self.end(worker, message.what)
                continue
            if not message.from_thread:
                line.heard_at, line.busy = self._now, isinstance(message, Progress) and message.busy
            messages.append((worker, message))
        first = [(readings.workers[0], readings)] if readings.workers else []
        messages, self._lost = [*first, *messages, *self._lost], []
        return messages


def _answer(server: Connection, timeout_s: float) -> Any:
    if not server.poll(timeout_s):
        raise TimeoutError
    return server.recv()
