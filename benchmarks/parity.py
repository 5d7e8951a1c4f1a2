"""Real weights, fine-tuned under a mixed plan and in a plain loop: python -m benchmarks.parity [CASE...]"""

import json
import subprocess
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from autotune import verify
from benchmarks.report import AUTOTUNE, Figures, report
from trainer.data.order import read_rows

MODELS = {"gpt2": "openai-community/gpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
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
        batch = read_rows(np.load(folder / "ids.npy"), step * ROWS, (ROWS, SEQ_LEN), 0, range(ROWS))
        optimizer.zero_grad()
        loss = model(ids := torch.from_numpy(batch), labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        plain.append(loss.item())
    difference = float(np.abs(np.subtract(losses, plain)).max())
    what = f"largest difference, as the loss goes from {plain[0]:.2f} to {plain[-1]:.2f}"
    yield what, difference, "1e-3 at most", difference <= TOLERANCE
    error = verify(folder / "plan.json", name, quiet=True)
    yield "largest error in `autotune verify`", error, "1e-3 at most", error <= TOLERANCE


if __name__ == "__main__":
    report({case: partial(fine_tune, name) for case, name in MODELS.items()})
