"""What a rank holds. These count bytes, and time nothing."""

import re
from pathlib import Path

import pytest
import torch

from profiles.memory import meter
from tests.tiny import make_model
from trainer import Plan, Trainer
from trainer.engine.engine import Engine
from trainer.models.finding import find_model

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
PLANS = {
    "degree 4": ({"default": {"tp": 4}}, 0.35),
    "ZeRO-3": ({"zero": 3}, 0.35),
    "ZeRO-3 with accumulation": ({"zero": 3, "micro_batches": 2}, 0.35),
    "degree 2 and ZeRO-3": ({"zero": 3, "default": {"tp": 2}}, 0.35),
    "ZeRO-1": ({"zero": 1}, 0.57),  # 4 + 16/4 of 16 bytes, and one block's buffers.
    "ZeRO-1 with accumulation": ({"zero": 1, "micro_batches": 2}, 0.69),  # 8 + 8/4.
}


def peak_tensor_bytes(worker, source, plans):
    peaks = []
    for fields in plans:
        resident = torch.cuda.memory_allocated() if worker.device.type == "cuda" else 0
        with meter(worker.device, [], 2**40) as memory:
            with Trainer(source, Plan(world_size=worker.world_size, **fields), precision="fp32") as trainer:
                for _ in range(2):
                    trainer.step({"input_ids": torch.arange(8).view(4, 2)})
            peaks.append(memory.read()[1] - resident)
    return peaks


@pytest.mark.parametrize("device_type", ["cpu"])  # On a GPU, cuBLAS's workspace outweighs a model this small.
@pytest.mark.slow
def test_sharding_divides_the_peak_loading_included(on_ranks, tmp_path):
    make_model("mistral", num_hidden_layers=16, vocab_size=1024, **SIZES).save_pretrained(tmp_path / "model")
    source = find_model(tmp_path / "model")
    ((alone,),) = on_ranks(1, peak_tensor_bytes, source, [{}])
    assert alone == pytest.approx(16 * source.shape.elements, rel=0.1)
    by_plan = zip(*on_ranks(4, peak_tensor_bytes, source, [fields for fields, _ in PLANS.values()]), strict=True)
    for (name, (_, bound)), peaks in zip(PLANS.items(), by_plan, strict=True):
        assert 0.25 * 16 * source.shape.elements < max(peaks) <= bound * alone, (name, max(peaks) / alone)


def resident_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def loading_peak(worker, warm_up, source):
    """The kernel's count, which includes the pages of mapped files."""
    plan = Plan(world_size=4, default={"tp": 4})
    Trainer(warm_up, plan).close()
    peaks, load, before = [], Engine.load_start_weights, resident_peak_bytes()
    Engine.load_start_weights = lambda *args, **kwargs: (load(*args, **kwargs), peaks.append(resident_peak_bytes()))
    Trainer(source, plan)
    return peaks[0] - before


@pytest.mark.parametrize("device_type", ["cpu"])
@pytest.mark.parametrize(("family", "width"), [("mistral", 4096), ("mixtral", 1024)])
def test_no_rank_loads_the_whole_model(on_ranks, tmp_path, family, width):
    make_model(family).save_pretrained(tmp_path / "small")
    large = make_model(family, num_hidden_layers=12, hidden_size=256, intermediate_size=width)
    large.save_pretrained(tmp_path / "large", max_shard_size="50MB")
    source = find_model(tmp_path / "large")
    whole = 4 * source.shape.elements
    peaks = on_ranks(4, loading_peak, find_model(tmp_path / "small"), source)
    assert whole / 5 < max(peaks) < 1.2 * (whole / 4 + whole / 12), max(peaks) / whole
