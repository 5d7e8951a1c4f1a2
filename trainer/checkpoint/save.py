"""Saving: the training waits only for a copy of its state in host memory. A thread writes and commits that."""

import errno
import functools
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer.checkpoint import format as form
from trainer.checkpoint.state import State
from trainer.errors import InputError, RunError, one_line
from trainer.files import sync
from trainer.layout.shards import Holdings, local_offset, shares
from trainer.parallel.world import world_timeout


class Saver:
    def __init__(self, state: State, device: torch.device) -> None:
        self._state, self._device = state, device
        self._group: Any = None
        self._thread = ThreadPoolExecutor(1)
        self.pending: Future[Path] | None = None

    @functools.cached_property
    def _shares(self) -> dict[str, Holdings]:
        """Replicas each write their share, so every element is written once, and every rank writes as much."""
        return {name: shares(self._state.layout.holdings(name)) for name in self._state.masters}

    def connect(self) -> None:
        """Makes the thread's own process group. A trainer that never saves needs none."""
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=world_timeout(self._device))

    def start(self, folder: Path, keep: int, header: dict[str, Any]) -> Future[Path]:
        self.connect()
        self.wait()
        tensors, states = self._snapshot()
        self.pending = self._thread.submit(self._write, folder, keep, header, tensors, states)
        return self.pending

    def wait(self) -> None:
        if self.pending:
            wait([self.pending])

    def close(self) -> None:
        self._thread.shutdown()
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)

    def _snapshot(self) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
        state, rank = self._state, dist.get_rank()
        tensors: dict[str, Tensor] = {}
        others: dict[str, dict[str, Any]] = {}

        def copy(values: Tensor) -> Tensor:
            # Not pinned: torch rounds that up to powers of two, and keeps it.
            return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)

        for name, master in state.masters.items():
            kept = {key: value for key, value in state.optimizer.state.get(master, {}).items() if value is not None}
            slots, others[name] = {form.WEIGHT: master.detach()}, {}
            for key, value in kept.items():
                if isinstance(value, Tensor) and value.shape == master.shape:
                    slots[key] = value
                elif isinstance(value, int | float) or (isinstance(value, Tensor) and not value.ndim):
                    others[name][key] = copy(value) if isinstance(value, Tensor) else value
                else:
                    raise InputError(f"The optimizer's state {key!r} is neither a number nor shaped like its weight.")
            others[name][form.WEIGHT] = list(slots)
            dim = state.layout.params[name][1].dim
            for span in self._shares[name][rank]:
                start = local_offset(state.owned[name], span)
                for slot, values in slots.items():
                    tensors[form.tensor_key(name, slot, span.start)] = copy(values.narrow(dim, start, len(span)))
        return tensors, others

    def _write(
        self, folder: Path, keep: int, header: dict[str, Any], tensors: dict[str, Tensor], others: dict[str, Any]
    ) -> Path:
        rank, target = dist.get_rank(), folder / form.folder_name(header["step"])
        partial = folder / f".{target.name}.partial"

        def prepare() -> None:
            if later := [step for step in form.list_checkpoints(folder) if step >= header["step"]]:
                raise FileExistsError(f"{form.folder_name(later[-1])} is there already. Load it, or use another folder")
            for stale in folder.glob(".step-*"):
                _discard(stale)
            partial.mkdir(parents=True)
            index = form.Index(**header, params={name: self._entry(name, kept) for name, kept in others.items()})
            (partial / form.INDEX).write_text(index.model_dump_json(), encoding="utf-8")
            sync(partial / form.INDEX)

        def write_own() -> str:
            save_file(tensors, path := partial / form.rank_file(rank))
            shutil.copymode(partial / form.INDEX, path)  # safetensors makes its files private.
            sync(path)
            return f"{form.checksum(path)}  {path.name}\n"

        def commit() -> None:
            lines = [f"{form.checksum(partial / form.INDEX)}  {form.INDEX}\n", *sums]
            (partial / form.SUMS).write_text("".join(lines), encoding="ascii")
            sync(partial / form.SUMS, partial)
            partial.rename(target)
            sync(folder)
            for old in list(form.list_checkpoints(folder).values())[:-keep]:
                _discard(old)

        def make_room(error: RunError) -> bool:
            """On a full disk the oldest checkpoint gives way. The newest never does."""
            _discard(partial)
            older = list(form.list_checkpoints(folder).values())[:-1]
            if not (older and any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))):
                return False
            _discard(older[0])
            return not os.path.lexists(older[0])

        while True:
            try:
                self._together(prepare if rank == 0 else None)
                sums = self._together(write_own)
                self._together(commit if rank == 0 else None)
            except RunError as error:
                if self._together(functools.partial(make_room, error) if rank == 0 else None)[0]:
                    continue
                tensors.clear()
                good = list(form.list_checkpoints(folder).values())
                kept = f"The last good checkpoint, {good[-1]}, is kept." if good else "There is no earlier one."
                raise RunError(f"The checkpoint {target} could not be saved: {error}. {kept}") from None
            tensors.clear()
            return target

    def _together(self, action: Callable[[], Any] | None) -> list[Any]:
        """Returns every rank's result, or raises on every rank if one failed."""
        try:
            outcome = None, action() if action else None
        except (OSError, SafetensorError, ValueError) as error:
            outcome = getattr(error, "strerror", None) or one_line(error), None  # type: ignore[assignment]
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome, self._group)
        if failures := [failure for failure, _ in outcomes if failure]:
            raise RunError(failures[0])
        return [result for _, result in outcomes]

    def _entry(self, name: str, others: dict[str, Any]) -> form.StoredParam:
        param = self._state.layout.params[name][1]
        return form.StoredParam(
            shape=list(param.shape),
            dim=param.dim,
            spans=[[rank, span.start, span.stop] for rank, spans in enumerate(self._shares[name]) for span in spans],
            slots=others[form.WEIGHT],
            numbers={key: value for key, value in others.items() if isinstance(value, int | float)},
            scalars={key: float(value) for key, value in others.items() if isinstance(value, Tensor)},
        )


def _discard(path: Path) -> None:
    """Hides it first, so that a kill leaves no half of a checkpoint. What cannot be removed must not stop a save."""
    with suppress(OSError):
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path if path.name.startswith(".") else path.rename(path.with_name(f".{path.name}.old")))
