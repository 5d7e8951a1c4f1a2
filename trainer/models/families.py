"""The model families, each a table that says where its blocks are and how their weights are cut."""

from dataclasses import dataclass

from trainer.errors import InputError


@dataclass(frozen=True)
class Part:
    """The attention or the MLP of a layer. Paths are relative to `module`, and `module` to the layer."""

    module: str
    inputs: tuple[str, ...]  # Projections whose outputs are cut. Their biases are cut with them.
    output: str  # The projection whose input is cut. Its bias is added after the sum.
    norms: tuple[str, ...]  # The layer's modules that go with this block, and see only a rank's own tokens.
    shared: tuple[str, ...] = ()  # Modules inside it that every rank holds whole.


@dataclass(frozen=True)
class Family:
    attn: Part
    mlp: Part
    layers: str = "model.layers"
    final_norm: str = "model.norm"


def _llama(shared: tuple[str, ...] = ()) -> Family:
    return Family(
        attn=Part("self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", ("input_layernorm",), shared),
        mlp=Part("mlp", ("gate_proj", "up_proj"), "down_proj", ("post_attention_layernorm",)),
    )


FAMILIES: dict[str, Family] = {
    "llama": _llama(),
    "mistral": _llama(),
    "qwen2": _llama(),
    "qwen3": _llama(shared=("q_norm", "k_norm")),
}


def family_of(model_type: object, origin: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{origin}: the model family {model_type!r} is not supported. "
            f"The supported families are {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
