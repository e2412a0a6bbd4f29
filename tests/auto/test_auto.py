"""The Auto models read a raw table, learn what matters, and say how sure they are."""

import copy
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sample_tables import customers, reviews, tiers
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import log_loss

import nearkin as nk
from nearkin.auto import folds as trials

X, SPEND = customers(500)
NEW_X, NEW_SPEND = customers(2000, seed=1)


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(X, SPEND)


@pytest.fixture(scope="module")
def classifier():
    return nk.AutoClassifier().fit(X, tiers(SPEND))


def test_columns_are_recognised_and_weighed(regressor):
    assert (
        " ".join(regressor.kinds_.values())
        == "identifier number number number category boolean category date constant"
    )
    assert list(regressor.notes_) == ["id", "country"]
    assert set(list(regressor.column_weights_)[:3]) == {"income", "region", "member"}
    assert sum(regressor.column_weights_.values()) == pytest.approx(1)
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
    np.testing.assert_array_equal(model.predict(convert(NEW_X[:50])), regressor.predict(NEW_X[:50]))


def test_row_order_and_threads_decide_nothing(regressor, classifier):
    order = np.random.default_rng(0).permutation(len(X))
    rows, spend = X.iloc[order], SPEND.iloc[order]
    shuffled = nk.AutoRegressor(n_jobs=1).fit(rows, spend)
    np.testing.assert_array_equal(
        shuffled.predict_interval(NEW_X[:99]), regressor.predict_interval(NEW_X[:99])
    )
    shuffled = nk.AutoClassifier(n_jobs=1).fit(rows, tiers(spend))
    np.testing.assert_array_equal(
        shuffled.predict_proba(NEW_X[:99]), classifier.predict_proba(NEW_X[:99])
    )


def test_columns_are_matched_by_name(regressor):
    expected = regressor.predict(NEW_X[:20])
    rearranged = (
        NEW_X[:20]
        .iloc[:, ::-1]
        .drop(columns="id")
        .assign(extra=1)
        .rename(columns={"region": " Region"})
    )
    np.testing.assert_array_equal(regressor.predict(rearranged), expected)
    np.testing.assert_array_equal(
        [regressor.predict(NEW_X[row : row + 1])[0] for row in range(20)], expected
    )
    assert regressor.predict(NEW_X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="'income' is missing"):
        regressor.predict(NEW_X.drop(columns="income"))


@pytest.mark.parametrize(
    "change",
    [{"region": "Mars"}, {"rate": None}, {"joined": None}, {"noise": 1e200}, {"member": np.nan}],
)
def test_unseen_and_missing_values_get_a_sane_answer(regressor, change):
    assert regressor.score(NEW_X[:300].assign(**change), NEW_SPEND[:300]) > 0.5


def test_intervals_and_sets_cover(regressor, classifier):
    for coverage in 0.5, 0.9:
        low, high = regressor.predict_interval(NEW_X, coverage).T
        assert np.mean((low <= NEW_SPEND) & (high >= NEW_SPEND)) == pytest.approx(
            coverage, abs=0.06
        )
    sets = classifier.predict_set(NEW_X, 0.97)
    assert np.mean([label in one for label, one in zip(tiers(NEW_SPEND), sets, strict=True)]) > 0.95
    assert 1 < np.mean(list(map(len, sets))) < 1.5
    assert [one[0] for one in sets] == list(classifier.predict(NEW_X))
    assert np.isinf(regressor.predict_interval(NEW_X[:1], 0.999)).all()
    with pytest.raises(ValueError, match="coverage"):
        regressor.predict_interval(NEW_X, 90)


def test_intervals_widen_with_the_noise():
    rng = np.random.default_rng(0)
    rows = rng.random((800, 1))
    model = nk.AutoRegressor().fit(rows, rows[:, 0] * (1 + rng.normal(size=800)))
    quiet, noisy = np.diff(model.predict_interval([[0.05], [0.95]]))[:, 0]
    assert noisy > 2 * quiet


def test_probabilities_beat_the_prior_and_fall_back_on_it(classifier):
    probabilities = classifier.predict_proba(NEW_X)
    assert probabilities.min() > 0 and np.allclose(probabilities.sum(axis=1), 1)
    assert log_loss(tiers(NEW_SPEND), probabilities) < 0.4
    noise = np.random.default_rng(0).random(2500) < 0.3
    useless = nk.AutoClassifier().fit(X, noise[:500]).predict_proba(NEW_X)
    assert log_loss(noise[500:], useless) < 1.03 * log_loss(noise[500:], np.full(2000, 0.3))


def test_a_draw_goes_to_the_nearer_class():
    model = nk.AutoClassifier(n_neighbors=2, weights="uniform", aggregate="vote").fit(
        [[0], [10]], ["a", "b"]
    )
    assert list(model.predict([[2], [8]])) == ["a", "b"]


def test_overrides():
    arguments = {"n_neighbors": 7, "metric": "chebyshev", "weights": "rank", "aggregate": "median"}
    model = nk.AutoRegressor(
        kinds={"rate": "category", 2: "ignore", "id": "number"}, **arguments
    ).fit(X[:99], SPEND[:99])
    (only,) = model.models_
    assert only.items() >= arguments.items()
    assert [model.kinds_[name] for name in ("id", "noise", "rate")] == [
        "number",
        "ignore",
        "category",
    ]
    with pytest.raises(ValueError, match="Did you mean 'region'"):
        nk.AutoRegressor(kinds={"regoin": "ignore"}).fit(X, SPEND)
    with pytest.raises(ValueError, match=r"k=7.*n_samples=5"):
        model.fit(X[:5], SPEND[:5])
    assert len(model.ids_) == 99


def test_a_copy_of_the_target_is_left_out_and_a_disguise_pointed_out():
    labels = tiers(SPEND[:99])
    table = X[:99].assign(
        again=labels.str.upper(), code=labels.map({"None": 5, "gold": 1, "top": 9})
    )
    notes = nk.AutoClassifier().fit(table, labels).notes_
    assert (
        notes["again"] == "left out: a copy of the target"
        and "gives the target away" in notes["code"]
    )


@pytest.mark.parametrize("n_rows", [2, 3, 5, 13, 17])
def test_a_few_rows_and_a_class_of_one(n_rows):
    labels = ["rare"] + ["usual"] * (n_rows - 1)
    assert nk.AutoClassifier().fit(X[:n_rows], labels).predict_proba(NEW_X[:4]).min() > 0
    assert np.isfinite(nk.AutoRegressor().fit(X[:n_rows], SPEND[:n_rows]).predict(NEW_X[:4])).all()


def test_text_and_sparse_matrices(tmp_path):
    frame, is_good = reviews(500)
    model = nk.AutoClassifier().fit(frame[:300], is_good[:300])
    assert model.kinds_["review"] == "text" and model.column_weights_["review"] > 0.7
    assert model.score(frame[300:], is_good[300:]) > 0.97
    assert model.predict_proba(frame[:1].assign(review="unheard of")).sum() == pytest.approx(1)
    counts = CountVectorizer().fit_transform(frame["review"])
    from_counts = nk.AutoClassifier().fit(counts[:300], is_good[:300])
    assert from_counts.score(sparse.coo_array(counts[300:]), is_good[300:]) > 0.97
    for one, rows in (model, frame), (from_counts, counts):
        nk.save(one, tmp_path / "model.nk")
        np.testing.assert_array_equal(
            nk.load(tmp_path / "model.nk").predict_proba(rows), one.predict_proba(rows)
        )


class Thesaurus:
    def encode(self, texts):
        words = [("great", "superb", "splendid"), ("awful", "poor", "dire")]
        return [[any(word in text for word in alike) for alike in words] for text in texts]


def test_a_sentence_encoder_replaces_tf_idf():
    frame, is_good = reviews(100)
    model = nk.AutoClassifier(text_encoder=Thesaurus()).fit(frame, is_good)
    assert list(model.predict(frame[:2].assign(review=["splendid", "dire"]))) == [True, False]


def test_class_weights_find_a_rare_class():
    rng = np.random.default_rng(0)
    is_rare = rng.random(3000) < 0.04
    rows = rng.normal(size=(3000, 3)) + is_rare[:, None]
    found = [
        nk.AutoClassifier(class_weight=one)
        .fit(rows[:1000], is_rare[:1000])
        .predict(rows[1000:][is_rare[1000:]])
        .mean()
        for one in (None, "balanced")
    ]
    assert found[0] < 0.4 and found[1] > 0.6


def test_tuning_by_group_is_not_fooled_by_twins():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 5)
    frame = pd.DataFrame(rng.normal(size=(80, 3))[groups], columns=list("abc")).assign(
        patient=groups
    )
    amounts = rng.normal(size=80)[groups] + rng.normal(0, 0.01, 400)
    fooled = nk.AutoRegressor().fit(frame, amounts)
    honest = nk.AutoRegressor().fit(frame, amounts, groups="patient")
    assert honest.kinds_["patient"] == "ignore"
    assert (
        np.diff(fooled.predict_interval(frame[:9])).mean()
        < 1
        < np.diff(honest.predict_interval(frame[:9])).mean()
    )


def test_trials_look_ahead_and_sample_large_tables():
    rng = np.random.default_rng(0)
    hashes, times = rng.integers(0, 2**63, 90_000).astype(np.uint64), rng.integers(0, 50, 90_000)
    sample, (trial,) = trials.make_cv_plan(
        hashes, np.zeros(90_000), np.ones(90_000), True, None, times
    )
    assert len(set(sample)) == len(sample) < 90_000
    assert (
        times[sample[trial.is_learned]].max()
        == times[trial.searched].max()
        < times[trial.scored].min()
    )


def test_learning_and_forgetting(classifier, tmp_path):
    model, before = copy.copy(classifier), classifier.predict_proba(NEW_X[:40])
    secret = NEW_X[:1].assign(income=1e6, country="Atlantis")
    model.partial_fit(pd.concat([secret] * 60), ["new"] * 60)
    assert model.predict(secret)[0] == "new" and model.ids_[-1] == 559
    with pytest.raises(ValueError, match="'lots' in row 0 of the column 'income'"):
        model.partial_fit(secret.assign(income="lots"), ["new"])
    model.forget(range(500, 560))
    np.testing.assert_array_equal(model.predict_proba(NEW_X[:40]), before)
    nk.save(model, tmp_path / "model.nk")
    assert b"Atlantis" not in (tmp_path / "model.nk").read_bytes()
    assert model.forget(range(2, 500)).predict(secret)[0] in set(tiers(SPEND[:2]))
    with pytest.raises(ValueError, match="forgotten"):
        model.forget([0, 1]).predict(secret)


def test_saving_and_pickling(regressor, tmp_path):
    nk.save(regressor, tmp_path / "model.nk")
    for loaded in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(regressor)):
        np.testing.assert_array_equal(
            loaded.predict_interval(NEW_X[:99]), regressor.predict_interval(NEW_X[:99])
        )
        assert (loaded.models_, loaded.notes_) == (regressor.models_, regressor.notes_)
        assert loaded.partial_fit(NEW_X[:1], [1]).ids_[-1] == 500


def test_the_callers_table_is_not_shared():
    rows = np.random.default_rng(0).normal(size=(60, 20))
    queries, model = rows[:5].copy(), nk.AutoRegressor().fit(rows, rows[:, 0])
    before, kept = model.predict(queries), model._training_data().rows.columns[0].values.copy()
    rows[:] = 0
    np.testing.assert_array_equal(model.predict(queries), before)
    np.testing.assert_array_equal(model._training_data().rows.columns[0].values, kept)


def test_copied_rows_fool_neither_the_intervals_nor_the_score():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1300, 3)).astype(np.float32)
    amounts, twice = rows[:, 0] + rng.normal(size=1300), np.tile(np.arange(300), 2)
    model = nk.AutoRegressor().fit(rows[twice], amounts[twice])
    low, high = model.predict_interval(rows[300:]).T
    assert np.mean((low <= amounts[300:]) & (amounts[300:] <= high)) > 0.85
    assert nk.evaluate(nk.KNeighborsRegressorCV(), rows[twice], amounts[twice]).scores["r2"] < 0.6
    with pytest.raises(ValueError, match="these very rows"):
        nk.evaluate(model, rows[:20].astype(str).astype(float), amounts[:20], cv="prefit")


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
    assert sorted(seen) == sorted(frame["review"]) and result.baselines["linear"]["accuracy"] == 1
