"""`evaluate` scores later rows and new groups unasked, and the worst score leads."""

import pickle

import numpy as np
import pandas as pd
import pytest
from dependent_tables import months, shops, visits
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import nearkin as nk
from nearkin.cli.display import print_fit
from nearkin.diagnostics.comparison import verdict_paragraphs
from nearkin.io.dialect import Dialect
from nearkin.workflow.fitting import Job, fit_file

FAMILIAR = "Rows like the fitted ones"
BOTH = "Later rows of new groups (by date; shop)"


def headings(result):
    return [heading for heading, _ in result.by_case()]


@pytest.mark.usefixtures("quick_tuning")
def test_later_rows_lead_the_verdict_of_a_series():
    X, y = months()
    y[240:] -= np.arange(60)  # The trend turns.
    result = nk.evaluate(nk.AutoRegressor(), X, y)
    (heading, later), (_, familiar) = result.by_case()
    assert heading == "Later rows (by date)"
    assert later.scores["r2"] < 0 < 0.9 < familiar.scores["r2"] == result.scores["r2"]
    assert later.rows.tolist() == list(range(240, 300))
    verdict = [sentence for paragraph in verdict_paragraphs(result) for sentence in paragraph]
    assert verdict[0].endswith("the fitted ones. It finds no reliable signal on later rows.")
    assert verdict[1] == (
        'To predict times after the last one in the data, go by the scores under "Later rows".'
    )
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
@pytest.mark.usefixtures("quick_tuning")
def test_the_last_known_value_is_that_of_the_rows_own_group(n_shops):
    X, y = shops(n_shops=n_shops)
    by_shop = y.reshape(n_shops, 30)
    expected = np.abs(by_shop[:, 24:] - by_shop[:, [23]]).mean()
    result = nk.evaluate(nk.AutoRegressor(), X, y, time="date")
    assert result.baselines["last known"]["mae"] == pytest.approx(expected)


@pytest.mark.usefixtures("quick_tuning")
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
    assert "epeating the last known value (AUC" in str(verdict_paragraphs(result))


@pytest.mark.parametrize(("freq", "season"), [("QS", 4), ("MS", 12), ("D", 7), ("h", 24)])
@pytest.mark.usefixtures("quick_tuning")
def test_the_seasonal_naive_forecast_repeats_each_series_last_season(freq, season):
    rng = np.random.default_rng(0)
    n_times = 10 * season
    by_shop = np.tile(rng.normal(0, 3, (3, season)), 10) + rng.normal(0, 0.3, (3, n_times))
    dates = pd.date_range("2000-01-01", periods=n_times, freq=freq)
    X = pd.DataFrame({"date": np.tile(dates, 3), "shop": np.repeat(list("abc"), n_times)})
    is_kept = ~X["date"].isin(dates[[5, 6, 9]]).to_numpy()  # A gap must not shift the season.
    X, y = X[is_kept], by_shop.ravel()[is_kept]
    is_old = (X["date"] < dates[8 * season]).to_numpy()
    last_season = np.tile(by_shop[:, 7 * season : 8 * season], 2)
    expected = np.abs(by_shop[:, 8 * season :] - last_season).mean()

    model = nk.AutoRegressor(n_neighbors=3).fit(X[is_old], y[is_old], time="date")
    for result in (
        nk.evaluate(model, X[~is_old], y[~is_old], cv="prefit"),
        nk.evaluate(model, X, y, cv=nk.TimeSplit("date", 0, 1 - is_old.mean())),
    ):
        assert result.baselines["seasonal naive"]["mae"] == pytest.approx(expected)


def test_classes_have_seasons_and_a_random_walk_has_none():
    X, y = months()
    model, is_summer = nk.KNeighborsClassifier(), X["date"].dt.month.isin([6, 7, 8])
    result = nk.evaluate(model, X, is_summer, time="date")
    assert result.baselines["seasonal naive"]["accuracy"] == 1
    assert "seasonal naive" not in nk.evaluate(Ridge(), X, y, time="date").baselines


@pytest.mark.parametrize("n_weeks", [5, 10])
def test_later_rows_of_one_or_two_periods_have_the_interval_of_their_groups(n_weeks):
    X, y = shops(n_shops=60, n_weeks=n_weeks)
    result = nk.evaluate(nk.AutoRegressor(n_neighbors=5), X, y, time="date")
    by_shop = np.abs(result.truth - result.predictions).reshape(60, -1).mean(axis=1)
    expected = 2 * 1.96 * by_shop.std() / np.sqrt(60)
    assert 0.85 * expected < np.ptp(result.intervals["mae"]) < 2 * expected


class Spy(Ridge):
    """Checks that it is asked only about later weeks of shops that it has not seen."""

    def fit(self, X, y):
        self.seen_ = X
        return super().fit(X, y)

    def predict(self, X):
        assert X["week"].min() > self.seen_["week"].max()
        assert not X["nr"].isin(self.seen_["nr"]).any()
        return super().predict(X)


def test_time_with_groups_scores_each_groups_later_rows_without_that_group():
    X, y = shops()
    X = X.assign(nr=np.arange(720) // 30, week=np.arange(720) % 30)
    result = nk.evaluate(Spy(), X, y, time="date", groups="shop")
    assert headings(result) == [BOTH]
    assert sorted(result.rows) == np.flatnonzero(X["week"] >= 24).tolist()


@pytest.mark.parametrize(("kinds", "n_cases"), [({}, 4), ({"shop": "ignore"}, 1)])
@pytest.mark.usefixtures("quick_tuning")
def test_a_file_is_fitted_and_scored_with_both_a_time_and_a_group(tmp_path, kinds, n_cases):
    X, y = shops(n_shops=6, n_weeks=15)  # Too few to be found.
    X.assign(sales=y).to_csv(tmp_path / "sales.csv", index=False)
    job = Job("sales", time="date", group="shop", arguments={"kinds": kinds, "n_neighbors": 3})
    fitted = fit_file(tmp_path / "sales.csv", job, Dialect())
    assert fitted.evaluation.heading == BOTH
    assert len(fitted.model_tables()) == len(fitted.evaluation.by_case()) == n_cases


@pytest.mark.usefixtures("quick_tuning")
def test_fitting_a_file_prints_every_score_under_its_heading(tmp_path, capsys):
    X, y = shops()
    X.assign(sales=y).to_csv(tmp_path / "sales.csv", index=False)
    fitted = fit_file(tmp_path / "sales.csv", Job("sales"), Dialect())
    print_fit(fitted)
    printed = capsys.readouterr().out
    expected = [BOTH, "New groups (by shop)", "Later rows (by date)", FAMILIAR]
    assert [one["heading"] for one in fitted.to_dict()["evaluation"]["by_case"]] == expected
    places = [printed.index(f"{heading}. Score on") for heading in expected]
    assert places == sorted(places)
    assert "Neighbour models for later rows of new groups" in printed
    assert "familiar" not in printed
    assert 'for any shop that is not in the data, go by the scores under "New groups' in printed


@pytest.mark.usefixtures("quick_tuning")
def test_a_fitted_model_is_scored_apart_on_the_later_rows_and_new_groups_among_those_given():
    X, y = shops()
    is_later = (X["date"] >= "2020-06-20").to_numpy()
    is_new = X["shop"].isin([f"s{one}" for one in range(6)]).to_numpy()
    is_learned = ~is_later & ~is_new & (np.arange(len(y)) % 4 > 0)
    model = nk.AutoRegressor().fit(X[is_learned], y[is_learned])
    cases = dict(nk.evaluate(model, X, y, cv="prefit").by_case())
    masks = {
        "Unseen rows": ~is_learned,
        "Later rows (by date)": is_later,
        "New groups (by shop)": is_new,
        BOTH: is_later & is_new,
    }
    assert cases.keys() == masks.keys()
    assert set(list(cases)[:2]) == {"New groups (by shop)", BOTH}
    for heading, mask in masks.items():
        assert cases[heading].scores["r2"] == pytest.approx(model.score(X[mask], y[mask]))
        assert ("last known" in cases[heading].baselines) == heading.startswith("Later")

    # The rows of a new group err together, so whole groups are resampled.
    only_new = is_new & ~is_later
    result = nk.evaluate(model, X[only_new], y[only_new], cv="prefit")
    by_row = nk.evaluate(model, X[only_new], y[only_new], cv="prefit", groups=range(only_new.sum()))
    assert (result.heading, result.others) == ("New groups (by shop)", ())
    assert np.ptp(result.intervals["mae"]) > 2 * np.ptp(by_row.intervals["mae"])


def test_the_linear_baseline_knows_the_levels_that_partial_fit_brought():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=400), "kind": ["a", "b"] * 100 + ["c"] * 200})
    y = X["x"] + 100 * (X["kind"] == "c") + rng.normal(0, 0.1, 400)
    model = nk.AutoRegressor().fit(X[:200], y[:200]).partial_fit(X[200:300], y[200:300])
    assert nk.evaluate(model, X[300:], y[300:], cv="prefit").baselines["linear"]["mae"] < 0.2
