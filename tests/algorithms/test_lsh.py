"""Each family collides at the rate of its formula, and the bucket predictors aggregate rightly."""

import math

import numpy as np
import pytest
from algorithm_helpers import QUERIES, ROWS, algorithm_of, recall_of
from scipy import sparse
from scipy.stats import norm

import nearkin as nk
from nearkin.algorithms.collector import NO_ROW
from nearkin.algorithms.lsh.cross_polytope import CrossPolytope
from nearkin.algorithms.lsh.families import HashFamily
from nearkin.algorithms.lsh.tables import MultiProbeHasher, build_tables, colliding_rows
from nearkin.algorithms.quantization.scaler import make_scaler
from nearkin.algorithms.recall.tuned_search import USE_EXACT
from nearkin.metrics.cosine import Cosine

RNG = np.random.default_rng(0)
AXES = np.linalg.qr(RNG.normal(size=(50, 2)))[0].T
STORAGES = [np.asarray, sparse.csr_array]


def collision_rate(name, pair, width=1.0):
    left, right = HashFamily(name, 20_000, 0, pair.shape[1], width=width).hash_rows(pair).values
    return np.mean(left == right)


def at_angle(angle):
    return np.array([[3, 0], [math.cos(angle), math.sin(angle)]]) @ AXES


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("angle", [0.2, 1.0, 2.5])
def test_hyperplanes(angle, storage):
    assert collision_rate("hyperplanes", storage(at_angle(angle))) == pytest.approx(
        1 - angle / math.pi, abs=0.015
    )


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("ratio", [0.7, 2.0, 8.0])
def test_p_stable_projections(ratio, storage):
    pair = at_angle(1.0)
    expected = {
        ("gaussian", 2): 1
        - 2 * norm.cdf(-ratio)
        - 2 / (math.sqrt(2 * math.pi) * ratio) * (1 - math.exp(-(ratio**2) / 2)),
        ("cauchy", 1): 2 * math.atan(ratio) / math.pi - math.log(1 + ratio**2) / (math.pi * ratio),
    }
    for (name, p), rate in expected.items():
        width = ratio * np.linalg.norm(pair[0] - pair[1], p)
        assert collision_rate(name, storage(pair), width) == pytest.approx(rate, abs=0.015)


@pytest.mark.parametrize("shared", [2, 10, 18])
def test_bit_sampling_and_min_hash(shared):
    pair = np.array(
        [np.arange(64) < 20, (np.arange(64) >= 20 - shared) & (np.arange(64) < 40 - shared)]
    )
    assert collision_rate("bit_sampling", pair) == pytest.approx(
        1 - 2 * (20 - shared) / 64, abs=0.015
    )
    assert collision_rate("min_hash", pair) == pytest.approx(shared / (40 - shared), abs=0.015)


@pytest.mark.parametrize("angle", [0.3, 1.0, 1.5])
def test_the_cross_polytope_collides_as_under_a_uniform_rotation(angle):
    left, right = RNG.normal(size=(2, 40_000, 32))
    turned = math.cos(angle) * left + math.sin(angle) * right
    expected = np.mean(np.equal(*(np.hstack([one, -one]).argmax(axis=1) for one in (left, turned))))
    scaler = make_scaler(np.zeros(50), 1.0, Cosine())
    buckets = np.hstack(
        [CrossPolytope(scaler, 50, 100, 64, seed).buckets(at_angle(angle), 1) for seed in range(80)]
    )
    assert np.mean(buckets[0] == buckets[1]) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("n_buckets", [0, 256, 20_000])
def test_further_probes_find_near_rows_ever_less_often(n_buckets):
    rows = RNG.normal(size=(300, 50))
    hasher = MultiProbeHasher(HashFamily("gaussian", 20 * 6, 0, 50, width=6.0), 20, 10**6)
    if n_buckets:
        hasher = CrossPolytope(make_scaler(np.zeros(50), 1.0, Cosine()), 50, 20, n_buckets, 0)
    probed = hasher.buckets(rows + 0.25 * RNG.normal(size=rows.shape), 8)
    own = hasher.buckets(rows, 1)
    rates = (probed == own).mean(axis=(0, 1))
    assert rates[0] > rates[1] > rates[2] > rates[7] > 0
    assert 0 <= probed.min() <= probed.max() < hasher.n_buckets


@pytest.mark.parametrize("count", [5, 60, 900])
def test_candidates_are_the_rows_of_the_most_collisions(count):
    rows = RNG.normal(size=(700, 6))
    hasher = MultiProbeHasher(HashFamily("hyperplanes", 12 * 7, 0, 6), 12, 700)
    own = hasher.buckets(rows, 1)
    probed = hasher.buckets(rows[:9], 3)
    is_excluded = np.arange(700) % 5 == 0
    candidates, _ = colliding_rows(build_tables(rows, hasher, None), probed, is_excluded, count)
    for found, buckets in zip(candidates, probed, strict=True):
        collisions = (own == buckets).sum(axis=(1, 2)) * ~is_excluded
        best = np.argsort(-collisions, kind="stable")[:count]
        assert sorted(found[found != NO_ROW]) == sorted(best[collisions[best] > 0])


@pytest.mark.parametrize("n_probes", [2, 3, 4])
def test_an_empty_set_finds_another_under_several_probes(n_probes):
    rows = np.random.default_rng(0).random((300, 40)) < 0.3
    rows[7] = False
    hasher = MultiProbeHasher(HashFamily("min_hash", 64 * 4, 0, 40), 64, len(rows))
    probed = hasher.buckets(rows[7:8], n_probes)
    candidates, _ = colliding_rows(build_tables(rows, hasher, None), probed, None, 5)
    assert 7 in candidates[0]


@pytest.mark.parametrize("aggregate", ["mean", "median", "mode"])
def test_a_bucket_answers_for_its_rows_or_a_coarser_one_does(aggregate):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 3))
    targets = rng.integers(0, 5, 200).astype(float)
    queries = np.vstack([2 * rng.normal(size=(60, 3)), np.full((1, 3), 1e6)])
    model = nk.LSHRegressor(1, n_hashes=10, aggregate=aggregate).fit(rows, targets)
    hashes = model._buckets.family.hash_rows(rows).values
    average = {
        "mean": np.mean,
        "median": np.median,
        "mode": lambda some: np.bincount(some.astype(int)).argmax(),
    }
    lengths = set()
    for answer, own in zip(
        model.predict(queries), model._buckets.family.hash_rows(queries).values, strict=True
    ):
        length = next(
            one for one in (10, 7, 4, 2, 1, 0) if (hashes == own)[:, :one].all(axis=1).any()
        )
        assert answer == pytest.approx(
            average[aggregate](targets[(hashes == own)[:, :length].all(axis=1)])
        )
        lengths.add(length)
    assert len(lengths) >= 4


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "hamming", "jaccard"])
def test_the_classifier_learns_and_keeps_no_rows(metric, tmp_path):
    labels = RNG.integers(0, 3, 1500)
    order = RNG.permutation(1200)
    rows = (RNG.random((3, 200)) ** 3)[labels] > RNG.random((1500, 200))
    rows = rows if metric in ("hamming", "jaccard") else rows + RNG.normal(0, 0.01, rows.shape)
    model = nk.LSHClassifier(metric=metric).fit(rows[:1200], labels[:1200])
    probabilities = model.predict_proba(rows[1200:])
    assert model.score(rows[1200:], labels[1200:]) > 0.9
    np.testing.assert_array_equal(model.predict(rows[1200:]), probabilities.argmax(axis=1))
    nk.save(nk.LSHClassifier(metric=metric).fit(rows[order], labels[order]), tmp_path / "model.nk")
    np.testing.assert_array_equal(
        nk.load(tmp_path / "model.nk").predict_proba(rows[1200:]), probabilities
    )
    assert rows[0].tobytes() not in (tmp_path / "model.nk").read_bytes()


@pytest.mark.parametrize(
    ("metric", "make"),
    [
        ("hamming", lambda rows: rows > 0),
        ("hamming", lambda rows: np.digitize(rows, [-3, 3])),
        ("jaccard", lambda rows: rows > 3),
        ("jaccard", lambda rows: sparse.csr_array(rows > 3)),
        ("cosine", lambda rows: sparse.csr_array(rows * (rows > 0))),
        ("euclidean", lambda rows: sparse.csr_array(rows * (rows > 0))),
        ("manhattan", lambda rows: sparse.csr_array(rows * (rows > 0))),
    ],
)
def test_lsh_on_bits_sets_and_sparse_rows(metric, make):
    rows, queries = make(ROWS[:2500]), make(QUERIES[:200])
    index = nk.Index(rows, metric, algorithm="lsh", recall=0.8)
    assert recall_of(index, queries, rows, 10, metric) > 0.79
    assert algorithm_of(index).ef(10) != USE_EXACT
