"""What the tests on the null GPU share."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.null_gpu.device import recording
from tests.tiny import SPECIAL, random_batch, write_config
from tests.todays import write_todays

MODELS = Path(__file__).parents[2] / "benchmarks/models"
GIB = 2**30


def worker_of(rank, world_size):
    return SimpleNamespace(rank=rank, world_size=world_size, device=torch.device("cuda", 0), report=lambda *_: None)


def tiny_config(folder, case, **changes):
    """Its heads are wide enough for flex attention."""
    sizes = {"hidden_size": 48 if case == "phi3" else 96, "max_position_embeddings": 4096}
    sizes |= {} if case in ("gpt2", "gpt_neox", "phi3") or case.startswith("deepseek") else {"head_dim": 16}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3} if case in ("llama", "olmo2") else {}
    return (write_config if case in SPECIAL else write_todays)(folder / f"{case}.json", case, **sizes | changes)


def full_size_config(folder, model, **changes):
    fields = json.loads((MODELS / f"{model}.json").read_text())
    (path := folder / f"{model}.json").write_text(json.dumps(fields | changes))
    return path


def packed_batch(rng: random.Random, rows, seq_len):
    """Any share of it may be prompts."""
    batch, sizes = random_batch(rng, rows, seq_len), [rng.randint(3, seq_len) for _ in range(rows)]
    batch["labels"][:, 2 : int(rng.choice([0, 0.5, 0.9]) * seq_len)] = -100
    return batch | {"position_ids": torch.stack([torch.arange(seq_len) % size for size in sizes])}


def calls_of_a_step(trainer, batch):
    trainer.step(batch)  # The first makes the optimizer's state, and the graphs.
    with recording() as calls:
        trainer.step(batch)
    return calls


def assert_one_wait(calls):
    waits = calls.waits
    assert waits.total() == 1 and next(iter(waits)).startswith("engine.py"), f"the host waits at {dict(waits)}"
