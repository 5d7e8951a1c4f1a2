"""What an engine starts from: a weightless skeleton to shard, and the weights that fill the shards."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from trainer.engine.isolation import rebind_patches
from trainer.errors import InputError
from trainer.models.describe import describe, require_stock_ends
from trainer.models.lora.from_peft import from_peft
from trainer.models.lora.peft_form import model_keys
from trainer.models.lora.quantized import asked_formats, with_formats
from trainer.models.parts import stored_tensors
from trainer.models.source import ModelSource
from trainer.models.weights import Weights, weightless_copy
from trainer.tables import Family

# For each key of the model's state_dict, this has the name of the tensor that the engine keeps, or else its value.
Entries = dict[str, str | Tensor]


class ModelObject:
    """A model that the caller has built, which may have peft's wrappers. It is left unchanged."""

    def __init__(self, given: Any, table: Family | None = None, quantize: str | None = None) -> None:
        if getattr(given, "is_quantized", False):
            raise InputError(
                "The model object was loaded quantized. Pass its name or its folder in its place, with `lora` in the "
                'plan, or load it unquantized and give the plan "quantize": "nf4".'
            )
        self.given, self.model = given, from_peft(given)
        shape, self.config = describe(self.model, table), self.model.config
        self.shape = with_formats(shape, asked_formats(self.model, shape, quantize))
        require_stock_ends(self.model)


def start_of(source: ModelSource | ModelObject, seed: int, device: torch.device) -> tuple[Any, Weights, Entries]:
    names = {param.name for block in source.shape.blocks for param in block.params}
    if isinstance(source, ModelObject):
        skeleton, tensors = weightless_copy(source.model), stored_tensors(source.model)
        rebind_patches(skeleton, source.given)
        own = ((name, tensor) for name, tensor in tensors.items() if name in names)
        return skeleton, own, _entries(source.given, source.model, names)
    skeleton, weights = source.start(seed, device)
    entries = _entries(skeleton, skeleton, names | {param.name for param in source.shape.encoders})
    if source.lora:
        entries = {theirs: entries[key] for key, theirs in model_keys(entries, source.shape).items()}
    return skeleton, weights, entries


def _entries(shown: Any, trained: Any, kept: Collection[str]) -> Entries:
    names = {getattr(each, "original", each): name for name, each in stored_tensors(trained).items() if name in kept}
    return {key: names.get(value) or value.detach() for key, value in shown.state_dict(keep_vars=True).items()}
