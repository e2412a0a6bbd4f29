"""`evaluate` scores later rows and new groups unasked, and the worst score leads."""

import pickle

import numpy as np
import pytest
from dependent_tables import months, shops, visits
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import nearkin as nk
from nearkin.cli.display import print_fit
from nearkin.diagnostics.comparison import compare_with_baselines
from nearkin.io.dialect import Dialect
from nearkin.workflow.fitting import Job, fit_file

FAMILIAR = "Rows like the fitted ones"


def headings(result):
    return [heading for heading, _ in result.by_case()]


def test_later_rows_lead_the_verdict_of_a_series():
    X, y = months()
    y[240:] -= np.arange(60)  # The trend turns.
    result = nk.evaluate(nk.AutoRegressor(), X, y)
    (heading, later), (_, familiar) = result.by_case()
    assert heading == "Later rows (by date)"
    assert later.scores["r2"] < 0 < 0.9 < familiar.scores["r2"] == result.scores["r2"]
    assert later.rows.tolist() == list(range(240, 300))
    verdict = compare_with_baselines(result)
    assert verdict[0].startswith("k-NN finds no reliable signal here: its R² on later rows")
    assert verdict[-1].startswith("On rows like the fitted ones, its R² is 0.9")
    assert repr(result).startswith("Later rows (by date)\nScored on 60")
    assert [one["heading"] for one in result.to_dict()["by_case"]] == [heading, FAMILIAR]
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_the_score_on_new_groups_is_what_new_groups_get():
    X, y = visits(n_patients=80)
    (heading, new), (_, familiar) = nk.evaluate(nk.AutoRegressor(), X, y).by_case()
    got = nk.AutoRegressor().fit(X, y).score(*visits(1, 300, first=1000))
    assert heading == "New groups (by who)"
    assert new.scores["r2"] == pytest.approx(got, abs=0.15)
    assert familiar.scores["r2"] > got + 0.4


def test_a_plain_model_gets_both_scores_unless_the_user_settles_it():
    X, y = visits()
    model = nk.KNeighborsRegressor(3)
    assert headings(nk.evaluate(model, X, y)) == ["New groups (by who)", FAMILIAR]
    assert headings(nk.evaluate(model, X, y, groups="who")) == ["New groups (by who)"]
    assert headings(nk.evaluate(model, X, y, time=np.arange(len(y)))) == ["Later rows"]
    assert headings(nk.evaluate(model, X, y, cv=KFold(3))) == ["Unseen rows"]
    assert headings(nk.evaluate(model, X[["dose"]], y)) == ["Unseen rows"]


def test_a_pipeline_that_refuses_new_levels_keeps_its_other_score():
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["who"])), Ridge())
    with pytest.warns(UserWarning, match=r"New groups \(by who\) could not be scored"):
        result = nk.evaluate(model, *visits(as_words=True))
    assert headings(result) == [FAMILIAR]


@pytest.mark.parametrize("n_shops", [1, 3, 24])
def test_the_last_known_value_is_that_of_the_rows_own_group(n_shops):
    X, y = shops(n_shops=n_shops)
    by_shop = y.reshape(n_shops, 30)
    expected = np.abs(by_shop[:, 24:] - by_shop[:, [23]]).mean()
    result = nk.evaluate(nk.AutoRegressor(), X, y, time="date")
    assert result.baselines["last known"]["mae"] == pytest.approx(expected)


def test_a_fitted_model_is_compared_with_the_last_known_value_if_all_rows_are_later():
    X, y = shops()
    by_shop = y.reshape(24, 30)
    is_old = X["date"] < X["date"][24]
    model = nk.AutoRegressor().fit(X[is_old], y[is_old])
    result = nk.evaluate(model, X[~is_old], y[~is_old], cv="prefit")
    expected = np.abs(by_shop[:, 24:] - by_shop[:, [23]]).mean()
    assert result.baselines["last known"]["mae"] == pytest.approx(expected)
    assert "last known" not in nk.evaluate(model, *shops(seed=1), cv="prefit").baselines


def test_the_last_known_class_is_a_baseline():
    X, y = shops()
    by_shop = (y > 4).reshape(24, 30)
    result = nk.evaluate(nk.AutoClassifier(), X, y > 4, time="date")
    expected = (by_shop[:, 24:] == by_shop[:, [23]]).mean()
    assert result.baselines["last known"]["accuracy"] == pytest.approx(expected)
    assert "epeating the last known value" in compare_with_baselines(result)[1]


def test_fitting_a_file_prints_every_score_under_its_heading(tmp_path, capsys):
    X, y = shops()
    X.assign(sales=y).to_csv(tmp_path / "sales.csv", index=False)
    fitted = fit_file(tmp_path / "sales.csv", Job("sales"), Dialect())
    print_fit(fitted)
    printed = capsys.readouterr().out
    expected = ["New groups (by shop)", "Later rows (by date)", FAMILIAR]
    assert [one["heading"] for one in fitted.to_dict()["evaluation"]["by_case"]] == expected
    places = [printed.index(f"{heading}. Score on") for heading in expected]
    assert places == sorted(places)
    assert "Neighbour models for later rows of new groups" in printed
