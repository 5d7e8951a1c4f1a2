"""The ranks' times for each step: books them in the ledger, and names the ranks that stay slow."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np

from trainer.resilience.congestion import Congestion
from trainer.resilience.stragglers import Stragglers
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.typical import is_short
from trainer.run.protocol import LAPS
from trainer.run.records.journal import Journal
from trainer.run.records.ledger import Cause

STALLS: dict[str, Cause] = {
    "checkpoint": "checkpoint_stalls",
    "evaluation": "evaluation",
    "data": "data_waits",
    "checks": "checks",
}


class StepTiming:
    """For one world."""

    def __init__(
        self,
        job: TrainingJob,
        workers: Sequence[int],
        journal: Journal,
        stragglers: Stragglers,
        congestion: Congestion,
        describe: Callable[[int, str], str] | None,
    ) -> None:
        """describe(rank, what) makes a sentence about a rank. With None, no rank is named."""
        self._journal, self._congestion, self._describe, self._warm_up = journal, congestion, describe, journal.doing
        self._size, self._missing = len(workers), 1 - len(workers) / job.plan.world_size
        self._reports: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)  # By step: ranks and rows.
        self._counts = Counter[int]()
        self._reported_at, self._order = 0.0, job.data.order
        self._productive_s = deque[float](maxlen=2)
        self._workers, self._stragglers, self.steps = np.array(workers), stragglers, 0
        self._ranks = np.zeros(max(workers) + 1, int)
        self._ranks[self._workers] = range(self._size)
        congestion.new_world()

    def take(self, workers: Sequence[int], reports: np.ndarray, at: float) -> None:
        """`reports` has a REPORT of each."""
        ranks, self._reported_at = self._ranks[workers], at
        for step in np.unique(reports["step"]).tolist():
            own = reports["step"] == step
            self._reports[step].append((ranks[own], reports[own]))
            self._counts[step] += int(own.sum())
            if self._counts[step] == self._size:
                self._book(step)

    def take_last(self, laps_s: dict[str, float]) -> None:
        """What followed the last commit before a pause."""
        stalls = {cause: laps_s.get(lap, 0.0) for lap, cause in STALLS.items()}
        ledger = self._journal.ledger
        ledger.move(self._missing * ledger.book("productive", None, stalls), "lost_capacity")

    def flush(self) -> None:
        """Books the steps that not all ranks lived to report."""
        for step in sorted(self._reports):
            self._book(step)

    def _book(self, step: int) -> None:
        ranks, reports = map(np.concatenate, zip(*self._reports.pop(step), strict=True))
        reports, ledger = reports[ranks.argsort()], self._journal.ledger
        laps_s = dict(zip(LAPS, reports["laps_s"].T, strict=True))
        parts = {cause: float(laps_s[lap].max()) for lap, cause in STALLS.items()}
        exposed_s = float(laps_s["wait"].min())
        self.steps += 1
        # A world's first step makes its buffers, or compiles. In a short one, some ranks have less work than others.
        if self._counts.pop(step) == self._size and self.steps > 1 and not is_short(self._order, step - 1):
            parts["straggler_waits"] = self._stragglers.lost_s(laps_s["work"], laps_s["update"])
            parts["straggler_waits"] += self._congestion.observe(exposed_s, float(reports["step_time_s"][0]))
            self._watch(laps_s["work"])
            self._journal.timeline.add_step(self._workers, laps_s["work"], laps_s["wait"])
        self._productive_s.append(ledger.book_step(self._reported_at, parts, self._missing, exposed_s))
        if self.steps == 2:
            ledger.move(self._productive_s[0] - self._productive_s[1], self._warm_up)

    def _watch(self, work_s: np.ndarray) -> None:
        if not self._describe:
            return
        stragglers = self._stragglers
        named, recovered = stragglers.observe(work_s)
        for rank in named:
            what = f"is slow: it takes {stragglers.slow[rank]:.1f}× as long as the others for the same work"
            in_vain = stragglers.recuts and stragglers.wanted == stragglers.now
            stuck = " Under this plan, moving work would not help." if in_vain else ""
            self._journal.event("slow_rank", self._describe(rank, what) + stuck, rank=rank)
        for rank in recovered:
            self._journal.event("rank_recovered", self._describe(rank, "is up to speed again"), rank=rank)
