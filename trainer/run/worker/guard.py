"""When a worker makes the checks of integrity.py, and what it does with a finding."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from trainer.batch import Batch
from trainer.engine.engine import Engine
from trainer.layout.shards import Layout
from trainer.layout.tokens import rows_needed
from trainer.run.config.prepare import TrainingJob
from trainer.run.protocol import Mismatch
from trainer.run.worker import integrity
from trainer.run.worker.elastic import SurvivingState, state_parts
from trainer.workers.worker import Halted, Worker

# Reads the next step's batch. Of so many rows, the function gives those that this rank needs. None: the usual ones.
Reader = Callable[[Engine, Callable[[int], list[int]] | None], Batch]


class Guard:
    def __init__(self, worker: Worker, job: TrainingJob) -> None:
        self._worker, self._settings, self._seq_len = worker, job.settings, job.seq_len
        self._audited: int | None = None  # The last step that was audited.

    def compare(self, engine: Engine) -> None:
        self._compare(state_parts(engine), engine.layout, range(self._worker.world_size))

    def compare_held(self, held: SurvivingState | None, before: Layout, ranks: Sequence[int | None]) -> None:
        """Precedes a handover, which takes each piece from one holder, and could make a bad copy the only one."""
        own = [ranks[self._worker.rank]]
        parts = [(kept, before.owners_among(kept.param.name, own)[0]) for kept in held.state] if held else []
        self._compare(parts, before, ranks)

    def _compare(self, parts: list[integrity.Part], layout: Layout, ranks: Sequence[int | None]) -> None:
        if self._settings.compare_every and len(ranks) > 1:
            self._settle(integrity.compare_copies(parts, layout, ranks, self._worker.transport, self._worker.device))

    def rehearse(self, engine: Engine, read: Reader) -> Tensor:
        """Makes the next step's gradient with each row on other ranks, and returns its sketch."""
        layout = engine.layout

        def needed(rows: int) -> list[int]:
            turned = integrity.turned_rows(layout, rows)
            return [turned[row] for row in rows_needed(layout, self._worker.rank, rows, self._seq_len)]

        batch = read(engine, needed)
        engine.forward_backward(replace(batch.rows(integrity.turned_rows(layout, len(batch.ids))), turned=True))
        self._worker.report(busy=engine.model.fused)
        return integrity.sketch_gradient(engine)

    def audit(self, engine: Engine, rehearsed: Tensor, loss: float) -> None:
        """Compares the step's own gradient, once that is made, with the rehearsed one."""
        self._settle(integrity.compare_gradients(engine, rehearsed, loss))
        self._audited = engine.steps + 1

    def before_saving(self, engine: Engine, read: Reader) -> None:
        """Runs every check, so that the newest checkpoint is always from before the fault that a later check finds."""
        self.compare(engine)
        if self._settings.audit_every and self._audited != engine.steps:
            rehearsed = self.rehearse(engine, read)
            loss = engine.forward_backward(read(engine, None)).result.loss
            self._settle(integrity.compare_gradients(engine, rehearsed, loss))

    def _settle(self, finding: integrity.Finding | None) -> None:
        self._worker.require_unfenced()  # Or it may have come from an aborted collective.
        if finding and self._worker.rank == 0:
            self._worker.send(Mismatch(finding))
        if finding and finding != integrity.UNALIKE:
            raise Halted
