"""Memory, checkpoint stalls and resumes after kills, on CPU ranks: python -m benchmarks.faults.long_run [CASE...]"""

import json
import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import Future
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from profiles.memory import meter
from trainer import Plan, Trainer
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

SMALL_LLAMA = MODELS / "small-llama.json"


def on_ranks(out: Path, world_size: int, function: str, *args: Any) -> list[Any]:
    from benchmarks.faults import long_run  # Workers cannot import the running script.

    with Supervisor() as supervisor:
        target = getattr(long_run, function)
        return supervisor.call(target, *args, world_size=world_size, device_type="cpu", log=out / "ranks.log")


def status_bytes(field: str, pid: int | str = "self") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def peaks(worker: Worker, source: ModelSource, fields: dict[str, Any]) -> tuple[int, int]:
    """Of live tensors, and of the growth of resident memory. The batch is so small that activations do not count."""
    plan, batch = Plan(world_size=worker.world_size, **fields), {"input_ids": torch.arange(16).view(4, 4)}
    before = 0
    for model in ("demo", source):  # The first brings in the libraries' own pages.
        Path("/proc/self/clear_refs").write_text("5")
        before = status_bytes("VmRSS")
        with meter(worker.device, [], 2**50) as memory, Trainer(model, plan) as trainer:
            trainer.step(batch)
            trainer.step(batch)
            tensors = memory.read()[1]
    return tensors, status_bytes("VmHWM") - before


def memory(out: Path) -> Figures:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**{**json.loads(SMALL_LLAMA.read_text()), "num_hidden_layers": 16})
    AutoModelForCausalLM.from_config(config).save_pretrained(out / "model", max_shard_size="100MB")
    source = find_model(out / "model")
    (alone,) = on_ranks(out, 1, "peaks", source, {})
    for name, fields in [("degree 4", {"default": {"tp": 4}}), ("ZeRO-3", {"zero": 3})]:
        tensors, resident = np.max(on_ranks(out, 4, "peaks", source, fields), 0) / alone
        yield f"{name}: peak tensor bytes over one process's", tensors, "0.35 at most", tensors <= 0.35
        yield f"{name}: peak resident growth over one process's", resident, "none", True


def stalls(worker: Worker, source: ModelSource, fields: dict[str, Any], folder: Path) -> list[float]:
    def timed(action: Any) -> float:
        torch.distributed.barrier()
        start = time.perf_counter()
        kept = action()
        elapsed_s = time.perf_counter() - start
        if isinstance(kept, Future):
            kept.result()
        return elapsed_s

    batch, times = {"input_ids": torch.arange(64).view(2, 32)}, []
    with Trainer(source, Plan(world_size=worker.world_size, **fields)) as trainer:
        for _ in range(7):
            trainer.step(batch)
            state = [t.detach() for p, kept in trainer.optimizer.state.items() for t in (p, *kept.values())]
            copy_s = timed(lambda state=state: [tensor.clone() for tensor in state])
            times.append((copy_s, timed(lambda: trainer.save_checkpoint(folder, keep=1))))
    return [median(column) for column in zip(*times, strict=True)]


def stall(out: Path) -> Figures:
    for name, fields in [("degree 1", {}), ("degree 2", {"default": {"tp": 2}}), ("ZeRO-3", {"zero": 3})]:
        copy_s, stall_s = np.max(on_ranks(out, 2, "stalls", find_model(SMALL_LLAMA), fields, out / name), 0)
        ratio = stall_s / copy_s
        yield f"{name}: stall ({stall_s * 1e3:.0f} ms) over a copy of the state", ratio, "1.5 at most", ratio <= 1.5


def train(out: Path, name: str, fields: dict[str, Any], *options: object) -> psutil.Popen:
    (plan := out / "plan.json").write_text(json.dumps({"model": "demo", "seq_len": 16, "global_batch": 4, **fields}))
    command = [*AUTOTUNE, "train", "--plan", plan, "--out", out / name, *options]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return psutil.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def lines(folder: Path) -> list[str]:
    return (folder / "metrics.jsonl").read_text().splitlines() if (folder / "metrics.jsonl").exists() else []


def wait_for(run: psutil.Popen, condition: Any, poll_s: float = 0.002) -> None:
    while not condition():
        if run.poll() is not None:
            raise RuntimeError(f"The run ended with status {run.returncode}.")
        time.sleep(poll_s)


def workers(folder: Path) -> list[int]:
    path = folder / "workers.json"
    return [worker["pid"] for worker in json.loads(path.read_text())] if path.exists() else []


def data(out: Path) -> Figures:
    private = []
    for tokens in (3 * 10**7, 3 * 10**8):
        np.random.default_rng(0).integers(16384, size=tokens, dtype=np.uint16).tofile(out / "ids.bin")
        folder = out / str(tokens)
        run = train(out, folder.name, {"world_size": 2}, "--data", out / "ids.bin", "--steps", 10**6)
        wait_for(run, lambda folder=folder: len(lines(folder)) > 20)
        samples = []
        for _ in range(50):
            samples.append(max(status_bytes("RssAnon", pid) for pid in workers(folder)))
            time.sleep(0.02)
        private.append(median(samples))
        run.terminate()
        run.wait()
    growth = private[1] / private[0] - 1
    yield "growth of a rank's private memory from 30M to 300M tokens", growth, "under 0.1", growth < 0.1


def kills(out: Path) -> Figures:
    plans = [{"world_size": 3, "zero": 1, "blocks": {"*.mlp": {"tp": 3}}}, {"world_size": 2, "zero": 3}]
    np.save(out / "ids.npy", np.random.default_rng(0).integers(300, size=1000))
    options, rng, folder = ["--data", out / "ids.npy", "--checkpoint-every", 2], random.Random(0), out / "killed"
    in_a_save = 0
    for kill in range(20):
        earlier = workers(folder)
        run = train(out, folder.name, plans[kill % 2], *options, "--steps", 10**6)
        wait_for(run, lambda earlier=earlier: workers(folder) not in ([], earlier))
        done = len(lines(folder))
        wait_for(run, lambda done=done: len(lines(folder)) > done)
        time.sleep(rng.uniform(0, 1))
        family = run.children(recursive=True)
        for pid in rng.choice([[run.pid], [run.pid, *workers(folder)]]):
            os.kill(pid, signal.SIGKILL)
        run.wait()
        psutil.wait_procs(family, 1)
        in_a_save += any(folder.glob("checkpoints/.step-*"))
    steps = len(lines(folder)) + 3
    for name, fields in [(folder.name, plans[1]), ("unbroken", {"world_size": 1})]:
        if train(out, name, fields, *options[:2], "--steps", steps).wait():
            raise RuntimeError(f"The run {name} failed.")
    killed, unbroken = ([json.loads(line)["loss"] for line in lines(out / name)] for name in (folder.name, "unbroken"))
    yield "of 20 kills, those during a save", in_a_save, "some", in_a_save > 0
    error = np.abs(np.divide(killed, unbroken) - 1).max()
    yield f"largest relative error of the {steps} losses", error, "under 1e-4", error < 1e-4


if __name__ == "__main__":
    report({"memory": memory, "stall": stall, "data": data, "kills": kills})
