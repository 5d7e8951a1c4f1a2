"""The private parts of transformers that the trainer uses."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import PreTrainedConfig

GATE = "_apply_gate"  # This method of a module of experts turns their first product into the input of their last.


def attention_kernel(config: Any) -> Any:
    return config._attn_implementation


def set_attention_kernel(config: Any, name: str) -> None:
    """Unlike a model's set_attn_implementation(), this serves a single module's config, and validates nothing."""
    config._attn_implementation = name


def set_experts_kernel(config: Any, name: str) -> None:
    config._experts_implementation = name


def fp32_patterns(model_class: Any) -> Collection[str]:
    """Returns the patterns of the tensors that stay in fp32 at any dtype, such as a routing bias."""
    return model_class._keep_in_fp32_modules_strict or ()


def experts_kernel(config: Any) -> Any:
    return config._experts_implementation


def with_special_floats(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns the tags by which config.json holds infinities and NaN back into floats."""
    return PreTrainedConfig._decode_special_floats(fields)


def from_config(model_class: Any, config: Any) -> Any:
    """Builds the model in fp32. It gets a copy of the config, since it changes that."""
    return model_class._from_config(copy.deepcopy(config), dtype=torch.float32)


def initializer(model: Any) -> Callable[[torch.nn.Module], None]:
    return model._init_weights


def mark_initialized(tensor: Any) -> None:
    """transformers' initializers then pass over it."""
    tensor._is_hf_initialized = True


def ignored_on_load(module: Any) -> Collection[str]:
    """Returns the patterns of the stored tensors that transformers drops in silence."""
    return getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()


def has_own_loss(model: Any) -> bool:
    return hasattr(model, "_loss_function")


def loaded_hub_layers() -> Collection[Any]:
    """Returns each layer that the `kernels` package has loaded in this process."""
    repository = getattr(sys.modules.get("kernels"), "LayerRepository", None)
    return getattr(inspect.getmodule(repository), "_CACHED_LAYER", {}).values()
