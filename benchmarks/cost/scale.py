"""Predictions against published measurements: python -m benchmarks.cost.scale [CASE...].

PUBLIC_DATA names the folder with those measurements. See docs/prediction.md for what it holds.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cost import layouts
from benchmarks.faults.goodput import FAILURES, PERIOD_S, REPAIR_S, under_failures
from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from profiles.format import CollectiveSample
from profiles.known import KNOWN
from profiles.nccl_tests import parse_op, read_logs
from profiles.network import Network
from tests.public import DATA
from trainer import load_plan
from trainer.run.records.ledger import load_account

PAPER = ["--gpus", 32768, "--tp", 32, "--replica-gpus", 256]


def _run(*args: object) -> str:
    return subprocess.run([*AUTOTUNE, *map(str, args)], check=True, stdout=subprocess.PIPE, text=True).stdout


def _goodput(*args: object) -> dict[str, Any]:
    return json.loads(_run("goodput", *args, "--json"))["policies"]


def _errors(network: Network, samples: Sequence[CollectiveSample]) -> list[float]:
    return [abs(network.time_s(s.op, s.ranks, s.hosts or 1, s.bytes) / s.time_s - 1) for s in samples]


def _held_out(samples: Sequence[CollectiveSample], key: Callable[[CollectiveSample], object]) -> list[float]:
    """Each value of the key is left out of the fit in turn."""
    return [
        error
        for value in {key(sample) for sample in samples}
        for error in _errors(
            Network().refitted(s for s in samples if key(s) != value), [s for s in samples if key(s) == value]
        )
    ]


def collectives(out: Path) -> Figures:
    sets = {"H100 logs": read_logs(sorted(DATA.glob("nccl-tests/h100/*.log"))).collectives}
    ops = ["allgather", "allreduce", "alltoall", "reducescatter"]
    sets["A100 logs"] = read_logs([DATA / f"nccl-tests/a100/nccl_{op}.log" for op in ops], ops).collectives
    for name in ("a100-sxm", "h100-sxm", "h200-sxm", "b200", "l40s"):
        gpu = KNOWN[name]
        table = pd.read_csv(next(DATA.glob(f"nccl-latency/{name[:4]}*.csv"))).query("nccl_dtype == 'half'")
        sets[name] = [
            CollectiveSample.model_validate(
                {"op": parse_op(op), "ranks": ranks, "bytes": 2 * elements, "time_s": ms / 1000}
            )
            for op, ranks, elements, ms in table[["op_name", "num_gpus", "message_size", "latency"]].values
        ]
        fitted = Network().refitted(sets[name]).inside
        print(
            name, *(f"{op}: {', '.join(f'{v:.3g}' for v in fitted[op][:5])}" for op in gpu.network.inside), sep="\n  "
        )
        yield f"{name}: median error of its stored parameters", median(_errors(gpu.network, sets[name])), "", True
    rings = [sample for sample in sets["H100 logs"] if sample.op not in ("all_to_all", "send_recv")]
    yield "h100-sxm: the same on the H100 logs' rings", median(_errors(KNOWN["h100-sxm"].network, rings)), "", True
    for name, samples in sets.items():
        left_out = {"sizes": _held_out(samples, lambda s: round(np.log2(s.bytes)) % 2)}
        if len({sample.ranks for sample in samples}) > 1:
            left_out["rank counts"] = _held_out(samples, lambda s: s.ranks)
        for what, errors in left_out.items():
            yield f"{name}: median error on {what} left out", median(errors), "0.1 at most", median(errors) <= 0.1
            yield f"{name}: its 90th percentile", float(np.quantile(errors, 0.9)), "", True


def ranking(out: Path) -> Figures:
    path = DATA / "layouts/ultrascale.csv"
    cases = layouts.by_case(pd.concat(layouts.predicted(layouts.measured(path, name)) for name in layouts.SIZES))
    print(cases.to_string(float_format="{:.2f}".format))
    small = cases.query("nodes <= 16")
    near, correlation = (small["of the best"] >= 0.9).sum(), small["rank correlation"].median()
    yield "of 10 cases, our first is within 10% of the best in", near, "8 or more", near >= 8
    yield "median rank correlation", correlation, "0.8 or more", correlation >= 0.8
    yield "the same among layouts with no pipeline", small["with no pipeline"].median(), "", True


def paper(out: Path) -> Figures:
    (plan := out / "plan.json").write_text(
        json.dumps(
            {
                "model": str(MODELS / "llama-405b.json"),
                "world_size": 32768,
                "seq_len": 16384,
                "global_batch": 1024,
                "micro_batches": 8,
                "default": {"tp": 32, "recompute": True},
                "stages": [
                    {"ranks": list(range(4096 * n, 4096 * (n + 1))), "layers": 16 - (n in (0, 7))} for n in range(8)
                ],
            }
        )
    )
    settings: dict[str, list[object]] = {
        "in proportion": [],
        "whole sequences": ["--replica-batch", 8],
        "whole heads too": ["--plan", plan, "--hardware", "b200", "--node-size", 32],
        "not packed": ["--no-pack"],
    }
    for fraction in (0.001, 0.004):
        for name, options in settings.items():
            found = _goodput(*PAPER, "--failed-fraction", fraction, *options)
            for policy in ("drop-replica", "ntp", "ntp-power"):
                yield f"{fraction:.1%} out, {name}: {policy} loses", found[policy]["throughput_loss"], "", True
    loss = _goodput("--gpus", 32768, "--tp", 64, "--failed-fraction", 0.001)["drop-replica"]["throughput_loss"]
    yield "TP 64 at 0.1%: available", 1 - loss, f"{0.999**64:.4f}", abs(1 - loss - 0.999**64) < 0.002
    print(_run("goodput", *PAPER, "--failed-fraction", 0.001))


def ledger(out: Path) -> Figures:
    """The simulation gets the schedule, and the cost of a kill from `benchmarks.faults.goodput kills`."""
    under_failures(out, "nonuniform")
    account = load_account(out / "nonuniform")
    measured = {cause: s / (account.wall_s - account.seconds["start_up"]) for cause, s in account.seconds.items()}
    starts_s = [(failure + 1 / 3) * PERIOD_S for failure in range(FAILURES)]
    faults = [*((node, s, s + REPAIR_S) for node, s in enumerate(starts_s)), (3, *[FAILURES * PERIOD_S] * 2)]
    events = [
        {"node_id": node, "event_time": at_s / 86400, "event_type": kind}
        for node, *times_s in faults
        for kind, at_s in zip(("fault_start", "fault_end"), times_s, strict=True)
    ]
    (trace := out / "trace.json").write_text(json.dumps(events))  # Its last fault has no length, and marks the end.
    options = ["--trace", trace, "--node-size", 1, "--regroup", "0.21s", "--rollback-share", 0]
    simulated = _goodput("--gpus", 4, "--tp", 2, *options)["ntp"]["shares"]
    for cause in ("productive", "lost_capacity", "recovery", "repeated_work", "straggler_waits"):
        yield f"{cause}: measured", measured[cause], "", True
        gap = simulated[cause] - measured[cause]
        yield f"{cause}: simulated", simulated[cause], "within 0.03", abs(gap) <= 0.03
    # Those waits are the ranks' turns on shared cores. Nothing in the simulation stands for them.
    gap = simulated["productive"] - measured["productive"] - measured["straggler_waits"]
    yield "simulated goodput, less the ledger's with its straggler waits", gap, "within 0.03", abs(gap) <= 0.03


def _timed(*args: object) -> tuple[float, float]:
    """Seconds, and the most resident GB."""
    start = time.monotonic()
    _, _, usage = os.wait4(subprocess.Popen([*AUTOTUNE, *map(str, args)]).pid, 0)
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9


def size(out: Path) -> Figures:
    job = ["plan", "--model", MODELS / "llama-405b.json", "--hardware", "h100-sxm", "--out", out / "plan.json"]
    taken_s, gb = _timed(*job, "--seq-len", 8192, "--world-size", 16384, "--tokens", "15T")
    yield "405B on 16,384 GPUs, s", taken_s, "under 30", taken_s < 30 and (out / "plan.json").exists()
    yield "its memory, GB", gb, "under 2", gb < 2
    trace = ["--trace", DATA / "fault-trace/fault_trace.json", "--trace-nodes", 400]
    for gpus in (3200, 131072):
        taken_s, _ = _timed("goodput", "--gpus", gpus, "--tp", 8, "--replica-gpus", 128, *trace)
        yield f"the trace's year on {gpus:,} GPUs, s", taken_s, "under 10", taken_s < 10
    taken_s, _ = _timed(*job, "--world-size", 131073)
    yield "a world past the limit is refused, s", taken_s, "under 1", taken_s < 1


def published(out: Path) -> Figures:
    """Meta gives 430 TFLOP/s a GPU. At 6 FLOPs a parameter and token, with causal attention, that is 12.1 s."""
    jobs = {
        "Llama 8B": (MODELS / "llama-8b.json", 8, ["--seq-len", 8192, "--global-batch", 128], 12.9),
        "Llama 405B": (MODELS / "llama-405b.json", 8192, ["--seq-len", 8192, "--global-batch", 2048], 12.1),
        "Qwen3-30B-A3B": (DATA / "configs/qwen3-30b-a3b.json", 8, [], None),
        "DeepSeek-V3": (DATA / "configs/deepseek-v3.json", 2048, [], None),
    }
    for name, (model, ranks, options, published_s) in jobs.items():
        job = ["--model", model, "--hardware", "h100-sxm", "--world-size", ranks, *options]
        taken_s, _ = _timed("plan", *job, "--out", path := out / f"{name}.json")
        plan = load_plan(path)
        yield f"{name}: planned in, s", taken_s, "under 60", taken_s < 60
        widest = max(entry.tp or 1 for entry in plan.blocks.values())
        yield f"{name}: its widest tp", widest, "8 at most", widest <= 8
        if published_s:
            ratio = plan.predicted.step_time_s / published_s
            yield f"{name}: predicted step over the published", ratio, "0.8 to 1.3", 0.8 <= ratio <= 1.3
        else:
            yield f"{name}: blocks with ep", (n := sum(bool(e.ep) for e in plan.blocks.values())), "some", n > 0


if __name__ == "__main__":
    report({case.__name__: case for case in (collectives, ranking, published, paper, ledger, size)})
