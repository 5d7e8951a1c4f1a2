"""Two hosts of 2 CPU ranks each, joined by 1 Gbit/s: python -m benchmarks.tuner.cluster [CASE...]. It needs root."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import race
from benchmarks.faults.goodput import loss_error, steps
from benchmarks.faults.hosts import TwoHosts, kill_tree
from benchmarks.faults.long_run import train, workers
from benchmarks.peers import trainers as peers
from benchmarks.report import MODELS, Figures, report
from benchmarks.speed import best_peer, gain
from profiles.format import load_profile
from trainer import load_plan
from trainer.checkpoint.format import list_checkpoints
from trainer.models.finding import find_model
from trainer.workers.launched import launched
from trainer.workers.supervisor import Supervisor

PEERS = {
    "DDP": peers.ddp,
    "hybrid FSDP2": partial(peers.fsdp2, hosts=2),
    "DTensor TP, DP across": partial(peers.dtensor, hosts=2),
}


def _on_both(hosts: TwoHosts, out: Path, *words: object) -> None:
    if {run.wait() for run in hosts.torchrun((2, 2), out, *words)} != {0}:
        raise RuntimeError((out / "host-0.log").read_text()[-4000:])


def _race(out: Path) -> None:
    """In each launched process."""
    with launched() as cluster, Supervisor(cluster) as supervisor:
        plan = load_plan(out / "plan.json")
        source, size = find_model(plan.model), (plan.global_batch, plan.seq_len)
        supervisor.preload = [source.module, "benchmarks.race"]
        options = {"world_size": 4, "device_type": "cpu", "log": out / "race.log"}
        timings = supervisor.call(race.race, source, size, {"tuned": plan, **PEERS}, 6, **options)[0]
    race.require_same_losses(timings)
    (out / "race.json").write_text(json.dumps({name: t.times_s[race.WARM_UP :] for name, t in timings.items()}))


def tuned(model: str, size: tuple[int, int], pipelined: bool | None, out: Path) -> Figures:
    """`pipelined` says whether the winner should have stages, if that is known."""
    with TwoHosts("1gbit") as hosts:
        job = ["--model", MODELS / f"{model}.json", "--global-batch", size[0], "--seq-len", size[1], "--out", out]
        _on_both(hosts, out, "-m", "autotune", "run", *job, "--trials", 8)
        _on_both(hosts, out, "-m", "benchmarks.tuner.cluster", "--race", out)
    print((out / "host-0.log").read_text())
    for link in load_profile(out / "profile.json").links:
        if link.op == "send_recv":
            where = "between hosts" if link.between_hosts else "inside a host"
            yield f"MB/s for each pair, {where}", link.bandwidth_bytes_per_s / 1e6, "", True
    stages = len({stage.ranks[0] for stage in load_plan(out / "plan.json").stages or ()}) or 1
    yield "stages", stages, {True: "several", False: "1", None: ""}[pipelined], pipelined in (stages > 1, None)
    times_s = json.loads((out / "race.json").read_text())
    yield from ((f"{name}, s a step", median(found), "", True) for name, found in times_s.items())
    over, low, high = gain(times_s, best_peer({"times_s": times_s}))
    yield f"gain over the best peer ({low:.2f} to {high:.2f})", over, "1.4 or more", over >= 1.4


def faults(out: Path) -> Figures:
    """A worker is killed first, and rejoins. The rendezvous is on the host that is not to be killed."""
    fields = {"world_size": 4, "default": {"tp": 2}}
    (plan := out / "four.json").write_text(json.dumps({"model": "demo", "seq_len": 16, "global_batch": 4, **fields}))
    folders = []

    def until(condition: Callable[[], object]) -> float:
        start = time.monotonic()
        while not condition():
            if time.monotonic() - start > 180:
                raise RuntimeError(f"The run hangs. {[log.read_text()[-3000:] for log in out.glob('host-*.log')]}")
            time.sleep(0.05)
        return time.monotonic() - start

    for fault, meet_at in (("the second host", 0), ("the first host", 1), ("the link", 1)):
        folders.append(folder := out / fault)

        def ranks(count: int, folder: Path = folder) -> float:
            return until(lambda: [line["world_size"] for line in steps(folder)[-2:]] == [count] * 2)

        with TwoHosts("1gbit") as hosts:
            words = [
                "train",
                "--plan",
                plan,
                "--steps",
                10**6,
                "--checkpoint-every",
                5,
                "--rejoin-after",
                "2s",
                "--out",
                folder,
            ]
            runs = hosts.torchrun((2, 2), out, "-m", "autotune", *words, meet_at=meet_at, restarts=9)
            until(lambda folder=folder: list_checkpoints(folder / "checkpoints"))
            if fault == "the second host":
                os.kill(workers(folder)[3], signal.SIGKILL)
                yield "a worker is killed: seconds to 2 steps on 3 ranks", ranks(3), "", True
                ranks(4)
            if fault == "the link":
                hosts.run(0, "ip link set link0 down")
            else:
                kill_tree(runs[1 - meet_at])
            yield f"{fault} is lost: seconds to 2 steps on 2 ranks", ranks(2), "", True
            if fault == "the second host":
                hosts.torchrun((0, 2), out, "-m", "autotune", *words, restarts=9)
                yield "it comes back: seconds to 2 steps on 4 ranks", ranks(4), "", True
            if fault == "the link":  # The second host's torchrun starts a run of its own.
                until(lambda: "is in use by a running job" in (out / "host-1.log").read_text())
                starts = len(list(folder.glob("generations/*")))
                yield "starts that wrote while it was cut", starts, "1", starts == 1
                end = len(steps(folder)) + 5
                until(lambda folder=folder, end=end: len(steps(folder)) > end)
    if train(out, "unbroken", {"world_size": 1}, "--steps", max(len(steps(folder)) for folder in folders)).wait():
        raise RuntimeError("The unbroken run failed.")
    error = max(loss_error(folder, out / "unbroken") for folder in folders)
    yield "largest relative error of a loss", error, "under 1e-4", error < 1e-4


if __name__ == "__main__":
    if sys.argv[1:2] == ["--race"]:
        _race(Path(sys.argv[2]))
    else:
        report(
            {
                "deep": partial(tuned, "deep-llama", (16, 48), True),
                "vocabulary": partial(tuned, "large-vocabulary", (4, 64), False),
                "experts": partial(tuned, "few-experts", (4, 128), None),
                "faults": faults,
            }
        )
