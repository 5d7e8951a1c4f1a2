"""Tiny models in which nothing divides, and seeded random plans and batches for them."""

import copy
import json
import random
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tests.trainer.once import once
from trainer import Plan
from trainer.blocks import fusion
from trainer.data.order import shuffled

get_checkpoint_conversion_mapping("llama")  # Its first call compiles 1,000 patterns, which each fork would do again.

SIZES = {
    "vocab_size": 131,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 70,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Each family's own settings, away from their defaults.
GEMMA = {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5, "sliding_window": 4, "attention_bias": True}
DERIVED = {"head_dim": None, "num_key_value_heads": None}
MOE = {"num_experts_per_tok": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SPECIAL = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 9, "num_key_value_heads": 3},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "num_key_value_heads": 3},
    "qwen3": {"attention_bias": True, "num_attention_heads": 7, "num_key_value_heads": 7},
    "granite": {
        "embedding_multiplier": 3.0,
        "logits_scaling": 0.4,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4, "mlp_bias": True},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5, "attn_implementation": "eager"},
    "gemma3_text": {**GEMMA, "sliding_window_pattern": 2, "num_key_value_heads": 1},
    "olmo2": {"attention_bias": True, "num_attention_heads": 9, "num_key_value_heads": 3},
    "phi3": {
        "hidden_size": 48,
        "sliding_window": 5,
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.5],
            "long_factor": [2.0, 5.0],
        },
    },
    "gpt2": {
        **DERIVED,
        **{"n_inner": 53, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neox": {**DERIVED, "hidden_size": 48, "rotary_pct": 0.5},
    "mixtral": {**MOE, "num_local_experts": 5, "sliding_window": 4},
    "qwen3_moe": {**MOE, "num_experts": 5, "moe_intermediate_size": 29, "norm_topk_prob": True, "mlp_only_layers": [0]},
}


def unfused(worker, function, *args):
    """Compiling each tiny model would take most of a GPU's time, so only a plan that asks is compiled."""
    fusion.DEFAULT_ON = ()
    return function(worker, *args)


def config_fields(family="llama", **changes):
    fields = {"model_type": family, **SIZES, **SPECIAL.get(family, {}), **changes}
    return copy.deepcopy({key: value for key, value in fields.items() if value is not None})


def write_config(path, family="llama", **changes):
    path.write_text(json.dumps(config_fields(family, **changes)))
    return path


def saved_files(model):
    model.should_save_on_this_rank = lambda *_: True  # Any rank may make one, and transformers saves on rank 0 alone.
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def loaded(model_class, files, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return model_class.from_pretrained(folder, **options)


def reloaded(model, **options):
    """Returns `model` as a user gets it: from a saved folder, with from_pretrained's defaults, and so in eval mode."""
    return loaded(type(model), saved_files(model), **options)


def built_once(build, *args, seed, **options):
    """Returns reloaded(build(*args)) under this seed. It is built and saved once a session, and loaded at each call."""

    def saved():
        model = build(*args)
        return type(model), saved_files(model), torch.get_rng_state().numpy()

    torch.manual_seed(seed)
    model_class, files, random_state = once((build.__module__, build.__name__, args, seed), saved)
    torch.set_rng_state(torch.from_numpy(random_state))  # What a caller draws next must not depend on who built it.
    return loaded(model_class, files, **options)


def noisy(fields):
    """Biases and norm weights start at random values, since zeros and ones hide faults."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param) * (0.3 if param.ndim == 1 else 0.1))
    return model


def make_model(family="llama", seed=0, **changes):
    fields = config_fields(family, **changes)
    # A saved config does not keep the choice of a kernel.
    kernels = {key: value for key, value in fields.items() if key.endswith("_implementation")}
    return built_once(noisy, fields, seed=seed, **kernels)


def random_groups(rng, world_size):
    share = rng.choice([0, 0.3, 0.6, 1])
    edges = [0, *(edge for edge in range(1, world_size) if rng.random() < share), world_size]
    return [list(range(a, b)) for a, b in pairwise(edges)]


def random_recompute(rng):
    draw = rng.random()
    return draw < 0.3 or ("light" if draw > 0.65 else False)


def add_chunks(blocks):
    """Half of the entries get some. Their draws leave a caller's random numbers as they are."""
    rng = random.Random(repr(blocks))
    for entry in blocks.values():
        entry["chunks"] = rng.choice([1, 1, 1, 2, 3, 5])


def random_plan(rng, world_size, layers=2, tied=False, spanning=False):
    """With `spanning`, every attention takes all the ranks, so a sequence may lie across them."""
    names = ["embed", "head", *(f"layers.{i}.{kind}" for i in range(layers) for kind in ("attn", "mlp"))]
    blocks = {name: {"groups": random_groups(rng, world_size), "recompute": random_recompute(rng)} for name in names}
    for block in blocks.values():
        block["zero"] = rng.choice([0, 1, 3])
    if tied:
        blocks["head"] = blocks["embed"]
    if spanning:
        blocks["layers.*.attn"] = {"tp": world_size}
    add_chunks(blocks)
    fields = {"world_size": world_size, "micro_batches": rng.choice([1, 1, 2, 3]), "blocks": blocks}
    shares = [1 + len(blocks["head"]["groups"]) * rank % 3 for rank in range(world_size)]
    return Plan.model_validate({**fields, "shares": shares if blocks["head"]["recompute"] else None})


def random_batch(rng, rows, seq_len, padded=False):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    ids = torch.randint(SIZES["vocab_size"], (rows, seq_len), generator=generator)
    ids[0, 0] = SIZES["pad_token_id"]
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.2, -100)
    labels[0, 1] = ids[0, 1]
    if not padded:
        return {"input_ids": ids, "labels": labels}
    mask = torch.arange(seq_len) < torch.randint(2, seq_len + 1, (rows, 1), generator=generator)
    mask[1::2] = mask[1::2].flip(1)
    return {"input_ids": ids, "labels": labels.masked_fill(~mask, -100), "attention_mask": mask.long()}


def step_rows(ids, step, rows, seq_len, seed=0):
    """The batch of a run with --steps, as 86ca739 read it."""
    sequences = ids[: len(ids) // seq_len * seq_len].reshape(-1, seq_len).astype(np.int64)
    places = (divmod(step * rows + row, len(sequences)) for row in range(rows))
    return sequences[[shuffled(place, len(sequences), f"{seed} {epoch}") for epoch, place in places]]


def random_pipeline(rng, world_size, stages, layers):
    def runs(total):
        return [range(a, b) for a, b in pairwise([0, *sorted(rng.sample(range(1, total), stages - 1)), total])]

    blocks, listed = {}, []
    for ranks, own in zip(runs(world_size), runs(layers), strict=True):
        listed.append({"ranks": list(ranks), "layers": len(own)})
        names = [f"layers.{layer}.{kind}" for layer in own for kind in ("attn", "mlp")]
        for name in names + ["embed"] * (0 in own) + ["head"] * (own.stop == layers):
            groups = [[ranks[rank] for rank in group] for group in random_groups(rng, len(ranks))]
            blocks[name] = {"groups": groups, "recompute": random_recompute(rng), "zero": rng.choice([0, 0, 1, 3])}
    shares = rng.choice([None, None, [rng.randint(1, 3) for _ in range(world_size)]])
    fields = {"stages": listed, "blocks": blocks, "micro_batches": rng.choice([1, 2, 3, 5]), "shares": shares}
    return Plan.model_validate({"world_size": world_size, **fields})
