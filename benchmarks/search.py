"""Whole searches against their targets: python -m benchmarks.search [CASE...]"""

import io
import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd

from benchmarks.report import AUTOTUNE, Figures, report

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINK_BYTES_PER_S = 125e6
# A network namespace whose loopback carries 1 Gbit/s in all. It needs root.
SHAPING = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms"
CAPPED = ["unshare", "--net", "sh", "-c", f'{SHAPING} && exec "$@"', "capped"]


def search(out: Path, options: Sequence[str], prefix: Sequence[str] = ()) -> float:
    start = time.perf_counter()
    subprocess.run([*prefix, *AUTOTUNE, "run", *options, "--out", out], check=True)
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
    training = ["--plan", out / "plan.json", "--data", text, "--steps", "30", "--out", out / "train"]
    subprocess.run([*AUTOTUNE, "train", *training], check=True)
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM)(text.read_text(encoding="utf-8"))["input_ids"])
    ids = ids[: len(ids) // 64 * 64].view(-1, 64)
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids, labels=ids).loss.item()
            for model in (SMOLLM, out / "train" / "model")
        )
    yield "loss on the text after 30 steps", after, f"under the pretrained {before:.3f}", after < before


def slow_link(out: Path) -> Figures:
    model = str(Path(__file__).parent / "models" / "small-llama.json")
    search(out, ["--model", model, "--nproc", "2", "--seq-len", "384", "--global-batch", "4"], CAPPED)
    measured = json.loads((out / "plan.json").read_text())["measured"]
    gain = measured["best_uniform_step_time_s"] / measured["step_time_s"]
    yield "gain over the best uniform plan", gain, "1.1 or more", gain >= 1.1
    # Between two ranks, a gather or a scatter sends the tensor's size in all, and a sum twice that.
    for link in json.loads((out / "profile.json").read_text())["links"]:
        if sent := {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}.get(link["op"]):
            share = link["bandwidth_bytes_per_s"] * sent / LINK_BYTES_PER_S
            yield f"{link['op']} bandwidth over the cap's", share, "0.8 to 1.2", 0.8 <= share <= 1.2


if __name__ == "__main__":
    report({"demo": demo, "smollm": smollm, "slow-link": slow_link})
