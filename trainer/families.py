"""The model families, each a table that says where its blocks are and how they are cut. See docs/reference/families.md.

The defaults describe Llama. A table is plain data, so it travels to the workers with the model's shape.
"""

from dataclasses import dataclass, fields
from typing import Literal

from trainer.errors import InputError


class _Table:
    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if isinstance(field.default, tuple):  # A list, or one name without its comma.
                value = getattr(self, field.name)
                object.__setattr__(self, field.name, (value,) if isinstance(value, str) else tuple(value))


@dataclass(frozen=True, kw_only=True)
class Attention(_Table):
    """`module` and `norms` are paths from the layer. The other paths start at `module`."""

    module: str = "self_attn"
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # Their outputs and biases are cut.
    output: str = "o_proj"  # Its input is cut. Its bias is added after the sum.
    norms: tuple[str, ...] = ("input_layernorm",)  # Modules around the block, which see only a rank's own tokens.
    shared: tuple[str, ...] = ()  # Modules inside it that every rank holds whole, such as a norm of each head.
    dropout: str | None = None  # The module or the rate of a dropout on its output, which is moved after the sum.
    fused: Literal["stacked", "by_head"] | None = None  # One input holds all q, all k, all v; or each head's q, k, v.
    spanning_norms: tuple[str, ...] = ()  # RMS norms over all heads at once.
    head_size: str = "head_dim"
    # Attributes from which its forward reads a size. Each is set to the shard's.
    heads: str | None = None
    kv_heads: str | None = None
    width: str | None = None


@dataclass(frozen=True, kw_only=True)
class Mlp(_Table):
    module: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    norms: tuple[str, ...] = ("post_attention_layernorm",)
    shared: tuple[str, ...] = ()
    dropout: str | None = None
    fused: Literal["stacked"] | None = None  # One input holds the gate, then the up projection.


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """A mixture of experts. Every rank of a group holds the router, and its channels of every expert."""

    inputs: tuple[str, ...] = ("experts.gate_up_proj",)
    output: str = "experts.down_proj"
    fused: Literal["stacked"] | None = "stacked"
    router: str = "gate"
    jitter: str | None = None  # The attribute with the size of the noise on its input.
    stored_as: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # One expert's matrices, in weight files.


@dataclass(frozen=True, kw_only=True)
class Family(_Table):
    attn: Attention = Attention()
    mlp: Mlp = Mlp()
    experts: Experts | None = None  # Takes the place of `mlp` in the layers that have a router.
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    positions: str | None = None  # A learned position embedding.
    logit_divisor: str | None = None  # The config field by which logits are divided.
    logit_cap: str | None = None  # The config field with the logits' soft cap.
    stored_as: tuple[tuple[str, str], ...] = ()  # Parts of parameter names, each with its spelling in weight files.


_HEAD_NORMS = ("q_norm", "k_norm")
_GEMMA_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_MLP = Mlp(norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"))

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "smollm3": Family(),
    "granite": Family(logit_divisor="logits_scaling"),
    "qwen3": Family(attn=Attention(shared=_HEAD_NORMS)),
    "gemma2": Family(attn=Attention(norms=_GEMMA_NORMS), mlp=_GEMMA_MLP, logit_cap="final_logit_softcapping"),
    "gemma3_text": Family(
        attn=Attention(norms=_GEMMA_NORMS, shared=_HEAD_NORMS), mlp=_GEMMA_MLP, logit_cap="final_logit_softcapping"
    ),
    "olmo2": Family(
        attn=Attention(norms=("post_attention_layernorm",), spanning_norms=_HEAD_NORMS),
        mlp=Mlp(norms=("post_feedforward_layernorm",)),
    ),
    "phi3": Family(
        attn=Attention(
            inputs=("qkv_proj",), fused="stacked", heads="config.num_attention_heads", kv_heads="num_key_value_heads"
        ),
        mlp=Mlp(inputs=("gate_up_proj",), fused="stacked"),
    ),
    "gpt2": Family(
        attn=Attention(
            module="attn",
            inputs=("c_attn",),
            output="c_proj",
            norms=("ln_1",),
            dropout="resid_dropout",
            fused="stacked",
            width="split_size",
        ),
        mlp=Mlp(inputs=("c_fc",), output="c_proj", norms=("ln_2",), dropout="dropout"),
        layers="transformer.h",
        final_norm="transformer.ln_f",
        positions="transformer.wpe",
    ),
    "gpt_neox": Family(
        attn=Attention(
            module="attention", inputs=("query_key_value",), output="dense", fused="by_head", head_size="head_size"
        ),
        mlp=Mlp(inputs=("dense_h_to_4h",), output="dense_4h_to_h"),
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        stored_as=(("lm_head.", "embed_out."),),
    ),
    "mixtral": Family(
        experts=Experts(jitter="jitter_noise", stored_as=("w1", "w3", "w2")),
        stored_as=((".mlp.", ".block_sparse_moe."),),
    ),
    "qwen3_moe": Family(attn=Attention(shared=_HEAD_NORMS), experts=Experts()),
}
BUILT_IN = dict(FAMILIES)
POST_NORM = {"olmo2"}  # In the other built-in families, a block's first norm makes its input, and serves nothing else.


def register_family(model_type: str, family: Family) -> None:
    """Makes models whose config has this `model_type` trainable. Check a new family with `autotune verify`."""
    if not (isinstance(model_type, str) and isinstance(family, Family)):
        raise InputError("register_family takes a config's model_type and a trainer.Family.")
    FAMILIES[model_type] = family


def family_of(model_type: object, origin: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{origin}: the model family {model_type!r} is not supported. "
            f"The supported families are {', '.join(sorted(FAMILIES))}. To add one, see docs/how-to/add-a-family.md."
        )
    return FAMILIES[model_type]
