"""The proof as a process of its own, for models/tiers.py. It reads pickled arguments, and prints JSON."""

import pickle
import sys
import tempfile
from pathlib import Path

import torch

from trainer.verify.proof import prove
from trainer.workers.supervisor import Supervisor

torch.set_num_threads(1)  # Its ranks need the cores.
with Supervisor() as supervisor, tempfile.TemporaryDirectory() as scratch:
    model_class, config, *given = pickle.load(sys.stdin.buffer)
    supervisor.preload = [model_class.__module__, prove.__module__]
    proof = prove(model_class, config, supervisor, Path(scratch, "ranks.log"), *given)
    print(f"\n{proof.model_dump_json()}")
