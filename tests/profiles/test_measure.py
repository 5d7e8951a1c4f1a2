import pytest
import torch

from profiles.blocks import measure_probe, plan_probes
from profiles.devices import find_hardware
from profiles.measure import measure_profile
from profiles.memory import meter
from tests.tiny import write_config
from trainer.layout import order
from trainer.models.finding import find_model


@pytest.mark.parametrize("world_size", [1, 3])
def test_each_distinct_block_and_collective_is_measured(supervisor, device_type, tmp_path, world_size):
    source = find_model(write_config(tmp_path / "tiny.json", "qwen2", num_hidden_layers=3))
    hardware, progress = find_hardware(supervisor, world_size, device_type, tmp_path / "log"), []
    profile = measure_profile(supervisor, source, hardware, 3, 16, tmp_path / "log", progress.append)

    assert progress == sorted(progress) and progress[-1] == 1
    # Layer 0 attends to everything, and layers 1 and 2 through a window.
    assert {s.block for s in profile.blocks} == {"embed", "layers.0.attn", "layers.1.attn", "layers.0.mlp", "head"}
    mlp = {(s.units, s.tokens, s.recompute): s for s in profile.blocks if s.block == "layers.0.mlp"}
    assert {units for units, _, _ in mlp} == ({53} if world_size == 1 else {53, 27, 26, 18, 17})
    assert all(sample.forward_s > 0 and sample.backward_s > 0 for sample in mlp.values() if not sample.recompute)
    assert 0 < mlp[53, 16, True].saved_bytes < mlp[53, 16, False].saved_bytes <= mlp[53, 16, False].peak_bytes
    assert mlp[53, 16, True].saved_bytes < mlp[53, 16, "light"].saved_bytes < mlp[53, 16, False].saved_bytes
    assert all(sample.time_s > 0 for sample in profile.optimizer)

    ops = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    expected = {*((op, ranks) for op in ops for ranks in (2, 3)), ("send_recv", 2)} if world_size > 1 else set()
    assert {(s.op, s.ranks) for s in profile.collectives} == {(s.op, s.ranks) for s in profile.links} == expected


def test_identical_layers_add_no_work_to_a_profile(tmp_path):
    shallow, deep = (find_model(write_config(tmp_path / f"{n}.json", num_hidden_layers=n)) for n in (2, 126))
    assert plan_probes(deep.shape, (4,), 8, 16) == plan_probes(shallow.shape, (4,), 8, 16)
    assert len(deep.skeleton(1).model.layers) == 1 and deep.config.num_hidden_layers == 126


def test_the_cpu_meter_counts_live_storage_once():
    resident = torch.zeros(1000)
    with meter(torch.device("cpu"), [resident, resident[:10]], limit_bytes=20_000) as memory:
        kept = resident + 1
        kept.view(10, -1).add_(resident.view(10, -1) * 2)
        assert memory.read() == (8000, 12_000)
        assert memory.read() == (8000, 8000)
        with pytest.raises(MemoryError, match="the limit is"):
            torch.zeros(4000)


def probed_with_small_buckets(worker, path):
    order.BUCKET_ELEMENTS, source = 2000, find_model(path)
    probe = next(own for own in plan_probes(source.shape, (4,), 4, 8) if len(own.layout.groups["head"]) == 2)
    return [type(sample).__name__ for sample in measure_probe(worker, source, probe, 8, 2**40, float("inf"))]


def test_the_update_is_timed_where_cut_blocks_have_replicas(on_ranks, tmp_path):
    for kinds in on_ranks(4, probed_with_small_buckets, write_config(tmp_path / "tiny.json", "llama")):
        assert kinds[0] == "OptimizerSample" and "BlockSample" in kinds
