"""The private parts of TRL and accelerate that the trainer uses. It imports neither."""

import inspect
from collections.abc import Callable
from typing import Any


def fused_head(model: Any) -> dict[str, Any] | None:
    """Returns the arguments that TRL gave add_fused_lm_head() for this model, if it did."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if function and function.__code__.co_name == "_fused_forward":
        return dict(inspect.getclosurevars(function).nonlocals)
    return None


def add_metric(trainer: Any, name: str, value: float) -> None:
    trainer._metrics["train"][name].append(value)


def prompt_ids(trainer: Any, prompts: list[Any]) -> list[list[int]]:
    return trainer._tokenize_prompts(prompts)[0]


def set_gatherer(vllm_generation: Any, gathered: Callable[..., Any]) -> None:
    """TRL reads each weight for vLLM inside this context, which it has for DeepSpeed's shards."""
    vllm_generation._dist.gather_params = gathered


def mark_prepared(optimizer: Any) -> None:
    """accelerate then leaves it as it is."""
    optimizer._is_accelerate_prepared = True
