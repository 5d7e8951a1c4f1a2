"""Writes report.html, of a search or a training run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from autotune.report.display import Display
from autotune.report.findings import Findings
from autotune.report.page import render_page, write_page
from autotune.report.plan_map import layer_runs, plan_map
from autotune.report.run_figures import run_figures
from autotune.report.run_log import RunLog, holds_a_run
from autotune.report.run_story import run_story
from autotune.report.search_figures import search_figures
from autotune.study.record import Study, TrialRecord, holds_a_study
from autotune.study.storage import Database, storage_errors
from profiles.format import Profile
from trainer.errors import InputError, RunError
from trainer.units import format_bytes, format_seconds

STEP_LABELS = {"micro_batches": "micro-batches", "compile": "torch.compile"}
DEVICE_LABELS = {"threads": "threads", "speed": "speed", "max_clock_mhz": "MHz", "power_limit_w": "W"}
DEVICE_LABELS |= {"nvlinks": "NVLinks", "pcie_generation": "PCIe", "pcie_lanes": "lanes"}


def report(folder: Path, out: Path | None, storage: str | None) -> Path:
    if not (holds_a_study(folder) or holds_a_run(folder)):
        raise InputError(
            f"{folder} holds no study.db and no metrics.jsonl. Give the --out folder of an `autotune run` or `train`."
        )
    study = Study(folder, given=Database(storage) if storage else None) if holds_a_study(folder) else None
    write_page(path := out or folder / "report.html", render_report(folder, study, ended=False))
    return path


@contextmanager
def reporting(place: Callable[[], Path | None], display: Display, study: Study | None = None) -> Iterator[None]:
    """Writes the report when a job ends, well or badly. A report that cannot be written does not fail the job.

    `place` gives the job's folder by then, if it still has one.
    """

    def write() -> None:
        try:
            if folder := place():
                with storage_errors(folder, None):
                    beside = Study(folder) if not study and (folder / "study.db").exists() else study
                    write_page(folder / "report.html", render_report(folder, beside, ended=True))
                display.say(f"The report is {folder / 'report.html'}")
        except (InputError, RunError, OSError) as error:
            display.warn(f"No report was written. {error}")

    try:
        yield
    except (RunError, KeyboardInterrupt):
        write()
        raise
    write()


def render_report(folder: Path, study: Study | None, ended: bool, live: str = "") -> str:
    """`live` is the dashboard's stamp. A folder that holds a run and a study shows the run first."""
    log = RunLog(folder, ended) if holds_a_run(folder) else None
    # A run may train in the folder of a search, and then the claim on it is not the search's.
    training = bool(log and log.account and log.account.ending and log.account.ending.how == "running")
    found = Findings(folder, study, ended or (training and not study.in_training)) if study else None
    name = found.job["model"] if found else str(folder.resolve())
    return render_page(
        "report.html",
        Path(name).name if name.startswith("/") else name,
        [*(search_figures(found) if found else ()), *(run_figures(log) if log else ())],
        [_compared(found, trial) for trial in found.trials] if found else [],
        live,
        found=found,
        story=list(run_story(log)) if log else [],
        log=log,
        devices=list(_devices(found.profile)) if found and found.profile else [],
    )


def _compared(found: Findings, trial: TrialRecord) -> dict[str, Any]:
    """Returns what the page needs to set a trial beside another."""
    laps_s = (trial.breakdown_s or {}).items()
    return {
        "map": plan_map(trial.strategy).spec,
        "winner": trial is found.winner,
        "runs": [(each.kind, each.layers.stop, each.words) for each in layer_runs(trial.strategy)],
        "settings": {
            STEP_LABELS.get(name, name): ("on" if value else "off") if isinstance(value, bool) else str(value)
            for name, value in trial.strategy.step._asdict().items()
        },
        "rows": {
            "state": found.state_words(trial),
            **{name: format_seconds(time_s) if (time_s := read(trial)) else "-" for name, read in found.times},
            "peak memory": format_bytes(trial.peak_memory_bytes) if trial.peak_memory_bytes else "-",
            **{f"trial time in {kind}": format_seconds(sum(causes.values())) for kind, causes in laps_s},
        },
    }


def _devices(profile: Profile) -> Iterator[dict[str, str]]:
    """Yields the rows of the table of devices, by heading. Neighbours that are alike share a row."""
    paired = zip_longest(profile.hardware.devices, profile.speeds or ())
    devices: list[dict[str, Any]] = [own.model_dump(exclude={"uuid"}) | {"speed": speed} for own, speed in paired]
    shown = {key: label for key, label in DEVICE_LABELS.items() if any(own[key] is not None for own in devices)}
    for own, (first, *others) in groupby(range(len(devices)), devices.__getitem__):
        ranks = f"{first} to {others[-1]}" if others else str(first)
        figures = {label: "-" if own[key] is None else f"{own[key]:.4g}" for key, label in shown.items()}
        yield {"ranks": ranks, "device": own["name"], "memory": format_bytes(own["memory_bytes"]), **figures}
