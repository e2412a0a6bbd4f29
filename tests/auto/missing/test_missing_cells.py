"""A query is answered from the cells that it has, and its interval or set still covers."""

import copy
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss

import nearkin as nk
from nearkin.auto import predict_with_interval

TOWNS = [f"town {letter}{number}" for letter in "abcdef" for number in "uvwxyz"]
GRADES = pd.CategoricalDtype(["low", "middle", "high"], ordered=True)


def houses(n_rows, seed):
    """A column of every kind. Each moves the price, and all tell something of one hidden size."""
    rng = np.random.default_rng(seed)
    size, age, town, view, style, grade = 0.8 * rng.normal(size=n_rows) + 0.6 * rng.normal(
        size=(6, n_rows)
    )
    towns, grades = (town * 7 + 18).clip(0, 35).astype(int), np.digitize(grade, [-0.5, 0.5])
    words = np.where(view > 0, "sea view and", "busy road and")
    frame = pd.DataFrame(
        {
            "size": np.exp(size / 2),
            "built": np.datetime64("2000-01-01") + (age * 1000).astype(int),
            "town": np.array(TOWNS)[towns],
            "advert": [f"{one} w{rng.integers(40)} w{rng.integers(40)} nearby" for one in words],
            "photo": list(style[:, None] + rng.normal(0, 0.3, (n_rows, 16))),
            "grade": pd.Categorical.from_codes(grades, dtype=GRADES),
        }
    )
    price = 3 * size + age + towns / 7 + 2 * (view > 0) + style + grades
    return frame, price + rng.normal(0, 0.3, n_rows)


def blanked(frame, share, seed=0, columns=None):
    is_blank = np.random.default_rng(seed).random(frame.shape) < share
    return frame.mask(is_blank & frame.columns.isin(frame.columns if columns is None else columns))


def without(frame, column):
    return blanked(frame, 1, columns=[column])


X, PRICES = houses(500, 0)
QUERIES, TRUTH = houses(500, 1)
GAPPY = blanked(QUERIES, 0.2)


def tiers(prices):
    return np.digitize(prices, [1.5, 7.5])


def rmse(predictions, truth=TRUTH):
    return np.sqrt(np.mean((predictions - truth) ** 2))


def coverage(model, queries, truth=TRUTH):
    low, high = model.predict_interval(queries).T
    return np.mean((low <= truth) & (truth <= high))


def set_coverage(model, queries, truth):
    return np.mean([one in own for one, own in zip(truth, model.predict_set(queries), strict=True)])


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(X, PRICES)


@pytest.fixture(scope="module")
def classifier():
    return nk.AutoClassifier().fit(X, tiers(PRICES))


@cache
def error_without(column):
    """Give the error of a model that never had a column."""
    return rmse(nk.AutoRegressor().fit(X.drop(columns=column), PRICES).predict(QUERIES))


def assert_is_unknown(model, column):
    predictions, low, high = predict_with_interval(model, without(QUERIES, column), 0.9).T
    assert rmse(predictions) < 1.15 * error_without(column)
    assert np.mean((low <= TRUTH) & (high >= TRUTH)) > 0.87


@pytest.mark.parametrize("column", X.columns.drop("town"))
def test_a_missing_cell_of_any_kind_is_unknown(regressor, column):
    assert_is_unknown(regressor, column)


def test_a_missing_group_is_a_new_one(regressor):
    assert regressor.group_column_ == "town"
    assert rmse(regressor.predict(without(QUERIES, "town"))) < 1.15 * error_without("town")
    # These intervals have no margin, so a few hundred queries could fall short by chance.
    queries, truth = houses(6000, 1)
    assert coverage(regressor, without(queries, "town"), truth) > 0.87


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_so_it_is_if_fit_saw_some_by_chance(share):
    assert_is_unknown(nk.AutoRegressor().fit(blanked(X, share, 2, ["size"]), PRICES), "size")


def test_intervals_cover_when_a_fifth_of_the_cells_are_missing(regressor):
    assert 0.87 < coverage(regressor, GAPPY) < 0.97


@pytest.mark.parametrize("queries", [GAPPY, without(QUERIES, "size")], ids=["a fifth", "size"])
def test_probabilities_stay_calibrated_and_sets_cover(classifier, queries):
    truth, probabilities = tiers(TRUTH), classifier.predict_proba(queries)
    accuracy = np.mean(probabilities.argmax(axis=1) == truth)
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)
    for tier in range(3):
        assert set_coverage(classifier, queries[truth == tier], truth[truth == tier]) > 0.87
    assert np.mean(list(map(len, classifier.predict_set(queries)))) < 1.8


def test_an_empty_row_gets_the_overall_answer_and_is_far_out(regressor, classifier):
    empty = dict.fromkeys(X.columns)
    assert regressor.predict(empty) == pytest.approx(PRICES.mean(), abs=0.3 * PRICES.std())
    assert coverage(regressor, empty) > 0.87
    assert_allclose(classifier.predict_proba(empty)[0], np.bincount(tiers(PRICES)) / 500, atol=0.15)
    assert regressor.far_out(empty).all()
    assert "Far out" in repr(regressor.explain(empty))
    assert regressor.far_out(without(QUERIES, "advert")).mean() < 0.05


def informative(n_rows, seed, effect):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    is_blank = rng.random(n_rows) < 0.2
    y = frame["a"] + frame["b"] + rng.normal(0, 0.2, n_rows) + is_blank * effect(frame, rng)
    return frame.assign(a=frame["a"].mask(is_blank)), y.to_numpy(), is_blank


@pytest.mark.parametrize(
    "effect", [lambda frame, rng: 4, lambda frame, rng: -3 * frame["b"]], ids=["shift", "slope"]
)
@pytest.mark.parametrize("together", [False, True])
def test_a_gap_that_told_something_still_does(effect, together):
    (rows, y, lacks), (queries, truth, is_blank) = (informative(n, n, effect) for n in (550, 2000))
    if together:  # Each of two columns could then hide the effect of the other.
        rows["c"], queries["c"] = rows["c"].mask(lacks), queries["c"].mask(is_blank)
    model = nk.AutoRegressor().fit(rows, y)
    assert rmse(model.predict(queries[is_blank]), truth[is_blank]) < 1.4
    assert coverage(model, queries[is_blank], truth[is_blank]) > 0.87


def test_sets_cover_the_rows_with_such_a_gap():
    (rows, y, _), (queries, truth, is_blank) = (
        informative(n, n, lambda frame, rng: rng.normal(2, 4, len(frame))) for n in (550, 2000)
    )
    model = nk.AutoClassifier().fit(rows, y > 0)
    assert set_coverage(model, queries[is_blank], truth[is_blank] > 0) > 0.87


def test_a_gap_can_tell_of_a_rare_class():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(500, 2)), columns=["a", "b"])
    labels = np.argsort(np.argsort(rows["a"])) // 25
    rows.loc[:11, "b"], labels[:12] = np.nan, 99
    assert nk.AutoClassifier().fit(rows, labels).predict({"a": 0.0, "b": None}) == 99


def test_a_cell_that_does_not_apply_is_not_filled():
    rng = np.random.default_rng(0)
    has_garage, area, size = rng.random(400) < 0.7, rng.uniform(1, 5, 400), rng.normal(size=400)
    rows = pd.DataFrame({"garage": has_garage, "area": np.where(has_garage, area, np.nan)})
    y = size + has_garage * area
    model = nk.AutoRegressor().fit(rows.assign(size=size), y)
    queries = pd.DataFrame({"garage": [False, True], "area": np.nan, "size": 0.0})
    assert_allclose(model.predict(queries), [0, 3], atol=0.4)


def test_explain_names_the_missing_cells_and_gives_the_answer(regressor, classifier):
    queries = GAPPY[:12]
    by_query = zip(regressor.explain(queries), regressor.predict(queries), strict=True)
    for (why, prediction), is_blank in zip(by_query, queries.isna().to_numpy(), strict=True):
        assert why.prediction == prediction == pytest.approx(why.shares @ why.targets)
        assert why.missing == why.to_dict()["missing"] == list(X.columns[is_blank])
        assert (f"Missing: {', '.join(why.missing)}." in why.sentences()) == is_blank.any()
        assert_allclose(why.contributions[:, np.isin(why.columns, why.missing)], 0, atol=1e-4)
    priors = np.bincount(tiers(PRICES)) / 500
    for why, own in zip(
        classifier.explain(queries), classifier.predict_proba(queries), strict=True
    ):
        assert_allclose(np.bincount(why.targets, why.shares, 3) + why.prior_share * priors, own)


def test_an_answer_depends_on_no_other_query(regressor, classifier):
    queries = pd.concat([GAPPY[:15], without(QUERIES[:5], "size")])
    for method in regressor.predict_interval, classifier.predict_proba, regressor.transform:
        assert_array_equal(
            np.vstack([method(queries[at : at + 1]) for at in range(20)]), method(queries)
        )
    is_complete = GAPPY.notna().all(axis=1)
    assert_array_equal(
        regressor.predict_interval(GAPPY)[is_complete],
        regressor.predict_interval(GAPPY[is_complete]),
    )


def test_nor_on_the_order_of_rows_or_columns_or_on_threads(regressor):
    order = np.random.default_rng(0).permutation(len(X))
    other = nk.AutoRegressor(n_jobs=1).fit(X.iloc[order, ::-1], PRICES[order])
    assert_array_equal(other.predict_interval(GAPPY[:60]), regressor.predict_interval(GAPPY[:60]))


def test_a_filter_limits_the_rows_of_every_draw(regressor):
    masks = np.random.default_rng(0).random((8, 500)) < 0.2
    for why, mask in zip(regressor.explain(GAPPY[:8], allow=masks), masks, strict=True):
        assert mask[why.ids].all()


def test_similar_rows_are_found_by_the_cells_that_are_there(regressor):
    ids = regressor.kneighbors(without(QUERIES, "size"), 5, return_distance=False)
    assert np.corrcoef(X["size"].to_numpy()[ids].mean(axis=1), QUERIES["size"])[0, 1] > 0.6


def test_added_rows_with_gaps_do_not_pass_for_the_median(regressor):
    more, prices = houses(500, 2)
    model = copy.copy(regressor).partial_fit(without(more, "size"), prices)
    assert rmse(model.predict(QUERIES)) < 1.03 * rmse(regressor.predict(QUERIES))
    assert rmse(model.predict(without(QUERIES, "size"))) < 1.15 * error_without("size")
    assert coverage(model, without(QUERIES, "size")) > 0.87
    assert_array_equal(model.kneighbors(without(more[:5], "size"), 1)[0], 0)


@pytest.mark.parametrize("column", ["built", "photo", "grade"])
def test_nor_do_they_in_other_kinds_of_column(regressor, column):
    rows = without(X[:3], column)
    model = copy.copy(regressor).partial_fit(rows, PRICES[:3])
    assert model.transform(rows)[:, -1].all()
    assert not model.transform(X[:3])[:, -1].any()
    assert_array_equal(model.kneighbors(rows, 1, return_distance=False).ravel(), [500, 501, 502])


def test_a_saved_model_gives_the_same_answers_between_edits(regressor):
    more, prices = houses(120, 2)
    more = blanked(more, 0.1).assign(town=lambda rows: rows["town"].replace(TOWNS[18], "new"))
    model = copy.copy(regressor)
    for start, stop in (0, 30), (30, 31), (31, 40), (40, 120):
        model.predict(GAPPY[:5])
        model.partial_fit(more[start:stop], prices[start:stop])
        loaded = pickle.loads(pickle.dumps(model))
        assert_array_equal(loaded.predict_interval(GAPPY[:9]), model.predict_interval(GAPPY[:9]))
    assert_array_equal(model.kneighbors(more, 1)[0], 0)


def test_a_forgotten_row_lends_no_cell(regressor):
    more, prices = houses(100, 2)
    model = copy.copy(regressor).partial_fit(more.assign(town=TOWNS[18]), prices)
    assert not np.array_equal(model.predict(GAPPY[:20]), regressor.predict(GAPPY[:20]))
    model.forget(range(500, 600))
    assert_array_equal(model.predict(GAPPY[:20]), regressor.predict(GAPPY[:20]))


def test_a_learned_row_is_not_its_own_donor():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(200, 3)))
    y = noise[0] + rng.normal(0, 0.1, 200)
    rows = blanked(noise, 0.4, 1)
    is_blank = rows[0].isna()
    predictions = nk.AutoRegressor().fit(rows, y).predict(None)
    assert np.corrcoef(predictions[is_blank], y[is_blank])[0, 1] < 0.25


@pytest.mark.parametrize("n_rows", [2, 3, 12])
@pytest.mark.parametrize("columns", [[name] for name in X] + [list(X)], ids=str)
@pytest.mark.usefixtures("quick_tuning")
def test_the_smallest_tables_answer(columns, n_rows):
    kinds = {"advert": "text", "town": "category"}
    rows = X[columns].iloc[[np.argmin(PRICES), np.argmax(PRICES), *range(n_rows - 2)]]
    y = np.arange(n_rows) % 2
    kinds = {name: kind for name, kind in kinds.items() if name in columns}
    model = nk.AutoClassifier(kinds=kinds).fit(rows, y)
    queries = pd.concat([GAPPY[columns][:8], blanked(rows, 1)])
    assert log_loss(np.zeros(len(queries)), model.predict_proba(queries), labels=[0, 1]) < 5
    assert model.forget(range(1, n_rows)).predict(queries).tolist() == [0] * len(queries)
