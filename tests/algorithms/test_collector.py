"""The collector keeps what a plain sort would, in each of its three forms."""

import numba
import numpy as np
import pytest

from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import SearchRequest, SearchResult
from nearkin.algorithms.collector import MAX_SORTED_LIST, NO_ROW

# Around the edges of a vector, and of the change from a sorted list to a heap.
K_VALUES = [1, 2, 7, 8, 9, 33, MAX_SORTED_LIST, MAX_SORTED_LIST + 1, 400]
N_QUERIES = 3
N_ROWS = 600


@numba.njit
def add_all(collector, matrix, order):
    for row in order:
        for query in range(matrix.shape[0]):
            collector.add(query, matrix[query, row], row)


@numba.njit
def allowed_mask(collector, first, count):
    return collector.allowed_mask(first, count)


@numba.njit
def competitive_mask(collector, distance, first):
    return collector.competitive_mask(0, distance, first)


def tied_distances(n_rows=N_ROWS):
    return np.random.default_rng(0).integers(0, 40, (N_QUERIES, n_rows)) / 4


def shuffled_id_map():
    """Give ids in another order than the rows, with a fifth of the rows left out."""
    rng = np.random.default_rng(1)
    return read_only(np.where(rng.random(N_ROWS) < 0.2, -1, 3 * rng.permutation(N_ROWS)))


def collect(request, matrix):
    collector = request.collector(len(matrix))
    add_all(collector, matrix, np.random.default_rng(2).permutation(matrix.shape[1]))
    result = SearchResult.empty(len(matrix), request.capacity)
    result.put(slice(None), collector)
    return collector, result


def pairs_of(result, query):
    return list(zip(result.distances[query].tolist(), result.rows[query].tolist(), strict=True))


def sorted_pairs(distances, id_map=()):
    ids = id_map if len(id_map) else range(len(distances))
    return sorted(pair for pair in zip(distances, ids, strict=True) if pair[1] >= 0)


def bits_of(mask):
    return [bit for bit in range(64) if mask >> bit & 1]


@pytest.mark.simd
@pytest.mark.parametrize("has_id_map", [False, True])
@pytest.mark.parametrize("k", K_VALUES)
def test_it_keeps_the_k_first_by_distance_and_id(k, has_id_map):
    matrix = tied_distances()
    request = SearchRequest(k, id_map=shuffled_id_map()) if has_id_map else SearchRequest(k)
    collector, result = collect(request, matrix)
    for query in range(N_QUERIES):
        expected = sorted_pairs(matrix[query], request.id_map)[:k]
        assert pairs_of(result, query) == expected
        assert collector.worst_distances[query] == expected[-1][0]


@pytest.mark.parametrize("k", [9, MAX_SORTED_LIST + 1])
def test_too_few_rows_leave_empty_slots_and_no_worst_distance(k):
    matrix = tied_distances(n_rows=5)
    collector, result = collect(SearchRequest(k), matrix)
    assert pairs_of(result, 0) == sorted_pairs(matrix[0]) + [(np.inf, NO_ROW)] * (k - 5)
    assert np.isinf(collector.worst_distances).all()


@pytest.mark.parametrize("k", [9, MAX_SORTED_LIST + 1])
def test_rows_at_infinity_are_kept_in_the_order_of_their_ids(k):
    _, result = collect(SearchRequest(k), np.full((1, N_ROWS), np.inf))
    assert result.rows[0].tolist() == list(range(k))


@pytest.mark.parametrize("k", [30, MAX_SORTED_LIST + 1])
def test_bounds_keep_out_the_rows_beyond_them(k):
    matrix = tied_distances()
    bounds = np.array([0.0, 2.5, 100.0])
    _, result = collect(SearchRequest(k, bounds=bounds), matrix)
    for query, bound in enumerate(bounds):
        inside = [pair for pair in sorted_pairs(matrix[query]) if pair[0] <= bound]
        assert pairs_of(result, query) == (inside + [(bound, NO_ROW)] * k)[:k]


@pytest.mark.parametrize("has_id_map", [False, True])
def test_a_radius_keeps_its_rows_and_finds_the_next_distance(has_id_map):
    matrix = tied_distances()
    request = SearchRequest(N_ROWS, np.array([0.0, 2.5, 100.0]), find_next=True)
    if has_id_map:
        request = request._replace(id_map=shuffled_id_map())
    _, result = collect(request, matrix)
    for query, radius in enumerate(request.radii):
        pairs = sorted_pairs(matrix[query], request.id_map)
        inside = [pair for pair in pairs if pair[0] <= radius]
        assert result.counts[query] == len(inside)
        assert pairs_of(result, query) == inside + [(np.inf, NO_ROW)] * (N_ROWS - len(inside))
        outside = [distance for distance, _ in pairs if distance > radius]
        assert result.next_distances[query] == min(outside, default=np.inf)


def test_a_radius_counts_the_rows_that_do_not_fit():
    matrix = tied_distances()
    radii = np.full(N_QUERIES, 2.5)
    collector, result = collect(SearchRequest(3, radii), matrix)
    np.testing.assert_array_equal(result.counts, (matrix <= 2.5).sum(axis=1))
    np.testing.assert_array_equal(result.distances, np.take_along_axis(matrix, result.rows, 1))
    np.testing.assert_array_equal(collector.worst_distances, radii)


@pytest.mark.parametrize(("first", "count"), [(0, 64), (70, 5), (N_ROWS - 63, 63), (9, 0)])
def test_the_allowed_mask_follows_the_id_map(first, count):
    id_map = shuffled_id_map()
    mask = allowed_mask(SearchRequest(1, id_map=id_map).collector(1), first, count)
    assert bits_of(mask) == [bit for bit in range(count) if id_map[first + bit] >= 0]
    assert bits_of(allowed_mask(SearchRequest(1).collector(1), first, count)) == list(range(count))


@pytest.mark.parametrize("k", [9, MAX_SORTED_LIST + 1])
def test_at_the_worst_distance_only_lower_ids_are_competitive(k):
    collector, _ = collect(SearchRequest(k), np.ones((1, N_ROWS)))
    assert bits_of(competitive_mask(collector, 0.5, 0)) == list(range(64))
    assert bits_of(competitive_mask(collector, 1.5, 0)) == []
    assert bits_of(competitive_mask(collector, 1.0, k - 4)) == [0, 1, 2]
