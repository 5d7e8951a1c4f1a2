"""Finds the parts of a stock model, which may be on the meta device."""

import re
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def part_at(module: nn.Module, path: str | None) -> Any:
    """Returns the module or the tensor at a dotted path, or None if there is none."""
    with suppress(AttributeError):
        return None if path is None else attrgetter(path.removesuffix("?"))(module) if path else module
    return None


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def text_path(model: Any) -> str:
    """Returns the path to a multimodal model's text model, and an empty path for any other model."""
    if text_config(model.config) is model.config:
        return ""
    embedding = model.get_input_embeddings()
    owners = (path for path, module in model.named_modules() if isinstance(module, PreTrainedModel))
    return max((path for path in owners if embedding in set(model.get_submodule(path).modules())), key=len)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and the stored floating-point buffers. A tied tensor appears under its first name."""
    saved = model.state_dict(keep_vars=True)
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in saved)
    return dict(model.named_parameters()) | {n: buffer for n, buffer in buffers if buffer.is_floating_point()}


def encoder_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the tensors of a multimodal model's encoders: all that are outside its text model and its head."""
    if not (path := text_path(model)):
        return {}
    text = {*stored_tensors(model.get_submodule(path)).values(), *model.get_output_embeddings().parameters()}
    return {name: tensor for name, tensor in stored_tensors(model).items() if tensor not in text}


def stand_in(tensor: Tensor, device: torch.device) -> nn.Parameter:
    """Returns zeros that take no memory, for a weight that the stock code may read though its result is not used."""
    return nn.Parameter(torch.zeros((), device=device).expand(tensor.shape), requires_grad=False)


def output_of(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def as_result(output: Tensor, returns: int) -> Any:
    return (output, *[None] * (returns - 1)) if returns else output


def base_of(model: Any) -> Any:
    """Returns the model inside peft's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
