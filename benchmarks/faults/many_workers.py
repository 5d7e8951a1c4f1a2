"""The real supervisor, against simulated workers that speak its protocol: python -m benchmarks.faults.many_workers

One process holds the far end of every worker's line, and trains nothing. Starting the workers, and all that they do
among themselves, is left out. It needs a hard limit of open files above the number of ranks.
"""

import os
import pickle
import resource
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.planner.replan import Advice
from benchmarks.report import MODELS, Figures, report
from trainer import Plan
from trainer.layout.ranges import partition
from trainer.limits import MemoryLimits
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.run import protocol
from trainer.run.config.data import RunData
from trainer.run.config.identity import FIXED
from trainer.run.config.prepare import TrainingJob
from trainer.run.config.settings import Settings
from trainer.run.controller import recovery
from trainer.run.records.lease import Lease
from trainer.workers import messages
from trainer.workers.supervisor import Supervisor

HOST, LOST, SLOW = 8, 21, 42  # The ranks on a host, the worker that is lost, and the one that then slows down.
LIMIT_BYTES = 72 * 2**30


@dataclass
class Simulated:
    """What a simulated run has cost. The times are the supervisor's own processor time."""

    steps_s: list[float] = field(default_factory=list)
    plan_s: float = 0.0  # From the loss's event until every survivor has been sent its Join.
    plan_wall_s: float = 0.0
    rebalanced: bool = False
    worlds: list[int] = field(default_factory=list)
    regrouped: str = ""
    most_bytes: int = 0  # Of a message to any rank but the first.


class Crowd:
    """The workers and their server. A step begins when all have been told to go, and no order has come for a while."""

    def __init__(self, server: Connection, steps: int, slows: bool) -> None:
        self.server, self.steps, self.slows, self.step, self.most_bytes = server, steps, slows, 0, 0
        self.pipes: dict[int, Connection] = {}
        self.workers: dict[int, int] = {}  # By descriptor.
        self.ranks: dict[int, int] = {}
        self.going: set[int] = set()
        self.epoll, self.pausing, self.width = select.epoll(), False, 1.0
        self.epoll.register(server, select.EPOLLIN)

    def run(self) -> None:
        while True:
            ready = self.epoll.poll(0.3 if len(self.pipes) > 1000 else 0.03, len(self.pipes) + 1)
            for descriptor, _ in ready:
                if descriptor == self.server.fileno():
                    self.serve(self.server.recv())
                elif (worker := self.workers[descriptor]) in self.pipes:
                    self.follow(worker, self.pipes[worker].recv_bytes())
            if not ready and self.going and len(self.going) == len(self.pipes):
                self.make_step()

    def serve(self, order: Any) -> None:
        match order:
            case messages.Fork(worker):
                self.pipes[worker] = pipe = Connection(recv_handle(self.server))
                self.workers[pipe.fileno()] = worker
                self.epoll.register(pipe, select.EPOLLIN)
                pipe.send(messages.Hello())
                self.server.send(os.getpid())
            case messages.End():
                self.server.send("was switched off")
            case messages.Release():
                self.server.send(None)
                sys.exit(print(self.most_bytes))

    def follow(self, worker: int, pickled: bytes) -> None:
        answer: Any = None
        match pickle.loads(pickled):
            case protocol.Join(rank=rank, briefing=briefing):
                self.ranks[worker], answer = rank, protocol.Ready()
                self.width = min(briefing.plan.widths or [1]) if briefing else self.width
            case protocol.Go():
                self.going.add(worker)
            case messages.Request("pause", wanted):
                self.pausing = wanted
            case messages.Fence():
                self.going.discard(worker)
                answer = messages.Fenced()
            case messages.Break():
                answer = messages.Standing(self.step)
            case protocol.TimeLinks():
                return self.pipes[worker].send(protocol.LinkTimes({}))  # Only a small world has these.
            case protocol.Settle() | protocol.Reshare() | protocol.Finish():
                answer = protocol.Done()
        self.most_bytes = max(self.most_bytes, len(pickled) if self.ranks.get(worker) else 0)
        if answer:
            self.pipes[worker].send(answer)

    def make_step(self) -> None:
        if self.step == self.steps // 2 and LOST in self.pipes:
            self.epoll.unregister(self.pipes[LOST])
            self.pipes.pop(LOST).close()
            return self.going.clear()
        self.step += 1
        works_s = 1.0, 2 * self.width if self.slows and LOST not in self.pipes else 1.0
        usual, slow = (
            protocol.StepReport(self.step, 1.0, 1.0, 2.2, {"work": s, "wait": 2.1 - s, "update": 0.1}, 9, 9).packed()
            for s in works_s
        )
        for worker in self.going:
            self.pipes[worker].send_bytes(slow if worker == SLOW else usual)
        if self.pausing or self.step == self.steps:
            while self.going:
                self.pipes[self.going.pop()].send(protocol.Paused(False, {}))


@contextmanager
def _crowd(steps: int, slows: bool, found: Simulated) -> Iterator[Any]:
    """Stands in for the Launcher."""
    ours, theirs = Pipe()
    words = [sys.executable, "-m", "benchmarks.faults.many_workers", "--crowd", theirs.fileno(), steps, int(slows)]
    options = {"pass_fds": [theirs.fileno()], "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(list(map(str, words)), **options) as crowd:
        theirs.close()

        class Serving:
            close = crowd.kill

            def serve(self, launch: messages.Launch) -> dict[int, Connection]:
                return dict.fromkeys(range(launch.world_size), ours)

        with ours:
            yield Serving()
        found.most_bytes = int(crowd.stdout.read() or 0)


def plan_for(source: ModelSource, ranks: int, count: int) -> Plan:
    """Returns a plan at tp 8 with ZeRO-1 and two copies, in so many stages."""
    cuts = zip(partition(range(ranks), count), partition(range(len(source.shape.layers)), count), strict=True)
    stages = [{"ranks": list(own), "layers": len(layers)} for own, layers in cuts]
    size = {"global_batch": min(2 * ranks, 4096), "seq_len": 4096, "micro_batches": count}
    return Plan(world_size=ranks, default={"tp": HOST}, zero=1, copies=2, stages=stages, **size)


def advice_for(source: ModelSource, plan: Plan) -> Advice:
    """The H100's specifications stand in for a profile."""
    costs = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, 4096, plan.world_size).costs
    return Advice(costs, plan, source.shape, MemoryLimits((LIMIT_BYTES,)))


def simulate(out: Path, ranks: int, model: str, steps: int, slows: bool = False, stages: int = 1) -> Simulated:
    """Runs the supervisor against a crowd, of which a worker is lost after half of the steps."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    source, found, at = find_model(MODELS / f"{model}.json", weights=False), Simulated(), {}
    plan = plan_for(source, ranks, stages)
    out.mkdir(exist_ok=True)
    run = (
        source,
        plan,
        plan.global_batch,
        plan.seq_len,
        Settings(steps=steps),
        RunData(None, None, None, {}),
        "",
        {},
        dict.fromkeys(FIXED),
        None,
        0,
        Lease(out),
    )

    def listen(kind: str, value: Any) -> None:
        now_s = time.process_time()
        if kind == "step":
            found.steps_s += [now_s - at["step"]] if "step" in at else []
            found.worlds += [value["world_size"]] * (value["world_size"] not in found.worlds)
            at["step"] = now_s
        elif kind == "event":
            at[value["event"]] = now_s, time.monotonic()
            found.regrouped = found.regrouped or value["message"] * (value["event"] == "regrouped")
            at.pop("step", None)

    def tell_all(supervisor: Supervisor, order: Any, answer: type) -> None:
        told(supervisor, order, answer)
        if answer is protocol.Ready and "lost" in at and not found.plan_s:
            found.plan_s, found.plan_wall_s = time.process_time() - at["lost"][0], time.monotonic() - at["lost"][1]

    resources = recovery.Resources("cuda", LIMIT_BYTES, advice_for(source, plan), hosts=(HOST,) * (ranks // HOST))
    told = Supervisor._tell_all
    with (
        patch("trainer.workers.supervisor.Launcher", lambda _: _crowd(steps, slows, found)),
        patch.object(Supervisor, "_tell_all", tell_all),
        Supervisor() as supervisor,
    ):
        recovery.train_elastically(TrainingJob(*run), supervisor, resources, listen, time.monotonic(), out / "log")
    found.rebalanced = "rebalanced" in at
    return found


def scaling(out: Path) -> Figures:
    """Llama 3 405B, with no stages and with 8."""
    for ranks, count in ((1024, 1), (4096, 1), (16_384, 1), (16_384, 8)):
        found = simulate(out / f"{ranks}-{count}", ranks, "llama-405b", 60, True, count)
        name, step_s = f"{ranks:,} ranks in {count} stages", median(found.steps_s)
        yield f"{name}: a step, s", step_s, "under 0.2", step_s < 0.2
        yield f"{name}: the longest step, s", max(found.steps_s), "", True
        yield f"{name}: from a loss until all have their orders, s", found.plan_wall_s, "under 2", found.plan_wall_s < 2
        yield f"{name}: of that, the supervisor's own, s", found.plan_s, "", True
        yield f"{name}: whether a slow rank got new widths", found.rebalanced, "1", found.rebalanced
        yield f"{name}: the longest message to a rank but the first, bytes", found.most_bytes, "", True


def solving(out: Path) -> Figures:
    """The solver alone, with nothing solved beforehand. Where it finds no plan, a run shrinks its own."""
    source = find_model(MODELS / "llama-405b.json", weights=False)
    for count in (1, 8):
        for name, damaged in {"a rank": (7,), "a host": (), "ranks of three hosts": (7, 7, 6)}.items():
            advice, start = advice_for(source, plan_for(source, 16_384, count)), time.monotonic()
            found = list(advice(damaged + (HOST,) * (16_384 // HOST - max(len(damaged), 1))))
            taken_s = time.monotonic() - start
            yield f"{count} stages without {name}: {len(found)} plan, s", taken_s, "under 2", taken_s < 2


if __name__ == "__main__":
    if sys.argv[1:2] == ["--crowd"]:
        Crowd(Connection(int(sys.argv[2])), int(sys.argv[3]), sys.argv[4] == "1").run()
    report({"scaling": scaling, "solving": solving})
