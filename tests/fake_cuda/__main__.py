"""Builds and loads driver.cpp, and then makes the call that in_fake_process() has left in a folder."""

import ctypes
import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

folder, torch_home = Path(sys.argv[1]), Path(importlib.util.find_spec("torch").origin).parent
flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_home}/include", f"-L{torch_home}/lib"]
libraries = [f"-Wl,-rpath,{torch_home}/lib", "-lc10", "-ltorch_cpu"]
subprocess.run(
    ["g++", *flags, Path(__file__).with_name("driver.cpp"), *libraries, "-o", folder / "driver.so"], check=True
)
driver = ctypes.CDLL(folder / "driver.so")
importlib.import_module("torch")
driver.install_guard()

function, args = pickle.loads((folder / "call").read_bytes())
(folder / "result").write_bytes(pickle.dumps(function(*args)))
