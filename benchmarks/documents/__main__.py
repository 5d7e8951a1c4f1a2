"""The capped link and the equal shares of a core need root. All cases but the first need DOCUMENT_LENGTHS."""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.documents import peers
from benchmarks.documents.lengths import CONTEXT, full_rows, real_lengths
from benchmarks.documents.predictions import cluster_times_s
from benchmarks.documents.races import Floor, Steps
from benchmarks.link import over
from benchmarks.race import WARM_UP
from benchmarks.report import MODELS, Figures, paired_interval, report
from trainer import Plan
from trainer.layout.documents.step import Placer
from trainer.layout.documents.work import Documents
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model

LLAMA, HYBRID = (str(MODELS / f"{name}.json") for name in ("long-llama", "small-hybrid"))
STEPS = 6


def _race(link: str, model: str, ranks: int, contenders: dict[str, Any], steps: Steps) -> dict[str, list[float]]:
    warm_up = [[[128, 384]] * len(steps[0])] * WARM_UP
    return over(link, "benchmarks.documents.races.run", model, ranks, contenders, warm_up + steps)


def two_rows(_: Path) -> Figures:
    contenders = {"floor": Floor(), "placed": Plan(world_size=2), "in rows": Plan(world_size=2, placement="rows")}
    contenders["cp 2"] = Plan(world_size=2, placement="rows", default={"cp": 2, "chunks": 2})
    times_s = _race("1gbit", LLAMA, 2, contenders, [[[4096], [256] * 16]] * 10)
    for name in list(contenders)[1:]:
        ratio, low, high = paired_interval(times_s[name], times_s["floor"])
        ours = name == "placed"
        yield (
            f"{name}: time over the floor ({low:.2f} to {high:.2f})",
            ratio,
            "1.1 or less" * ours,
            ratio <= 1.1 or not ours,
        )


def _fixed_plans(model: str) -> Iterator[tuple[str, Plan]]:
    experts = {"*.mlp": {"ep": 4, "chunks": 2}} if model == HYBRID else {}
    yield "placed", Plan(world_size=4, blocks=experts)
    for name, default in {"tp 1": {}, "cp 2": {"cp": 2, "chunks": 2}, "cp 4": {"cp": 4, "chunks": 2}}.items():
        yield f"rows, {name}", Plan(world_size=4, placement="rows", default=default, blocks=experts)


def corpus(link: str, model: str, scale: int, _: Path) -> Figures:
    """The lengths shrink with the model's widths, which keeps attention's share of the arithmetic."""
    contenders: dict[str, Any] = dict(_fixed_plans(model))
    aimed = (link, model) == ("1gbit", LLAMA)
    contenders |= {"floor": Floor()} if aimed else {}
    if model == LLAMA:
        contenders |= {"FSDP2": peers.fsdp2, "TRL": peers.trl}
        contenders |= {"Ulysses": peers.ulysses} if find_spec("deepspeed") else {}
    steps = full_rows(real_lengths(20_000, scale, 0), 4, CONTEXT // scale)[:STEPS]
    totals_s = {name: sum(own) for name, own in _race(link, model, 4, contenders, steps).items()}
    for name, total_s in totals_s.items():
        yield f"{name}: tokens/s", STEPS * 4 * CONTEXT / scale / total_s, "", True
    ours_s = totals_s.pop("placed")
    if aimed:
        yield "time over the floor", ours_s / totals_s.pop("floor"), "", True
    for words, target, fixed in (("fixed plan", 1.25, True), ("other trainer", 2, False)):
        if others_s := [total_s for name, total_s in totals_s.items() if name.startswith("rows") == fixed]:
            gain = min(others_s) / ours_s
            yield f"gain over the best {words}", gain, f"{target} or more" * aimed, gain >= target or not aimed


def placing(_: Path) -> Figures:
    shape, lengths = find_model(MODELS / "llama-8b.json", weights=False).shape, real_lengths(100_000, 1, 0)
    documents = Documents(lengths.cumsum() - lengths, lengths, lengths - 1)
    for count in (1, 4, 16):
        placer = Placer(resolve(Plan(world_size=1024, micro_batches=count), shape))
        placer.pools(0)
        start = time.perf_counter()
        parts = placer.micro_batches(documents, lengths.sum())
        slowest, taken_s = sum(placer.place(documents, own, 0).slowest for own in parts), time.perf_counter() - start
        yield f"100,000 documents, 1,024 ranks, {count} micro-batches: s", taken_s, "under 0.5", taken_s < 0.5
        yield "its imbalance", slowest / placer.rates.costs(lengths, lengths - 1).sum(), "", True


def cost_model(folder: Path) -> Figures:
    lengths = real_lengths(600, 16, 1)
    lengths = lengths[lengths.cumsum() < 5 * 8192]
    found = over("1gbit", "benchmarks.documents.predictions.errors", LLAMA, lengths, 8192, folder)
    for name, (predicted_s, measured_s) in found.items():
        yield f"{name}: predicted over measured", predicted_s / measured_s, "", True
    error = median(abs(np.divide(*pair) - 1) for pair in found.values())
    yield "median error", error, "0.08 or less", error <= 0.08


def cluster(_: Path) -> Figures:
    """Llama 8B at 128K on 64 H100s, with 4M tokens a step."""
    found = cluster_times_s(MODELS / "llama-8b.json", real_lengths(60_000, 1, 0), 64, 32)
    for name, (time_s, words) in found.items():
        yield f"{name}, {words}: predicted s", time_s, "", True
    yield "predicted gain", found["rows"][0] / found["placed"][0], "", True


if __name__ == "__main__":
    races = {"llama": ("1gbit", LLAMA, 16), "llama-loopback": ("loopback", LLAMA, 16), "hybrid": ("1gbit", HYBRID, 64)}
    cases = {"two-rows": two_rows} | {name: partial(corpus, *arguments) for name, arguments in races.items()}
    report(cases | {"placing": placing, "cost-model": cost_model, "cluster": cluster})
