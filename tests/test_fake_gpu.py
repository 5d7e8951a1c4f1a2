"""The CUDA and NCCL branch, on a fake GPU. Its counts are predictions."""

import json
import random
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.commands.run import trial
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.job import Job
from profiles import format as profile_format
from profiles.blocks import Probe, measure_probe, plan_probes
from profiles.collectives import plan_sweeps
from profiles.devices import own_device
from profiles.measure import _measure_rank
from profiles.memory import backward_peak_bytes
from tests.fake_cuda import in_fake_process
from tests.fake_cuda.counter import DeviceMismatch
from tests.fake_cuda.device import fake_gpu
from tests.tiny import SPECIAL, random_batch, random_pipeline, random_plan, write_config
from tests.todays import plan_for, write_todays
from trainer import Plan, Trainer
from trainer.layout.shards import as_plan, resolve
from trainer.models.source import find_model
from trainer.parallel.groups import Transport
from trainer.plan import BlockOptions
from trainer.run.adamw import make_adamw
from trainer.run.elastic import ElasticTrainer
from trainer.run.integrity import compare_copies, compare_gradients, sketch_gradient

MODELS = Path(__file__).parents[1] / "benchmarks/models"
GIB = 2**30


def worker_of(rank, world_size):
    return SimpleNamespace(rank=rank, world_size=world_size, device=torch.device("cuda", 0), report=lambda *_: None)


def waits_of_a_step(gpu, trainer, batch):
    trainer.step(batch)  # The first makes the optimizer's state, and the graphs.
    gpu.reset()
    trainer.step(batch)
    return dict(gpu.waits)


def assert_one_wait(waits):
    assert sum(waits.values()) == 1 and next(iter(waits)).startswith("step.py"), f"the host waits at {waits}"


def random_steps(folder, families):
    """For each family: a fused plan, and unfused ones on padded and packed rows, the last with a pipeline."""
    for family in families:
        for case in range(4):
            rng = random.Random(f"{family} {case}")
            size, tied = rng.randint(2, 5), case % 2 == 1
            fields = {"hidden_size": SPECIAL[family].get("hidden_size", 72), "tie_word_embeddings": tied}
            source = find_model(write_config(folder / "tiny.json", family, **fields))
            plan = (
                random_pipeline(rng, size, 2, 2) if case == 3 else random_plan(rng, size, 2, tied, rng.random() < 0.3)
            )
            plan = plan.model_copy(update={"compile": None if case == 0 else False})
            batch = random_batch(rng, 6, 16, padded=case == 1)
            if case == 2:
                batch["position_ids"] = torch.stack([torch.arange(16) % rng.randint(3, 16) for _ in range(6)])
            for rank in (0, size - 1) if case else (rng.randrange(size),):
                print(f"{family}, case {case}, rank {rank}: {plan.model_dump_json(exclude_none=True)}", flush=True)
                with fake_gpu(rank, size) as gpu, Trainer(source, plan) as trainer:
                    assert trainer._model.fused == (case == 0) and trainer._model.dtype == torch.bfloat16
                    assert_one_wait(waits_of_a_step(gpu, trainer, batch))


@pytest.mark.parametrize("families", [list(SPECIAL)[::2], list(SPECIAL)[1::2]], ids=["even", "odd"])
def test_random_plans_mix_no_devices_and_wait_once_a_step(tmp_path, families):
    in_fake_process(random_steps, tmp_path, families)


def seconded_steps(folder):
    source = find_model(write_config(folder / "tiny.json", "mixtral"))
    for fields in ({"zero": 3}, {"zero": 1}, {"default": {"tp": 3}, "widths": [1, 2, 1]}, {"default": {"cp": 3}}):
        plan = Plan(world_size=3, compile=False, **fields)._placed([0, 0, 0], copies=2)
        with fake_gpu(1, 3) as gpu:
            trainer = ElasticTrainer(Transport(), source, plan, partial(make_adamw, weight_decay=0.1))
            trainer.start_fresh()
            trainer.filled()
            assert_one_wait(waits_of_a_step(gpu, trainer, random_batch(random.Random(0), 6, 16)))
            trainer._second.fill()
            compare_copies(trainer.parts(), trainer._layout, range(3), Transport(), trainer._device)
            compare_gradients(trainer, sketch_gradient(trainer), 1.0)
            held = trainer.into_held()
            assert all(slot.is_cuda for kept in held.state for slot in kept.slots.values())


def test_a_second_copy_adds_no_wait_and_the_checks_mix_no_devices(tmp_path):
    in_fake_process(seconded_steps, tmp_path)


def todays_steps(folder, cases):
    """Fused on plain rows, and unfused on padded ones."""
    for case in cases:
        rng, source = random.Random(case), find_model(write_todays(folder / "tiny.json", case, hidden_size=48))
        for fused in (True, False):
            plan = plan_for(rng, 3, source.shape).model_copy(update={"compile": fused})
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            with fake_gpu(rng.randrange(3), 3) as gpu, Trainer(source, plan) as trainer:
                assert_one_wait(waits_of_a_step(gpu, trainer, random_batch(rng, 6, 16, padded=not fused)))


def test_todays_models_mix_no_devices_and_wait_once_a_step(tmp_path):
    cases = "qwen3_5_moe", "gpt-oss", "deepseek-v3", "gemma4-moe", "gemma4-sharing", "nemotron-h"
    in_fake_process(todays_steps, tmp_path, cases)


def split_steps(folder):
    for case, fused, recompute in (("qwen3.5-moe", True, "light"), ("gpt-oss", False, True), ("glm4-moe", True, True)):
        source = find_model(write_todays(folder / "tiny.json", case, hidden_size=44))
        for split in ("ep", "ep_all_to_all"):
            layout = resolve(Plan(world_size=3, compile=fused, default={"tp": 3, "recompute": recompute}), source.shape)
            ways = {block.name: split if block.experts else block.splits[-1] for block in source.shape.blocks}
            with fake_gpu(1, 3) as gpu, Trainer(source, as_plan(layout.with_option("split", ways))) as trainer:
                waits = waits_of_a_step(gpu, trainer, random_batch(random.Random(0), 4, 16, padded=not fused))
                # The auxiliary loss needs no more forwards in a step of one micro-batch.
                sizes = sum(waits.pop(line) for line in list(waits) if line.startswith("dispatch.py"))
                assert sizes == list(ways.values()).count("ep_all_to_all") and gpu.kernels["_grouped_mm"]
                assert_one_wait(waits)


def test_only_an_all_to_all_of_experts_adds_a_wait_and_one_a_pass(tmp_path):
    in_fake_process(split_steps, tmp_path)


def test_the_memory_formula_follows_the_count_for_experts_and_cp(tmp_path):
    """The fake GPU reads an all-to-all's sizes as 0, so that exchange is left out."""
    fields = json.loads((MODELS / "small-moe.json").read_text())
    (path := tmp_path / "moe.json").write_text(json.dumps(fields | {"hidden_size": 2048, "moe_intermediate_size": 768}))
    samples = [s for s in in_fake_process(measured_blocks, path, 2, 2048, True) if "layers" in s.block]
    costs = PlannedCluster(HardwareOptions("h100-sxm")).topology(find_model(path), 2048, 2).costs
    assert {sample.split for sample in samples} == {"tp", "cp", "ep", "ep_all_to_all"}
    for s in (sample for sample in samples if sample.split != "ep_all_to_all"):
        predicted = costs.shard_bytes(s.block, BlockOptions(s.recompute, 0, s.split), s.degree, s.units, s.tokens)
        assert predicted[0] == pytest.approx(s.saved_bytes, rel=0.1), s
        assert predicted[1] == pytest.approx(s.peak_bytes, rel=0.25), s


def lora_steps(folder):
    """Frozen weights take 2 bytes each, and nothing else grows with them."""
    batch = random_batch(rng := random.Random(0), 6, 16)
    batch["position_ids"] = torch.arange(16).expand(6, -1) % 5
    path, lora = write_config(folder / "tiny.json", hidden_size=72), Plan(world_size=1, lora={"rank": 4}).lora
    for plan in (random_plan(rng, 3, 2), random_plan(rng, 3, 2), random_pipeline(rng, 3, 2, 2)):
        with fake_gpu(2, 3) as gpu, Trainer(find_model(path, lora=lora), plan) as trainer:
            assert_one_wait(waits_of_a_step(gpu, trainer, batch))
    source = find_model(MODELS / "llama-8b.json", lora=lora)
    with fake_gpu(0, 1), Trainer(source, Plan(world_size=1, compile=False)) as trainer:
        trainer.step(batch)
        assert torch.cuda.max_memory_allocated() == pytest.approx(2 * source.shape.elements, rel=0.15)


def test_lora_holds_frozen_weights_in_bf16_alone(tmp_path):
    in_fake_process(lora_steps, tmp_path)


def planted_faults(folder):
    source, plan = find_model(write_config(folder / "tiny.json")), Plan(world_size=2, default={"tp": 2}, compile=False)
    batch = random_batch(random.Random(0), 2, 8)
    faults = [
        (lambda output: output + torch.ones(output.shape[-1]), DeviceMismatch, "add has tensors of the GPU and of"),
        (lambda output: output * output.sum().item(), AssertionError, "the host waits at .*test_fake_gpu.py"),
        (lambda output: output * torch.tensor([1.0], device=output.device), AssertionError, "the host waits"),
    ]
    for fault, kind, words in faults:
        with fake_gpu(0, 2) as gpu, Trainer(source, plan) as trainer:
            assert_one_wait(waits_of_a_step(gpu, trainer, batch))
            trainer._model.base.layers[1].mlp.act_fn.register_forward_hook(lambda *args, f=fault: f(args[2]))
            with pytest.raises(kind, match=words):
                assert_one_wait(waits_of_a_step(gpu, trainer, batch))


def test_a_planted_mismatch_and_a_planted_wait_are_caught(tmp_path):
    in_fake_process(planted_faults, tmp_path)


def profile_and_trial(folder):
    source = find_model(write_config(folder / "tiny.json", "mistral", hidden_size=48))
    with fake_gpu(1, 2):
        probes, worker = plan_probes(source.shape, (2,), 2, 16, fused=True), worker_of(1, 2)
        samples, swept, _, _ = _measure_rank(worker, source, probes, plan_sweeps((2,)), 16, GIB, 0)
        hardware = profile_format.Hardware(device_type="cuda", devices=[own_device(worker)] * 2)
    blocks = [sample for sample in samples if isinstance(sample, profile_format.BlockSample)]
    assert {s.recompute for s in blocks} == {False, "light", True} and all(s.peak_bytes > 0 for s in blocks)
    assert {sample.op for sweep in swept for sample in sweep} >= {"all_reduce", "all_gather", "reduce_scatter"}

    def run(limit_bytes=GIB, **device):
        job = Job(source, 2, "cuda", 16, 4, 0, (2,), hardware, limit_bytes, None, True)
        with fake_gpu(1, 2, **device) as gpu:
            plan = Plan(world_size=2, zero=1, blocks={"*.mlp": {"tp": 2, "recompute": "light"}})
            return trial._train_briefly(worker_of(1, 2), job, plan, trial.Terms()), gpu.kernels

    result, kernels = run()
    assert result.times_s and result.laps_s and kernels["fused region"]
    assert result.peak_memory_bytes > 6 * source.shape.elements
    with pytest.raises(MemoryError, match="the limit is"):
        run(result.peak_memory_bytes - 1)
    with pytest.raises(MemoryError, match="other programs leave 512 MiB"):
        run(free_bytes=GIB // 2)

    ids = {"input_ids": torch.zeros(4, 16, dtype=torch.long)}
    with fake_gpu(1, 2), Trainer(source, Plan(world_size=2, compile=False)) as trainer:
        passes, peaks = partial(trainer._commit, trainer._read(ids)[0], lambda: [False, False]), []
        for _ in range(2):
            peaks.append(backward_peak_bytes(GIB, trainer, passes))
            trainer.step(ids)
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05), "a run's first step counts the moments that are to come"


def test_a_profile_and_a_trial_run_and_a_trial_is_judged_by_what_the_gpu_has_free(tmp_path):
    in_fake_process(profile_and_trial, tmp_path)


def measured_blocks(path, world_size, seq_len, splits=False):
    source = find_model(path)
    probes = [Probe(p.layout, (4,)) for p in plan_probes(source.shape, (world_size,), 4, seq_len, True) if p.rows[1:]]
    probes = [probe for probe in probes if splits or not probe.layout.options]
    with fake_gpu(0, world_size):
        measure = partial(measure_probe, worker_of(0, world_size), source)
        found = [sample for probe in probes for sample in measure(probe, seq_len, 70 * GIB, 0)]
    return [sample for sample in found if isinstance(sample, profile_format.BlockSample)]


def kept_bytes(samples):
    """By degree and recomputation: what a layer of Llama 8B saves for each own token and hidden unit."""
    kept = Counter()
    for s in samples:
        kept[s.degree, s.recompute] += s.saved_bytes * s.degree / s.tokens / 4096 * ("layers" in s.block)
    return kept


def test_a_llama_layer_keeps_little_and_the_memory_formula_follows_the_count():
    samples = in_fake_process(measured_blocks, MODELS / "llama-8b.json", 4, 4096)
    costs = PlannedCluster(HardwareOptions("h100-sxm")).topology(find_model(MODELS / "llama-8b.json"), 4096, 4).costs
    for degree, recompute in (kept := kept_bytes(samples)):
        own = [sample for sample in samples if (sample.degree, sample.recompute) == (degree, recompute)]
        saved, peaks = zip(
            *(costs.shard_bytes(s.block, BlockOptions(recompute), degree, s.units, s.tokens) for s in own), strict=True
        )
        # A residual is counted with the block that makes it, and the formula has it with the block that keeps it.
        assert sum(saved) == pytest.approx(sum(sample.saved_bytes for sample in own), rel=0.05)
        assert list(peaks) == pytest.approx([sample.peak_bytes for sample in own], rel=0.15)
    assert {degree for degree, _ in kept} == {1, 2, 4}
    assert 4 <= kept[4, True] <= 8 < kept[4, "light"] <= 26 < kept[4, False]


def counts_of_a_step(path, plan, rows, seq_len, rank=0):
    with fake_gpu(rank, plan.world_size) as gpu, Trainer(find_model(path), plan) as trainer:
        assert_one_wait(waits_of_a_step(gpu, trainer, {"input_ids": torch.zeros(rows, seq_len, dtype=torch.long)}))
        return sum(gpu.elementwise_bytes.values()), gpu.peak_bytes, dict(gpu.collective_bytes)


def test_a_step_of_llama_8b_moves_few_bytes():
    plan = Plan(world_size=8, default={"tp": 4}, blocks={"*.attn": {"tp": 2}})
    elementwise_bytes, _, _ = in_fake_process(counts_of_a_step, MODELS / "llama-8b.json", plan, 8, 8192)
    assert 100e9 < elementwise_bytes <= 438e9


def sent(folder):
    path = write_config(folder / "tiny.json", "mistral")
    return [counts_of_a_step(path, Plan(world_size=2, zero=zero, compile=False), 2, 8)[2] for zero in (1, 3)]


def test_zero_gathers_bf16_and_sums_fp32(tmp_path):
    for counted in in_fake_process(sent, tmp_path):
        assert {dtype for op, dtype in counted if "gather" in op} == {torch.bfloat16}
        assert {dtype for op, dtype in counted if "scatter" in op} == {torch.float32}


def metas_405b_layout():
    stages = [{"ranks": list(range(512 * n, 512 * (n + 1))), "layers": 8 - (n in (0, 15))} for n in range(16)]
    job = {"model": str(MODELS / "llama-405b.json"), "world_size": 8192, "seq_len": 8192, "global_batch": 2048}
    return {**job, "stages": stages, "micro_batches": 32, "zero": 1, "default": {"tp": 8, "recompute": "light"}}


def test_metas_layout_of_llama_405b_is_predicted_to_fit_with_light_recomputation(cli):
    Path("plan.json").write_text(json.dumps(metas_405b_layout()))
    ended = cli("predict", "--plan", "plan.json", "--hardware", "h100-sxm", "--json")
    assert 60 * GIB < json.loads(ended.out)["peak_memory_bytes"] <= 72 * GIB
