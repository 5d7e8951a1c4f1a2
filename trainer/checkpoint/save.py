"""Saving: the training waits only for a copy of its state in host memory. A thread writes and commits that."""

import functools
import json
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer.checkpoint import format as form
from trainer.checkpoint.room import discard, discard_unused_bases, give_way, is_disk_full
from trainer.checkpoint.state import ParamState
from trainer.checkpoint.values import dtype_name
from trainer.comm.world import gathered, on_every_rank, world_timeout
from trainer.errors import NotFinite, RunError, one_line
from trainer.files import sync
from trainer.layout.ranges import Holdings, deal_out, local_offset
from trainer.state.host import is_offloaded

LARGEST = 1e19  # The square of a larger weight overflows, so no norm of it is finite.


class Saver:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._group: Any = None
        self._thread = ThreadPoolExecutor(1)
        self.pending: Future[Path] | None = None
        self.guard: Callable[[], None] = lambda: None  # Raises OSError if the folder must not be written to.

    def connect(self) -> None:
        """Makes the thread's own process group. A trainer that never saves needs none."""
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=world_timeout(self._device))

    def start(
        self, state: list[ParamState], folder: Path, keep: int, header: dict[str, Any], packed: Tensor | None = None
    ) -> Future[Path]:
        """With a `keep` of 0, it takes the place of the best weights in `folder`, whatever their step."""
        self.connect()
        self.wait()
        base: form.Base | None = header["base"]
        writes: list[tuple[Any, ...]] = []
        if base and base.folder and not gathered((folder / base.folder).exists(), self._group)[0]:
            frozen = _snapshot([kept for kept in state if kept.param.name in base.params])
            writes.append((folder / base.folder, None, header | {"base": None, "metadata": {}}, *frozen))
        tensors, outlines = _snapshot([kept for kept in state if not (base and kept.param.name in base.params)])
        tensors |= {} if packed is None else {form.PACKED: packed}
        writes.append((folder / form.folder_name(header["step"]), keep, header, tensors, outlines))
        self.pending = self._thread.submit(lambda: [self._write(*each) for each in writes][-1])
        return self.pending

    def prune(self, folder: Path, keep: int) -> None:
        """Removes old checkpoints after the save that is being written. Only one rank calls it."""
        self._thread.submit(self._prune, folder, keep)

    def _prune(self, folder: Path, keep: int) -> None:
        self.guard()
        for old in list(form.list_checkpoints(folder).values())[:-keep]:
            discard(old)
        discard_unused_bases(folder)

    def wait(self) -> None:
        if self.pending:
            wait([self.pending])

    def close(self) -> None:
        self._thread.shutdown()
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)

    def _write(
        self,
        target: Path,
        keep: int | None,
        header: dict[str, Any],
        tensors: dict[str, Tensor],
        outlines: list[ParamState],
    ) -> Path:
        rank, folder = dist.get_rank(), target.parent
        partial = folder / f".{form.folder_name(header['step'])}.partial"

        outdone: list[Path] = []

        def prepare() -> None:
            self.guard()
            outdone[:] = form.best_in(folder) if keep == 0 else ()
            saved = (step for step, path in form.list_checkpoints(folder).items() if path not in outdone)
            if later := [step for step in saved if step >= header["step"]]:
                raise FileExistsError(f"{form.folder_name(later[-1])} is there already. Load it, or use another folder")
            for stale in folder.glob(".step-*"):
                discard(stale)
            partial.mkdir(parents=True)
            index = form.Index(**header, params={kept.param.name: _entry(kept) for kept in outlines})
            (partial / form.INDEX).write_text(json.dumps(index.model_dump()), encoding="utf-8")
            sync(partial / form.INDEX)

        def write_own() -> str:
            save_file(tensors, path := partial / form.rank_file(rank))
            shutil.copymode(partial / form.INDEX, path)  # safetensors makes its files private.
            sync(path)
            return f"{form.checksum(path)}  {path.name}\n"

        def commit() -> None:
            self.guard()
            lines = [f"{form.checksum(partial / form.INDEX)}  {form.INDEX}\n", *sums]
            (partial / form.SUMS).write_text("".join(lines), encoding="ascii")
            sync(partial / form.SUMS, partial)
            if target in outdone:
                discard(target)
            partial.rename(target)
            sync(folder)
            for path in set(outdone) - {target}:
                discard(path)
            if keep:
                self._prune(folder, keep)

        def make_room(error: RunError) -> bool:
            """On a full disk the oldest checkpoint gives way. The newest never does."""
            try:
                self.guard()
            except OSError:
                return False
            discard(partial)
            return is_disk_full(error) and give_way(folder, folder)

        def failure(kind: type[RunError], cause: object) -> RunError:
            tensors.clear()
            good = list(form.list_checkpoints(folder).values())
            kept = f"The last good checkpoint, {good[-1]}, is kept." if good else "There is no earlier one."
            return kind(f"The checkpoint {target} could not be saved: {cause}. {kept}")

        if name := next(filter(None, self._together(lambda: not_finite(tensors))), None):
            raise failure(NotFinite, f"an update has made {name} overflow. Try a lower learning rate")
        while True:
            try:
                self._together(prepare if rank == 0 else None)
                sums = self._together(write_own)
                self._together(commit if rank == 0 else None)
            except RunError as error:
                if self._together(functools.partial(make_room, error) if rank == 0 else None)[0]:
                    continue
                raise failure(RunError, error) from None
            tensors.clear()
            return target

    def _together(self, action: Callable[[], Any] | None) -> list[Any]:
        """Returns every rank's result, or raises on every rank if one failed."""

        def attempt() -> Any:
            try:
                return action() if action else None
            except (OSError, SafetensorError, ValueError) as error:
                raise RunError(getattr(error, "strerror", None) or one_line(error)) from error

        return on_every_rank(attempt, RunError, self._group)


def not_finite(tensors: dict[str, Tensor]) -> str | None:
    """Names the first parameter that no step could go on from. An optimizer's state may have a wanted infinity."""
    for key, tensor in tensors.items():
        if tensor.numel() and tensor.is_floating_point():
            name, _, slot = key.partition("/")
            values = tensor.float() if tensor.element_size() == 1 else tensor  # fp8 has no comparisons.
            size = torch.stack(values.aminmax()).abs().max()
            if size.isnan() or (size > LARGEST and slot.partition("/")[0] in ("", form.WEIGHT)):
                return name
    return None


@functools.lru_cache(maxsize=256)
def _shares(owners: tuple[tuple[range, ...], ...]) -> Holdings:
    """Replicas each write their share, so every element is written once, and every rank writes as much."""
    return deal_out(owners)


def _snapshot(state: list[ParamState]) -> tuple[dict[str, Tensor], list[ParamState]]:
    """Returns copies of what this rank writes, and the state with its slots emptied.

    The host may have no room for a second copy of offloaded state. So that is written from where it lies, and the
    next update waits for the save.
    """

    def copy(values: Any) -> Any:
        # Not pinned: torch rounds that up to powers of two, and keeps it.
        return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)

    rank, tensors, outlines = dist.get_rank(), {}, []
    for kept in state:
        for span in _shares(tuple(kept.owners))[rank]:
            start = local_offset(kept.owners[rank], span)
            for slot, values in kept.slots.items():
                key = form.tensor_key(kept.param.name, slot, span.start)
                part = values.narrow(kept.param.dim, start, len(span))
                in_place = is_offloaded(kept.slots[form.WEIGHT]) and part.shape == values.shape
                tensors[key] = values if in_place else copy(part)
        others = {key: copy(value) if isinstance(value, Tensor) else value for key, value in kept.others.items()}
        emptied = {slot: torch.empty(0, dtype=values.dtype) for slot, values in kept.slots.items()}
        outlines.append(replace(kept, slots=emptied, others=others))
    return tensors, outlines


def _entry(kept: ParamState) -> form.StoredParam:
    written = enumerate(_shares(tuple(kept.owners)))
    return form.StoredParam(
        shape=list(kept.param.shape),
        dim=kept.param.dim,
        spans=[[rank, span.start, span.stop] for rank, spans in written for span in spans],
        slots=list(kept.slots),
        numbers={key: value for key, value in kept.others.items() if isinstance(value, int | float)},
        scalars={key: float(value) for key, value in kept.others.items() if isinstance(value, Tensor)},
        dtypes={slot: dtype_name(values) for slot, values in kept.slots.items() if values.dtype != torch.float32},
    )
