"""Saves and loads an engine's state."""

import warnings
from collections import ChainMap
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.checkpoint.base import (
    base_folder,
    find_base,
    frozen_params,
    named_base,
    require_same_formats,
    require_same_weights,
    stored_base,
)
from trainer.checkpoint.configs import compare_configs
from trainer.checkpoint.format import WEIGHT, Base, Index, newest_good, read_index, set_aside_after
from trainer.checkpoint.optimizer import changes, resume_settings
from trainer.checkpoint.save import Saver
from trainer.checkpoint.state import TrainingState, fill_from, require_compatible
from trainer.checkpoint.values import decode, encode
from trainer.comm.world import gathered, on_every_rank
from trainer.errors import InputError, RunError
from trainer.models.identity import weight_digests
from trainer.models.source import ModelSource


class _Saving(Future[Path]):
    """A save's future, which knows whether anyone has asked how it ended."""

    def __init__(self, writing: Future[Path]) -> None:
        super().__init__()
        self.seen = False
        self.failure: BaseException | None = None
        self.set_running_or_notify_cancel()
        writing.add_done_callback(self._end)

    def _end(self, writing: Future[Path]) -> None:
        self.failure = writing.exception()
        if self.failure:
            self.set_exception(self.failure)
        else:
            self.set_result(writing.result())

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()


class Checkpoints(Saver):
    def __init__(
        self, state: TrainingState, config: dict[str, str], device: torch.device, source: ModelSource | None
    ) -> None:
        """`source` is the model, unless it is an object."""
        super().__init__(device)
        self._state, self._config, self._shape = state, config, state.layout.shape
        self._source = source if source and source.folder else None
        self.base = stored_base(self._shape) if self._shape.adapters and not self._source else None
        self._saved: tuple[Any, ...] = ()  # The folder, step and metadata of the last save or load.
        self._newest: Future[Path] | None = None  # This stands for that checkpoint.
        self._last: _Saving | None = None

    def save(self, folder: Path, step: int, seed: int, keep: int, metadata: Mapping[str, Any] | None) -> Future[Path]:
        if keep < 1:
            raise InputError(f"keep is {keep}. Keep at least 1 checkpoint.")
        try:
            stored = encode(dict(metadata or {}))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"metadata cannot be saved: {error}. Use plain values and tensors.") from error
        self.wait()
        place, last = folder.absolute(), self._newest
        if last and self._saved[:2] == (place, step) and not Future.exception(last):
            if metadata is not None and stored != self._saved[2]:
                raise InputError(f"Step {step} is saved in {folder} already, with other metadata. Save it once.")
            return last
        self._saved = place, step, stored
        self.base = self._own_base()
        state, whole_states, packed = self._state.to_save()
        header = self.header(step, seed) | {"metadata": stored, "whole_states": whole_states}
        future = self.start(state, place, keep, header, packed)
        if dist.get_rank() == 0:
            future.add_done_callback(_warn_of_failure)
        self.pending = self._newest = self._last = _Saving(future)
        return self._last

    def save_best(self, folder: Path, step: int, seed: int, metadata: Mapping[str, Any]) -> Future[Path]:
        """Saves the weights alone, in the place of those that `folder` has as the best."""
        self.base = self._own_base()
        weights = [replace(kept, slots={WEIGHT: kept.slots[WEIGHT]}, others={}) for kept in self._state.kept()]
        return self.start(weights, folder.absolute(), 0, self.header(step, seed) | {"metadata": encode(dict(metadata))})

    def _own_base(self) -> Base | None:
        """Digests are made only when they are first needed, and the ranks share that work."""
        if self.base or not (self._source and self._shape.adapters):
            return self.base
        source, own = self._source, list(frozen_params(self._shape).values())[dist.get_rank() :: dist.get_world_size()]
        return named_base(source, ChainMap(*on_every_rank(lambda: weight_digests(source, own))))

    def unseen_failure(self) -> BaseException | None:
        """Waits for the last save. Returns its error, unless some rank has had that from the future."""
        self.wait()
        if not (self._last and (failure := self._last.failure)):
            return None
        everywhere = isinstance(failure, RunError) and dist.is_initialized()
        return None if any(gathered(self._last.seen, self._group) if everywhere else [self._last.seen]) else failure

    def header(self, step: int, seed: int) -> dict[str, Any]:
        shape, optimizer = self._state.layout.shape, self._state.optimizer
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        header: dict[str, Any] = {"step": step, "seed": seed, "base": self.base, "optimizer": type(optimizer).__name__}
        header |= {"config": self._config, "changed_settings": changes(optimizer, self._state.first_settings)}
        return header | {"model": shape.summary, "model_fingerprint": shape.fingerprint, "learning_rates": rates}

    def load(self, folder: Path) -> Index | None:
        """Loads the newest good checkpoint in `folder`, if there is one."""
        self.wait()
        found = on_every_rank(lambda: newest_good(folder) if dist.get_rank() == 0 else None)[0]
        if found is None:
            return None
        index = self._compatible_index(found)
        others, adjusted = compare_configs(index.config, self._config)
        if others:
            raise InputError(
                f"{found} is of a model with another config: {'; '.join(others)}. Build the model as it was. To "
                "start another model from these weights, export them with `autotune export --to hf`."
            )
        self._fill(found, index)
        resume_settings(self._state.optimizer, index)
        if dist.get_rank() == 0:
            if adjusted:
                warnings.warn(f"Since {found}, {'; '.join(adjusted)}. The training uses the latter.", stacklevel=3)
            set_aside_after(folder, index.step)
        return index

    def restore(self, checkpoint: Path) -> Index:
        """Loads a checkpoint whose checksums and config the caller has checked, and keeps the optimizer's settings."""
        self._fill(checkpoint, index := self._compatible_index(checkpoint))
        return index

    def _compatible_index(self, checkpoint: Path) -> Index:
        index = read_index(checkpoint)
        require_compatible(checkpoint, index, self._state.layout.shape, type(self._state.optimizer).__name__)
        return index

    def _fill(self, checkpoint: Path, index: Index) -> None:
        base, folder = index.base, None
        if not base and self._shape.adapters:
            index, base = self._without_frozen(checkpoint, index)
        elif base:
            require_same_formats(checkpoint, base, self._shape)
        if index.base and index.base.folder:
            folder = on_every_rank(partial(base_folder, checkpoint, index.base, dist.get_rank() == 0))[dist.get_rank()]
        elif index.base:
            base = self._load_base(checkpoint, index.base)
        fill_from(self._state, checkpoint, index, folder)
        self.base = base
        self.pending, self._saved = Future(), (checkpoint.absolute().parent, index.step, index.metadata)
        self.pending.set_result(checkpoint)
        self._newest = self.pending

    def _without_frozen(self, checkpoint: Path, index: Index) -> tuple[Index, Base]:
        """A checkpoint before version 3 has the frozen weights, never in 4 bits. They are read from there and stored
        once more, unless its run's digests show that they are the model's own.
        """
        own = self._own_base() if "start_weights" in index.metadata else None
        if own and own.model and not (self._source and self._source.quantize):
            digests = decode(index.metadata)["start_weights"]
            if all(digests.get(name) == each.digest for name, each in own.params.items()):
                trained = {name: param for name, param in index.params.items() if name not in own.params}
                return index.model_copy(update={"params": trained, "base": own}), own
        require_same_formats(checkpoint, None, self._shape)
        return index, stored_base(self._shape)

    def _load_base(self, checkpoint: Path, base: Base) -> Base:
        """Fills the frozen weights from the engine's own model if that can be read, or else from the one named."""
        own = self._own_base()
        if self._source and own and own.model:
            require_same_weights(checkpoint, base, own.model, {name: each.digest for name, each in own.params.items()})
            if not self._state.has_start_weights:
                self._state.load_weights(self._source.weights(list(base.params)), from_rank_zero=False)
            return own
        found: list[ModelSource] = []
        on_every_rank(lambda: found.append(find_base(checkpoint, base)))
        self._state.load_weights(found[0].weights(list(base.params)), from_rank_zero=False)
        return base


def _warn_of_failure(future: Future[Path]) -> None:
    if error := future.exception():
        warnings.warn(str(error), stacklevel=1)
