"""`nearkin predict` with a threshold, and on rows that the model has learned."""

import io

import numpy as np
import pandas as pd
import pytest
from dependent_tables import shops
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold, cross_val_predict

import nearkin as nk
from nearkin.auto import LeaveOneOut
from nearkin.cli import main
from nearkin.workflow import predicting

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(260, 2)), columns=["a", "b"])
Y = X["a"].to_numpy() + RNG.normal(size=260)
GRADES = np.array(["Bad", "Fair", "Good"])[np.digitize(Y, [-1, 0.5])]


@pytest.fixture
def predict(tmp_path, capsys):
    def predict(model, rows, *flags, code=0):
        nk.save(model, tmp_path / "model.nk")
        rows.to_csv(tmp_path / "rows.csv", index=False)
        status = main(["predict", str(tmp_path / "model.nk"), str(tmp_path / "rows.csv"), *flags])
        out, err = capsys.readouterr()
        assert status == code, err
        return err if code else (pd.read_csv(io.StringIO(out)), err)

    return predict


@pytest.fixture(scope="module")
def grader():
    return nk.AutoClassifier().fit(X[:200], GRADES[:200])


def test_a_threshold_sets_the_cut_and_the_likeliest_other_class_takes_the_rest(predict, grader):
    for cut in 0.1, 0.7:
        out, _ = predict(grader, X[200:], "--positive", "bad", "--threshold", str(cut))
        others = np.where(out["probability_Fair"] >= out["probability_Good"], "Fair", "Good")
        assert_array_equal(
            out["prediction"], np.where(out["probability_Bad"] >= cut, "Bad", others)
        )
        assert (out["prediction"] != grader.predict(X[200:])).any()


@pytest.mark.parametrize(
    ("labels", "spelling"), [((0, 1), "1"), ((False, True), "yes"), (("3.1", "3.10"), "3.10")]
)
def test_a_probability_at_the_threshold_is_positive(predict, labels, spelling):
    model = nk.KNeighborsClassifier(5).fit(X[:200], np.array(labels)[(Y[:200] > 1).astype(int)])
    flags = "--positive", spelling, "--threshold", "0.2", "--abstain-below", "0.3"
    out, _ = predict(model, X[200:], *flags)
    is_at_threshold = np.isclose(model.predict_proba(X[200:])[:, 1], 0.2)
    assert is_at_threshold.any()
    assert_array_equal(out["prediction"].isna(), is_at_threshold)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positive Poor --threshold 0.2", "--positive 'Poor' is not a class .* 'Bad', 'Fair'"),
        ("--positive Bad --threshold 20", "--threshold must be a probability from 0 to 1; got 20"),
        ("--positive Bad --threshold nan", "--threshold must be a probability"),
        ("--positive Bad", "--positive needs --threshold"),
        ("--threshold 0.2", "--threshold needs --positive, with one of 'Bad', 'Fair', 'Good'"),
    ],
)
def test_a_wrong_threshold_names_its_flag(predict, grader, flags, message):
    assert pd.Series(predict(grader, X, *flags.split(), code=2)).str.contains(message).all()


def test_flags_that_do_not_suit_the_model_are_refused(predict):
    flags = "--positive", "1", "--threshold", "0.5"
    assert "for a classifier" in predict(nk.KNeighborsRegressor().fit(X, Y), X, *flags, code=2)
    assert "does not keep" in predict(nk.LSHRegressor().fit(X, Y), X, "--leave-one-out", code=2)


def test_learned_rows_are_counted(predict, grader):
    _, err = predict(grader, X[150:])
    assert "learned 50 of the 110 rows" in err
    assert "--leave-one-out" in err
    assert predict(grader, X[200:])[1] == ""


def test_rows_that_repeat_by_chance_are_not_counted(predict):
    rows = (X > 0).astype(int)
    model = nk.KNeighborsRegressor().fit(rows[:200], Y[:200])
    assert predict(model, rows[200:])[1] == ""
    assert "learned 200 of the 200" in predict(model, rows[:200])[1]


@pytest.mark.parametrize(
    "model",
    [
        nk.KNeighborsRegressor(3, weights="distance"),
        nk.KNeighborsRegressor(3, metric="cosine"),
        nk.RadiusNeighborsRegressor(3.0),
        nk.KNeighborsRegressorCV([1, 3]),
    ],
    ids=repr,
)
def test_plain_estimators_leave_out_just_the_row_itself(predict, model, monkeypatch):
    monkeypatch.setattr(predicting, "rows_at_once", lambda _: 37)
    rows = pd.concat([X[:180], X[:20], X[200:]])  # Twenty come twice, with other targets.
    model.fit(rows[:200], Y[:200])
    out, err = predict(model, rows, "--leave-one-out")
    own = getattr(model, "best_estimator_", model).predict(None)
    assert_allclose(out["prediction"], np.append(own, model.predict(rows[200:])))
    assert "learned 200 of the 260 rows" in err


@pytest.mark.parametrize("model", [nk.KNeighborsClassifier(), nk.AutoClassifier()], ids=repr)
def test_a_left_out_row_is_far_out_by_its_distance_to_the_others(predict, model):
    rows = X.copy()
    rows.loc[7] = -40.0
    model.fit(rows, GRADES)
    assert not predict(model, rows)[0]["far_out"][7]
    out, _ = predict(model, rows, "--leave-one-out", "--abstain-far-out")
    assert out["far_out"][7]
    assert out["far_out"].mean() < 0.05
    assert_array_equal(out["prediction"].isna(), out["far_out"])


def test_a_gower_model_knows_rows_that_differ_only_in_a_word(predict):
    rows = pd.DataFrame(
        {"a": X["a"].round(), "b": X["b"] > 0, "c": [f"w{at}" for at in range(260)]}
    )
    model = nk.KNeighborsRegressor(metric="gower").fit(rows[:200], Y[:200])
    out, _ = predict(model, rows[::-1], "--leave-one-out")
    expected = np.append(model.predict(None), model.predict(rows[200:]))
    assert_allclose(out["prediction"], expected[::-1])


def test_a_model_of_sparse_rows_knows_them(predict):
    model = nk.KNeighborsClassifier(1).fit(sparse.csr_array(X.to_numpy()), GRADES)
    out, _ = predict(model, X[::-1], "--leave-one-out")
    assert_array_equal(out["prediction"], model.predict(None)[::-1])


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (sparse.csr_array(X.to_numpy()), {}),
        (
            X.assign(day=pd.date_range("2020-01-01", periods=260), shop=list("abcdefghijklm") * 20),
            {},
        ),
        (X, {"edit": True}),
    ],
    ids=["sparse", "dates and levels", "edited"],
)
def test_other_auto_models_leave_the_row_out(predict, rows, options):
    labels = np.random.default_rng(2).integers(2, size=260)
    model = nk.AutoClassifier(n_neighbors=1, **options).fit(rows, labels)
    table = X if sparse.issparse(rows) else rows
    kept = model.ids_
    assert_array_equal(predict(model, table)[0]["prediction"][kept], labels[kept])
    out, _ = predict(model, table, "--leave-one-out")
    # Editing keeps the rows that their neighbours agree with.
    assert (out["prediction"] == labels)[kept].mean() < (1 if options else 0.65)


def test_probabilities_and_sets_leave_the_row_out(predict):
    model = nk.AutoClassifier(n_neighbors=1).fit(X[:200], GRADES[:200])
    assert_array_equal(model.predict(X[:200]), GRADES[:200])
    out, _ = predict(model, X[::-1], "--leave-one-out")
    out = out[::-1]
    assert (out["prediction"][:200] == GRADES[:200]).mean() < 0.7
    assert_allclose(out.filter(like="probability")[200:], model.predict_proba(X[200:]))
    for rows, own, queries in LeaveOneOut(model).models(X[:200], np.arange(200)):
        firsts = [labels[0] for labels in own.predict_set(queries)]
        assert_array_equal(firsts, out["prediction"].iloc[rows])


def test_the_error_is_that_of_cross_validation_though_features_are_fitted_to_the_target(predict):
    rng = np.random.default_rng(1)
    words = rng.integers(300, size=(400, 6))
    shops = rng.integers(120, size=400)
    notes = [" ".join(f"w{word}" for word in own) for own in words]
    rows = pd.DataFrame({"note": notes, "shop": [f"s{shop}" for shop in shops]})
    y = rng.normal(size=300)[words].sum(axis=1) / 2 + rng.normal(size=120)[shops]
    y += rng.normal(size=400)
    model = nk.AutoRegressor().fit(rows, y)
    expected = np.abs(cross_val_predict(nk.AutoRegressor(), rows, y, cv=KFold(5)) - y).mean()
    assert np.abs(model.predict(rows) - y).mean() < 0.7 * expected
    out, _ = predict(model, rows, "--leave-one-out")
    assert np.abs(out["prediction"] - y).mean() == pytest.approx(expected, rel=0.1)
    assert 0.85 < ((out["lower"] <= y) & (y <= out["upper"])).mean() < 0.95


def test_leaving_out_goes_with_cases_and_late_groups(predict):
    table, sales = shops()
    is_fitted = (table["date"] < "2020-05-01") & (table["shop"] != "s0")
    is_added = ~is_fitted & (table["date"] < "2020-07-01") & (table["shop"] != "s1")
    model = nk.AutoRegressor().fit(table[is_fitted], sales[is_fitted])
    model.partial_fit(table[is_added], sales[is_added])
    is_learned = is_fitted | is_added
    usual, _ = predict(model, table)
    out, err = predict(model, table, "--leave-one-out")
    assert f"learned {is_learned.sum()} of the 720 rows" in err
    pd.testing.assert_frame_equal(out[~is_learned], usual[~is_learned])
    errors, usual_errors = ((one["prediction"] - sales).abs() for one in (out, usual))
    # The added rows may gain, as leaving out fits the trend again, and on their period too.
    assert usual_errors[is_fitted].mean() < errors[is_fitted].mean()
    assert errors[is_learned].mean() < 0.6
    assert ((out["lower"] <= sales) & (sales <= out["upper"]))[is_learned].mean() > 0.8
