"""The figures show what they say, on the axes that they are given."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from scipy.spatial.distance import cdist

import nearkin as nk

RNG = np.random.default_rng(0)
POINTS, WIDE = RNG.normal(size=(40, 2)), RNG.normal(size=(40, 5))
LABELS = np.where(POINTS[:, 0] > 0, r"$\oops{$", "_b")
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
    "residuals": lambda X, ax: nk.plot.residuals(*POINTS.T, ax=ax),
}


@pytest.mark.parametrize("name", nk.plot.__all__)
def test_each_draws_on_its_axes_with_text_as_text(name):
    for X in pd.DataFrame(POINTS, columns=[r"$\bad{$", "b"]), WIDE:
        ax = Figure().subplots()
        assert FIGURES[name](X, ax) is ax and ax.has_data()
        ax.figure.savefig(io.BytesIO(), format="svg")
    assert ("projected from 5 columns" in ax.get_xlabel()) == (name in list(FIGURES)[:5])


def test_each_voronoi_cell_holds_what_is_nearest_to_its_row():
    cells, borders, *_ = nk.plot.voronoi(POINTS, LABELS).collections
    probes, ordered = RNG.uniform(-1, 1, (200, 2)), np.unique(POINTS, axis=0)
    owners = np.argmax(
        [Path(cell.vertices).contains_points(probes) for cell in cells.get_paths()], axis=0
    )
    np.testing.assert_array_equal(owners, cdist(probes, ordered).argmin(axis=1))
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
