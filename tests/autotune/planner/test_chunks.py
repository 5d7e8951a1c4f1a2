"""The cost model prices chunks, and the search gives each block its fastest number."""

import math
from itertools import product

import pytest

from autotune.commands.export.command import render
from autotune.cost.figures import mesh_words
from autotune.cost.model import CostModel
from autotune.cost.topology import Topology
from autotune.planner.planner import Planner
from autotune.planner.solver import Solver
from autotune.planner.space import Space
from autotune.strategy import BlockStrategy
from profiles.format import CollectiveSample, OptimizerSample
from tests.autotune.ideal import ideal_profile
from tests.tiny import make_model, write_config
from tests.todays import make_todays
from trainer import Plan
from trainer.layout.order import step_order
from trainer.models.describe import describe
from trainer.models.finding import find_model
from trainer.plan import BlockOptions

ROWS, SEQ_LEN = 8, 2048
SHAPE = describe(make_model("qwen3_moe", vocab_size=2000))  # One layer has an MLP, and the other experts.


def model_of(ranks=4, bytes_per_s=3e7, latency_s=0.0, call_s=0.0, overlap=1.0):
    """`call_s` is what each phase of a shard costs besides its tokens."""
    ops = "all_gather", "reduce_scatter", "all_reduce", "all_to_all"
    sweeps = product(ops, (1, 2**30))
    collectives = [CollectiveSample(op=op, ranks=2, bytes=n, time_s=latency_s + n / bytes_per_s) for op, n in sweeps]
    profile = ideal_profile(SHAPE, ranks, splits=True, overlap=overlap, collectives=collectives)
    profile.blocks[:] = [
        s.model_copy(
            update={"tokens": n, "forward_s": call_s + n * s.forward_s, "backward_s": call_s + n * s.backward_s}
        )
        for s, n in product(profile.blocks, (1, ROWS * SEQ_LEN))
    ]
    return CostModel(profile, SHAPE, ROWS, SEQ_LEN)


def everywhere(layout, chunks):
    able = (block.name for block in SHAPE.blocks if layout.split(block).takes_chunks(block))
    return layout.with_option("chunks", dict.fromkeys(able, chunks))


def layouts(model):
    space = Space(SHAPE, 4, ROWS, splits=model.splits)
    offers = (offer for family, offer in space.offers if family.recipe_degree == 1 and family.experts != "tp")
    return [space.layout(each) for each in (space.uniform()[-1], *(space.by_class(sum(o, ())) for o in offers))]


def test_chunks_send_the_same_bytes_and_hide_more_of_them():
    model, serial = model_of(), model_of(overlap=0.0)
    for layout in layouts(model):
        counts = [everywhere(layout, chunks) for chunks in (1, 2, 8)]
        sent = [sum(each.elements for each in step_order(own, ROWS, SEQ_LEN)) for own in counts]
        assert sent == pytest.approx([sent[0]] * 3, rel=2e-3)
        one, two, eight = (model.predict(own) for own in counts)
        assert eight.step_time_s <= two.step_time_s * (1 + 1e-4) < one.step_time_s
        assert one.peak_memory_bytes == eight.peak_memory_bytes
        assert serial.predict(counts[2]).step_time_s == pytest.approx(serial.predict(counts[0]).step_time_s, rel=2e-3)


def test_no_more_traffic_is_hidden_than_there_is_compute():
    for layout, chunks in product(layouts(model_of()), (1, 2, 16)):
        hidden, serial = (
            model_of(bytes_per_s=1e4, overlap=share).predict(everywhere(layout, chunks)) for share in (1, 0)
        )
        for kind in ("attn", "mlp", "head"):
            compute_s = sum(s for part, s in hidden.parts_s.items() if part[:2] == ("compute", kind))
            waits_s = [
                sum(s for part, s in each.parts_s.items() if part[:2] == ("tp", kind)) for each in (hidden, serial)
            ]
            assert 0 <= waits_s[1] - waits_s[0] <= compute_s * (1 + 1e-9)


@pytest.mark.parametrize("against", [{"overlap": 0.0}, {"latency_s": 0.5}, {"call_s": 0.5}, {"bytes_per_s": 1e13}])
def test_one_chunk_wins_where_more_would_hide_nothing_or_cost_more(against):
    space = Space(SHAPE, 4, ROWS)
    assert space.chunked(model_of(), space.uniform()[-1]).having("chunks").keys() >= {"layers.0.mlp", "layers.1.mlp"}
    assert not space.chunked(model_of(**against), space.uniform()[-1]).having("chunks")


def test_every_proposal_has_its_fastest_chunks():
    space, model = Space(SHAPE, 4, ROWS), model_of()
    widest = space.uniform()[-1]
    solved = Solver(space, model).fastest(math.inf, {}, tuple((own[0],) for own in space.shardings(widest)))
    assert solved.having("chunks") and "chunks on" in solved.words
    assert model.predict(space.layout(solved)).step_time_s < model.predict(space.layout(widest)).step_time_s
    planner = Planner(Topology(model.topology.costs, (4,)), SHAPE, ROWS, SEQ_LEN, 2**40)
    proposed = [solved, *(each.strategy for each in planner.candidates(1000)), *planner.near(widest, {}, 2**40)]
    assert all(space.chunked(model, each) == each for each in proposed)
    assert any(each.stages and each.having("chunks") for each in proposed)
    assert not space.chunked(model, space.by_class([BlockStrategy()] * len(space.classes))).having("chunks")


def test_a_tied_heads_extra_calls_are_not_free():
    shape = describe(make_model(vocab_size=2000, tie_word_embeddings=True))
    model = CostModel(ideal_profile(shape, 2, optimizer=[OptimizerSample(elements=1, time_s=1e-8)]), shape, 2, 32)
    layout = (space := Space(shape, 2, 2)).layout(space.uniform()[-1])
    one, eight = (model.predict(layout.with_option("chunks", {"head": chunks})) for chunks in (1, 8))
    assert eight.parts_s["compute", "head", "2"] > 1.1 * one.parts_s["compute", "head", "2"]


def test_the_gradients_that_autograd_holds_across_chunks_are_counted():
    shape, groups = describe(make_todays("qwen3.5-moe")), (range(2),)
    costs = CostModel(ideal_profile(shape, 2), shape, 2, 32).blocks
    one, two = (
        costs.bytes_of("layers.0.mlp", groups, BlockOptions(chunks=n), costs.passes([groups], 1)) for n in (1, 2)
    )
    shared = sum(p.elements(p.whole) for p in shape.classes["layers.0.mlp"][0].matrices if "shared" in p.name)
    assert (two.passing - one.passing).max() == 4 * shared / 2 > 0


def test_an_export_says_that_it_leaves_chunks_out(tmp_path):
    source = find_model(write_config(tmp_path / "tiny.json"))
    plans = (Plan(world_size=2, seq_len=8, global_batch=2, default={"tp": 2, "chunks": n}) for n in (1, 4))
    whole, in_chunks = (" ".join(render(plan, "megatron", source)[0]) for plan in plans)
    assert "chunks" not in whole and "in chunks, which are not exported" in in_chunks


def test_a_prediction_names_the_chunks():
    layout = (space := Space(SHAPE, 4, 4)).layout(space.uniform()[-1])
    words = mesh_words(layout.with_option("chunks", {"embed": 2, "head": 2, "layers.0.mlp": 4}))
    assert words == f"{mesh_words(layout)}; 2 chunks on 2 blocks; 4 chunks on 1 block"


def test_a_small_batch_gets_no_chunks():
    space, model = Space(SHAPE, 4, 4), CostModel(ideal_profile(SHAPE, 4, overlap=1.0), SHAPE, 4, 511)
    assert not space.chunked(model, space.uniform()[-1]).having("chunks")
