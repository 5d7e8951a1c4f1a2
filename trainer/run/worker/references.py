"""DPO's reference: for each pair, the start model's log-probability of the chosen answer less the rejected one's.

The ranks compute it from the start weights, before they load any other, so there is never a second model. A pair is
known by a hash of its tokens, so what is stored serves any later order, mix or number of steps.
"""

import hashlib
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainer.batch import Batch, Pairs
from trainer.comm.groups import relay
from trainer.data.cache import json_digest
from trainer.engine.engine import Engine
from trainer.engine.preferences import log_ratios
from trainer.errors import RunError
from trainer.files import replacing
from trainer.run import protocol
from trainer.run.config.data import as_batch
from trainer.run.config.prepare import TrainingJob
from trainer.run.config.settings import DPO_BETA
from trainer.workers.worker import Worker

WRITE_EVERY_S = 60.0
START_KEYS = ("model_fingerprint", "start_weights", "start_adapter", "seed")


class _Known(NamedTuple):
    keys: np.ndarray = np.empty(0, np.uint64)  # They are sorted.
    values: np.ndarray = np.empty(0)
    covers: str = ""  # This names the steps and the held-out sets that need no other pair.


def _keys(batch: Batch) -> np.ndarray:
    tokens = np.stack([batch.ids[0], batch.targets[0]], 1)
    edges = [*np.flatnonzero(batch.starts[0])[::2], len(tokens)]
    digests = (hashlib.blake2b(tokens[start:stop].data, digest_size=8).digest() for start, stop in pairwise(edges))
    return np.frombuffer(b"".join(digests), "<u8")


class References:
    def __init__(self, worker: Worker, job: TrainingJob) -> None:
        self._worker, self._job, self._known = worker, job, _Known()
        start = [*map(job.identity.get, START_KEYS), job.source.shape.quantized_as]
        self._path = job.out / f"reference-{json_digest(start)}.npz"
        data, settings = job.data, job.settings
        held_out = [each.corpus.fingerprint for each in data.held_out], settings.eval_batches
        self._needed = json_digest([data.rows_fingerprint, data.identity.get("mix"), settings.steps, *held_out])

    def _lookup(self, keys: np.ndarray) -> np.ndarray:
        """Gives NaN for a pair that is not known."""
        known = self._known
        if not len(known.keys):
            return np.full(len(keys), np.nan)
        places = np.searchsorted(known.keys, keys) % len(known.keys)
        return np.where(known.keys[places] == keys, known.values[places], np.nan)

    def attach(self, batch: Batch) -> Batch:
        if np.isnan(values := self._lookup(_keys(batch))).any():
            raise RunError(f"A pair has no finite reference in {self._path}. Remove that file, and start again.")
        return replace(batch, pairs=Pairs(values, self._job.settings.dpo_beta or DPO_BETA))

    def complete(self, engine: Engine) -> None:
        """Every rank calls it, on an engine that has no weights yet. It loads the start weights if it needs them."""
        worker, first = self._worker, engine.comm.rank == 0
        if first and self._known.covers != self._needed:
            with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._path) as stored:
                self._known = _Known(stored["keys"], stored["values"], str(stored["covers"]))
        self._known = relay(worker.transport, self._known if first else None, worker.device)
        if self._known.covers == self._needed:
            return
        found, written_at = list[tuple[np.ndarray, np.ndarray]](), time.monotonic()
        for batch, done in self._batches():
            worker.report(busy=True)
            if np.isnan(self._lookup(keys := _keys(batch))).any():
                if not engine.state.has_start_weights:
                    engine.load_start_weights()
                found.append((keys, log_ratios(batch, engine.comm.total(engine.token_losses(batch))).cpu().numpy()))
                worker.require_unfenced()  # Or it may have come from an aborted collective.
                if first:
                    worker.send(protocol.Referenced(done))
            if first and time.monotonic() - written_at > WRITE_EVERY_S:
                self._write(self._with(found, ""))
                written_at = time.monotonic()
        self._known = self._with(found, self._needed)
        if first:
            self._write(self._known)

    def _with(self, found: list[tuple[np.ndarray, np.ndarray]], covers: str) -> _Known:
        """A pair keeps its first value."""
        keys, values = (np.concatenate(each) for each in zip(self._known[:2], *found, strict=True))
        keys, firsts = np.unique(keys, return_index=True)
        return _Known(keys, values[firsts], covers)

    def _write(self, known: _Known) -> None:
        """On a full disk, the run goes on with what the ranks hold."""
        with suppress(OSError):
            self._job.lease.require_in_place()
            with replacing(self._path) as made:
                np.savez(made, **known._asdict())

    def _batches(self) -> Iterator[tuple[Batch, float]]:
        """Yields each batch that the run may read, with the share of all that it completes."""
        data, settings, batches = self._job.data, self._job.settings, self._job.data.batches()
        assert batches
        steps = range(data.mix.first_step if data.mix else 0, settings.steps + 1)  # The next checks the last update.
        steps = steps if data.mix else steps[: batches.order.steps_in(1)]
        reads = [(batches, step) for step in steps]
        for each in data.held_out:
            own = data.batches_of(each.corpus, each.order)
            reads += [(own, step) for step in range(min(settings.eval_batches, each.order.steps_in(1)))]
        for done, (reader, step) in enumerate(reads, 1):
            yield as_batch(reader.read(step), self._job.source.shape), done / len(reads)
