"""Builds models without their weights, and draws random start weights a layer at a time."""

import copy
import hashlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from trainer.errors import InputError
from trainer.models.draws import SameOnEveryCard
from trainer.models.files.stored import StoredTensor
from trainer.models.kernels import drop_hub_kernels
from trainer.models.parts import part_at, stored_tensors
from trainer.private import hf

Weights = Iterator[tuple[str, torch.Tensor | StoredTensor]]
SMALL_ELEMENTS = 2**20
HUGE_ELEMENTS = 2**28  # No buffer is this large.
CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def weightless_copy(model: nn.Module) -> Any:
    """Returns a copy with its parameters on the meta device, and with no hub kernels. The original is not changed."""
    skeleton = copy.deepcopy(model, {id(tensor): _on_meta(tensor) for tensor in model.parameters()})
    drop_hub_kernels(skeleton)
    return skeleton


def _on_meta(tensor: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad)


class _LargeOnMeta(TorchFunctionMode):
    """A stack of experts can be larger than the host's memory, which then refuses even an empty tensor for it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func in (torch.empty, torch.zeros)
            and (meta := func(*args, **kwargs | {"device": "meta"})).numel() > HUGE_ELEMENTS
        ):
            return meta
        return func(*args, **kwargs)


def build_skeleton(model_class: Any, config: Any, unknown: bool = False) -> Any:
    """Builds the model in fp32, with its matrices on the meta device.

    Buffers and vectors keep the values that its code gives them. So do the small matrices of an `unknown` model, whose
    _init_weights may not set them.
    """

    def without_values(module: nn.Module, name: str, tensor: nn.Parameter) -> Any:
        if tensor.is_meta and tensor.numel() > HUGE_ELEMENTS:
            hf.mark_initialized(tensor)
        if tensor.ndim < 2 or tensor.is_meta or (unknown and tensor.numel() <= SMALL_ELEMENTS):
            return tensor
        hf.mark_initialized(empty := _on_meta(tensor))  # A draw on the meta device runs slowly, in Python.
        return empty

    with register_module_parameter_registration_hook(without_values), _LargeOnMeta(), fork_rng(CPU):
        seed_device(CPU, 0)
        return hf.from_config(model_class, config)


def random_weights(skeleton: Any, layers: str, wanted: Collection[str], seed: int, device: torch.device) -> Weights:
    """Runs the family's own initialisation, a layer at a time. All CPUs get one result, and all GPUs another."""
    layers, units = f"{layers}.", dict[str, list[str]]()
    for name in stored_tensors(skeleton):
        if name in wanted:
            layer = layers + name.removeprefix(layers).partition(".")[0]
            units.setdefault(layer if name.startswith(layers) else name.rpartition(".")[0], []).append(name)
    for path, names in units.items():
        module = skeleton.get_submodule(path)
        unset = {
            id(tensor): nn.Parameter(torch.full_like(tensor, torch.nan, device=device))
            for tensor in module.parameters()
            if tensor.is_meta
        }
        module = copy.deepcopy(module, unset).to(device)
        # A family may draw on the host even when its weights are on a GPU.
        draws = SameOnEveryCard(derive_seed(seed, path)) if device.type == "cuda" else nullcontext()
        with fork_rng(CPU), torch.no_grad(), draws:
            seed_device(CPU, derive_seed(seed, path))
            module.apply(hf.initializer(_owner(skeleton, path)))
        for name in names:
            weight = part_at(module, name.removeprefix(path + "."))
            if weight.detach().sum().isnan():
                raise InputError(
                    f"{type(skeleton).__name__}._init_weights does not set {name}. Start from stored weights."
                )
            yield name, weight
        del unset, module, weight


def _owner(skeleton: Any, path: str) -> Any:
    """Returns the model whose _init_weights applies to a module. Encoders and text models have their own."""
    parts = path.split(".")
    around = (skeleton.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    inner = next(module for module in around if isinstance(module, PreTrainedModel))
    return skeleton if type(inner.config) is type(skeleton.config) else inner


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds this device's generator, and no other: torch.manual_seed would seed every GPU's."""
    generator(device).manual_seed(seed)


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
