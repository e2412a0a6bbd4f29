"""Later rows and new groups get models and calibrations of their own, unasked."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from dependent_tables import months, shops, visits

import nearkin as nk
from nearkin.storage import container


def coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


def widths(model, X):
    return np.diff(model.predict_interval(X)).ravel()


@pytest.fixture(scope="module")
def panel():
    """Give a model of some shops' first weeks, and shuffled queries of all four cases."""
    X, y = shops()
    is_learned = (X["date"] < "2020-06-20") & ~X["shop"].isin(["s0", "s1", "s2"])
    queries = X.sample(60, random_state=0)
    is_later, is_new = queries["date"] >= "2020-06-20", queries["shop"].isin(["s0", "s1", "s2"])
    assert len(set(zip(is_later, is_new, strict=True))) == 4
    X, y = X[is_learned], y[is_learned]
    return nk.AutoRegressor().fit(X, y), X, y, queries


@pytest.mark.parametrize("time", [None, "date"])
def test_intervals_cover_later_months(time):
    shares = []
    for seed in range(5):
        X, y = months(seed)
        model = nk.AutoRegressor().fit(X[:250], y[:250], time=time)
        shares.append(coverage(model, X[250:], y[250:]))
    assert np.mean(shares) >= 0.8


def test_intervals_widen_beyond_the_last_date_and_stay_narrow_before_it():
    X, y = months()
    model = nk.AutoRegressor().fit(X[::2], y[::2])
    assert 0.8 <= coverage(model, X[1:-1:2], y[1:-1:2]) <= 0.98
    dates = pd.to_datetime(["2000-01-01", "2017-01-01", "2020-01-01", "2030-01-01", "2060-01-01"])
    assert (np.diff(widths(model, pd.DataFrame({"date": dates, "noise": 0.0}))) > 0).all()


def test_a_later_interval_reaches_where_a_column_leaves_its_range():
    X, _ = months()
    y = 5 * X["noise"] + np.linspace(0, 6, 300)
    model = nk.AutoRegressor().fit(X, y)
    query = pd.DataFrame({"date": [pd.Timestamp("2015-03-01")], "noise": [12.0]})
    low, median, high = model.predict_quantiles(query, [0.05, 0.5, 0.95])[0]
    assert median < 45 < 60 < high
    assert 0 < median - low < (high - median) / 3


@pytest.mark.parametrize("as_words", [False, True])
def test_intervals_cover_new_patients_and_stay_narrow_for_known_ones(as_words):
    X, y = visits(n_patients=80, as_words=as_words)
    is_learned = np.arange(len(y)) % 8 > 0
    model = nk.AutoRegressor().fit(X[is_learned], y[is_learned])
    new, truth = visits(1, 200, first=1000, as_words=as_words)
    assert 0.84 <= coverage(model, new, truth) <= 0.97
    assert widths(model, X[~is_learned]).mean() < 0.6 * widths(model, new).mean()
    renamed, _ = visits(1, 200, first=-500, as_words=as_words)
    np.testing.assert_array_equal(model.predict(renamed), model.predict(new))


def test_sets_and_probabilities_hold_for_new_patients():
    X, y = visits(n_patients=80, as_words=True)
    model = nk.AutoClassifier().fit(X, y > 0)
    new, truth = visits(1, 200, first=1000, as_words=True)
    mixed = pd.concat([new, X]).sample(frac=1, random_state=0)
    sets = model.predict_set(mixed)
    is_new = ~mixed["who"].isin(X["who"]).to_numpy()
    labels = truth[mixed.index[is_new]] > 0
    of_new = [one for one, flag in zip(sets, is_new, strict=True) if flag]
    assert np.mean(list(map(list.__contains__, of_new, labels))) >= 0.85
    confidence = model.predict_proba(mixed).max(axis=1)
    accuracy = model.score(mixed[is_new], labels)
    assert confidence[is_new].mean() == pytest.approx(accuracy, abs=0.06)
    assert confidence[~is_new].mean() > accuracy + 0.15


def test_the_next_months_are_not_far_out_but_a_mistyped_year_is():
    rng = np.random.default_rng(0)
    days = np.arange(500)
    X = pd.DataFrame({"date": np.datetime64("2020-01-01") + days, "size": rng.random(500)})
    model = nk.AutoRegressor().fit(X[:365], (X["size"] + days / 400)[:365])
    explained = [
        model.explain(X[-1:].assign(date=np.datetime64(day)))
        for day in ("2021-05-01", "2201-05-01")
    ]
    assert [bool(one[0].unfamiliar) for one in explained] == [False, True]


def test_a_query_gets_the_same_answers_in_any_batch(panel):
    model, _, _, queries = panel
    assert (model.time_column_, model.group_column_, len(model.cases_)) == ("date", "shop", 4)
    for method in model.predict, model.predict_interval, model.far_out:
        alone = np.concatenate([method(queries[row : row + 1]) for row in range(len(queries))])
        np.testing.assert_array_equal(method(queries), alone)
        assert not len(method(queries[:0]))


def test_explanations_reproduce_the_predictions_of_every_case(panel):
    model, _, _, queries = panel
    sums = [why.shares @ why.targets for why in model.explain(queries)]
    np.testing.assert_allclose(sums, model.predict(queries), rtol=1e-9, atol=1e-9)


def test_row_order_and_threads_change_nothing(panel):
    model, X, y, queries = panel
    order = np.random.default_rng(0).permutation(len(y))
    again = nk.AutoRegressor(n_jobs=1).fit(X.iloc[order], y[order])
    np.testing.assert_allclose(again.predict_interval(queries), model.predict_interval(queries))


def test_a_missing_group_is_new_and_a_missing_date_is_not_later(panel):
    model, X, _, _ = panel
    rows = X[:3]
    unknown = model.predict_interval(rows.assign(shop="never seen"))
    np.testing.assert_array_equal(model.predict_interval(rows.assign(shop=None)), unknown)
    assert widths(model, rows.assign(date=pd.NaT)).max() < np.diff(unknown).min()


@pytest.mark.usefixtures("quick_tuning")
def test_the_groups_follow_edits():
    X, y = visits()
    model = nk.AutoRegressor().fit(X, y)
    stranger = X[:8].assign(who=-1)
    as_new = model.predict_interval(stranger)
    assert widths(model, X[:8]).mean() < 0.6 * np.diff(as_new).mean()

    model.forget(range(8))
    np.testing.assert_array_equal(model.predict_interval(X[:8]), model.predict_interval(stranger))
    model.partial_fit(X[:8], y[:8], sample_weight=np.zeros(8))
    np.testing.assert_array_equal(model.predict_interval(X[:8]), model.predict_interval(stranger))
    model.partial_fit(X[:8], y[:8])
    assert widths(model, X[:8]).mean() < 0.6 * np.diff(as_new).mean()


@pytest.mark.usefixtures("quick_tuning")
def test_a_forgotten_group_is_not_stored():
    X, y = visits(first=987_654_300)
    model = nk.AutoRegressor().fit(X, y)
    model.predict(X)
    value = np.float64(987_654_309)
    assert value.tobytes() in pickle.dumps(model)
    stored = pickle.dumps(model.forget(np.flatnonzero(X["who"] == value)))
    assert value.tobytes() not in stored
    assert value.tobytes()[::-1] not in stored  # Pickle writes a Python float big-endian.


def test_the_last_date_follows_edits():
    X, y = months()
    model = nk.AutoRegressor().fit(X[:250], y[:250])
    before = model.predict_interval(X[280:290])
    model.partial_fit(X[250:], y[250:])
    assert widths(model, X[280:290]).mean() < 0.5 * np.diff(before).mean()
    model.forget(range(250, 300))
    np.testing.assert_allclose(model.predict_interval(X[280:290]), before)


@pytest.mark.parametrize("as_words", [False, True])
def test_intervals_cover_a_group_that_partial_fit_brings(as_words):
    fitted = nk.AutoRegressor().fit(*visits(as_words=as_words))
    X, y = visits(1, n_patients=60, first=100, as_words=as_words)
    for n_learned in 1, 2, 6:
        model, is_learned = deepcopy(fitted), np.arange(len(y)) % 8 < n_learned
        error_as_new = np.abs(model.predict(X) - y)[~is_learned].mean()
        model.partial_fit(X[is_learned], y[is_learned])
        assert coverage(model, X[~is_learned], y[~is_learned]) >= 0.85
        error = np.abs(model.predict(X) - y)[~is_learned].mean()
        assert error < (0.5 if n_learned == 6 else 1.05) * error_as_new


def test_a_late_numbered_group_is_saved_explained_and_erased(tmp_path):
    X, y = visits()
    late = X[:40].assign(who=987_654_321)
    model = nk.AutoRegressor().fit(X, y).partial_fit(late, late["dose"] + 50)
    nk.save(model, tmp_path / "model.nk")
    for copy in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)):
        (why,) = copy.explain(late[:1].astype(str))
        assert why.shares @ why.targets == pytest.approx(50 + late["dose"][0], abs=1)
        np.testing.assert_array_equal(copy.predict_interval(late), model.predict_interval(late))
        assert b"987654321" in pickle.dumps(copy)
        assert b"987654321" not in pickle.dumps(copy.forget(range(400, 440)))


def test_late_levels_reach_every_case(panel):
    _, X, y, queries = panel
    kinds = np.resize(["old", "older"], len(y))
    model = nk.AutoRegressor().fit(X.assign(kind=kinds), y)
    model.partial_fit(X[::2].assign(kind="new"), y[::2] + 100)
    queries = queries.assign(kind="new")
    predictions = model.predict(queries)
    assert np.abs(predictions - 100 - y.mean()).max() < 15
    explained = [why.shares @ why.targets for why in model.explain(queries[:12])]
    np.testing.assert_allclose(explained, predictions[:12])


@pytest.mark.parametrize("fitted", [slice(150), slice(250, None)], ids=["later", "earlier"])
def test_the_dates_that_partial_fit_brings_are_told_apart(fitted):
    X, y = months(n_rows=400)
    others = np.delete(np.arange(400), fitted)
    added, asked = others[::2], others[1:-1:2]
    model = nk.AutoRegressor().fit(X[fitted], y[fitted])
    for batch in np.array_split(np.random.default_rng(0).permutation(added), 5):
        model.partial_fit(X.iloc[batch], y[batch])
    assert np.abs(model.predict(X.iloc[asked]) - y[asked]).mean() < 1
    assert coverage(model, X.iloc[asked], y[asked]) >= 0.85


@pytest.mark.usefixtures("quick_tuning")
def test_a_forgotten_class_leaves_every_calibration():
    X, y = visits()
    labels = np.where(y > 3, "seldom", np.where(y > 0, "high", "low")).astype(object)
    model = nk.AutoClassifier().fit(X, labels)
    assert model.cases_
    assert b"seldom" not in pickle.dumps(model.forget(np.flatnonzero(y > 3)))


@pytest.mark.usefixtures("quick_tuning")
def test_naming_the_time_or_the_groups_makes_one_case(panel):
    _, X, y, _ = panel
    by_time = nk.AutoRegressor().fit(X, y, time=X["date"].rank())
    assert (by_time.time_column_, by_time.group_column_, by_time.cases_) == ("date", None, {})
    by_group = nk.AutoRegressor().fit(X, y, groups="shop")
    assert (by_group.time_column_, by_group.group_column_, by_group.cases_) == (None, None, {})


def test_a_saved_model_keeps_its_cases(panel, tmp_path):
    model, _, _, queries = panel
    nk.save(model, tmp_path / "model.nk")
    loaded = nk.load(tmp_path / "model.nk")
    np.testing.assert_array_equal(loaded.predict_interval(queries), model.predict_interval(queries))


def change(node, key, value):
    """Set a key wherever a file's document has it."""
    if isinstance(node, dict):
        if key in node:
            node[key] = value
        node = list(node.values())
    for item in node if isinstance(node, list) else []:
        change(item, key, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("time_column", "shop"),
        ("time_column", None),
        ("group_column", "absent"),
        ("case", 7),
        ("by_case", {"dict": []}),
        ("growth", {"tuple": [0.0, 0.5]}),
        ("growth", {"tuple": [1.0, 9.0]}),
        ("slopes", {"dict": [["shop", 1.0]]}),
        ("slopes", {"dict": [["price", {"float": "nan"}]]}),
    ],
)
def test_a_file_whose_cases_do_not_fit_together_is_refused(panel, tmp_path, key, value):
    nk.save(panel[0], tmp_path / "model.nk")
    document, arrays = container.read(tmp_path / "model.nk")
    change(document, key, value)
    container.write(tmp_path / "changed.nk", document, arrays)
    with pytest.raises(nk.ModelFileError):
        nk.load(tmp_path / "changed.nk")
