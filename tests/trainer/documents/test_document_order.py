"""Which documents a step that is sized in tokens takes."""

import pickle
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.data import documents
from trainer.data.documents import DocumentOrder, shuffled_places


def order_of(folder, lengths, tokens, seed=0):
    np.append(0, np.cumsum(lengths)).astype("<i8").tofile(path := Path(folder, "edges.bin"))
    return DocumentOrder(path, tokens, seed)


@given(st.lists(st.integers(1, 30) | st.integers(1, 500), min_size=1, max_size=60), st.integers(2, 200))
def test_each_epoch_has_each_document_once_in_steps_of_about_the_asked_size(lengths, tokens):
    with tempfile.TemporaryDirectory() as folder:
        order = order_of(folder, lengths, tokens)
        for epoch in range(2):
            steps = [order.spans(*order.documents(s)) for s in range(order.steps_in(epoch), order.steps_in(epoch + 1))]
            assert sorted(np.concatenate([starts for starts, _ in steps])) == order.edges[:-1].tolist()
            assert all(2 * own.sum() >= tokens for _, own in steps[:-1])
            assert all(own.sum() <= tokens or 2 * own[:-1].sum() < tokens for _, own in steps)
        # A worker that resumes at a later step, or shuffles fewer at a time, finds the same.
        with patch.object(documents, "SHUFFLED_AT_ONCE", 3):
            last, other = order.steps_in(2), pickle.loads(pickle.dumps(order))
            assert [other.documents(step) for step in range(last, -1, -1)][::-1] == list(
                map(order.documents, range(last + 1))
            )


def test_the_order_is_that_of_stored_runs(tmp_path):
    assert shuffled_places(np.arange(8), 1000, "0 0").tolist() == [849, 250, 315, 258, 824, 549, 585, 405]
    order = order_of(tmp_path, range(1, 41), 100, seed=7)
    assert order.spans(*order.documents(11))[1].tolist() == [32, 37]


def test_another_seed_or_epoch_has_another_order():
    orders = [shuffled_places(np.arange(50), 50, key).tolist() for key in ("0 0", "0 1", "1 0")]
    assert len(set(map(tuple, orders))) == 3 and all(sorted(each) == list(range(50)) for each in orders)
