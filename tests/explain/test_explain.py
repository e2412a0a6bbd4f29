"""An explanation's shares make the prediction, and its columns make the distances."""

import numpy as np
import oracle
import pandas as pd
import pytest
from sample_tables import customers, reviews, tiers
from samples import documents
from scipy import sparse

import nearkin as nk

RNG = np.random.default_rng(0)
DATA = {
    "plain": (RNG.normal(size=(90, 3)), "euclidean"),
    "tied": (RNG.integers(0, 3, (90, 3)), "manhattan"),
    "duplicates": (RNG.integers(0, 4, (2400, 3)), "euclidean"),
    "no overlap": (documents(RNG, 120, 900, 2), "cosine"),
}


def class_shares(explanation, classes):
    return [explanation.shares[explanation.targets == name].sum() for name in classes]


@pytest.mark.parametrize("weights", ["uniform", "distance", "tricube"])
@pytest.mark.parametrize(
    ("name", "is_linear"),
    [(name, False) for name in DATA] + [("plain", True), ("tied", True), ("duplicates", True)],
)
def test_the_shares_make_the_prediction(name, is_linear, weights):
    rows, metric = DATA[name]
    rng = np.random.default_rng(1)
    queries = rows[:6] * (1 if name == "no overlap" else 1.25)
    rows = rows[6:]
    labels = rng.integers(0, 3, rows.shape[0])
    sample_weight = rng.choice([0, 1, 2.5], rows.shape[0])
    arguments = {
        "metric": metric,
        "weights": weights,
        **({"aggregate": "linear"} if is_linear else {}),
    }
    regressor = nk.KNeighborsRegressor(9, **arguments).fit(rows, labels, sample_weight)
    classifier = nk.KNeighborsClassifier(9, **arguments, class_weight={0: 3}).fit(
        rows, labels, sample_weight
    )
    matrix = oracle.distances(queries, rows, metric)
    for query, explanation in enumerate(regressor.explain(queries)):
        assert explanation.shares @ labels[explanation.ids] == pytest.approx(explanation.prediction)
        assert explanation.prediction == regressor.predict(queries)[query]
        assert explanation.shares.sum() == pytest.approx(1)
        np.testing.assert_array_equal(explanation.distances, matrix[query, explanation.ids])
        has_values = (abs(rows[explanation.ids]).sum(axis=1) + abs(queries[[query]]).sum()) > 0
        np.testing.assert_allclose(
            explanation.contributions.sum(axis=1), explanation.distances * has_values
        )
        kth_distance = np.sort(matrix[query, sample_weight > 0])[8]
        n_tied, n_nearer = (
            np.count_nonzero(compare(matrix[query, sample_weight > 0], kth_distance))
            for compare in (np.equal, np.less)
        )
        assert explanation.tie == (
            (n_tied, 9 - n_nearer, kth_distance) if n_tied + n_nearer > 9 else None
        )
    for explanation, expected in zip(
        classifier.explain(queries), classifier.predict_proba(queries), strict=True
    ):
        np.testing.assert_allclose(class_shares(explanation, range(3)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("metric", "parameters", "expected"),
    [
        ("euclidean", None, [0, 1, 4]),
        ("manhattan", None, [0, 1, 2]),
        ("chebyshev", None, [0, 0, 1]),
        ("minkowski", {"p": 3, "w": [1, 8, 1]}, [0, 1, 1]),
        ("mahalanobis", {"VI": [[1, 0, 0], [0, 2, 1], [0, 1, 1]]}, [0, 4, 6]),
        ("canberra", None, [0, 1 / 3, 1]),
        ("hamming", None, [0, 1, 1]),
        ("jaccard", None, [0, 0, 1]),
        ("gower", {"ranges": [1, 4, 2]}, [0, 1, 4]),
    ],
)
def test_what_each_column_adds(metric, parameters, expected):
    model = nk.KNeighborsRegressor(1, metric=metric, p=None, metric_params=parameters).fit(
        [[5, 2, 2]], [0]
    )
    (explanation,) = model.explain([[5, 1, 0]])
    np.testing.assert_allclose(
        explanation.contributions[0], explanation.distances * expected / np.sum(expected)
    )


def test_every_other_predictor_explains():
    rows = DATA["plain"][0]
    labels = np.arange(90) % 2
    for model in nk.RadiusNeighborsClassifier(2), nk.KNeighborsClassifierCV(), nk.LSHClassifier():
        (explanation,) = model.fit(rows, labels).explain(rows[:1] + 0.1)
        np.testing.assert_allclose(
            class_shares(explanation, [0, 1]), model.predict_proba(rows[:1] + 0.1)[0]
        )
        assert list(model.far_out([rows[0], rows[0] + 99])) == [
            False,
            True,
        ]
        assert "Predicted" in repr(explanation)
    (explanation,) = (
        nk.RadiusNeighborsClassifier(0.1, outlier_label=1).fit(rows, labels).explain([[9, 9, 9]])
    )
    assert (explanation.prediction, len(explanation.ids), explanation.is_far_out) == (
        1,
        0,
        True,
    )
    assert "0 rows" in repr(explanation)
    (explanation,) = (
        nk.KNeighborsRegressor(1, metric="precomputed")
        .fit(np.ones((2, 2)), [[1, 2], [3, 4]])
        .explain([[7, 5]], output=1)
    )
    assert (
        explanation.prediction,
        explanation.contributions,
        list(explanation.to_frame()["distance"]),
    ) == (4, None, [5])


def test_gowers_categories_come_back_as_words(tmp_path):
    frame = pd.DataFrame({"town": ["Ayr", "Bath", "Cork"], "size": [1.0, 2, 9]})
    nk.save(
        nk.KNeighborsRegressor(2, metric="gower").fit(frame, [1, 2, 3]).forget([2]),
        tmp_path / "model.nk",
    )
    (explanation,) = nk.load(tmp_path / "model.nk").explain(frame[1:2].assign(town="Deal"))
    assert (explanation.query["town"], list(explanation.rows["town"])) == ("Deal", ["Bath", "Ayr"])
    assert b"Cork" not in (tmp_path / "model.nk").read_bytes()


def test_auto_models_explain_in_the_users_cells():
    X, spend = customers(300)
    new, _ = customers(5, seed=1)
    regressor = nk.AutoRegressor().fit(X[:250], spend[:250])
    classifier = nk.AutoClassifier().fit(X, tiers(spend))
    regressor.partial_fit(X[250:], spend[250:]).forget(range(20))
    assert any(model["aggregate"] == "linear" for model in regressor.models_)
    for explanation, expected in zip(regressor.explain(new), regressor.predict(new), strict=True):
        assert explanation.shares @ spend[explanation.ids] == pytest.approx(expected)
        assert explanation.ids.min() >= 20
        for name in "id", "income", "region", "joined":
            np.testing.assert_array_equal(
                explanation.rows[name].astype(X[name].to_numpy().dtype), X[name][explanation.ids]
            )
        np.testing.assert_allclose(explanation.contributions.sum(axis=1), explanation.distances)
    prior = tiers(spend).value_counts(normalize=True)[classifier.classes_]
    for explanation, expected in zip(
        classifier.explain(new), classifier.predict_proba(new), strict=True
    ):
        np.testing.assert_allclose(
            class_shares(explanation, classifier.classes_) + explanation.prior_share * prior,
            expected,
        )

    (explanation,) = regressor.explain(X[30:31].assign(region="Mars"))
    own = explanation.contributions[list(explanation.ids).index(30)]
    assert explanation.columns[own.argmax()] == "region"
    assert own.max() == pytest.approx(own.sum())
    assert explanation.unfamiliar == ["region"]
    assert explanation.is_far_out
    frame = regressor.explain(new).to_frame("polars")
    assert frame["share"].sum() == pytest.approx(5)
    assert {"region", "distance from income"} < set(frame.columns)


def test_text_shows_the_shared_words():
    frame, is_good = reviews(150)
    (explanation,) = (
        nk.AutoClassifier().fit(frame, is_good).explain(frame[:1].assign(review="Superb, really"))
    )
    assert all(
        words == ["superb"] * ("superb" in text)
        for words, text in zip(explanation.shared, explanation.rows["review"], strict=True)
    )
    assert any(explanation.shared)
    model = nk.KNeighborsRegressor(1, metric="cosine").fit(sparse.csr_array([[1, 0, 5, 2]]), [0])
    assert model.explain(sparse.csr_array([[1, 1, 1, 0]]))[0].shared == [[2, 0]]


def test_one_ordinary_row_in_a_hundred_is_far_out():
    rows = np.random.default_rng(0).normal(size=(9000, 4))
    model = nk.KNeighborsClassifier().fit(rows[:3000], rows[:3000, 0] > 0)
    assert 0.004 < model.far_out(rows[3000:]).mean() < 0.02
    assert model.far_out(rows[:99] + 6).all()
    predictions = model.predict_or_abstain(rows[3000:], 0.9)
    truth = rows[3000:, 0] > 0
    is_given = np.not_equal(predictions, None)
    assert 0.7 < is_given.mean() < 0.95
    assert np.mean(predictions[is_given] == truth[is_given]) > 0.995


def test_cells_stay_text():
    frame = pd.DataFrame({"<b>": ["<script>\x1b[2J", "plain"] * 3})
    found = nk.AutoClassifier().fit(frame, ["<i>", "b"] * 3).explain(frame[:1])
    assert not any(tag in found._repr_html_() for tag in ("<b>", "<script", "<i>"))
    assert "&lt;script" in found._repr_html_()
    assert "\x1b" not in repr(found)


@pytest.mark.parametrize("model", [nk.KNeighborsRegressor(), nk.AutoRegressor()], ids=repr)
def test_copies_of_the_training_rows_make_no_query_far_out(model):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(650, 3)), [150])
    model.fit(np.repeat(rows, 2, axis=0), np.repeat(rows[:, 0], 2))
    assert model.far_out(queries).mean() < 0.05
    assert model.far_out(queries + 20).all()


def test_new_texts_are_not_far_out_for_falling_between_clusters_of_the_ridge_score():
    rng = np.random.default_rng(0)
    topics = rng.integers(0, 6, 1500)
    words = np.where(rng.random((1500, 25)) < 0.12, 3000 + 40 * topics[:, None], 0)
    words += np.where(words, rng.integers(0, 40, words.shape), rng.integers(0, 3000, words.shape))
    texts = [[" ".join(f"w{word}" for word in line)] for line in words]
    model = nk.AutoClassifier(metric="euclidean").fit(texts[:1200], topics[:1200])
    assert model.models_[0]["trend"]
    assert model.far_out(texts[1200:]).mean() < 0.05
