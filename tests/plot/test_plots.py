"""The figures show what they say, on the axes that they are given."""

import io
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from scipy.spatial.distance import cdist, pdist
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, precision_recall_curve
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.plot.evaluation import matrix_size

RNG = np.random.default_rng(0)
POINTS, WIDE = RNG.normal(size=(40, 2)), RNG.normal(size=(40, 5))
LABELS = np.where(POINTS[:, 0] > 0, r"$\oops{$", "_b")
EVALUATION = nk.evaluate(KNeighborsClassifier(9), WIDE + POINTS[:, :1], LABELS)
FIGURES = {
    "voronoi": lambda X, ax: nk.plot.voronoi(X, LABELS, ax=ax),
    "decision_regions": lambda X, ax: nk.plot.decision_regions(X, LABELS, [3], linear=False, ax=ax),
    "neighborhood": lambda X, ax: nk.plot.neighborhood(X, np.zeros(X.shape[1]), y=LABELS, ax=ax),
    "lsh_buckets": lambda X, ax: nk.plot.lsh_buckets(X, LABELS, ax=ax),
    "regression_steps": lambda X, ax: nk.plot.regression_steps(X, POINTS[:, 0], ax=ax),
    "error_by_k": lambda X, ax: nk.plot.error_by_k(X, LABELS, ax=ax),
    "bias_variance": lambda X, ax: nk.plot.bias_variance(X, LABELS, ax=ax),
    "learning_curve": lambda X, ax: nk.plot.learning_curve(X, LABELS, ax=ax),
    "distances": lambda X, ax: nk.plot.distances(X, ax=ax),
    "concentration": lambda X, ax: nk.plot.concentration(X, dimensions=[1, 9], ax=ax),
    "confusion_matrix": lambda X, ax: nk.plot.confusion_matrix(LABELS, LABELS[::-1], ax=ax),
    "calibration": lambda X, ax: nk.plot.calibration(EVALUATION, ax=ax),
    "precision_recall": lambda X, ax: nk.plot.precision_recall(EVALUATION, ax=ax),
    "residuals": lambda X, ax: nk.plot.residuals(*POINTS.T, ax=ax),
    "alignment": lambda X, ax: nk.plot.alignment(
        nk.KNeighborsClassifier(metric="dtw").fit(X, LABELS), X[:1], ax=ax
    ),
}


@pytest.mark.parametrize("name", nk.plot.__all__)
def test_each_draws_on_its_axes_without_parsing_mathtext(name):
    for X in pd.DataFrame(POINTS, columns=[r"$\bad{$", "b"]), WIDE:
        ax = Figure().subplots()
        assert FIGURES[name](X, ax) is ax
        assert ax.has_data()
        ax.figure.savefig(io.BytesIO(), format="svg")
    assert ("projected from 5 columns" in ax.get_xlabel()) == (name in list(FIGURES)[:5])


def test_each_voronoi_cell_holds_what_is_nearest_to_its_row():
    cells, borders, *_ = nk.plot.voronoi(POINTS, LABELS).collections
    queries = RNG.uniform(-1, 1, (200, 2))
    ordered = np.unique(POINTS, axis=0)
    owners = np.argmax(
        [Path(cell.vertices).contains_points(queries) for cell in cells.get_paths()], axis=0
    )
    np.testing.assert_array_equal(owners, cdist(queries, ordered).argmin(axis=1))
    middles = np.array([ends.mean(axis=0) for ends in borders.get_segments()])
    np.testing.assert_allclose(
        *(cdist(middles, POINTS[name == LABELS]).min(axis=1) for name in set(LABELS))
    )


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "chebyshev"])
def test_the_outline_is_at_the_kth_distance(metric):
    ax = nk.plot.neighborhood(POINTS, [0, 0], 7, metric=metric)
    outline = ax.collections[1].get_paths()[0].vertices
    np.testing.assert_allclose(
        cdist(outline, [[0, 0]], metric), np.sort(cdist([[0, 0]], POINTS, metric)[0])[6], rtol=0.03
    )


def lines_of(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def assert_line(points, xs, ys):
    np.testing.assert_allclose(points, np.column_stack([xs, ys]))


def assert_same_points(points, expected):
    np.testing.assert_allclose(np.unique(np.asarray(points), axis=0), np.unique(expected, axis=0))


def test_each_class_is_drawn_at_its_rows():
    ax = nk.plot.voronoi(POINTS, LABELS)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == sorted(set(LABELS))
    for name, markers in zip(names, ax.collections[2:], strict=True):
        assert_same_points(markers.get_offsets(), POINTS[name == LABELS])


def test_wide_rows_are_drawn_on_their_principal_axes():
    drawn = nk.plot.lsh_buckets(WIDE).collections[-1].get_offsets()
    left, singular_values, _ = np.linalg.svd(WIDE - WIDE.mean(axis=0))
    expected = left[:, :2] * singular_values[:2]
    assert_same_points(np.abs(drawn), np.abs(expected))  # The sign of an axis is arbitrary.


def test_the_query_is_joined_to_its_neighbors():
    ax = nk.plot.neighborhood(POINTS, [0.2, 0.1], 7)
    segments = np.array(ax.collections[2].get_segments())
    nearest = np.argsort(cdist([[0.2, 0.1]], POINTS)[0])[:7]
    np.testing.assert_array_equal(segments[:, 0], [[0.2, 0.1]] * 7)
    np.testing.assert_array_equal(segments[:, 1], POINTS[nearest])


def test_decision_regions_are_scikit_learns_predictions():
    codes = (POINTS[:, 0] * POINTS[:, 1] + POINTS[:, 0] > 0).astype(int)
    models = [
        KNeighborsClassifier(1),
        KNeighborsClassifier(5),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ]
    for ax, model in zip(nk.plot.decision_regions(POINTS, codes, [1, 5]), models, strict=True):
        (image,) = ax.images
        assert image.origin == "lower"
        pixels = np.asarray(image.get_array())[..., :3]
        left, right, bottom, top = image.get_extent()
        xs, ys = np.meshgrid(
            np.linspace(left, right, pixels.shape[1]), np.linspace(bottom, top, pixels.shape[0])
        )
        predictions = model.fit(POINTS, codes).predict(np.column_stack([xs.ravel(), ys.ravel()]))
        class_colors = np.array([markers.get_facecolor()[0, :3] for markers in ax.collections])
        is_right = np.isclose(pixels.reshape(-1, 3), class_colors[predictions]).all(axis=1)
        assert is_right.mean() > 0.9999  # The linear fit's rounding depends on row order.


def test_regression_steps_are_the_mean_of_the_nearest_and_a_least_squares_line():
    x, y = POINTS.T
    ax = nk.plot.regression_steps(x, y, 4)
    lines = lines_of(ax)
    grid = lines["k = 4"][:, 0]
    nearest = np.argsort(np.abs(grid[:, None] - x), axis=1)[:, :4]
    assert (grid[0], grid[-1]) == (x.min(), x.max())
    assert_line(lines["k = 4"], grid, y[nearest].mean(axis=1))
    assert_line(lines["straight line"], grid, np.polyval(np.polyfit(x, y, 1), grid))
    assert_same_points(ax.collections[0].get_offsets(), POINTS)


def test_lsh_cuts_are_straight_and_separate_the_buckets_that_the_title_counts():
    ax = nk.plot.lsh_buckets(POINTS, n_hashes=4)
    *hashes, _ = ax.collections
    assert 1 < len(hashes) <= 4  # A hash may have no cut in view.
    sides = []
    for cut in [path for contours in hashes for path in contours.get_paths()]:
        vertices = cut.vertices
        center = vertices.mean(axis=0)
        normal = np.linalg.svd(vertices - center, full_matrices=False)[2][1]
        assert np.abs((vertices - center) @ normal).max() < 0.03  # About one step of the grid.
        sides.append((POINTS - center) @ normal > 0)
    n_buckets = len(np.unique(np.transpose(sides), axis=0))
    assert ax.get_title() == f"4 hashes: {n_buckets} buckets hold rows"


def test_error_by_k_draws_the_validation_curve():
    y = POINTS[:, 0] + WIDE[:, 0]
    curve = nk.diagnostics.validation_curve(POINTS, y, ks=range(1, 40))
    low, high = curve.good_range
    for ax in nk.plot.error_by_k(POINTS, y, ks=range(1, 40)), nk.plot.error_by_k(curve):
        assert_line(lines_of(ax)["left out"], curve.ks, curve.validation)
        assert_line(lines_of(ax)["training"], curve.ks, curve.training)
        assert_line(ax.collections[0].get_offsets(), [curve.best_k], [curve.validation.min()])
        shaded = [(patch.get_x(), patch.get_x() + patch.get_width()) for patch in ax.patches]
        assert shaded == [(1, low), (high, 39)]
        assert [text.get_text().strip() for text in ax.texts] == ["overfits", "underfits"]


def test_bias_variance_draws_its_diagnostic():
    result = nk.diagnostics.bias_variance(POINTS, WIDE[:, 0], ks=[1, 3, 9])
    lines = lines_of(nk.plot.bias_variance(POINTS, WIDE[:, 0], ks=[1, 3, 9]))
    assert_line(lines["squared error"], [1, 3, 9], result.error)
    assert_line(lines["bias² and noise"], [1, 3, 9], result.bias)
    assert_line(lines["variance"], [1, 3, 9], result.variance)


def test_learning_curve_draws_its_diagnostic():
    curve = nk.diagnostics.learning_curve(POINTS, WIDE[:, 0], k=3)
    (line,) = nk.plot.learning_curve(POINTS, WIDE[:, 0], k=3).lines
    assert_line(line.get_xydata(), curve.sizes, curve.errors)


def test_distances_draws_a_histogram_of_the_data_and_of_uniform_rows():
    result = nk.diagnostics.concentration(WIDE)
    *bars, steps = nk.plot.distances(WIDE).patches
    edges = [*(bar.get_x() for bar in bars), bars[-1].get_x() + bars[-1].get_width()]
    np.testing.assert_allclose(
        [bar.get_height() for bar in bars],
        np.histogram(result.data.relative, edges, density=True)[0],
    )
    np.testing.assert_allclose(
        steps.get_xy()[1:-1:2, 1], np.histogram(result.uniform.relative, edges, density=True)[0]
    )


def test_concentration_draws_the_quantiles_of_relative_distances():
    ax = nk.plot.concentration(WIDE, dimensions=[2, 50])
    for band, levels in zip(ax.collections, [(0.01, 0.99), (0.25, 0.75)], strict=True):
        xs, ys = band.get_paths()[0].vertices.T
        for n_columns in 2, 50:
            distances = pdist(np.random.default_rng(1).random((1000, n_columns)))
            expected = np.quantile(distances / distances.mean(), levels)
            np.testing.assert_allclose(np.unique(ys[xs == n_columns]), expected, atol=0.06)
    relative = nk.diagnostics.concentration(WIDE).data.relative
    assert_line(lines_of(ax)["98% in your rows"], [5, 5], np.quantile(relative, [0.01, 0.99]))


def test_confusion_matrix_is_scikit_learns():
    truth, predictions = np.random.default_rng(1).choice(list("abc"), (2, 60))
    ax = nk.plot.confusion_matrix(truth, predictions)
    counts = confusion_matrix(truth, predictions)
    np.testing.assert_allclose(ax.images[0].get_array(), counts / counts.sum(axis=1)[:, None])
    assert {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts} == dict(
        np.ndenumerate(counts)
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == list("abc")
    assert ax.get_title() == ""


def test_confusion_matrix_keeps_the_largest_classes():
    truth = np.repeat(np.arange(45), np.arange(1, 46))
    ax = nk.plot.confusion_matrix(truth, truth)
    assert ax.get_title() == "The 40 largest of 45 classes"
    assert [int(label.get_text()) for label in ax.get_yticklabels()] == list(range(5, 45))
    assert not ax.texts


@pytest.mark.parametrize(
    "pattern",
    ["{opening} {0}", "{0} {opening}", "{opening} {0} {opening}", "{opening} {1} {opening} {2}"],
)
def test_the_labels_of_forty_long_classes_differ_and_do_not_overprint(pattern):
    opening = "Hardware > Computers > Laptops > Spares"
    classes = [pattern.format(one, *divmod(one, 7), opening=opening) for one in range(40)]
    ax = Figure(matrix_size(40), layout="constrained").subplots()
    nk.plot.confusion_matrix(classes, classes, ax=ax).figure.draw_without_rendering()
    for labels in ax.get_xticklabels(), ax.get_yticklabels():
        assert len({label.get_text() for label in labels}) == 40
        boxes = [label.get_window_extent() for label in labels]
        assert not any(first.overlaps(second) for first, second in pairwise(boxes))


def test_calibration_and_precision_recall_are_scikit_learns():
    rows = np.random.default_rng(2).normal(size=(180, 2))
    is_rare = rows[:, 0] + np.random.default_rng(3).normal(size=180) > 1.5
    folds = KFold(3)
    result = nk.evaluate(LogisticRegression(), rows, is_rare, cv=folds)
    probabilities = cross_val_predict(
        LogisticRegression(), rows, is_rare, cv=folds, method="predict_proba"
    )[:, 1]
    shares, means = calibration_curve(is_rare, probabilities, n_bins=10, strategy="quantile")
    assert_line(nk.plot.calibration(result).lines[0].get_xydata(), means, shares)
    precisions, recalls, _ = precision_recall_curve(is_rare, probabilities)
    curve, chance = nk.plot.precision_recall(result).lines
    gains = np.diff(recalls) < 0  # The thresholds that find another positive.
    assert_line(curve.get_xydata()[:-1], recalls[:-1][gains], precisions[:-1][gains])
    assert chance.get_ydata()[0] == pytest.approx(is_rare.mean())


@pytest.mark.parametrize("draw", [nk.plot.calibration, nk.plot.precision_recall])
def test_curves_say_which_classes_they_leave_out(draw):
    labels = np.repeat([rf"$\oops{{{one}$" for one in range(9)], np.arange(10, 19))
    ax = draw(nk.evaluate(KNeighborsClassifier(), RNG.normal(size=(len(labels), 2)), labels))
    assert ax.get_title() == "The 6 largest of 9 classes"
    assert {text.get_text() for text in ax.get_legend().get_texts()} == set(labels[33:])
    ax.figure.savefig(io.BytesIO(), format="svg")
    with pytest.raises(ValueError, match="classifier that gives probabilities"):
        draw(nk.evaluate(nk.KNeighborsRegressor(), POINTS, WIDE[:, 0]))


def test_residuals_are_drawn_against_predictions():
    truth, predictions = POINTS.T
    drawn = nk.plot.residuals(truth, predictions).collections[0].get_offsets()
    assert_same_points(drawn, np.column_stack([predictions, truth - predictions]))


def test_a_neighborhood_is_among_all_the_rows_though_few_are_drawn():
    rows = np.random.default_rng(0).random((20_000, 2))
    ax = nk.plot.neighborhood(rows, [0.5, 0.5], k=5, ax=Figure().subplots())
    radius = np.sort(cdist([[0.5, 0.5]], rows)[0])[4]
    assert ax.get_title() == f"euclidean: radius {radius:.3g}"
    assert sum(len(one.get_offsets()) for one in ax.collections) < 2020
