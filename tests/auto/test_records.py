"""Rows as an application has them: a dict, a list of dicts, or a pandas Series."""

import copy
import datetime
from collections import defaultdict
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin.estimators import probabilities

RNG = np.random.default_rng(0)
N = 90
TABLE = pd.DataFrame(
    {
        "id": [f"H-{number:03}" for number in RNG.permutation(N)],
        "sqft": np.where(np.arange(N) % 9 == 1, np.nan, RNG.uniform(500, 3000, N)),
        "beds": RNG.integers(1, 5, N),
        "floors": pd.array([None, 1, 2] * 30, "Int64"),
        "city": pd.Categorical(RNG.choice(["Davis", "Galt", "Elk Grove"], N)),
        "pool": RNG.random(N) < 0.3,
        "sold": pd.Timestamp("2020-03-01 23:30", tz="US/Pacific")
        + pd.to_timedelta(RNG.integers(0, 300, N), "D"),
        "plot": list(RNG.random((N, 3))),
    }
)
TABLE.loc[2, ["sold", "city"]] = None
PRICES = (TABLE["sqft"].fillna(900) + 300 * TABLE["beds"] + RNG.normal(0, 50, N)).to_numpy()
RECORDS = TABLE.to_dict("records")


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(TABLE[10:], PRICES[10:])


@pytest.fixture(scope="module")
def classifier():
    return nk.AutoClassifier().fit(TABLE[10:], PRICES[10:] > 2500)


def all_answers(model, X, n_rows):
    calls = [
        model.predict,
        model.far_out,
        model.transform,
        model.kneighbors,
        lambda X: model.score(X, np.ones(n_rows)) if n_rows > 1 else None,
        lambda X: [(why.ids, why.shares, repr(why)) for why in model.explain(X)],
    ]
    if isinstance(model, nk.AutoRegressor):
        calls += [model.predict_interval, lambda X: model.predict_quantiles(X, [0.3])]
    else:
        calls += [model.predict_proba, model.predict_set, model.predict_or_abstain]
    return [call(X) for call in calls]


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_every_method_answers_records_as_it_does_a_frame(request, name):
    model = request.getfixturevalue(name)
    for row in range(3):
        expected = all_answers(model, TABLE[row : row + 1], 1)
        shuffled = MappingProxyType(dict(reversed(RECORDS[row].items())))
        for X in RECORDS[row], TABLE.iloc[row], [RECORDS[row]], shuffled:
            np.testing.assert_equal(all_answers(model, X, 1), expected)
    expected = all_answers(model, TABLE[:6], 6)
    of_arrow = pa.Table.from_pandas(TABLE[:6]).to_pylist()
    for X in RECORDS[:6], tuple(of_arrow), [row for _, row in TABLE[:6].iterrows()]:
        np.testing.assert_equal(all_answers(model, X, 6), expected)


def test_records_are_fitted_and_learned_as_a_frame_is(regressor):
    model = nk.AutoRegressor().fit(RECORDS[10:], PRICES[10:])
    assert model.kinds_ == regressor.kinds_
    model.partial_fit(RECORDS[4:8], PRICES[4:8]).partial_fit(RECORDS[8], PRICES[8])
    model.partial_fit(TABLE.iloc[9], [PRICES[9]])
    other = copy.copy(regressor).partial_fit(TABLE[4:8], PRICES[4:8])
    other.partial_fit(TABLE[8:9], PRICES[8:9]).partial_fit(TABLE[9:10], PRICES[9:10])
    assert_array_equal(model.predict_interval(TABLE[:10]), other.predict_interval(TABLE[:10]))


def test_records_can_be_evaluated(regressor):
    scores = [
        nk.evaluate(regressor, X[:10], PRICES[:10], cv="prefit").scores for X in (TABLE, RECORDS)
    ]
    assert scores[0] == scores[1]


def test_none_is_a_blank_in_every_kind_of_column(regressor):
    for name in "sqft", "beds", "city", "pool", "sold", "plot":
        expected = regressor.predict_interval(TABLE[:1].assign(**{name: np.nan}))
        for blank in None, np.nan, pd.NA:
            assert_array_equal(regressor.predict_interval(RECORDS[0] | {name: blank}), expected)


def test_cells_may_be_spelled_as_json_or_a_database_gives_them(regressor):
    record = RECORDS[0] | {"sqft": 1200.5, "sold": datetime.datetime(2020, 5, 1)}
    for cells in (
        {"sqft": "1200.5", "sold": "2020-05-01T02:00:00+02:00", "plot": record["plot"].tolist()},
        {
            "sqft": Decimal("1200.50"),
            "sold": datetime.date(2020, 5, 1),
            "pool": int(record["pool"]),
        },
        {"sqft": np.float32(1200.5), "sold": np.datetime64("2020-05-01"), "meta": {"a": [1]}},
    ):
        assert regressor.predict(record | cells) == regressor.predict(record)


def test_an_absent_key_is_an_error_that_names_it(regressor):
    without = {key: cell for key, cell in RECORDS[1].items() if key != "beds"}
    for X in without, [without], pd.Series(without), defaultdict(int, without):
        with pytest.raises(ValueError, match="'beds' is missing"):
            regressor.predict(X)
    with pytest.raises(ValueError, match="Record 1 lacks the key 'beds'"):
        regressor.predict([RECORDS[0], without])
    with pytest.raises(ValueError, match="Record 10 lacks the key 'beds'"):
        nk.AutoRegressor().fit([*RECORDS[:10], without], PRICES[:11])
    with pytest.raises(ValueError, match="Record 0 lacks the key"):
        regressor.predict({})


def test_keys_that_the_model_does_not_use_may_come_and_go(regressor):
    records = [RECORDS[0] | {"note": "new"}, {k: v for k, v in RECORDS[1].items() if k != "id"}]
    assert_array_equal(regressor.predict(records), regressor.predict(TABLE[:2]))
    assert regressor.predict_interval([]).shape == (0, 2)


def test_what_is_no_record_is_refused():
    model = nk.AutoRegressor().fit(TABLE[["city"]], PRICES)
    for orient in "list", "dict", "series":
        with pytest.raises(ValueError, match="Make a data frame"):
            model.predict(TABLE[["city"]].to_dict(orient))
    with pytest.raises(ValueError, match="Row 1 is a list"):
        model.predict([{"city": "Galt"}, ["Galt"]])
    with pytest.raises(ValueError, match="'city' twice"):
        model.predict(pd.Series(["Galt", "Davis"], ["city", "city"]))


def test_a_record_may_hold_only_a_vector():
    model = nk.AutoRegressor().fit(TABLE[["plot"]], PRICES)
    assert model.predict({"plot": [0.1, 0.2, 0.3]}) == model.predict([{"plot": [0.1, 0.2, 0.3]}])


@pytest.mark.parametrize("label", ["beds", 0, 2019])
def test_a_column_is_not_taken_for_a_record(label):
    table = pd.DataFrame({label: TABLE["beds"]})
    model = nk.AutoRegressor().fit(table, PRICES)
    assert model.predict(table.iloc[3]) == model.predict(table[3:4])
    column = table[label]
    for X in column, column[:2], column.set_axis(TABLE["id"]), column[:2].set_axis(["beds", "b"]):
        with pytest.raises(ValueError, match="to_frame"):
            model.predict(X)
    with pytest.raises(ValueError, match="to_frame"):
        nk.AutoRegressor().fit(column.set_axis(TABLE["id"]), PRICES)


def test_keys_are_never_matched_by_position():
    rows = RNG.random((20, 2))
    model = nk.AutoRegressor().fit(rows, rows[:, 0])
    with pytest.raises(ValueError, match="without names"):
        model.predict({"b": 0.1, "a": 0.9})
    for X in {"x1": 0.1, "x0": 0.9}, pd.Series([0.9, 0.1]), [pd.Series({"a": 0.9, "b": 0.1})]:
        assert model.predict(X) == model.predict([[0.9, 0.1]])


def test_a_series_is_transformed_to_a_frame_of_one_row(regressor):
    model = copy.deepcopy(regressor).set_output(transform="pandas")
    pd.testing.assert_frame_equal(model.transform(TABLE.iloc[0]), model.transform(TABLE[:1]))


def test_a_record_is_not_cut_into_blocks_by_its_keys(classifier, monkeypatch):
    monkeypatch.setattr(probabilities, "rows_at_once", lambda _: 2)
    assert classifier.predict_or_abstain(RECORDS[0]) == classifier.predict_or_abstain(TABLE[:1])


def test_join_takes_records():
    airports = pd.DataFrame({"name": ["La Guardia", "John F Kennedy"], "gates": [72, 130]})
    asked = [{"name": "Kenedy"}, {"name": "LaGuardia"}]
    expected = nk.join(pd.DataFrame(asked), airports, k=1)
    pd.testing.assert_frame_equal(nk.join(asked, airports, k=1), expected)
    assert nk.join(asked[0], airports, k=1)["row"].tolist() == [1]
    assert nk.join(asked, airports.to_dict("records"), k=1)["row"].to_pylist() == [1, 0]


def test_the_imputer_takes_records():
    pets = [{"kg": 4, "pet": "cat"}, {"pet": "dog", "kg": 30}, {"kg": 5, "pet": None}]
    imputer = nk.KNNImputer(n_neighbors=1)
    assert imputer.fit_transform(pets) == [*pets[:2], {"kg": 5, "pet": "cat"}]
    for X in {"pet": "dog", "kg": None}, pd.Series({"pet": "dog", "kg": None}):
        assert imputer.transform(X) == [{"kg": 30, "pet": "dog"}]
    with pytest.raises(ValueError, match="lacks the key 'kg'"):
        imputer.transform({"pet": "dog"})
    numbers = nk.KNNImputer(n_neighbors=1).fit(pd.DataFrame({"a": [1, 5], "b": [10, 50]}))
    assert_array_equal(numbers.transform({"b": None, "a": 4}), [[4, 50]])


def test_a_level_that_is_forgotten_is_unseen_in_the_next_record(regressor):
    record, unseen = RECORDS[0] | {"city": "Galt"}, RECORDS[0] | {"city": "Nowhere"}
    assert regressor.predict(record) != regressor.predict(unseen)
    model = copy.copy(regressor).forget(np.flatnonzero(TABLE["city"][10:] == "Galt"))
    assert model.predict(record) == model.predict(unseen)
