"""A small copy of a config, with every kind of layer that the model has.

Fields are known by their names. A copy counts only if it has the same modules, and trains in stock transformers.
"""

import copy
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer.errors import InputError, one_line
from trainer.models.configs import on_meta, with_right_kernel
from trainer.models.parts import encoder_tensors, pattern_of, stand_in, text_config, text_path
from trainer.models.weights import build_skeleton, fork_rng
from trainer.private.hf import set_experts_kernel

VOCABULARY, HEADS, HEAD_SIZE, LAYERS = 131, 4, 16, 3
SMALL_ELEMENTS, MOST_ELEMENTS = 2**21, 2**27
TOKEN = r"(pad|bos|eos|sep|cls|unk|mask|start)_(token_)?(ids?|index)$"
KV_HEADS = r"(key_value|kv)_(n_)?heads$|query_groups$|head_kv$"
HEAD_SIZES = r"head_?dim|head_size|d_head$|^d_kv$|kv_channels|^rotary_dim$|^qk_\w+_dim$|rope_dim$"
WIDTHS = r"intermediate|ffn|inner|^d_ff|_ff_|feed_forward_size|mlp_(dim|size)|expert\w*_(size|dim)$|lora_rank$|latent"
WIDTHS += r"|hidden_size|hidden_dim|embedding_size|embed_dim|_width$|^d?_?ff$|^dim_ff$"
# These are cut down to at most so much.
CAPS = {
    r"experts_per_to|top_?k(_experts)?$|^moe_k$|^n_groups?$|_n_groups$|num_expert_groups?$": 2,
    r"(num|^n)_(local_|routed_)?experts?$|zero_expert_num": 8,
    r"window(_size)?$|chunk_size$|state_size$|d_state$|floor": 8,
}


class Scale(NamedTuple):
    """The sizes of a config, and their factors."""

    heads: int
    hidden: int
    layers: int
    by_heads: Fraction
    by_size: Fraction
    kept_layers: int


def layers_path(model: Any) -> str:
    """Finds the list of modules that has most of the text model's parameters."""
    root = text_path(model)
    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    sizes = {path: sum(p.numel() for p in each.parameters()) for path, each in lists.items() if path.startswith(root)}
    if not (layered := [path for path in sizes if sizes[path] and not isinstance(lists[path][0], nn.Embedding)]):
        raise InputError("It has no list of layers.")
    return max(layered, key=sizes.__getitem__)


def _kinds(model: Any) -> list[frozenset[object]]:
    """Describes what each layer is made of."""
    types = getattr(text_config(model.config), "layer_types", None) or []
    return [
        frozenset([*types[at : at + 1], *((pattern_of(path), type(module)) for path, module in layer.named_modules())])
        for at, layer in enumerate(model.get_submodule(layers_path(model)))
    ]


def shrunken(model_class: Any, config: Any) -> Any:
    whole, fault = on_meta(model_class, config), "No copy is small enough."
    kinds = _kinds(whole)
    for fields in _attempts(config, kinds, _elements(whole)):
        try:
            small = with_right_kernel(type(config).from_dict(fields))
            if _elements(model := on_meta(model_class, small)) > MOST_ELEMENTS or set(_kinds(model)) != set(kinds):
                continue
            ids = torch.arange(3, 27).view(2, 12) % model.get_input_embeddings().weight.shape[0]
            (loss := noisy_model(model_class, small)(input_ids=ids, labels=ids, use_cache=False).loss).backward()
            if loss.isfinite():
                return small
            fault = f"Its loss is {loss.item()}."
        except Exception as error:  # Whatever a model's code raises.
            fault = f"{type(error).__name__}: {one_line(error):.200}"
    raise InputError(f"No shrunken copy of it trains in stock transformers. {fault}")


def _elements(model: Any) -> int:
    return sum(p.numel() for p in model.parameters()) - sum(t.numel() for t in encoder_tensors(model).values())


def _attempts(config: Any, kinds: list[frozenset[object]], elements: int) -> Iterator[dict[str, Any]]:
    """Yields the fields of smaller configs, the smallest first."""
    fields, text = config.to_dict(), text_config(config)
    if elements <= SMALL_ELEMENTS:
        yield copy.deepcopy(fields)
    own = text.to_dict()
    heads, hidden, size = (
        next((n for name in names if isinstance(n := own.get(text.attribute_map.get(name, name)), int)), 0)
        for name_list in ("num_attention_heads decoder_attention_heads num_heads", "hidden_size d_model", "head_dim")
        for names in [name_list.split()]
    )
    heads = own.get("decoder_attention_heads") or heads
    by_heads = min(Fraction(HEADS, heads) if heads else Fraction(HEADS * HEAD_SIZE, hidden or 1), Fraction(1))
    size = size or (hidden // heads if heads else 0)
    least = min(max(1 + max(map(kinds.index, kinds)), LAYERS), len(kinds))
    for layers in dict.fromkeys((least, len(kinds))):
        for by_size in dict.fromkeys((min(Fraction(HEAD_SIZE, size or 1), Fraction(1)), Fraction(1))):
            small = _shrink(own, Scale(heads, hidden, len(kinds), by_heads, by_size, layers))
            yield small if text is config else copy.deepcopy(fields) | {"text_config": small} | _tokens(fields)
    yield copy.deepcopy(fields)


def _tokens(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _token(value) for name, value in fields.items() if re.search(TOKEN, name)}


def _token(value: Any) -> Any:
    return list(map(_token, value)) if isinstance(value, list) else value and min(value, 3 + value % 100)


def _shrink(fields: dict[str, Any], scale: Scale) -> dict[str, Any]:
    others = [v for k, v in fields.items() if k.endswith("_heads") and not re.search(KV_HEADS, k) and type(v) is int]
    # Other counts of heads keep their ratios to each other.
    exact = all((count * scale.by_heads).denominator == 1 for count in others)
    small = {name: _field(str(name), value, scale, exact) for name, value in fields.items()}
    return small | _tokens({name: value for name, value in fields.items() if isinstance(name, str)})


def _field(name: str, value: Any, scale: Scale, exact: bool) -> Any:
    if isinstance(value, dict):
        if name.endswith(("vision_config", "audio_config", "id2label")):
            return copy.deepcopy(value)
        kept = {k: v for k, v in value.items() if not (str(k).isdigit() and int(k) >= scale.kept_layers)}
        return _shrink(kept, scale)
    if isinstance(value, list | tuple):
        if name in ("short_factor", "long_factor"):
            return value[: int(len(value) * scale.by_size)]
        if name.endswith("_section"):
            parts = [math.floor(part * scale.by_size) for part in value]
            return [int(sum(value) * scale.by_size) - sum(parts[1:]), *parts[1:]]
        if len(value) == scale.layers:
            return [_field(name.removesuffix("_per_layer"), each, scale, exact) for each in value[: scale.kept_layers]]
        if re.search(r"layer|ind(ex|ices)", name) and all(type(each) is int for each in value):
            return [each for each in value if each < scale.kept_layers]
        return [_field(name, each, scale, exact) for each in value]
    return _number(name, value, scale, exact) if type(value) is int and value > 1 else value


def _number(name: str, value: int, scale: Scale, exact: bool) -> int:
    by_width = scale.by_heads * scale.by_size
    if "vocab" in name:
        return min(value, VOCABULARY - 3 * ("unpadded" in name))  # A head may drop the rest.
    if re.search(r"layers?$|blocks$", name) and value == scale.layers:
        return scale.kept_layers
    if re.search(r"_heads?$", name):
        if value == scale.heads or (exact and not re.search(KV_HEADS, name)):
            return math.ceil(value * scale.by_heads)
        return 2 if re.search(KV_HEADS, name) and scale.by_heads < 1 else value
    if re.search(HEAD_SIZES, name):
        even = 1 if "mamba" in name else 2  # Rotary embeddings need pairs.
        return even * max(round(value * scale.by_size / even), 1)
    if most := next((most for pattern, most in CAPS.items() if re.search(pattern, name)), None):
        return min(value, 1 if name == "topk_group" else most)
    if name == "topk_group":
        return 1
    if name.endswith("d_ssm") or (value == scale.hidden and not re.search(r"position|len|ctx|window|theta|base", name)):
        return math.ceil(value * by_width)
    if re.search(WIDTHS, name):
        return math.ceil(value * by_width) if scale.hidden and not value % scale.hidden else min(value, 48)
    return value


def noisy_model(model_class: Any, config: Any) -> Any:
    """Builds the same model in every process, in eval mode. No weight is zero or one, which would hide faults."""
    skeleton, cpu = build_skeleton(model_class, config), torch.device("cpu")
    filled = {id(tensor): stand_in(tensor, cpu) for tensor in encoder_tensors(skeleton).values() if tensor.is_meta}
    sandwiched = any("pre_feedforward" in name for name, _ in skeleton.named_parameters())
    with fork_rng(cpu), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for name, tensor in (entry for entry in skeleton.named_parameters() if id(entry[1]) not in filled):
            if tensor.is_meta:
                values = torch.randn(tensor.shape) * min(0.1, tensor.shape[-1] ** -0.5)
            else:
                values = tensor + 0.1 * torch.randn(tensor.shape) * tensor.abs().clamp(0.2, 1)
            # Gemma's and DeltaNet's outputs are normalized to full size, which would magnify the rounding.
            if re.search(r"(q_norm|post_\w+norm)\.weight" if sandwiched else r"linear_attn\.norm\.weight", name):
                values = values / (4 if sandwiched else 16)
            filled[id(tensor)] = nn.Parameter(values, tensor.requires_grad)
    set_experts_kernel(skeleton.config, "eager")
    return copy.deepcopy(skeleton, filled).eval()
