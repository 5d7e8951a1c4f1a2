"""Puts the shards into the stock trainer's optimizer, whose state is still saved as the stock trainer saves it."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from transformers.trainer import OPTIMIZER_NAME

from trainer.checkpoint.format import WEIGHT
from trainer.checkpoint.optimizer import is_stock, load
from trainer.checks.optimizers import CheckedOptimizer
from trainer.comm.world import gathered, on_every_rank
from trainer.engine.engine import StepResult
from trainer.errors import InputError
from trainer.inside.sharded import ShardedObject
from trainer.private.trl import mark_prepared

MASTER = "fp32_master"  # A parameter of a lower precision has this in its state, which torch's optimizers pass over.


class ShardedOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: torch.optim.Optimizer, sharded: ShardedObject) -> None:
        own = set(sharded.model.parameters())
        if any(param not in own for group in optimizer.param_groups for param in group["params"]):
            raise InputError("with_plan cannot honour an optimizer that has parameters from outside the model.")
        super().__init__(optimizer, device_placement=False)
        mark_prepared(self)
        self._sharded, self._engine, begun = sharded, sharded.engine, optimizer.state_dict()
        self._params = [group["params"] for group in optimizer.param_groups]
        numbered = enumerate(param for group in self._params for param in group)
        self._numbers = {sharded.names[param]: number for number, param in numbered if param in sharded.names}
        self.result: StepResult
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group["params"] = [self._engine.trained[sharded.names[p]] for p in group["params"] if p in sharded.names]
        try:
            self._checked = CheckedOptimizer(optimizer, self._engine)
        except InputError:
            self.release()
            raise
        if begun["state"]:
            self._fill(begun["state"])

    def step(self, closure: Any = None) -> None:
        self._sharded.hollow()
        self._engine.apply(self.result)
        self._checked.require_no_drift()

    def release(self) -> torch.optim.Optimizer:
        """Returns the stock optimizer, with the object's parameters and no state."""
        self.optimizer.state.clear()
        for group, params in zip(self.optimizer.param_groups, self._params, strict=True):
            group["params"] = params
        self.__dict__.pop("_checked", None)
        optimizer: torch.optim.Optimizer = self.optimizer
        return optimizer

    @property
    def _own_file(self) -> str:
        """State that is not shaped like the weights is saved as it is, once for the ranks that have the same shards."""
        return f"optimizer-{self._engine.state.shards_key}.pt"

    def save(self, folder: Path, writes: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if is_stock(self.optimizer):
            state, numbers = self._whole_state(writes), iter(range(sum(map(len, self._params))))
            pairs = zip(self.param_groups, self._params, strict=True)
            groups = [group | {"params": [next(numbers) for _ in params]} for group, params in pairs]
            if writes:
                torch.save({"state": state, "param_groups": groups}, folder / OPTIMIZER_NAME)
        elif gathered(self._own_file).index(self._own_file) == dist.get_rank():
            masters = {
                name: self._engine.trained[name].detach().clone() for name in self._numbers if self._rounds(name)
            }
            torch.save(self.state_dict() | {MASTER: masters}, folder / self._own_file)
        dist.barrier()

    def _rounds(self, name: str) -> bool:
        return self._sharded.originals[name].dtype != torch.float32

    def _whole_state(self, keep: bool) -> dict[int, dict[str, Any]]:
        state: dict[int, dict[str, Any]] = {}
        for kept in self._engine.state.kept({name: self._engine.trained[name] for name in self._numbers}):
            name = kept.param.name
            own = state[self._numbers[name]] = dict(kept.others)
            for slot in sorted(kept.slots.keys() - ({WEIGHT}, set())[self._rounds(name)]):
                whole = self._sharded.whole(name, kept.slots[slot], self._engine.device)
                own |= {MASTER if slot == WEIGHT else slot: whole.cpu()} if keep else {}
        return state

    def load(self, folder: Path) -> None:
        path = folder / (OPTIMIZER_NAME if is_stock(self.optimizer) else self._own_file)
        on_every_rank(lambda: None if path.exists() else self._refuse(path))
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if is_stock(self.optimizer):
            if [len(group["params"]) for group in stored["param_groups"]] != list(map(len, self._params)):
                raise InputError(f"{path} is of an optimizer with other parameters than this one has.")
            self._fill(stored["state"])
        else:
            for name, master in stored.pop(MASTER).items():
                self._engine.trained[name].detach().copy_(master)
            self._engine.model.zero.publish()
            load(self.optimizer, stored)
        for group, settings in zip(self.param_groups, stored["param_groups"], strict=True):
            group.update(settings | {"params": group["params"]})

    def _refuse(self, path: Path) -> None:
        raise InputError(
            f"{path} is missing. The state of {type(self.optimizer).__name__} needs the optimizer that saved it and, "
            "unless that is one of torch's own, a plan that shards the model as the saved one did."
        )

    def _fill(self, state: dict[int, dict[str, Any]]) -> None:
        def read(name: str, slot: str, shard: Tensor) -> None:
            self._sharded.fill(name, state[self._numbers[name]][MASTER if slot == WEIGHT else slot], shard)

        contents = {}
        for name, number in self._numbers.items():
            own, shape = state.get(number, {}), self._sharded.originals[name].shape
            slots = {key for key, value in own.items() if isinstance(value, Tensor) and value.shape == shape}
            others = {key: value for key, value in own.items() if key not in slots}
            contents[name] = {WEIGHT if slot == MASTER else slot: torch.float32 for slot in slots}, others
        self._engine.state.fill(contents, read)
