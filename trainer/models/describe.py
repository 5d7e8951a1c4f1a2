"""Reads a model's shape from its built modules. Config fields can disagree with those, so they are not used."""

from typing import Any

from torch import nn

from trainer.errors import InputError
from trainer.layout.shape import Block, Kind, ModelShape, Param, Segment
from trainer.models.families import Part, family_of


def describe(model: Any) -> ModelShape:
    """Works on the meta device. A parameter that the family's table does not know is refused, never guessed."""
    origin = type(model).__name__
    family = family_of(getattr(getattr(model, "config", None), "model_type", None), origin)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None:
        raise InputError(f"{origin} has no language-model head. Load it with AutoModelForCausalLM.")
    names = {id(tensor): name for name, tensor in model.named_parameters()}

    def param(tensor: nn.Parameter, dim: int = 0, *segments: Segment) -> Param:
        if id(tensor) not in names:
            raise InputError(
                f"{origin} shares or computes a weight of shape {tuple(tensor.shape)}, so it cannot be cut."
            )
        return Param(names.pop(id(tensor)), tuple(tensor.shape), dim, segments, tensor.requires_grad)

    def whole(module: nn.Module) -> list[Param]:
        return [param(tensor) for tensor in module.parameters()]

    def block(index: int, layer: Any, kind: Kind, part: Part) -> Block:
        module = layer.get_submodule(part.module)
        size = module.head_dim if kind == "attn" else 1
        output = module.get_submodule(part.output)
        units = output.weight.shape[1] // size
        params = [param(output.weight, 1, Segment(units, size))]
        if output.bias is not None:
            params.append(param(output.bias))
        for projection in map(module.get_submodule, part.inputs):
            segment = Segment(projection.weight.shape[0] // size, size)
            if not segment.slots or units % segment.slots:
                raise InputError(
                    f"{origin}: layer {index} has {units} heads, no multiple of its {segment.slots} KV heads."
                )
            params += [
                param(tensor, 0, segment) for tensor in (projection.weight, projection.bias) if tensor is not None
            ]
        for other in [*map(module.get_submodule, part.shared), *map(layer.get_submodule, part.norms)]:
            params += whole(other)
        layer_types = getattr(model.config, "layer_types", None)
        variant = layer_types[index] if layer_types and kind == "attn" else ""
        return Block(f"layers.{index}.{kind}", kind, units, tuple(params), index, variant)

    vocabulary, hidden = embedding.weight.shape
    rows = Segment(vocabulary, 1)
    tied = head.weight is embedding.weight
    blocks = [Block("embed", "embed", vocabulary, (param(embedding.weight, 0, rows),))]
    for index, layer in enumerate(model.get_submodule(family.layers)):
        blocks += [block(index, layer, "attn", family.attn), block(index, layer, "mlp", family.mlp)]
    head_params = ([] if tied else [param(head.weight, 0, rows)]) + whole(model.get_submodule(family.final_norm))
    blocks.append(Block("head", "head", vocabulary, tuple(head_params)))
    if names:
        raise InputError(
            f"{origin} has the parameter {next(iter(names.values()))}, which a stock {model.config.model_type} model "
            "lacks, so there is no rule to cut it. Merge adapters into the weights first."
        )
    if len(blocks) == 2:
        raise InputError(f"{origin} has no layers.")
    return ModelShape(model.config.model_type, hidden, tied, tuple(blocks))
