"""Times whole searches against their targets. Run it with nothing else running: python benchmarks/search.py [CASE...]

It exits with status 1 if a target is missed. docs/performance.md has the current figures.
"""

import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd

AUTOTUNE = [sys.executable, "-m", "autotune"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINK_BYTES_PER_S = 125e6
# A network namespace whose loopback carries 1 Gbit/s in all. It needs root.
SHAPING = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms"
CAPPED = ["unshare", "--net", "sh", "-c", f'{SHAPING} && exec "$@"', "capped"]

Figures = Iterator[tuple[str, float, str, bool]]  # What was measured, its value, its target, and whether that is met.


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


CASES: dict[str, Callable[[Path], Figures]] = {"demo": demo, "smollm": smollm, "slow-link": slow_link}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case {unknown.pop()!r}. The cases are {', '.join(CASES)}.")
    rows = []
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            rows += [(case, *figure) for figure in CASES[case](Path(scratch))]
    table = pd.DataFrame(rows, columns=["case", "figure", "measured", "target", "met"])
    print(table.to_string(index=False, float_format="{:.3f}".format))
    sys.exit(not table["met"].all())
