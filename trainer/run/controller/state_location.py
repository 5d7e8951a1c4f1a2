"""Where a run's state is: in its workers' memory, or in a checkpoint."""

from collections.abc import Iterable
from pathlib import Path

from trainer.checkpoint.format import list_checkpoints, newest_good, read_index
from trainer.layout.shards import Layout, resolve
from trainer.plan import Plan
from trainer.run.config.prepare import TrainingJob
from trainer.run.protocol import Source
from trainer.run.records.journal import Journal


class Whereabouts:
    def __init__(self, job: TrainingJob, journal: Journal) -> None:
        self._job, self._journal = job, journal
        self.holders: dict[int, int] = {}  # The workers that have some of it, each with its rank under `plan`.
        self.plan = job.plan
        self.layout: Layout = resolve(job.plan, job.source.shape)
        self.stored: Path | None = job.resumed  # Until a world has run from it.

    @property
    def newest_saved(self) -> int:
        return max(list_checkpoints(self._job.checkpoints), default=0)

    @property
    def all_held(self) -> bool:
        return bool(self.holders) and self.suffice(self.holders)

    @property
    def words(self) -> str:
        return "the survivors' state" if self.holders else self.stored.name if self.stored else "the start weights"

    def suffice(self, workers: Iterable[int]) -> bool:
        """Whether a world of these workers could get all of it."""
        ranks = [self.holders[worker] for worker in workers if worker in self.holders]
        return not self.holders or len(ranks) == self.layout.world_size or self.layout.fewest_replicas(ranks) > 0

    def source(self, world: list[int]) -> Source | Path | None:
        return Source(self.plan, list(map(self.holders.get, world))) if self.holders else self.stored

    def taken_by(self, world: list[int], plan: Plan, layout: Layout) -> None:
        self.holders = {worker: rank for rank, worker in enumerate(world)}
        self.plan, self.layout, self.stored = plan, layout, None

    def go_back(self, why: str, may_start_again: bool) -> bool:
        """To the newest good checkpoint, or else to step 0 if it may. Raises InputError if all are damaged."""
        journal, self.holders = self._journal, {}
        self.stored = newest_good(self._job.checkpoints) if journal.steps else None
        if self.stored:
            if (step := read_index(self.stored).step) < journal.steps:
                journal.event("went_back", f"{why}, so {journal.steps - step} steps are repeated.")
            journal.go_back(step)
        elif journal.steps and may_start_again:
            journal.event("went_back", f"No checkpoint is saved yet, so all {journal.steps} steps are repeated.")
            journal.go_back(0)
        return bool(self.stored or not journal.steps)
