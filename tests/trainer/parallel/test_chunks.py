"""An exchange in chunks trains the same model, runs beside compute, and takes no more memory."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from profiles.memory import meter
from tests.tiny import make_model, random_batch
from tests.todays import TODAY, make_todays
from tests.trainer.parallel.test_overlap import aten, products_beside
from tests.trainer.reference import assert_close, assert_trains_like_one_process, sgd
from trainer import Attention, Family, Plan, Trainer, register_family
from trainer.blocks.attention import visibility
from trainer.blocks.attention.inputs import for_part
from trainer.families import FAMILIES
from trainer.layout.chunks import chunk_counts, of_whole_sequences, shared_out
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shape import Block, Kernel
from trainer.layout.splits import CONTEXT_PARALLEL, base
from trainer.models.describe import describe
from trainer.plan import MAX_CHUNKS, RECOMPUTATIONS

WAYS = [
    ("llama", {"tp": None}),
    ("olmo2", {"tp": None}),
    ("mixtral", {"tp": None}),
    ("mixtral", {"ep": None, "exchange": "gather"}),
    ("mixtral", {"ep": None, "exchange": "all_to_all"}),
    ("llama", {"cp": None}),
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


def registered(family="llama", **changes):
    """With a table that is not the built-in one, its modules run whole. So do those of any later model of the type."""
    register_family(family, Family(attn=Attention(inputs=("v_proj", "k_proj", "q_proj"))))
    return make_model(family, **changes)


def rows_of_each_kind(rows):
    rng = random.Random(rows)
    packed = torch.tensor([[*range(first := rng.randint(1, 9)), *range(9 - first)] for _ in range(rows)])
    plain, padded = (random_batch(rng, rows, 9, pads) for pads in (False, True))
    padded["attention_mask"][:: rows // 2] = 1  # So that one chunk needs no mask.
    return [plain, padded, plain | {"position_ids": packed}]


def every_mixer(worker):
    base.OVERLAP_ROWS, size = 4, worker.world_size
    cases = "qwen3.5", "qwen3-next", "deepseek-v2", "deepseek-v3", "gemma4-sharing", "nemotron-h", "mistral"
    for case, (recompute, chunks) in product(cases, zip(RECOMPUTATIONS, (4, 2, 3), strict=True)):
        model = make_todays(case) if case in TODAY else registered(case, sliding_window=4)
        plan = Plan(world_size=size, blocks={"*.attn": {"tp": size, "recompute": recompute, "chunks": chunks}})
        batches = rows_of_each_kind(4 * size)[: 3 - describe(model).recurrent]  # A stock hybrid leaks when packed.
        for batch in (*batches, random_batch(random.Random(0), 1, 2)):
            print(case, recompute, list(batch), flush=True)
            assert_trains_like_one_process(worker, model, plan, [batch])


def test_every_mixer_trains_like_one_process_in_chunks(on_ranks):
    on_ranks(3, every_mixer)


def by_heads(worker):
    visibility.TILE[worker.device.type], heads = 6, {"num_attention_heads": 12, "head_dim": 8}
    models = [make_model(**heads, num_key_value_heads=count) for count in (1, 3, 4, 12)]
    for model, chunks in product([*models, *map(make_todays, ("gpt-oss", "deepseek-v3", "gemma4-sharing"))], (2, 4)):
        for batch, recompute in zip(rows_of_each_kind(2), RECOMPUTATIONS, strict=True):
            plan = Plan(world_size=2, default={"cp": 2, "chunks": chunks, "recompute": recompute})
            assert_trains_like_one_process(worker, model, plan, [batch])


def test_cp_takes_its_heads_in_chunks_however_they_share_their_kv(on_ranks):
    on_ranks(2, by_heads)


@given(st.integers(1, 8), st.integers(1, 7), st.integers(2, 8), st.integers(1, 9))
def test_cp_sends_each_head_once_at_any_count(kv_heads, readers, size, chunks):
    block = Block("attn", "attn", max(kv_heads * readers, size * kv_heads), (), kernel=Kernel(kv_heads, 4, 2))
    (whole,), parts = (CONTEXT_PARALLEL.heads(block, size, count) for count in (1, chunks))
    for one, own in zip(whole, zip(*parts, strict=True), strict=True):
        assert [head for part in own for head in part.queries] == list(one.queries) and all(p.queries for p in own)
        assert [head for part in own for head in part.sent] == list(one.read)
        held = Counter(head // (block.units // kv_heads) for head in one.queries)
        assert all(len(part.read) == 1 or len(part.queries) == sum(map(held.get, part.read)) for part in own)


def test_a_whole_mixer_has_only_chunks_of_whole_sequences():
    cases = ([40, 40], 4), ([40, 20, 0], 4), ([60, 60], 4), ([15, 15], 3), ([30, 40], 2)
    assert [of_whole_sequences(counts, chunks, 10) for counts, chunks in cases] == [4, 2, 3, 1, 1]


def test_a_mixer_gets_its_chunks_arguments_only_if_the_layer_has_passed_on_its_own():
    cos, sin, mask, own_cos, own_sin = (torch.zeros(1) for _ in range(5))
    whole, part = ((mask,), {"table": (cos, sin), "on": True}), ((None,), {"table": (own_cos, own_sin), "on": True})
    args, kwargs = for_part(((sin,), {"mask": mask, "window": 3}), whole, part)
    assert args[0] is own_sin and kwargs == {"mask": None, "window": 3}
    assert [for_part(((made,), {}), whole, part) for made in (mask + 0, [mask], {})] == [None] * 3
    assert for_part(((), {}), whole, ((None,), part[1] | {"on": False})) is None
    assert for_part(((None,), {}), part, whole) is None


def hooked_on_one_rank(worker):
    """That rank runs the whole modules, and its peer the projections."""
    base.OVERLAP_ROWS, model = 4, make_model()
    for layer in model.model.layers if worker.rank else ():
        for projection in (layer.mlp.up_proj, layer.self_attn.q_proj):
            projection.register_forward_hook(lambda *_: None)
    for recompute in RECOMPUTATIONS:
        plan = plan_of(2, {"tp": 2}, chunks=3, recompute=recompute)
        assert_trains_like_one_process(worker, model, plan, [random_batch(random.Random(0), 3, 7)])
    padded = random_batch(random.Random(0), 4, 9, padded=True)
    assert not padded["attention_mask"][3, 0]
    for case, path, way in (("qwen3.5", "linear_attn.in_proj_z", "tp"), ("deepseek-v3", "self_attn.q_a_proj", "cp")):
        model = make_todays(case)
        if worker.rank:
            model.model.layers[0].get_submodule(path).register_forward_hook(lambda *_: None)
        plan = Plan(world_size=2, default={way: 2, "chunks": 2, "recompute": "light"})
        assert_trains_like_one_process(worker, model, plan, [padded])


def by_position(layer, hidden, attention_mask=None, **_):
    hidden = hidden + layer.linear_attn(layer.input_layernorm(hidden), None, attention_mask)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def with_a_layer_of_its_own(worker):
    first = (model := make_todays("qwen3.5")).model.layers[0]
    first.__class__ = type("Own", (type(first),), {"forward": by_position})
    batch = random_batch(random.Random(0), 4, 9, padded=True)
    assert_trains_like_one_process(worker, model, Plan(world_size=2, default={"tp": 2}), [batch])


def test_padding_is_cleared_however_a_layer_passes_the_mask(on_ranks):
    on_ranks(2, with_a_layer_of_its_own)


def test_ranks_may_differ_in_their_hooks(on_ranks):
    on_ranks(2, hooked_on_one_rank)


def with_dropout(worker):
    noisy = {
        "gpt2": {"attn_pdrop": 0.5, "resid_pdrop": 0.5},
        "mixtral": {"attention_dropout": 0.5, "router_jitter_noise": 0.5},
    }
    base.OVERLAP_ROWS, batch = 4, random_batch(random.Random(0), 3, 9)
    for family, way in [("gpt2", {"tp": 2}), *WAYS[2:5]]:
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


def masks_made_again(worker):
    """Chunks of heads or of sequences draw other masks than one call does, but a recomputation draws the same."""
    batch = random_batch(random.Random(0), 4, 9)
    for make, way in ((make_model, {"cp": 2}), (registered, {"tp": 2})):
        model, found = make(attention_dropout=0.5), []
        for recompute in RECOMPUTATIONS:
            with Trainer(model, plan_of(2, way, chunks=2, recompute=recompute), sgd, precision="fp32") as trainer:
                trainer.step(batch)
                found.append(trainer.full_state_dict())
        for weights, name in product(found[1:], found[0]):
            assert_close(weights[name], found[0][name], name)


def test_a_mixer_in_chunks_is_recomputed_with_its_own_dropout_masks(on_ranks):
    on_ranks(2, masks_made_again)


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
    def beside(family, blocks, method, *more):
        return products_beside(worker, Plan(world_size=2, blocks=blocks), method, family, more)

    mlp, head = ({name: {"tp": 2, "chunks": 3}} for name in ("layers.0.mlp", "head"))
    assert beside("mistral", mlp, "start_gather") == [2, 4, 6, 2, 4, 6]
    assert beside("mistral", mlp, "start_scatter") == [3, 2, 1, 18, 16, 14]  # 12 are the weights' gradients.
    names = product(("flash_attention_for_cpu", "efficient_attention"), ("", "_backward"))
    kernels = [getattr(aten, f"_scaled_dot_product_{name}{phase}") for name, phase in names]
    by_heads = beside("llama", {"layers.0.attn": {"cp": 2, "chunks": 3}}, "start_all_to_all", *kernels)
    assert by_heads == [0, 1, 2, 2, 1, 0] * 2
    embed, mixer = ({name: {"tp": 2, "chunks": 2}} for name in ("embed", "layers.0.attn"))
    assert beside("mistral", embed, "start_scatter", aten.index_select) == [2, 1]
    assert beside("mistral", embed, "start_gather", aten.index_add_) == [1, 2]
    for case in ("qwen3.5", "deepseek-v3"):
        assert all(beside(case, mixer, "start_gather")) and all(beside(case, mixer, "start_scatter"))
    registered()
    for case in ("llama", "nemotron-h", "gemma4-sharing"):
        gathers, scatters = (beside(case, mixer, method) for method in ("start_gather", "start_scatter"))
        assert list(map(bool, gathers + scatters)) == [False, True] * 2 + [True, False] * 2, (case, gathers, scatters)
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


def test_a_plan_keeps_its_chunks():
    shape = describe(make_todays("qwen3.5-moe", tie_word_embeddings=True))
    layout = resolve(Plan(world_size=2, default={"tp": 2, "chunks": 4}, blocks={"*.0.mlp": {"chunks": 4}}), shape)
    assert layout.having("chunks") == {block.name: 4 for block in shape.blocks if block.name != "layers.0.mlp"}
    assert resolve(as_plan(layout), shape) == layout


def test_a_whole_mixer_with_a_norm_over_all_heads_has_none(monkeypatch):
    table = FAMILIES["olmo2"]
    monkeypatch.setitem(FAMILIES, "olmo2", replace(table, attn=replace(table.attn, inputs=table.attn.inputs[::-1])))
    layout = resolve(Plan(world_size=2, default={"tp": 2, "chunks": 4}), describe(make_model("olmo2")))
    assert {name.rpartition(".")[2] for name in layout.having("chunks")} == {"embed", "mlp", "head"}


@pytest.mark.parametrize("chunks", [0, MAX_CHUNKS + 1, 2.5, "4", True])
def test_a_bad_count_is_refused(chunks):
    with pytest.raises(ValueError, match="chunks"):
        Plan(world_size=2, default={"tp": 2, "chunks": chunks})
