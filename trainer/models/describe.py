"""Reads a model's shape from its built modules. Config fields can disagree with those, so they are not used."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.families import Attention, Experts, Family, Mlp, family_of
from trainer.layout.shape import Block, ModelShape, Param, Segment
from trainer.models.lora import Adapted


def describe(model: Any) -> ModelShape:
    """Works on the meta device. A parameter that the family's table does not know is refused, never guessed."""
    origin = type(model).__name__
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    family = family_of(model_type, origin)
    if model.get_output_embeddings() is None:
        raise InputError(f"{origin} has no language-model head. Load it with AutoModelForCausalLM.")
    try:
        return _Reader(model, family).shape()
    except AttributeError as error:
        raise InputError(f"{origin} does not match the table of the family {model_type!r}: {error}.") from error


def require_stock_ends(model: Any) -> None:
    """The trainer has its own embedding lookup, head and loss, and new parameters. What was hung on the old is lost."""
    ends = {
        "the model": model,
        "the embedding": model.get_input_embeddings(),
        "the head": model.get_output_embeddings(),
    }
    hooked = [name for name, tensor in model.named_parameters() if tensor._backward_hooks]
    for name, module in ends.items():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()]
        # gradient_checkpointing_enable() adds this one, which changes no value.
        hooked += [name for hook in hooks if getattr(hook, "__name__", "") != "make_inputs_require_grads"]
    if hooked:
        raise InputError(f"There is a hook on {hooked[0]}, which the trainer would not run. Remove it.")
    if hasattr(model, "_loss_function"):
        raise InputError("The model has a loss_function of its own, but the trainer computes cross-entropy alone.")


def mlp_table(family: Family, layer: nn.Module) -> Mlp:
    experts = family.experts
    return experts if experts and hasattr(layer.get_submodule(experts.module), experts.router) else family.mlp


class _Reader:
    def __init__(self, model: Any, family: Family) -> None:
        self._model, self._family, self._origin = model, family, type(model).__name__
        self._unclaimed = {id(tensor): name for name, tensor in model.named_parameters()}
        self._experts = 0

    def shape(self) -> ModelShape:
        model, family = self._model, self._family
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        vocabulary, hidden = embedding.weight.shape
        rows, tied = Segment(vocabulary, 1), head.weight is embedding.weight
        positions = [model.get_submodule(family.positions)] if family.positions else []
        blocks = [
            Block("embed", "embed", vocabulary, (self._param(embedding.weight, 0, rows), *self._whole(positions)))
        ]
        for index, layer in enumerate(model.get_submodule(family.layers)):
            if list(layer.parameters()):  # A copy that is cut down in depth has empty layers.
                blocks += [
                    self._attention(index, layer, family.attn),
                    self._mlp(index, layer, mlp_table(family, layer)),
                ]
        head_params = [] if tied else [self._param(head.weight, 0, rows)]
        head_params += self._whole([model.get_submodule(family.final_norm)])
        blocks.append(Block("head", "head", vocabulary, tuple(head_params)))
        if self._unclaimed:
            raise InputError(
                f"{self._origin} has the parameter {next(iter(self._unclaimed.values()))}, which the table of "
                f"the family {model.config.model_type!r} has no rule to cut. If it is an adapter's, merge that first."
            )
        if len(blocks) == 2:
            raise InputError(f"{self._origin} has no layers.")
        divisor, cap = (field and getattr(model.config, field) for field in (family.logit_divisor, family.logit_cap))
        return ModelShape(
            model.config.model_type,
            hidden,
            tied,
            tuple(blocks),
            family,
            logit_scale=1 / (divisor or 1),
            logit_cap=cap or None,
            max_positions=len(positions[0].weight) if positions else None,
            balanced_experts=self._experts if self._experts and model.config.output_router_logits else 0,
        )

    def _attention(self, index: int, layer: nn.Module, table: Attention) -> Block:
        module = layer.get_submodule(table.module)
        size = attrgetter(table.head_size)(module)
        heads, params = self._output(module, table, size)

        def segment(width: int) -> Segment:
            if width <= 0 or width % size or heads % (width // size):
                raise InputError(
                    f"{self._origin}: layer {index} has {heads} heads, no multiple of its {width / size:g} KV heads."
                )
            return Segment(width // size, size)

        for path in table.inputs:
            weight, _, dim = _projection(module, path)
            width = weight.shape[dim]
            if table.fused == "by_head":
                segments = [Segment(heads, width // heads)]
            elif table.fused:
                segments = [Segment(heads, size), *[segment((width - heads * size) // 2)] * 2]
            else:
                segments = [segment(width)]
            params += self._input(module, path, segments)
        for weight in (module.get_parameter(f"{path}.weight") for path in table.spanning_norms):
            params.append(self._param(weight, 0, segment(len(weight))))
        params += self._uncut(layer, table)
        layer_types = getattr(self._model.config, "layer_types", None)
        variant = layer_types[index] if layer_types else ""
        return Block(f"layers.{index}.attn", "attn", heads, tuple(params), index, variant, len(table.spanning_norms))

    def _mlp(self, index: int, layer: nn.Module, table: Mlp) -> Block:
        module = layer.get_submodule(table.module)
        channels, params = self._output(module, table, 1)
        for path in table.inputs:
            params += self._input(module, path, [Segment(channels, 1)] * (2 if table.fused else 1))
        if isinstance(table, Experts):
            self._experts = params[0].shape[0]
            params += self._whole([module.get_submodule(table.router)])
        return Block(f"layers.{index}.mlp", "mlp", channels, (*params, *self._uncut(layer, table)), index)

    def _output(self, module: nn.Module, table: Attention | Mlp, size: int) -> tuple[int, list[Param]]:
        weight, bias, out_dim = _projection(module, table.output)
        dim = weight.ndim - 1 if out_dim == weight.ndim - 2 else 0
        units = weight.shape[dim] // size
        params = [self._param(weight, dim, Segment(units, size)), *([] if bias is None else [self._param(bias)])]
        return units, params + self._adapter(module, table.output, [Segment(units, size)], [])

    def _input(self, module: nn.Module, path: str, segments: list[Segment]) -> list[Param]:
        weight, bias, dim = _projection(module, path)
        params = [self._param(weight, dim, *segments), *([] if bias is None else [self._param(bias, 0, *segments)])]
        return params + self._adapter(module, path, [], segments)

    def _adapter(self, module: nn.Module, path: str, inputs: list[Segment], outputs: list[Segment]) -> list[Param]:
        """The matrix on the projection's cut side is cut with it. Every rank holds the other."""
        if not isinstance(found := attrgetter(path)(module), Adapted):
            return []
        pair = self._param(found.lora_A, 1, *inputs), self._param(found.lora_B, 0, *outputs)
        return [replace(param, lora_scale=found.lora_scale) for param in pair]

    def _uncut(self, layer: nn.Module, table: Attention | Mlp) -> list[Param]:
        module = layer.get_submodule(table.module)
        if table.dropout:
            getattr(module, table.dropout)
        return self._whole([*map(module.get_submodule, table.shared), *map(layer.get_submodule, table.norms)])

    def _whole(self, modules: list[nn.Module]) -> list[Param]:
        return [self._param(tensor) for module in modules for tensor in module.parameters()]

    def _param(self, tensor: nn.Parameter, dim: int = 0, *segments: Segment) -> Param:
        shape = tuple(tensor.shape)
        if id(tensor) not in self._unclaimed:
            raise InputError(
                f"{self._origin} shares or computes a weight of shape {shape}, or its family's table lists it twice, "
                "so it cannot be cut."
            )
        name = self._unclaimed.pop(id(tensor))
        if segments and (expected := sum(segment.slots * segment.size for segment in segments)) != shape[dim]:
            raise InputError(
                f"{self._origin}: {name} is {shape[dim]} wide, but by its family's table it is {expected}."
            )
        return Param(name, shape, dim, segments, tensor.requires_grad)


def _projection(module: nn.Module, path: str) -> tuple[Any, Any, int]:
    """Its weight, its bias, and the weight's dimension of outputs."""
    found = attrgetter(path)(module)
    if isinstance(found, nn.Parameter):  # A matrix for each expert.
        return found, None, found.ndim - 2
    return found.weight, found.bias, 1 if isinstance(found, Conv1D) else 0
