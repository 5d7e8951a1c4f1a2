"""Runs a function on plain loopback, or in a network namespace whose loopback carries 1 Gbit/s in all (as root)."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SHAPING = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms"
CAP_BYTES_PER_S = 1e9 / 8
LINKS = {"loopback": [], "1gbit": ["unshare", "--net", "sh", "-c", f'{SHAPING} && exec "$@"', "capped"]}
# glibc then keeps freed tensors of over 32 MiB too. Otherwise each gets fresh pages, which costs most where experts are
# sharded by channel, and in the peers.
CACHING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def over(link: str, function: str, *args: Any) -> Any:
    """`function` is a full dotted name. It runs in a new process."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "call").write_bytes(pickle.dumps((function, args)))
        subprocess.run([*LINKS[link], sys.executable, "-m", "benchmarks.link", path], check=True)
        return pickle.loads(path.read_bytes())


if __name__ == "__main__":
    function, args = pickle.loads((path := Path(sys.argv[1])).read_bytes())
    module, _, name = function.rpartition(".")
    path.write_bytes(pickle.dumps(getattr(importlib.import_module(module), name)(*args)))
