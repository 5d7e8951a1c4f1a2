"""Which workers are in the world, which wait to join it and which are missing; and requests to rejoin."""

import json
import math
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError
from trainer.files import is_claimed, write_text
from trainer.run.ledger import FILE, load_account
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


class Membership:
    def __init__(self, crew: WorkerGroup, folder: Path, size: int, rejoin_after_s: float | None) -> None:
        self._crew, self._folder, self._rejoin_after_s = crew, folder, rejoin_after_s
        self.world = sorted(crew.startable)  # The workers that get the orders, by rank. Some may have been lost since.
        self.waiting: set[int] = set()  # Those that have started, and can join the next world.
        self.missing = dict.fromkeys(set(range(size)) - crew.startable, math.inf)  # When each is started again.
        self._failed_starts = dict.fromkeys(range(size), 0)
        self._lost: set[int] = set()  # Since the world was formed.
        for worker in self.world:
            crew.start(worker)

    @property
    def alive(self) -> list[int]:
        return [worker for worker in self.world if worker not in self._lost]

    @property
    def starting(self) -> set[int]:
        return self._crew.pids.keys() - set(self.alive) - self.waiting

    @property
    def repairing(self) -> bool:
        """Whether a worker that is not here yet is on its way."""
        return bool(self.starting) or min(self.missing.values(), default=math.inf) < math.inf

    def name(self, worker: int) -> str:
        if worker not in self.alive:
            return f"worker {worker}"
        return f"rank {(rank := self.world.index(worker))}" + f" (worker {worker})" * (rank != worker)

    def lose(self, worker: int) -> None:
        delay_s = (
            math.inf if self._rejoin_after_s is None or worker not in self._crew.startable else self._rejoin_after_s
        )
        self._failed_starts[worker] = 0 if worker in self.alive else self._failed_starts[worker] + 1
        if self._failed_starts[worker]:
            delay_s = max(delay_s, min(2.0 ** min(self._failed_starts[worker], 20), LONGEST_BACK_OFF_S))
        self.missing[worker] = time.monotonic() + delay_s
        self._lost.add(worker)
        self.waiting.discard(worker)
        _request(self._folder, worker).unlink(missing_ok=True)

    def start_repaired(self) -> bool:
        due = [w for w, at in self.missing.items() if at <= time.monotonic() or _request(self._folder, w).exists()]
        for worker in due:
            del self.missing[worker]
            _request(self._folder, worker).unlink(missing_ok=True)
            self._crew.start(worker)
        return bool(due)

    def regroup(self) -> list[int]:
        self.world, self.waiting, self._lost = sorted({*self.alive, *self.waiting}), set(), set()
        return self.world

    def narrow(self, workers: Collection[int]) -> None:
        """The next world is of these alone. The others wait."""
        self.regroup()
        self.world, self.waiting = sorted(workers), set(self.world) - set(workers)

    def dismiss(self) -> None:
        self.world = []
        self.write()

    def write(self) -> None:
        pids, host = self._crew.pids, self._crew.hostname
        live = [(rank, worker) for rank, worker in enumerate(self.world) if worker in self.alive and worker in pids]
        listed = [{"rank": rank, "pid": pids[worker], "host": host(worker), "worker": worker} for rank, worker in live]
        with suppress(OSError):  # A full disk must not hide the message about it.
            write_text(self._folder / "workers.json", json.dumps(listed) + "\n")
