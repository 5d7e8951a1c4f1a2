"""timeline.jsonl: the ledger and each worker's times, sampled as a run goes. See docs/reference/files.md."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from trainer.files import Record
from trainer.plan import Seconds
from trainer.run.records.ledger import TIMELINE, Cause, Ledger
from trainer.run.records.metrics import JsonLines

LEAST_GAP_S, RESOLUTION = 1.0, 200  # Samples are a 200th of the run so far apart, so a month has about 2,100.


class Sample(Record):
    version: Literal[1] = 1
    step: int
    seconds: dict[Cause, Seconds]  # The ledger so far. Their sum is the time of the sample.
    # These are each worker's means over its steps since the sample before, or None if it made no step.
    work_s: list[Seconds | None]
    wait_s: list[Seconds | None]

    @model_validator(mode="after")
    def _of_the_same_workers(self) -> Self:
        if len(self.work_s) != len(self.wait_s):
            raise ValueError("work_s and wait_s differ in length.")
        return self


class Timeline:
    def __init__(self, folder: Path, ledger: Ledger, workers: int) -> None:
        self.lines, self._ledger = JsonLines(folder / TIMELINE), ledger
        self._sums, self._sampled_s = np.zeros((3, workers)), sum(ledger.seconds.values())

    def add_step(self, workers: np.ndarray, work_s: np.ndarray, wait_s: np.ndarray) -> None:
        self._sums[:, workers] += np.maximum([work_s, wait_s, np.ones(len(workers))], 0)

    def sample(self, step: int, now: bool = False) -> None:
        booked_s = sum(self._ledger.seconds.values())
        if booked_s - self._sampled_s <= (0 if now else max(LEAST_GAP_S, booked_s / RESOLUTION)):
            return
        means_s = (self._sums[:2] / self._sums[2].clip(1)).round(6).astype(object)
        means_s[:, self._sums[2] == 0] = None
        work_s, wait_s = means_s.tolist()
        seconds = {cause: round(value, 6) for cause, value in self._ledger.seconds.items() if value}
        self.lines.append(Sample(step=step, seconds=seconds, work_s=work_s, wait_s=wait_s).model_dump())
        self._sums[:], self._sampled_s = 0, booked_s
