"""The part of a job's own data that profiles and trials time, and that predictions are priced by."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from profiles.format import ProfiledData
from trainer.batch import Batch
from trainer.data.batches import Batches, StepRows
from trainer.data.corpus import Bar
from trainer.data.workload import Workload, most_typical
from trainer.layout.shape import ModelShape
from trainer.models.source import ModelSource
from trainer.run.config.data import DataSources, RunData, as_batch, open_run_data
from trainer.run.config.settings import Settings
from trainer.run.controller.typical import TypicalSteps

TIMED_BATCHES = 3
# The survey takes the rows that training begins with: about this many tokens, within these numbers of rows.
SURVEYED_TOKENS, FEWEST_SURVEYED, MOST_SURVEYED = 2**20, 64, 1024


@dataclass(frozen=True)
class DataSample:
    """It holds no tokens. Each rank reads them from the files, as it does in training."""

    settings: Settings
    data: RunData
    workload: Workload
    timed_steps: tuple[int, ...]
    step_tokens: float  # The mean over the timed batches, without padding.

    @classmethod
    def of(cls, data: RunData, settings: Settings, shape: ModelShape) -> "DataSample | None":
        """Surveys a run's data. It returns None if the run is on random tokens."""
        if not (batches := data.batches()):
            return None
        # Only a built-in family's attention leaves out other documents. Any other gets a mask of the whole row.
        workload = Workload.of(_surveyed(batches, batches.longest_row()), shape.built_in)
        steps = tuple(_timed_steps(batches))
        tokens = [as_batch(batches.read(step), shape).tokens for step in steps]
        return cls(settings, data, workload, steps, sum(tokens) / len(tokens))

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def record(self) -> ProfiledData:
        """This is what a profile stores of the data."""
        return ProfiledData(
            name=self.name, fingerprint=self.data.rows_fingerprint or "", attended_share=self.workload.attended_share
        )

    @property
    def words(self) -> str:
        load = self.workload
        return (
            f"{self.name}: rows of {load.row_length:,} tokens, of which {load.scored_share:.0%} are scored and "
            f"{1 - load.filled_share:.0%} are padding, with {load.attended_share:.0%} of a full row's attention"
        )

    @property
    def timed_count(self) -> int:
        return len(self.timed_steps)

    def timed_batches(self, shape: ModelShape) -> list[Batch]:
        """Returns the batches of the run's first typical steps, exactly as the training gets them."""
        batches = self._open()
        return [as_batch(batches.read(step), shape) for step in self.timed_steps]

    def largest_batch(self, shape: ModelShape) -> Batch:
        """Returns the first batch, made to need as much memory as any later one can."""
        return fully_scored(as_batch(self._open().read(0).widened(self.workload.row_length), shape))

    def typical_rows(self, shape: ModelShape, count: int) -> Batch:
        """Returns so many of the training's rows, of which the first few are always typical. Scarce rows repeat."""
        rows = _surveyed(self._open(), self.workload.row_length)
        chosen = most_typical(rows, count)
        return as_batch(rows, shape).rows(tuple(chosen[index % len(chosen)] for index in range(count)))

    def _open(self) -> Batches:
        batches = self.data.batches()
        assert batches
        return batches


def open_sample(
    sources: DataSources,
    settings: Settings,
    model: ModelSource,
    size: tuple[int, int],
    folder: Path,
    several_hosts: bool,
    bar: Bar,
) -> DataSample | None:
    """Opens the data as a new training run would. `folder` takes the token ids that cannot be read from the cache."""
    if not settings.data:
        return None
    data = open_run_data(sources, settings, model, sources.tokenizer(model), size, folder, (0, {}), several_hosts, bar)
    return DataSample.of(data, settings, model.shape)


def fully_scored(batch: Batch) -> Batch:
    """Gives every token a label. The logits then take their most memory, as they do when a long answer comes."""
    return replace(batch, targets=torch.roll(batch.ids, -1, 1))


def _timed_steps(batches: Batches) -> list[int]:
    """Returns the first typical steps, and no more than an epoch has full ones."""
    return TypicalSteps(batches).first[: min(max(batches.order.full_rows // batches.order.batch, 1), TIMED_BATCHES)]


def _surveyed(batches: Batches, row_length: int) -> StepRows:
    wanted = min(max(SURVEYED_TOKENS // batches.order.seq_len, FEWEST_SURVEYED), MOST_SURVEYED)
    return batches.read(0, rows=min(wanted, batches.order.full_rows or 1)).widened(row_length)
