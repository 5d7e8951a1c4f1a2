"""The placement of documents, as pure arithmetic."""

from functools import cache
from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.report import MODELS
from trainer import Plan
from trainer.layout.documents.dealing import LEAST_PART, MOST_TOKENS, SLACK, TOLERANCE
from trainer.layout.documents.step import Placer, exchanging_pools
from trainer.layout.documents.work import Documents
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model

LENGTHS = st.lists(st.integers(1, 300) | st.integers(1, 40_000), min_size=1, max_size=80)
SHARES = st.lists(st.integers(1, 3), min_size=1, max_size=9)


@cache
def llama():
    return find_model(MODELS / "llama-8b.json", weights=False).shape


def placer_of(**fields):
    return Placer(resolve(Plan(**fields), llama()))


def documents_of(lengths):
    lengths = np.array(lengths)
    return Documents(lengths.cumsum() - lengths, lengths, lengths - 1)


def placed(lengths, turned=False, **fields):
    return placer_of(**fields).place(documents_of(lengths), np.arange(len(lengths)), 0, turned)


def rank_costs(placer, pieces, ranks):
    """Counts each rank's arithmetic from its pieces, with nothing that the placement has worked out."""
    stops = pieces.offsets + pieces.sizes
    costs = placer.rates.costs(stops, stops) - placer.rates.costs(pieces.offsets, pieces.offsets)
    return np.array([costs[pieces.numbers(pieces.shards.owned[rank])].sum() for rank in range(ranks)])


@given(LENGTHS, SHARES, st.booleans())
def test_each_token_is_placed_once_and_no_rank_has_much_over_its_share(lengths, shares, turned):
    pieces = placed(lengths, turned, world_size=len(shares), shares=shares).pieces
    assert sorted(pieces.places(documents_of(lengths).firsts)) == list(range(sum(lengths)))
    assert {span.stop for span in pieces.shards.owned} <= set(pieces.edges.tolist())
    most = sum(lengths) * np.array(shares) / sum(shares) * MOST_TOKENS + 2 * LEAST_PART
    assert (pieces.shards.counts(range(len(shares))) <= most).all()


@given(LENGTHS, st.integers(1, 6), st.integers(1000, 50_000))
def test_a_micro_batch_has_no_more_than_the_plan_allows_or_one_document(lengths, count, most):
    parts = placer_of(world_size=1, micro_batches=count).micro_batches(documents_of(lengths), count * most)
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert max(np.array(lengths)[own].sum() for own in parts) <= max(most * (1 + SLACK), *lengths)


def test_heavy_tailed_lengths_are_balanced_and_only_the_long_ones_are_split():
    rng = np.random.default_rng(0)
    for ranks in (2, 8, 64):
        lengths = np.minimum(rng.lognormal(6.4, 1.5, 20 * ranks).astype(int) + 2, 2**17)
        lengths[0] = 2**16
        placer, (pieces, slowest) = placer_of(world_size=ranks), placed(lengths, world_size=ranks)
        costs = rank_costs(placer, pieces, ranks)
        assert costs.max() < (1 + 2 * TOLERANCE) * costs.mean() and abs(slowest / costs.max() / ranks - 1) < 0.01
        assert 0 < len(split := set(pieces.documents[~pieces.whole])) < len(lengths) / 10
        assert lengths[list(split)].min() > 2 * np.median(lengths)


def test_middling_documents_beside_a_very_long_one_do_not_overfill_a_rank():
    for seed, ranks in product(range(10), (16, 64)):
        lengths = np.append(2**17, np.random.default_rng(seed).lognormal(6.4, 1.2, 3 * ranks).astype(int) + 2)
        counts = placed(lengths, world_size=ranks).pieces.shards.counts(range(ranks))
        assert max(counts) <= MOST_TOKENS * lengths.sum() / ranks + LEAST_PART


def test_a_slow_rank_gets_its_share_of_the_cost():
    fields = {"world_size": 3, "shares": [2, 1, 2]}
    costs = rank_costs(placer_of(**fields), placed([50_000, *[700] * 60], **fields).pieces, 3)
    np.testing.assert_allclose(costs / costs.sum(), [0.4, 0.2, 0.4], rtol=0.04)


def test_a_pipelines_micro_batches_have_equal_cost():
    placer = placer_of(world_size=2, micro_batches=4, stages=[{"ranks": [r], "layers": 16} for r in (0, 1)])
    documents = documents_of([6000, 5000, 3000, *range(20, 1000, 7)])
    costs = placer.rates.costs(documents.lengths, documents.scored)
    totals = [costs[own].sum() for own in placer.micro_batches(documents, documents.lengths.sum())]
    assert len(totals) == 4 and max(totals) < 1.02 * min(totals)


def test_equal_documents_stay_whole_and_an_audit_moves_each_to_another_rank():
    usual, turned = (placed([4096] * 4, each, world_size=4).pieces for each in (False, True))
    assert usual.whole.all() and turned.whole.all() and (usual.documents != turned.documents).all()


def test_a_pool_is_made_of_whole_groups():
    layout = resolve(Plan(world_size=168, default={"tp": 8}, blocks={"layers.0.attn": {"tp": 3}}), llama())
    assert exchanging_pools(layout) == [range(72), range(72, 120), range(120, 168)]
    assert exchanging_pools(resolve(Plan(world_size=8, default={"tp": 8}), llama())) == []
