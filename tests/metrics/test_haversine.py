"""Great-circle distance in degrees, on a sphere of any radius."""

import numpy as np
import oracle
import pytest
from sklearn.metrics import DistanceMetric
from sklearn.metrics.pairwise import haversine_distances

import nearkin as nk

EARTH = {"degrees": True, "radius": 6371.0088}


def places(rng, count):
    """Draw places all over the globe, at the poles, on the date line, and millimetres apart."""
    rows = rng.uniform(-1, 1, (count, 2)) * [90, 360]
    rows[:6] = [[90, 0], [90, 77], [-90, 5], [0, 180], [0, -180], [0, 0]]
    rows[6 : count // 2] = rng.normal([48.85, 179.9999999], 1e-7, (count // 2 - 6, 2))
    return rows


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
@pytest.mark.parametrize("radius", [1e-3, 6371.0088])
def test_search_in_degrees_equals_a_scan(algorithm, radius):
    rng = np.random.default_rng(0)
    rows, queries = places(rng, 300), places(rng, 30)
    parameters = {"degrees": True, "radius": radius}
    matrix = oracle.distances(queries, rows, "haversine", **parameters)
    expected = haversine_distances(np.radians(queries), np.radians(rows))
    np.testing.assert_allclose(matrix / radius, expected, rtol=1e-7, atol=1e-14)
    index = nk.Index(rows, "haversine", parameters, algorithm)
    for k in 1, 7, 300:
        oracle.assert_nearest(index.search(queries, k), matrix, k)
    for radii in matrix[:, 9], matrix[:, -1], np.full(30, np.inf):
        oracle.assert_within(index.within(queries, radii), matrix, radii)


def test_a_saved_index_keeps_its_units(tmp_path):
    nk.save(nk.Index([[0, 90], [-1, 0]], "haversine", EARTH), tmp_path / "places.nk")
    index = nk.load(tmp_path / "places.nk")
    assert index.metric_params == EARTH
    assert index.search([0, 0], 2)[0] == pytest.approx([111.19508, 10007.557])


def test_an_estimator_answers_alike_in_either_unit():
    rng = np.random.default_rng(1)
    rows, y = rng.uniform(-1, 1, (60, 2)) * [80, 180], rng.random(60)
    arguments = {"n_neighbors": 9, "metric": "haversine", "aggregate": "linear"}
    in_degrees = nk.KNeighborsRegressor(metric_params=EARTH, **arguments).fit(rows[5:], y[5:])
    in_radians = nk.KNeighborsRegressor(**arguments).fit(np.radians(rows[5:]), y[5:])
    np.testing.assert_allclose(
        in_degrees.predict(rows[:5]), in_radians.predict(np.radians(rows[:5]))
    )


def test_scikit_learns_object_is_still_the_named_metric():
    index = nk.Index([[0.1, 0.2]], DistanceMetric.get_metric("haversine"))
    assert "metric='haversine'" in repr(index)


@pytest.mark.parametrize(
    ("row", "parameters", "message"),
    [
        ([103.85, 1.29], EARTH, r"103\.85 in row 0, column 0.*degrees"),
        ([0, 361], EARTH, "column 1"),
        ([48.85, 2.35], {"radius": 6371}, "'degrees': True"),
        ([0, 0], {"degrees": "no"}, "True or False"),
        ([0, 0], {"radius": 0}, "radius"),
        ([0, 0], {"radius": np.nan}, "radius"),
        ([0, 0], {"radius": "km"}, "radius"),
    ],
)
def test_refusals(row, parameters, message):
    with pytest.raises(ValueError, match=message):
        nk.Index([row], "haversine", parameters)
