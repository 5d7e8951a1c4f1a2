"""An exchange in chunks trains the same model, runs beside compute, and takes no more memory."""

import random
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from profiles.memory import meter
from tests.tiny import make_model, random_batch
from tests.todays import make_todays
from tests.trainer.reference import assert_close, assert_trains_like_one_process, sgd
from tests.trainer.test_overlap import products_beside
from trainer import Plan, Trainer
from trainer.layout.chunks import chunk_counts, shared_out
from trainer.layout.shards import as_plan, resolve
from trainer.layout.splits import base
from trainer.models.describe import describe
from trainer.plan import MAX_CHUNKS, RECOMPUTATIONS

WAYS = [
    ("llama", {"tp": None}),
    ("olmo2", {"tp": None}),
    ("mixtral", {"tp": None}),
    ("mixtral", {"ep": None, "exchange": "gather"}),
    ("mixtral", {"ep": None, "exchange": "all_to_all"}),
]


def plan_of(world_size, way, **options):
    cut = {key: value or world_size for key, value in way.items()}
    ends = {name: {"tp": world_size, **options} for name in ("embed", "head")}
    return Plan(world_size=world_size, default=cut | options, blocks=ends)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, MAX_CHUNKS))
def test_chunks_have_each_token_once_and_none_is_empty(counts, chunks):
    cuts = chunk_counts(counts, chunks)
    by_member = list(zip(*cuts, strict=True))
    assert list(map(sum, by_member)) == counts and all(max(own) - min(own) <= 1 for own in by_member)
    assert len(cuts) == max(min(chunks, max(counts)), 1) and (all(map(any, cuts)) or not any(counts))


def test_the_first_gather_has_only_the_work_that_needs_no_chunk():
    assert shared_out(0.5, 0.25, 1) == [0.5] and shared_out(0.5, 0.25, 2) == [0.375] * 2
    assert shared_out(0.125, 0.75, 4) == [0.125, 0.25, 0.25, 0.25]


def every_count(worker):
    """The second batch has 2 tokens, so it has fewer chunks than the plan, and a third rank owns no token."""
    rng = random.Random(worker.world_size)
    for (family, way), recompute in product(WAYS, RECOMPUTATIONS):
        for chunks in (2, rng.choice([3, 4, 7, MAX_CHUNKS])):
            base.OVERLAP_ROWS, native = rng.choice([4, 1000]), worker.device.type == "cuda" or rng.random() < 0.5
            print(family, way, recompute, chunks, base.OVERLAP_ROWS, native, flush=True)
            batches = [random_batch(rng, 3, 7, padded=rng.random() < 0.5), random_batch(rng, 1, 2)]
            plan = plan_of(worker.world_size, way, recompute=recompute, chunks=chunks)
            model = make_model(family, num_hidden_layers=1, tie_word_embeddings=rng.random() < 0.5)
            assert_trains_like_one_process(worker, model, plan, batches, native=native)


@pytest.mark.parametrize("world_size", [2, 3])
def test_every_split_trains_like_one_process_at_any_count(on_ranks, world_size):
    on_ranks(world_size, every_count)


def hooked_on_one_rank(worker):
    """That rank runs the whole modules, and its peer the projections."""
    base.OVERLAP_ROWS, model = 4, make_model()
    for layer in model.model.layers if worker.rank else ():
        for projection in (layer.mlp.up_proj, layer.self_attn.q_proj):
            projection.register_forward_hook(lambda *_: None)
    for recompute in RECOMPUTATIONS:
        plan = plan_of(2, {"tp": 2}, chunks=3, recompute=recompute)
        assert_trains_like_one_process(worker, model, plan, [random_batch(random.Random(0), 3, 7)])


def test_ranks_may_differ_in_their_hooks(on_ranks):
    on_ranks(2, hooked_on_one_rank)


def with_dropout(worker):
    noisy = {
        "gpt2": {"attn_pdrop": 0.5, "resid_pdrop": 0.5},
        "mixtral": {"attention_dropout": 0.5, "router_jitter_noise": 0.5},
    }
    base.OVERLAP_ROWS, batch = 4, random_batch(random.Random(0), 3, 9)
    for family, way in [("gpt2", {"tp": 2}), *WAYS[2:]]:
        model, found = make_model(family, **noisy[family]), []
        for chunks, recompute in ((1, False), (3, False), (2, "light"), (4, True)):
            with Trainer(model, plan_of(2, way, chunks=chunks, recompute=recompute), sgd, precision="fp32") as trainer:
                found.append((trainer.step(batch).loss, trainer.full_state_dict()))
        for loss, weights in found[1:]:
            assert loss == pytest.approx(found[0][0], rel=1e-5)
            for name, weight in weights.items():
                assert_close(weight, found[0][1][name], name)


def test_chunks_change_no_dropout_mask(on_ranks):
    on_ranks(2, with_dropout)


def with_adapter_dropout(worker):
    """A hook makes a module run whole, a chunk at a time."""
    base.OVERLAP_ROWS, batch, found = 4, random_batch(random.Random(0), 3, 9), []
    for chunks, hooked, recompute in [(1, (), False), (3, (), "light"), (3, (0, 1), True), (4, (1,), False)]:
        model = make_model(num_hidden_layers=1)
        if worker.rank in hooked:
            model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *_: None)
        config = LoraConfig(r=2, target_modules=["up_proj", "down_proj"], lora_dropout=0.5, init_lora_weights=False)
        plan = Plan(world_size=2, blocks={"*.mlp": {"tp": 2, "chunks": chunks, "recompute": recompute}})
        with Trainer(get_peft_model(model, config), plan, sgd, precision="fp32") as trainer:
            result = trainer.step(batch)
            found.append((result.loss, result.grad_norm))
    assert found == [pytest.approx(found[0], rel=1e-5)] * 4


def test_nor_an_adapters(on_ranks):
    on_ranks(2, with_adapter_dropout)


def overlaps(worker):
    def beside(family, blocks, method):
        return products_beside(worker, Plan(world_size=2, blocks=blocks), method, family)

    mlp, head = ({name: {"tp": 2, "chunks": 3}} for name in ("layers.0.mlp", "head"))
    assert beside("mistral", mlp, "start_gather") == [2, 4, 6, 2, 4, 6]
    assert beside("mistral", mlp, "start_scatter") == [3, 2, 1, 18, 16, 14]  # 12 are the weights' gradients.
    for family, blocks, phases in (("mixtral", mlp, 2), ("mistral", head, 1)):
        gathers, scatters = (beside(family, blocks, method) for method in ("start_gather", "start_scatter"))
        # Only the first chunk's gather and the last one's scatter have nothing beside them.
        assert sum(map(bool, gathers)) == sum(map(bool, scatters)) == 2 * phases, (family, gathers, scatters)


def test_each_chunk_travels_beside_the_matmuls_of_another(on_ranks):
    on_ranks(2, overlaps)


def peaks(worker):
    found, ids = {}, torch.randint(100, (8, 64), generator=torch.Generator().manual_seed(0))
    for (number, (family, way)), recompute, chunks in product(enumerate(WAYS), RECOMPUTATIONS, (1, 4)):
        plan = plan_of(2, way, chunks=chunks, recompute=recompute)
        with Trainer(make_model(family), plan, precision="fp32") as trainer:
            trainer.step({"input_ids": ids})
            with meter(worker.device, [], 2**40) as memory:
                trainer.step({"input_ids": ids})
                found.setdefault((number, recompute), []).append(memory.read()[1])
    return found


@pytest.mark.parametrize("device_type", ["cpu"])  # On a GPU, cuBLAS's workspace outweighs a model this small.
def test_the_peak_does_not_rise(on_ranks):
    for found in on_ranks(2, peaks):
        risen = {case: four / one for case, (one, four) in found.items() if four > one}
        # Each chunk of an all-to-all has a spare row, which shows in a batch this small.
        assert all(WAYS[way][1].get("exchange") == "all_to_all" and rise < 1.005 for (way, _), rise in risen.items()), (
            risen
        )


def test_only_blocks_with_work_to_hide_an_exchange_behind_keep_their_chunks():
    shape = describe(make_todays("qwen3.5-moe", tie_word_embeddings=True))
    layout = resolve(Plan(world_size=2, default={"tp": 2, "chunks": 4}, blocks={"*.0.mlp": {"chunks": 4}}), shape)
    able = [b.name for b in shape.layer_blocks if (b.projected or b.kind == "mlp") and b.name != "layers.0.mlp"]
    assert layout.having("chunks") == dict.fromkeys([*able, "head"], 4) and "layers.0.attn" not in able
    assert resolve(as_plan(layout), shape) == layout
    assert not resolve(Plan(world_size=2, default={"cp": 2, "chunks": 4}), describe(make_model())).having("chunks")


@pytest.mark.parametrize("chunks", [0, MAX_CHUNKS + 1, 2.5, "4", True])
def test_a_bad_count_is_refused(chunks):
    with pytest.raises(ValueError, match="chunks"):
        Plan(world_size=2, default={"tp": 2, "chunks": chunks})
