"""goodput.json: a run's wall time by cause, over all its resumes. See docs/reference/files.md."""

import os
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from trainer.errors import InputError
from trainer.files import Record, parse_record, read_json, set_aside
from trainer.plan import Seconds

FILE, EVENTS, TIMELINE = "goodput.json", "events.jsonl", "timeline.jsonl"
Cause = Literal[
    "productive",
    "start_up",
    "tuning",
    "data_waits",
    "checkpoint_stalls",
    "evaluation",
    "checks",
    "straggler_waits",
    "lost_capacity",
    "recovery",
    "repeated_work",
]


class Ending(Record):
    """How the run's last start ended. One that was killed stays "running"."""

    how: Literal["running", "finished", "stopped", "diverged", "failed"]
    steps: int  # The step that it was to end at.
    message: str = ""


class Account(Record):
    version: Literal[1] = 1
    wall_s: Seconds = 0.0
    goodput: float = 0.0
    seconds: dict[Cause, Seconds] = Field(default_factory=dict)
    exposed_communication: float = 0.0  # This share of a step is exposed_s over stepping_s.
    exposed_s: Seconds = 0.0
    stepping_s: Seconds = 0.0
    missing_workers: list[int] = Field(default_factory=list)
    run: str = ""  # A fingerprint of what must not change on a resume.
    productive_at: dict[Annotated[str, Field(pattern=r"^\d+$")], Seconds] = Field(default_factory=dict)  # By step.
    ending: Ending | None = None


def load_account(folder: Path) -> Account:
    return parse_record(Account, read_json(folder / FILE), folder / FILE)


def _earlier_account(folder: Path, run: str) -> Account:
    """Returns the account so far. One that cannot be carried on is set aside, so that it does not stop the run."""
    if not os.path.lexists(folder / FILE):
        return Account()
    try:
        if (account := load_account(folder)).run == run:
            return account
        problem = f"{folder / FILE} is another run's."
    except InputError as error:
        problem = str(error)
    aside = set_aside(folder / FILE, "goodput.{}.json")
    for log in (folder / EVENTS, folder / TIMELINE):  # Their times are on its clock.
        with suppress(FileNotFoundError):
            log.rename(log.with_stem(f"{log.stem}.{aside.stem.partition('.')[2]}"))
    warnings.warn(f"{problem} It is now {aside.name}, and the count starts again.", stacklevel=1)
    return Account()


class Ledger:
    """Time is booked up to a moment, and the next booking starts there. Moments are on time.monotonic()'s clock."""

    def __init__(self, folder: Path, run: str, started: float) -> None:
        earlier = _earlier_account(folder, run)
        self._run, self._booked_until, self._origin = run, started, started - earlier.wall_s
        self.seconds: dict[Cause, float] = {cause: earlier.seconds.get(cause, 0.0) for cause in get_args(Cause)}
        self._exposed_s, self._stepping_s = earlier.exposed_s, earlier.stepping_s
        self._productive_at = {int(step): seconds for step, seconds in earlier.productive_at.items()}

    @property
    def wall_s(self) -> float:
        return time.monotonic() - self._origin

    def book(self, cause: Cause, until: float | None = None, parts: Mapping[Cause, float] | None = None) -> float:
        """Books the time up to `until`. `parts` take theirs first, and `cause` gets the rest, which is returned."""
        left_s = max((time.monotonic() if until is None else until) - self._booked_until, 0)
        self._booked_until += left_s
        for part, seconds in (parts or {}).items():
            self.seconds[part] += (taken_s := min(max(seconds, 0), left_s))
            left_s -= taken_s
        self.seconds[cause] += left_s
        return left_s

    def book_step(self, until: float, parts: Mapping[Cause, float], missing: float, exposed_s: float) -> float:
        """Books a step, and returns its productive time. `missing` is the share of the ranks that are absent."""
        step_s = self.book("productive", until, parts)
        self.move(step_s * missing, "lost_capacity")
        self._stepping_s += step_s + parts.get("straggler_waits", 0)
        self._exposed_s += min(exposed_s, step_s + parts.get("straggler_waits", 0))
        return step_s * (1 - missing)

    def move(self, seconds: float, cause: Cause) -> None:
        """Books as `cause` some time that had seemed productive."""
        seconds = min(max(seconds, 0), self.seconds["productive"])
        self.seconds["productive"] -= seconds
        self.seconds[cause] += seconds

    def mark(self, step: int, stored: set[int]) -> None:
        """Notes how much work a checkpoint of `step` keeps. `stored` has the steps of the other checkpoints."""
        self._productive_at = {at: seconds for at, seconds in self._productive_at.items() if at in stored}
        self._productive_at[step] = self.seconds["productive"]

    def go_back(self, step: int) -> None:
        """Books the work since the checkpoint of `step` as repeated."""
        kept_s = self._productive_at.get(step, self.seconds["productive"]) if step else 0.0
        self.move(self.seconds["productive"] - kept_s, "repeated_work")

    def account(self, unbooked: Cause, missing: list[int], ending: Ending | None = None) -> Account:
        """Returns the account as if the run were killed now. `unbooked` gets the time since the last booking."""
        wall_s, seconds = self.wall_s, dict(self.seconds)
        seconds[unbooked] += max(self._origin + wall_s - self._booked_until, 0)
        return Account(
            wall_s=wall_s,
            goodput=seconds["productive"] / wall_s,
            seconds=seconds,
            exposed_communication=self._exposed_s / (self._stepping_s or 1),
            exposed_s=self._exposed_s,
            stepping_s=self._stepping_s,
            missing_workers=missing,
            run=self._run,
            productive_at={str(step): seconds for step, seconds in self._productive_at.items()},
            ending=ending,
        )
