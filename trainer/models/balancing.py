"""Decides whether a router's auxiliary loss is on. `trainer/blocks/experts.py` computes it."""

import copy
import re
from contextlib import suppress
from typing import Any

from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.models.configs import on_meta
from trainer.models.describe import describe
from trainer.models.parts import text_config

COEFFICIENTS = "router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha"  # The last is in DeepSeek's configs.
ROUTING = re.compile(r"router|experts")  # In a parameter's name. It also finds the experts of layers that stay whole.


def with_balancing(model_class: Any, config: Any, shape: ModelShape) -> ModelShape:
    """Returns the shape of a model that starts from random weights, whose experts would collapse with no balancing.

    Published configs leave output_router_logits off, for inference. It stays off in `config`, which is saved with the
    result. A model with no table must pass the proof with the auxiliary loss too.
    """
    if shape.balanced_experts or not (shape.routed and getattr(text_config(config), "router_aux_loss_coef", None)):
        return shape
    config = copy.deepcopy(config)
    text_config(config).output_router_logits = True
    with suppress(InputError):
        if (balanced := describe(on_meta(model_class, config))).table == shape.table:
            return balanced
    return shape


def unbalanced_refusal(config: Any, shape: ModelShape) -> str | None:
    """Returns why this model may not start from random weights, if its config asks for a loss that it would not get."""
    if shape.balanced_experts or not (_trains_experts(shape) and (name := _coefficient_name(config))):
        return None
    return (
        f"The config's {name} asks for an auxiliary loss to balance the experts, but the trainer cannot compute one "
        f"for {shape.family}. From random weights, a few experts may then take all tokens. "
        f"Set {name} to 0.0 to train without it, or start from pretrained weights."
    )


def balancing_words(config: Any, shape: ModelShape, bias_rate: float | None = None) -> str | None:
    """Returns a sentence on how the experts are balanced, for a model whose experts train."""
    if not _trains_experts(shape):
        return None
    by_bias = f"Each step moves the experts' routing bias by {bias_rate or 0:g}, to balance them." if bias_rate else ""
    if shape.balanced_experts and (coefficient := text_config(config).router_aux_loss_coef):
        by_loss = f"The training loss includes {coefficient:g} × the auxiliary loss that balances the experts."
        return f"{by_loss} {by_bias}".strip()
    if by_bias:
        return by_bias
    if any("e_score_correction_bias" in param.name for block in shape.blocks for param in block.params):
        moved = " --router-bias-rate moves it." * can_move_bias(shape)
        return f"The experts are not balanced: as in transformers, their routing bias stays as it is.{moved}"
    if name := _coefficient_name(config):
        return f"The experts are not balanced: as in transformers, {name} alone does not turn an auxiliary loss on."
    return "The experts are not balanced: the config has no auxiliary loss."


def can_move_bias(shape: ModelShape) -> bool:
    """An adapter has no place for a routing bias."""
    return not shape.adapters and any(block.routing_bias for block in shape.blocks)


def require_movable_bias(shape: ModelShape, name: str) -> None:
    if not can_move_bias(shape):
        cause = "under LoRA it is frozen" if shape.adapters else f"the trainer knows of none in {shape.family}"
        raise InputError(f"{name} moves the experts' routing bias, but {cause}. Leave that out.")


def _trains_experts(shape: ModelShape) -> bool:
    params = (param for block in shape.blocks for param in block.params)
    return any(param.trainable and not param.is_adapter and ROUTING.search(param.name) for param in params)


def _coefficient_name(config: Any) -> str | None:
    return next((name for name in COEFFICIENTS if getattr(text_config(config), name, None)), None)
