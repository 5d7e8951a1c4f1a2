"""One device, and no download: python -m benchmarks.cuda.one_card [CASE...]. On a CPU the sizes are small."""

import json
import subprocess
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from autotune import tune
from autotune.study.record import Study
from benchmarks.peers import sft
from benchmarks.peers import trainers as peers
from benchmarks.race import Contender, Timing
from benchmarks.race import race as take_turns
from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from tests.corpora import byte_tokenizer
from trainer import Plan
from trainer.models.finding import find_model
from trainer.plan import Lora
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor, WorkerFailure

GPU = local_world(1)[1] == "cuda"
MICRO_BATCH_ROWS = (16, 8, 4)
MARKED_TEMPLATE = (  # TRL needs the answers marked.
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _contender(name: str, passes: int) -> Contender:
    if name == "ours":
        return Plan(world_size=1, micro_batches=passes)
    stock = partial(peers.stock, passes=passes)
    return partial(peers.compiled, stock) if "compiled" in name else stock


def race(out: Path) -> Figures:
    """Our trainer against a stock transformers loop. Each runs alone, with the largest micro-batch that fits."""
    model, size = ("qwen2.5-1.5b.json", (512, 1024)) if GPU else ("small-llama.json", (16, 64))
    source, speeds, losses = find_model(MODELS / model), {}, {}
    with Supervisor() as supervisor:
        where = {"world_size": 1, "device_type": "cuda" if GPU else "cpu", "log": out / "ranks.log"}

        def timed(name: str) -> tuple[Timing, int]:
            supervisor.dismiss()  # Nothing that the one before has left may count against this one.
            for rows in MICRO_BATCH_ROWS:
                try:
                    contenders = {name: _contender(name, size[0] // rows)}
                    return supervisor.call(take_turns, source, size, contenders, 1, **where)[0][name], rows
                except WorkerFailure as failure:
                    if failure.cause != "oom":
                        print(where["log"].read_text())
                        raise
            raise MemoryError(f"{name} fits with no micro-batch.")

        for name in ("ours", "stock", "stock, compiled"):
            timing, rows = timed(name)
            speeds[name], losses[name] = size[0] * size[1] / min(timing.times_s[1:]), timing.losses[-1]
            target = "45,000 or more on an H100" * (GPU and name == "ours")
            yield f"{name}, {rows} rows a pass: tokens/s", speeds[name], target, not target or speeds[name] >= 45_000
    error = abs(losses["ours"] / losses["stock"] - 1)
    yield "last loss against stock's, relative", error, "under 0.01", error < 0.01
    gain, least = speeds.pop("ours") / max(speeds.values()), 1.3 if GPU else 0.95
    yield "gain over the faster stock loop", gain, f"{least} or more", gain >= least


def offload(out: Path) -> Figures:
    """Every weight trains with its state in host memory, against FSDP2's offloading in each of its two ways."""
    model, size, passes = ("qwen2.5-1.5b.json", (64, 1024), 8) if GPU else ("small-llama.json", (4, 64), 2)
    source, speeds, timings = find_model(MODELS / model), {}, {}
    contenders: dict[str, Contender] = {
        f"ours, {kind}": Plan(world_size=1, micro_batches=passes, offload=[kind]) for kind in ("optimizer", "weights")
    }
    for name, reshard in (("FSDP2, weights kept", False), ("FSDP2, weights freed", True)):
        contenders[name] = partial(peers.fsdp2, reshard=reshard, passes=passes, offload=True)
    with Supervisor() as supervisor:
        where = {"world_size": 1, "device_type": "cuda" if GPU else "cpu", "log": out / "ranks.log"}
        for name, contender in contenders.items():
            timings |= supervisor.call(take_turns, source, size, {name: contender}, 2, **where)[0]
            supervisor.dismiss()
            speeds[name] = size[0] * size[1] / min(timings[name].times_s[1:])
            yield f"{name}: tokens/s", speeds[name], "", True
    error = max(abs(timing.losses[-1] / timings[name].losses[-1] - 1) for timing in timings.values())
    yield "last losses against FSDP2's, relative", error, "under 0.01", error < 0.01
    for kind, peer in (("optimizer", "kept"), ("weights", "freed")):
        gain = speeds[f"ours, {kind}"] / speeds[f"FSDP2, weights {peer}"]
        yield f"{kind}: gain over FSDP2 with its weights {peer}", gain, "1 or more" * GPU, gain >= 1 or not GPU


def lora(out: Path, quantize: str | None = None) -> Figures:
    """LoRA on packed chats against TRL's SFTTrainer, with each of its ways to batch. Each runs alone."""
    model, size, steps = ("qwen2.5-1.5b.json", (8, 2048), (4, 8)) if GPU else ("small-llama.json", (2, 256), (1, 3))
    tokenizer = byte_tokenizer(template=MARKED_TEMPLATE, eos_token="<|end|>")
    chats = sft.made_up_chats(out / "chats.jsonl", 2000, size[1] // 4)
    job, rates = sft.chat_job(MODELS / model, Lora(rank=16), tokenizer, chats, size, out / "cache", quantize), {}
    contenders = {"ours": (Plan(world_size=1), None)}
    contenders |= {f"TRL, {name}": (None, settings) for name, settings in sft.trl_settings(job, 1).items()}
    with Supervisor() as supervisor:
        where = {"world_size": 1, "device_type": "cuda" if GPU else "cpu", "log": out / "ranks.log"}
        for name, (plan, settings) in contenders.items():
            try:
                found = supervisor.call(sft.take_turns, job, plan, settings, *steps, **where)[0]
            except WorkerFailure as failure:
                if plan or failure.cause != "oom":
                    print(where["log"].read_text())
                    raise
                print(f"{name}: out of memory")
                continue
            supervisor.dismiss()
            rates[name] = found["ours" if plan else "TRL"].rate
            yield f"{name}: scored tokens/s", rates[name], "", True
    gain = rates.pop("ours") / max(rates.values())
    yield "gain over TRL's fastest", gain, "1 or more", gain >= 1


def cost(out: Path) -> Figures:
    """A search on 4 layers of Llama 8B's width. On a GPU, a trial's memory is what torch has reserved."""
    config = json.loads((MODELS / ("llama-8b.json" if GPU else "small-llama.json")).read_text())
    (model := out / "model.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    tune(model, nproc=1, seq_len=8192 if GPU else 256, global_batch=2, trials=4, budget="5m", out=out / "search")
    for trial in Study(out / "search").trials():
        if trial.step_time_s and trial.strategy.step.compile == GPU:  # The profile says nothing of the other way.
            name = f"trial {trial.number}, {trial.strategy.words}"
            yield f"{name}: GiB", trial.peak_memory_bytes / 2**30, "", True
            for what, ratio in {
                "time": trial.predicted_step_time_s / trial.step_time_s,
                "memory": trial.predicted_peak_memory_bytes / trial.peak_memory_bytes,
            }.items():
                yield f"{name}: predicted over measured {what}", ratio, "0.9 to 1.1", abs(ratio - 1) <= 0.1


def commands(out: Path) -> Figures:
    """`autotune run` and then `autotune train`, from SmolLM2-135M's config. The token ids are a text's bytes."""
    np.save(out / "ids.npy", np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32))
    size = "--seq-len 1024 --global-batch 32" if GPU else "--seq-len 32 --global-batch 2"
    search = ["run", "--model", MODELS / "smollm2-135m.json", *f"--nproc 1 {size} --budget 3m --out search".split()]
    train = "train --plan search/plan.json --data ids.npy --steps 30 --lr 1e-3 --out run"
    for words in (search, train.split()):
        subprocess.run([*AUTOTUNE, *words], cwd=out, check=True)
    lines = [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]
    yield "tokens/s", float(np.median([line["tokens_per_s"] for line in lines])), "", True
    yield "last loss over first", (ratio := lines[-1]["loss"] / lines[0]["loss"]), "under 0.5", ratio < 0.5


if __name__ == "__main__":
    report(
        {case.__name__: case for case in (race, offload, lora, cost, commands)} | {"nf4": partial(lora, quantize="nf4")}
    )
