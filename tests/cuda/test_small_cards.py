"""Offloading and 4-bit weights on torch's CUDA build."""

import gc

import pytest
import torch

from autotune.cost.figures import by_formula
from tests.cuda.steps import GIB, assert_one_wait, calls_of_a_step, full_size_config, tiny_config
from tests.null_gpu.device import null_gpu
from trainer import Plan, Trainer
from trainer.layout.resolving import resolve
from trainer.layout.shape import Quantized
from trainer.models.files.blockwise import dequantize, sample_record
from trainer.models.finding import find_model
from trainer.plan import Lora
from trainer.state import activations, zero

BATCH = {"input_ids": torch.zeros(4, 64, dtype=torch.long)}


@pytest.mark.parametrize("kind", ["optimizer", "weights", "activations"])
@pytest.mark.parametrize("default", [{"tp": 1}, {"tp": 2, "recompute": True}])
def test_copies_have_their_own_streams_and_the_host_waits_once(monkeypatch, tmp_path, kind, default):
    streams, copy_each = {"up": set(), "down": set()}, zero.copy_each

    def watched(targets, sources, *non_blocking):
        for target, source in zip(targets, sources, strict=True):
            if target.device != source.device:
                assert non_blocking == (True,) and target.is_contiguous() and source.is_contiguous()
                streams["up" if target.is_cuda else "down"].add(torch.cuda.current_stream())
        return copy_each(targets, sources, *non_blocking)

    for module in (zero, activations):
        monkeypatch.setattr(module, "copy_each", watched)
    plan = Plan(world_size=2, micro_batches=2, compile=kind == "activations", offload=[kind], default=default)
    with null_gpu(0, 2), Trainer(tiny_config(tmp_path, "llama"), plan) as trainer:
        assert_one_wait(calls_of_a_step(trainer, BATCH))
        (up,), (down,) = streams.values()
        assert len({up, down, torch.cuda.current_stream()}) == 3
        state = trainer.optimizer.state
        on_host = [master.is_cpu and state[master]["exp_avg"].is_cpu for master in state if master.ndim > 1]
        assert set(on_host) == {kind != "activations"}


@pytest.mark.parametrize(
    "fields", [{"default": {"tp": 2}}, {"zero": 3, "compile": False}, {"offload": ["weights"], "compile": False}]
)
def test_four_bits_add_no_wait(tmp_path, fields):
    config = tiny_config(tmp_path, "llama", hidden_size=192, intermediate_size=256)
    with null_gpu(0, 2), Trainer(config, Plan(world_size=2, lora={"rank": 8}, quantize="nf4", **fields)) as trainer:
        assert_one_wait(calls := calls_of_a_step(trainer, BATCH))
        assert calls.launched("DequantizeBlockwise") == 2 * len(trainer._engine.layout.shape.quantized)


def reserved_bytes(source, plan, rank=0):
    """Returns the most that torch reserves in a step of the plan's size."""
    batch = {"input_ids": torch.zeros(plan.global_batch, plan.seq_len, dtype=torch.long)}
    gc.collect()
    with null_gpu(rank, plan.world_size), Trainer(source, plan) as trainer:
        trainer._engine.forward_backward(read := trainer._read(batch)[0])
        on_device = [master for master in trainer._engine.trained.values() if master.is_cuda]
        moments = [torch.empty_like(master) for master in on_device for _ in range(2)]  # The host's stay untouched.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        trainer._engine.forward_backward(read)
        del moments
        return torch.cuda.max_memory_reserved()


@pytest.mark.parametrize(
    ("lora", "fields"),
    [
        (None, {"offload": ["optimizer"], "default": {"tp": 2}}),
        (Lora(rank=16), {"quantize": "nf4", "default": {"tp": 2, "recompute": True}}),
    ],
)
def test_the_memory_formula_follows_the_allocator(tmp_path, lora, fields):
    plan = Plan(world_size=2, seq_len=2048, global_batch=4, micro_batches=2, **fields)
    path = full_size_config(tmp_path, "llama-8b", num_hidden_layers=4, vocab_size=32000)
    source = find_model(path, lora=lora, quantize=plan.quantize)
    predicted = by_formula(source, resolve(plan, source.shape), 4, 2048).peak_memory_bytes
    reserved = reserved_bytes(source, plan)
    assert predicted == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.05)
    assert 0 < reserved - predicted < GIB / 2, "what the allocator holds besides does not grow with the depth"


def test_mxfp4_is_unpacked_on_the_device():
    form = Quantized("mxfp4", 1)
    with null_gpu():
        values = dequantize(sample_record(form).expand(3, 2, -1).cuda(), form, torch.bfloat16)
        assert values.is_cuda and values.shape == (3, 2 * form.block)
