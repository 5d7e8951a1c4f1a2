"""The host's time for a layer, on the null GPU.

.venv-cuda/bin/python -m tests.null_gpu -m benchmarks.cuda.host [CASE...]

No kernel runs there, so a step's processor time is all the host's. A layer's share is the difference between a deep and
a shallow model. Stock transformers and the trainer take turns, and each counts with its fastest.
"""

import json
import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autotune.cost.host import STOCK_LAYER_S, TERMS
from benchmarks.report import MODELS, Figures, report
from tests.null_gpu.device import LAUNCHES, counts, null_gpu
from trainer import Plan, Trainer
from trainer.environment import RECOVERY

DEPTHS, SEQ_LEN, TURNS = (2, 8), 4096, 150


def config_of(out: Path, model: str, layers: int) -> Path:
    """A small vocabulary leaves room for all four models. It has no part in a layer's time."""
    fields = json.loads((MODELS / f"{model}.json").read_text()) | {"num_hidden_layers": layers, "vocab_size": 1024}
    (path := out / f"{model}-{layers}.json").write_text(json.dumps(fields))
    return path


def stock_passes(config: Path) -> Callable[[], None]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=torch.bfloat16)
    ids = torch.zeros(1, SEQ_LEN, dtype=torch.long, device="cuda")

    def passes() -> None:
        model.model(ids, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    return passes


def our_passes(trainer: Trainer, rows: int, packed: bool) -> Callable[[], Any]:
    """All of a step but the optimizer's update, which the stock model does not make either."""
    batch, rng = {"input_ids": torch.zeros(rows, SEQ_LEN, dtype=torch.long)}, random.Random(0)
    if packed:
        batch["position_ids"] = torch.stack([torch.arange(SEQ_LEN) % rng.randint(50, 1500) for _ in range(rows)])
    return partial(trainer._engine.forward_backward, trainer._read(batch)[0], lambda: [False, False])


def by_layer(passes: list[Callable[[], Any]]) -> list[tuple[float, float]]:
    """For each pair of a shallow and a deep model: the time in seconds, and the launches."""
    times_s: list[list[float]] = [[] for _ in passes]
    launches = []
    for _ in range(TURNS):
        launches.clear()
        for run, own_s in zip(passes, times_s, strict=True):
            before, start_s = counts(), time.process_time()
            run()
            own_s.append(time.process_time() - start_s)
            launches.append(sum(count for kind, count in (counts() - before).items() if kind in LAUNCHES))
    found = torch.tensor([list(map(min, times_s)), launches]).T
    return ((found[1::2] - found[::2]) / (DEPTHS[1] - DEPTHS[0])).tolist()


def measure(
    out: Path, ranks: int = 8, packed: bool = False, model: str = "llama-8b", **fields: Any
) -> tuple[float, float, float]:
    """A layer's time in stock Llama 8B, and its time and launches on a rank in the middle of our group."""
    plan = Plan(world_size=ranks, **fields)
    with null_gpu(ranks // 2, ranks), ExitStack() as stack:
        trainers = [stack.enter_context(Trainer(config_of(out, model, depth), plan)) for depth in DEPTHS]
        ours = [our_passes(trainer, 1 if "default" in fields else ranks, packed) for trainer in trainers]
        (stock_s, _), (own_s, launches) = by_layer(
            [*(stock_passes(config_of(out, "llama-8b", n)) for n in DEPTHS), *ours]
        )
    torch.compiler.reset()
    return stock_s, own_s, launches


def layer(name: str, out: Path) -> Figures:
    (stock_s, own_s, launches), most = measure(out, **CASES[name]), TARGETS.get(name)
    yield "stock, ms", stock_s * 1e3, "", True
    yield "ours, ms", own_s * 1e3, "", True
    yield "launches", launches, "", True
    yield "ours over stock", own_s / stock_s, f"{most} at most" * bool(most), not most or own_s <= most * stock_s


def terms(out: Path) -> Figures:
    """The table of autotune/cost/host.py, scaled to the host that it assumes."""

    @cache
    def measured(name: str | None) -> np.ndarray:
        stock_s, own_s, launches = measure(out, **CASES[name]) if name else (1, 0, 0)
        return np.array([own_s / stock_s * STOCK_LAYER_S, launches])

    for term, (more, less, count) in DIFFERENCES.items():
        time_s, launches = (measured(more) - measured(less)) / count + (measured("tp1") / 2 if term == "experts" else 0)
        known = TERMS[term]
        near = abs(time_s - known.time_s) <= max(0.25 * known.time_s, 0.05 * STOCK_LAYER_S)
        yield f"{term}, µs", time_s * 1e6, f"{known.time_s * 1e6:.0f} ± 25%", near
        yield f"{term}, launches", launches, f"{known.launches} ± 2", abs(launches - known.launches) <= 2


TARGETS = {"tp1": 1.25, "tp8": 2.0, "chunks": 3.5, "zero3": 2.2}
CASES: dict[str, dict[str, Any]] = {
    "tp1": {"ranks": 1},
    "tp8": {"default": {"tp": 8}},
    "chunks": {"default": {"tp": 8, "chunks": 4}},
    "zero3": {"zero": 3},
    "packed": {"default": {"tp": 8}, "packed": True},
    "light": {"default": {"tp": 8, "recompute": "light"}},
    "recompute": {"default": {"tp": 8, "recompute": True}},
    "lora": {"ranks": 1, "lora": {"rank": 16}},
    "replicas": {},
    "cp": {"blocks": {"*.attn": {"cp": 8}}},
    "experts": {"ranks": 1, "model": "small-moe"},
    "expert-replicas": {"model": "small-moe"},
    "all-to-all": {"model": "small-moe", "blocks": {"*.mlp": {"ep": 8, "exchange": "all_to_all"}}},
}
# For each term: a case that has it, one that does not, and how many times a layer has it.
DIFFERENCES = {
    "dense": ("tp1", None, 2),
    "experts": ("experts", "tp1", 1),
    "gather": ("tp8", "tp1", 2),
    "cp": ("cp", "replicas", 1),
    "ep_all_to_all": ("all-to-all", "expert-replicas", 1),
    "chunk": ("chunks", "tp8", 6),
    "light": ("light", "tp8", 2),
    "recompute": ("recompute", "tp8", 2),
    "zero": ("zero3", "replicas", 2),
    "lora": ("lora", "tp1", 2),
}

if __name__ == "__main__":
    os.environ.update(RECOVERY)  # As in `autotune train`, where a collective takes the host longest.
    report({name: partial(layer, name) for name in CASES} | {"terms": terms})
