"""Megatron-LM's arguments, as a shell script that appends them to a command. The rules are megatron-core 0.21's."""

import shlex
from collections.abc import Collection
from typing import Any

from autotune.export.architecture import head_size, kv_heads, unstated
from autotune.export.mesh import Mesh, Target
from trainer.models.source import ModelSource

FAMILIES = "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"
FIXED_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def fault(mesh: Mesh) -> str | None:
    source, tp = mesh.job.source, mesh.tp
    kv = kv_heads(source)
    if kv % tp and (tp % kv or (source.shape.heads + 2 * kv) * head_size(source.config) % tp):
        return f"tp {tp} does not evenly shard {kv} KV heads"
    if (seq_len := mesh.job.seq_len) % tp:
        return f"tp {tp} does not divide seq_len {seq_len}"
    if mesh.cp > 1 and seq_len % (2 * mesh.cp):
        return f"2 × cp {mesh.cp} does not divide seq_len {seq_len}"
    if mesh.zero_bubble:
        return "Megatron has no zero-bubble schedule"
    if mesh.rounds > 1 and mesh.micro_batches % mesh.pp:
        return f"pp {mesh.pp} does not divide the {mesh.micro_batches} micro-batches, as interleaving needs"
    if _ring(mesh) and getattr(source.text_config, "sliding_window", None):
        return f"cp {mesh.cp} does not divide {kv} KV heads, and ring attention has no sliding window"
    biases = (param for block in mesh.expert_blocks for param in block.params if param.name.endswith("bias"))
    if mesh.expert_tp > 1 and any(len(param.shape) > 1 for param in biases):
        return "experts with biases cannot be sharded by channel"
    return None


def _ring(mesh: Mesh) -> bool:
    """Transformer Engine's all-to-all gives each rank whole KV heads. Its ring keeps the same tokens on each rank."""
    return kv_heads(mesh.job.source) % mesh.cp > 0


def lacking(source: ModelSource, families: Collection[str]) -> str | None:
    rope = getattr(source.config, "rope_parameters", None) or {}
    scaling = {key: rope.get(key, value) != value for key, value in FIXED_ROPE.items()}
    return unstated(source, families, rope_theta=rope.get("rope_theta", 0) % 1, **scaling)


def parallelism(mesh: Mesh) -> dict[str, Any]:
    """Returns the settings by the names of TransformerConfig's fields, which the arguments share."""
    found: dict[str, Any] = {
        "tensor_model_parallel_size": mesh.tp,
        "pipeline_model_parallel_size": mesh.pp,
        "sequence_parallel": mesh.tp > 1,
    }
    if mesh.cp > 1:
        found |= {"context_parallel_size": mesh.cp, "cp_comm_type": "p2p" if _ring(mesh) else "a2a"}
    if mesh.expert_blocks:
        gathers = mesh.experts.tp > 1 and mesh.experts.options.split != "ep_all_to_all"
        found |= {
            "expert_model_parallel_size": mesh.ep,
            "expert_tensor_parallel_size": mesh.expert_tp,  # Its default is the dense blocks' degree.
            "moe_token_dispatcher_type": "allgather" if gathers else "alltoall",
            "moe_grouped_gemm": True,
        }
    if len(set(mesh.stages)) > 1 or mesh.rounds > 1:  # Megatron counts the virtual stages from this.
        parts = "|".join(f"t*{count}" if count else "" for count in mesh.stages)
        found["pipeline_model_parallel_layout"] = f"E{parts},L"
    if mesh.recomputes_mlps:
        sparse = {len(block.params[0].shape) > 2 for block in mesh.job.source.shape.blocks if block.kind == "mlp"}
        modules = ["moe" if each else "mlp" for each in sorted(sparse)]
        found |= {"recompute_granularity": "selective", "recompute_modules": modules}
    elif depth := mesh.recomputed_layers:
        method, layers = ("uniform", 1) if depth == max(mesh.stages) else ("block", depth)
        found |= {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": layers}
    return found


def differences(mesh: Mesh) -> list[str]:
    """Says where Megatron runs the mesh differently from our trainer."""
    notes = []
    if _ring(mesh):
        notes.append(
            f"Attention passes keys and values around a ring, since the all-to-all needs cp {mesh.cp} to divide the "
            f"{kv_heads(mesh.job.source)} KV heads."
        )
    shared = any(len(matrix.shape) == 2 for block in mesh.expert_blocks for matrix in block.matrices)
    if shared and mesh.tp != (1 if mesh.experts.options.split == "ep_all_to_all" else mesh.experts.tp):
        notes.append(f"Shared experts are at the dense blocks' tp {mesh.tp}, whatever the routed ones have.")
    return notes


def vocabulary(mesh: Mesh) -> tuple[int, list[str]]:
    rows = mesh.job.source.shape.vocabulary
    padded = rows + -rows % mesh.tp
    return padded, ([f"The vocabulary is padded from {rows} to {padded} rows."] if padded > rows else [])


def tokenizer(source: ModelSource) -> dict[str, Any]:
    """A model that is only a config has no tokenizer."""
    if source.folder:
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": source.name}
    return {"tokenizer_type": "NullTokenizer", "vocab_size": source.shape.vocabulary}


def balancing(source: ModelSource) -> dict[str, Any]:
    """Returns the settings of the routers' auxiliary loss, if the model has routers."""
    weight = source.config.router_aux_loss_coef if source.shape.balanced_experts else 0.0
    found = {"moe_router_load_balancing_type": "aux_loss" if weight else "none", "moe_aux_loss_coeff": weight}
    return found if source.shape.table.experts else {}


def _architecture(source: ModelSource) -> dict[str, Any]:
    config, family, rope = source.config, source.shape.family, source.config.rope_parameters
    found = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "group_query_attention": True,
        "num_query_groups": kv_heads(source),
        "kv_channels": head_size(config),
        "max_position_embeddings": config.max_position_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": int(rope["rope_theta"]),
        "normalization": "RMSNorm",
        "norm_epsilon": config.rms_norm_eps,
        "swiglu": True,
        "disable_bias_linear": True,
        "add_qkv_bias": family == "qwen2",
        "qk_layernorm": family.startswith("qwen3"),
        "untie_embeddings_and_output_weights": not source.shape.tied,
        "attention_dropout": config.attention_dropout,
        "hidden_dropout": 0.0,
        "init_method_std": config.initializer_range,
    }
    if rope["rope_type"] == "llama3":
        found |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if family.startswith("mi") and config.sliding_window:
        found["window_size"] = f"{config.sliding_window - 1},0"
    if source.shape.table.experts:
        found |= {
            "num_experts": config.num_local_experts,
            "moe_ffn_hidden_size": next(block.units for block in source.shape.blocks if block.kind == "mlp"),
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
        }
    return found | balancing(source)


def write(mesh: Mesh) -> tuple[list[str], str]:
    job, (rows, notes) = mesh.job, vocabulary(mesh)
    found = parallelism(mesh) | {
        "seq_length": job.seq_len,
        "global_batch_size": job.global_batch,
        "micro_batch_size": mesh.rows,
        "bf16": True,
        "overlap_grad_reduce": mesh.replicated,
        "use_distributed_optimizer": mesh.zero > 0,
        "overlap_param_gather": mesh.zero > 0,
    }
    if mesh.zero == 3:
        found |= {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim_grads_params"}
        found["ckpt_format"] = "fsdp_dtensor"
    if missing := lacking(job.source, FAMILIES):
        notes = [f"This is the parallelism alone: the export cannot state {missing}. Add the model's arguments."]
    else:
        found |= _architecture(job.source) | tokenizer(job.source) | {"padded_vocab_size": rows}
    notes += differences(mesh)
    notes.append(f"Run it on {job.world_size} ranks: sh THIS_FILE torchrun ... pretrain_gpt.py YOUR_DATA_AND_SCHEDULE")
    lines = ['exec "$@"']
    for key, value in found.items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, list):
            lines.append(shlex.join([flag, *value]))
        elif value is not False:  # After an equals sign, a value that starts with a dash is still a value.
            lines.append(flag if value is True else f"{flag}={shlex.quote(str(value))}")
    links = "unset CUDA_DEVICE_MAX_CONNECTIONS" if mesh.zero == 3 else "export CUDA_DEVICE_MAX_CONNECTIONS=1"
    return notes, f': "${{1:?Give the command that takes these arguments.}}"\n{links}\n' + " \\\n  ".join(lines) + "\n"


MEGATRON = Target("Megatron-LM", fault, write)
