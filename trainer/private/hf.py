"""The private parts of transformers that the trainer uses."""

from collections.abc import Collection
from typing import Any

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
