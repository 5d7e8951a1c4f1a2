"""An engine for a script's own model object, and the way between its shards and that object's parameters."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.blocks.figures import ScoreForm
from trainer.checks.own_code import check_own_code
from trainer.comm.move import take
from trainer.comm.world import Precision
from trainer.engine.engine import Engine
from trainer.engine.isolation import is_users
from trainer.engine.start import ModelObject
from trainer.errors import InputError, RunError
from trainer.models.lora.peft_form import as_in_peft, by_expert
from trainer.models.parts import base_of, part_at, stored_tensors, text_config
from trainer.models.weights import CPU
from trainer.plan import Plan, Quantize
from trainer.private.pytorch import tree_flatten
from trainer.private.trl import fused_head

REFERENCE = "ref"  # TRL keeps an adapter's start under this name, unless that start changes nothing.
# What takes the place of a trained tensor while peft's adapters are off.
SWITCHED_OFF = {"modules_to_save.default": "original_module", "trainable_tokens_delta": "trainable_tokens_original"}


def as_source(model: Any, quantize: Quantize | None = None, balance: float | None = None) -> ModelObject:
    """Leaves out what TRL has added to the model. `balance` is TRL's weight for the routers' auxiliary loss."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    if fused_head(base := base_of(twin)) is not None:
        del base.forward
    elif is_users(base.forward) and ("forward" in vars(base) or type(base).__module__.startswith("transformers.")):
        raise InputError("with_plan cannot honour a patch of the model's own forward. Make the loss in compute_loss.")
    if REFERENCE in getattr(twin, "peft_config", ()):
        twin.delete_adapter(REFERENCE)
    routes = hasattr(config := text_config(base.config), "output_router_logits")
    if routes and balance is not None:
        config.output_router_logits, config.router_aux_loss_coef = bool(balance), balance
    source = ModelObject(twin, quantize=quantize)
    if routes and balance and not source.shape.balanced_experts:
        raise InputError("with_plan cannot honour router_aux_loss_coef for this model's routers. Set it to 0.")
    source.given = model  # A user's patches refer to its modules.
    return source


class _Guard(TorchFunctionMode):
    def __init__(self, is_hollow: Callable[[nn.Parameter], bool], refuse: Callable[[], None]) -> None:
        super().__init__()
        self._is_hollow, self._refuse = is_hollow, refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A shape, a count or a dtype says nothing of the values."""
        result, given = func(*args, **kwargs or {}), tree_flatten((args, kwargs))[0]
        plain = isinstance(result, torch.Size | int | torch.dtype | torch.device | None)
        if not plain and any(self._is_hollow(each) for each in given if isinstance(each, nn.Parameter)):
            self._refuse()
        return result


class ShardedObject:
    """While the shards train, the object's trained parameters are hollow: they take no memory, and read as NaN."""

    def __init__(
        self, model: Any, plan: Plan, precision: Precision, seed: int, clipping: float | None, balance: float | None
    ) -> None:
        self.model, self.base = model.to(CPU), base_of(model)
        source, head = as_source(model, plan.quantize, balance), fused_head(self.base) or {}
        scoring = ScoreForm(head.get("temperature", 1.0), len(head.get("outputs", ())) > 1)
        self.engine = Engine(
            source, plan, None, clipping, precision=precision, seed=seed, check=check_own_code, scoring=scoring
        )
        tensors: dict[str, Any] = stored_tensors(source.model)
        self.originals: dict[str, nn.Parameter] = {
            name: getattr(tensors[name], "original", tensors[name]) for name in self.engine.trained
        }
        self.names = {original: name for name, original in self.originals.items()}
        self.is_whole = True  # It is the same on every rank.
        self._hollow: set[str] = set()
        self._guard = self.base.register_state_dict_pre_hook(lambda *_: self.require_whole())

    def require_whole(self) -> None:
        if self._hollow:
            raise RunError(
                "The model's trained weights are in the plan's shards. Call trainer.gather_weights() on every rank "
                "before you use the model itself."
            )

    def unreadable(self) -> AbstractContextManager[object]:
        """Inside it, any use of a hollow parameter's values raises, where it would give NaN."""
        return _Guard(lambda tensor: self.names.get(tensor) in self._hollow, self.require_whole)

    def whole(self, name: str, shard: Tensor, device: torch.device) -> Tensor:
        """Joins a tensor that is sharded as this master is, in the layout of the object's parameter."""
        values = self.engine.state.on_all(name, shard, device)
        return values if values.shape == self.originals[name].shape else as_in_peft(name, values)

    def fill(self, name: str, whole: Tensor, shard: Tensor) -> None:
        """Undoes whole()."""
        param = self.engine.layout.params[name][1]
        values = whole if whole.shape == param.shape else by_expert(name, whole, param.shape[0])
        take(values, shard, self.engine.state.owned[name], param.dim)

    def _fetch(self, name: str, device: torch.device, keep: bool = True) -> None:
        values, original = self.whole(name, self.engine.trained[name], self.engine.device), self.originals[name]
        if keep:
            original.data = values.to(device, original.dtype)
            self._hollow.discard(name)

    def _empty(self, name: str) -> None:
        original = self.originals[name]
        original.data = torch.full((), torch.nan, dtype=original.dtype).expand(original.shape)
        self._hollow.add(name)

    def hollow(self) -> None:
        for name in self.originals.keys() - self._hollow:
            self._empty(name)
        self.is_whole = False

    def gather(self, device: torch.device = CPU) -> None:
        for name in () if self.is_whole else self.originals:
            self._fetch(name, device)
        self.is_whole = True
        self.model.to(device)

    @contextmanager
    def gathered_where(self, keep: bool) -> Iterator[None]:
        """Every rank enters it, and the object is whole on those that `keep`."""
        for name in () if self.is_whole else self.originals:
            self._fetch(name, CPU, keep)
        try:
            yield
        finally:
            if not self.is_whole:
                self.hollow()

    @contextmanager
    def gathered_params(self, params: Iterable[nn.Parameter]) -> Iterator[None]:
        """Has these parameters alone on the device, with their values of now."""
        before = [(param, None if self.names.get(param) in self._hollow else param.data) for param in params]
        for param, data in before:
            if data is None:
                self._fetch(self.names[param], self.engine.device)
            else:
                param.data = data.to(self.engine.device)
        try:
            yield
        finally:
            for param, data in before:
                if data is None:
                    self._empty(self.names[param])
                else:
                    param.data = data

    @cached_property
    def _adapter(self) -> Any:
        return next((each for each in self.base.modules() if hasattr(each, "lora_A")), None)

    @property
    def shows_reference(self) -> bool:
        """Says whether TRL has switched the adapters off, or to those that it started from."""
        return bool(self._adapter and (self._adapter.disable_adapters or REFERENCE in self._adapter.active_adapters))

    @cached_property
    def _reference(self) -> dict[str, Tensor]:
        found, renamed = {}, {".default": f".{REFERENCE}"} if REFERENCE in self.model.peft_config else SWITCHED_OFF
        for key, original in self.model.named_parameters():
            other = next((key.replace(*pair) for pair in renamed.items() if pair[0] in key), None)
            if (name := self.names.get(original)) and (other or "lora_B" in key):
                found[name] = torch.zeros_like(self.engine.trained[name])
                if other:
                    self.fill(name, part_at(self.model, other), found[name])
        return found

    @torch.no_grad()
    def _swap_reference(self) -> None:
        for name, other in self._reference.items():
            kept = (master := self.engine.trained[name]).clone()
            master.copy_(other)
            other.copy_(kept)
        self.engine.model.zero.publish()

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Gives the adapters the values with which the model is its own reference."""
        self._swap_reference()
        try:
            yield
        finally:
            self._swap_reference()

    def close(self) -> None:
        """Leaves the trained weights in the object, on the host of every rank."""
        self.gather()
        self._guard.remove()
        self.engine.close()
