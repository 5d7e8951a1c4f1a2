"""What a training run's folder holds at one moment, reduced to what a figure can show."""

import math
import os
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from trainer.errors import InputError
from trainer.files import is_claimed, parse_record
from trainer.run.records.ledger import EVENTS, FILE, TIMELINE, Cause, load_account
from trainer.run.records.metrics import read_lines
from trainer.run.records.timeline import Sample

MOST_POINTS, MOST_ROWS = 1500, 128  # Past these, neighbouring steps or workers are shown as one.
METRICS = ("step", "loss", "tokens_per_s", "world_size", "eval_loss", "documents", "longest_document", "imbalance")
RETRACTED = ["start_up", "recovery", "repeated_work"]  # The ledger may later move productive time to these.


def holds_a_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (FILE, "metrics.jsonl"))


def _numbers(path: Path, problems: list[str], *keys: str) -> pd.DataFrame:
    values = (map(line.get, keys) for line in read_lines(path, problems))
    rows = ([value if isinstance(value, int | float) else np.nan for value in own] for own in values)
    table = np.fromiter(rows, np.dtype((float, len(keys))))
    return pd.DataFrame(np.where(np.isfinite(table), table, np.nan), columns=list(keys))


class RunLog:
    def __init__(self, folder: Path, ended: bool = False) -> None:
        self.running, self.problems = not ended and is_claimed(folder), list[str]()
        self.metrics = _numbers(folder / "metrics.jsonl", self.problems, *METRICS).dropna(subset=["step", "loss"])
        self.events: list[dict[str, Any]] = [
            event
            for event in read_lines(folder / EVENTS, self.problems)
            if isinstance(event.get("at_s"), int | float) and np.isfinite(event["at_s"])
            if isinstance(event.get("event"), str) and isinstance(event.get("message"), str)
        ]
        self.account, self.steps_in_a_point = None, math.ceil(len(self.metrics) / MOST_POINTS)
        ledgers: list[dict[Cause, float]] = [{}]
        times_s = [np.empty((2, 0))]
        try:
            starting = self.running and not os.path.lexists(folder / FILE)
            self.account = None if starting else load_account(folder)
        except InputError as error:
            self.problems.append(f"{error} It is left out.")
        damaged = []
        for fields in read_lines(folder / TIMELINE, self.problems):
            try:
                sample = parse_record(Sample, fields, folder / TIMELINE)
            except InputError as error:
                damaged.append(f"{error} Such lines are left out.")
            else:
                ledgers.append(sample.seconds)
                times_s.append(np.array([sample.work_s, sample.wait_s], float))
        self.problems += damaged[:1]
        if self.account and ledgers[1:] and sum(self.account.seconds.values()) > sum(ledgers[-1].values()):
            ledgers.append(self.account.seconds)
            times_s.append(times_s[0])
        table = pd.DataFrame(ledgers, columns=list(get_args(Cause)), dtype=float).fillna(0)
        at_s = table.sum(axis="columns")
        # A killed run goes on from its last goodput.json, which may be older than its last samples.
        kept = at_s < at_s[::-1].cummin()[::-1].shift(-1, fill_value=np.inf)
        self.ledger = _settled(table[kept].set_axis(at_s[kept]))  # It has the seconds so far, by time and cause.
        self.times_s = self._by_worker([found for found, keep in zip(times_s, kept, strict=True) if keep])

    def _by_worker(self, times_s: list[np.ndarray]) -> np.ndarray:
        """Returns the times by sample, work or wait, and row. A row of several workers shows the busiest of them."""
        workers = max(found.shape[1] for found in times_s)
        self.workers_in_a_row = size = math.ceil(workers / MOST_ROWS) or 1
        rows = np.full((len(times_s), 2, count := math.ceil(workers / size)), np.nan)
        for index, found in enumerate(times_s):
            padded = np.pad(found, [(0, 0), (0, count * size - found.shape[1])], constant_values=np.nan)
            slowest = np.nan_to_num(padded[0], nan=-1).reshape(count, size).argmax(1)
            rows[index] = padded[:, np.arange(count) * size + slowest]
        return rows


def _settled(ledger: pd.DataFrame) -> pd.DataFrame:
    """Work that was later lost shows as lost from the start."""
    seconds, column = ledger.to_numpy(copy=True), {cause: index for index, cause in enumerate(ledger.columns)}
    productive, others = column["productive"], [column[cause] for cause in RETRACTED]
    for earlier, later in zip(seconds[-2::-1], seconds[:0:-1], strict=True):
        if (excess_s := earlier[productive] - later[productive]) > 0:
            earlier[others[int(np.argmax((later - earlier)[others]))]] += excess_s
            earlier[productive] -= excess_s
    return pd.DataFrame(seconds, index=ledger.index, columns=ledger.columns)
