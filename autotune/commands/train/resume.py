"""What a command takes over from the run that it resumes: its settings, its plan and its ranks."""

import os
from dataclasses import replace
from pathlib import Path

from autotune.commands.train.request import TrainRequest
from trainer.checkpoint.format import Index, list_checkpoints, newest_index
from trainer.errors import InputError
from trainer.plan import Plan, load_plan
from trainer.run.config.settings import Settings
from trainer.run.config.stored_settings import StoredSettings, take_over
from trainer.run.records.metrics import read_lines
from trainer.units import counted
from trainer.workers.devices import local_world

VERSION_1_RATE = 1e-4  # The default of every job when checkpoints stored no settings.


def resumed_request(run: TrainRequest, plan: Plan, out: Path) -> tuple[TrainRequest, StoredSettings]:
    """Adds what the newest checkpoint in `out` stores, if there is one. `plan` is the command's own, or its default."""
    index = newest_index(out / "checkpoints")
    run = _without_lost_template(run, index) if index else run
    stored = take_over(run.given, run.unset, index, plan)
    if index and not stored.before:
        return run, _without_stored_settings(stored, index, out)
    run, notes = _with_stored_ranks(run, stored)
    stored = take_over(run.given, run.unset, index, run.plan or plan)
    return run, replace(stored, notes=(*stored.notes, *notes))


def _without_lost_template(run: TrainRequest, index: Index) -> TrainRequest:
    """A command that names the run's own --chat-template gives no other if that file has gone."""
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
    """A checkpoint of version 1 has none, but the folder tells its rate, and how many checkpoints were kept."""
    rate = _stored_rate(stored, index, out)
    keep = max(len(list_checkpoints(out / "checkpoints")), Settings.keep_checkpoints)
    values = {"lr": VERSION_1_RATE if rate is None else rate, "keep_checkpoints": keep} | stored.values
    note = (
        "The checkpoint stores no settings, so the run goes on with this command's, and stores those. "
        f"It will keep {values['keep_checkpoints']} checkpoints."
    )
    return replace(stored, values=values, before={} if rate is None else {"lr": rate}, notes=(note,))


def _stored_rate(stored: StoredSettings, index: Index, out: Path) -> float | None:
    """The --lr at which the command's schedule gives the rate of the checkpoint's step, if that can be told."""
    logged = (line.get("lr") for line in read_lines(out / "metrics.jsonl", []) if line.get("step") == index.step)
    last = index.learning_rates[0] if index.learning_rates else next(logged, None)
    if not (index.step and isinstance(last, int | float)):
        return None
    warmup, decay, floor = (stored.values.get(name) for name in ("warmup_steps", "decay_steps", "min_lr"))
    unit = Settings(lr=1.0, warmup_steps=warmup or 0, decay_steps=decay, min_lr=None if floor is None else 0.0)
    base = floor if floor and index.step > unit.warmup_steps else 0.0  # A step's rate is linear in --lr.
    share = unit.lr_at(index.step)
    return float(f"{base + (last - base) / share:.10g}") if share else None
