"""Takes over the settings, the plan and the ranks of the run that a command resumes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import Index, list_checkpoints
from trainer.errors import InputError
from trainer.plan import Plan, load_plan
from trainer.run.config.settings import Settings
from trainer.run.config.stored_settings import StoredSettings, take_over
from trainer.run.records.metrics import read_lines
from trainer.units import counted
from trainer.workers.cluster import Cluster
from trainer.workers.devices import local_world

VERSION_1_RATE = 1e-4  # This was every job's default when checkpoints stored no settings.


@dataclass(frozen=True)
class TrainRequest:
    """This is what one `autotune train` command asks for."""

    plan: Plan | None
    given: dict[str, Any]  # These are the fields of Settings that the command gives.
    unset: Sequence[str]
    out: Path | None
    trusted: bool
    started: float  # It is on time.monotonic()'s clock.
    cluster: Cluster | None = None
    nproc: int | None = None
    new_mix: bool = False
    dry: bool = False


def resumed_request(
    run: TrainRequest, plan: Plan, index: Index | None, out: Path
) -> tuple[TrainRequest, StoredSettings]:
    """Adds what the newest index in `out` stores, if there is one. `plan` is the command's own, or its default."""
    run = _without_lost_template(run, index) if index else run
    stored = take_over(run.given, run.unset, index, plan)
    if index and not stored.before:
        return run, _without_stored_settings(stored, index, out)
    run, notes = _with_stored_ranks(run, stored)
    stored = take_over(run.given, run.unset, index, run.plan or plan)
    return run, replace(stored, notes=(*stored.notes, *notes))


def _without_lost_template(run: TrainRequest, index: Index) -> TrainRequest:
    """Drops a --chat-template that names the run's own file once that has gone, so that the stored one is used."""
    named, stored = run.given.get("chat_template"), index.metadata.get("settings", {}).get("chat_template")
    if not named or os.path.abspath(os.path.expanduser(named)) != stored or os.path.exists(stored):
        return run
    return replace(run, given={name: value for name, value in run.given.items() if name != "chat_template"})


def _with_stored_ranks(run: TrainRequest, stored: StoredSettings) -> tuple[TrainRequest, list[str]]:
    """Keeps the number of ranks and the plan where they can still be had, and otherwise says why they are dropped."""
    if nproc := stored.taken.get("nproc"):
        try:
            local_world(nproc + stored.values.get("spares", 0), run.cluster)
        except InputError:
            what = "--plan" if "plan" in stored.taken else "--nproc"
            note = f"{what} is not taken over: it is for {counted(nproc, 'rank')}, and the devices here do not match."
            return replace(run, unset=[*run.unset, "nproc"]), [note]
        run = replace(run, nproc=nproc)
    if "plan" not in stored.taken:
        return run, []
    try:
        if not (path := stored.values["plan"]).is_file():  # It may have been a pipe.
            raise InputError(f"{path} is no longer there.")
        plan = load_plan(path)
        if plan.world_size != run.nproc:
            raise InputError(f"{path} is for {counted(plan.world_size, 'rank')}, and the run is on {run.nproc}.")
    except InputError as error:
        return replace(run, unset=[*run.unset, "plan"]), [f"--plan is not taken over: {error}"]
    return replace(run, plan=plan), []


def _without_stored_settings(stored: StoredSettings, index: Index, out: Path) -> StoredSettings:
    """Infers the rate and the number of kept checkpoints from the folder, since version 1 stores no settings."""
    rate = _stored_rate(stored, index, out)
    keep = max(len(list_checkpoints(out / "checkpoints")), Settings.keep_checkpoints)
    values = {"lr": VERSION_1_RATE if rate is None else rate, "keep_checkpoints": keep} | stored.values
    note = (
        "The checkpoint stores no settings, so the run goes on with this command's, and stores those. "
        f"It will keep {values['keep_checkpoints']} checkpoints."
    )
    return replace(stored, values=values, before={} if rate is None else {"lr": rate}, notes=(note,))


def _stored_rate(stored: StoredSettings, index: Index, out: Path) -> float | None:
    """Returns the --lr at which the command's schedule gives the rate of the checkpoint's step, if that can be told."""
    logged = (line.get("lr") for line in read_lines(out / "metrics.jsonl", []) if line.get("step") == index.step)
    last = index.learning_rates[0] if index.learning_rates else next(logged, None)
    if not (index.step and isinstance(last, int | float)):
        return None
    warmup, decay, least = (stored.values.get(name) for name in ("warmup_steps", "decay_steps", "min_lr"))
    unit = Settings(lr=1.0, warmup_steps=warmup or 0, decay_steps=decay, min_lr=None if least is None else 0.0)
    base = least if least and index.step > unit.warmup_steps else 0.0  # A step's rate is linear in --lr.
    share = unit.lr_at(index.step)
    return float(f"{base + (last - base) / share:.10g}") if share else None
