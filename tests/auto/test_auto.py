"""The Auto models read a raw table, learn what matters, and say how sure they are."""

import copy
import pickle
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_tables import customers, reviews, tiers
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import log_loss

import nearkin as nk
from nearkin.auto import file_format_of, record_source
from nearkin.estimators.protocols import training_data_of
from nearkin.tables.text_encodings import FINGERPRINT_TEXT

X, SPEND = customers(500)
NEW_X, NEW_SPEND = customers(2000, seed=1)
SHUFFLE = np.random.default_rng(0).permutation(len(X))


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(X, SPEND)


@pytest.fixture(scope="module")
def classifier():
    return nk.AutoClassifier().fit(X, tiers(SPEND))


def test_columns_are_recognized(regressor):
    kinds = "identifier number number number category boolean category date constant"
    assert list(regressor.kinds_.values()) == kinds.split()
    assert list(regressor.notes_) == ["id", "country"]


def test_the_informative_columns_get_the_weight(regressor):
    assert set(list(regressor.column_weights_)[:3]) == {"income", "region", "member"}
    assert sum(regressor.column_weights_.values()) == pytest.approx(1)


def test_the_ensemble_predicts_new_rows(regressor):
    assert sum(model["share"] for model in regressor.models_) == pytest.approx(1)
    assert regressor.score(NEW_X, NEW_SPEND) > 0.92


def test_an_interaction_is_found_among_noise():
    rows = np.random.default_rng(0).normal(size=(1600, 12))
    labels = (rows[:, 3] > 0) ^ (rows[:, 8] > 0)
    model = nk.AutoClassifier().fit(rows[:800], labels[:800])
    assert set(list(model.column_weights_)[:2]) == {"x3", "x8"}
    assert model.score(rows[800:], labels[800:]) > 0.93


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, lambda frame: frame.convert_dtypes()]
)
def test_any_frame_gives_the_same_model(regressor, convert):
    model = nk.AutoRegressor().fit(convert(X), SPEND)
    assert_array_equal(model.predict(convert(NEW_X[:50])), regressor.predict(NEW_X[:50]))


def test_row_order_and_threads_do_not_change_a_regressor(regressor):
    shuffled = nk.AutoRegressor(n_jobs=1).fit(X.iloc[SHUFFLE], SPEND.iloc[SHUFFLE])
    rows = NEW_X[:99]
    assert_array_equal(shuffled.predict_interval(rows), regressor.predict_interval(rows))


def test_row_order_and_threads_do_not_change_a_classifier(classifier):
    shuffled = nk.AutoClassifier(n_jobs=1).fit(X.iloc[SHUFFLE], tiers(SPEND.iloc[SHUFFLE]))
    assert_array_equal(shuffled.predict_proba(NEW_X[:99]), classifier.predict_proba(NEW_X[:99]))


def test_the_order_of_the_columns_does_not_change_a_model(regressor):
    model = nk.AutoRegressor().fit(X.iloc[:, ::-1], SPEND)
    assert_array_equal(model.predict_interval(NEW_X[:99]), regressor.predict_interval(NEW_X[:99]))
    assert list(model.explain(NEW_X[:1])[0].columns[:2]) == ["joined", "branch"]


def test_nor_does_that_of_unnamed_columns_with_the_same_values():
    rows = np.indices((6, 6, 6)).reshape(3, -1).T
    y = np.sin(rows @ [1, 0.5, 0.1])
    first, second = (
        nk.AutoRegressor().fit(rows[:, order], y).predict(rows[:, order] + 0.3)
        for order in ([0, 1, 2], [2, 0, 1])
    )
    assert_array_equal(first, second)


def test_columns_are_matched_by_name(regressor):
    rearranged = NEW_X[:20].iloc[:, ::-1].drop(columns="id").assign(extra=1)
    rearranged = rearranged.rename(columns={"region": " Region"})
    assert_array_equal(regressor.predict(rearranged), regressor.predict(NEW_X[:20]))


def test_a_missing_column_is_refused(regressor):
    with pytest.raises(ValueError, match="'income' is missing"):
        regressor.predict(NEW_X.drop(columns="income"))


def test_a_row_gets_the_same_prediction_in_any_batch(regressor):
    one_by_one = [regressor.predict(NEW_X[row : row + 1])[0] for row in range(20)]
    assert_array_equal(one_by_one, regressor.predict(NEW_X[:20]))


def test_no_rows_get_no_predictions(regressor):
    assert regressor.predict(NEW_X[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("column", "value", "equivalent"),
    [
        ("region", "Mars", "Venus"),  # All unseen levels are alike.
        ("noise", 1e200, 1e6),  # An extreme number is clipped.
    ],
)
def test_an_unseen_or_extreme_value_is_read_as_documented(regressor, column, value, equivalent):
    rows = NEW_X[:300]
    expected = regressor.predict(rows.assign(**{column: equivalent}))
    assert_array_equal(regressor.predict(rows.assign(**{column: value})), expected)


@pytest.mark.parametrize("change", [{"rate": None}, {"joined": None}, {"noise": 1e200}])
def test_losing_an_irrelevant_column_costs_almost_nothing(regressor, change):
    rows, spend = NEW_X[:300], NEW_SPEND[:300]
    expected = regressor.score(rows, spend)
    assert regressor.score(rows.assign(**change), spend) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("column", "unknown", "low", "high", "effect"),
    [("region", "Mars", "north", "south", 25), ("member", np.nan, True, False, 20)],
)
def test_an_unknown_level_is_predicted_between_the_known_ones(
    regressor, column, unknown, low, high, effect
):
    def mean_prediction(level):
        return regressor.predict(NEW_X[:300].assign(**{column: level})).mean()

    assert mean_prediction(high) - mean_prediction(low) == pytest.approx(effect, abs=3)
    assert mean_prediction(low) < mean_prediction(unknown) < mean_prediction(high)
    assert regressor.score(NEW_X[:300].assign(**{column: unknown}), NEW_SPEND[:300]) > 0.6


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover(regressor, coverage):
    low, high = regressor.predict_interval(NEW_X, coverage).T
    assert NEW_SPEND.between(low, high).mean() == pytest.approx(coverage, abs=0.06)


def test_sets_cover_and_start_with_the_prediction(classifier):
    sets = classifier.predict_set(NEW_X, 0.97)
    assert np.mean([label in one for label, one in zip(tiers(NEW_SPEND), sets, strict=True)]) > 0.95
    assert 1 < np.mean(list(map(len, sets))) < 1.5
    assert [one[0] for one in sets] == list(classifier.predict(NEW_X))


def test_intervals_are_infinite_if_too_few_rows_were_held_out(regressor):
    assert regressor.predict_interval(NEW_X[:1], 0.999).tolist() == [[-np.inf, np.inf]]


def test_a_percentage_is_refused_as_coverage(regressor):
    with pytest.raises(ValueError, match="coverage"):
        regressor.predict_interval(NEW_X, 90)


def test_intervals_widen_with_the_noise():
    rng = np.random.default_rng(0)
    rows = rng.random((800, 1))
    model = nk.AutoRegressor().fit(rows, rows[:, 0] * (1 + rng.normal(size=800)))
    quiet, noisy = np.diff(model.predict_interval([[0.05], [0.95]]))[:, 0]
    assert noisy > 2 * quiet


def test_probabilities_beat_the_prior(classifier):
    probabilities = classifier.predict_proba(NEW_X)
    assert probabilities.min() > 0
    assert np.allclose(probabilities.sum(axis=1), 1)
    assert log_loss(tiers(NEW_SPEND), probabilities) < 0.4


def test_probabilities_fall_back_on_the_prior():
    noise = np.random.default_rng(0).random(2500) < 0.3
    useless = nk.AutoClassifier().fit(X, noise[:500]).predict_proba(NEW_X)
    assert log_loss(noise[500:], useless) < 1.03 * log_loss(noise[500:], np.full(2000, 0.3))


def test_a_tie_goes_to_the_nearer_class():
    model = nk.AutoClassifier(n_neighbors=2, weights="uniform", aggregate="vote").fit(
        [[0], [10]], ["a", "b"]
    )
    assert list(model.predict([[2], [8]])) == ["a", "b"]


def test_fixed_parameters_give_that_one_model():
    params = {"n_neighbors": 7, "metric": "chebyshev", "weights": "rank", "aggregate": "median"}
    (only,) = nk.AutoRegressor(**params).fit(X[:99], SPEND[:99]).models_
    assert only.items() >= params.items()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nk.AutoRegressor(n_neighbors=0), "n_neighbors"),
        (nk.AutoRegressor(weights="heavy"), "weights"),
        (nk.AutoRegressor(aggregate="vote"), "aggregate must be one of mean"),
        (nk.AutoClassifier(aggregate="mean"), "aggregate must be one of vote"),
        (nk.AutoRegressor(kinds={"regoin": "ignore"}), "Did you mean 'region'"),
    ],
)
def test_a_bad_parameter_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X[:20], [0, 1] * 10)


def test_kinds_are_overridden_by_name_or_position():
    model = nk.AutoRegressor(kinds={"rate": "category", 2: "ignore", "id": "number"})
    kinds = model.fit(X[:99], SPEND[:99]).kinds_
    assert [kinds["rate"], kinds["noise"], kinds["id"]] == ["category", "ignore", "number"]


def test_a_refused_fit_leaves_the_model_as_it_was():
    model = nk.AutoRegressor(n_neighbors=7).fit(X[:99], SPEND[:99])
    with pytest.raises(ValueError, match=r"k=7.*n_samples=5"):
        model.fit(X[:5], SPEND[:5])
    assert len(model.ids_) == 99


def test_a_first_partial_fit_keeps_the_name_of_the_target():
    assert nk.AutoRegressor().partial_fit(X[:20], SPEND[:20]).target_name_ == "spend"


def test_a_refit_discards_the_source_file():
    model = nk.AutoRegressor().fit(X[:20], SPEND[:20])
    record_source(model, "Spend (GBP)", np.arange(5, 25), {"delimiter": ";"})
    assert file_format_of(model) == {"delimiter": ";"}
    assert model.target_name_ == "Spend (GBP)"
    assert_array_equal(model.source_rows_, range(5, 25))
    model.fit(X[:20], SPEND[:20])
    assert model.target_name_ == "spend"
    assert model.source_rows_ is None
    assert file_format_of(model) == {}


def test_a_copy_of_the_target_is_left_out():
    labels = tiers(SPEND[:99])
    model = nk.AutoClassifier().fit(X[:99].assign(again=labels.str.upper()), labels)
    assert model.notes_["again"] == "left out: a copy of the target"


def test_a_recoding_of_the_target_is_pointed_out():
    labels = tiers(SPEND[:99])
    table = X[:99].assign(code=labels.map({"None": 5, "gold": 1, "top": 9}))
    assert "gives the target away" in nk.AutoClassifier().fit(table, labels).notes_["code"]


@pytest.mark.parametrize("n_rows", [2, 3, 5, 13, 17])
def test_a_few_rows_with_a_class_of_one(n_rows):
    labels = ["rare"] + ["usual"] * (n_rows - 1)
    model = nk.AutoClassifier().fit(X[:n_rows], labels)
    rare, usual = model.predict_proba(NEW_X[:200]).T
    assert_allclose(rare + usual, 1)
    assert np.minimum(rare, usual).min() > 0
    # New rows say nothing about the label, so the probabilities stay near the prior.
    assert rare.mean() == pytest.approx(1 / n_rows, rel=0.5)


@pytest.mark.parametrize("n_rows", [2, 3, 5, 13, 17])
def test_a_few_rows_predict_a_weighted_mean_of_their_targets(n_rows):
    spend = SPEND[:n_rows].to_numpy()
    model = nk.AutoRegressor().fit(X[:n_rows], spend)
    explanations = model.explain(NEW_X[:4])
    assert_allclose([why.shares.sum() for why in explanations], 1)
    expected = [why.shares @ spend[why.ids] for why in explanations]
    assert_allclose(model.predict(NEW_X[:4]), expected)
    # A model that gave the mean for every row would score 0.
    assert model.score(X[:n_rows], spend) > 0.5


def assert_same_after_saving(model, rows, path):
    nk.save(model, path)
    assert_array_equal(nk.load(path).predict_proba(rows), model.predict_proba(rows))


def test_text(tmp_path):
    frame, is_good = reviews(500)
    model = nk.AutoClassifier().fit(frame[:300], is_good[:300])
    assert model.kinds_["review"] == "text"
    assert model.column_weights_["review"] > 0.7
    assert model.score(frame[300:], is_good[300:]) > 0.97
    assert model.predict_proba(frame[:1].assign(review="unheard of")).sum() == pytest.approx(1)
    assert_same_after_saving(model, frame, tmp_path / "model.nk")


@pytest.mark.parametrize("cls", [nk.AutoClassifier, nk.AutoRegressor])
def test_a_linear_fit_on_text_passes_over_the_sparse_embedding(cls):
    frame, is_good = reviews(300)
    model = cls(aggregate="linear").fit(frame[:200], is_good[:200].astype(int))
    assert {one["aggregate"] for one in model.models_} == {"linear"}
    assert np.mean((model.predict(frame[200:]) > 0.5) == is_good[200:]) > 0.95


def test_empty_columns_cost_a_fit_little():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 300)
    columns = 10_000 * (rng.integers(0, 30, (300, 6)) + 20 * y[:, None]).ravel()
    X = sparse.csr_array((np.ones(1800), columns, np.arange(301) * 6), (300, 2**20))
    nk.AutoClassifier().fit(X[:, ::10_000], y)  # Compiles.
    tracemalloc.start()
    model = nk.AutoClassifier().fit(X[:200], y[:200])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6
    assert model.score(X[200:], y[200:]) > 0.9
    X.resize((300, 2 * 10**9))
    with pytest.raises(ValueError, match="2,000,000,000 columns"):
        nk.AutoClassifier().fit(X, y)


def test_a_sparse_matrix(tmp_path):
    frame, is_good = reviews(500)
    counts = CountVectorizer().fit_transform(frame["review"])
    model = nk.AutoClassifier().fit(counts[:300], is_good[:300])
    assert model.score(sparse.coo_array(counts[300:]), is_good[300:]) > 0.97
    assert_same_after_saving(model, counts, tmp_path / "model.nk")


class Thesaurus:
    def encode(self, texts):
        words = [("great", "superb", "splendid"), ("awful", "poor", "dire")]
        return [[any(word in text for word in alike) for alike in words] for text in texts]


def test_a_sentence_encoder_replaces_tf_idf():
    frame, is_good = reviews(100)
    model = nk.AutoClassifier(text_encoder=Thesaurus()).fit(frame, is_good)
    assert list(model.predict(frame[:2].assign(review=["splendid", "dire"]))) == [True, False]


def test_balanced_costs_find_a_rare_class():
    rng = np.random.default_rng(0)
    is_rare = rng.random(3000) < 0.04
    rows = rng.normal(size=(3000, 3)) + is_rare[:, None]

    def recall(costs):
        model = nk.AutoClassifier(costs=costs).fit(rows[:1000], is_rare[:1000])
        return model.predict(rows[1000:][is_rare[1000:]]).mean()

    assert recall(None) < 0.4
    assert recall("balanced") > 0.6


def test_tuning_by_group_is_not_fooled_by_near_duplicates():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 5)
    frame = pd.DataFrame(rng.normal(size=(80, 3))[groups], columns=list("abc")).assign(
        patient=groups
    )
    y = rng.normal(size=80)[groups] + rng.normal(0, 0.01, 400)
    fooled = nk.AutoRegressor().fit(frame, y)
    honest = nk.AutoRegressor().fit(frame, y, groups="patient")
    assert honest.kinds_["patient"] == "ignore"
    assert np.diff(fooled.predict_interval(frame[:9])).mean() < 1
    assert np.diff(honest.predict_interval(frame[:9])).mean() > 1


SECRET = NEW_X[:1].assign(income=1e6, country="Atlantis")


@pytest.fixture
def with_secret(classifier):
    """The classifier, with 60 more rows of a new class."""
    return copy.copy(classifier).partial_fit(pd.concat([SECRET] * 60), ["new"] * 60)


def test_partial_fit_learns_a_new_class(with_secret):
    assert with_secret.predict(SECRET)[0] == "new"
    assert with_secret.ids_[-1] == 559


def test_a_refused_partial_fit_adds_nothing(with_secret):
    with pytest.raises(ValueError, match="'lots' in row 0 of the column 'income'"):
        with_secret.partial_fit(SECRET.assign(income="lots"), ["new"])
    assert_array_equal(with_secret.ids_, range(560))


def test_forgetting_added_rows_restores_the_probabilities(classifier, with_secret):
    with_secret.forget(range(500, 560))
    assert_array_equal(with_secret.predict_proba(NEW_X[:40]), classifier.predict_proba(NEW_X[:40]))


def test_forgotten_rows_are_not_saved(with_secret, tmp_path):
    nk.save(with_secret.forget(range(500, 560)), tmp_path / "model.nk")
    assert b"Atlantis" not in (tmp_path / "model.nk").read_bytes()


def test_a_model_predicts_until_its_last_row_is_forgotten(with_secret):
    assert with_secret.forget(range(2, 560)).predict(SECRET)[0] in set(tiers(SPEND[:2]))
    with pytest.raises(ValueError, match="forgotten"):
        with_secret.forget([0, 1]).predict(SECRET)


@pytest.mark.parametrize("how", ["save", "pickle"])
def test_a_stored_model_predicts_and_learns(regressor, tmp_path, how):
    if how == "save":
        nk.save(regressor, tmp_path / "model.nk")
        loaded = nk.load(tmp_path / "model.nk")
    else:
        loaded = pickle.loads(pickle.dumps(regressor))
    assert_array_equal(loaded.predict_interval(NEW_X[:99]), regressor.predict_interval(NEW_X[:99]))
    assert loaded.models_ == regressor.models_
    assert loaded.notes_ == regressor.notes_
    assert loaded.partial_fit(NEW_X[:1], [1]).ids_[-1] == 500


def test_the_callers_table_is_not_shared():
    rows = np.random.default_rng(0).normal(size=(60, 20))
    queries = rows[:5].copy()
    model = nk.AutoRegressor().fit(rows, rows[:, 0])
    before = model.predict(queries)
    kept = training_data_of(model).rows.columns[0].values.copy()
    rows[:] = 0
    assert_array_equal(model.predict(queries), before)
    assert_array_equal(training_data_of(model).rows.columns[0].values, kept)


TWICE = np.tile(np.arange(300), 2)


def noisy_line():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1300, 3)).astype(np.float32)
    return rows, rows[:, 0] + rng.normal(size=1300)


def test_duplicate_rows_do_not_narrow_the_intervals():
    rows, y = noisy_line()
    low, high = nk.AutoRegressor().fit(rows[TWICE], y[TWICE]).predict_interval(rows[300:]).T
    assert np.mean((low <= y[300:]) & (y[300:] <= high)) > 0.85


def test_duplicate_rows_do_not_inflate_the_score():
    rows, y = noisy_line()
    assert nk.evaluate(nk.KNeighborsRegressorCV(), rows[TWICE], y[TWICE]).scores["r2"] < 0.6


def test_training_rows_are_recognized_after_a_round_trip_through_text():
    rows, y = noisy_line()
    model = nk.AutoRegressor().fit(rows[TWICE], y[TWICE])
    with pytest.raises(ValueError, match="these very rows"):
        nk.evaluate(model, rows[:20].astype(str).astype(float), y[:20], cv="prefit")


def test_what_pandas_does_to_names_and_codes_is_undone():
    frame = pd.DataFrame({0: ["02134", "10001", "07030"] * 9, 1: np.arange(27.0) % 2})
    model = nk.AutoRegressor().fit(frame, [1, 5, 9] * 9)
    assert model.predict(pd.DataFrame({1: [0, 0], 0: [2134, 7030]})) == pytest.approx([1, 9])


def test_a_named_encoder_meets_each_text_once_and_serves_the_baseline_too(monkeypatch):
    seen = []

    class Counting(Thesaurus):
        def encode(self, texts):
            seen.extend(texts)
            return super().encode(texts)

    library = SimpleNamespace(SentenceTransformer=lambda name: Counting())
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    frame, is_good = reviews(100)
    model = nk.AutoClassifier(text_encoder="counting")
    result = nk.evaluate(model, frame, is_good, cv=2)
    model.fit(frame, is_good).explain(frame[:2])
    assert sorted(seen) == sorted([*frame["review"], FINGERPRINT_TEXT])
    assert result.baselines["linear"]["accuracy"] == 1
