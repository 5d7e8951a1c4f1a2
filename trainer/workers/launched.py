"""How a process that torchrun or srun has started becomes the lead or an agent. See cluster.py."""

import os
import resource
import signal
import socket
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import takewhile
from pathlib import Path

from trainer.environment import for_workers
from trainer.errors import InputError, RunError, one_line
from trainer.workers.cluster import (
    JOIN_S,
    LEADS_FILES,
    MAX_RANKS,
    Cluster,
    Meeting,
    Placement,
    host_store,
    is_launched,
    join_lead,
)

LOOPBACK = "127.0.0.1"
IN_MEMORY = Path("/dev/shm")  # The ranks of one host share it, even if they have no home folder to write to.


def _read_environment() -> tuple[Placement, int, str, int, bool]:
    """Returns this process's placement, the world's size, the first host's address and port, and if it is alone."""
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
    address = LOOPBACK if hosts == 1 else env.get("MASTER_ADDR")
    if not address:
        listing = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        address = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()[0]
    return placement, size, address, int(env.get("MASTER_PORT", 20000 + (16 * job + step) % 10000)), hosts == 1


@contextmanager
def _leaving_no_empty(folder: Path | None) -> Iterator[None]:
    """Removes the new folders that stay empty. The lead makes `folder` for a key, before the input is checked."""
    new = list(takewhile(lambda path: not os.path.lexists(path), [folder, *folder.parents] if folder else []))
    try:
        yield
    finally:
        with suppress(OSError):
            for path in new:
                path.rmdir()


@contextmanager
def launched(out: Path | None = None) -> Iterator[Cluster | None]:
    """Wraps a command. In an agent it never returns, and exits with the lead's status.

    `out` is a folder that the command writes to. Hosts that share it need no key in their home folders.
    """
    if not is_launched():
        yield None
        return
    try:
        placement, size, address, port, one_host = _read_environment()
    except (KeyError, ValueError, OSError, subprocess.SubprocessError) as error:
        raise InputError(f"The variables of torchrun or Slurm cannot be read: {error!r}.") from error
    if size > MAX_RANKS:
        raise InputError(f"{size} ranks were launched. The limit is {MAX_RANKS:,}.")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if placement.rank == 0 and most_files < (needed := LEADS_FILES * size + 256):
        raise InputError(
            f"For {size} ranks the first process needs {needed} open files, and its hard limit is {most_files}. "
            "Raise `ulimit -Hn` on its host."
        )
    os.environ.update(for_workers(loopback=one_host))
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    agents_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if placement.rank == 0 and agents_store and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        warnings.warn(
            "torchrun may fail when a host joins or leaves, unless TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 is set for it.",
            stacklevel=1,
        )
    folders = [path for path in (out, IN_MEMORY if one_host else None) if path]
    meeting = Meeting(size, LOOPBACK if one_host else address, port, one_host, folders)
    address = address if agents_store else meeting.address  # torchrun's own store is where it says.
    from torch.distributed import DistError, TCPStore

    if placement.rank:  # First: a message that waits unread for long makes this host look lost.
        from trainer.workers import preload, server  # Here, since they import torch.

        preload.preload(preload.PRELOAD)

    try:
        if placement.rank == 0 and not agents_store:
            store = host_store(address, port, one_host)
        else:
            store = TCPStore(address, port, timeout=timedelta(seconds=JOIN_S))
        lead = join_lead(placement, meeting, store) if placement.rank else None
    except (DistError, OSError) as error:
        raise RunError(
            f"Rank {placement.rank} cannot meet the others at {address}, port {port}: {one_line(error)}"
        ) from error
    if lead:
        del store
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The lead decides when to stop.
        server.serve(*lead)
    with _leaving_no_empty(out):
        cluster, status = Cluster(placement, meeting, store), 1
        try:
            yield cluster
            status = 0
        except BaseException as error:
            status = 2 if isinstance(error, InputError) else 130 if isinstance(error, KeyboardInterrupt) else 1
            status = getattr(error, "exit_code", status)  # typer's.
            raise
        finally:
            cluster.dismiss(status)
