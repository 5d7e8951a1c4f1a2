"""Loads the built driver.cpp, and then makes the call that in_fake_process() has left in a folder."""

import ctypes
import gc
import importlib
import os
import pickle
import sys
from pathlib import Path

folder, driver = Path(sys.argv[1]), ctypes.CDLL(sys.argv[2])
gc.disable()
importlib.import_module("torch")
driver.install_guard()
function, args = pickle.loads((folder / "call").read_bytes())
gc.freeze()  # Or each trainer's close() would walk all that was imported.
gc.enable()
(folder / "result").write_bytes(pickle.dumps(function(*args)))
sys.stdout.flush()
os._exit(0)  # Tearing torch down takes a second.
