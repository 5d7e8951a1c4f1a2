"""What in a model's config an export could not state, so that no export builds another model in silence."""

from collections.abc import Collection
from typing import Any

from trainer.errors import InputError
from trainer.models.source import ModelSource


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def kv_heads(source: ModelSource) -> int:
    return getattr(source.config, "num_key_value_heads", None) or source.shape.heads


def unstated(source: ModelSource, families: Collection[str], **more: object) -> str | None:
    """Names what the export cannot state. `more` has a target's own limits, each true if the model is beyond it."""
    config, family = source.config, source.shape.family
    if family not in families or not source.model_class.__module__.startswith("transformers."):
        return f"the {family} family (it covers transformers' own {', '.join(families)})"
    rope, fields = config.rope_parameters, vars(config)
    found = {
        "rope_type": rope["rope_type"] not in (("default", "llama3") if family == "llama" else ("default",)),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "hidden_act": config.hidden_act != "silu",
        **{key: fields.get(key) for key in ("attention_bias", "mlp_bias") if family.startswith(("llama", "qwen3"))},
        **{key: fields.get(key) for key in ("use_sliding_window", "mlp_only_layers", "router_jitter_noise")},
        "decoder_sparse_step": fields.get("decoder_sparse_step", 1) != 1,
        "num_experts_per_tok": fields.get("num_experts_per_tok") == 1,
        **more,
    }
    return f"this model's {', '.join(keys)}" if (keys := [key for key, value in found.items() if value]) else None


def require_stated(source: ModelSource, target: str, lacking: str | None) -> None:
    if lacking:
        raise InputError(
            f"{source.name}: an export to {target} cannot state {lacking}. "
            "Use --to megatron, which then gives the parallelism alone."
        )
