"""`KernelDensity`, against sums over all the pairs."""

import numpy as np
import pytest
from scipy import integrate, special, stats
from scipy.spatial.distance import cdist
from sklearn import neighbors

import nearkin as nk

PROFILES = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "exponential": lambda u: np.exp(-u),
    "tophat": lambda u: 1.0 * (u < 1),
    "epanechnikov": lambda u: (1 - u**2) * (u < 1),
    "linear": lambda u: (1 - u) * (u < 1),
    "cosine": lambda u: np.cos(np.pi / 2 * u) * (u < 1),
}
RNG = np.random.default_rng(0)
ROWS, QUERIES = RNG.normal(size=(1100, 3)), RNG.normal(size=(50, 3))


def density(rows, queries, kernel, bandwidth, metric="euclidean", weights=None):
    """Normalise by numerical integration, so that no formula is shared with the product."""
    profile, n_columns = PROFILES[kernel], rows.shape[1]
    edge = np.inf if profile(1.5) else 1
    radial = integrate.quad(lambda u: profile(u) * u ** (n_columns - 1), 0, edge, epsrel=1e-13)[0]
    volume = radial * 2 * np.pi ** (n_columns / 2) / special.gamma(n_columns / 2)
    terms = profile(cdist(queries, rows, metric) / bandwidth)
    return np.average(terms, axis=1, weights=weights) / volume / bandwidth**n_columns


@pytest.mark.parametrize(
    "metric",
    [
        pytest.param("euclidean", marks=pytest.mark.simd, id="in a tree"),
        pytest.param("sqeuclidean", marks=pytest.mark.boundscheck, id="listed"),
    ],
)
@pytest.mark.parametrize("kernel", PROFILES)
def test_the_density_is_the_sum_over_all_rows(kernel, metric):
    weights = np.random.default_rng(1).integers(0, 3, len(ROWS))
    for bandwidth, own in (0.2, None), (0.7, weights), (30, None):
        model = nk.KernelDensity(kernel=kernel, bandwidth=bandwidth, metric=metric)
        found = np.exp(model.fit(ROWS, sample_weight=own).score_samples(QUERIES))
        expected = density(ROWS, QUERIES, kernel, bandwidth, metric, own)
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("n_columns", [1, 2, 4, 20])
@pytest.mark.parametrize("kernel", PROFILES)
def test_each_kernel_integrates_to_one(kernel, n_columns):
    row = np.zeros((1, n_columns))
    found = np.exp(nk.KernelDensity(kernel=kernel).fit(row).score_samples(row + 0.1))
    np.testing.assert_allclose(found, density(row, row + 0.1, kernel, 1), rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_identical_rows_keep_their_own_weights(metric):
    rows = np.random.default_rng(2).integers(0, 4, (3000, 3)).astype(float)
    weights = np.arange(3000) % 7 * (rows[:, 0] > 0)
    model = nk.KernelDensity(metric=metric).fit(rows, sample_weight=weights)
    expected = density(rows, QUERIES, "gaussian", 1, metric, weights)
    np.testing.assert_allclose(np.exp(model.score_samples(QUERIES)), expected, rtol=1e-11)


@pytest.mark.parametrize("distance", [50, 1e4, 1e12])
def test_the_log_density_is_right_far_from_the_rows(distance):
    queries = QUERIES + distance
    exponents = -cdist(queries, ROWS, "sqeuclidean") / 2
    expected = special.logsumexp(exponents, axis=1) - np.log(len(ROWS) * (2 * np.pi) ** 1.5)
    found = nk.KernelDensity().fit(ROWS).score_samples(queries)
    np.testing.assert_allclose(found, expected, rtol=1e-14)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_the_units_do_not_matter(scale):
    found = nk.KernelDensity(bandwidth=scale).fit(ROWS * scale).score_samples(QUERIES * scale)
    expected = np.log(density(ROWS, QUERIES, "gaussian", 1)) - 3 * np.log(scale)
    np.testing.assert_allclose(found, expected, rtol=1e-14)


@pytest.mark.parametrize("kernel", ["gaussian", "exponential"])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0.1), (1e-3, 0), (5, 5)])
def test_a_tolerance_is_used_and_kept(kernel, atol, rtol):
    model = nk.KernelDensity(kernel=kernel, bandwidth=0.2, atol=atol, rtol=rtol).fit(ROWS)
    expected = density(ROWS, QUERIES, kernel, 0.2)
    shortfall = expected - np.exp(model.score_samples(QUERIES))
    assert (shortfall <= atol + rtol * expected).all()
    assert (shortfall / expected).max() > 1e-9


def test_threads_and_batches_change_no_bit():
    together = nk.KernelDensity(n_jobs=2).fit(ROWS).score_samples(ROWS)
    model = nk.KernelDensity(n_jobs=1).fit(ROWS)
    np.testing.assert_array_equal(model.score_samples(ROWS[5:9]), together[5:9])
    assert model.score_samples(ROWS[:0]).shape == (0,)


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
@pytest.mark.parametrize("weights", [None, np.arange(len(ROWS)) % 3])
def test_a_seed_draws_scikit_learns_sample(kernel, weights):
    ours, theirs = (
        cls(kernel=kernel, bandwidth=0.3).fit(ROWS, sample_weight=weights).sample(20, 3)
        for cls in (nk.KernelDensity, neighbors.KernelDensity)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize(
    "arguments",
    [{"bandwidth": 0}, {"bandwidth": "wide"}, {"kernel": "box"}, {"algorithm": "x"}, {"atol": -1}],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))}"):
        nk.KernelDensity(**arguments).fit(ROWS)


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@pytest.mark.parametrize("weights", [None, RNG.random(1100), RNG.random(1100) * 1e6])
@pytest.mark.parametrize("n_columns", [1, 3])
def test_a_rule_of_thumb_is_scipys_averaged_over_the_columns(rule, weights, n_columns):
    rows = (ROWS * [200, 5, 70] + 1e4)[:, :n_columns]
    covariance = stats.gaussian_kde(rows.T, rule, weights).covariance
    model = nk.KernelDensity(bandwidth=rule).fit(rows, sample_weight=weights)
    assert model.bandwidth_ == pytest.approx(np.sqrt(covariance.diagonal().mean()), rel=1e-9)


def scott(rows, weights=None, **arguments):
    model = nk.KernelDensity(bandwidth="scott", **arguments)
    return model.fit(rows, sample_weight=weights).bandwidth_


def test_a_rule_of_thumb_counts_whole_weights_as_rows():
    counts = np.arange(1100) % 4
    assert scott(ROWS, counts) == pytest.approx(scott(ROWS.repeat(counts, axis=0)))


def test_a_rule_of_thumb_is_in_the_units_of_the_distance():
    for scale in 1e-200, 1e200:
        assert scott(ROWS * scale) / scale == pytest.approx(scott(ROWS))
    assert scott(ROWS * 200, metric="seuclidean") == pytest.approx(1100 ** (-1 / 7), rel=1e-3)
    degrees, kilometres = ROWS[:, :2] / 10, {"degrees": True, "radius": 6371}
    expected = scott(np.radians(degrees) * 6371)
    assert scott(degrees, metric="haversine", metric_params=kilometres) == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("n_rows", [1, 32])
def test_a_rule_of_thumb_takes_identical_rows_to_have_a_deviation_of_1(n_rows):
    assert scott(np.full((n_rows, 1), 0.1)) == pytest.approx(n_rows**-0.2)
