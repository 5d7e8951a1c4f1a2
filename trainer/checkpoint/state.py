"""What a rank has of the training's state, and how that is filled from a checkpoint of any plan."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.format import PACKED, WEIGHT, Index, rank_file, read_index, stored_slot
from trainer.checkpoint.optimizer import is_stock, load, pack, settings, unpack
from trainer.comm.groups import Transport, exchange, first_sends
from trainer.comm.move import move, take
from trainer.comm.world import gathered, on_every_rank
from trainer.errors import InputError
from trainer.layout.ranges import Holdings
from trainer.layout.shape import ModelShape, Param
from trainer.layout.shards import Layout
from trainer.layout.transfers import on_rank_zero, transfers
from trainer.models.files.blockwise import dequantize
from trainer.models.files.stored import StoredTensor
from trainer.models.lora.quantized import as_held
from trainer.models.weights import Weights, derive_seed
from trainer.state.zero import Zero


@dataclass(frozen=True)
class ParamState:
    """What a rank keeps of one parameter."""

    param: Param
    owners: Holdings
    slots: dict[str, Tensor]  # Its spans of the weight, and of each of the optimizer's tensors that is shaped like it.
    others: dict[str, Any]  # The rest of the optimizer's state.


class TrainingState:
    def __init__(self, layout: Layout, zero: Zero, transport: Transport) -> None:
        self.layout, self._zero, self._transport = layout, zero, transport
        self.masters, self.owned = zero.masters, zero.owned
        self.has_start_weights = False

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.first_settings = optimizer, settings(optimizer)

    def load_weights(self, weights: Weights, from_rank_zero: bool) -> None:
        for name, whole in weights:
            self._load_weight(name, whole, from_rank_zero)
            del whole  # Before the next is made.
        self.has_start_weights = True
        self._zero.publish()

    def _load_weight(self, name: str, whole: Tensor | StoredTensor, from_rank_zero: bool) -> None:
        param, master = self.layout.params[name][1], self.masters[name]
        values = as_held(whole, param, self._zero.device)
        if not from_rank_zero:
            return take(values, master, self.owned[name], param.dim)
        before, dim = on_rank_zero(param.whole, self.layout.world_size), param.dim
        own = master if dist.get_rank() else values.narrow(dim, 0, len(param.whole))
        move(self._transport, own, before, master, self._owners[name], (dim, dim))

    def collect(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Joins tensors that are sharded as the masters are, on rank 0."""
        torch.cuda.empty_cache()  # NCCL connects these peers now, and cannot use what torch has cached.
        joined = {}
        wholes = {name: on_rank_zero(self.layout.params[name][1].whole, self.layout.world_size) for name in tensors}
        # The last stage's first send would otherwise come only when rank 0 has copied all the others to the host.
        pairs = ((each.source, 0) for name in tensors for each in transfers(self._owners[name], wholes[name]))
        exchange(self._transport, *first_sends(pairs, self._zero.device))
        for name, tensor in tensors.items():
            param, after = self.layout.params[name][1], wholes[name]
            target = tensor.new_empty(param.shape_of(*after[dist.get_rank()]))
            move(self._transport, tensor, self._owners[name], target, after, (param.dim, param.dim))
            form = param.unpacked.quantized if param.unpacked and target.numel() else None
            joined[name] = dequantize(target.cpu(), form, torch.float32) if form else target.cpu().float()
        return joined

    def on_all(self, name: str, shard: Tensor, device: torch.device) -> Tensor:
        """Joins a tensor that is sharded as this master is, on every rank."""
        param = self.layout.params[name][1]
        whole, after = shard.new_empty(param.shape, device=device), [(param.whole,)] * self.layout.world_size
        move(self._transport, shard, self._owners[name], whole, after, (param.dim, param.dim))
        return whole

    @cached_property
    def _owners(self) -> dict[str, Holdings]:
        return {name: self.layout.owners(name) for name in self.masters}

    @property
    def shards_key(self) -> str:
        """It is equal for ranks that hold the same shards, in the same places of their optimizers."""
        names = {master: name for name, master in self.masters.items()}
        order = [[names.get(tensor) for tensor in group["params"]] for group in self.optimizer.param_groups]
        by_expert = [
            name for name, (block, param) in self.layout.params.items() if (param.unpacked or param) not in block.params
        ]
        return f"{derive_seed(self.owned, order, *by_expert):x}"

    def kept(self, tensors: Mapping[str, Tensor] | None = None) -> list[ParamState]:
        """Returns the live state, and no copy, of the masters or of other `tensors` that the optimizer updates."""
        found = []
        for name, master in (self.masters if tensors is None else tensors).items():
            kept = ParamState(self.layout.params[name][1], self._owners[name], {WEIGHT: master.detach()}, {})
            found.append(kept)
            for key, value in self.optimizer.state.get(master, {}).items():
                if type(value) is Tensor and value.shape == master.shape and value.is_floating_point():
                    kept.slots[key] = value
                elif value is not None:
                    kept.others[key] = value
        return found

    def to_save(self) -> tuple[list[ParamState], dict[str, int], Tensor | None]:
        """Returns the state by spans. If the optimizer's has none, it adds Index.whole_states and this rank's part."""
        state = self.kept()
        if is_stock(self.optimizer):
            return state, {}, None
        found = gathered((self._outline(state), self.shards_key))
        if found[0][0] is not None and len({outline for outline, _ in found}) == 1:
            return state, {}, None
        writers = {key: rank for rank, (_, key) in enumerate(found)}
        weights = [replace(kept, slots={WEIGHT: kept.slots[WEIGHT]}, others={}) for kept in state]
        packed: list[Tensor] = []  # It stays on this rank.
        writes = writers[self.shards_key] == dist.get_rank()
        on_every_rank(lambda: packed.append(pack(self.optimizer)) if writes else None)
        return weights, writers, packed[0] if packed else None

    def _outline(self, state: list[ParamState]) -> int | None:
        """Returns a digest of all that the index says of the optimizer's state, or None if it cannot say it all."""
        own, masters = self.optimizer.state_dict(), set(self.masters.values())
        others = [value for kept in state for value in kept.others.values()]
        numbers = [value.item() if isinstance(value, Tensor) and not value.ndim else value for value in others]
        if (
            own.keys() != {"state", "param_groups"}
            or any(value for key, value in self.optimizer.state.items() if key not in masters)
            or sum(map(bool, own["state"].values())) != sum(map(bool, self.optimizer.state.values()))
            or any(WEIGHT in each for each in self.optimizer.state.values())
            or not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers)
        ):
            return None
        return derive_seed(numbers, [(list(k.others), [(s, t.dtype) for s, t in k.slots.items()]) for k in state])

    def fill(
        self,
        contents: dict[str, tuple[dict[str, torch.dtype], dict[str, Any]]],
        read: Callable[[str, str, Tensor], None],
    ) -> None:
        """`contents` has each parameter's slots and others. read(name, slot, target) fills this rank's spans of one."""
        optimizer = self.optimizer
        optimizer.state.clear()
        numbering = {t: n for n, t in enumerate(t for group in optimizer.param_groups for t in group["params"])}
        loaded: dict[int, dict[str, Any]] = {}
        for name, master in ((name, master) for name, master in self.masters.items() if name in contents):
            slots, kept = contents[name]
            for slot in slots if master in numbering else [WEIGHT]:
                if slot != WEIGHT and slot not in kept:
                    kept[slot] = torch.empty_like(master, dtype=slots[slot])
                read(name, slot, master if slot == WEIGHT else kept[slot])
            if master in numbering and kept:
                loaded[numbering[master]] = kept
        load(optimizer, {**optimizer.state_dict(), "state": loaded})
        self._zero.publish()


def require_compatible(checkpoint: Path, index: Index, shape: ModelShape, optimizer: str) -> None:
    params = {param.name: list(param.shape) for block in shape.blocks for param in block.params}
    if index.model_fingerprint != shape.fingerprint or index.shapes != params:
        raise InputError(f"{checkpoint} is of another model: ({index.model}) there, and ({shape.summary}) here.")
    if index.optimizer != optimizer:
        raise InputError(f"{checkpoint} holds the state of {index.optimizer}, but the optimizer here is {optimizer}.")


def fill_from(state: TrainingState, checkpoint: Path, index: Index, base: Path | None = None) -> None:
    """Each rank reads only its own spans. `base` is the folder of the frozen weights, if they are stored."""
    places = dict.fromkeys(index.params, (checkpoint, index))
    if base:
        places |= dict.fromkeys((frozen := read_index(base)).params, (base, frozen))
    optimizer = state.optimizer
    if index.whole_states and not all(gathered(state.shards_key in index.whole_states)):
        raise InputError(
            f"{checkpoint}: the state of {index.optimizer} is not shaped like the weights, so it cannot be resharded. "
            "Load it with the optimizer's groups as they were, under a plan that shards the model as the saved one did."
        )

    def read(name: str, slot: str, target: Tensor) -> None:
        take(stored_slot(*places[name], name, slot), target, state.owned[name], state.layout.params[name][1].dim)

    contents = {
        name: (
            {slot: getattr(torch, stored.dtypes.get(slot, "float32")) for slot in stored.slots},
            stored.numbers | {key: torch.tensor(value) for key, value in stored.scalars.items()},
        )
        for name, (_, own) in places.items()
        for stored in [own.params[name]]
    }
    state.fill(contents, read)
    if index.whole_states:
        with safe_open(checkpoint / rank_file(index.whole_states[state.shards_key]), "pt") as tensors:
            load(optimizer, unpack(tensors.get_tensor(PACKED)))
