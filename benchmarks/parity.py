"""Real weights, fine-tuned under a mixed plan and in a plain loop: python -m benchmarks.parity [CASE...]"""

import json
import subprocess
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from autotune import verify
from benchmarks.report import AUTOTUNE, SMOLLM, Figures, report
from tests.tiny import step_rows
from trainer import Plan, Trainer
from trainer.engine.engine import fused_adamw
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

MODELS = {"gpt2": "openai-community/gpt2", "smollm": SMOLLM}
STEPS, ROWS, SEQ_LEN, LR, TOLERANCE = 20, 5, 32, 1e-4, 1e-3
PLAN = {
    "world_size": 3,
    "seq_len": SEQ_LEN,
    "global_batch": ROWS,
    "micro_batches": 2,
    "default": {"groups": [[0, 1], [2]]},
    "blocks": {"head": {"tp": 3}, "layers.*[02468].mlp": {"tp": 3, "recompute": True}, "layers.[0-3].attn": {"tp": 1}},
}


def fine_tune(name: str, folder: Path) -> Figures:
    config = AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("pdrop", "dropout"))})
    model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32).train()
    model.save_pretrained(folder / "start")
    np.save(folder / "ids.npy", AutoTokenizer.from_pretrained(name)(topics["specialnames"], verbose=False)["input_ids"])
    (folder / "plan.json").write_text(json.dumps(PLAN))
    # CPU ranks, which compute in fp32.
    autotune = ["env", "CUDA_VISIBLE_DEVICES=", *AUTOTUNE]
    job = ["--plan", "plan.json", "--model", "start"]
    options = f"--data ids.npy --steps {STEPS} --lr {LR} --out run".split()
    subprocess.run([*autotune, "train", *job, *options], cwd=folder, check=True)
    losses = [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]

    optimizer, plain = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.0, fused=True), []
    for step in range(STEPS):
        batch = step_rows(np.load(folder / "ids.npy"), step, ROWS, SEQ_LEN)
        plain.append(_plain_step(model, optimizer, torch.from_numpy(batch)))
    difference = float(np.abs(np.subtract(losses, plain)).max())
    what = f"largest difference, as the loss goes from {plain[0]:.2f} to {plain[-1]:.2f}"
    yield what, difference, "1e-3 at most", difference <= TOLERANCE
    error = verify(folder / "plan.json", name, quiet=True)
    yield "largest error in `autotune verify`", error, "1e-3 at most", error <= TOLERANCE


def _plain_step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, autocast: bool = False) -> float:
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


class _TensorCores(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32 and rounds once, as a GPU does. That is far faster on a CPU with no bf16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.overloadpacket.__name__, dict(kwargs or {})
        if name not in ("mm", "addmm", "addmm_") or args[0].dtype != torch.bfloat16:
            return func(*args, **options)
        target = args[0] if name == "addmm_" else options.pop("out", None)
        result = getattr(torch, name.rstrip("_"))(*(matrix.float() for matrix in args), **options)
        return result.bfloat16() if target is None else target.copy_(result)


def _bf16_losses(worker: Worker, way: str, batches: np.ndarray) -> list[float]:
    with _TensorCores():
        return _losses(way, torch.from_numpy(batches))


def _losses(way: str, batches: torch.Tensor) -> list[float]:
    if way == "ours":
        with Trainer(SMOLLM, Plan(world_size=1), precision="bf16") as trainer:
            return [trainer.step({"input_ids": ids}).loss for ids in batches]
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).train()
    optimizer = fused_adamw(list(model.parameters()))
    return [_plain_step(model, optimizer, ids, way == "stock autocast") for ids in batches]


def bf16(folder: Path) -> Figures:
    """100 steps of 2 × 64 tokens, on one CPU rank."""
    ids = AutoTokenizer.from_pretrained(SMOLLM)("\n".join(topics.values()), verbose=False)["input_ids"]
    batches, losses = np.reshape(ids[: 100 * 2 * 64], (100, 2, 64)), {}
    with Supervisor() as supervisor:
        for way in ("fp32", "ours", "stock autocast"):
            (losses[way],) = supervisor.call(
                _bf16_losses, way, batches, world_size=1, device_type="cpu", log=folder / "log"
            )
    yield "the last fp32 loss", (exact := losses.pop("fp32"))[-1], "", True
    for way, found in losses.items():
        gaps, target = np.abs(np.divide(found, exact) - 1), "under 0.01" * (way == "ours")
        yield f"{way}: the last loss's gap, relative", gaps[-1], target, not target or gaps[-1] < 0.01
        yield f"{way}: the mean gap", gaps.mean(), "", True
        yield f"{way}: the largest gap", gaps.max(), "", True


if __name__ == "__main__":
    from benchmarks import parity  # A rank finds a function by its module's name.

    report({case: partial(fine_tune, name) for case, name in MODELS.items()} | {"bf16": parity.bf16})
