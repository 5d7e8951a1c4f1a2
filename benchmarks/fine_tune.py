"""Fine-tuning SmolLM2 on chats, and tokenizing: CHATS=FILE python -m benchmarks.fine_tune [CASE...]

Without CHATS, the chats are made up from Python's manual.
"""

import json
import os
import random
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.link import over
from benchmarks.peers import sft
from benchmarks.report import AUTOTUNE, SMOLLM, Figures, report
from trainer import Plan
from trainer.models.finding import find_model
from trainer.plan import Lora
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor

RANKS, SIZE = 2, (4, 1024)
TIMED_STEPS = 3
RACES = ("loopback", None, 1.15), ("1gbit", None, 1.4), ("loopback", Lora(rank=16), 1.15)  # With their targets.


def chats(out: Path) -> Path:
    return Path(os.environ.get("CHATS") or sft.made_up_chats(out / "chats.jsonl", 1000, 1600)).absolute()


def turns(
    job: sft.ChatJob, plan: Plan | None, settings: dict[str, Any], steps: tuple[int, int], log: Path
) -> dict[str, sft.Steps]:
    with Supervisor() as supervisor:
        where = {"world_size": RANKS, "device_type": local_world(RANKS)[1], "log": log}
        return supervisor.call(sft.take_turns, job, plan, settings, *steps, **where)[0]


def race(out: Path) -> Figures:
    """TRL's ways to batch are screened alone, in the first of the races, and the fastest runs in all."""
    folder, tokenizer = find_model(SMOLLM).folder, AutoTokenizer.from_pretrained(SMOLLM)  # The capped link has no hub.
    whole = sft.chat_job(folder, None, tokenizer, chats(out), SIZE, out / "cache")
    full = whole.corpus.chats.tokens / len(whole.corpus.span)
    yield "how full our rows are", full, "0.97 or more", full >= 0.97
    settings, screened, log = sft.trl_settings(whole, RANKS), {}, out / "ranks.log"
    for name, setting in settings.items():
        screened[name] = turns(whole, None, setting, (0, 2), log)["TRL"].rate
        yield f"TRL alone, {name}: scored tokens/s", screened[name], "", True
    best = max(screened, key=screened.get)
    for link, lora, least in RACES:
        adapted = replace(whole, source=whole.base.with_lora(lora))
        arguments = adapted, Plan(world_size=RANKS), settings[best], (1, TIMED_STEPS), log
        print(found := over(link, "benchmarks.fine_tune.turns", *arguments))
        ours, theirs, name = found["ours"].rate, found["TRL"].rate, f"{link}, {'LoRA' if lora else 'full'}"
        yield f"{name}: our scored tokens/s", ours, "", True
        yield f"{name}: TRL's, {best}", theirs, "", True
        yield f"{name}: gain", ours / theirs, f"{least} or more", ours / theirs >= least


def job(out: Path) -> Figures:
    """The README's command, for a few short steps."""
    from peft import AutoPeftModelForCausalLM

    options = "--lora-rank 16 --eval-fraction 0.05 --seq-len 512 --global-batch 2 --lr 5e-4 --eval-batches 4 --out run"
    for words in (
        ["train", "--model", SMOLLM, "--data", chats(out), *options.split(), "--steps", "20"],
        ["export", "--checkpoint", "run", "--to", "hf", "--out", "merged"],
    ):
        subprocess.run([*AUTOTUNE, *words], cwd=out, check=True)
    untrained = [*options.split(), "--steps", "1", "--lr", "0", "--no-tune", "--out", "untrained"]
    subprocess.run([*AUTOTUNE, "train", "--model", SMOLLM, "--data", chats(out), *untrained], cwd=out, check=True)
    before, after = (
        json.loads((out / run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
        for run in ("untrained", "run")
    )
    yield "held-out loss", after, f"under the pretrained {before:.4f}", after < before
    question = [{"role": "user", "content": "Give three tips for staying healthy."}]
    tokenizer, answers = AutoTokenizer.from_pretrained(out / "merged"), []
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    for kind, folder in ((AutoPeftModelForCausalLM, "run/adapter"), (AutoModelForCausalLM, "merged")):
        model = kind.from_pretrained(out / folder, dtype=torch.float32)
        answers.append(model.generate(**prompt, max_new_tokens=48, output_logits=True, return_dict_in_generate=True))
        print(tokenizer.decode(answers[-1].sequences[0]))
    adapted, merged = (torch.stack(answer.logits) for answer in answers)
    error = (adapted - merged).abs().max().item()
    yield (
        "largest difference between the logits of the adapter and of the merged model",
        error,
        "under 1e-3",
        error < 1e-3,
    )


def write_text(path: Path, size_bytes: int) -> None:
    """Documents of up to 8,000 characters from Python's manual."""
    rng, text = random.Random(0), "".join(topics.values())
    with path.open("w") as file:
        while file.tell() < size_bytes:
            for start in rng.choices(range(len(text) - 8000), k=100):
                print(json.dumps({"text": text[start : start + rng.randint(100, 8000)]}), file=file)


def until_training(out: Path) -> tuple[float, int]:
    """Seconds until the command has its data, and its processes' largest sum of proportional memory before that."""
    words = f"train --model model.json --tokenizer {SMOLLM} --data text.jsonl --data-cache cache --nproc 1 --seq-len 16"
    start, peak_bytes = time.perf_counter(), 0
    with (log := out / "log").open("w") as file:
        command = [*AUTOTUNE, *words.split(), "--steps", "1", "--out", f"run-{time.time_ns()}"]
        run = psutil.Popen(command, cwd=out, stderr=file, stdout=file)
    while "An epoch is" not in log.read_text():
        if run.poll() is not None:
            raise RuntimeError(log.read_text())
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, sum(each.memory_full_info().pss for each in (run, *run.children())))
        time.sleep(0.5)
    elapsed_s = time.perf_counter() - start
    run.wait()
    return elapsed_s, peak_bytes


def tokenizing(out: Path) -> Figures:
    small = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    (out / "model.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 49152, **small}))
    made = []
    for megabytes in (100, 1000):
        write_text(out / "text.jsonl", megabytes * 10**6)
        made.append(first := until_training(out))
        again_s, _ = until_training(out)
        yield f"{megabytes} MB: the first start, s", first[0], "", True
        yield f"{megabytes} MB: its memory, MiB", first[1] / 2**20, "", True
        yield f"{megabytes} MB: the second start, s", again_s, "under 20", again_s < 20
    time_ratio, memory_ratio = (large / little for little, large in zip(*made, strict=True))
    yield "time for ten times the text", time_ratio, "11 or less", time_ratio <= 11
    yield "memory for ten times the text", memory_ratio, "1.1 or less", memory_ratio <= 1.1


if __name__ == "__main__":
    report({case.__name__: case for case in (race, job, tokenizing)})
