"""The process that forks this host's workers, as the supervisor sees it. server.py is its inside.

Importing torch and transformers takes seconds, so one server process does it once, and forks every worker.
multiprocessing's own forkserver would run the caller's script again in each worker, and outlive the job.
"""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from uuid import uuid4

from trainer.environment import for_workers
from trainer.workers.auth.keys import KEY_BYTES
from trainer.workers.cluster import Cluster
from trainer.workers.messages import Launch

# Our packages come from where this one is, even if the caller's path has a trainer.py or a profiles/ of its own.
BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; import profiles, trainer; del sys.path[0]; "
    "from trainer.workers import server; server.{entry}(sys.argv[1])"
)


def server_command(entry: str, descriptor: int) -> list[str]:
    """Returns the command that calls the function `entry` of server.py with `descriptor`."""
    return [sys.executable, "-c", BOOT.format(entry=entry), str(descriptor), str(Path(__file__).parents[2]), *sys.path]


class Launcher(AbstractContextManager["Launcher"]):
    def __init__(self, cluster: Cluster | None = None) -> None:
        self._cluster = cluster
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        environment = for_workers(loopback=not self._cluster) | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # In a session of its own: Ctrl-C reaches only the supervisor, and one signal ends the server and its ranks.
        self._server = subprocess.Popen(
            server_command("main", theirs.fileno()),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        theirs.close()

    def serve(self, launch: Launch) -> dict[int, Connection]:
        """Hands a launch to the servers, and returns each worker's server."""
        if self._pipe.closed or self._server.poll() is not None:
            self.close()
            self._start()
        launch = replace(launch, task=launch.task.sealed())
        servers, parts = dict.fromkeys(range(launch.world_size), self._pipe), {self._pipe: launch}
        if cluster := self._cluster:
            store = cluster.address, cluster.store.port, uuid4().hex
            placed = dict(enumerate(cluster.placements[: launch.world_size]))
            servers = {worker: cluster.agents.get(worker, self._pipe) for worker in placed}
            parts = {servers[worker]: replace(launch, placement=own, store=store) for worker, own in placed.items()}
        key = cluster.key if cluster else secrets.token_bytes(KEY_BYTES)
        parts[self._pipe] = replace(parts[self._pipe], key=key)
        for pipe, part in parts.items():
            with suppress(OSError):  # A server that is gone shows at its answer.
                pipe.send((os.getcwd(), sys.path))  # The launch's imports need these.
                pipe.send(part)
        return servers

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        with suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGTERM)  # For a server that is too busy importing to see the pipe.
            with suppress(subprocess.TimeoutExpired):
                self._server.wait(10)
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()

    def __exit__(self, *error: object) -> None:
        self.close()
