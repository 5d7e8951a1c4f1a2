"""Plans under torch.compile, and what happens with no compiler."""

import random

import pytest
import torch

from tests.tiny import make_model, random_batch
from tests.trainer.api.test_step import bf16_step
from tests.trainer.reference import assert_trains_like_one_process
from trainer import Plan, Trainer
from trainer.blocks import fusion


def quick_compiler():
    from torch._dynamo.utils import counters
    from torch._inductor import config

    config.cpp.vec_isa_ok = False  # Or each rank compiles a probe for each of the CPU's instruction sets.
    return counters


def compiled(worker):
    counters, graphs, size = quick_compiler(), [], worker.world_size
    # The first MLP's shapes differ from the others', so its recomputation has two graphs to choose from.
    blocks = {
        "*.mlp": {"recompute": True},
        "*.0.mlp": {"tp": size, "recompute": True},
        "*.attn": {"recompute": "light"},
    }
    plan = Plan(world_size=size, compile=True, zero=3, blocks=blocks)
    batches = [random_batch(random.Random(step), 2, 8) for step in range(2)]
    for layers in (2, 4):
        model = make_model("mistral", num_hidden_layers=layers, sliding_window=8)
        assert_trains_like_one_process(worker, model, plan, batches)
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[1] and not counters["graph_break"]
    assert_trains_like_one_process(worker, model, plan, [random_batch(random.Random(0), 2, 8, padded=True)])


def test_a_compiled_plan_trains_the_same_model_and_layers_share_their_graphs(on_ranks):
    on_ranks(2, compiled)


def compiled_bf16(worker):
    counters = quick_compiler()
    hooked = make_model("qwen3", num_hidden_layers=1)
    hooked.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)  # So the whole module is compiled.
    for model in (hooked, make_model("mixtral", num_experts_per_tok=5, hidden_size=40, num_hidden_layers=1)):
        bf16_step(worker, model, compile=True)
    return counters["stats"]["unique_graphs"]


def test_compiled_bf16_follows_fp32(on_ranks):
    assert on_ranks(2, compiled_bf16)[0] > 0


def matmuls(worker, recompute):
    quick_compiler()
    model, batch = make_model("mistral", num_hidden_layers=1, sliding_window=8), random_batch(random.Random(0), 2, 8)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with Trainer(model, Plan(world_size=1, compile=True, blocks={"*.mlp": {"recompute": recompute}})) as trainer:
        trainer.step(batch)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.step(batch)
    # One that selective checkpointing answers from its store calls nothing further.
    called = [{child.name for child in event.cpu_children} for event in profile.events() if event.name == "aten::mm"]
    return sum("aten::resolve_conj" in children for children in called)


@pytest.mark.parametrize("device_type", ["cpu"])
def test_light_recomputation_of_a_fused_whole_module_repeats_no_matmul(on_ranks):
    plain, light, full = (on_ranks(1, matmuls, recompute)[0] for recompute in (False, "light", True))
    assert plain == light < full


def test_a_gpu_fuses_unless_the_plan_says_no_or_there_is_no_compiler(monkeypatch):
    monkeypatch.setattr(fusion, "find_spec", lambda _: True)
    assert [fusion.is_fused(asked, "cuda") for asked in (None, False, True)] == [True, False, True]
    assert [fusion.is_fused(asked, "cpu") for asked in (None, False, True)] == [False, False, True]
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="needs the compiler no-such-compiler.* runs unfused"):
        assert not fusion.is_fused(None, "cuda")
    monkeypatch.delenv("CC")
    monkeypatch.setattr(fusion, "find_spec", lambda _: None)
    with pytest.warns(UserWarning, match="needs the package triton"):
        assert not fusion.is_fused(None, "cuda")
