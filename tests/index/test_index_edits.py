"""Adding, removing and allowing the rows of an `Index`."""

import pickle

import numpy as np
import pytest

import nearkin as nk
from nearkin.index.core.segment import Segment


def test_adding_one_row_at_a_time_rebuilds_each_a_few_times(monkeypatch):
    built = []
    build = Segment.build
    monkeypatch.setattr(
        Segment,
        "build",
        lambda rows, *rest, **named: built.append(len(rows)) or build(rows, *rest, **named),
    )
    rows = np.random.default_rng(0).normal(size=(3000, 2048)).astype(np.float32)
    index = nk.Index(rows[:0], algorithm="brute")
    for row in rows:
        index.add(row[None])
    assert sum(built) < 30 * len(rows)
    assert len(index._frozen._snapshot.segments) <= 5
    assert index.search(rows[::300], 1)[1].ravel().tolist() == list(range(0, 3000, 300))


def test_allow_takes_ids_or_a_mask_by_id():
    index = nk.Index([[0], [1], [2], [3]])
    index.remove(0)
    for allow in [3, 0, 2, 3], {0, 2, 3}, np.array([True, False, True, True]):
        assert index.search([[0]], 2, allow=allow)[1].tolist() == [[2, 3]]
    assert index.within([[0]], 9, allow=[])[1][0].tolist() == []
    for allow, message in (
        ([2], "k=2 is more than the 1 rows allowed"),
        ([2, 9], "id 9"),
        ([True] * 3, "each of the 4 ids"),
    ):
        with pytest.raises(ValueError, match=message):
            index.search([[0]], 2, allow=allow)


def test_pickling_leaves_an_approximate_index_as_it_was():
    rows = np.random.default_rng(0).normal(size=(3000, 24))
    index = nk.Index(rows, algorithm="graph", recall=0.5)
    index.remove(range(0, 3000, 3))
    before = index.search(rows[:300] + 0.5, 10)
    again = pickle.loads(pickle.dumps(index))
    np.testing.assert_array_equal(index.search(rows[:300] + 0.5, 10), before)
    np.testing.assert_array_equal(again.ids, index.ids)
    assert (again.n_features, again.is_sparse, again.algorithm) == (24, False, "graph")


def test_ids_never_change_or_return():
    index = nk.Index([[0], [1], [2]])
    index.remove([0, 2])
    assert index.add([[0]]).tolist() == [3]
    assert index.search([[0]], 2)[1].tolist() == [[3, 1]]
