"""When a run moves work off its slow ranks: tokens at once, and widths through a new world."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.layout.shards import Layout, resolve
from trainer.layout.tokens import micro_batch_rows, token_shards
from trainer.plan import Plan
from trainer.resilience.stragglers import Stragglers
from trainer.run.config.prepare import TrainingJob
from trainer.run.records.journal import Journal


class Rebalancing:
    def __init__(self, job: TrainingJob, journal: Journal, fits: Callable[[Plan], bool]) -> None:
        self._job, self._journal, self._fits = job, journal, fits
        self._moves_tokens = self._moves_widths = job.settings.rebalance
        self._for: tuple[Plan, list[int]] | None = None
        self._stragglers: Stragglers | None = None
        self._wanted_at = math.inf
        self.forming_s = 0.0  # What the last world took to form. New widths must have been wanted for as long.

    @property
    def stragglers(self) -> Stragglers:
        """It lasts while the workers and their plan stay the same."""
        if not self._stragglers:
            assert self._for
            self._layout = resolve(self._for[0], self._job.source.shape)
            self._stragglers = Stragglers(self._layout, self._job.rows, self._job.seq_len, self._moves_widths)
        return self._stragglers

    @property
    def moved(self) -> bool:
        return bool(self._stragglers) and self.stragglers.now != self.stragglers.planned

    @property
    def tokens_due(self) -> bool:
        now, wanted = self.stragglers.now, self.stragglers.wanted
        return self._moves_tokens and wanted != now and wanted.widths == now.widths

    @property
    def widths_due(self) -> bool:
        differ = self._moves_tokens and self.stragglers.wanted.widths != self.stragglers.now.widths
        self._wanted_at = min(self._wanted_at, time.monotonic()) if differ else math.inf
        return time.monotonic() - self._wanted_at >= self.forming_s

    def adjusted(self, plan: Plan, workers: Sequence[int]) -> Plan:
        """For a new world. It has the division that these workers were last seen to need under that plan."""
        if self._for != (plan, list(workers)):
            self._for, self._stragglers = (plan, list(workers)), None
        if not (self._stragglers and self._moves_tokens):
            return plan
        if self.stragglers.wanted.widths != self._layout.widths and not self._fits(self._wanted(plan)):
            self.undo()
        self.move()
        return self._wanted(plan) if self.moved else plan

    def _wanted(self, plan: Plan) -> Plan:
        return plan.model_copy(update={key: own and list(own) for key, own in self.stragglers.wanted._asdict().items()})

    def move(self) -> None:
        before, job = self.stragglers.now, self._job
        self.stragglers.use(now := self.stragglers.wanted)
        if now == before:
            return
        layout = replace(self._layout, **now._asdict())
        rows = len(micro_batch_rows(job.rows, layout.micro_batches)[0])
        tokens = token_shards(layout, rows, job.seq_len).counts(range(layout.world_size))
        words = f"The ranks now own {tokens!s:.200} of a micro-batch's tokens."
        if now.widths == before.widths:
            return self._journal.event("rebalanced", words, tokens=tokens)
        widths = list(now.widths or [1.0] * layout.world_size)
        self._journal.event("rebalanced", f"{words} {_widths_in_words(layout)}", tokens=tokens, widths=widths)

    def undo(self) -> None:
        """For good, since the division needs too much memory. If it has new widths, tokens may still move."""
        stragglers = self.stragglers
        self._moves_tokens = {stragglers.now.widths, stragglers.wanted.widths} != {self._layout.widths}
        self._moves_widths, self._stragglers = False, None


def _widths_in_words(layout: Layout) -> str:
    if not layout.widths or min(layout.widths) == max(layout.widths):
        return "Their widths are even again."
    rank = layout.widths.index(min(layout.widths))
    block = max(layout.blocks_of(rank), key=lambda block: (len(layout.group(block, rank)), block.kind == "mlp"))
    counts = [len(layout.units(block, member)) for member in layout.group(block, rank)]
    return f"Their widths are cut anew: rank {rank}'s group has {counts} of {block.name}."
