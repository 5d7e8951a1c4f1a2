"""When a run's lost workers are started again: after --rejoin-after, or on `autotune rejoin`."""

import math
import time
from pathlib import Path

from trainer.errors import InputError
from trainer.files import is_claimed
from trainer.run.records.ledger import FILE, load_account
from trainer.workers.group import WorkerGroup

LONGEST_BACK_OFF_S = 600.0


def _request(folder: Path, worker: int) -> Path:
    return folder / f".rejoin-{worker}"


def ask_to_rejoin(folder: Path, workers: list[int] | None) -> list[int]:
    """Asks the run in `folder` to start these missing workers again, or all of them. Returns those."""
    if not (is_claimed(folder) and (folder / FILE).exists()):
        raise InputError(f"No training is running in {folder}. To resume a run, give its `autotune train` again.")
    missing = load_account(folder).missing_workers
    if unknown := sorted(set(workers or ()) - set(missing)):
        raise InputError(f"Worker {unknown[0]} is not missing. The missing workers are {missing or 'none'}.")
    for worker in workers or missing:
        _request(folder, worker).touch()
    return workers or missing


class Repairs:
    def __init__(self, group: WorkerGroup, folder: Path, size: int, rejoin_after_s: float | None) -> None:
        self._group, self._folder, self._rejoin_after_s = group, folder, rejoin_after_s
        self.missing = dict.fromkeys(range(size) - group.startable, math.inf)  # When each is started again.
        self.started: set[int] = set()  # Again.
        self._failed_starts = dict.fromkeys(range(size), 0)

    def lose(self, worker: int, had_joined: bool) -> None:
        never = self._rejoin_after_s is None or worker not in self._group.startable
        delay_s = math.inf if never else self._rejoin_after_s or 0.0
        self._failed_starts[worker] = 0 if had_joined else self._failed_starts[worker] + 1
        if self._failed_starts[worker]:
            delay_s = max(delay_s, min(2.0 ** min(self._failed_starts[worker], 20), LONGEST_BACK_OFF_S))
        self.missing[worker] = time.monotonic() + delay_s
        _request(self._folder, worker).unlink(missing_ok=True)

    def start_now(self, worker: int) -> None:
        if worker in self.missing and worker in self._group.startable:
            self.missing[worker] = 0.0

    def start_repaired(self) -> bool:
        due = [w for w, at in self.missing.items() if at <= time.monotonic() or _request(self._folder, w).exists()]
        for worker in due:
            del self.missing[worker]
            _request(self._folder, worker).unlink(missing_ok=True)
            self._group.start(worker)
            self.started.add(worker)
        return bool(due)
