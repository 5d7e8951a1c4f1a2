"""A recipe for torchtitan 0.5, which reads its configuration from a Python function."""

import os
from math import gcd
from textwrap import indent
from typing import Any

from autotune.export.architecture import head_size, kv_heads, require_stated, unstated
from autotune.export.mesh import Mesh, Target

# Each family has a package, a rotary embedding, and a flavor with untied and with tied embeddings to start from.
LLAMA = "llama3", "ComplexRoPE", ("8B", "1B")
QWEN = "qwen3", "CosSinRoPE", ("8B", "0.6B")
FAMILIES = {"llama": LLAMA, "mistral": LLAMA, "qwen3": QWEN, "qwen3_moe": QWEN}
SCHEDULES = {None: "1F1B", "interleaved": "Interleaved1F1B", "zero-bubble": "InterleavedZeroBubble"}
SCALING_KEYS = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
RECIPE = """\
from dataclasses import replace

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common import RMSNorm, {rotary}
from torchtitan.models.{package} import flavors
from torchtitan.trainer import Trainer
from torchtitan_recipes.data import c4_document_capacity
{imports}

def config() -> Trainer.Config:
    parallelism = ParallelismConfig({parallelism}
    )
    rope = {rotary}.Config({rope}
    )
    layers = flavors._build_{builder}_layers({layers}
        rope=rope,
    )
    like = flavors.build_model_config({flavor!a}, parallelism=parallelism)
    model = replace(
        like,
        dim={dim},
        vocab_size={vocabulary},
        max_context_length={seq_len},
        tok_embeddings=replace(like.tok_embeddings, num_embeddings={vocabulary}, embedding_dim={dim}),
        layers=layers,
        norm=replace(like.norm, normalized_shape={dim}),
        lm_head=replace(like.lm_head, in_features={dim}, out_features={vocabulary}{head_init}),
    )
    for _, norm, _, _ in model.traverse(RMSNorm.Config):
        norm.eps = {eps!a}
{edits}    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        activation_remat={remat},
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank={tokens},
            num_tokens_per_train_step={step_tokens},{graphs}
        ),
        loss=ChunkedLossWrapper.Config(
            num_chunks={chunks}, loss_fn=CrossEntropyLoss.Config(global_vocab_size={vocabulary})
        ),
        # The tokenizer's folder, the data and the optimizer are yours to set.
        hf_assets_path={assets!a},
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"]),
            max_num_documents=c4_document_capacity({tokens}),
        ),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)])),
    )
"""
SCALING_IMPORT = "from torchtitan.models.common.rope import Llama3ScalingConfig\n"
ULYSSES_IMPORTS = """\
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
"""
ULYSSES = """\
    ulysses = ContextParallelTransform(inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention})
    model = ulysses.transform(model)
"""
ROUTERS = """\
    for layer in layers:
        layer.feed_forward.router.route_norm = {normalized}
        layer.feed_forward.router.{auxiliary}
"""
NO_GRAPHS = "\n            disable_accelerator_graphs=True,  # The experts' all-to-all waits for the CPU."


def fault(mesh: Mesh) -> str | None:
    source, tp, depth = mesh.job.source, mesh.tp, mesh.recomputed_layers
    kv, tokens = "KV heads", "tokens of a micro-batch"
    sizes = {kv: kv_heads(source), "vocabulary rows": source.shape.vocabulary, tokens: mesh.rows * mesh.job.seq_len}
    rules = {
        **{f"tp {tp} does not divide {size} {name}": size % tp for name, size in sizes.items()},
        # A cp that divides the KV heads divides the heads too.
        **{f"cp {mesh.cp} does not divide {sizes[name]} {name}": sizes[name] % mesh.cp for name in (kv, tokens)},
        "torchtitan does not shard experts by channel": mesh.expert_tp > 1,
        "torchtitan exchanges the experts' tokens only by all-to-all": mesh.experts.options.split == "ep",
        "torchtitan needs an ep of at least tp": mesh.expert_blocks and mesh.ep < tp,
        "a pipeline cannot tie the embeddings": mesh.pp > 1 and source.shape.tied,
        "a pipeline needs as many micro-batches as stages": mesh.micro_batches < mesh.pp,
        "torchtitan has zero-bubble only with interleaving": mesh.zero_bubble and mesh.rounds == 1,
        "interleaving needs equal rounds of micro-batches": mesh.rounds > 1
        and mesh.micro_batches % (mesh.micro_batches // mesh.pp or 1),
        "torchtitan has no ZeRO-1": mesh.zero == 1,
        "torchtitan has cp only with ZeRO-3": mesh.cp > 1 and not mesh.zero,
        "torchtitan has an ep above tp only with ZeRO-3": mesh.ep > tp and not mesh.zero,
        "torchtitan recomputes every layer alike": mesh.recomputes_mlps or 0 < depth < max(mesh.stages),
    }
    return next((rule for rule, broken in rules.items() if broken), None)


def _keywords(**values: object) -> str:
    return "".join(f"\n        {key}={value!a}," for key, value in values.items())


def _scaling(rope: dict[str, Any]) -> str:
    """Returns the keyword that gives the rotary embedding Llama 3's scaling."""
    values = indent(_keywords(**{key: rope[key] for key in SCALING_KEYS}), "    ")
    return f"\n        scaling=Llama3ScalingConfig({values}\n        ),"


def _feed_forward(mesh: Mesh) -> tuple[str, str]:
    """Returns the keywords for the layers' builder, and the edits that set what it takes no keyword for."""
    config = mesh.job.source.config
    if not mesh.expert_blocks:
        return _keywords(hidden_dim=config.intermediate_size), ""
    (block, *_), balanced = mesh.expert_blocks, mesh.job.source.shape.balanced_experts and config.router_aux_loss_coef
    sizes = _keywords(moe_hidden_dim=block.units, num_experts=block.experts, top_k=block.top_k, enable_ep=mesh.ep > 1)
    auxiliary = f"aux_loss.coeff = {balanced!a}" if balanced else "aux_loss = None"
    return sizes, ROUTERS.format(normalized=bool(config.norm_topk_prob), auxiliary=auxiliary)


def write(mesh: Mesh) -> tuple[list[str], str]:
    job, source, config = mesh.job, mesh.job.source, mesh.job.source.config
    qwen, dim, heads = source.shape.family.startswith("qwen3"), source.shape.hidden, source.shape.heads
    limits = {key: getattr(config, key, None) for key in ("sliding_window", "attention_dropout")}
    odd = not qwen and head_size(config) * heads != dim
    require_stated(source, TORCHTITAN.name, unstated(source, FAMILIES, head_dim=odd, **limits))
    (package, rotary, flavors), rope = FAMILIES[source.shape.family], config.rope_parameters
    scaled = rope["rope_type"] == "llama3"
    parts = [[f"layers.{index}" for index in stage] for stage in mesh.layers]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    pipeline = _keywords(
        pipeline_parallel_degree=mesh.pp,
        pipeline_parallel_schedule=SCHEDULES[mesh.schedule.name],
        num_pp_microbatches=mesh.micro_batches,
        pipeline_parallel_module_fqns_per_model_part=parts,
    )
    shards, tokens = mesh.dp if mesh.zero else 1, mesh.rows * job.seq_len
    feed_forward, routers = _feed_forward(mesh)
    text = RECIPE.format(
        package=package,
        builder=f"{package}_moe" if mesh.expert_blocks else package,
        imports=(SCALING_IMPORT if scaled else "") + (ULYSSES_IMPORTS if mesh.cp > 1 else ""),
        edits=routers + (ULYSSES if mesh.cp > 1 else ""),
        graphs=NO_GRAPHS if mesh.ep > 1 else "",
        rotary=rotary,
        flavor=flavors[source.shape.tied],
        parallelism=_keywords(
            tensor_parallel_degree=mesh.tp,
            data_parallel_replicate_degree=mesh.dp // shards,
            data_parallel_shard_degree=shards,
            fsdp_reshard_after_forward="always" if mesh.zero else "default",
        )
        + (_keywords(context_parallel_degree=mesh.cp) if mesh.cp > 1 else "")
        + (_keywords(expert_parallel_degree=mesh.ep) if mesh.ep > 1 else "")
        + (pipeline if mesh.pp > 1 else ""),
        rope=_keywords(dim=head_size(config), max_context_length=job.seq_len, theta=rope["rope_theta"])
        + (_scaling(rope) if scaled else ""),
        layers=_keywords(n_layers=sum(mesh.stages), dim=dim, n_heads=heads, n_kv_heads=kv_heads(source))
        + (_keywords(head_dim=head_size(config)) if qwen else "")
        + feed_forward
        + _keywords(attn_backend="varlen", enable_sp=True),
        head_init="" if qwen else f", param_init=flavors._output_linear_init({dim})",
        dim=dim,
        vocabulary=source.shape.vocabulary,
        eps=config.rms_norm_eps,
        remat="FullActivationRematConfig()" if mesh.recomputed_layers else None,
        seq_len=job.seq_len,
        tokens=tokens,
        step_tokens=job.global_batch * job.seq_len,
        chunks=gcd(8, tokens // mesh.dense.tp),
        assets=source.name if os.path.isdir(source.name) else f"./assets/hf/{source.label}",
    )
    run = "torchrun ... -m torchtitan.train --module THIS_MODULE --config config"
    return [f"Run it on {job.world_size} ranks: {run}"], text


TORCHTITAN = Target("torchtitan", fault, write)
