"""Fine-tunes real weights under a mixed plan on 3 ranks and in a plain loop, and compares the losses.

Run it as: python benchmarks/parity.py [MODEL...]. It exits with status 1 if they differ by more than 1e-3.
"""

import json
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainer.data import data_batches, open_npy

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STEPS, ROWS, SEQ_LEN, LR, TOLERANCE = 20, 5, 32, 1e-4, 1e-3
PLAN = {
    "world_size": 3,
    "seq_len": SEQ_LEN,
    "global_batch": ROWS,
    "micro_batches": 2,
    "default": {"groups": [[0, 1], [2]]},
    "blocks": {"head": {"tp": 3}, "layers.*[02468].mlp": {"tp": 3, "recompute": True}, "layers.[0-3].attn": {"tp": 1}},
}


def largest_difference(name: str, folder: Path) -> float:
    config = AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("pdrop", "dropout"))})
    model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32).train()
    model.save_pretrained(folder / "start")
    np.save(folder / "ids.npy", AutoTokenizer.from_pretrained(name)(topics["specialnames"], verbose=False)["input_ids"])
    (folder / "plan.json").write_text(json.dumps(PLAN))
    # CPU ranks, which compute in fp32.
    autotune = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "autotune"]
    job = ["--plan", "plan.json", "--model", "start"]
    options = f"--data ids.npy --steps {STEPS} --lr {LR} --out run".split()
    subprocess.run([*autotune, "train", *job, *options], cwd=folder, check=True)
    losses = [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]

    optimizer, plain = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.0, fused=True), []
    for batch in islice(data_batches(open_npy(folder / "ids.npy", SEQ_LEN), ROWS, SEQ_LEN, 0), STEPS):
        optimizer.zero_grad()
        loss = model(ids := torch.from_numpy(batch), labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        plain.append(loss.item())
    difference = float(np.abs(np.subtract(losses, plain)).max())
    print(f"{name}: the loss goes from {plain[0]:.3f} to {plain[-1]:.3f}, and differs by {difference:.1e} at most.")
    checked = subprocess.run([*autotune, "verify", *job], cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    print(checked.stdout.rpartition("\n\n")[2], flush=True)
    return difference


if __name__ == "__main__":
    differences = []
    for model_name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            differences.append(largest_difference(model_name, Path(scratch)))
    sys.exit(not max(differences) <= TOLERANCE)
