"""A model as a job knows it: its config, its shape, its adapters, and where its start weights come from."""

import copy
import importlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.models.configs import on_meta, open_pretrained
from trainer.models.describe import describe
from trainer.models.files.stored import (
    StoredTensor,
)
from trainer.models.files.unplaced import Unplaced
from trainer.models.lora.projections import add_adapters, completed, new_adapters
from trainer.models.lora.quantized import NEEDS_LORA, announced_formats, asked_formats, with_formats
from trainer.models.lora.start_adapter import StartAdapter
from trainer.models.lora.token_rows import add_token_rows, weight_name
from trainer.models.parts import stored_tensors, text_config
from trainer.models.tiers import importable_module
from trainer.models.vocabulary import GrownTensor, with_rows
from trainer.models.weights import CPU, Weights, build_skeleton, random_weights
from trainer.plan import Lora, Quantize


@dataclass(frozen=True)
class ModelSource:
    name: str  # Plans record it. A path is absolute, so the plan works from any folder.
    model_class: Any
    config: Any
    shape: ModelShape
    folder: Path | None  # Where the weights are. None means random weights.
    trusted: bool  # Whether code that comes with the model may run.
    generation: Any  # The generation settings that follow from the config.
    quantization: Any = None  # The quantization_config of the stored weights. `config` has none.
    stored: dict[str, StoredTensor] | None = None  # Where each parameter is, if it can be read by slices.
    lora: Lora | None = None  # Its defaults are filled in.
    token_ids: tuple[int, ...] = ()  # Under LoRA, the tokens whose rows of the embedding and the head train too.
    revision: str | None = None  # The commit of a model of the Hub.
    unplaced: Unplaced = field(default_factory=dict)  # Stored tensors that the model does not use.
    quantize: Quantize | None = None  # It is set if the job asks for it, and not if the weights come quantized.
    lora_dropout: float = 0.0
    adapter: StartAdapter | None = None  # The adapters start from its values.
    ungrown: "ModelSource | None" = None  # If the vocabulary has grown, this is the model as it is stored.

    def with_lora(self, lora: Lora | None, quantize: Quantize | None = None) -> "ModelSource":
        """The frozen matrices stay quantized if they come so. Otherwise they are held as `quantize` says."""
        if lora is None:
            if quantize:
                raise InputError(f"{NEEDS_LORA} Add --lora-rank, or leave out --quantize.")
            return self
        skeleton = on_meta(self.model_class, self.config)
        lora = completed(lora, skeleton, self.shape)
        add_adapters(skeleton, self.shape, lora)
        shape = describe(skeleton, self.shape.table)
        packed = {name: each.param.quantized for name, each in (self.stored or {}).items() if each.param.quantized}
        formats = packed if self.stored else announced_formats(skeleton, shape, self.quantization)
        shape = with_formats(shape, formats or asked_formats(skeleton, shape, quantize))
        if quantize and shape.quantized_as != quantize:
            raise InputError(f"{self.name}: comes in {shape.quantized_as}, and stays so. Leave out --quantize.")
        return replace(self, lora=lora, quantize=quantize, token_ids=(), shape=shape)

    def with_token_rows(self, token_ids: tuple[int, ...]) -> "ModelSource":
        if token_ids == self.token_ids:
            return self
        adapted = replace(self, token_ids=token_ids)
        formats = {param.name: param.quantized for param in self.shape.quantized if param.quantized}
        return replace(adapted, shape=with_formats(describe(adapted.skeleton(), self.shape.table), formats))

    def with_vocabulary(self, rows: int) -> "ModelSource":
        if rows <= self.shape.vocabulary:
            return self
        text_config(config := copy.deepcopy(self.config)).vocab_size = rows
        grown = replace(self, config=config, shape=with_rows(self.shape, rows), ungrown=self.ungrown or self)
        built = stored_tensors(grown.skeleton())
        if self.shape.unpadded or any(built[p.name].shape != p.shape for b in grown.shape.blocks for p in b.params):
            raise InputError(
                f"The tokenizer has {rows:,} tokens and {self.name} has {self.shape.vocabulary:,}, but the trainer "
                "cannot grow this model's embedding. Call resize_token_embeddings() on it, and save it."
            )
        return grown

    def with_adapter(self, adapter: StartAdapter) -> "ModelSource":
        source = self.with_vocabulary(max(adapter.token_ids, default=0) + 1).with_token_rows(adapter.token_ids)
        adapter.require_fit(source.shape, self.name)
        return replace(source, adapter=adapter)

    @property
    def job_fields(self) -> dict[str, Any]:
        """These are the keys by which a plan or a profile says what trains."""
        return {"model": self.name, "lora": self.lora, "quantize": self.quantize}

    @property
    def label(self) -> str:
        path = Path(self.name)
        return path.name if self.folder else path.stem

    @property
    def module(self) -> str:
        """Workers import this module, which defines the model, ahead of time."""
        return importable_module(self.model_class, self.config)

    @property
    def text_config(self) -> Any:
        return text_config(self.config)

    @property
    def paths(self) -> list[Path]:
        """A worker must be able to read these: the model's code, and its weights."""
        weights = filter(None, [self.folder, self.adapter.file if self.adapter else None])
        return [Path(importlib.import_module(self.module).__file__ or ""), *weights]

    @property
    def longest(self) -> int | None:
        """This is the longest sequence that the model is made for, if its config says."""
        length = getattr(self.text_config, "max_position_embeddings", None)
        return length if length and length > 0 else None

    def check_length(self, seq_len: int, origin: str) -> None:
        self.shape.require_length(seq_len, origin)
        if seq_len > (made_for := self.longest or seq_len):
            warnings.warn(
                f"{origin}: has sequences of {seq_len} tokens, but the model is made for {made_for}.", stacklevel=2
            )

    def skeleton(self, layers: int | None = None) -> Any:
        """Builds the model without its weights. With `layers`, it may build only the first so many."""
        config, shape = self.config, self.shape
        if layers and shape.pipelines and not (shape.table.found or shape.table.layer_embedding or shape.encoders):
            config = copy.deepcopy(config)
            config.num_hidden_layers = layers
        skeleton = build_skeleton(self.model_class, config)
        if self.lora:
            add_adapters(skeleton, shape, self.lora, self.lora_dropout)
            if self.token_ids:
                add_token_rows(skeleton, self.token_ids)
        return skeleton

    def start(self, seed: int, device: torch.device, shape: ModelShape | None = None) -> tuple[Any, Weights]:
        """Returns a skeleton, and the start weights of the parameters in `shape`."""
        skeleton, shape = self.skeleton(), shape or self.shape
        names = [param.name for block in shape.blocks for param in block.params if not param.is_adapter]
        weights = chain(_with_rows(self.weights(names, seed, device, skeleton), shape), new_adapters(shape, seed))
        return skeleton, self.adapter.over(weights, self.shape) if self.adapter else weights

    def encoder_weights(self, seed: int) -> dict[str, torch.Tensor]:
        if not (names := [param.name for param in self.shape.encoders]):
            return {}
        weights = self.weights(names, seed)
        return {name: each.read() if isinstance(each, StoredTensor) else each.detach() for name, each in weights}

    def weights(self, names: Sequence[str], seed: int = 0, device: torch.device = CPU, skeleton: Any = None) -> Weights:
        """Returns these start weights. `skeleton` gets the stored buffers that are not among `names`."""
        if self.folder is None:
            # This needs a second skeleton, since the first is sharded before these are drawn.
            unknown = bool(self.shape.table.found) or skeleton is None
            fresh = build_skeleton(self.model_class, self.config, unknown)
            return random_weights(fresh, self.shape.table.layers, set(names), seed, device)
        if self.ungrown:
            ends = (self.shape.blocks[0], self.shape.blocks[-1])
            grown, known = (
                {p.name: p for block in ends for p in block.params if p.segments},
                self.ungrown.shape.vocabulary,
            )
            return (
                (name, GrownTensor(grown[name], (), weight, known) if name in grown else weight)
                for name, weight in self.ungrown.weights(names, seed, device, skeleton)
            )
        if self.stored:
            return ((name, self.stored[name]) for name in names)
        stored, _ = open_pretrained(self.folder, self.model_class, self.config, self.quantization)
        for name in loose_buffers(skeleton, self.shape) if skeleton else ():
            skeleton.get_buffer(name).copy_(stored.get_buffer(name))
        tensors = stored_tensors(stored)
        return ((name, tensors[name].float()) for name in names)


def _with_rows(weights: Weights, shape: ModelShape) -> Weights:
    """Yields the weights. Each matrix with trainable token rows is followed by its values for those rows."""
    rows = {weight_name(param.name): param for param in shape.adapters if param.token_ids}
    for name, weight in weights:
        yield name, weight
        if param := rows.get(name):
            yield param.name, torch.cat([weight.narrow(0, token, 1).detach() for token in param.token_ids])
        del weight  # Before the next is made.


def loose_buffers(skeleton: Any, shape: ModelShape) -> set[str]:
    """Returns the buffers that the weight files have and checkpoints lack: integers, and a registered family's."""
    known = {param.name for params in (shape.encoders, *(block.params for block in shape.blocks)) for param in params}
    return (dict(skeleton.named_buffers()).keys() & skeleton.state_dict().keys()) - known
