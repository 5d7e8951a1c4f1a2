"""Small and unequal cards: python -m benchmarks.cards [CASE...]

`unequal` needs root. `nf4` reads CHATS as benchmarks.fine_tune does. `llmq` needs PUBLIC_DATA, with gpu-steps/llmq.csv.
"""

import json
import os
import re
import subprocess
from pathlib import Path
from statistics import median

import pandas as pd
from transformers import AutoTokenizer

from autotune import tune
from autotune.strategy import Strategy
from benchmarks import race
from benchmarks.fine_tune import SIZE, chats, turns
from benchmarks.link import CACHING
from benchmarks.peers import sft
from benchmarks.recipes import held_to
from benchmarks.report import AUTOTUNE, MODELS, SMOLLM, Figures, paired_interval, report
from benchmarks.speed import unverified
from profiles.format import load_profile
from trainer import Plan, load_plan
from trainer.files import write_record
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model
from trainer.plan import Lora
from trainer.workers.supervisor import Supervisor

STEP, SMALL_SHARE, ROUNDS = (12, 128), 0.8, 10  # The smaller limit is this share of the model's state.
# Each has Qwen2.5's layers, hidden size, MLP's width, heads, KV heads and vocabulary, and whether that is tied.
QWEN = {
    "0.5B": (24, 896, 4864, 14, 2, 151936, True),
    "1.5B": (28, 1536, 8960, 12, 2, 151936, True),
    "3B": (36, 2048, 11008, 16, 2, 151936, True),
    "7B": (28, 3584, 18944, 28, 4, 152064, False),
    "14B": (48, 5120, 13824, 40, 8, 152064, False),
    "32B": (64, 5120, 27648, 40, 8, 152064, False),
}
KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
KEYS += " tie_word_embeddings"


def unequal(out: Path) -> Figures:
    """The first rank has a whole core, and the second half of one but twice the memory.

    The even plan is the winner of a search that has the smaller limit for both, and a profile that hides the speeds.
    """
    os.environ.update(CACHING)
    source = find_model(MODELS / "small-llama.json")
    small = int(SMALL_SHARE * source.shape.least_state_bytes)
    job = {"nproc": 2, "global_batch": STEP[0], "seq_len": STEP[1]}
    with held_to(lambda worker: 0.5 if worker else None), unverified():
        ours = tune(source.name, **job, memory_limit=[small, 2 * small], out=out / "ours")
        write_record(out / "even.json", load_profile(out / "ours/profile.json").model_copy(update={"speeds": None}))
        even = tune(source.name, **job, memory_limit=small, profile=out / "even.json", out=out / "even")
        with Supervisor() as supervisor:
            where = {"world_size": 2, "device_type": "cpu", "log": out / "log"}
            timings = supervisor.call(race.race, source, STEP, {"ours": ours, "even": even}, ROUNDS, **where)[0]
    race.require_same_losses(timings)
    times_s = {name: timing.times_s[race.WARM_UP :] for name, timing in timings.items()}
    for name, plan in (("ours", ours), ("even", even)):
        words = f"{Strategy.of(resolve(plan, source.shape)).words}, shares {plan.shares}, state {plan.state_shares}"
        yield f"{name} ({words}): s", median(times_s[name]), "", True
    gain, low, high = paired_interval(times_s["even"], times_s["ours"])
    yield f"gain over the best even plan ({low:.2f} to {high:.2f})", gain, "1.25 or more", gain >= 1.25


def nf4(out: Path) -> Figures:
    """4-bit LoRA on SmolLM2 against TRL with peft and bitsandbytes, whose ways to batch are first screened alone."""
    folder, tokenizer = find_model(SMOLLM).folder, AutoTokenizer.from_pretrained(SMOLLM)
    job = sft.chat_job(folder, Lora(rank=16), tokenizer, chats(out), SIZE, out / "cache", "nf4")
    settings, screened = sft.trl_settings(job, 2), {}
    for name, setting in settings.items():
        screened[name] = turns(job, None, setting, (1, 1), out / "log")["TRL"].rate
        yield f"TRL alone, {name}: scored tokens/s", screened[name], "", True
    best = max(screened, key=screened.get)
    found = turns(job, Plan(world_size=2), settings[best], (1, 4), out / "log")
    yield "our scored tokens/s", found["ours"].rate, "", True
    yield f"TRL's, {best}", found["TRL"].rate, "", True
    yield "gain", (gain := found["ours"].rate / found["TRL"].rate), "1.5 or more", gain >= 1.5


def llmq(out: Path) -> Figures:
    """Our predictions for 4 RTX 4090s, beside what github.com/IST-DASLab/llmq measured in bf16."""
    table = pd.read_csv(Path(os.environ["PUBLIC_DATA"], "gpu-steps/llmq.csv"))
    for row in table[(table.machine == "4090x4") & table.settings.str.contains("dtype=bf16")].itertuples():
        size, rows, passes = re.search(r"Qwen2.5-(\S+) .*size=(\d+) .*accumulation=(\d+)", row.settings).groups()
        (config := out / "config.json").write_text(
            json.dumps({"model_type": "qwen2", **dict(zip(KEYS.split(), QWEN[size], strict=True))})
        )
        batch = 4 * int(rows) * int(passes)
        job = f"--hardware 4xrtx4090 --seq-len {row.seq_len} --global-batch {batch} --host-memory 1TiB"
        subprocess.run([*AUTOTUNE, "plan", "--model", config, *job.split(), "--out", out / "plan.json"], check=True)
        yield f"{size}: llmq's measured tokens/s", batch * row.seq_len / row.step_ms * 1000, "", True
        yield f"{size}: our predicted tokens/s", load_plan(out / "plan.json").predicted.tokens_per_s, "", True


if __name__ == "__main__":
    report({case.__name__: case for case in (unequal, nf4, llmq)})
