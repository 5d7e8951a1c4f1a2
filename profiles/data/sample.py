"""The part of a job's own data that profiles and trials time, and that predictions are priced by."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from profiles.data.documents import heaviest_step, in_rows, survey
from profiles.format import ProfiledData, ProfiledDocuments
from trainer.batch import Batch
from trainer.data.batches import Batches, StepRows
from trainer.data.corpus import Bar
from trainer.data.documents import DocumentBatches, DocumentOrder
from trainer.data.workload import Workload, most_typical
from trainer.layout.documents.step import Placer
from trainer.layout.documents.work import Documents
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.data import RunData, as_batch, open_run_data
from trainer.run.config.finding import DataSources
from trainer.run.config.settings import Settings
from trainer.run.controller.typical import TypicalSteps
from trainer.step_size import StepSize
from trainer.units import counted

TIMED_BATCHES, PLACED_STEPS = 3, 8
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
    def of(cls, data: RunData, settings: Settings, shape: ModelShape, row_length: int) -> "DataSample | None":
        """Surveys a run's data. It returns None if the run is on random tokens.

        In a step that is sized in tokens, rows of `row_length` stand for the documents.
        """
        if not (batches := data.batches()):
            return None
        if isinstance(batches, DocumentBatches):
            workload = survey(batches, row_length)
        else:  # Only a built-in family's attention leaves out other documents. Any other gets a mask of the whole row.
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
            name=self.name,
            fingerprint=self.data.rows_fingerprint or "",
            attended_share=self.workload.attended_share,
            documents=ProfiledDocuments.of(self.workload.load) if self.workload.load else None,
        )

    @property
    def words(self) -> str:
        load = self.workload
        if isinstance(order := self.data.order, DocumentOrder):
            return f"{self.name}: {order.words}, and {load.scored_share:.0%} are scored"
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
        """Returns a batch that needs as much memory as any step's can."""
        if isinstance(batches := self._open(), DocumentBatches):
            return fully_scored(as_batch(heaviest_step(batches), shape))
        batch = fully_scored(as_batch(batches.read(0).widened(self.workload.row_length), shape))
        if batch.positions is not None:  # A document that fills its row has the most keys to be fetched.
            batch.positions[0] = torch.arange(batch.ids.shape[1])
        return batch

    def typical_rows(self, shape: ModelShape, count: int) -> Batch:
        """Returns so many of the training's rows, of which the first few are always typical. Scarce rows repeat."""
        if isinstance(batches := self._open(), DocumentBatches):
            rows = in_rows(batches, max(count, FEWEST_SURVEYED), self.workload.row_length)
        else:
            rows = _surveyed(batches, self.workload.row_length)
        chosen = most_typical(rows, count)
        return as_batch(rows, shape).rows(tuple(chosen[index % len(chosen)] for index in range(count)))

    def placement_words(self, layout: Layout, plan: Plan) -> str | None:
        """Says how evenly a plan would place the first steps' documents, if its step is sized in tokens."""
        if not (isinstance(order := self.data.order, DocumentOrder) and plan.batch_tokens):
            return None
        placer, figures = Placer(layout), []
        for step in range(min(PLACED_STEPS, order.steps_in(1))):
            lengths = order.spans(*order.documents(step))[1]
            documents = Documents(lengths.cumsum() - lengths, lengths, lengths * self.workload.scored_share)
            parts = placer.micro_batches(documents, plan.batch_tokens)
            slowest = sum(placer.place(documents, chosen, 0).slowest for chosen in parts)
            figures.append((slowest, placer.rates.costs(lengths, documents.scored).sum()))
        left = sum(slowest for slowest, _ in figures) / sum(even for _, even in figures) - 1
        return (
            f"The data has {order.words}. In the first {counted(len(figures), 'step')}, the busiest rank is predicted "
            f"to have {max(left, 0):.1%} more arithmetic than the mean."
        )

    def _open(self) -> Batches | DocumentBatches:
        batches = self.data.batches()
        assert batches
        return batches


def open_sample(
    sources: DataSources,
    settings: Settings,
    model: ModelSource,
    size: StepSize,
    ranks: int,
    folder: Path,
    several_hosts: bool,
    bar: Bar,
) -> DataSample | None:
    """Opens the data as a new training run would. `folder` takes the token ids that cannot be read from the cache."""
    if not settings.data:
        return None
    data = open_run_data(sources, settings, model, sources.tokenizer(model), size, folder, (0, {}), several_hosts, bar)
    return DataSample.of(data, settings, model.shape, size.in_rows(ranks)[1])


def fully_scored(batch: Batch) -> Batch:
    """Gives every place a token with a label, since a later step may have no padding and long answers."""
    return replace(batch, targets=torch.roll(batch.ids, -1, 1), padding=None)


def _timed_steps(batches: Batches | DocumentBatches) -> list[int]:
    """Returns the first typical steps, and no more than an epoch has full ones."""
    order = batches.order
    full = order.steps_in(1) - 1 if isinstance(order, DocumentOrder) else order.full_rows // order.batch
    return TypicalSteps(batches).first[: min(max(full, 1), TIMED_BATCHES)]


def _surveyed(batches: Batches, row_length: int) -> StepRows:
    wanted = min(max(SURVEYED_TOKENS // batches.order.seq_len, FEWEST_SURVEYED), MOST_SURVEYED)
    return batches.read(0, rows=min(wanted, batches.order.full_rows or 1)).widened(row_length)
