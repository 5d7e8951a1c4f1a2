"""Which kernels a step launches, how many, and when it compiles."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from autotune.cost.host import TERMS
from tests.cuda.steps import calls_of_a_step, full_size_config, packed_batch, tiny_config
from tests.null_gpu.device import LAUNCHES, counts, in_process, null_gpu, recording
from tests.tiny import random_batch
from trainer import Plan, Trainer
from trainer.blocks.attention.inputs import MOST_SHAPES
from trainer.blocks.fusion import fuse

TWO_WAYS = Plan(world_size=2, default={"tp": 2})


def test_plain_rows_take_cudnn_and_packed_ones_flash_attention(tmp_path):
    rng = random.Random(0)
    with null_gpu(1, 2), Trainer(tiny_config(tmp_path, "llama"), TWO_WAYS) as trainer:
        before, plain = counts(), calls_of_a_step(trainer, random_batch(rng, 2, 211))
        packed = calls_of_a_step(trainer, packed_batch(rng, 2, 211))
    assert len(plain.of("cudnn")) == 4 and not plain.launched("flash")  # Two layers, forward and backward.
    assert packed.launched("flash_fwd") == 2 and not packed.of("cudnn")
    assert (counts() - before)["cudnn_plan"] == 2


def test_plain_rows_of_ever_new_lengths_leave_cudnn(tmp_path):
    with null_gpu(), Trainer(tiny_config(tmp_path, "llama"), Plan(world_size=1, compile=False)) as trainer:
        before = counts()
        for length in range(300, 300 + 3 * MOST_SHAPES):
            trainer.step(random_batch(random.Random(0), 1, length))
    assert (counts() - before)["cudnn_plan"] == 2 * MOST_SHAPES


@pytest.mark.parametrize(
    ("case", "fields", "plan", "kernel"),
    [
        ("gpt-oss", {}, TWO_WAYS, "flex_attention"),
        ("gpt-oss", {}, Plan(world_size=2, placement="rows", default={"cp": 2, "recompute": True}), "flex_attention"),
        ("gemma2", {}, Plan(world_size=2, default={"tp": 2, "recompute": "light"}), "flex_attention"),
        ("gemma4-moe", {"head_dim": 256, "global_head_dim": 512}, TWO_WAYS, "flex_attention"),
        ("gpt-oss", {}, Plan(world_size=2, default={"tp": 2}, compile=False), "fmha"),
        ("llama", {"attention_dropout": 0.1}, TWO_WAYS, "fmha"),
    ],
)
def test_what_flash_attention_cannot_take_builds_no_cudnn_plan(tmp_path, case, fields, plan, kernel):
    """With flex attention, the launches do not grow with the rows' length either."""
    rng, before = random.Random(0), counts()
    with null_gpu(1, 2), Trainer(tiny_config(tmp_path, case, **fields), plan) as trainer:
        short, long = (calls_of_a_step(trainer, packed_batch(rng, 2, length)) for length in (700, 2100))
    assert not (counts() - before)["cudnn_plan"] and short.launched(kernel)
    assert (short.launched(kernel) == long.launched(kernel)) == (kernel == "flex_attention")


def kernels_of_wide_heads(folder, sizes):
    found = []
    for size in sizes:
        config = tiny_config(folder, "gemma2", head_dim=size, num_hidden_layers=1)
        with null_gpu(), Trainer(config, Plan(world_size=1)) as trainer:
            calls = calls_of_a_step(trainer, packed_batch(random.Random(0), 1, 256))
        found.append(bool(calls.launched("flex_attention")))
    return found


@pytest.mark.parametrize(("capability", "sizes"), [(80, {256: True}), (89, {128: True, 256: False, 512: False})])
def test_flex_attention_is_kept_to_the_heads_that_fit_in_shared_memory(tmp_path, capability, sizes):
    settings = {"NULL_GPU_SM": str(capability)}
    assert in_process(settings, kernels_of_wide_heads, tmp_path, list(sizes)) == list(sizes.values())


def compilations():
    return counters["stats"]["unique_graphs"], counters["frames"]["total"], counts()["cudnn_plan"]


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("llama-8b", {"world_size": 8, "default": {"tp": 8}}),
        ("llama-8b", {"world_size": 1, "micro_batches": 2, "default": {"recompute": True}, "lora": {"rank": 16}}),
        ("qwen3", {"world_size": 2, "default": {"tp": 2, "chunks": 2, "recompute": "light"}}),
        ("gpt-oss", {"world_size": 2, "default": {"tp": 2}}),
        ("mistral", {"world_size": 2, "default": {"cp": 2}}),
    ],
)
def test_after_5_packed_batches_of_different_shapes_50_more_compile_nothing(tmp_path, case, fields):
    rng, plan = random.Random(repr(fields)), Plan(**fields)
    config = full_size_config(tmp_path, case, num_hidden_layers=2) if "-8b" in case else tiny_config(tmp_path, case)
    with null_gpu(0, plan.world_size), Trainer(config, plan) as trainer:
        for rows, seq_len in ((2, 1024), (2, 2048), (4, 512), (3, 768), (2, 1536)):
            trainer.step(packed_batch(rng, rows, seq_len))
        before = compilations()
        for _ in range(50):
            trainer.step(packed_batch(rng, rng.randint(1, 6), rng.choice([rng.randint(40, 4096), 128, 4096])))
    assert compilations() == before


def test_the_limit_of_graphs_holds_in_the_backwards_thread():
    """It is no thread of Python's making, but it has settings of its own in the same way."""
    fused = fuse(lambda values, name: values + len(name))

    def calls():
        with recording() as found:
            for length in range(1, 13):
                fused(torch.ones(8, device="cuda"), "x" * length)
        return found

    with null_gpu(), ThreadPoolExecutor(1) as thread:
        thread.submit(calls).result()
        assert len(thread.submit(calls).result().of("triton")) == 12


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_vocabulary_of_50257_leaves_no_matmul_unaligned(tmp_path, ranks):
    config = tiny_config(tmp_path, "gpt2", vocab_size=50257, n_inner=256)
    with null_gpu(ranks - 1, ranks), Trainer(config, Plan(world_size=ranks, default={"tp": ranks})) as trainer:
        assert trainer._engine.model.params["transformer.wte.weight"].shape[0] % 8
        for batch in (random_batch(random.Random(0), 2, 100), packed_batch(random.Random(1), 2, 100)):
            calls = calls_of_a_step(trainer, batch)
            assert calls.of("matmul") and not calls.of("unaligned")


@pytest.mark.parametrize(
    ("fields", "terms"),
    [
        ({"world_size": 1}, []),
        ({"world_size": 8, "default": {"tp": 8}}, ["gather"]),
        ({"world_size": 8, "default": {"tp": 8, "chunks": 4}}, ["gather", *["chunk"] * 3]),
        ({"world_size": 8, "default": {"tp": 8, "recompute": True}}, ["gather", "recompute"]),
        ({"world_size": 8, "zero": 3}, ["zero"]),
        ({"world_size": 64, "zero": 3}, ["zero"]),
        ({"world_size": 1, "lora": {"rank": 16}}, ["lora"]),
    ],
)
def test_a_layer_has_the_launches_that_the_cost_model_prices(tmp_path, fields, terms):
    plan, launches = Plan(**fields), []
    for layers in (1, 3):
        config = full_size_config(tmp_path, "llama-8b", num_hidden_layers=layers, vocab_size=1024)
        with null_gpu(plan.world_size // 2, plan.world_size), Trainer(config, plan) as trainer:
            ids = torch.zeros(plan.world_size if plan.zero else 1, 4096, dtype=torch.long)
            calls = calls_of_a_step(trainer, {"input_ids": ids})
            launches.append(len(calls.of(*LAUNCHES)) - calls.launched("FusedAdam"))
    priced = 2 * sum(TERMS[name].launches for name in ("dense", *terms))
    assert (launches[1] - launches[0]) / 2 == pytest.approx(priced, rel=0.1)


def splits_of(config, fields, ranks):
    with null_gpu(ranks - 3, ranks):
        before = counts()
        with Trainer(config, Plan(world_size=ranks, compile=False, **fields)) as trainer:
            made = (counts() - before)["split"]
            groups = trainer._engine.comm.token_groups | trainer._engine.comm._gradients
            assert all(tuple(torch.distributed.get_process_group_ranks(own)) == key for key, own in groups.items())
            assert all(own.rank() == key.index(ranks - 3) for key, own in groups.items())
            known = [
                tuple(own._get_backend(trainer._engine.device).options.global_ranks_in_group) for own in groups.values()
            ]
            assert known == list(groups), "NCCL's own list, in a world that is not the first of its process"
            trainer.step(random_batch(random.Random(0), ranks, 8))
    return made


@pytest.mark.parametrize(
    "fields", [{"default": {"tp": 4}, "blocks": {"*.attn": {"tp": 2}}}, {"default": {"tp": 4}, "zero": 3}]
)
def test_a_plans_groups_take_as_many_splits_on_512_ranks_as_on_8(tmp_path, fields):
    config = tiny_config(tmp_path, "mistral", num_attention_heads=8)
    assert 0 < splits_of(config, fields, 8) == splits_of(config, fields, 512)


def test_a_rank_that_is_in_no_group_of_a_family_takes_part_in_its_split(tmp_path):
    fields = {"blocks": {"*.mlp": {"groups": [[0], [1], [2, 3]]}}}
    assert splits_of(tiny_config(tmp_path, "mistral"), fields, 4) > 1


def cubins(config, cache):
    with null_gpu(), Trainer(config, Plan(world_size=1)) as trainer:
        launched = {call.name for call in calls_of_a_step(trainer, packed_batch(random.Random(0), 2, 48)).of("triton")}
    return launched, {path.stem: path.read_bytes()[:4] for path in Path(cache).rglob("*.cubin")}


def test_every_fused_kernel_is_a_cubin_that_was_compiled_with_no_device(tmp_path):
    cache = os.fspath(tmp_path / "cache")
    settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
    launched, compiled = in_process(settings, cubins, tiny_config(tmp_path, "qwen3_moe"), cache)
    assert len(launched) > 10 and {compiled.get(name) for name in launched} == {b"\x7fELF"}
