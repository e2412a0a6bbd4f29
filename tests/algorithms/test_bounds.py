"""No filter's lower bound exceeds the true distance, and no upper bound falls short of it."""

import numba
import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of
from samples import SHAPES, rows_and_queries

import nearkin as nk
from nearkin._utils.arrays import read_only
from nearkin.algorithms.base import BuildParams, SearchRequest, as_float64, run_steps
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.quantization import dot_codes
from nearkin.algorithms.quantization.codes import TILE_QUERIES, make_panel, read_only_codes
from nearkin.algorithms.quantization.grid_codes import GridQuantizer
from nearkin.algorithms.quantization.pca import PCAProjection
from nearkin.metrics import make_space
from nearkin.metrics.base import FLOAT32, FLOAT64
from nearkin.simd.across import lane
from nearkin.simd.lanes import filled, maximum, minimum
from nearkin.simd.loads import load, store


@numba.njit
def filter_every_pair(row_codes, query_codes, norms):
    """Filter each row at its own distance from each query; give whether it passes, and bounds."""
    panel_rows = row_codes.panels.shape[2]
    if row_codes.makes_panels:
        for panel in range(len(row_codes.panels)):
            codes, stats = row_codes.packed_codes, row_codes.row_stats
            make_panel(row_codes, codes, stats, panel * panel_rows, row_codes.word_flip(), panel)
    scores = np.zeros((TILE_QUERIES, panel_rows), np.int32)
    height = filled(0, TILE_QUERIES, 1)
    results = np.empty((3, *norms.shape))
    for query in range(norms.shape[0]):
        for row in range(norms.shape[1]):
            row_codes.set_threshold(query_codes, query, np.float32(norms[query, row]))
            tile = query - query % TILE_QUERIES
            panel, slot = divmod(row, panel_rows)
            tile_scores = row_codes.tile_scores(query_codes, panel, tile, height)
            totals = row_codes.tile_totals(query_codes, panel, tile, tile_scores)
            passes = row_codes.tile_passes(query_codes, panel, tile, totals)
            results[0, query, row] = passes[query - tile] >> slot & 1
            store(scores, 0, tile_scores, panel_rows)
            score = scores[query - tile, slot]
            if row_codes.is_projected():
                score = row_codes.full_score(query_codes, query, row)
            results[1, query, row], results[2, query, row] = row_codes.bounds(
                query_codes, query, row, score
            )
    return results


def make_quantizer(rows, metric, n_axes, monkeypatch):
    basis = np.linalg.svd(rows - np.median(rows, axis=0), full_matrices=False)[2][:n_axes].T
    axes = PCAProjection(np.linalg.qr(basis.astype(float))[0]) if n_axes else None
    monkeypatch.setattr(dot_codes, "fit_pca", lambda *_: axes)
    quantizer = GridQuantizer if metric == "manhattan" else dot_codes.DotQuantizer
    return quantizer(read_only(rows), BuildParams(make_space(metric, None).metric, 1, 0))


CODES = [("euclidean", 0), ("euclidean", 15), ("cosine", 0), ("cosine", 15), ("manhattan", 0)]


def filtered(shape, metric, n_axes, scale, monkeypatch):
    rows, queries = rows_and_queries(np.random.default_rng(0), shape, 200, 14, 37)
    queries[1] *= 1e15
    queries[2] = rows[3] = 0
    queries[3] = rows[4] * (1 + 1e-12)
    distances = oracle.distances(queries, rows, metric)
    quantizer = make_quantizer(rows * scale, metric, n_axes, monkeypatch)
    norms = (
        np.sqrt(2 * distances) * quantizer.scaler.scale
        if metric == "cosine"
        else distances * (scale * quantizer.scaler.scale)
    )
    query_codes, steps = quantizer.encoding_steps(as_float64(queries * scale))
    run_steps(steps, len(queries))
    return norms, *filter_every_pair(quantizer.row_codes, query_codes, norms)


@pytest.mark.simd
@pytest.mark.byte_product
@pytest.mark.parametrize(("metric", "n_axes"), CODES)
def test_byte_codes_bound_the_distance(metric, n_axes, monkeypatch):
    for shape in SHAPES:
        for scale in 1.0, 2.0**-400, 2.0**400:
            norms, passes, lowers, uppers = filtered(shape, metric, n_axes, scale, monkeypatch)
            assert passes.all()
            assert (lowers <= norms).all()
            assert (uppers >= norms).all()


@pytest.mark.simd
@pytest.mark.byte_product
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("metric", "n_axes"), CODES)
def test_rows_of_bytes_are_their_own_codes(metric, n_axes, dtype, monkeypatch):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    rows = rng.integers(limits.min, limits.max + 1, (150, 75)).astype(dtype)
    rows[:3] = np.array([[limits.min], [limits.max], [0]], dtype)
    queries = np.vstack([rows[:6], rows[6:9] + 0.3, np.full((1, 75), -999.0)])
    quantizer = make_quantizer(rows, metric, n_axes, monkeypatch)
    row_codes = quantizer.row_codes
    assert row_codes.packed_codes is rows
    if row_codes.makes_panels:
        n_panels = -(-len(rows) // row_codes.panels.shape[2])
        panels = (np.zeros((n_panels, *one.shape[1:]), one.dtype) for one in row_codes[:2])
        row_codes = read_only_codes(type(row_codes)(*panels, *row_codes[2:]))
    distances = oracle.distances(queries, rows, metric)
    norms = np.sqrt(2 * distances) if metric == "cosine" else distances
    query_codes, steps = quantizer.encoding_steps(as_float64(queries))
    run_steps(steps, len(queries))
    passes, lowers, uppers = filter_every_pair(row_codes, query_codes, norms)
    assert passes.all()
    assert (lowers <= norms).all()
    assert (uppers >= norms).all()
    assert np.median((uppers - lowers) / np.median(norms)) < 0.03


@pytest.mark.parametrize(("metric", "n_axes"), CODES)
def test_byte_codes_are_tight_on_ordinary_rows(metric, n_axes, monkeypatch):
    norms, _, lowers, uppers = filtered("gaussian", metric, n_axes, 1.0, monkeypatch)
    assert np.median((uppers - lowers)[4:] / np.median(norms[4:])) < 0.06


@numba.njit
def filter_sum_over_threshold(metric, rows, queries, norm_bounds, slacks, n_columns, precision):
    excess = np.empty(norm_bounds.shape)
    for query in range(norm_bounds.shape[0]):
        for row in range(norm_bounds.shape[1]):
            total = filled(rows[0, 0], 1, 1) * 0.0
            for column in range(n_columns):
                total = metric.filter_sum(
                    total,
                    load(rows, row * rows.shape[1] + column, 1),
                    queries[query, column],
                    column,
                )
            threshold = metric.filter_threshold(
                norm_bounds[query, row], slacks[query], n_columns, precision
            )
            excess[query, row] = minimum(lane(total, 0) / maximum(threshold, 1e-300), 2.0)
    return excess


NORMS = [("euclidean", {}), ("manhattan", {}), ("chebyshev", {})]
NORMS += [("minkowski", {"p": p}) for p in (0.3, 1.5, 7)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("metric", "parameters"), [*NORMS, ("cosine", {})])
def test_the_float32_filter_passes_a_row_at_its_own_distance(metric, parameters, shape):
    rows, queries = rows_and_queries(np.random.default_rng(1), shape, 60, 12, 21)
    kernel_metric = make_space(metric, parameters).metric
    brute = FilteredScan(read_only(rows), BuildParams(kernel_metric, 1, 0))
    step = brute._scan_step(
        as_float64(queries), SearchRequest(1).collector(12), brute._empty_panels(1)
    )
    step(len(queries))
    space = step.args[-1].scaled
    scaled = brute._scaler.transform(rows)
    distances = oracle.distances(queries, rows, metric, **parameters)
    norm_bounds = np.vectorize(kernel_metric.norm_bound)(distances, 21) * brute._scaler.scale
    excess = filter_sum_over_threshold(
        kernel_metric, scaled, space.values, norm_bounds, space.slacks, 21, FLOAT32
    )
    assert excess.max() <= 1
    assert shape != "gaussian" or np.median(excess) > 0.7


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("metric", "parameters"), NORMS)
def test_the_float64_filter_passes_a_row_at_its_own_distance(metric, parameters, shape):
    rows, queries = rows_and_queries(np.random.default_rng(2), shape, 60, 12, 21)
    distances = oracle.distances(queries, rows, metric, **parameters)
    kernel_metric = make_space(metric, parameters).metric
    assert (
        filter_sum_over_threshold(
            kernel_metric, rows, queries, distances, np.zeros(12), 21, FLOAT64
        ).max()
        <= 1
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "haversine"])
def test_embedded_points_are_within_their_stated_error(metric, shape):
    rows, queries = rows_and_queries(
        np.random.default_rng(3), shape, 80, 12, 2 if metric == "haversine" else 6
    )
    if metric == "haversine":
        rows, queries = np.sin(rows) * [1.57, 6.28], np.sin(queries) * [1.57, 6.28]
    space = make_space(metric, None)
    space.fit(rows)
    (points, errors), (query_points, query_errors) = space.embed(rows), space.embed(queries)
    norms = space.norm_at(oracle.distances(queries, rows, metric, **space.parameters))
    gaps = np.abs(oracle.distances(query_points, points) - norms)
    assert (gaps <= query_errors[:, None] + errors + 2.0**-40 * norms).all()


@pytest.mark.simd
@pytest.mark.parametrize(
    ("metric", "dtype", "wild"),
    [
        ("euclidean", np.float32, 1e30),
        ("euclidean", np.uint8, 255),
        ("cosine", np.float32, 1),
        ("inner_product", np.float32, 1),
        ("inner_product", np.float32, 1e30),
    ],
)
def test_a_large_k_is_exact_on_the_full_width_codes(metric, dtype, wild, monkeypatch):
    rng = np.random.default_rng(0)
    rows, queries = np.split((rng.random((1530, 70)) * 255).astype(dtype), [1500])
    rows[7] = wild
    axes = PCAProjection(np.eye(80, 47))
    monkeypatch.setattr(dot_codes, "fit_pca", lambda *_: axes)
    index = nk.Index(rows, metric, algorithm="va_file")
    matrix = oracle.distances(queries, rows, metric)
    oracle.assert_nearest(index.search(queries, 500), matrix, 500)
    is_clamped_product = metric == "inner_product" and wild > 255
    assert algorithm_of(index)._skips_projection(30, 500) != is_clamped_product
    assert not algorithm_of(index)._skips_projection(30, 1)
