"""The memory that torch's allocator gives a step, beside the formulas that predict it."""

from collections import Counter
from functools import partial

import pytest
import torch

from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.job import Job
from autotune.tuner import trial
from profiles import format as profile_format
from profiles.blocks import Probe, measure_probe, plan_probes
from profiles.collectives import plan_sweeps
from profiles.devices import own_device
from profiles.measure import _measure_rank
from profiles.memory import backward_peak_bytes
from tests.cuda.steps import GIB, MODELS, assert_one_wait, calls_of_a_step, full_size_config, worker_of
from tests.null_gpu.device import counts, leaving_free, null_gpu
from tests.null_gpu.traffic import counting_traffic
from tests.tiny import write_config
from trainer import Plan, Trainer
from trainer.limits import MemoryLimits
from trainer.models.finding import find_model
from trainer.plan import BlockOptions


def measured_blocks(path, world_size, seq_len, splits=False):
    source = find_model(path)
    probes = [Probe(p.layout, (4,)) for p in plan_probes(source.shape, (world_size,), 4, seq_len, True) if p.rows[1:]]
    probes = [probe for probe in probes if splits or not probe.layout.options]
    with null_gpu(0, world_size):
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
    samples = measured_blocks(MODELS / "llama-8b.json", 4, 4096)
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


def test_the_memory_formula_follows_the_count_for_experts_and_cp(tmp_path):
    """The null GPU reads an all-to-all's sizes as 0, so that exchange is left out."""
    path = full_size_config(tmp_path, "small-moe", hidden_size=2048, moe_intermediate_size=768)
    samples = [s for s in measured_blocks(path, 2, 2048, True) if "layers" in s.block]
    costs = PlannedCluster(HardwareOptions("h100-sxm")).topology(find_model(path), 2048, 2).costs
    assert {sample.split for sample in samples} == {"tp", "cp", "ep", "ep_all_to_all"}
    for s in (sample for sample in samples if sample.split != "ep_all_to_all"):
        predicted = costs.shard_bytes(s.block, BlockOptions(s.recompute, 0, s.split), s.degree, s.units, s.tokens)
        assert predicted[0] == pytest.approx(s.saved_bytes, rel=0.1), s
        assert predicted[1] == pytest.approx(s.peak_bytes, rel=0.25), s


def test_lora_holds_frozen_weights_in_bf16_alone():
    source = find_model(MODELS / "llama-8b.json", lora=Plan(world_size=1, lora={"rank": 4}).lora)
    with null_gpu(), Trainer(source, Plan(world_size=1, compile=False)) as trainer:
        trainer.step({"input_ids": torch.zeros(6, 16, dtype=torch.long)})
        assert torch.cuda.max_memory_allocated() == pytest.approx(2 * source.shape.elements, rel=0.15)


def test_a_profile_and_a_trial_run_and_a_trial_is_judged_by_what_the_gpu_has_free(tmp_path):
    source = find_model(write_config(tmp_path / "tiny.json", "mistral", hidden_size=48))
    with null_gpu(1, 2):
        probes, worker = plan_probes(source.shape, (2,), 2, 16, fused=True), worker_of(1, 2)
        samples, swept, _, _ = _measure_rank(worker, source, probes, plan_sweeps((2,)), 16, GIB, 0)
        hardware = profile_format.Hardware(device_type="cuda", devices=[own_device(worker)] * 2)
    blocks = [sample for sample in samples if isinstance(sample, profile_format.BlockSample)]
    assert {s.recompute for s in blocks} == {False, "light", True} and all(s.peak_bytes > 0 for s in blocks)
    assert {sample.op for sweep in swept for sample in sweep} >= {"all_reduce", "all_gather", "reduce_scatter"}

    def run(limit_bytes=GIB, free_bytes=70 * GIB):
        job = Job(source, 2, "cuda", 16, 4, 0, (2,), hardware, MemoryLimits((limit_bytes,)), None, True)
        with null_gpu(1, 2), leaving_free(free_bytes):
            plan = Plan(world_size=2, zero=1, blocks={"*.mlp": {"tp": 2, "recompute": "light"}})
            return trial._train_briefly(worker_of(1, 2), job, plan, trial.Terms())

    before, result = counts(), run()
    assert result.times_s and result.laps_s and (counts() - before)["triton"]
    assert result.peak_memory_bytes > 6 * source.shape.elements
    with pytest.raises(MemoryError, match="the limit is"):
        run(result.peak_memory_bytes - 1)
    with pytest.raises(MemoryError, match="other programs leave 512 MiB"):
        run(free_bytes=GIB // 2)

    ids = {"input_ids": torch.zeros(4, 16, dtype=torch.long)}
    with null_gpu(1, 2), Trainer(source, Plan(world_size=2, compile=False)) as trainer:
        passes, peaks = partial(trainer._engine.forward_backward, trainer._read(ids)[0]), []
        for _ in range(2):
            peaks.append(backward_peak_bytes(GIB, trainer._engine, passes))
            trainer.step(ids)
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05), "a run's first step counts the moments that are to come"


def counts_of_a_step(path, plan, rows, seq_len, rank=0):
    """The bytes of its element-wise work, and its peak."""
    batch = {"input_ids": torch.zeros(rows, seq_len, dtype=torch.long)}
    with null_gpu(rank, plan.world_size), Trainer(find_model(path), plan) as trainer:
        assert_one_wait(calls_of_a_step(trainer, batch))
        torch.cuda.reset_peak_memory_stats()
        with counting_traffic() as traffic:
            trainer.step(batch)
        return traffic.moved_bytes, torch.cuda.max_memory_allocated()


def test_a_step_of_llama_8b_moves_few_bytes():
    """It needs more memory than an H100 has."""
    plan = Plan(world_size=8, default={"tp": 4}, blocks={"*.attn": {"tp": 2}})
    with leaving_free(140 * GIB):
        assert 100e9 < counts_of_a_step(MODELS / "llama-8b.json", plan, 8, 8192)[0] <= 438e9
