"""Two hosts on one machine: network namespaces, joined by a capped link. It needs root. The tests use it too."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil


def _run(command: str) -> None:
    subprocess.run(shlex.split(command), check=True, capture_output=True)


def can_make_hosts() -> bool:
    return not subprocess.run(
        "unshare --net sh -c 'ip link add type veth && tc qdisc show'", shell=True, capture_output=True
    ).returncode


class TwoHosts(ExitStack):
    def __init__(self, rate: str) -> None:
        super().__init__()
        self._holders = [
            self.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=-1, stdout=-1)) for _ in "ab"
        ]
        for holder in self._holders:  # Its echo shows that it is in its namespace.
            holder.stdin.write(b"\n")
            holder.stdin.flush()
            holder.stdout.readline()
        _run(f"ip link add link0 netns {self._holders[0].pid} type veth peer link0 netns {self._holders[1].pid}")
        for host in range(2):
            for command in (
                "ip link set lo up",
                f"ip address add {self.address(host)}/24 dev link0",
                "ip link set link0 up",
            ):
                self.run(host, command)
            self.run(host, f"tc qdisc add dev link0 root tbf rate {rate} burst 256kb latency 100ms")

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def inside(self, host: int) -> list[str]:
        return ["nsenter", f"--net=/proc/{self._holders[host].pid}/ns/net"]

    def run(self, host: int, command: str) -> None:
        _run(f"{shlex.join(self.inside(host))} {command}")

    def torchrun(
        self, ranks: Sequence[int], logs: Path, *words: object, meet_at: int = 0, restarts: int = 0
    ) -> list[psutil.Popen]:
        """One command a host. With `restarts`, a world may have one host."""
        started = []
        for host, count in enumerate(ranks):
            if not count:
                continue
            options = {
                "nnodes": "1:2" if restarts else 2,
                "nproc-per-node": count,
                "max-restarts": restarts,
                "rdzv-backend": "c10d",
                "rdzv-endpoint": f"{self.address(meet_at)}:29400",
                "rdzv-conf": f"is_host={int(host == meet_at)},last_call_timeout=8,read_timeout=20",
                "local-addr": self.address(host),
            }
            torchrun = [sys.executable, "-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in options.items())]
            environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "link0"}
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            with (logs / f"host-{host}.log").open("a") as log:
                command = [*self.inside(host), *torchrun, *map(str, words)]
                started.append(psutil.Popen(command, env=environment, stdout=log, stderr=log))
            self.callback(kill_tree, started[-1])
        return started


def kill_tree(top: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [top, *top.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    top.wait()
