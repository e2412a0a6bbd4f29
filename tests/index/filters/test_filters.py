"""What is built for filters, and their errors. `test_stateful` checks every kind's answers."""

import gc
import tracemalloc

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.algorithms.collector import NO_ROW
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.filters import shared as shared_filters
from nearkin.index.filters.parse import make_filter

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(6000, 8))
QUERIES = RNG.normal(size=(40, 8))
MATRIX = oracle.distances(QUERIES, ROWS)


@pytest.fixture
def copies(monkeypatch):
    sizes = []
    copy_of = FrozenIndex.copy_of
    monkeypatch.setattr(
        FrozenIndex, "copy_of", lambda *given: sizes.append(len(given[1])) or copy_of(*given)
    )
    return sizes


def test_a_filter_that_is_used_again_is_indexed_once_and_known_by_its_content(copies):
    index, mask = nk.Index(ROWS), ROWS[:, 0] > 1
    for _ in range(2):
        for query in range(len(QUERIES)):
            found = index.search(QUERIES[[query]], 5, allow=mask)
            oracle.assert_nearest(found, MATRIX[[query]][:, mask], 5, np.flatnonzero(mask))
        sizes = [*copies[:-1], np.count_nonzero(mask)]
        assert copies == sizes
        mask[:3000] = False  # The same array, with other content.
    assert len(copies) == 2


def test_a_tags_index_follows_edits_without_being_built_again(copies):
    index = nk.Index(ROWS, tags=np.arange(6000) % 20)
    index.search(QUERIES, 1, tags=3)
    index.add([QUERIES[0]], tags=[3])
    index.update([3], [QUERIES[1]])
    index.update([4], [QUERIES[2]])
    assert index.search(QUERIES, 1, tags=3)[1][:2, 0].tolist() == [6000, 3]
    index.remove(6000)
    assert 6000 not in index.search(QUERIES, 1, tags=3)[1]
    assert copies == [300]


def test_filters_that_exclude_all_the_rows_near_each_query():
    masks = (
        np.quantile(MATRIX, np.linspace(0.001, 0.99, len(QUERIES)), axis=1).diagonal()[:, None]
        < MATRIX
    )
    for allow in masks, sparse.csr_array(masks):
        found = nk.Index(ROWS).search(QUERIES, 10, allow=allow)
        oracle.assert_nearest(found, np.where(masks, MATRIX, np.inf), 10)


@pytest.mark.parametrize("metric", ["precomputed", lambda a, b: float(np.abs(a - b).sum())])
def test_a_filter_for_each_query_under_the_users_distances(metric):
    matrix = oracle.distances(ROWS[:60], ROWS[:60], "manhattan")
    rows = matrix if metric == "precomputed" else ROWS[:60]
    masks = np.random.default_rng(1).random((60, 60)) < 0.5
    ids = nk.Index(rows, metric).search(rows, 3, allow=masks)[1]
    np.testing.assert_array_equal(ids, oracle.nearest(np.where(masks, matrix, np.inf), 3)[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tags": ["a", "b"]}, "1 rows allowed for query 1; lower k, or pass ragged=True"),
        ({"tags": "c"}, "0 rows allowed"),
        ({"tags": ["a"] * 3}, "each of the 2 queries"),
        ({"tags": 1}, "tags are text"),
        ({"tags": {"a", "b"}}, "tags is a set"),
        ({"allow": pd.Series([None, True, True], dtype="boolean")}, "has <NA> at 0"),
        ({"allow": np.ones((2, 3), int)}, "matrix of booleans"),
        ({"allow": [[0, 1], [2]]}, "matrix of booleans"),
        ({"allow": np.ones((3, 3), bool)}, "each of the 2 queries"),
        ({"allow": np.ones((2, 3), bool), "tags": "a"}, "not both"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.Index([[0], [1], [2]], tags=["a", "a", "b"]).search([[0], [1]], 2, **arguments)


def test_tags_need_an_index_with_tags():
    with pytest.raises(ValueError, match="no tags"):
        nk.Index([[0]]).search([[0]], 1, tags=1)


def test_a_mask_may_be_a_sparse_row_or_a_column_of_objects():
    mask = np.array([False, False, True])
    for allow in sparse.csr_array([mask, ~mask])[0], pd.Series(mask, dtype=object):
        assert nk.Index([[0], [1], [2]]).search([0], 1, allow)[1].tolist() == [2]


def bytes_kept(call):
    """Give the memory that a call leaves in use."""
    tracemalloc.start()
    try:
        call()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_searching_each_tag_leaves_rows_on_disk(tmp_path):
    rows = np.random.default_rng(0).normal(size=(4000, 128))
    np.save(tmp_path / "rows.npy", rows)
    tags = np.arange(4000) % 20
    matrix = oracle.distances(rows[:20], rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    warm, index = (nk.Index(mapped, copy=False, tags=tags) for _ in range(2))

    def search(index, some_tags):
        for tag in some_tags:
            for size in 20, 1:
                found = index.search(rows[:size], 3, tags=tag)
                own = np.flatnonzero(tags == tag)
                oracle.assert_nearest(found, matrix[:size, own], 3, own)

    search(warm, [0] * 12)  # This loads the kernels.
    assert bytes_kept(lambda: search(index, range(20))) < rows.nbytes / 4


def test_the_tags_of_removed_rows_leave_memory():
    index = nk.Index([[0.0]], tags=["kept"])

    def churn(n_rounds):
        for _ in range(n_rounds):
            tags = [f"{index._frozen.next_id + at:0200}" for at in range(100)]
            index.remove(index.add(np.ones((len(tags), 1)), tags=tags))

    churn(2)
    assert bytes_kept(lambda: churn(30)) < 100_000
    assert index.search([1], 1, tags="kept")[1].tolist() == [0]


def test_a_large_index_remembers_fewer_filters(monkeypatch):
    monkeypatch.setattr(shared_filters, "_MIN_IDS", 0)
    warm, index = nk.Index(ROWS), nk.Index(ROWS)
    masks = np.random.default_rng(0).random((32, len(ROWS))) < 0.9
    warm.search(QUERIES, 1, masks[0])
    index.search(ROWS, 1)  # This builds its structure, which is not to be counted.
    kept = bytes_kept(lambda: [index.search(QUERIES, 1, mask) for mask in masks])
    assert kept < 100 * len(ROWS)


GRID = np.random.default_rng(2).integers(0, 3, (2400, 3)).astype(float)  # Full of ties.
GRID_TAGS = np.where(np.arange(2400) < 60, np.arange(2400) // 3, 20)
OWN_IDS = np.arange(0, 120, 3)
GRID_MASKS = np.random.default_rng(3).random((40, 2400)) < np.geomspace(2e-4, 0.9, 40)[:, None]
GRID_MASKS[20:] = GRID_MASKS[30]  # These queries share a filter.


@pytest.mark.parametrize("own_ids", [None, OWN_IDS], ids=["new queries", "own rows"])
@pytest.mark.parametrize(
    ("allow", "tags", "masks"),
    [
        (None, None, True),
        ([0, 3, 4], None, np.isin(np.arange(2400), [0, 3, 4])),
        (GRID_MASKS[30], None, GRID_MASKS[30]),
        (GRID_MASKS, None, GRID_MASKS),
        (None, GRID_TAGS[OWN_IDS], GRID_TAGS[OWN_IDS, None] == GRID_TAGS),
    ],
    ids=["none", "few ids", "mask", "matrix", "tags"],
)
def test_every_kind_of_filter_gives_the_oracles_answers(allow, tags, masks, own_ids):
    queries, k = GRID[OWN_IDS], 5
    allowed = make_filter(nk.Index(GRID, tags=GRID_TAGS)._labeled, 40, allow, tags)
    matrix = np.where(masks, oracle.distances(queries, GRID), np.inf)
    np.testing.assert_array_equal(allowed.counts(40), np.isfinite(matrix).sum(axis=1))
    found = allowed.within(queries, np.ones(40))
    oracle.assert_within(found.arrays(), matrix, 1)

    if own_ids is not None:
        matrix[np.arange(40), own_ids] = np.inf
    distances, ids = oracle.nearest(matrix, k)
    expected = distances, np.where(np.isfinite(distances), ids, NO_ROW)
    np.testing.assert_equal(allowed.nearest(queries, k, own_ids), expected)

    counts, answered = np.isfinite(matrix).sum(axis=1), []
    for found, capped_k, index in allowed.neighborhoods(queries, k, own_ids):
        for at, query in enumerate(found.positions()):
            answered.append(query)
            assert capped_k == min(k, counts[query])
            votes, sets = np.zeros(len(GRID), int), index.duplicate_sets
            used = at, slice(found.counts[at])
            for entry, size in zip(found.entries[used], found.sizes[used], strict=True):
                if entry < 0:
                    votes[sets.members[sets.starts[~entry] : sets.starts[~entry + 1]]] += 1
                elif size:
                    votes[entry] += size
            is_inside = matrix[query] <= distances[query, capped_k - 1]
            np.testing.assert_array_equal(votes, is_inside)
            assert found.next_distances[at] == matrix[query][~is_inside].min(initial=np.inf)
    assert sorted(answered) == np.flatnonzero(counts).tolist()
