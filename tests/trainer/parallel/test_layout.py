"""The pure arithmetic: layout, token cut, transfers and order, with no processes."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import make_model, random_groups, random_plan
from trainer import InputError, Plan
from trainer.layout import order
from trainer.layout.ranges import local_offset, partition
from trainer.layout.resolving import resolve
from trainer.layout.shape import Block, Param, Segment
from trainer.layout.splits import SPLITS
from trainer.layout.tokens import micro_batch_rows, micro_batch_sizes, rows_needed, shard_tokens
from trainer.layout.transfers import on_rank_zero, transfers
from trainer.models.describe import describe

SHAPES = {tied: describe(make_model(tie_word_embeddings=tied)) for tied in (False, True)}
seeds, worlds = st.integers(0, 10**6), st.integers(1, 9)


def random_layout(seed, world_size, tied=False):
    return resolve(random_plan(random.Random(seed), world_size, tied=tied), SHAPES[tied])


def indices(spans):
    return [index for span in spans for index in span]


@given(st.integers(0, 50), st.integers(0, 500), st.integers(1, 20))
def test_split_covers_evenly(start, length, parts):
    runs = partition(range(start, start + length), parts)
    assert indices(runs) == list(range(start, start + length))
    assert len(runs) == parts and max(map(len, runs)) - min(map(len, runs)) <= 1


@pytest.mark.parametrize(("units", "parts", "align"), [(14336, 3, 128), (128256, 7, 128), (1536, 5, 8), (53, 5, 1)])
def test_wide_blocks_are_cut_at_round_widths(units, parts, align):
    shards = SPLITS["tp"].units(Block("mlp", "mlp", units, ()), parts)
    assert indices(shards) == list(range(units))
    assert all(shard.start % align == 0 for shard in shards)
    assert max(map(len, shards)) <= units / parts * 17 / 16 + 1


def test_a_kv_head_goes_to_every_rank_with_one_of_its_heads():
    key = Param("k", (3 * 8, 36), 0, (Segment(3, 8),))
    assert [key.spans(heads, 9) for heads in (range(5), range(5, 9))] == [(range(16),), (range(8, 24),)]


@given(seeds, worlds, st.booleans())
def test_each_group_holds_a_whole_copy(seed, world_size, tied):
    layout = random_layout(seed, world_size, tied)
    for name, (block, param) in layout.params.items():
        for group in layout.groups[block.name]:
            assert {i for rank in group for i in indices(layout.held(name, rank))} == set(param.whole)


@given(seeds, worlds, st.booleans())
def test_buckets_sum_each_element_once_among_its_holders(seed, world_size, tied):
    layout = random_layout(seed, world_size, tied)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "BUCKET_ELEMENTS", 1500)
        buckets = order.gradient_buckets(layout)
    buckets += [bucket for block in layout.shape.blocks for bucket in order.zero_buckets(layout, block, True)]
    blocks = [block.name for block in layout.shape.blocks]
    seen = Counter()
    for bucket in buckets:
        for name, span in bucket.pieces:
            seen.update((name, index) for index in span)
            for index in (span[0], span[-1]):
                assert bucket.holders == tuple(r for r in range(world_size) if index in indices(layout.held(name, r)))
            assert blocks.index(bucket.after) <= blocks.index(layout.params[name][0].name), "launched too early"
    assert seen == Counter((name, index) for name, (_, param) in layout.params.items() for index in param.whole)


@given(seeds, worlds, st.booleans())
def test_under_zero_each_element_has_one_owner_who_holds_it(seed, world_size, tied):
    layout = random_layout(seed, world_size, tied)
    for name, (_, param) in layout.params.items():
        owners = layout.owners(name)
        assert all(set(indices(owners[rank])) <= set(indices(layout.held(name, rank))) for rank in range(world_size))
        if layout.zero_of(name):
            assert sorted(index for spans in owners for index in indices(spans)) == list(param.whole)


def test_a_plans_zero_serves_the_blocks_that_name_none():
    plan = Plan(world_size=2, zero=1, blocks={"*.mlp": {"zero": 3}, "*.attn": {"zero": 0}, "head": {"tp": 2}})
    layout = resolve(plan, SHAPES[False])
    stages = {name.removeprefix("model.").removeprefix("layers.0."): layout.zero_of(name) for name in layout.params}
    assert [stages[f"{part}.weight"] for part in ("embed_tokens", "self_attn.q_proj", "mlp.up_proj", "lm_head")] == [
        1,
        0,
        3,
        0,
    ]
    assert stages["mlp.up_proj.bias"] == stages["post_attention_layernorm.weight"] == 0


def test_a_rank_needs_only_its_groups_rows():
    layout = resolve(Plan(world_size=4, micro_batches=2, blocks={"*.mlp": {"tp": 2}}), SHAPES[False])
    assert [rows_needed(layout, rank, 8, 16) for rank in (0, 3)] == [[0, 1, 4, 5], [2, 3, 6, 7]]


@given(seeds, worlds, st.integers(1, 12), st.integers(1, 20))
def test_attention_groups_own_whole_sequences(seed, world_size, rows, seq_len):
    rng = random.Random(seed)
    attention = [tuple(range(g[0], g[-1] + 1) for g in random_groups(rng, world_size)) for _ in range(3)]
    cut = shard_tokens(attention, rows, seq_len)
    assert len(cut.owned) == world_size and indices(cut.owned) == list(range(rows * seq_len))
    assert all(a.stop == b.start for a, b in pairwise(cut.owned))
    assert all(cut.span(group).stop % seq_len == 0 for groups in attention for group in groups)


def test_one_sequence_is_shared_evenly_by_a_wide_group():
    assert shard_tokens([(range(4),)], 1, 10).counts(range(4)) == [3, 2, 3, 2]


@given(seeds, worlds)
def test_transfers_deliver_each_index_once_and_send_nothing_needlessly(seed, world_size):
    first, second = random_layout(seed, world_size), random_layout(seed + 1, world_size)
    for name, (_, param) in list(first.params.items())[::4]:
        after = second.holdings(name)
        for before in (first.holdings(name), on_rank_zero(param.whole, world_size)):
            landed = [[None] * len(indices(spans)) for spans in after]
            for move in transfers(before, after):
                start = local_offset(before[move.source], move.span)
                values = indices(before[move.source])[start : start + len(move.span)]
                assert move.source == move.target or not set(values) & set(indices(before[move.target]))
                for place, value in enumerate(values, local_offset(after[move.target], move.span)):
                    assert landed[move.target][place] is None
                    landed[move.target][place] = value
            assert landed == [indices(spans) for spans in after]


def test_a_piece_with_no_holder_is_named():
    with pytest.raises(LookupError, match="indices 4 to 7"):
        transfers([(range(4),), ()], [(range(8),), ()])


def test_data_parallelism_exchanges_no_tokens():
    collectives = list(order.step_order(resolve(Plan(world_size=4), SHAPES[False]), 8, 16))
    assert [(c.op, c.elements) for c in collectives] == [("all_reduce", SHAPES[False].elements), ("all_reduce", 4)]


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        ({"tp": 2}, "gs" + "gRs" + "gR" + "R"),
        ({"tp": 2, "chunks": 2}, "ggss" + "ggRss" + "ggR" + "R"),
        ({"tp": 2, "chunks": 8}, "ggggssss" + "ggggRssss" + "ggggR" + "R"),  # A rank has only 4 tokens.
    ],
)
def test_a_gradient_bucket_lets_the_next_blocks_tokens_go_first(monkeypatch, cut, expected):
    """In the backward: g gathers, s scatters, and R sums one attention's gradients, or ends the step."""
    monkeypatch.setattr(order, "BUCKET_ELEMENTS", 16 * 500)  # Both attentions would fit in one.
    layout = resolve(Plan(world_size=2, default=cut, blocks={"*.attn": {"tp": 1}}), SHAPES[False])
    letters = {"all_gather": "g", "reduce_scatter": "s", "all_reduce": "R"}
    assert "".join(letters[each.op] for each in order.step_order(layout, 2, 4)).endswith(expected)


def degrees(tied=False, **fields):
    layout = resolve(Plan(world_size=4, **fields), SHAPES[tied])
    return {name: [len(group) for group in groups] for name, groups in layout.groups.items()}, set(
        layout.having("recompute")
    )


def test_the_last_match_wins_whole():
    blocks = {"layers.*.mlp": {"groups": [[0, 1, 2], [3]], "recompute": True}, "layers.1.*": {"tp": 4}}
    found, recomputed = degrees(default={"tp": 2}, blocks=blocks)
    assert list(found.values()) == [[2, 2], [2, 2], [3, 1], [4], [4], [2, 2]]
    assert recomputed == {"layers.0.mlp"}


def test_tied_blocks_share_one_layout():
    assert degrees(tied=True, blocks={"head": {"tp": 4}})[0]["embed"] == [4]
    with pytest.raises(InputError, match="ties their weights"):
        degrees(tied=True, blocks={"head": {"tp": 4}, "embed": {"tp": 2}})


@given(st.integers(1, 300), st.integers(1, 300))
def test_the_micro_batches_sizes_are_known_without_listing_them(rows, micro_batches):
    listed, sizes = list(map(len, micro_batch_rows(rows, micro_batches))), micro_batch_sizes(rows, micro_batches)
    assert dict(sizes) == Counter(listed) and sizes[-1][0] == listed[-1]
