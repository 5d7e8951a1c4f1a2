"""The cost model on uneven documents: its error here, and what it predicts for a cluster."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.gpu.roofline import Roofline
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.job import JobData, make_request, place, profile_job
from autotune.planner.planner import Planner
from autotune.report.display import Display
from benchmarks import race
from benchmarks.documents.lengths import CONTEXT, full_rows
from benchmarks.link import CACHING
from profiles.data.sample import DataSample, open_sample
from trainer import Plan
from trainer.data.workload import Workload
from trainer.engine.engine import Engine
from trainer.layout.documents.load import DocumentLoad, histogram
from trainer.layout.documents.step import Placer
from trainer.layout.documents.work import Documents, Rates
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.run.config.data import as_batch
from trainer.run.config.settings import Settings
from trainer.step_size import StepSize
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

STAGES = [{"ranks": [0], "layers": 1}, {"ranks": [1], "layers": 1}]
PLANS = {
    "tp 1": {},
    "tp 2": {"default": {"tp": 2, "chunks": 2}},
    "MLP tp 2": {"blocks": {"*.mlp": {"tp": 2}}},
    "recomputed": {"default": {"recompute": True}},
    "ZeRO-3, 2 micro-batches": {"zero": 3, "micro_batches": 2},
    "a pipeline": {"stages": STAGES, "micro_batches": 4},
}


def _epoch(worker: Worker, source: ModelSource, plans: dict[str, Plan], sample: DataSample) -> dict[str, race.Timing]:
    batches = sample.data.batches()
    engines = {name: Engine(source, plan) for name, plan in plans.items()}
    steps = {name: lambda batch, engine=engine: engine.step(batch).loss for name, engine in engines.items()}
    epoch = [as_batch(batches.read(step), source.shape) for step in range(batches.order.steps_in(1))]
    return race.take_turns(worker, steps, [epoch[-1].taken(slice(512)), *epoch])


def errors(model: str, lengths: np.ndarray, tokens: int, folder: Path) -> dict[str, tuple[float, float]]:
    """Returns each plan's predicted and measured time for an epoch of these documents, on 2 ranks."""
    os.environ.update(CACHING)
    ids = torch.randint(3, find_model(model).shape.vocabulary, (lengths.sum(),)).numpy()
    ids[lengths.cumsum() - 1] = find_model(model).text_config.eos_token_id
    np.save(folder / "ids.npy", ids)
    settings, display = Settings(data=(str(folder / "ids.npy"),), data_cache=folder / "cache"), Display(quiet=True)
    data = JobData(settings, folder, display.bar)
    request = make_request(None, model, 2, None, None, 0, True, False, data=data, tokens=tokens)
    source, size = request.source, request.size
    sample = open_sample(data.sources, settings, source, size, 2, folder, False, display.bar)
    plans = {name: Plan(world_size=2, **size._asdict(), **fields) for name, fields in PLANS.items()}
    with Supervisor() as supervisor:
        job = place(supervisor, request, data=sample)
        costs = CostModel(profile_job(supervisor, job, folder / "log", display), source.shape, job.rows, job.row_length)
        timings = supervisor.call(_epoch, source, plans, sample, world_size=2, device_type="cpu", log=folder / "log")[0]
    steps = lengths.sum() / (tokens * sample.workload.load.filled)
    predicted_s = {name: steps * costs.predict(resolve(plan, source.shape)).step_time_s for name, plan in plans.items()}
    return {name: (predicted_s[name], sum(timings[name].times_s[1:])) for name in plans}


def cluster_times_s(model: Path, lengths: np.ndarray, ranks: int, rows: int) -> dict[str, tuple[float, str]]:
    """Predicts the best plan with placed documents, and the best with full rows of 128K that go to ranks in order.

    The cost model takes a step's work to be even. So each time gets the wait for the busiest replica, by the count of
    arithmetic in real steps.
    """
    source, cluster = find_model(model, weights=False), PlannedCluster(HardwareOptions("h100-sxm"))
    steps, rates = full_rows(lengths, rows, CONTEXT), Rates.of(source.shape)
    load = DocumentLoad(histogram(np.concatenate([row for step in steps for row in step])), CONTEXT)
    row_costs = np.array([[rates.costs(*[np.array(row)] * 2).sum() for row in step] for step in steps])

    def best(size: tuple[int, int], workload: Workload) -> tuple[float, str]:
        costs = Roofline(cluster.gpu, cluster.network, Arithmetic(source, CONTEXT, workload))
        limit_bytes = int(cluster.limits(1).most / (1 + cluster.memory_error))
        planner, found = Planner(Topology(costs, cluster.hosts(ranks)), source.shape, *size, limit_bytes), []
        for each in planner.candidates(1000):
            layout, parts_s = planner.space.layout(each.strategy), each.prediction.parts_s
            busy_s = sum(time_s for part, time_s in parts_s.items() if part[0] in ("compute", "recompute"))
            uneven = placed(layout) if workload.load else in_order(layout)
            found.append((each.time_s + busy_s * (uneven - 1), each.strategy.words))
        return min(found)

    def placed(layout: Layout) -> float:
        placer, own = Placer(layout), np.concatenate(steps[0])
        documents = Documents(own.cumsum() - own, own, own)
        parts = placer.micro_batches(documents, rows * CONTEXT)
        return sum(placer.place(documents, chosen, 0).slowest for chosen in parts) / row_costs[0].sum()

    def in_order(layout: Layout) -> float:
        """Replicas wait for each other once a step, or in each micro-batch if they gather weights together."""
        replicas = min(len(layout.groups["layers.0.attn"]), rows // layout.micro_batches)
        parts = [np.array_split(own, replicas, 1) for own in np.array_split(row_costs, layout.micro_batches, 1)]
        by_replica = np.array([[each.sum(1) for each in own] for own in parts])
        slowest = by_replica.max(1).sum(0) if 3 in layout.having("zero").values() else by_replica.sum(0).max(0)
        return slowest.sum() * replicas / row_costs.sum()

    size, in_rows = StepSize(None, CONTEXT, rows * CONTEXT).in_rows(ranks), Workload(CONTEXT, load.lengths)
    return {
        "rows": best((rows, CONTEXT), in_rows),
        "placed": best(size, replace(in_rows, row_length=size[1], load=load)),
    }
