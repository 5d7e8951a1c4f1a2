"""A command that torchrun or srun has started once for each rank. See docs/clusters.md.

The first process is the *lead*, which does all that the command does on one machine. Each of the others is an *agent*:
it connects to the lead, and is the server that forks its own rank's workers.
"""

import json
import os
import resource
import secrets
import signal
import socket
import subprocess
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from trainer.environment import for_workers
from trainer.errors import InputError, RunError, one_line

MAX_RANKS = 512  # The lead has three connections for each.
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


def _host_store(address: str, port: int, one_host: bool) -> Any:
    """Left to itself, a TCPStore listens on every interface."""
    from torch.distributed import TCPStore

    listener = _listener(address, port, one_host)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Cluster:
    """The lead's side. A worker's number is its place in `placements`, which keeps each host's together."""

    def __init__(self, placement: Placement, size: int, address: str, one_host: bool, launchers_store: Any) -> None:
        self.store, self.address = _host_store(address, 0, one_host), address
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


current: Cluster | None = None


def is_launched() -> bool:
    tasks = 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # A shell is alone.
    return "TORCHELASTIC_RUN_ID" in os.environ or tasks > 1


def _read_environment() -> tuple[Placement, int, str, int, bool]:
    """This process's placement, the number of ranks, the first host's address and port, and whether it is alone."""
    env, cores, hostname = os.environ, len(os.sched_getaffinity(0)), socket.gethostname()
    if "TORCHELASTIC_RUN_ID" in env:
        rank, host, local_rank, size, here = (
            int(env[name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        )
        placement = Placement(rank, host, local_rank, hostname, max(cores // here, 1), bound=False)
        return placement, size, env["MASTER_ADDR"], int(env["MASTER_PORT"]), here == size
    rank, host, local_rank, size, hosts, job, step = (
        int(env[f"SLURM_{name}"])
        for name in ("PROCID", "NODEID", "LOCALID", "STEP_NUM_TASKS", "STEP_NUM_NODES", "JOB_ID", "STEP_ID")
    )
    placement = Placement(rank, host, local_rank, hostname, int(env.get("SLURM_CPUS_PER_TASK", 1)), bound=True)
    address = "127.0.0.1" if hosts == 1 else env.get("MASTER_ADDR")
    if not address:
        listing = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        address = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()[0]
    return placement, size, address, int(env.get("MASTER_PORT", 20000 + (16 * job + step) % 10000)), hosts == 1


def _find_lead(store: Any, placement: Placement) -> tuple[Connection, Endpoint]:
    """The store may still name the lead of an attempt that has ended."""
    deadline = time.monotonic() + JOIN_S
    while True:
        endpoint = Endpoint(*json.loads(store.get(KEY)))
        try:
            pipe = endpoint.connect(asdict(placement))
            return pipe, pipe.recv()
        except (OSError, EOFError) as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {placement.rank} cannot reach {endpoint.address}, port {endpoint.port}: {error}"
                ) from error
            time.sleep(0.2)


@contextmanager
def launched() -> Iterator[None]:
    """Around a command. In an agent it never returns, and exits with the lead's status."""
    global current
    if not is_launched():
        yield
        return
    try:
        placement, size, address, port, one_host = _read_environment()
    except (KeyError, ValueError, OSError, subprocess.SubprocessError) as error:
        raise InputError(f"The variables of torchrun or Slurm cannot be read: {error!r}.") from error
    if size > MAX_RANKS:
        raise InputError(f"{size} ranks were launched. The limit is {MAX_RANKS}.")
    os.environ.update(for_workers())
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") * one_host:
        os.environ.setdefault(name, "lo")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    agents_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if placement.rank == 0 and agents_store and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        warnings.warn(
            "torchrun may fail when a host joins or leaves, unless TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 is set for it.",
            stacklevel=1,
        )
    from torch.distributed import DistError, TCPStore

    if placement.rank:  # First: a message that waits unread for long makes this host look lost.
        from trainer.workers import server

        server.preload(server.PRELOAD)

    try:
        if placement.rank == 0 and not agents_store:
            store = _host_store(address, port, one_host)
        else:
            store = TCPStore(address, port, timeout=timedelta(seconds=JOIN_S))
        lead = _find_lead(store, placement) if placement.rank else None
    except (DistError, OSError) as error:
        raise RunError(
            f"Rank {placement.rank} cannot meet the others at {address}, port {port}: {one_line(error)}"
        ) from error
    if lead:
        del store
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The lead decides when to stop.
        server.serve(*lead)
    current, status = Cluster(placement, size, "127.0.0.1" if one_host else address, one_host, store), 1
    try:
        yield
        status = 0
    except BaseException as error:
        status = 2 if isinstance(error, InputError) else 130 if isinstance(error, KeyboardInterrupt) else 1
        status = getattr(error, "exit_code", status)  # typer's.
        raise
    finally:
        current.dismiss(status)
        current = None
