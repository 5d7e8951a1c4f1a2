"""Random plans on the CUDA and NCCL branch. torch's own checks refuse any operation that mixes devices."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.cuda.steps import assert_one_wait, calls_of_a_step, packed_batch
from tests.null_gpu.device import null_gpu
from tests.tiny import SPECIAL, random_batch, random_pipeline, random_plan, write_config
from tests.todays import plan_for, scheduled_plan, write_todays
from trainer import MuonAdamW, Plan, Trainer
from trainer.batch import Pairs, read_batch
from trainer.comm.groups import Transport
from trainer.engine.engine import Engine
from trainer.layout.resolving import as_plan, resolve
from trainer.models.finding import find_model
from trainer.run.config.settings import Settings
from trainer.run.worker.adamw import make_optimizer
from trainer.run.worker.elastic import into_held, state_parts
from trainer.run.worker.integrity import compare_copies, compare_gradients, sketch_gradient


@pytest.mark.parametrize("family", SPECIAL)
def test_random_plans_mix_no_devices_and_wait_once_a_step(tmp_path, family):
    """A fused plan, and unfused ones on padded and packed rows, the last with a pipeline."""
    for case in range(4):
        rng = random.Random(f"{family} {case}")
        size, tied = rng.randint(2, 5), case % 2 == 1
        fields = {"hidden_size": SPECIAL[family].get("hidden_size", 72), "tie_word_embeddings": tied}
        source = find_model(write_config(tmp_path / "tiny.json", family, **fields))
        plan = random_pipeline(rng, size, 2, 2) if case == 3 else random_plan(rng, size, 2, tied, rng.random() < 0.3)
        plan = plan.model_copy(update={"compile": None if case == 0 else False})
        batch = packed_batch(rng, 6, 16) if case == 2 else random_batch(rng, 6, 16, padded=case == 1)
        for rank in (0, size - 1) if case else (rng.randrange(size),):
            print(f"case {case}, rank {rank}: {plan.model_dump_json(exclude_none=True)}")
            with null_gpu(rank, size), Trainer(source, plan) as trainer:
                assert trainer._engine.model.fused == (case == 0) and trainer._engine.model.dtype == torch.bfloat16
                assert_one_wait(calls_of_a_step(trainer, batch))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_no_schedule_adds_a_wait(tmp_path, schedule, family):
    source = find_model(write_config(tmp_path / "tiny.json", family, hidden_size=72, num_hidden_layers=4))
    rng = random.Random(f"{schedule} {family}")
    plan = scheduled_plan(rng, 3, source.shape, schedule).model_copy(update={"compile": False})
    for rank, batch in ((0, random_batch(rng, 6, 16)), (2, packed_batch(rng, 6, 16))):
        with null_gpu(rank, 3), Trainer(source, plan) as trainer:
            assert_one_wait(calls_of_a_step(trainer, batch))


def test_a_second_copy_adds_no_wait_and_the_checks_mix_no_devices(tmp_path):
    source = find_model(write_config(tmp_path / "tiny.json", "mixtral"))
    for fields in ({"zero": 3}, {"zero": 1}, {"default": {"tp": 3}, "widths": [1, 2, 1]}, {"default": {"cp": 3}}):
        plan = Plan(world_size=3, compile=False, **fields).placed([0, 0, 0], copies=2)
        with null_gpu(1, 3):
            engine = Engine(source, plan, partial(make_optimizer, settings=Settings(weight_decay=0.1)))
            engine.fill_replica()
            assert_one_wait(calls_of_a_step(engine, random_batch(random.Random(0), 6, 16)))
            engine.fill_replica()
            compare_copies(state_parts(engine), engine.layout, range(3), Transport(), engine.device)
            compare_gradients(engine, sketch_gradient(engine), 1.0)
            held = into_held(engine)
            assert all(slot.is_cuda for kept in held.state for slot in kept.slots.values())


@pytest.mark.parametrize(
    "case", ["qwen3_5_moe", "gpt-oss", "deepseek-v3", "gemma4-moe", "gemma4-sharing", "nemotron-h"]
)
def test_todays_models_mix_no_devices_and_wait_once_a_step(tmp_path, case):
    """Fused on plain rows, and unfused on padded ones."""
    rng, source = random.Random(case), find_model(write_todays(tmp_path / "tiny.json", case, hidden_size=48))
    for fused in (True, False):
        plan = plan_for(rng, 3, source.shape).model_copy(update={"compile": fused})
        print(plan.model_dump_json(exclude_none=True))
        with null_gpu(rng.randrange(3), 3), Trainer(source, plan) as trainer:
            assert_one_wait(calls_of_a_step(trainer, random_batch(rng, 6, 16, padded=not fused)))


@pytest.mark.parametrize(
    ("case", "fused", "recompute"), [("qwen3.5-moe", True, "light"), ("gpt-oss", False, True), ("glm4-moe", True, True)]
)
def test_only_an_all_to_all_of_experts_adds_a_wait_and_one_a_pass(tmp_path, case, fused, recompute):
    source = find_model(write_todays(tmp_path / "tiny.json", case, hidden_size=44))
    for split in ("ep", "ep_all_to_all"):
        layout = resolve(Plan(world_size=3, compile=fused, default={"tp": 3, "recompute": recompute}), source.shape)
        ways = {block.name: split if block.experts else block.splits[-1] for block in source.shape.blocks}
        with null_gpu(1, 3), Trainer(source, as_plan(layout.with_option("split", ways))) as trainer:
            calls = calls_of_a_step(trainer, random_batch(random.Random(0), 4, 16, padded=not fused))
        # The auxiliary loss needs no more forwards in a step of one micro-batch.
        sizes = [call for call in calls.of("wait") if call.place.startswith("dispatch.py")]
        assert len(sizes) == list(ways.values()).count("ep_all_to_all") and calls.launched("prepare_grouped_gemm")
        assert_one_wait(type(calls)(call for call in calls if call not in sizes))


@pytest.mark.parametrize("case", ["llama", "qwen3_vl"])
def test_a_rope_that_depends_on_each_examples_length_adds_no_wait(tmp_path, case):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    rope |= {"mrope_section": [2, 1, 1]} if case == "qwen3_vl" else {}
    config = write_todays(tmp_path / "tiny.json", case, rope_parameters=rope, max_position_embeddings=6, hidden_size=48)
    rng, plan = random.Random(0), Plan(world_size=2, compile=False, blocks={"*.0.attn": {"cp": 2}})
    with null_gpu(1, 2), Trainer(config, plan) as trainer:
        for batch in (packed_batch(rng, 4, 16), random_batch(rng, 4, 16, padded=True)):
            assert_one_wait(calls_of_a_step(trainer, batch))


def test_lora_under_random_plans_waits_once(tmp_path):
    batch, lora = packed_batch(rng := random.Random(0), 6, 16), Plan(world_size=1, lora={"rank": 4}).lora
    source = find_model(write_config(tmp_path / "tiny.json", hidden_size=72), lora=lora)
    for plan in (random_plan(rng, 3, 2), random_plan(rng, 3, 2), random_pipeline(rng, 3, 2, 2)):
        with null_gpu(2, 3), Trainer(source, plan) as trainer:
            assert_one_wait(calls_of_a_step(trainer, batch))


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_muon_adds_one_wait_and_the_routing_bias_and_adapters_on_experts_none(tmp_path, split):
    config = write_todays(tmp_path / "tiny.json", "glm4-moe", hidden_size=48)
    batch = packed_batch(random.Random(0), 6, 16)
    for lora in (None, {"rank": 4, "targets": ["gate_proj", "up_proj", "down_proj"]}):
        plan = Plan(world_size=3, compile=False, zero=3, lora=lora, blocks={"layers.1.mlp": {split: 3}})
        with null_gpu(1, 3), Trainer(config, plan, MuonAdamW, router_bias_rate=0 if lora else 1e-3) as trainer:
            waits = calls_of_a_step(trainer, batch).waits
            files = sorted(place.partition(":")[0] for place in waits.elements())
            assert files == ["dispatch.py"] * (split == "ep") + ["engine.py"] * 2  # An all-to-all needs its sizes.


@pytest.mark.parametrize("fields", [{"default": {"tp": 2}}, {"micro_batches": 2, "zero": 3}])
def test_dpo_adds_no_wait(tmp_path, fields):
    source = find_model(write_config(tmp_path / "tiny.json", hidden_size=72))
    positions = torch.cat([torch.arange(length) for length in (9, 14, 20, 5)])[None]
    batch = read_batch({"input_ids": positions + 3, "position_ids": positions}, source.shape)
    with null_gpu(1, 2):
        engine = Engine(source, Plan(world_size=2, compile=False, **fields))
        assert_one_wait(calls_of_a_step(engine, replace(batch, pairs=Pairs(np.zeros(2), 0.1))))


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (lambda output: output + torch.ones(output.shape[-1]), RuntimeError, "to be on the same device"),
        (lambda output: output * output.sum().item(), AssertionError, "the host waits at .*test_steps.py"),
        (lambda output: output * torch.tensor([1.0], device=output.device), AssertionError, "the host waits"),
    ],
)
def test_a_planted_mismatch_and_a_planted_wait_are_caught(tmp_path, fault, kind, words):
    plan, batch = Plan(world_size=2, default={"tp": 2}, compile=False), random_batch(random.Random(0), 2, 8)
    with null_gpu(0, 2), Trainer(write_config(tmp_path / "tiny.json"), plan) as trainer:
        assert_one_wait(calls_of_a_step(trainer, batch))
        trainer._engine.model.base.layers[1].mlp.act_fn.register_forward_hook(lambda *args: fault(args[2]))
        with pytest.raises(kind, match=words):
            assert_one_wait(calls_of_a_step(trainer, batch))


@pytest.mark.parametrize("zero", [1, 3])
def test_zero_gathers_bf16_and_sums_fp32(tmp_path, zero):
    plan = Plan(world_size=2, zero=zero, compile=False)
    with null_gpu(0, 2), Trainer(write_config(tmp_path / "tiny.json", "mistral"), plan) as trainer:
        names = {call.name for call in calls_of_a_step(trainer, random_batch(random.Random(0), 2, 8)).of("collective")}
    assert {name for name in names if "all_reduce" not in name} == {"all_gather bf16", "reduce_scatter fp32"}
