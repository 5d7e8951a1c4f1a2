"""A command that torchrun or srun has started once for each rank. See docs/reference/clusters.md.

The first process is the *lead*, which does all that the command does on one machine. Each of the others is an *agent*:
it connects to the lead, and is the server that forks its own rank's workers.
"""

import json
import os
import secrets
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from trainer.errors import RunError

MAX_RANKS = 16_384
LEADS_FILES = 4  # For each rank: the lines to its agent and its worker, and its connections to two stores.
JOIN_S = 900  # Hosts may start minutes apart.
HOST_TIMEOUT_S = 15  # A host whose kernel has not answered for this long is lost.
KEY = "tp-autotune/lead"


@dataclass(frozen=True)
class Placement:
    """Where one launched process is."""

    rank: int
    host: int
    local_rank: int
    hostname: str
    threads: int
    bound: bool  # Whether the launcher may have shown it its own GPU alone.


@dataclass(frozen=True)
class Endpoint:
    """Where the lead takes connections."""

    address: str
    port: int
    token: str

    def connect(self, greeting: dict[str, Any]) -> Connection:
        pipe = _connection(socket.create_connection((self.address, self.port), HOST_TIMEOUT_S))
        pipe.send_bytes(json.dumps({**greeting, "token": self.token}).encode())
        return pipe


def _connection(plain: socket.socket) -> Connection:
    """The kernel keeps it alive, so that a process that is only busy does not look lost."""
    plain.settimeout(None)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1}
    for option, value in (options | {socket.TCP_USER_TIMEOUT: 1000 * HOST_TIMEOUT_S}).items():
        plain.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(plain.detach())


def _listener(address: str, port: int, one_host: bool) -> socket.socket:
    family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
    both = family == socket.AF_INET6 and not one_host  # Another host may resolve the same name to IPv4.
    return socket.create_server(
        (address if one_host else "", port), family=family, backlog=MAX_RANKS, dualstack_ipv6=both
    )


def host_store(address: str, port: int, one_host: bool) -> Any:
    """Left to itself, a TCPStore listens on every interface."""
    from torch.distributed import TCPStore

    listener = _listener(address, port, one_host)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Cluster:
    """The lead's side. A worker's number is its place in `placements`, which keeps each host's together."""

    def __init__(self, placement: Placement, size: int, address: str, one_host: bool, launchers_store: Any) -> None:
        self.store, self.address = host_store(address, 0, one_host), address
        self._workers_listener = _listener(address, 0, one_host)
        self.endpoint = Endpoint(address, self._workers_listener.getsockname()[1], secrets.token_hex(16))
        pipes: dict[Placement, Connection] = {}
        with _listener(address, 0, one_host) as entrance:  # It closes, so that a later attempt's agents stay out.
            launchers_store.set(KEY, json.dumps([address, entrance.getsockname()[1], self.endpoint.token]))
            deadline = time.monotonic() + JOIN_S
            while len(pipes) < size - 1:
                if not (joined := self._accept(entrance, deadline)):
                    absent = sorted(set(range(1, size)) - {other.rank for other in pipes})
                    raise RunError(f"The ranks {absent!s:.80} did not reach {address} within {JOIN_S} s.")
                pipes[Placement(**joined[1])] = joined[0]
                joined[0].send(self.endpoint)
        self.placements = sorted(
            [placement, *pipes], key=lambda other: (other.host != placement.host, other.host, other.rank)
        )
        self.agents = {worker: pipes[other] for worker, other in enumerate(self.placements) if worker}
        self.hosts = tuple(Counter(other.host for other in self.placements).values())

    def _accept(self, listener: socket.socket, deadline: float) -> tuple[Connection, dict[str, Any]] | None:
        """Whatever lacks the token, such as a port scan, is passed over."""
        while (left_s := deadline - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with suppress(OSError, EOFError, ValueError, TypeError, AttributeError):
                pipe = _connection(listener.accept()[0])
                greeting = json.loads(pipe.recv_bytes(4096)) if pipe.poll(5) else {}
                if greeting.pop("token", None) == self.endpoint.token:
                    return pipe, greeting
        return None

    def accept_worker(self, worker: int) -> Connection:
        while joined := self._accept(self._workers_listener, time.monotonic() + HOST_TIMEOUT_S):
            if joined[1] == {"worker": worker}:
                return joined[0]
        raise TimeoutError

    def dismiss(self, status: int) -> None:
        for pipe in self.agents.values():
            with suppress(OSError), pipe:
                pipe.send(status)


def is_launched() -> bool:
    tasks = 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # A shell is alone.
    return "TORCHELASTIC_RUN_ID" in os.environ or tasks > 1
