"""The Auto models, `join` and the imputer read a column alike, and refuse the same cells."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk

pytestmark = pytest.mark.usefixtures("quick_tuning")

N_ROWS = 30
STEPS = [7 * row % N_ROWS for row in range(N_ROWS)]  # Shuffled, so no column is a row number.


def spelled(pattern):
    return [pattern.format(step + 1) for step in STEPS]


COLUMNS = {
    "percent": [f"{5 + 2 * step}%" for step in STEPS],
    "number": spelled("{}"),
    "with_gap": [*spelled("{}")[1:], ""],
    "money": spelled("${},000.50"),
    "comma": spelled("{},5"),
    "clock": spelled("{}:59"),
    "yes_no": ["yes", "no", "yes", "no", "NA"] * 6,
    "town": ["Oslo", "Rome", "Bern", "Oslo", ""] * 6,
    "code": ["007", "008", "012"] * 10,
    "iso": spelled("2024-01-{:02}"),
    "day_first": spelled("{:02}/03/2024"),
    "vector": spelled("[{}.5, 2.5, 1.0]"),
    "long_integers": [2**53 + step for step in STEPS],
    "infinite": [*map(float, STEPS[1:]), np.inf],
    "two_marks": [*spelled("{}.25")[1:], "3,25"],
    "two_orders": [*spelled("{:02}/03/2024")[1:], "03/25/2024"],
    "no_order": [f"0{1 + step % 9}/1{step % 3}/2024" for step in STEPS],
    "no_percent_sign": [*spelled("{}%")[1:], "15"],
    "ragged": [*spelled("[{}.5, 2.5, 1.0]")[1:], "[1.5, 2.5]"],
}

# The fitted column, some queries, and the clean cells that they must be read as.
READ = [
    ("percent", ["13 %", "41.0%"], ["13%", "41%"]),
    ("percent", [0.13, 0.41], ["13%", "41%"]),
    ("with_gap", ["NA", "n/a", "-", " 7 ", "\u22123"], [None, None, None, 7, -3]),
    ("money", ["$7,000.50", "USD 9,000.50", "($40)"], [7000.5, 9000.5, -40]),
    ("comma", ["7,500", "12,250"], [7.5, 12.25]),
    ("clock", ["7:59", "12:00"], [479, 720]),
    ("yes_no", ["NA", "n/a", "yes"], [None, None, "yes"]),
    ("yes_no", ["Y", "FALSE", "1"], ["yes", "no", "yes"]),
    ("yes_no", [True, False], ["yes", "no"]),
    ("town", [" OSLO", "rome", ""], ["Oslo", "Rome", None]),
    ("town", ["Paris", "Oslo"], ["Lima", "Oslo"]),
    ("code", [7, 12], ["007", "012"]),
    ("iso", ["5 Jan 2024", "20240120", "NA"], ["2024-01-05", "2024-01-20", None]),
    ("iso", ["2024-01-05T02:00+02:00"], [pd.Timestamp("2024-01-05")]),
    ("day_first", ["04/03/2024"], ["2024-03-04"]),
    ("vector", ["7.5 2.5 1.0", "(3.5, 2.5, 1.0)"], [[7.5, 2.5, 1.0], [3.5, 2.5, 1.0]]),
]

# The fitted column, some queries (None if the column itself is bad), and the error.
REFUSED = [
    ("percent", ["13", "41"], "fitted with % signs"),
    ("percent", [13, 41], "fitted with % signs"),
    ("percent", ["13%", "41"], "among percentages"),
    ("number", ["13%", "41%"], "fitted without % signs"),
    ("number", ["7", "seven"], "'seven' in row 1 of the column 'c', which holds numbers"),
    ("number", ["2024-01-05"], "which holds numbers"),
    ("number", [[1.5, 2.5]], "which holds numbers"),
    ("number", [7, np.inf], "infinity.* row 1 of the column 'c'"),
    ("number", ["-Infinity"], "infinity"),
    ("number", [1e301], "beyond 1e\\+300"),
    ("comma", ["7,5", "8,5", "9.5"], "write them all one way"),
    ("iso", ["04/03/2024"], "could start with the day or the month"),
    ("iso", ["2024-02-30"], "which holds dates"),
    ("iso", [3.5], "which holds dates"),
    ("vector", ["[1.5, 2.5]"], "a vector of length 2 where the others have 3"),
    ("vector", ["[1.5, inf, 1.0]"], "gap or infinity"),
    ("vector", ["word"], "which holds lists of numbers"),
    ("long_integers", None, "which a float cannot tell from"),
    ("infinite", None, "infinity.* row 29 of the column 'c'"),
    ("two_marks", None, "write them all one way"),
    ("two_orders", None, "write its dates in one order"),
    ("no_order", None, "could start with the day or the month"),
    ("no_percent_sign", None, "among percentages"),
    ("ragged", None, "a vector of length 2 where the others have 3"),
]


def table(cells):
    """Put a column beside one of numbers, so that a row with a gap can still be compared."""
    return pd.DataFrame({"c": cells, "other": np.cos(np.arange(len(cells)))})


def targets(data):
    return pd.factorize(data["c"], sort=True)[0] + data["other"].to_numpy() / 10


def regressor(data):
    return nk.AutoRegressor(n_neighbors=3, blend=False).fit(data, targets(data)).predict


def classifier(data):
    y = targets(data) > np.median(targets(data))
    return nk.AutoClassifier(n_neighbors=3, blend=False).fit(data, y).predict_proba


def join(data):
    return lambda queries: nk.join(queries, data, on=["c", "other"], k=3)[["row", "distance"]]


def imputer(data):
    fitted = nk.KNNImputer(n_neighbors=3, weights="distance", kinds={})
    fitted.fit(data.assign(y=targets(data)))
    return lambda queries: fitted.transform(queries.assign(y=np.nan))["y"]


@cache
def fitted(way, column):
    return way(table(COLUMNS[column]))


def each_way(cases):
    return [
        pytest.param(way, *case, id=f"{way.__name__}-{case[0]}-{number}")
        for way in (regressor, classifier, join, imputer)
        for number, case in enumerate(cases)
        if not (way is imputer and case[0] == "vector")  # It does not compare vectors.
        if not (way is join and "+02:00" in str(case[1]))  # It refuses a zone on one side only.
    ]


@pytest.mark.parametrize(("way", "column", "cells", "clean"), each_way(READ))
def test_unusual_cells_give_the_answers_of_clean_ones(way, column, cells, clean):
    answer = fitted(way, column)
    assert_array_equal(answer(table(cells)), answer(table(clean)))


@pytest.mark.parametrize(("way", "column", "cells", "message"), each_way(REFUSED))
def test_bad_cells_get_the_same_error(way, column, cells, message):
    with pytest.raises(ValueError, match=message):
        fitted(way, column)(table(cells or COLUMNS[column]))


def test_na_in_a_yes_no_column_is_a_gap_that_equals_nothing():
    data = table(COLUMNS["yes_no"])
    assert nk.join(table(["NA", "no"]), data, same="c")["row"].isna().tolist() == [True, False]
    assert set(nk.KNNImputer().fit_transform(data)["c"]) == {"yes", "no"}


@pytest.mark.parametrize("kind", ["number", "category"])
def test_long_integers_are_accepted_once_their_kind_is_given(kind):
    data = table(COLUMNS["long_integers"])
    assert not nk.join(data, data, kinds={"c": kind})["distance"].any()
    assert nk.KNNImputer(kinds={"c": kind}).fit_transform(data).equals(data)


def test_a_model_reads_its_own_row_of_over_a_hundred_percent_again():
    data = table([*COLUMNS["percent"][1:], "150%"]).assign(town=COLUMNS["town"])
    model = nk.AutoRegressor(n_neighbors=1, blend=False).fit(data, data["other"] + STEPS)
    assert len(model.explain(data.tail(1))[0].ids)
    assert len(model.forget([N_ROWS - 1]).ids_) == N_ROWS - 1
