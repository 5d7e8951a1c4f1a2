"""The races, and the figures of each."""

import random
import resource
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from benchmarks.fine_tune import RANKS, chats
from benchmarks.link import over
from benchmarks.peers.sft import chats_in
from benchmarks.post_training.turns import StockJob, as_launched, stock_trainer, take_turns
from benchmarks.report import AUTOTUNE, MODELS, SMOLLM, Figures
from trainer import MuonAdamW, Plan
from trainer.engine.engine import Engine, StepResult
from trainer.models.finding import find_model
from trainer.state.muon import Orthogonalizer
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor, WorkerFailure
from trainer.workers.worker import Worker

STEP_TOKENS, TIMED_STEPS = 4096, 2
TARGETS = {"loopback": 1.15, "1gbit": 1.5}
MEMORY_BYTES = 5 * 2**29  # DDP's weights, gradients, buckets and moments alone take more.


def on_ranks(ranks: int, function: Any, *args: Any) -> Any:
    with Supervisor() as supervisor, tempfile.TemporaryDirectory() as logs:
        where = {"world_size": ranks, "device_type": local_world(ranks)[1], "log": Path(logs, "ranks.log")}
        return supervisor.call(function, *args, **where)[0]


def turns(job: StockJob, names: list[str], timed: int) -> dict[str, float]:
    """Returns each one's tokens a second after a first step, and a step's tokens.

    Two trainers of DPO do not fit in 24 GiB together, so each of those runs its steps in processes of its own.
    """
    if job.kind == "DPO" and names[1:]:
        return {key: value for name in names for key, value in turns(job, [name], timed).items()}
    found = {name: sum(values[1:]) for name, values in on_ranks(RANKS, take_turns, job, names, timed + 1).items()}
    return {name: found["tokens"] / found[name] for name in names} | {"tokens": found["tokens"] / timed}


def jobs_of(kind: str, out: Path) -> dict[str, StockJob]:
    """Returns a job for each of TRL's ways to batch. Each of the first steps has STEP_TOKENS or more."""
    tokenizer, found = AutoTokenizer.from_pretrained(SMOLLM), chats_in(chats(out))
    random.Random(0).shuffle(found)
    rows = [
        {
            "prompt": chat[:-1],
            **({"completion": chat[-1:]} if kind == "SFT" else {"chosen": chat[-1:], "rejected": other[-1:]}),
        }
        for chat, other in pairwise(found[:400])
    ]

    def tokens(row: dict[str, Any]) -> int:
        answers = (answer for key, answer in row.items() if key != "prompt")
        return sum(len(tokenizer.apply_chat_template(row["prompt"] + answer)["input_ids"]) for answer in answers)

    def steps(size: int) -> list[list[dict[str, Any]]]:
        return [rows[step * size :][:size] for step in range(TIMED_STEPS + 3)]

    size = next(
        n
        for n in range(2 * RANKS, 400, 2 * RANKS)
        if all(sum(map(tokens, s)) >= STEP_TOKENS for s in steps(n)[1 : TIMED_STEPS + 1])
    )
    ordered = [row for step in steps(size) for row in sorted(step, key=tokens)]  # It pads least, and evens the ranks.
    ordered[:size] = sorted(rows[-100:], key=tokens)[:size]  # The first step only warms up.
    # SFT's rivals share the memory, so it takes two micro-batches. Those would cost DPO another forward.
    plan = Plan(world_size=RANKS, micro_batches=2 if kind == "SFT" else 1, blocks={"embed": {"tp": RANKS}})
    job = partial(StockJob, kind, str(find_model(SMOLLM).folder), ordered, plan=plan)
    return {
        f"{count} a pass": job(
            {"per_device_train_batch_size": count, "gradient_accumulation_steps": size // RANKS // count}
        )
        for count in (1, 2)
    }


def race(kind: str, out: Path) -> Figures:
    """TRL's ways to batch are screened alone, and the fastest runs in all races."""
    jobs, screened = jobs_of(kind, out), {}
    for name, job in jobs.items():
        screened[name] = turns(job, ["TRL"], 1)["TRL"]
        yield f"TRL alone, {name}: tokens/s", screened[name], "", True
    job = jobs[max(screened, key=screened.__getitem__)]
    for link, least in TARGETS.items():
        found = over(link, "benchmarks.post_training.cases.turns", job, ["TRL", "with_plan"], TIMED_STEPS)
        yield f"{link}: TRL's tokens/s, at {found['tokens']:.0f} a step", found["TRL"], "", True
        gain = found["with_plan"] / found["TRL"]
        yield f"{link}: with_plan's gain", gain, f"{least} or more", gain >= least
        if (kind, link) == ("DPO", "loopback"):
            gain = turns(job, ["own"], TIMED_STEPS)["own"] / found["TRL"]
            yield "loopback: the gain of `autotune train`", gain, "2 or more", gain >= 2
    if kind == "SFT":
        found = turns(job, ["with_plan", "own"], TIMED_STEPS)
        cost = found["own"] / found["with_plan"] - 1
        yield "with_plan's cost over Trainer", cost, "under 0.03", cost < 0.03


def train_within(worker: Worker, job: StockJob, planned: bool) -> None:
    as_launched(worker)
    with tempfile.TemporaryDirectory() as out:
        trainer = stock_trainer(job, planned, out, 2)
        limit = psutil.Process().memory_info().data - trainer.model.get_memory_footprint() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        trainer.train()


def fits(out: Path) -> Figures:
    """Each rank's process may take MEMORY_BYTES more than it has with no model."""
    job = replace(jobs_of("SFT", out)["1 a pass"], settings={"activation_checkpointing": True})
    job = replace(job, plan=Plan(world_size=RANKS, zero=3, default={"recompute": True}))
    for planned in (False, True):
        try:
            on_ranks(RANKS, train_within, job, planned)
            trains = True
        except WorkerFailure as failure:
            print(failure)
            trains = False
        yield f"{'with_plan' if planned else 'DDP'} trains", trains, str(int(planned)), trains == planned


def muon_update_s(worker: Worker, plan: Plan) -> float:
    torch.set_num_threads(1)
    engine, times_s = Engine(find_model(SMOLLM), plan, MuonAdamW), []
    engine.step({"input_ids": torch.arange(32).view(2, 16)})
    muon = Orthogonalizer(engine.optimizer, engine.layout, engine.state.masters, {}, engine.comm)
    for _ in range(3):
        dist.barrier()
        start = time.perf_counter()
        muon.prepare(1.0)
        engine.apply(StepResult(1.0, 1.0))
        dist.barrier()
        times_s.append(time.perf_counter() - start)
        worker.report()
    return median(times_s)


def muon(out: Path) -> Figures:
    """Each process has one thread."""
    yield "one process: s", (alone := on_ranks(1, muon_update_s, Plan(world_size=1))), "", True
    for name, fields in {"replicated": {}, "ZeRO-1": {"zero": 1}, "tp 2": {"default": {"tp": 2}}}.items():
        ratio = on_ranks(RANKS, muon_update_s, Plan(world_size=RANKS, **fields)) * RANKS / alone
        yield f"{name}: over one process's time divided by the ranks", ratio, "1.25 or less", ratio <= 1.25


def first_output(out: Path) -> Figures:
    """Times each command until it first says something, and then stops it."""
    large, data = MODELS / "llama-70b.json", chats(out)
    subprocess.run([*AUTOTUNE, "train", "--model", "demo", "--steps", "1", "--out", "run"], cwd=out, check=True)
    for words in (
        "-h",
        "train -h",
        "train --model ./absent --steps 1",
        "train --model demo --steps 1 --dry-run",
        f"train --model {SMOLLM} --data {data} --epochs 1 --dry-run",
        "run --model demo --out small",
        f"run --model {SMOLLM} --data {data} --out large",
        "profile --model demo --out profile.json",
        "plan --model demo --hardware h100-sxm --world-size 2 --out small.json",
        f"plan --model {large} --hardware h100-sxm --world-size 512 --out large.json",
        "export --checkpoint run --to hf --out exported",
        "report run",
    ):
        start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*AUTOTUNE, *words.split()], cwd=out, text=True, **pipes) as command:
            line = next(filter(str.strip, command.stdout))
            elapsed_s = time.perf_counter() - start
            command.terminate()
        yield f"{words[:40]} ({line.strip()[:40]}): s", elapsed_s, "", True
