"""The ranks' times for each step: books them in the ledger, and names the ranks that stay slow."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.layout.shards import Layout
from trainer.layout.tokens import layout_cut, micro_batch_rows
from trainer.resilience.congestion import Congestion
from trainer.resilience.stragglers import Stragglers
from trainer.run.journal import Journal
from trainer.run.ledger import Cause
from trainer.run.prepare import TrainingJob
from trainer.run.protocol import StepReport

STALLS: dict[str, Cause] = {"checkpoint": "checkpoint_stalls", "evaluation": "evaluation", "data": "data_waits"}


class StepTiming:
    """For one world."""

    def __init__(
        self,
        job: TrainingJob,
        layout: Layout,
        workers: Sequence[int],
        journal: Journal,
        congestion: Congestion,
        describe: Callable[[int, str], str] | None,
    ) -> None:
        """describe(rank, what) makes a sentence about a rank. With None, no rank is named."""
        self._journal, self._congestion, self._describe, self._warm_up = journal, congestion, describe, journal.doing
        self._size, self._missing = layout.world_size, 1 - layout.world_size / job.plan.world_size
        self._reports: dict[int, dict[int, StepReport]] = defaultdict(dict)
        self._reported_at = 0.0
        self._productive_s = deque[float](maxlen=2)
        self._job, self._layout, self._workers, self.steps = job, layout, list(workers), 0
        self.stragglers = Stragglers(layout, job.rows, job.seq_len)
        congestion.new_world()

    @property
    def unbalanced(self) -> bool:
        return self.stragglers.wanted != self.stragglers.shares

    def rebalance(self) -> None:
        self.stragglers.use(self.stragglers.wanted)
        rows = len(micro_batch_rows(self._job.rows, self._layout.micro_batches)[0])
        cut = layout_cut(replace(self._layout, shares=self.stragglers.shares), rows, self._job.seq_len)
        tokens = cut.counts(range(self._size))
        self._journal.event("rebalanced", f"The ranks now own {tokens} of a micro-batch's tokens.", tokens=tokens)

    def take(self, rank: int, report: StepReport, at: float) -> None:
        self._reports[report.step][rank], self._reported_at = report, at
        if len(self._reports[report.step]) == self._size:
            self._book(self._reports.pop(report.step))

    def take_last(self, laps_s: dict[str, float]) -> None:
        """What followed the last commit before a pause."""
        stalls = {cause: laps_s.get(lap, 0.0) for lap, cause in STALLS.items()}
        ledger = self._journal.ledger
        ledger.move(self._missing * ledger.book("productive", None, stalls), "lost_capacity")

    def flush(self) -> None:
        """Books the steps that not all ranks lived to report."""
        for step in sorted(self._reports):
            self._book(self._reports.pop(step))

    def _book(self, by_rank: dict[int, StepReport]) -> None:
        reports, ledger = [by_rank[rank] for rank in sorted(by_rank)], self._journal.ledger

        def laps_s(lap: str) -> list[float]:
            return [report.laps_s.get(lap, 0.0) for report in reports]

        parts, exposed_s = {cause: max(laps_s(lap)) for lap, cause in STALLS.items()}, min(laps_s("wait"))
        self.steps += 1
        if self.steps > 1 and len(reports) == self._size:  # A world's first step makes its buffers, or compiles.
            parts["straggler_waits"] = self.stragglers.lost_s(laps_s("work"), laps_s("update"))
            parts["straggler_waits"] += self._congestion.observe(exposed_s, reports[0].step_time_s)
            self._watch(laps_s("work"))
            self._journal.timeline.add_step(self._workers, laps_s("work"), laps_s("wait"))
        self._productive_s.append(ledger.book_step(self._reported_at, parts, self._missing, exposed_s))
        if self.steps == 2:
            ledger.move(self._productive_s[0] - self._productive_s[1], self._warm_up)

    def _watch(self, work_s: list[float]) -> None:
        if not self._describe:
            return
        named, recovered = self.stragglers.observe(work_s)
        for rank in named:
            what = f"is slow: it takes {self.stragglers.slow[rank]:.1f}× as long as the others for the same work"
            stuck = "" if self.unbalanced else " Under this plan, moving tokens would not help."
            self._journal.event("slow_rank", self._describe(rank, what) + stuck, rank=rank)
        for rank in recovered:
            self._journal.event("rank_recovered", self._describe(rank, "is up to speed again"), rank=rank)
