"""Any plan's predicted figures on a cluster, and their words."""

import math
import warnings
from collections import defaultdict
from dataclasses import replace

from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.hardware import HOST_BYTES, HardwareOptions, PlannedCluster
from autotune.cost.model import CostModel, Prediction
from autotune.cost.ranges import Ranges, range_words
from autotune.cost.symmetry import reduce_layout
from autotune.cost.topology import Topology
from autotune.strategy import on_blocks
from profiles.data.sample import DataSample
from trainer.data.workload import Workload
from trainer.errors import InputError
from trainer.layout.shards import Layout
from trainer.limits import MemoryLimits, sizes_words
from trainer.models.source import ModelSource
from trainer.plan import Plan, Predicted, split_key
from trainer.run.config.prepare import model_of
from trainer.step_size import StepSize
from trainer.units import SECONDS, counted, format_bytes, format_seconds

MOST_SHOWN = 16  # More peaks than this are only in the JSON.


def model_to_predict(plan: Plan, model: str | None, trusted: bool) -> tuple[ModelSource, tuple[int, int]]:
    """Returns the model, with the number of sequences in the plan's step and their length."""
    if not plan.size:
        raise InputError(
            f"{plan.origin}: a prediction needs seq_len and global_batch, or batch_tokens. Add them to the plan, or "
            "give them to `autotune predict` as options."
        )
    return model_of(plan, model, trusted, weights=False), plan.size.in_rows(plan.world_size, has_documents=False)


def predict_layout(layout: Layout, topology: Topology, rows: int, seq_len: int) -> Prediction:
    small, reduced = reduce_layout(layout, topology)
    found = CostModel(reduced, layout.shape, rows, seq_len).predict(small)
    return replace(found, rank_peaks_bytes=[found.rank_peaks_bytes[rank] for rank in reduced.stand_ins])


def by_formula(source: ModelSource, layout: Layout, rows: int, seq_len: int) -> Prediction:
    """Predicts for H100s in hosts of 8. The memory holds for any GPU."""
    topology = PlannedCluster(HardwareOptions("h100-sxm")).topology(source, seq_len, layout.world_size)
    return predict_layout(layout, topology, rows, seq_len)


def figures(
    layout: Layout,
    cluster: PlannedCluster,
    source: ModelSource,
    size: StepSize,
    limits: MemoryLimits,
    tokens: int | None,
    data: DataSample | None = None,
) -> tuple[Predicted, list[str]]:
    """Returns the figures and the lines that report them."""
    world_size, seq_len = layout.world_size, size.seq_len
    load = data.workload if data else Workload.plain(seq_len)
    placed = cluster.profile.documents if cluster.profile else load.load
    rows, length = size.in_rows(world_size, bool(placed))
    if size.batch_tokens and placed:
        load = replace(load, row_length=length, documents=placed.lengths)
    prediction, doubted = (
        predict_layout(layout, cluster.topology(source, seq_len, world_size, doubting, data), rows, load.row_length)
        for doubting in (False, True)
    )
    if far := doubted.step_time_s > prediction.step_time_s:
        warnings.warn(
            f"The network's times were measured on at most {cluster.network.measured_ranks} ranks, and this plan has "
            "collectives on far more, so its range takes in slower links. Give --links from the whole cluster.",
            stacklevel=2,
        )
    padded_rate = rows * load.row_length * (placed.filled if placed else 1) / prediction.step_time_s
    rate = padded_rate * load.filled_share  # As in training, padding does not count as tokens.
    flops = padded_rate * Arithmetic(source, seq_len, load).token_flops
    ranges, days = cluster.ranges(source), tokens / rate / SECONDS["d"] if tokens else None
    ranges = ranges._replace(time=(ranges.time[0], max(ranges.time[1], doubted.step_time_s / prediction.step_time_s)))
    predicted = Predicted(
        step_time_range_s=[factor * prediction.step_time_s for factor in ranges.time],
        days_range=[factor * days for factor in ranges.time] if days else None,
        peak_memory_range_bytes=[round(factor * prediction.peak_memory_bytes) for factor in ranges.memory],
        step_time_s=prediction.step_time_s,
        peak_memory_bytes=prediction.peak_memory_bytes,
        tokens_per_s=rate,
        mfu=flops / peak_flops if (peak_flops := cluster.flops(world_size)) else None,
        days=days,
        hardware=cluster.words(world_size),
        memory_limit_bytes=limits.most,
        peak_memory_bytes_by_rank=list(prediction.rank_peaks_bytes),
        offloaded_bytes=max(prediction.offloaded_bytes) or None,
        step_time_at_most_s=doubted.step_time_s if far else None,
    )
    memory = _memory_words(prediction, limits, cluster.memory_error, ranges, max(cluster.hosts(world_size)))
    return predicted, _words(predicted, prediction, memory, ranges, tokens)


def _memory_words(
    prediction: Prediction, limits: MemoryLimits, error: float, ranges: Ranges, ranks_on_host: int
) -> list[str]:
    def fit(share: float) -> str:
        if share > 1:
            return " It would not fit."
        return f" It may not fit, since that leaves under {error:.0%} of headroom." if share * (1 + error) > 1 else ""

    peaks, most = prediction.rank_peaks_bytes, format_bytes(prediction.peak_memory_bytes)
    verdict = fit(max(peak / limits.at(rank) for rank, peak in enumerate(peaks)))
    if limits.unequal:
        lines = [
            f"Predicted memory by rank: {sizes_words(peaks)} at the peak, of {sizes_words(limits.by_rank)}.{verdict}"
        ]
    else:
        lines = [f"Predicted memory: {most} a rank at the peak, of {format_bytes(limits.most)}.{verdict}"]
        if 0 < (by_rank := sizes_words(peaks)).count(",") < MOST_SHOWN:
            lines.append(f"Predicted peaks by rank: {by_rank}.")
    lines.append(
        f"The highest peak's range is {range_words(prediction.peak_memory_bytes, ranges.memory, format_bytes)}."
    )
    if offloaded := max(prediction.offloaded_bytes) * ranks_on_host:
        host = limits.host_bytes * ranks_on_host
        of = (
            f"an assumed {format_bytes(host)} (--host-memory)"
            if math.isclose(host, HOST_BYTES, rel_tol=1e-6)
            else format_bytes(host)
        )
        lines.append(f"Predicted offloading: {format_bytes(offloaded)} a host, of {of}.{fit(offloaded / max(host, 1))}")
    return lines


def _words(
    predicted: Predicted, prediction: Prediction, memory: list[str], ranges: Ranges, tokens: int | None
) -> list[str]:
    used = f", {predicted.mfu:.1%} MFU" if predicted.mfu else ""
    shares: dict[str, float] = defaultdict(float)
    for (cause, *_), seconds in prediction.parts_s.items():
        shares[PARTS[cause]] += seconds / prediction.step_time_s
    parts = (f"{name} {share:.0%}" for name, share in sorted(shares.items(), key=lambda s: -s[1]) if share >= 0.005)
    lines = [
        f"Predicted: {format_seconds(predicted.step_time_s)} a step, {predicted.tokens_per_s:,.0f} tokens/s{used}.",
        f"The step's range is {range_words(predicted.step_time_s, ranges.time, format_seconds)}.",
        *memory,
        f"Predicted shares of a step: {', '.join(parts)}.",
    ]
    if predicted.step_time_at_most_s:
        lines[1] += " It allows for collectives on more ranks than were measured."
    if tokens and predicted.days:
        days = (
            f"{_days_words(predicted.days)} days, in a range of {range_words(predicted.days, ranges.time, _days_words)}"
        )
        lines.append(f"Predicted for {tokens:,} tokens: {days}, with no failure.")
    return [*lines, ranges.words]


def _days_words(days: float) -> str:
    return f"{days:,.1f}" if days >= 1 else f"{days:.2g}"


PARTS = {
    "compute": "compute",
    "recompute": "recomputation",
    "tp": "traffic inside groups",
    "zero": "ZeRO traffic",
    "packing": "ZeRO traffic",
    "offload": "offloading",
    "gradient": "gradient traffic",
    "optimizer": "optimizer",
    "bubble": "pipeline bubble",
    "edges": "pipeline traffic",
}


def mesh_words(layout: Layout) -> str:
    """Describes a layout, as in "attn: cp 8 × dp 8; mlp: dp 64; 2 stages; 4 micro-batches"."""
    by_kind: dict[str, dict[str, None]] = {}
    for block in layout.shape.blocks:
        groups, key = layout.groups[block.name], split_key(layout.options_of(block.name).split)
        degree = max(map(len, groups))
        by_kind.setdefault(block.kind, {})[f"{f'{key} {degree} × ' if degree > 1 else ''}dp {len(groups)}"] = None
    meshes = {kind: " or ".join(found) for kind, found in by_kind.items()}
    parts = [f"{kind}: {mesh}" for kind, mesh in meshes.items()] if len(set(meshes.values())) > 1 else [meshes["embed"]]
    passes = f"{layout.micro_batches} {'micro-batches' if layout.micro_batches > 1 else 'micro-batch'}"
    chunks = on_blocks("chunks", layout.having("chunks"))
    stages = counted(len(layout.stages), "stage")
    stages += f", interleaved as {len(layout.virtual_stages)}" * layout.schedule.interleaved
    return "; ".join([*parts, stages + ", zero-bubble" * layout.schedule.zero_bubble, passes, *chunks])
