"""Lost and slow ranks, on CPU ranks: python -m benchmarks.faults.goodput [CASE...]. The link case needs root."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from safetensors.torch import load_file

from autotune.training import start as command
from benchmarks.faults.chaos import SECONDED, Saboteur, random_faults, read_lines
from benchmarks.faults.long_run import train, wait_for, workers
from benchmarks.link import over
from benchmarks.report import Figures, report
from trainer import Plan
from trainer.models.finding import DEMO
from trainer.run.records.ledger import load_account

FOUR = {"world_size": 4, "default": {"tp": 2}, "global_batch": 12, "seq_len": 32}
PERIOD_S, REPAIR_S, FAILURES = 60, 20, 3


def steps(folder: Path) -> list[dict[str, Any]]:
    return read_lines(folder / "metrics.jsonl")


def events(folder: Path, kind: str) -> list[dict[str, Any]]:
    return [event for event in read_lines(folder / "events.jsonl") if event["event"] == kind]


@contextmanager
def endless(out: Path, name: str, fields: dict[str, Any], *options: object) -> Iterator[Callable[..., None]]:
    """Yields a function that waits for a condition, or for so many more steps."""
    run = train(out, name, fields, "--steps", 10**6, *options)

    def wait(what: int | Callable[[], Any]) -> None:
        end = None if callable(what) else len(steps(out / name)) + what
        wait_for(run, what if callable(what) else lambda: len(steps(out / name)) >= end, 0.02)

    try:
        wait(3)
        yield wait
    finally:
        run.terminate()
        run.wait()


def loss_error(folder: Path, reference: Path) -> float:
    """Infinite if a step is missing or repeated."""
    pairs = zip(steps(folder), steps(reference)[: len(steps(folder))], strict=True)
    return max(abs(a["loss"] / b["loss"] - 1) if a["step"] == b["step"] else np.inf for a, b in pairs)


def model_for(plan: str | None, out: Path) -> str:
    """`demo`, with 8 experts for the plan that needs some."""
    if plan != "ep":
        return "demo"
    experts = {"model_type": "mixtral", "num_local_experts": 8, "intermediate_size": 96}
    (out / "experts.json").write_text(json.dumps(DEMO | experts))
    return str(out / "experts.json")


def kills(out: Path) -> Figures:
    """Each rank in turn, with no checkpoint. The cost is the wall time of the next 4 steps, over their usual time."""
    folder, costs_s = out / "killed", []
    with endless(out, folder.name, FOUR, "--rejoin-after", "4s") as wait:
        for rank in [0, 1, 2, 3] * 2:
            wait(lambda: steps(folder)[-1]["world_size"] == 4)
            wait(6)
            usual_s, start = median(line["step_time_s"] for line in steps(folder)[-5:]), time.monotonic()
            time.sleep(usual_s * np.random.default_rng(len(costs_s)).uniform(0, 0.9))
            os.kill(workers(folder)[rank], signal.SIGKILL)
            wait(4)
            costs_s.append(time.monotonic() - start - 4 * usual_s)
    if train(out, "unbroken", FOUR, "--steps", len(steps(folder))).wait():
        raise RuntimeError("The unbroken run failed.")
    yield "a step, s", usual_s, "", True
    yield "median cost of 8 kills, s", median(costs_s), "", True
    yield "largest cost, s", max(costs_s), "under 2", max(costs_s) < 2
    repeated = load_account(folder).seconds["repeated_work"] / usual_s / len(costs_s)
    yield "repeated steps for each kill", repeated, "1 at most", repeated <= 1
    error = loss_error(folder, out / "unbroken")
    yield f"largest relative error of {len(steps(folder))} losses", error, "under 1e-4", error < 1e-4


def chaos(out: Path, plan: str | None = None) -> Figures:
    """`plan` names one with a state replica. Otherwise it is two replicas of degree 2."""
    faults = random_faults(int(os.environ.get("SEED", 0)), 20 if plan else 60, 10, gap=12, replicated=bool(plan))
    np.save(data := out / "ids.npy", np.random.default_rng(0).integers(300, size=4000))
    np.save(held_out := out / "held-out.npy", np.random.default_rng(1).integers(300, size=400))
    options = {
        "data": (str(data),),
        "eval_data": (str(held_out),),
        "eval_every": 4,
        "eval_batches": 1,
        "checkpoint_every": 4,
    }
    settings = options | {"steps": faults[-1].step + 60, "hang_timeout_s": 3.0, "rejoin_after_s": 0.3}
    saboteur, before = Saboteur(faults, out), set(psutil.pids())
    chaotic = SECONDED[plan](4) if plan else {"world_size": 4, "default": {"tp": 2}}
    for name, fields in [("unbroken", {"world_size": 1}), ("chaos", chaotic)]:
        job = Plan(model=model_for(plan, out), seq_len=8, global_batch=5, **fields)
        work = saboteur if name == "chaos" else Saboteur([], out)
        with patch("trainer.run.controller.recovery.work", work), patch("trainer.workers.supervisor.STOPPED_S", 1.0):
            command.train(command.TrainRequest(job, settings, [], out / name, False, time.monotonic()))
    folder = out / "chaos"
    yield f"faults that struck, of {len(faults)}", saboteur.struck, "5 in 6", saboteur.struck >= len(faults) * 5 / 6
    yield "worlds formed", len(formed := events(folder, "regrouped")), "", True
    yield "of those, from a checkpoint", sum("step-" in event["message"] for event in formed), "", True
    yield "alarms of corruption", (alarms := len(events(folder, "corruption"))), "0", not alarms
    error = loss_error(folder, out / "unbroken")
    yield f"largest relative error of {settings['steps']} losses", error, "under 1e-4", error < 1e-4
    ours, theirs = (load_file(out / name / "model/model.safetensors") for name in ("chaos", "unbroken"))
    error = max(float((ours[name] - weight).norm() / weight.norm()) for name, weight in theirs.items())
    yield "largest relative error of a final weight", error, "under 1e-4", error < 1e-4
    started = (process for process in psutil.process_iter(["cmdline"]) if process.pid not in before)
    strays = sum("trainer.workers.server" in " ".join(process.info["cmdline"]) for process in started)
    yield "stray processes", strays, "0", not strays


def _fail_on_schedule(folder: Path, fail: Callable[[int], None]) -> int:
    """Returns the tokens of the steps that were gained, and kept, in FAILURES periods."""
    first, start = steps(folder)[-1]["step"], time.monotonic()
    for failure in range(FAILURES):
        time.sleep(max(start + (failure + 1 / 3) * PERIOD_S - time.monotonic(), 0))
        fail(failure)
    time.sleep(start + FAILURES * PERIOD_S - time.monotonic())
    return (steps(folder)[-1]["step"] - first) * FOUR["global_batch"] * FOUR["seq_len"]


def under_failures(out: Path, name: str) -> int:
    """Returns the tokens that were kept. Unless the run is "nonuniform", each failure takes a whole replica."""

    def fail(failure: int) -> None:
        pids = workers(out / name)
        for rank in {failure} | ({failure ^ 1} if name != "nonuniform" else set()):
            os.kill(pids[rank], signal.SIGKILL)

    fields = {**FOUR, "fallbacks": [{"world_size": 2, "default": {"tp": 2}}]}
    with endless(out, name, fields, "--rejoin-after", f"{REPAIR_S}s"):
        return _fail_on_schedule(out / name, fail)


def failures(out: Path) -> Figures:
    tokens = {}
    for name in ("nonuniform", "drop the replica"):
        started = time.monotonic()
        tokens[name] = under_failures(out, name)
        if name == "nonuniform":
            outside_s, account = time.monotonic() - started, load_account(out / name)
    seconds = account.seconds
    running_s = account.wall_s - seconds["start_up"]
    share = (seconds["recovery"] + seconds["repeated_work"]) / running_s
    yield "recovery, rejoining and repeated work, of the time after start-up", share, "under 0.03", share < 0.03
    for cause in ("productive", "lost_capacity", "straggler_waits"):
        yield f"{cause}, of the time after start-up", seconds[cause] / running_s, "", True
    yield "goodput, start-up included", account.goodput, "", True
    error = abs(sum(seconds.values()) / outside_s - 1)
    yield "the causes' sum, off the process's life as timed from outside", error, "0.01 at most", error <= 0.01
    for name, count in tokens.items():
        yield f"thousand tokens kept in {FAILURES * PERIOD_S} s: {name}", count / 1000, "", True


def _rate(folder: Path, wait: Callable[..., None], count: int) -> float:
    wait(count)
    return count / sum(line["step_time_s"] for line in steps(folder)[-count:])


def straggler(out: Path) -> Figures:
    cores, rates = sorted(os.sched_getaffinity(0))[:2], {}
    spin = f"import os; os.sched_setaffinity(0, [{cores[1]}])\nwhile True: pass"
    for option in ("--no-rebalance", "--rebalance"):
        folder = out / option.strip("-")
        with endless(out, folder.name, {"world_size": 2, "global_batch": 12, "seq_len": 128}, option) as wait:
            for pid, core in zip(workers(folder), cores, strict=True):
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, [core])
            if option == "--rebalance":
                time.sleep(500 * steps(folder)[-1]["step_time_s"] * 0.8)
                wait(lambda folder=folder: len(steps(folder)) > 503)
                calm = len(events(folder, "rebalanced") + events(folder, "slow_rank"))
            with subprocess.Popen([sys.executable, "-c", spin]) as busy:
                slowed_at = len(steps(folder))
                wait(12)
                rates[option] = _rate(folder, wait, 30)
                busy.kill()
            freed_at = len(steps(folder))
            wait(25 * (option == "--rebalance"))
    named = [event["step"] - slowed_at for event in events(folder, "slow_rank") if event["rank"] == 1]
    yield "rebalancings and namings in 500 calm steps", calm, "0", not calm
    yield "steps until the slow rank is named", (x := min(named, default=np.inf)), "10 at most", x <= 10
    gain = rates["--rebalance"] / rates["--no-rebalance"]
    yield "throughput over that with no rebalancing", gain, "1.3 or more", gain >= 1.3
    back = [event["step"] - freed_at for event in events(folder, "rebalanced") if len(set(event["tokens"])) == 1]
    yield "steps until the tokens move back", min(back, default=np.inf), "", bool(back)


def _congest(out: Path) -> list[float]:
    fields = {"world_size": 2, "global_batch": 2, "seq_len": 64, "fallbacks": [{"world_size": 2, "default": {"tp": 2}}]}
    folder = out / "link"
    with endless(out, folder.name, fields) as wait:
        wait(20)
        subprocess.run(
            shlex.split("tc qdisc change dev lo root tbf rate 200mbit burst 256kb latency 100ms"), check=True
        )
        slowed_at = len(steps(folder))
        wait(lambda: events(folder, "regrouped"))
        before_s, rate = steps(folder)[-2]["step_time_s"], _rate(folder, wait, 20)
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
        freed = time.monotonic()
        wait(lambda: len(events(folder, "regrouped")) == 2)
        return [events(folder, "slow_link")[0]["step"] - slowed_at, rate * before_s, time.monotonic() - freed]


def link(out: Path) -> Figures:
    """The link falls from 1 Gbit/s to 200 Mbit/s under data parallelism, whose fallback is degree 2."""
    named, gain, back_s = over("1gbit", "benchmarks.faults.goodput._congest", out)
    yield "steps until the slow link is named", named, "at most 10", named <= 10
    yield "throughput after the switch, over that before it", gain, "over 1", gain > 1
    yield "time until the plan returns, s", back_s, "", True


def busy(out: Path) -> Figures:
    """Healthy links, on a host where a process that never rests comes onto each core after the first steps."""
    with endless(out, "busy", {"world_size": 2, "global_batch": 4, "seq_len": 32}) as wait, ExitStack() as stack:
        wait(10)
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        wait(500)
    yield "link alarms in 500 steps", (alarms := len(events(out / "busy", "slow_link"))), "0", alarms == 0


if __name__ == "__main__":
    cases = {"kills": kills, "chaos": chaos} | {f"chaos {plan}": partial(chaos, plan=plan) for plan in SECONDED}
    report(cases | {"failures": failures, "straggler": straggler, "link": link, "busy": busy})
