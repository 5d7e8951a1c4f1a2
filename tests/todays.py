"""Tiny models of the families with other blocks than attention and an MLP, and random plans for any model."""

import copy
import json
import re
from itertools import pairwise

import torch
from transformers import CONFIG_MAPPING

from tests.tiny import MOE, SIZES, add_chunks, built_once, random_groups, random_pipeline, random_recompute
from trainer import Plan
from trainer.layout.resolving import as_plan, resolve
from trainer.models.configs import read_model
from trainer.models.parts import stored_tensors
from trainer.plan import Stage

LINEAR = {
    **{"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 6, "linear_value_head_dim": 4},
    **{"layer_types": ["linear_attention", "full_attention"], "attention_bias": True},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
    # A head this small often has an output near zero. With the default, its norm magnifies the stock model's own
    # rounding to 1e-4 of a gradient.
    "rms_norm_eps": 1e-3,
}
MROPE = {"rope_parameters": {**LINEAR["rope_parameters"], "mrope_section": [2, 1, 1]}}
QWEN_MOE = {**MOE, "num_experts": 5, "moe_intermediate_size": 29, "shared_expert_intermediate_size": 41}
DEEPSEEK = {
    **{"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "n_shared_experts": 2},
    **{"moe_intermediate_size": 29, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "attention_bias": True},
}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}
GEMMA = {
    **{"sliding_window": 4, "global_head_dim": 16, "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 131},
    **{"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
}
NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    **{"mamba_num_heads": 10, "mamba_head_dim": 4, "n_groups": 5, "ssm_state_size": 6, "chunk_size": 4},
    **{"n_routed_experts": 5, "moe_intermediate_size": 29, "moe_shared_expert_intermediate_size": 17},
    **{"mlp_bias": True, "use_bias": True, "num_hidden_layers": None},
}
# Each case's family and its own settings.
TODAY = {
    "olmo3": ("olmo3", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 16.0,
                "llama_4_scaling_beta": 0.5,
                "original_max_position_embeddings": 4,
            }
        },
    ),
    "qwen3.5": ("qwen3_5_text", LINEAR | MROPE),
    "qwen3.5-moe": ("qwen3_5_moe_text", LINEAR | MROPE | QWEN_MOE),
    "qwen3-next": ("qwen3_next", LINEAR | QWEN_MOE | {"mlp_only_layers": [1]}),
    "gpt-oss": ("gpt_oss", MOE | {"num_local_experts": 5, "sliding_window": 4, "swiglu_limit": 1.0}),
    "deepseek-v2": ("deepseek_v2", DEEPSEEK | LATENT | {"q_lora_rank": None, "mlp_bias": True, "head_dim": None}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | LATENT | {"q_lora_rank": 14, "head_dim": None}),
    "glm4-moe": ("glm4_moe", DEEPSEEK | {"use_qk_norm": True, "output_router_logits": True}),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 29,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma4-sharing": (
        "gemma4_text",
        GEMMA
        | {
            "num_hidden_layers": 4,
            "layer_types": GEMMA["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 5,
            "use_double_wide_mlp": True,
        },
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "nemotron-h-latent": ("nemotron_h", NEMOTRON | {"moe_latent_size": 20}),
}
TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 36,
    "patch_size": 2,
}
# Each multimodal family's text model, and its vision encoder.
MULTIMODAL = {
    "qwen3_5": (TODAY["qwen3.5"], QWEN_TOWER),
    # In transformers 5.17 this class ignores the config's output_router_logits.
    "qwen3_5_moe": (("qwen3_5_moe_text", TODAY["qwen3.5-moe"][1] | {"output_router_logits": False}), QWEN_TOWER),
    "qwen3_vl": (("qwen3_vl_text", MROPE), QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma4": (
        TODAY["gemma4-sharing"],
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "gemma3": (
        ("gemma3_text", {"sliding_window": 4, "sliding_window_pattern": 2}),
        TOWER | {"image_size": 32, "patch_size": 2},
    ),
    "mistral3": (
        TODAY["ministral3"],
        TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2},
    ),
}
CASES = [*TODAY, *MULTIMODAL]


def fields_of(case, **changes):
    if case in MULTIMODAL:
        (family, own), encoder = MULTIMODAL[case]
        tied = {"tie_word_embeddings": changes.get("tie_word_embeddings", False)}
        text = fields_of(family, **own | tied | changes)
        return {"model_type": case, "text_config": text, "vision_config": dict(encoder), **tied}
    family, own = TODAY.get(case, (case, {}))
    fields = {"model_type": family, **SIZES, **own, **changes}
    return copy.deepcopy({key: value for key, value in fields.items() if value is not None or key == "q_lora_rank"})


def write_todays(path, case, **changes):
    path.write_text(json.dumps(fields_of(case, **changes)))
    return path


def noisy(case, fields):
    """Biases, norm weights and routing biases start at random values."""
    with torch.random.fork_rng(devices=[]):
        on_meta, config, _ = read_model(case, "", fields, False)
    model = type(on_meta)._from_config(config)
    assert type(config) is CONFIG_MAPPING[config.model_type]
    with torch.no_grad():
        for tensor in stored_tensors(model).values():
            tensor.add_(torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 else 0.1))
        for name, weight in model.named_parameters() if case.startswith("gemma4") else ():
            # Nothing else scales its scores or its blocks' outputs, so the stock model would magnify its own rounding.
            weight.mul_(0.25 if re.search(r"(q_norm|post_\w+)\.weight", name) else 1)
    return model


def make_todays(case, seed=0, **changes):
    return built_once(noisy, case, fields_of(case, **changes), seed=seed)


def plan_for(rng, world_size, shape, stages=1):
    """With uneven groups that each block can take."""
    staged = random_pipeline(rng, world_size, stages, len(shape.layers)).stages if stages > 1 else None
    return _plan_on(rng, world_size, shape, staged)


def scheduled_plan(rng, world_size, shape, schedule):
    """Its stages have unequal ranks and layers. Most go round in turn, and an end may have no layer."""
    layers, edges = len(shape.layers), sorted(rng.sample(range(1, world_size), rng.randint(1, min(world_size - 1, 2))))
    ranks = [list(range(*pair)) for pair in pairwise([0, *edges, world_size])]
    owners, more = list(range(len(ranks))), rng.randint(schedule == "interleaved", layers + 1 - len(ranks))
    for _ in range(more * (schedule != "1f1b")):
        owners.append((owners[-1] + (rng.random() < 0.75 or rng.randrange(1, len(ranks)))) % len(ranks))
    cuts = [0, *sorted(rng.sample(range(layers + 1), len(owners) - 1)), layers]
    staged = [Stage(ranks=ranks[owner], layers=b - a) for owner, (a, b) in zip(owners, pairwise(cuts), strict=True)]
    changes = {"schedule": schedule, "micro_batches": rng.choice([1, 2, 3, 5, 7])}
    return _plan_on(rng, world_size, shape, staged).model_copy(update=changes)


def _plan_on(rng, world_size, shape, staged):
    listed = staged or [Stage(ranks=list(range(world_size)), layers=len(shape.layers))]
    by_layer = [stage.ranks for stage in listed for _ in range(stage.layers)]
    ends = {"embed": listed[0].ranks, "head": listed[-1].ranks}
    spanning, blocks = rng.random() < 0.3, {}
    for block in shape.blocks:
        ranks = ends.get(block.kind) or by_layer[block.layer]
        drawn = [list(range(len(ranks)))] if spanning and block.mixes_sequence else random_groups(rng, len(ranks))
        groups = [
            [ranks[at] for at in own[start : start + block.units]]
            for own in drawn
            for start in range(0, len(own), block.units)
        ]
        blocks[block.name] = {"groups": groups, "recompute": random_recompute(rng), "zero": rng.choice([0, 1, 3])}
    add_chunks(blocks)
    if shape.tied and ends["embed"] == ends["head"]:
        blocks["head"] = blocks["embed"]
    return Plan(world_size=world_size, micro_batches=rng.choice([1, 2, 3]), blocks=blocks, stages=staged)


def with_splits(rng, plan, shape):
    """Most blocks that can take ep or cp get one, on the groups that they have."""
    layout = resolve(plan, shape)
    splits = {block.name: rng.choice([*block.splits, *block.splits[1:] * 2]) for block in shape.blocks}
    return as_plan(layout.with_option("split", splits))
