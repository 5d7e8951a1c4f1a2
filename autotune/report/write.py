"""report.html: one file, with its script and its data inside."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from autotune.display import Display, plan_words
from autotune.report.findings import Findings
from autotune.report.plan_map import plan_map, runs
from autotune.report.run_figures import run_figures
from autotune.report.run_log import RunLog, holds_a_run
from autotune.report.search_figures import search_figures
from autotune.storage import Database
from autotune.study import Study, TrialRecord
from profiles.format import Profile
from trainer.errors import InputError, RunError
from trainer.files import replacing, require_writable
from trainer.units import format_bytes, format_seconds, format_span

SIGNATURE = b'<meta name="generator" content="tp-autotune'
MOST_EVENTS = 500  # In the table. The figure has them all.


def report(folder: Path, out: Path | None, storage: str | None) -> Path:
    """The work of `autotune report`."""
    study = None
    if any(os.path.lexists(folder / name) for name in ("study.db", "study.json")):
        study = Study(folder, given=Database(storage) if storage else None)
    elif not holds_a_run(folder):
        raise InputError(
            f"{folder} holds no study.db and no metrics.jsonl. Give the --out folder of an `autotune run` or `train`."
        )
    return _write(folder, out or folder / "report.html", study, ended=False)


@contextmanager
def reporting(
    folder: Path, display: Display, study: Study | None = None, owned: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Writes the report when a job ends, well or badly. A report that cannot be written does not fail the job."""

    def write() -> None:
        try:
            if owned():
                beside = Study(folder) if not study and (folder / "study.db").exists() else study
                display.say(f"The report is {_write(folder, folder / 'report.html', beside, ended=True)}")
        except (InputError, OSError) as error:
            display.warn(f"No report was written. {error}")

    try:
        yield
    except (RunError, KeyboardInterrupt):
        write()
        raise
    write()


def _write(folder: Path, path: Path, study: Study | None, ended: bool) -> Path:
    require_writable(path.parent)
    if os.path.lexists(path) and not _is_a_report(path):
        raise InputError(f"{path} exists and is not a report, so it is kept. Use `autotune report --out FILE`.")
    page = render(
        folder,
        Findings(folder, study, ended) if study else None,
        RunLog(folder, ended) if holds_a_run(folder) else None,
    )
    with replacing(path) as made:
        made.write_text(page, encoding="utf-8", errors="replace")  # A path need not be Unicode.
    return path


def _is_a_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE in (start := file.read(1000)) or not start


def render(folder: Path, found: Findings | None, log: RunLog | None) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters |= {"seconds": format_seconds, "bytes": format_bytes, "span": format_span, "words": plan_words}
    name = found.job["model"] if found else str(folder.resolve())
    searched, trained = search_figures(found) if found else [], run_figures(log) if log else []
    return pages.get_template("report.html").render(
        title=Path(name).name if name.startswith("/") else name,
        found=found,
        log=log,
        figures={figure.key: figure for figure in (*searched, *trained)},
        devices=list(_devices(found.profile)) if found and found.profile else [],
        data={
            "figures": {figure.key: figure.spec for figure in (*searched, *trained)},
            "trials": [_compared(trial) for trial in found.trials] if found else [],
        },
        most_events=MOST_EVENTS,
        release=version("tp-autotune"),
        plotly=get_plotlyjs(),
    )


def _compared(trial: TrialRecord) -> dict[str, Any]:
    """What the page needs to set it beside another."""
    laps_s = (trial.breakdown_s or {}).items()
    return {
        "map": plan_map(trial).spec,
        "runs": [(kind, span.stop, str(setting)) for kind, span, setting in runs(trial)],
        "rows": {
            "state": trial.state,
            "step time": format_seconds(trial.timed_s) if trial.timed_s else "-",
            "peak memory": format_bytes(trial.peak_memory_bytes) if trial.peak_memory_bytes else "-",
            "micro-batches": str(trial.micro_batches),
            "torch.compile": "on" if trial.compile else "off",
            **{f"time in {kind}": format_seconds(sum(causes.values())) for kind, causes in laps_s},
        },
    }


def _devices(profile: Profile) -> Iterator[dict[str, Any]]:
    """Neighbours that are alike share a row."""
    speeds = profile.speeds or [None] * len(profile.hardware.devices)  # type: ignore[list-item]
    rows = (
        device.model_dump(exclude={"uuid"}) | {"speed": speed}
        for device, speed in zip(profile.hardware.devices, speeds, strict=False)
    )
    first = 0
    for row, alike in groupby(rows):
        last = first + len(list(alike)) - 1
        yield row | {"ranks": f"{first} to {last}" if last > first else str(first)}
        first = last + 1
