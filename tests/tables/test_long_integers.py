"""Integers that a float cannot tell apart are never merged."""

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.tables.conversion import records_as_table

Y = [0.0, 10.0] * 20


def table(first, dtype):
    return pd.DataFrame({"code": np.array([first, first + 1] * 20, dtype), "x": np.arange(40) % 7})


@pytest.mark.parametrize(
    ("first", "dtype"), [(2**63 + 1, "uint64"), (-(2**62), "int64"), (2**53 + 4, object)]
)
@pytest.mark.parametrize("has_others", [False, True])
def test_integers_of_one_float_are_refused_by_cell(first, dtype, has_others):
    X = table(first, dtype)
    if has_others:
        X.loc[39, "code"] = 5
    with pytest.raises(ValueError, match=f"{first + 1} in row 1 of the column 'code'.* {first};"):
        nk.AutoRegressor().fit(X, Y)


def test_a_given_kind_settles_it():
    X = table(2**63 + 1, "uint64")
    as_codes = nk.AutoRegressor(kinds={"code": "category"}).fit(X, Y)
    np.testing.assert_allclose(as_codes.predict(X[:2]), [0, 10], atol=0.1)
    assert nk.AutoRegressor(kinds={0: "number"}).fit(X, Y).kinds_["code"] == "number"


def test_long_integers_that_stay_apart_are_numbers():
    nanoseconds = 1_700_000_000_000_000_001 + 10**9 * np.arange(40)
    model = nk.AutoRegressor().fit(pd.DataFrame({"at": nanoseconds, "site": "a"}), np.arange(40.0))
    assert model.kinds_ == {"at": "number", "site": "constant"}


def test_a_nan_among_records_does_not_round_their_integers():
    records = [{"a": 2**60 + 1}, {"a": 2**60 + 2}, {"a": float("nan")}]
    assert records_as_table(records).column("a").values[:2].tolist() == [2**60 + 1, 2**60 + 2]
