"""Runs the CUDA and NCCL branch with no GPU, and counts what it would do. See docs/gpu.md.

torch has to be told of the device before it is imported, so the work runs in a process of its own.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def _driver():
    """A folder with driver.so, built once for all calls."""
    folder, torch_home = tempfile.TemporaryDirectory(), Path(find_spec("torch").origin).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_home}/include", f"-L{torch_home}/lib"]
    libraries = [f"-Wl,-rpath,{torch_home}/lib", "-lc10", "-ltorch_cpu"]
    source = Path(__file__).with_name("driver.cpp")
    subprocess.run(["g++", *flags, source, *libraries, "-o", f"{folder.name}/driver.so"], check=True)
    return folder


def in_fake_process(function, *args):
    """function(*args), in a process in which tests.fake_cuda.device.fake_gpu() works."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "call").write_bytes(pickle.dumps((function, args)))
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        subprocess.run(
            [sys.executable, "-m", __name__, scratch, f"{_driver().name}/driver.so"], check=True, env=environment
        )
        return pickle.loads((Path(scratch) / "result").read_bytes())
