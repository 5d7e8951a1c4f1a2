"""Reads a model's shape from its built modules. Config fields can disagree with those, so they are not used."""

from dataclasses import replace
from typing import Any

from torch import nn

from trainer.errors import InputError
from trainer.layout.shape import Block, ModelShape, Param, Segment
from trainer.models.claims import Claims
from trainer.models.layers import LayerReader
from trainer.models.lora.token_rows import WithTokenRows
from trainer.models.parts import encoder_tensors, part_at, pattern_of, text_config
from trainer.models.tiers import table_of
from trainer.private import hf
from trainer.private.pytorch import hooks_of
from trainer.tables import Experts, Family


def describe(model: Any, table: Family | None = None) -> ModelShape:
    """Returns the shape of a model, which may be on the meta device. It refuses a parameter that the table lacks."""
    table = table or table_of(model)
    try:
        return _shape(model, table)
    except AttributeError as error:
        origin, family = type(model).__name__, model.config.model_type
        raise InputError(f"{origin} does not match the table of the family {family!r}: {error}.") from error


def require_stock_ends(model: Any) -> None:
    """Refuses hooks and a custom loss. The trainer has its own embedding lookup, head, loss and parameters."""
    ends = {
        "the model": model,
        "the embedding": model.get_input_embeddings(),
        "the head": model.get_output_embeddings(),
    }
    hooked = [name for name, tensor in model.named_parameters() if hooks_of(tensor)]
    for name, module in ends.items():
        hooked += [name] * bool(hooks_of(module))
    if hooked:
        raise InputError(f"There is a hook on {hooked[0]}, which the trainer would not run. Remove it.")
    if hf.has_own_loss(model):
        raise InputError("The model has a loss_function of its own, but the trainer computes cross-entropy alone.")


def _shape(model: Any, family: Family) -> ModelShape:
    config, encoders, found = text_config(model.config), encoder_tensors(model), family.found
    claims = Claims(model, family, encoders.keys())
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    (vocabulary, hidden), tied = embedding.weight.shape, head.weight is embedding.weight
    units, rows = (1, []) if found and found.own_ends else (vocabulary, [Segment(vocabulary, 1)])
    first = [claims.take(embedding.weight, 0, *rows)]
    if second := _optional(model, family.layer_embedding):
        first.append(claims.take(second.weight, 0, *rows))
    positions = _optional(model, family.positions)
    first += claims.whole([positions, *(_optional(model, path) for path in family.before)])
    blocks = LayerReader(model, family, claims).blocks()
    own = [] if tied else [head.weight]
    own += [head.bias] if found and getattr(head, "bias", None) is not None else []
    last = [claims.take(tensor, 0, *rows) for tensor in own] + claims.whole([_optional(model, family.final_norm)])
    if isinstance(embedding, WithTokenRows):
        first.append(replace(claims.take(embedding.token_rows), token_ids=embedding.token_ids))
    if isinstance(head, WithTokenRows) and head.token_rows is not getattr(embedding, "token_rows", None):
        last.append(replace(claims.take(head.token_rows), token_ids=head.token_ids))
    if found:
        last += claims.rest(lambda name: pattern_of(name) in found.after)
        first += claims.rest(lambda name: not name.startswith(f"{family.layers}.") or name in claims.reused)
    claims.require_all()
    if not any(block.mixes_sequence for block in blocks):
        raise InputError(f"{type(model).__name__} has no layers{' that mix a sequence' if blocks else ''}.")
    divisor, factor, cap = (
        field and getattr(config, field) for field in (family.logit_divisor, family.logit_factor, family.logit_cap)
    )
    balanced = [block for block in blocks if isinstance(block.table, Experts) and block.table.balanced]
    has_auxiliary_loss = balanced and getattr(config, "output_router_logits", False)
    embed = Block("embed", "embed", units, tuple(first), more_out=second.weight.shape[1] if second else 0)
    return ModelShape(
        model.config.model_type,
        hidden,
        tied,
        (embed, *blocks, Block("head", "head", units, tuple(last))),
        family,
        logit_scale=(factor or 1) / (divisor or 1),
        logit_cap=cap or None,
        max_positions=len(positions.weight) if positions else _learned_positions(first),
        balanced_experts=balanced[0].params[0].shape[0] if has_auxiliary_loss else 0,
        unpadded=None if rows else getattr(config, "unpadded_vocab_size", None),
        encoders=tuple(_encoder_param(name, tensor) for name, tensor in encoders.items()),
    )


def _optional(model: nn.Module, path: str | None) -> Any:
    return part_at(model, path) if path is None or path.endswith("?") else model.get_submodule(path)


def _learned_positions(params: list[Param]) -> int | None:
    tables = ("wpe.weight", "embed_positions.weight", "position_embeddings.weight", "positions_embed.weight")
    return next((param.shape[0] for param in params if param.name.endswith(tables)), None)


def _encoder_param(name: str, tensor: Any) -> Param:
    return Param(name, tuple(tensor.shape), trainable=False, buffer=not isinstance(tensor, nn.Parameter))
