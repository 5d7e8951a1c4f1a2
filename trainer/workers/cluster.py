"""A command that torchrun or srun has started once for each rank. See docs/clusters.md.

The first process is the *lead*, which does all that the command does on one machine. Each of the others is an *agent*:
it connects to the lead, and is the server that forks its own rank's workers.

Anyone on the network can read and write torch's store. So it holds no secret, and only hints at the lead's port.
"""

import json
import math
import os
import re
import secrets
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trainer.errors import InputError, RunError
from trainer.workers.auth.handshake import HOST_TIMEOUT_S, Denied, Entrance, connect
from trainer.workers.auth.keys import KEY_BYTES, TICKET, Keyring, find_keys, how_to_share, offer_keys
from trainer.workers.auth.signed import SignedConnection, sign

MAX_RANKS = 16_384
LEADS_FILES = 4  # The lead has so many open for each rank: the lines to its agent and its worker, and two to stores.
JOIN_S = 900  # Hosts may start minutes apart.
KEY_S = 10.0  # For how long an agent that is turned away looks for a key, since shared storage may lag.
LATE_S = 60.0  # For how long the lead then waits for the ranks that it has not heard from, to tell them too.
RETRY_S = 0.2
HINT = "tp-autotune/lead"  # The launcher's store has the lead's port under this key.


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
class Meeting:
    """What every process of a job knows from its own launcher and command, and so can trust."""

    size: int
    address: str  # The lead's address.
    port: int  # The launcher's store listens here, so no other job on the lead's host has this port.
    one_host: bool
    folders: Sequence[Path] = ()  # Where the lead leaves keys, besides the home folder.

    def keys(self, ring: Keyring) -> list[bytes]:
        """Returns keys for this job alone, so that a rank cannot be led into another job of the same user."""
        return [sign(key, b"job", str(self.port).encode()) for key in ring.keys]


@dataclass(frozen=True)
class Endpoint:
    """Where the lead takes its workers' connections."""

    address: str
    port: int
    key: bytes = field(repr=False)  # The same on all ranks, and new for each start. No file holds it.

    def connect(self, worker: int) -> Connection:
        return connect(self.address, self.port, self.key, worker)


def _listener(address: str, port: int, one_host: bool) -> socket.socket:
    family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
    both = family == socket.AF_INET6 and not one_host  # Another host may resolve the same name to IPv4.
    return socket.create_server(
        (address if one_host else "", port), family=family, backlog=MAX_RANKS, dualstack_ipv6=both
    )


def host_store(address: str, port: int, one_host: bool) -> Any:
    """Starts a TCPStore on a socket of ours. Left to itself, it would listen on every interface."""
    from torch.distributed import TCPStore

    listener = _listener(address, port, one_host)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Cluster:
    """The job as its lead sees it. A worker's number is its place in `placements`, which is ordered by host."""

    def __init__(self, placement: Placement, meeting: Meeting, launchers_store: Any) -> None:
        self.address, self.key = meeting.address, secrets.token_bytes(KEY_BYTES)
        self.store = host_store(self.address, 0, meeting.one_host)
        self._workers_listener = _listener(self.address, 0, meeting.one_host)
        pipes = _admit_agents(meeting, launchers_store)
        for pipe in pipes.values():
            with suppress(OSError):  # An agent that is gone shows at its first answer.
                pipe.send(Endpoint(self.address, self._workers_listener.getsockname()[1], pipe.mask(self.key)))
        self.placements = sorted(
            [placement, *pipes], key=lambda other: (other.host != placement.host, other.host, other.rank)
        )
        self.agents: dict[int, Connection] = {
            worker: pipes[other] for worker, other in enumerate(self.placements) if worker
        }
        self.hosts = tuple(Counter(other.host for other in self.placements).values())

    def accept_worker(self, worker: int, timeout_s: float) -> Connection:
        """Returns the line to a worker that has just been forked, or raises EOFError if its agent is lost."""
        deadline = time.monotonic() + timeout_s
        with Entrance(self._workers_listener, [self.key]) as entrance:
            entrance.watch(self.agents[worker])
            while arrival := entrance.wait(deadline):
                if arrival.pipe and arrival.number == worker:
                    return arrival.pipe
        raise TimeoutError

    def dismiss(self, status: int) -> None:
        for pipe in self.agents.values():
            with suppress(OSError), pipe:
                pipe.send(status)


def _admit_agents(meeting: Meeting, store: Any) -> dict[Placement, SignedConnection]:
    """Returns a pipe to each agent. If some are missing, it tells the others why before it raises."""
    joined: dict[int, tuple[Placement, SignedConnection]] = {}
    denied: dict[int, float] = {}  # The ranks that have come with no key so far, and when each first came.
    ranks, deadline = range(1, meeting.size), time.monotonic() + JOIN_S
    with (
        offer_keys(meeting.folders) as (ring, ticket),
        _listener(meeting.address, 0, meeting.one_host) as listener,  # It closes, so a later attempt's agents stay out.
        Entrance(listener, meeting.keys(ring), len(ranks)) as entrance,
    ):
        store.set(HINT, f"{listener.getsockname()[1]} {ticket}")
        while len(joined) < len(ranks):
            patience_s = KEY_S if len(joined) + len(denied) == len(ranks) else LATE_S
            last_denial = next(reversed(denied.values()), math.inf)
            if not (arrival := entrance.wait(min(deadline, last_denial + patience_s))):
                break
            if arrival.pipe and arrival.number in ranks:
                joined[arrival.number] = Placement(**json.loads(arrival.note)), arrival.pipe
                denied.pop(arrival.number, None)
            elif arrival.number in ranks and arrival.number not in joined:
                denied.setdefault(arrival.number, time.monotonic())
    if not (absent := [rank for rank in ranks if rank not in joined]):
        return dict(joined.values())
    error: Exception = RunError(f"The ranks {absent!s:.80} did not reach {meeting.address} within {JOIN_S} s.")
    if denied:
        error = _no_common_key(sorted(denied), meeting, ring)
    for _, pipe in joined.values():
        with suppress(OSError), pipe:
            pipe.send(error)
    raise error


def _no_common_key(ranks: list[int], meeting: Meeting, ring: Keyring) -> InputError:
    return InputError(
        f"The ranks {ranks!s:.80} have no key in common with the first host, {meeting.address}, so they cannot prove "
        f"that they belong to its job. {how_to_share(ring.faults)}"
    )


def join_lead(placement: Placement, meeting: Meeting, store: Any) -> tuple[Connection, Endpoint]:
    """Connects an agent to the lead, and returns once every rank has joined."""
    pipe = _reach_lead(placement, meeting, store)
    try:
        answer = pipe.recv()
    except (EOFError, OSError) as error:
        raise RunError(f"Rank {placement.rank} has lost the first, at {meeting.address}: {error!r}") from error
    if isinstance(answer, Exception):
        raise answer
    return pipe, replace(answer, key=pipe.mask(answer.key))


def _reach_lead(placement: Placement, meeting: Meeting, store: Any) -> SignedConnection:
    """Keeps trying to connect, since the store may still name the lead of an attempt that has ended."""
    from torch.distributed import DistError

    deadline, ring, denied_at = time.monotonic() + JOIN_S, Keyring(), math.inf
    while True:
        try:
            if not (hint := re.fullmatch(rf"(\d{{1,5}}) ({TICKET})".encode(), store.get(HINT))):
                raise ConnectionError("the launcher's store does not name the lead's port")
            ring = find_keys(meeting.folders, hint[2].decode())
            return _try_keys(placement, meeting, int(hint[1]), ring)
        except (OSError, DistError) as error:
            now, is_gone = time.monotonic(), isinstance(error, ConnectionRefusedError | DistError)
            denied_at = min(denied_at, now) if isinstance(error, Denied) else denied_at
            if now >= denied_at + (0 if is_gone else KEY_S):  # Once the lead has given up, so does this.
                raise _no_common_key([placement.rank], meeting, ring) from None
            if now > deadline or isinstance(error, DistError):
                raise
        time.sleep(RETRY_S)


def _try_keys(placement: Placement, meeting: Meeting, port: int, ring: Keyring) -> SignedConnection:
    """Connects with each key in turn. With none it still greets the lead, which can then say what is wrong."""
    note = json.dumps(asdict(placement)).encode()
    for key in meeting.keys(ring) or [secrets.token_bytes(KEY_BYTES)]:
        with suppress(Denied):
            return connect(meeting.address, port, key, placement.rank, note, HOST_TIMEOUT_S)
    raise Denied


def is_launched() -> bool:
    tasks = 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # A shell is alone.
    return "TORCHELASTIC_RUN_ID" in os.environ or tasks > 1
