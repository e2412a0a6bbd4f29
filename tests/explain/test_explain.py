"""An explanation's shares make the prediction, and its columns make the distances."""

from dataclasses import replace

import numpy as np
import oracle
import pandas as pd
import pytest
from sample_tables import customers, reviews, tiers
from samples import documents
from scipy import sparse

import nearkin as nk
from nearkin.explain.explanation import Explanations

RNG = np.random.default_rng(0)
DATA = {
    "plain": (RNG.normal(size=(90, 3)), "euclidean"),
    "tied": (RNG.integers(0, 3, (90, 3)), "manhattan"),
    "duplicates": (RNG.integers(0, 4, (2400, 3)), "euclidean"),
    "no overlap": (documents(RNG, 120, 900, 2), "cosine"),
}


def class_shares(explanation, classes):
    return [explanation.shares[explanation.targets == name].sum() for name in classes]


class Case:
    """Six queries, and weighted training rows with three labels."""

    def __init__(self, name, is_linear, weights):
        data, metric = DATA[name]
        rng = np.random.default_rng(1)
        self.queries = data[:6] if name == "no overlap" else data[:6] * 1.25
        self.rows = data[6:]
        self.labels = rng.integers(0, 3, self.rows.shape[0])
        self.sample_weight = rng.choice([0, 1, 2.5], self.rows.shape[0])
        self.distances = oracle.distances(self.queries, self.rows, metric)
        self.params = {"n_neighbors": 9, "metric": metric, "weights": weights}
        if is_linear:
            self.params["aggregate"] = "linear"

    def fit(self, model):
        return model.set_params(**self.params).fit(self.rows, self.labels, self.sample_weight)


@pytest.fixture(
    params=[
        (name, is_linear, weights)
        for name in DATA
        for is_linear in ([False] if name == "no overlap" else [False, True])
        for weights in ("uniform", "distance", "tricube")
    ],
    ids=str,
)
def case(request):
    return Case(*request.param)


def test_the_shares_make_a_regressors_prediction(case):
    model = case.fit(nk.KNeighborsRegressor())
    predictions = model.predict(case.queries)
    for explanation, expected in zip(model.explain(case.queries), predictions, strict=True):
        assert explanation.prediction == expected
        assert explanation.shares @ case.labels[explanation.ids] == pytest.approx(expected)
        assert explanation.shares.sum() == pytest.approx(1)


def test_the_shares_make_a_classifiers_probabilities(case):
    model = case.fit(nk.KNeighborsClassifier(class_weight={0: 3}))
    probabilities = model.predict_proba(case.queries)
    for explanation, expected in zip(model.explain(case.queries), probabilities, strict=True):
        np.testing.assert_allclose(class_shares(explanation, range(3)), expected, atol=1e-12)


def test_the_contributions_make_the_distances(case):
    for query, explanation in enumerate(case.fit(nk.KNeighborsRegressor()).explain(case.queries)):
        expected = case.distances[query, explanation.ids]
        np.testing.assert_array_equal(explanation.distances, expected)
        magnitudes = abs(case.rows[explanation.ids]).sum(axis=1) + abs(case.queries[[query]]).sum()
        expected[magnitudes == 0] = 0  # Two empty rows have no column to attribute it to.
        np.testing.assert_allclose(explanation.contributions.sum(axis=1), expected)


def test_a_tie_at_the_kth_distance_is_reported(case):
    for query, explanation in enumerate(case.fit(nk.KNeighborsRegressor()).explain(case.queries)):
        distances = case.distances[query, case.sample_weight > 0]
        kth_distance = np.sort(distances)[8]
        n_tied = np.count_nonzero(distances == kth_distance)
        n_nearer = np.count_nonzero(distances < kth_distance)
        if n_tied + n_nearer > 9:
            assert explanation.tie == (n_tied, 9 - n_nearer, kth_distance)
        else:
            assert explanation.tie is None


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


@pytest.mark.parametrize(
    "model",
    [nk.RadiusNeighborsClassifier(2), nk.KNeighborsClassifierCV(), nk.LSHClassifier()],
    ids=repr,
)
def test_every_other_classifier_explains(model):
    rows, _ = DATA["plain"]
    query = rows[:1] + 0.1
    (explanation,) = model.fit(rows, np.arange(90) % 2).explain(query)
    np.testing.assert_allclose(class_shares(explanation, [0, 1]), model.predict_proba(query)[0])
    assert "Predicted" in repr(explanation)
    assert model.far_out([rows[0], rows[0] + 99]).tolist() == [False, True]


def test_a_query_with_no_row_in_its_radius():
    rows, _ = DATA["plain"]
    model = nk.RadiusNeighborsClassifier(0.1, outlier_label=1).fit(rows, np.arange(90) % 2)
    (explanation,) = model.explain([[9, 9, 9]])
    assert explanation.prediction == 1
    assert len(explanation.ids) == 0
    assert explanation.is_far_out
    assert "0 rows" in repr(explanation)


def test_a_second_output_under_precomputed_distances():
    model = nk.KNeighborsRegressor(1, metric="precomputed").fit(np.ones((2, 2)), [[1, 2], [3, 4]])
    (explanation,) = model.explain([[7, 5]], output=1)
    assert explanation.prediction == 4
    assert explanation.contributions is None
    assert list(explanation.to_frame()["distance"]) == [5]


def test_gowers_categories_come_back_as_words(tmp_path):
    frame = pd.DataFrame({"town": ["Ayr", "Bath", "Cork"], "size": [1.0, 2, 9]})
    nk.save(
        nk.KNeighborsRegressor(2, metric="gower").fit(frame, [1, 2, 3]).forget([2]),
        tmp_path / "model.nk",
    )
    (explanation,) = nk.load(tmp_path / "model.nk").explain(frame[1:2].assign(town="Deal"))
    assert (explanation.query["town"], list(explanation.rows["town"])) == ("Deal", ["Bath", "Ayr"])
    assert b"Cork" not in (tmp_path / "model.nk").read_bytes()


@pytest.fixture(scope="module")
def edited_auto_regressor():
    X, spend = customers(300)
    model = nk.AutoRegressor().fit(X[:250], spend[:250])
    model.partial_fit(X[250:], spend[250:]).forget(range(20))
    assert any(member["aggregate"] == "linear" for member in model.models_)
    return model


def test_an_auto_regressor_explains_in_the_users_cells(edited_auto_regressor):
    X, spend = customers(300)
    queries, _ = customers(5, seed=1)
    explanations = edited_auto_regressor.explain(queries)
    predictions = edited_auto_regressor.predict(queries)
    for explanation, expected in zip(explanations, predictions, strict=True):
        assert explanation.shares @ spend[explanation.ids] == pytest.approx(expected)
        assert explanation.ids.min() >= 20
        for name in "id", "income", "region", "joined":
            cells = explanation.rows[name].astype(X[name].to_numpy().dtype)
            np.testing.assert_array_equal(cells, X[name][explanation.ids])
        np.testing.assert_allclose(explanation.contributions.sum(axis=1), explanation.distances)


def test_an_auto_classifiers_shares_and_prior_make_its_probabilities():
    X, spend = customers(300)
    queries, _ = customers(5, seed=1)
    model = nk.AutoClassifier().fit(X, tiers(spend))
    prior = tiers(spend).value_counts(normalize=True)[model.classes_]
    probabilities = model.predict_proba(queries)
    for explanation, expected in zip(model.explain(queries), probabilities, strict=True):
        shares = class_shares(explanation, model.classes_)
        np.testing.assert_allclose(shares + explanation.prior_share * prior, expected)


def test_an_unseen_category_is_named_and_makes_the_whole_distance(edited_auto_regressor):
    X, _ = customers(300)
    (explanation,) = edited_auto_regressor.explain(X[30:31].assign(region="Mars"))
    contributions = explanation.contributions[list(explanation.ids).index(30)]
    assert explanation.columns[contributions.argmax()] == "region"
    assert contributions.max() == pytest.approx(contributions.sum())
    assert explanation.unfamiliar == ["region"]
    assert explanation.is_far_out


def test_explanations_as_a_data_frame(edited_auto_regressor):
    queries, _ = customers(5, seed=1)
    frame = edited_auto_regressor.explain(queries).to_frame("polars")
    assert frame["share"].sum() == pytest.approx(5)
    assert {"region", "distance from income"} < set(frame.columns)


def test_a_data_frame_of_queries_that_were_measured_by_different_columns():
    (wide,) = nk.KNeighborsRegressor(1).fit([[0, 0], [30, 40]], [1, 2]).explain([[3, 4]])
    narrow = replace(wide, columns=["x1"], contributions=wide.distances[:, None])
    frame = Explanations([wide, narrow]).to_frame()
    assert list(frame["distance from x0"]) == pytest.approx([1.8, 0])
    assert list(frame["distance from x1"]) == pytest.approx([3.2, 5])
    frame = Explanations([narrow, wide]).to_frame()
    assert list(frame["distance from x0"]) == pytest.approx([0, 1.8])


def test_text_shows_the_shared_words():
    frame, is_good = reviews(150)
    (explanation,) = (
        nk.AutoClassifier().fit(frame, is_good).explain(frame[:1].assign(review="Superb, really"))
    )
    for words, text in zip(explanation.shared, explanation.rows["review"], strict=True):
        assert words == (["superb"] if "superb" in text else [])
    assert any(explanation.shared)


def test_sparse_rows_show_the_shared_columns():
    model = nk.KNeighborsRegressor(1, metric="cosine").fit(sparse.csr_array([[1, 0, 5, 2]]), [0])
    assert model.explain(sparse.csr_array([[1, 1, 1, 0]]))[0].shared == [[2, 0]]


def test_one_ordinary_row_in_a_hundred_is_far_out():
    rows = np.random.default_rng(0).normal(size=(9000, 4))
    model = nk.KNeighborsClassifier().fit(rows[:3000], rows[:3000, 0] > 0)
    assert 0.004 < model.far_out(rows[3000:]).mean() < 0.02
    assert model.far_out(rows[:99] + 6).all()


def test_abstaining_leaves_the_predictions_that_are_right():
    rows = np.random.default_rng(0).normal(size=(9000, 4))
    model = nk.KNeighborsClassifier().fit(rows[:3000], rows[:3000, 0] > 0)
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


@pytest.mark.parametrize(("n_rows", "scaling"), [(550, "standard"), (1200, "network")])
def test_new_texts_are_not_far_out_for_falling_between_learned_clusters(n_rows, scaling):
    rng = np.random.default_rng(0)
    topics = rng.integers(0, 6, 1500)
    words = np.where(rng.random((1500, 25)) < 0.12, 3000 + 40 * topics[:, None], 0)
    words += np.where(words, rng.integers(0, 40, words.shape), rng.integers(0, 3000, words.shape))
    texts = [[" ".join(f"w{word}" for word in line)] for line in words]
    model = nk.AutoClassifier(metric="euclidean").fit(texts[:n_rows], topics[:n_rows])
    assert model.models_[0]["scaling"] == scaling
    assert model.far_out(texts[1200:]).mean() < 0.05


def test_long_labels_and_texts_with_a_common_opening_can_be_told_apart():
    opening = "Dear customer service team, I am writing to you about " * 3
    topics = ["a refund", "a delay", "a fault", "a gift"]
    X = [[opening + topic] for topic in topics]
    model = nk.AutoClassifier(n_neighbors=4, weights="uniform", kinds={0: "text"})
    (why,) = model.fit(X, [opening + topic.upper() for topic in topics]).explain(X[:1])
    table = str(why.table())
    assert all(topic[2:] in table and topic[2:].upper() in table for topic in topics)
    assert why.prediction in why.sentences()[0]
