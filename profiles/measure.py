"""Makes a profile: one launch that measures the blocks and the collectives."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from profiles.blocks import Probe, measure_probe, plan_probes
from profiles.collectives import Sweep, measure_overlap, measure_sweep, plan_sweeps, summarize
from profiles.data.attention import LongDocuments
from profiles.data.sample import DataSample
from profiles.devices import usable_memory_bytes
from profiles.format import BlockSample, Hardware, OffloadSample, OptimizerSample, Profile
from profiles.offload import measure_offload
from profiles.speeds import measure_speeds
from trainer.comm.world import default_precision
from trainer.errors import RunError
from trainer.models.source import ModelSource
from trainer.plan import split_key
from trainer.units import format_bytes
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

SILENCE_S = 1800


def measure_profile(
    supervisor: Supervisor,
    source: ModelSource,
    hardware: Hardware,
    rows: int,
    seq_len: int,
    log: Path,
    on_progress: Callable[[float], None],
    hurry_at: float = math.inf,
    fused: bool = False,
    data: DataSample | None = None,
) -> Profile:
    """From `hurry_at`, on time.monotonic()'s clock, each block is timed once only.

    The blocks run on rows of `data`, or else on random tokens.
    """
    world_size, limit_bytes = len(hardware.devices), usable_memory_bytes(hardware)
    row_length = data.workload.row_length if data else seq_len
    probes = plan_probes(
        source.shape, hardware.ranks_by_host, rows, row_length, fused, bool(data and data.workload.load)
    )
    sweeps = plan_sweeps(hardware.ranks_by_host)
    results = supervisor.call(
        _measure_rank,
        *(source, probes, sweeps, row_length, limit_bytes, hurry_at - time.monotonic(), data),
        world_size=world_size,
        device_type=hardware.device_type,
        log=log,
        silence_s=SILENCE_S,
        on_report=on_progress,
    )
    _, swept, overlap, speeds = results[0]
    samples = [_scaled(s, speeds[rank] if speeds else 1) for rank, (own, *_) in enumerate(results) for s in own]
    offloads = [sample for own, *_ in results for sample in own if isinstance(sample, OffloadSample)]
    blocks = _merge([sample for sample in samples if isinstance(sample, BlockSample)])
    if source.shape.classes.keys() - {sample.block for sample in blocks}:
        raise RunError(
            f"One layer of this model, with its vocabulary and one sequence of {row_length} tokens, does not fit in "
            f"{format_bytes(limit_bytes)} a rank at any degree. Use more ranks or a shorter --seq-len."
        )
    return Profile(
        **source.job_fields,
        model_fingerprint=source.shape.fingerprint,
        world_size=world_size,
        seq_len=seq_len,
        global_batch=rows,
        batch_tokens=data.data.order.step_tokens if data and data.data.order and data.workload.load else None,
        data=data.record if data else None,
        precision=default_precision(hardware.device_type),
        compiled=fused or None,
        software={package: version(package) for package in ("torch", "transformers")},
        hardware_fingerprint=hardware.fingerprint,
        hardware=hardware,
        overlap=overlap,
        speeds=speeds,
        links=[summarize(sweep) for sweep in swept],
        optimizer=[sample for sample in samples if isinstance(sample, OptimizerSample)],
        offload=max(offloads, key=lambda sample: sample.byte_s),
        blocks=blocks,
        collectives=[sample for sweep in swept for sample in sweep],
    )


def _measure_rank(
    worker: Worker,
    source: ModelSource,
    probes: list[Probe],
    sweeps: list[Sweep],
    seq_len: int,
    limit_bytes: int,
    hurry_after_s: float,
    data: DataSample | None = None,
) -> tuple[list[Any], list[Any], float, list[float] | None]:
    hurry_at = time.monotonic() + hurry_after_s  # Each host has a clock of its own.
    samples, swept, overlap = [], [], measure_overlap(worker)
    speeds = measure_speeds(worker)
    own = data.typical_rows(source.shape, max(max(probe.rows) for probe in probes)) if data else None
    for done, task in enumerate([*sweeps, *probes], 1):
        if isinstance(task, Probe):
            samples += measure_probe(worker, source, task, seq_len, limit_bytes, hurry_at, own)
        elif isinstance(task, Sweep):
            swept.append(measure_sweep(worker, task))
        worker.report(done / (len(probes) + len(sweeps)) if worker.rank == 0 else None)
    if own and data and data.workload.load:
        long = LongDocuments(source.shape, data.workload.load, own, worker.device)
        samples = [long.added_to(each) if isinstance(each, BlockSample) else each for each in samples]
    return [*samples, measure_offload(worker.device)], swept, overlap, speeds


def _scaled(sample: BlockSample | OptimizerSample, factor: float) -> BlockSample | OptimizerSample:
    return sample.model_copy(update={key: value * factor for key, value in sample if key.endswith("_s") and value})


def _merge(samples: list[BlockSample]) -> list[BlockSample]:
    """Where several ranks or probes measured one point, it takes their mean time and their most memory.

    Under ep the ranks' loads differ by the routing, and the group waits for the busiest.
    """
    points = defaultdict(list)
    for sample in samples:
        point = sample.block, sample.split, str(sample.recompute), sample.degree, sample.units, sample.tokens
        points[point].append(sample)
    merged = []
    for _, same in sorted(points.items()):
        of_times = max if split_key(same[0].split) == "ep" else fmean
        fields: dict[str, Any] = {key: max(getattr(s, key) for s in same) for key in ("saved_bytes", "peak_bytes")}
        for key in ("forward_s", "backward_s"):
            fields[key] = None if same[0].recompute else of_times([getattr(s, key) for s in same])
        merged.append(same[0].model_copy(update=fields))
    return merged
