"""Reads each layer's blocks, by the family's table."""

import math
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.families import FUSED_MIXERS, is_built_in
from trainer.layout.shape import Block, Kernel, Param, Segment
from trainer.models.claims import Claims
from trainer.models.lora.experts import SUFFIX
from trainer.models.lora.projections import Adapted
from trainer.models.parts import part_at, text_config
from trainer.private import hf
from trainer.tables import Attention, BlockTable, Experts, Family, Mlp, Recurrent, Uncut

TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def tables_of(family: Family, layer: nn.Module) -> list[BlockTable]:
    """Returns the tables of a layer's mixer and its token-wise block, without the optional paths that it lacks."""

    def fits(table: Any) -> bool:
        needed = "" if isinstance(table, Uncut) else table.router if isinstance(table, Experts) else table.output
        return (module := part_at(layer, table.module)) is not None and part_at(module, needed) is not None

    if family.found and family.found.whole:
        return [Uncut()]
    known = [family.attn, family.recurrent, family.experts, family.mlp, *(family.found.uncut if family.found else ())]
    every = [table for table in known if table]
    if family.recurrent or family.found:
        chosen = [next((t for t in every if t.mixes == mixes and fits(t)), None) for mixes in (True, False)]
    else:
        chosen = [family.attn, family.experts if family.experts and fits(family.experts) else family.mlp]
    return [_present(table, layer) for table in chosen if table]


def _present(table: Any, layer: nn.Module) -> Any:
    module, paths = layer.get_submodule(table.module), {}
    for name in {"inputs", "norms", "shared", "spanning_norms", "per_head", "once"} & {f.name for f in fields(table)}:
        start = layer if name == "norms" else module
        kept = (path for path in getattr(table, name) if not path.endswith("?") or part_at(start, path) is not None)
        paths[name] = tuple(path.removesuffix("?") for path in kept)
    return replace(table, **paths)


class LayerReader:
    def __init__(self, model: Any, family: Family, claims: Claims) -> None:
        self._family, self._claims, self._config = family, claims, text_config(model.config)
        self._layers = model.get_submodule(family.layers)
        self._built_in = is_built_in(model.config.model_type, family)
        # Gemma 4's types of layer whose keys and values a later layer borrows.
        attentions = (part_at(layer, family.attn.module if family.attn else None) for layer in self._layers)
        self._lent = {each.layer_type for each in attentions if self._borrows(each)}

    def _borrows(self, attention: Any) -> bool:
        return self._built_in and getattr(attention, "is_kv_shared_layer", False)

    def blocks(self) -> list[Block]:
        # A copy of the model with less depth has empty layers.
        filled = ((index, layer) for index, layer in enumerate(self._layers) if list(layer.parameters()))
        return [block for index, layer in filled for block in self._layer(index, layer)]

    def _layer(self, index: int, layer: nn.Module) -> list[Block]:
        tables, blocks = tables_of(self._family, layer), []
        if not tables:
            raise AttributeError(f"layer {index} has none of its blocks")
        modules, types = [layer.get_submodule(t.module) for t in tables], getattr(self._config, "layer_types", None)
        for table, module in zip(tables, modules, strict=True):
            kind: Any = "attn" if table.mixes else "mlp"
            variant = types[index] if types and table.mixes else ""
            slides = table.mixes and variant != "full_attention"
            window = getattr(self._config, "sliding_window", None) if slides else None
            block = Block(f"layers.{index}.{kind}", kind, 1, (), index, table=table, variant=variant, window=window)
            block = self._filled(block, table, module)
            norms = self._claims.whole(map(layer.get_submodule, table.norms))
            if found := self._family.found:
                block = replace(block, keeps_matmuls=False, chunkable=found.chunks)
            blocks.append(replace(block, params=(*block.params, *norms)))
        # The first block's backward ends last, so whatever else the layer has is in time there.
        rest = self._claims.rest_of(layer, modules, bool(self._family.found))
        return [replace(blocks[0], params=(*blocks[0].params, *rest)), *blocks[1:]]

    def _filled(self, block: Block, table: BlockTable, module: Any) -> Block:
        if isinstance(table, Uncut):
            params = self._claims.with_matrices(module)
            routed = any(len(param.shape) == 3 and param.is_matrix for param in params)
            return replace(block, params=tuple(params), top_k=self._top_k() if routed else 0)
        if isinstance(table, Attention):
            block = self._attention(block, table, module)
        elif isinstance(table, Recurrent):
            block = self._recurrent(block, table, module)
        elif isinstance(table, Experts):
            block = self._experts(block, table, module)
        else:
            block = self._mlp(block, table, module)
        if table.dropout:
            getattr(module, table.dropout)  # This fails if the table names a dropout that the module lacks.
        shared = [param for path in table.shared for param in self._claims.with_matrices(module.get_submodule(path))]
        whole = isinstance(table, Experts) or (isinstance(table, Recurrent) and self._config.model_type in FUSED_MIXERS)
        projected = self._built_in and not (whole or block.more_in or block.more_out)
        return replace(block, params=(*block.params, *shared), projected=projected)

    def _attention(self, block: Block, table: Attention, module: Any) -> Block:
        size = attrgetter(table.head_size)(module)
        heads = _inputs(module, table.output) // size
        params = self._output(module, table.output, Segment(heads, size))

        def segment(width: int) -> Segment:
            if width > 0 and not width % (heads * size):  # It may have a gate beside each query.
                return Segment(heads, width // heads)
            if width <= 0 or width % size or heads % (width // size):
                raise InputError(
                    f"{self._claims.origin}: layer {block.layer} has {heads} heads, no multiple of its "
                    f"{width / size:g} KV heads."
                )
            return Segment(width // size, size)

        for path in table.inputs:
            width = _outputs(module, path)
            if table.fused == "by_head":
                segments = [Segment(heads, width // heads)]
            elif table.fused:
                segments = [Segment(heads, size), *[segment((width - heads * size) // 2)] * 2]
            else:
                segments = [segment(width)]
            params += self._input(module, path, segments)
        for weight in (module.get_parameter(f"{path}.weight") for path in table.spanning_norms):
            params.append(self._claims.take(weight, 0, segment(len(weight))))
        for weight in map(module.get_parameter, table.per_head):
            params.append(self._claims.take(weight, 0, Segment(heads, len(weight) // heads)))
        block = replace(block, units=heads, params=tuple(params), spanning_norms=len(table.spanning_norms))
        if self._built_in:
            kv_heads = heads // getattr(module, "num_key_value_groups", 1)
            block = replace(block, kernel=Kernel(kv_heads, getattr(module, "qk_head_dim", size), size))
        if self._lent and module.layer_type in self._lent:
            width = 2 * size * heads // module.num_key_value_groups
            return replace(block, more_in=width * self._borrows(module), more_out=width * module.store_full_length_kv)
        return block

    def _recurrent(self, block: Block, table: Recurrent, module: Any) -> Block:
        units, sections = getattr(module, table.units), {line.split()[0]: line.split()[1:] for line in table.sections}

        def segments(path: str, width: int) -> list[Segment]:
            stacked = sections.get(path.partition(".")[0], ())
            widths = [math.prod(getattr(module, name) for name in section.split("*")) for section in stacked]
            return [Segment(units, each // units) for each in widths or [width]]

        params = self._output(module, table.output, *segments("", _inputs(module, table.output)))
        for path in table.inputs:
            params += self._input(module, path, segments(path, len(module.get_submodule(path).weight)))
        for path in table.per_head:
            weight = module.get_parameter(path)
            params.append(self._claims.take(weight, 0, *segments(path, len(weight))))
        state_size = getattr(module, table.state_size)
        return replace(block, units=units, params=tuple(params), state_size=state_size, by_document=self._built_in)

    def _mlp(self, block: Block, table: Mlp, module: Any) -> Block:
        channels = _inputs(module, table.output)
        one, pair = [Segment(channels, 1)], [Segment(channels, 2)]
        params = self._output(module, table.output, *one)
        for path in table.inputs:
            params += self._input(module, path, {None: one, "stacked": one * 2, "interleaved": pair}[table.fused])
        return replace(block, units=channels, params=tuple(params))

    def _experts(self, block: Block, table: Experts, module: Any) -> Block:
        block = self._mlp(block, table, module)
        units, params, once = block.units, list(block.params), [f"{table.output}_bias"]
        if (shared := part_at(module, table.shared_expert)) is not None and _inputs(shared, "down_proj"):
            own = self._mlp(block, _present(Mlp(module="", norms=(), inputs=("gate_proj?", "up_proj")), shared), shared)
            units, params = min(units, own.units), params + list(own.params)
            once.append(f"{table.shared_expert}.down_proj.bias")
        else:
            params += self._claims.whole([shared])
        once = [path for path in once if part_at(module, path) is not None]
        experts = part_at(module, table.output.rpartition(".")[0])
        return replace(
            block,
            units=units,
            params=(*params, *self._claims.whole([module.get_submodule(table.router)])),
            table=replace(table, once=(*table.once, *once)),
            top_k=self._top_k(),
            experts=params[0].shape[0] if self._built_in and _plain(experts) else 0,
            keeps_matmuls=f"{table.output}_bias" not in once,  # transformers adds those biases in place.
            more_out=0 if table.module else _outputs(module, table.output),
        )

    def _top_k(self) -> int:
        return next((count for name in TOP_K if isinstance(count := getattr(self._config, name, None), int)), 1)

    def _output(self, module: nn.Module, path: str, *segments: Segment) -> list[Param]:
        weight, bias, out_dim = _projection(module, path)
        params = [self._claims.take(weight, 2 * weight.ndim - 3 - out_dim, *segments)]
        params += [] if bias is None else [self._claims.take(bias)]
        return params + self._adapter(module, path, list(segments), [])

    def _input(self, module: nn.Module, path: str, segments: list[Segment]) -> list[Param]:
        weight, bias, dim = _projection(module, path)
        params = [self._claims.take(weight, dim, *segments)]
        params += [] if bias is None else [self._claims.take(bias, bias.ndim - 1, *segments)]
        return params + self._adapter(module, path, [], segments)

    def _adapter(self, module: nn.Module, path: str, inputs: list[Segment], outputs: list[Segment]) -> list[Param]:
        """Takes a projection's LoRA matrices. The one on the sharded side is sharded, and the other replicated."""
        if not isinstance(found := attrgetter(path)(module), Adapted) and not (found := part_at(module, path + SUFFIX)):
            return []
        last = found.lora_A.ndim - 1
        return [self._claims.take(found.lora_A, last, *inputs), self._claims.take(found.lora_B, last - 1, *outputs)]


def _plain(experts: Any) -> bool:
    """Says whether these experts are transformers' own, on one of torch's kernels. Any other is the user's choice."""
    kernels = None, "auto", "eager", "batched_mm", "grouped_mm"
    return type(experts).__module__.startswith("transformers.") and hf.experts_kernel(experts.config) in kernels


def _projection(module: nn.Module, path: str) -> tuple[Any, Any, int]:
    """Returns a projection's weight, its bias, and the weight's output dimension."""
    found = attrgetter(path)(module)
    if isinstance(found, nn.Parameter):  # A matrix for each expert.
        transposed = getattr(part_at(module, path.rpartition(".")[0]), "is_transposed", False)
        return found, part_at(module, f"{path}_bias"), found.ndim - (1 if transposed else 2)
    return found.weight, found.bias, 1 if isinstance(found, Conv1D) else 0


def _outputs(module: nn.Module, path: str) -> int:
    weight, _, dim = _projection(module, path)
    return int(weight.shape[dim])


def _inputs(module: nn.Module, path: str) -> int:
    weight, _, dim = _projection(module, path)
    return int(weight.shape[2 * weight.ndim - 3 - dim])
