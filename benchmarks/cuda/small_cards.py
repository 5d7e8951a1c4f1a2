"""Large jobs on cards of 24 GB: .venv-cuda/bin/python -m tests.null_gpu -m benchmarks.cuda.small_cards [CASE...]

Each runs at its full depth on the null GPU, under the plan that `autotune plan` finds. The start weights are not
loaded, and no update is made, so offloaded state is never touched and takes no RAM.
"""

import subprocess
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from tests.cuda.steps import GIB
from tests.cuda.test_small_cards import reserved_bytes
from tests.null_gpu.device import in_process
from trainer import Plan, load_plan
from trainer.engine.engine import Engine
from trainer.models.finding import find_model

LIMIT_GIB = 22
JOBS = {
    "70b-nf4": ("llama-70b", "--hardware 2xrtx4090 --lora-rank 16 --quantize nf4"),
    "gpt-oss": ("gpt-oss-20b", "--hardware 1xrtx4090 --lora-rank 16"),
    "8b-full": ("llama-8b", "--hardware 2xrtx4090"),
}


def _reserved(plan: Plan, rank: int) -> int:
    source = find_model(plan.model, lora=plan.lora, quantize=plan.quantize)
    with patch.object(Engine, "load_start_weights"):
        return reserved_bytes(source, plan, rank)


def fit(model: str, options: str, out: Path) -> Figures:
    words = ["--model", MODELS / f"{model}.json", *options.split(), "--seq-len", "2048", "--out", out / "plan.json"]
    subprocess.run([*AUTOTUNE, "plan", *words, "--memory-limit", f"{LIMIT_GIB}GiB"], check=True)
    plan = load_plan(out / "plan.json")
    for rank, predicted in enumerate(plan.predicted.peak_memory_bytes_by_rank):
        reserved = in_process({"NULL_GPU_SM": "89"}, _reserved, plan, rank)
        yield f"rank {rank}: reserved GiB", reserved / GIB, f"{LIMIT_GIB} at most", reserved <= LIMIT_GIB * GIB
        ratio = predicted / reserved
        yield f"rank {rank}: predicted over reserved", ratio, "0.95 to 1.05", abs(ratio - 1) <= 0.05


if __name__ == "__main__":
    report({name: partial(fit, *job) for name, job in JOBS.items()})
