"""Gives our tensors the keys and the layouts that peft has for them."""

from collections import Counter
from collections.abc import Collection

from torch import Tensor

from trainer.layout.shape import ModelShape
from trainer.models.lora.experts import OUTPUT, SUFFIX
from trainer.models.lora.token_rows import ROWS

PREFIX, WRAPPED, FACTORS = "base_model.model.", ".base_layer", ("lora_A", "lora_B")
ADAPTER_WEIGHTS, TOKEN_ROWS = "adapter_model.safetensors", "token_adapter.trainable_tokens_delta"


def stored_key(name: str, adapters: Collection[str]) -> str:
    """Returns the key of one of the `adapters` in peft's file. Each matrix of the experts wraps those before it."""
    path, _, last = name.rpartition(".")
    if last == ROWS:
        return f"{PREFIX}{path}.{TOKEN_ROWS}"
    if path.endswith(SUFFIX):
        experts = path.rpartition(".")[0]
        outer = f"{experts}.{OUTPUT}{SUFFIX}.{last}"
        path = experts + WRAPPED * (outer != name and outer in adapters)
    return f"{PREFIX}{path}.{last}.weight"


def model_keys(keys: Collection[str], shape: ModelShape) -> dict[str, str]:
    """Returns the key that get_peft_model(model) has for each key of our state_dict."""
    adapters = {param.name for param in shape.adapters}
    wrapped = [name.removesuffix(".lora_A") for name in adapters if name.endswith(".lora_A")]
    depths = Counter(path.rpartition(".")[0] if path.endswith(SUFFIX) else path for path in wrapped)

    def key(name: str) -> str:
        module, _, last = name.rpartition(".")
        if last in FACTORS:
            return stored_key(name, adapters).removesuffix("weight") + "default.weight"
        return f"{PREFIX}{module}{WRAPPED * depths[module]}.{last}" if depths[module] else PREFIX + name

    return {name: key(name) for name in keys}


def as_in_peft(name: str, values: Tensor) -> Tensor:
    """peft has the experts' A one below another, and their B side by side with the columns interleaved."""
    if values.ndim < 3 or not name.endswith(FACTORS):
        return values
    return (values.flatten(0, 1) if name.endswith("lora_A") else values.permute(1, 2, 0).flatten(1)).contiguous()


def by_expert(name: str, values: Tensor, experts: int) -> Tensor:
    """Undoes as_in_peft()."""
    if name.endswith("lora_A"):
        return values.unflatten(0, (experts, -1))
    return values.unflatten(1, (-1, experts)).permute(2, 0, 1)
