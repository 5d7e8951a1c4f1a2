"""Whole searches against their targets: python -m benchmarks.tuner.search [CASE...]"""

import io
import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd

from benchmarks.link import LINKS
from benchmarks.report import AUTOTUNE, MODELS, SMOLLM, Figures, report

LINK_BYTES_PER_S = 125e6


def search(out: Path, options: Sequence[str]) -> float:
    start = time.perf_counter()
    subprocess.run([*AUTOTUNE, "run", *options, "--out", out], check=True)
    return time.perf_counter() - start


def demo(out: Path) -> Figures:
    wall_s = search(out, ["--model", "demo"])
    yield "search, s", wall_s, "under 90", wall_s < 90
    trials = pd.read_json(io.BytesIO(subprocess.check_output([*AUTOTUNE, "trials", out, "--format", "json"])))
    yield "slowest start of a trial, s", (start_s := trials["start_s"].max()), "under 1", start_s < 1


def smollm(out: Path) -> Figures:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    wall_s = search(out, ["--model", SMOLLM, "--nproc", "2", "--seq-len", "64", "--global-batch", "2", "--trials", "6"])
    yield "search, s", wall_s, "under 480", wall_s < 480
    (text := out / "text.txt").write_text(topics["specialnames"][:20_000], encoding="utf-8")
    training = ["--plan", out / "plan.json", "--data", text, "--steps", "30", "--lr", "1e-4", "--out", out / "train"]
    subprocess.run([*AUTOTUNE, "train", *training], check=True)
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(text.read_text(encoding="utf-8"))["input_ids"])
    ids = ids[: len(ids) // 64 * 64].view(-1, 64)
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids, labels=ids).loss.item()
            for model in (SMOLLM, out / "train" / "model")
        )
    yield "loss on the text after 30 steps", after, f"under the pretrained {before:.3f}", after < before


def budget(out: Path) -> Figures:
    for model, size, budget_s in (("small-llama", ("4", "256"), 90), ("large-vocabulary", ("2", "128"), 60)):
        job = [
            "--model",
            str(MODELS / f"{model}.json"),
            "--nproc",
            "2",
            "--global-batch",
            size[0],
            "--seq-len",
            size[1],
        ]
        wall_s = search(out / model, [*job, "--budget", f"{budget_s}s"])
        yield f"{model}: the whole command, s", wall_s, f"{budget_s} or less", wall_s <= budget_s


def slow_link(out: Path) -> Figures:
    profile = ["profile", "--model", "demo", "--nproc", "2", "--out", out / "profile.json"]
    subprocess.run([*LINKS["1gbit"], *AUTOTUNE, *profile], check=True)
    # Between two ranks, a gather or a scatter sends the tensor's size in all, and a sum twice that.
    for link in json.loads((out / "profile.json").read_text())["links"]:
        if sent := {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}.get(link["op"]):
            share = link["bandwidth_bytes_per_s"] * sent / LINK_BYTES_PER_S
            yield f"{link['op']} bandwidth over the cap's", share, "0.8 to 1.2", 0.8 <= share <= 1.2


if __name__ == "__main__":
    report({"demo": demo, "smollm": smollm, "budget": budget, "slow-link": slow_link})
