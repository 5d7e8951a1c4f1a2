"""Every plan trains the same model as one process."""

import random
from itertools import product

import pytest
import torch

from tests.tiny import SPECIAL, make_model, random_batch, random_plan
from tests.trainer.reference import adamw, assert_trains_like_one_process, sgd
from trainer import Plan
from trainer.layout import order
from trainer.layout.splits import base


def random_cases(worker, family, first):
    order.BUCKET_ELEMENTS = 2000  # So that a tiny model has several buckets.
    size = worker.world_size
    for case in range(first, 6, 2)[: size + 1]:
        base.OVERLAP_ROWS = 1000 if case == 4 else 4  # So that some ranks of a group overlap, and some do not.
        rng = random.Random(f"{family} {worker.world_size} {case}")
        tied, spanning = rng.random() < 0.5, case < 2
        plan = random_plan(rng, worker.world_size, tied=tied, spanning=spanning)
        if case == 3:
            everything = {name: block.model_copy(update={"recompute": True}) for name, block in plan.blocks.items()}
            plan = plan.model_copy(update={"micro_batches": 3, "blocks": everything})
        rows, seq_len = (1, 3 + 36 * case) if spanning else (rng.randint(1 + 3 * (case == 3), 7), rng.randint(5, 17))
        batches = [random_batch(rng, rows, seq_len, padded=case % 3 == 2) for _ in range(2)]
        print(f"case {case}: {rows} x {seq_len}, {plan.model_dump_json(exclude_none=True)}", flush=True)
        model = make_model(family, case, tie_word_embeddings=tied)
        # gloo runs NCCL's choice of collectives as well as its own.
        native = worker.device.type == "cuda" or case % 2 == 1
        optimizer, clip = rng.choice([sgd, adamw]), rng.choice([None, 0.01, 1.0])
        assert_trains_like_one_process(worker, model, plan, batches, optimizer, clip, native)


# The layout's arithmetic is the same for all families, so four of them cover the other world sizes.
# A launch takes the odd cases or the even ones, and each family meets all six without the slow launches.
WORLDS = [(n, family, n % 2) for n, family in [*product((2, 5), SPECIAL), *product((1, 3, 4), ("llama", "qwen3"))]]
MORE = [(n, family, n % 2) for n in (1, 3, 4) for family in ("mistral", "qwen2")] + [(5, name, 0) for name in SPECIAL]


@pytest.mark.parametrize(
    ("world_size", "family", "first"), WORLDS + [pytest.param(*world, marks=pytest.mark.slow) for world in MORE]
)
def test_random_plans(on_ranks, world_size, family, first):
    on_ranks(world_size, random_cases, family, first)


def undivided_heads(worker, heads, kv_heads):
    plan = Plan(world_size=worker.world_size, default={"tp": worker.world_size})
    batches = [random_batch(random.Random(step), 2, 9) for step in range(2)]
    for family in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "phi3"):
        for kernel in ("sdpa", "eager"):
            sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 8 * heads}
            model = make_model(family, **sizes)
            model.set_attn_implementation(kernel)
            assert_trains_like_one_process(worker, model, plan, batches)


@pytest.mark.parametrize(
    ("world_size", "heads", "kv_heads"),
    [(2, 9, 3), (4, 4, 2), pytest.param(4, 6, 2, marks=pytest.mark.slow), (3, 4, 1)],
)
def test_heads_need_not_divide(on_ranks, world_size, heads, kv_heads):
    on_ranks(world_size, undivided_heads, heads, kv_heads)


MIXED = {"layers.0.attn": {"tp": 2}, "layers.0.mlp": {"tp": 4}, "layers.1.mlp": {"tp": 2}, "head": {"tp": 2}}


def awkward_batches(worker):
    plan = Plan(world_size=4, micro_batches=2, blocks=MIXED)
    ids = random_batch(random.Random(0), 4, 32)["input_ids"]
    ids[3, 5:8] = torch.tensor([65, 66, 130])  # At the edges of the vocabulary's shards.
    labels = torch.full_like(ids, -100)
    for row, count in enumerate([0, 1, 7, 30]):
        labels[row, 1 : 1 + count] = ids[row, 1 : 1 + count]
    packed = torch.stack([torch.arange(32) % length for length in (32, 5, 16, 11)])
    batches = [
        {"input_ids": ids, "labels": labels},
        {"input_ids": ids, "labels": ids, "position_ids": packed},
        {"input_ids": ids[:3, :7], "labels": ids[:3, :7]},
    ]
    for family in ("llama", "phi3", "gpt2", "mixtral"):  # Phi-3's frequencies depend on each example's length.
        model = make_model(family, tie_word_embeddings=True)
        assert_trains_like_one_process(worker, model, plan, batches, max_grad_norm=0.01)


def test_unequal_label_counts_packed_rows_and_changing_shapes(on_ranks):
    on_ranks(4, awkward_batches)


def frozen_parameters(worker):
    batches = [random_batch(random.Random(step), 3, 9) for step in range(2)]
    for frozen in (["model.embed_tokens", "model.layers.0"], ["lm_head", "model.layers.1.mlp.up_proj"]):
        model = make_model("qwen3")
        for path in frozen:
            model.get_submodule(path).requires_grad_(False)
        assert_trains_like_one_process(worker, model, Plan(world_size=4, blocks=MIXED), batches, adamw)


def test_frozen_parameters_stay(on_ranks):
    on_ranks(4, frozen_parameters)


def shared_norms(worker):
    batches = [random_batch(random.Random(step), 4, 9) for step in range(3)]
    for micro_batches in (1, 4):
        plan = Plan(world_size=2, micro_batches=micro_batches, default={"tp": 2})
        assert_trains_like_one_process(worker, make_model("qwen3"), plan, batches)


def test_a_norm_that_a_whole_group_holds_is_summed_once(on_ranks):
    on_ranks(2, shared_norms)


def other_variants(worker):
    """Settings that exclude those of the random cases, and layers that differ in width."""
    pruned = make_model()
    narrow = make_model(seed=1, intermediate_size=17, num_attention_heads=4, num_key_value_heads=2)
    pruned.model.layers[1] = narrow.model.layers[1]
    upcast = make_model("gpt2", reorder_and_upcast_attn=True, scale_attn_weights=False)
    upcast.set_attn_implementation("eager")
    models = [
        pruned,
        upcast,
        make_model("gpt_neox", use_parallel_residual=False, attention_bias=False),
        make_model("mixtral", output_router_logits=False),
        make_model("qwen3_moe", mlp_only_layers=[], norm_topk_prob=False, hidden_size=35),
        make_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=6),
    ]
    for case, model in enumerate(models):
        rng = random.Random(case)
        plan = random_plan(rng, 3, tied=model.config.tie_word_embeddings, spanning=case % 2 == 0)
        assert_trains_like_one_process(worker, model, plan, [random_batch(rng, 4, 9, padded) for padded in (0, 1)])


def test_other_variants_and_layers_of_different_widths(on_ranks):
    on_ranks(3, other_variants)


def zero_choices(worker):
    batches = [random_batch(random.Random(step), 5, 9) for step in range(3)]
    layouts = [{"tp": 1}, {"tp": 2}, {"groups": [[0, 1, 2], [3]], "recompute": True}]
    for case, (zero, layout, micro_batches) in enumerate(product((1, 3), layouts, (1, 3))):
        model = make_model(("llama", "gpt2", "mixtral")[case % 3], tie_word_embeddings=case % 4 < 2)
        if case % 4 == 3:
            next(iter(model.base_model.children())).requires_grad_(False)
            for name, param in model.named_parameters():
                param.requires_grad &= ".0.mlp" not in name and "k_proj" not in name
        plan = Plan(world_size=4, micro_batches=micro_batches, zero=zero, default=layout)
        native = worker.device.type == "cuda" or case % 3 == 1
        assert_trains_like_one_process(worker, model, plan, batches, (sgd, adamw)[case % 2], 0.5, native)


def test_each_zero_stage_with_each_kind_of_group(on_ranks):
    on_ranks(4, zero_choices)
