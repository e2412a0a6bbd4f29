"""Neighbourhoods hold the k nearest rows and all that tie, with duplicates as one entry."""

from collections import Counter

import numpy as np
import oracle
import pytest
from samples import documents

from nearkin.algorithms.config import SearchParams
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.search.ties import Neighborhoods

N_QUERIES = 12
DATA = {
    "distinct": lambda rng: (rng.normal(size=(80, 3)), "euclidean"),
    "tied": lambda rng: (rng.integers(0, 4, (80, 3)), "manhattan"),
    "duplicates": lambda rng: (rng.integers(0, 8, (2500, 3)), "manhattan"),
    "no overlap": lambda rng: (documents(rng, 120, 3000, 2), "cosine"),
}


def build(rows, metric="euclidean"):
    return FrozenIndex.build(rows, metric, None, SearchParams())


def leave_one_out_ids(index, queries):
    return index.leave_one_out_ids(index.ids()).part(queries)


def entry_ids(index, entry):
    if entry >= 0:
        return [entry]
    groups = index.duplicate_sets
    if groups is None or ~entry == len(groups.representatives):  # The group of all rows.
        return index.ids().tolist()
    return groups.members[groups.starts[~entry] : groups.starts[~entry + 1]].tolist()


def expand(index, batch, position):
    """Give one query's (id, distance) pairs, with groups spelled out and subtractions made."""
    pairs = Counter()
    for column in range(batch.counts[position]):
        size = batch.sizes[position, column]
        if size == 0:
            continue
        ids = entry_ids(index, batch.entries[position, column])
        assert len(ids) == abs(size)
        for row in ids:
            pairs[row, batch.distances[position, column]] += np.sign(size)
    assert set(pairs.values()) <= {0, 1}
    return {pair for pair, count in pairs.items() if count}


class Case:
    """The first rows of an index as queries, which may leave themselves out."""

    def __init__(self, name, leave_one_out):
        rows, metric = DATA[name](np.random.default_rng(0))
        self.index = build(rows, metric)
        self.queries = self.index.validate(rows[:N_QUERIES])
        self.distances = oracle.distances(rows[:N_QUERIES], rows, metric)
        self.left_out = None
        if leave_one_out:
            self.left_out = leave_one_out_ids(self.index, slice(N_QUERIES))
            np.fill_diagonal(self.distances, np.inf)

    def search(self, k):
        return list(self.index.neighborhoods(self.queries, k, True, self.left_out))

    def assert_nearest(self, batches, k):
        positions = np.concatenate([batch.positions() for batch in batches])
        assert sorted(positions) == list(range(N_QUERIES))
        for batch in batches:
            for position, query in enumerate(batch.positions()):
                distances = self.distances[query]
                nearest = np.sort(distances)[:k]
                is_inside = distances <= nearest[-1]
                expected = {(row, distances[row]) for row in np.flatnonzero(is_inside)}
                assert expand(self.index, batch, position) == expected
                np.testing.assert_array_equal(batch.ranked_distances(k)[position], nearest)
                assert batch.next_distances[position] == distances[~is_inside].min(initial=np.inf)


@pytest.mark.parametrize("k", [1, 4, 15])
@pytest.mark.parametrize("leave_one_out", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_a_search_finds_every_row_up_to_the_kth_distance(name, leave_one_out, k):
    case = Case(name, leave_one_out)
    case.assert_nearest(case.search(k), k)


@pytest.mark.parametrize("k", [1, 4, 15])
@pytest.mark.parametrize("leave_one_out", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_nearest_narrows_a_search_to_a_smaller_k(name, leave_one_out, k):
    case = Case(name, leave_one_out)
    case.assert_nearest([batch.nearest(k) for batch in case.search(15)], k)


@pytest.fixture
def two_groups():
    """Give an index of 1,500 rows at 0, and 1,500 at 1."""
    return build(np.repeat([[0.0], [1.0]], 1500, axis=0))


def test_duplicates_are_one_entry(two_groups):
    (batch,) = two_groups.neighborhoods(two_groups.validate([[0.9]]), 5)
    assert batch.counts.tolist() == [1]
    assert batch.entries[0, 0] == ~1
    assert batch.sizes[0, 0] == 1500


def test_a_row_that_is_left_out_is_subtracted_before_its_group(two_groups):
    left_out = leave_one_out_ids(two_groups, slice(7, 8))
    (batch,) = two_groups.neighborhoods(two_groups.validate([[0.0]]), 5, left_out=left_out)
    assert batch.counts.tolist() == [2]
    assert batch.entries[0, :2].tolist() == [7, ~0]
    assert batch.sizes[0, :2].tolist() == [-1, 1500]


def test_sparse_rows_that_share_no_column_are_one_entry():
    batches = Case("no overlap", leave_one_out=False).search(100)
    assert all(batch.has_all_rows_set for batch in batches)
    for batch in batches:
        assert np.count_nonzero(batch.sizes == 120, axis=1).tolist() == [1] * len(batch.counts)


@pytest.fixture
def with_subtraction():
    """Give the example of the class's docstring: row 7 is subtracted from a group of three."""
    return Neighborhoods(
        queries=slice(0, 1),
        distances=np.array([[0, 0, 1.5]]),
        entries=np.array([[7, ~0, 2]]),
        sizes=np.array([[-1, 3, 1]]),
        counts=np.array([3]),
        next_distances=np.array([4.0]),
    )


def test_rows_are_counted_and_ranked_after_the_subtraction(with_subtraction):
    assert with_subtraction.row_counts().tolist() == [[0, 2, 1]]
    assert with_subtraction.ranked_distances(3).tolist() == [[0, 0, 1.5]]


@pytest.mark.parametrize(
    ("k", "entries", "next_distance"), [(1, [7, ~0], 1.5), (2, [7, ~0], 1.5), (3, [7, ~0, 2], 4)]
)
def test_nearest_keeps_a_group_and_its_subtraction_together(
    with_subtraction, k, entries, next_distance
):
    nearest = with_subtraction.nearest(k)
    assert nearest.entries.tolist() == [entries]
    assert nearest.counts.tolist() == [len(entries)]
    assert nearest.next_distances.tolist() == [next_distance]
