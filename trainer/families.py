"""Holds the tables of the built-in model families, and those that users register."""

from dataclasses import replace

from trainer.errors import InputError
from trainer.tables import Attention, Experts, Family, Mlp, Recurrent

_HEAD_NORMS = ("q_norm", "k_norm")
_GEMMA_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_MLP = Mlp(norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"))
_OLMO = Family(
    attn=Attention(norms=("post_attention_layernorm",), spanning_norms=_HEAD_NORMS),
    mlp=Mlp(norms=("post_feedforward_layernorm",)),
)
_QWEN_EXPERTS = Experts(shared_expert="shared_expert", shared=("shared_expert_gate",))
_SHARED_EXPERTS = Experts(shared_expert="shared_experts", balanced=False)
LATENT = Attention(
    inputs=("q_proj?", "q_b_proj?", "kv_b_proj"),
    shared=("q_a_proj?", "q_a_layernorm?", "kv_a_proj_with_mqa", "kv_a_layernorm"),
    fused="by_head",
    head_size="v_head_dim",
)
_GEMMA4_NORMS = (
    "post_feedforward_layernorm",
    "per_layer_input_gate?",
    "per_layer_projection?",
    "post_per_layer_input_norm?",
)
_MIXER, _NORM = "mixer", ("norm",)
_SCANNED = "intermediate_size n_groups*ssm_state_size n_groups*ssm_state_size"

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(),
    "qwen2": Family(),
    "smollm3": Family(),
    "granite": Family(logit_divisor="logits_scaling"),
    "qwen3": Family(attn=Attention(shared=_HEAD_NORMS)),
    "gemma2": Family(attn=Attention(norms=_GEMMA_NORMS), mlp=_GEMMA_MLP, logit_cap="final_logit_softcapping"),
    "gemma3_text": Family(
        attn=Attention(norms=_GEMMA_NORMS, shared=_HEAD_NORMS), mlp=_GEMMA_MLP, logit_cap="final_logit_softcapping"
    ),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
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
    "qwen3_5_text": Family(attn=Attention(shared=_HEAD_NORMS), recurrent=Recurrent()),
    "qwen3_5_moe_text": Family(attn=Attention(shared=_HEAD_NORMS), recurrent=Recurrent(), experts=_QWEN_EXPERTS),
    "qwen3_next": Family(
        attn=Attention(shared=_HEAD_NORMS),
        recurrent=Recurrent(inputs=("in_proj_qkvz", "in_proj_ba")),
        experts=_QWEN_EXPERTS,
    ),
    "gpt_oss": Family(
        attn=Attention(per_head=("sinks",)), experts=Experts(router="router", fused="interleaved", returns=2)
    ),
    "deepseek_v2": Family(attn=LATENT, experts=_SHARED_EXPERTS),
    "deepseek_v3": Family(attn=LATENT, experts=_SHARED_EXPERTS),
    "glm4_moe": Family(attn=Attention(shared=("q_norm?", "k_norm?")), experts=_SHARED_EXPERTS),
    "gemma4_text": Family(
        attn=Attention(inputs=("q_proj", "k_proj?", "v_proj?"), norms=_GEMMA_NORMS, shared=("q_norm", "k_norm?")),
        mlp=Mlp(norms=("pre_feedforward_layernorm", *_GEMMA4_NORMS)),
        experts=Experts(
            module="",  # They lie in the layer itself, beside its MLP. blocks/gemma4.py makes one block of the two.
            router="router",
            shared_expert="mlp",
            shared=("pre_feedforward_layernorm", "pre_feedforward_layernorm_2"),
            norms=("post_feedforward_layernorm_1", "post_feedforward_layernorm_2", *_GEMMA4_NORMS),
            balanced=False,
        ),
        layer_embedding="model.embed_tokens_per_layer?",
        before=("model.per_layer_model_projection?", "model.per_layer_projection_norm?"),
        logit_cap="final_logit_softcapping",
    ),
    "nemotron_h": Family(
        attn=Attention(module=_MIXER, norms=_NORM),
        recurrent=Recurrent(
            module=_MIXER,
            norms=_NORM,
            inputs=("in_proj",),
            shared=(),
            per_head=("conv1d.weight", "conv1d.bias?", "dt_bias", "A_log", "D", "norm.weight"),
            units="n_groups",
            sizes=("num_heads", "intermediate_size", "conv_dim"),
            sections=(f"in_proj intermediate_size {_SCANNED} num_heads", f"conv1d {_SCANNED}"),
            state_size="ssm_state_size",
        ),
        mlp=Mlp(module=_MIXER, norms=_NORM, inputs=("up_proj",)),
        experts=replace(
            _SHARED_EXPERTS,
            module=_MIXER,
            norms=_NORM,
            inputs=("experts.up_proj",),
            fused=None,
            shared=("fc1_latent_proj", "fc2_latent_proj"),
            once=("fc2_latent_proj.bias?",),
            stored_as=("up_proj", "down_proj"),
        ),
        final_norm="model.norm_f",
    ),
}


def _multimodal(text: Family, *text_types: str) -> Family:
    def moved(path: str) -> str:
        return path.replace("model.", "model.language_model.", 1)

    return replace(
        text,
        layers=moved(text.layers),
        final_norm=text.final_norm and moved(text.final_norm),
        layer_embedding=text.layer_embedding and moved(text.layer_embedding),
        before=tuple(map(moved, text.before)),
        text_types=text_types,
    )


FAMILIES |= {
    name: _multimodal(FAMILIES[f"{name}_text"], f"{name}_text") for name in ("qwen3_5", "qwen3_5_moe", "gemma4")
}
FAMILIES |= {
    "gemma3": _multimodal(replace(FAMILIES["gemma3_text"], logit_cap=None), "gemma3_text"),  # This class has no cap.
    "mistral3": _multimodal(Family(), "mistral", "ministral3"),
    "qwen3_vl": _multimodal(FAMILIES["qwen3"], "qwen3_vl_text"),
}
_BUILT_IN = dict(FAMILIES)
POST_NORM = {"olmo2", "olmo3"}  # In the others, a block's first norm makes its input, and serves nothing else.

FUSED_MIXERS = {"nemotron_h"}  # On a GPU, one kernel runs its recurrence and its output projection.


def is_latent(table: object) -> bool:
    return isinstance(table, Attention) and "kv_b_proj" in table.inputs


def first_projections(table: Attention | Recurrent | Mlp) -> tuple[str, ...]:
    """Returns the modules that read a block's input. In a built-in family, nothing else in the block reads it."""
    if not is_latent(table):
        return table.inputs
    first = "q_proj", "q_a_proj", "kv_a_proj_with_mqa"
    return tuple(path for path in (*table.inputs, *table.shared) if path in first)


def is_built_in(model_type: str, family: Family) -> bool:
    """Says whether this is our own table for the type, and not one that was registered or inferred."""
    return family == _BUILT_IN.get(model_type)


def register_family(model_type: str, family: Family) -> None:
    """Gives the table for models whose config has this `model_type`. It is checked before it trains."""
    if not (isinstance(model_type, str) and isinstance(family, Family)):
        raise InputError("register_family takes a config's model_type and a trainer.Family.")
    FAMILIES[model_type] = family
