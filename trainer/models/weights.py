"""Start weights, one whole tensor at a time, beside a weightless copy of the model that is to be cut."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from trainer.layout.shape import ModelShape

Weights = Iterator[tuple[str, torch.Tensor]]


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def weightless_copy(model: nn.Module) -> Any:
    """A copy with the same buffers and settings, and parameters on the meta device. The original is not changed."""
    stand_ins: dict[int, Any] = {
        id(tensor): nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad)
        for tensor in model.parameters()
    }
    return copy.deepcopy(model, stand_ins)


def fill_buffers(skeleton: Any) -> None:
    """Computes what a model built on the meta device lacks besides weights, such as its rotary frequencies."""
    for module in skeleton.modules():
        if list(module.buffers(recurse=False)):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            skeleton._init_weights(module)


def random_weights(skeleton: Any, shape: ModelShape, seed: int, device: torch.device) -> Weights:
    """The family's own initialisation, a layer at a time. It depends on the seed and the kind of device alone."""
    layers = shape.table.layers + "."
    wanted = {param.name for block in shape.blocks for param in block.params}
    units: dict[str, list[str]] = {}
    for name, _ in skeleton.named_parameters():
        if name in wanted:
            layer = layers + name.removeprefix(layers).partition(".")[0]
            units.setdefault(layer if name.startswith(layers) else name.rpartition(".")[0], []).append(name)
    for path, names in units.items():
        module = copy.deepcopy(skeleton.get_submodule(path)).to_empty(device=device)
        with fork_rng(device), torch.no_grad():
            seed_device(device, derive_seed(seed, path))
            module.apply(skeleton._init_weights)
        for name in names:
            yield name, module.get_parameter(name.removeprefix(path + "."))


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds this device's generator, and no other: torch.manual_seed would seed every GPU's."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
