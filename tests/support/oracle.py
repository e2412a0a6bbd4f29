"""Plain float64 k-NN, written from the promises and sharing nothing with the library."""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np
from scipy import sparse

SET_METRICS = ("jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")
# A column of zeros adds nothing to these.
_SKIP_ZEROS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "inner_product", "jaccard")


def dense(rows):
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, np.float64)


def _column_sum(term, queries, rows):
    """Add a term up over the columns, from the first to the last."""
    total = np.zeros((len(queries), len(rows)))
    for column, values in enumerate(np.ascontiguousarray(rows.T)):
        total += term(values[None], queries[:, None, column], column)
    return total


def _ratio(above, below):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(above == 0, 0.0, above / below)


_power = np.vectorize(math.pow, otypes=[float])  # NumPy's own power has its own rounding.


def _cosine(queries, rows):
    product = _column_sum(lambda a, b, _: a * b, queries, rows)
    squares = _column_sum(lambda a, b, _: a * a, queries, rows) * _column_sum(
        lambda a, b, _: b * b, queries, rows
    )
    return np.clip(1 - _ratio(product, np.sqrt(squares)), 0, 2)


def _centered(rows):
    rows = rows - rows[:, :1]
    return rows - np.array([[np.cumsum(row)[-1] / len(row)] for row in rows]).reshape(-1, 1)


def _set_distance(metric, queries, rows):
    left = (queries != 0).astype(float)
    right = (rows != 0).astype(float)
    both = left @ right.T
    first = left.sum(axis=1)[:, None] - both
    second = right.sum(axis=1) - both
    one = first + second
    neither = rows.shape[1] - one - both
    return _ratio(
        *{
            "jaccard": (one, one + both),
            "dice": (one, one + 2 * both),
            "rogerstanimoto": (2 * one, 2 * one + both + neither),
            "russellrao": (one + neither, one + neither + both),
            "sokalsneath": (2 * one, 2 * one + both),
            "yule": (2 * first * second, first * second + both * neither),
        }[metric]
    )


def _with_missing(term, weights, queries, rows):
    total = _column_sum(lambda a, b, j: np.where(np.isnan(a - b), 0, term(a, b, j)), queries, rows)
    shared = _column_sum(lambda a, b, j: np.where(np.isnan(a - b), 0, weights[j]), queries, rows)
    both_empty = np.isnan(queries).all(axis=1)[:, None] & np.isnan(rows).all(axis=1)
    return total, np.where(shared > 0, shared, np.nan), np.where(both_empty, 0, np.inf)


def _haversine(a, b, degrees=False, radius=1.0):
    angle = math.radians if degrees else float
    north = math.sin(angle(a[0] - b[0]) / 2)
    east = math.sin(angle(a[1] - b[1]) / 2)
    half_chord = north * north + math.cos(angle(a[0])) * math.cos(angle(b[0])) * east * east
    return 2 * math.asin(math.sqrt(min(max(half_chord, 0), 1))) * radius


def distances(queries, rows, metric="euclidean", **parameters):
    """Give the whole distance matrix."""
    if metric in _SKIP_ZEROS and sparse.issparse(queries) and sparse.issparse(rows):
        used = np.union1d(queries.nonzero()[1], rows.nonzero()[1])
        queries, rows = queries.tocsr()[:, used], rows.tocsr()[:, used]
    queries = dense(queries)
    rows = dense(rows)
    n_columns = rows.shape[1]
    weights = parameters.get("w", np.ones(n_columns))

    def total(term):
        return _column_sum(term, queries, rows)

    match metric:
        case "euclidean":
            return np.sqrt(distances(queries, rows, "sqeuclidean"))
        case "sqeuclidean":
            return total(lambda a, b, _: (a - b) * (a - b))
        case "seuclidean":
            return np.sqrt(total(lambda a, b, j: 1 / parameters["V"][j] * ((a - b) * (a - b))))
        case "manhattan":
            return total(lambda a, b, _: abs(a - b))
        case "chebyshev":
            return np.abs(rows - queries[:, None]).max(axis=2)
        case "minkowski":
            p = parameters["p"]
            return _power(total(lambda a, b, j: weights[j] * _power(abs(a - b), p)), 1 / p)
        case "mahalanobis":
            matrix = parameters["VI"] / 2 + parameters["VI"].T / 2
            form = total(lambda a, b, i: (a - b) * total(lambda c, d, j: matrix[j, i] * (c - d)))
            return np.sqrt(np.maximum(form, 0))
        case "inner_product":
            return 0.0 - total(lambda a, b, _: a * b)
        case "cosine":
            return _cosine(queries, rows)
        case "correlation":
            return _cosine(_centered(queries), _centered(rows))
        case "canberra":
            return total(lambda a, b, _: _ratio(abs(a - b), abs(a) + abs(b)))
        case "braycurtis":
            return _ratio(total(lambda a, b, _: abs(a - b)), total(lambda a, b, _: abs(a + b)))
        case "hamming":
            return total(lambda a, b, _: a != b) / n_columns
        case "haversine":
            return np.array([[_haversine(a, b, **parameters) for a in rows] for b in queries])
        case "nan_euclidean":
            squares, shared, otherwise = _with_missing(
                lambda a, b, _: (a - b) * (a - b), weights, queries, rows
            )
            return np.where(shared > 0, np.sqrt(squares * (n_columns / shared)), otherwise)
        case "gower":

            def part(a, b, j):
                gap = (
                    a != b
                    if j in parameters["categorical"]
                    else abs(a - b) / parameters["ranges"][j]
                )
                return gap * weights[j]

            parts, shared, otherwise = _with_missing(part, weights, queries, rows)
            return np.where(shared > 0, parts / shared, otherwise)
    return _set_distance(metric, queries, rows)


def nearest(matrix, k, ids=None):
    order = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, order, 1), order if ids is None else np.asarray(ids)[order]


def assert_nearest(found, matrix, k, ids=None):
    expected = nearest(matrix, k, ids)
    np.testing.assert_array_equal(found[0], expected[0], strict=True)
    np.testing.assert_array_equal(found[1], expected[1])


def assert_within(found, matrix, radii, ids=None):
    all_distances, all_ids = nearest(matrix, matrix.shape[1], ids)
    assert len(found[0]) == len(found[1]) == len(matrix)
    for query, radius in enumerate(np.broadcast_to(radii, len(matrix))):
        inside = all_distances[query] <= radius
        np.testing.assert_array_equal(found[0][query], all_distances[query][inside])
        np.testing.assert_array_equal(found[1][query], all_ids[query][inside])


def _rank_weights(weights, ranked, width):
    if callable(weights):
        return list(weights(np.array([ranked]))[0])
    if weights in ("distance", "distance_squared"):
        power = 1 if weights == "distance" else 2
        return [float(d == 0) if ranked[0] == 0 else d**-power for d in ranked]
    if weights in ("uniform", "rank"):
        return [1 if weights == "uniform" else len(ranked) - rank for rank in range(len(ranked))]
    shape = {
        "triangular": lambda u: 1 - u,
        "epanechnikov": lambda u: 1 - u * u,
        "tricube": lambda u: (1 - u**3) ** 3,
        "gaussian": lambda u: math.exp(-u * u / 2),
    }[weights]
    return [shape(d / width if d else 0) for d in ranked]


def row_weights(row_distances, weights, k=None, radius=None):
    """Give the exact weight of every row, for one query; NaN marks a row that is no candidate."""
    ordered = sorted(d for d in row_distances if not math.isnan(d))
    ranked = ordered[:k] if k else [d for d in ordered if d <= radius]
    if not ranked:
        return [Fraction(0)] * len(row_distances)
    further = [d for d in ordered if d > ranked[-1]]
    if not k:
        width = radius
    elif further:
        width = further[0]
    else:
        width = ranked[-1] * (k + 1) / k
    by_rank = _rank_weights(weights, ranked, width)
    by_distance = defaultdict(Fraction)
    for distance, weight in zip(
        ranked, by_rank if any(by_rank) else [1] * len(ranked), strict=True
    ):
        by_distance[distance] += Fraction(weight)
    shares = {distance: total / ordered.count(distance) for distance, total in by_distance.items()}
    return [shares.get(distance, 0) for distance in row_distances]


def label_totals(weights, labels, sample_weight=None):
    totals = defaultdict(Fraction)
    for row, weight in enumerate(weights):
        if weight:
            totals[labels[row]] += weight * Fraction(
                1 if sample_weight is None else sample_weight[row]
            )
    return dict(sorted(totals.items()))


def tied_winners(totals):
    most = max(totals.values())
    return [label for label, total in totals.items() if total > most * (1 - 1e-12)]


def average(totals, aggregate):
    if not totals:
        return math.nan
    whole = sum(totals.values())
    if aggregate == "mean":
        return float(sum(Fraction(label) * total for label, total in totals.items()) / whole)
    if aggregate == "mode":
        return tied_winners(totals)[0]
    running = dict(zip(totals, np.cumsum(list(totals.values())) / whole, strict=True))
    lower = next(label for label, share in running.items() if share > 0.5 - 1e-12)
    upper = next(label for label, share in running.items() if share > 0.5 + 1e-12)
    return (lower + upper) / 2
