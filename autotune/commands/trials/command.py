"""Renders the trial history as a table, CSV or JSON."""

from dataclasses import fields
from pathlib import Path

import pandas as pd

from autotune.report.display import as_cell
from autotune.report.findings import Findings
from autotune.study.record import Study, TrialRecord
from autotune.study.storage import Database
from trainer.plan import BlockOptions, StepOptions
from trainer.units import format_bytes, format_seconds

# Programs read these by their place, so later ones come after them.
COLUMNS = """number state tp micro_batches recompute step_time_s predicted_step_time_s tokens_per_s peak_memory_bytes
predicted_peak_memory_bytes start_s reason log zero compile stages pruned_step_time_s wall_s breakdown_s
energy_per_token_j throttled light""".split()  # noqa: SIM905
LAST = ("situation", "timed_steps", "confirmed_step_time_s", "winner", "standard")  # In a CSV these come last.
UNLISTED = ("params", "strategy", "stored_strategy", "turns")
LISTS = {
    "recompute": " ",
    "light": " ",
    "stages": " ",
    "owners": " ",
    "throttled": ", ",
}  # A CSV cell joins a list by this.


def _by_block(frame: pd.DataFrame, option: str) -> pd.DataFrame:
    """Takes an option out of the frame, as a column for each block that has it in any trial."""
    values, default = frame.pop(option).map(lambda own: own or {}).tolist(), getattr(BlockOptions(), option)
    return pd.DataFrame(values).add_prefix(f"{option}.").fillna(default).astype(type(default))


def render_trials(folder: Path, form: str, storage: str | None = None) -> str:
    study = Study(folder, given=Database(storage) if storage else None)
    found = Findings(folder, study)
    trials = [trial for trial in found.trials if trial.state != "running" or form == "table"]
    listed = [vars(trial) | trial.stored_strategy for trial in trials]
    names = (*COLUMNS, *(field.name for field in fields(TrialRecord)), *BlockOptions._fields, *StepOptions._fields)
    names += ("owners",)
    frame = pd.DataFrame(listed, columns=[name for name in dict.fromkeys(names) if name not in UNLISTED], dtype=object)
    frame["confirmed_step_time_s"] = [found.confirmed_s.get(trial.number) for trial in trials]
    frame["winner"] = [trial is found.winner for trial in trials]
    if form == "json":
        return frame.to_json(orient="records", indent=2, double_precision=15)
    if form == "csv":
        degrees = pd.DataFrame(frame.pop("tp").tolist()).add_prefix("tp.")
        zero, splits, chunks = (_by_block(frame, option) for option in ("zero", "split", "chunks"))
        offloads = [{name: " ".join(kinds) for name, kinds in (own or {}).items()} for own in frame.pop("offload")]
        offload = pd.DataFrame(offloads).add_prefix("offload.")
        laps = pd.json_normalize([split or {} for split in frame.pop("breakdown_s")]).add_suffix("_s")
        lists = {name: [joint.join(map(str, cell or ())) for cell in frame[name]] for name, joint in LISTS.items()}
        lists |= {name: list(map(as_cell, lists.get(name, frame[name]))) for name in ("reason", "log", "throttled")}
        last = pd.DataFrame({name: frame.pop(name) for name in LAST})
        frame = frame.assign(**lists)
        pipeline = pd.DataFrame({name: frame.pop(name) for name in ("schedule", "owners")})
        return (
            frame.join([degrees, zero, laps, splits, chunks, last, offload, pipeline]).to_csv(index=False).rstrip("\n")
        )
    if not trials:
        return "No trial has started yet."
    table = pd.DataFrame(
        {
            "trial": frame["number"],
            "state": [found.state_words(trial) for trial in trials],
            **{name: [format_seconds(s) if (s := read(t)) else "-" for t in trials] for name, read in found.times},
            "predicted": frame["predicted_step_time_s"].map(format_seconds),
            "peak memory": frame["peak_memory_bytes"].map(lambda b: "-" if b is None else format_bytes(b)),
        }
    )
    header, *rows = table.to_string(index=False).splitlines()
    lines = [f"{header}  plan"]
    for row, trial in zip(rows, trials, strict=True):
        lines.append(f"{row}  {trial.words}" + (f"\n       {trial.reason}" if trial.reason else ""))
    return "\n".join(lines)
