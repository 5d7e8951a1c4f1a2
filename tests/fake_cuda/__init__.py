"""Runs the CUDA and NCCL branch with no GPU, and counts what it would do. See docs/gpu.md.

torch has to be told of the device before it is imported, so the work runs in a process of its own.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def in_fake_process(function, *args):
    """function(*args), in a process in which tests.fake_cuda.device.fake_gpu() works."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "call").write_bytes(pickle.dumps((function, args)))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, "-m", __name__, scratch], check=True, env=environment)
        return pickle.loads((Path(scratch) / "result").read_bytes())
