"""The rivals of a plan that mixes splits, for benchmarks.speed: the best plans that have fewer choices."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from autotune import tune
from autotune.commands.export.command import TARGETS
from autotune.cost.model import CostModel
from autotune.export.mesh import ExportJob, expressible
from autotune.export.outline import outline
from autotune.strategy import Strategy
from benchmarks import race
from benchmarks.peers import Step
from profiles.format import load_profile
from trainer import Plan, Trainer, load_plan
from trainer.files import write_record
from trainer.layout.shards import Layout, as_plan, resolve
from trainer.models.source import ModelSource
from trainer.plan import split_key

MESHES = 5  # Of those that Megatron can express, the best predicted of so many layouts are timed.


def strategy(plan: Plan, source: ModelSource) -> Strategy:
    return Strategy.of(resolve(plan, source.shape))


def rivals(launch: Callable[..., Any], source: ModelSource, search: Path, uniform: Plan) -> dict[str, Plan]:
    """`search` is the folder of the search that has every choice, and `uniform` its best uniform plan."""
    plan, key = load_plan(search / "plan.json"), "ep" if source.shape.routed else "cp"
    found = {f"no {key}": _searched_without(key, plan, search)}
    model = CostModel(load_profile(search / "profile.json"), source.shape, plan.global_batch, plan.seq_len)
    found["Megatron"] = _best_mesh(launch, source, plan, model, uniform)
    if key == "cp":  # The tuned plan, with each split for its attention.
        for split in ("cp", "tp"):
            blocks = plan.model_dump(exclude_none=True)["blocks"] | {"layers.*.attn": {split: plan.world_size}}
            layout = resolve(Plan(world_size=plan.world_size, blocks=blocks), source.shape)
            found[f"attention {split}"] = as_plan(_chunked(model, layout))
    return found


def _searched_without(key: str, plan: Plan, search: Path) -> Plan:
    """A search offers only the splits that its profile has."""
    profile, path = load_profile(search / "profile.json"), search.with_name("narrower.json")
    write_record(path, profile.model_copy(update={"blocks": [s for s in profile.blocks if split_key(s.split) != key]}))
    job = {"nproc": plan.world_size, "global_batch": plan.global_batch, "seq_len": plan.seq_len}
    return tune(plan.model, **job, profile=path, out=search.with_name("narrower"))


def _chunked(model: CostModel, layout: Layout) -> Layout:
    return layout.with_option("chunks", model.fastest_chunks(layout))


def _best_mesh(launch: Callable[..., Any], source: ModelSource, plan: Plan, model: CostModel, uniform: Plan) -> Plan:
    job = ExportJob(source, plan.world_size, plan.seq_len, plan.global_batch)
    layouts = (_chunked(model, mesh.layout()) for mesh in expressible(job, TARGETS["megatron"]))
    best: dict[object, tuple[float, Plan]] = {}
    for time_s, layout in sorted(((model.predict(each).step_time_s, each) for each in layouts), key=lambda e: e[0]):
        best.setdefault(
            tuple(block.way for block in Strategy.of(layout).blocks.values()) + layout.stages, (time_s, as_plan(layout))
        )
    (least_s, _), *_ = close = list(best.values())[:MESHES]
    plans = {strategy(each, source).words: each for time_s, each in close if time_s < 1.5 * least_s}
    if (mesh := outline(uniform, job).as_mesh()) and not TARGETS["megatron"].why_not(mesh):
        plans[strategy(uniform, source).words] = uniform
    timings = launch(race.race, plans, 3)[0]
    times_s = {name: median(timing.times_s[race.WARM_UP :]) for name, timing in timings.items()}
    print(*(f"Megatron's {name}: {time_s:.3f} s" for name, time_s in times_s.items()), sep="\n", flush=True)
    return plans[min(times_s, key=times_s.get)]


def attention_bytes(launch: Callable[..., Any], ranks: int) -> dict[str, int]:
    """What a step sends for attention under each split, its weights' gradients included."""
    timings = launch(race.race, {key: partial(_attention_alone, key, ranks) for key in ("cp", "tp")}, 0)[0]
    return {key: timing.sent_bytes for key, timing in timings.items()}


def _attention_alone(key: str, ranks: int, model: Any) -> Step:
    """The other blocks are whole and frozen, so they send nothing."""
    for name, weight in model.named_parameters():
        weight.requires_grad = ".self_attn." in name
    trainer = Trainer(model, Plan(world_size=ranks, blocks={"*.attn": {key: ranks}}))
    return lambda ids: trainer.step({"input_ids": ids}).loss
