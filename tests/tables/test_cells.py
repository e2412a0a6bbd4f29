"""Parsing numbers and dates in text cells."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.tables.cells import as_numbers, parse_number
from nearkin.tables.dates import as_dates
from nearkin.tables.errors import AmbiguousCellError
from nearkin.tables.table import Column, ParseHints, as_column


def test_zones_become_utc_and_two_digit_years_are_fixed():
    dates = as_dates(as_column(["1 Jan 2024 10:00 GMT+2", "15/03/70"], "when"))
    assert dates.tolist() == [datetime.datetime(2024, 1, 1, 8), datetime.datetime(1970, 3, 15)]


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("-1.5e3", ".", -1500),
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1 234", ".", 1234),
        ("1'234", ".", 1234),
        ("12,34,567", ".", 1234567),
        ("US$ 40", ".", 40),
        ("40 kr.", ".", 40),
        ("($40)", ".", -40),
        ("$-40", ".", -40),
        ("40-", ".", -40),
        ("\u221240", ".", -40),
        ("12,5 %", ",", 0.125),
        ("01:02:03.5", ".", 3723.5),
        ("1,23", ".", None),
        ("(40", ".", None),
        ("-40-", ".", None),
        ("40 kg", ".", None),
    ],
)
def test_parse_number(text, decimal, expected):
    assert parse_number(text, decimal) == expected


def test_an_ambiguous_date_gets_a_remedy_in_python_terms():
    X = pd.DataFrame({"day": ["01/02/2024", "03/04/2024", "05/06/2024"] * 10})
    with pytest.raises(ValueError, match=r"the day or the month; .*pandas\.to_datetime") as caught:
        nk.AutoRegressor().fit(X, np.arange(30.0))
    assert "--" not in str(caught.value)
    X["day"] = pd.to_datetime(X["day"], format="%d/%m/%Y")
    assert as_dates(as_column(X["day"], "day"))[0] == np.datetime64("2024-02-01")


def test_an_ambiguous_number_gets_a_remedy_in_python_terms():
    column = Column("price", np.array(["1,234", "5,678"], object), hints=ParseHints(decimal=None))
    with pytest.raises(ValueError, match="thousands; convert the column to numbers") as caught:
        as_numbers(column)
    assert "--" not in str(caught.value)


def test_both_remedies_survive_pickling():
    error = pickle.loads(pickle.dumps(AmbiguousCellError("Unclear", "convert it", "pass --flag")))
    assert str(error) == "Unclear; convert it."
    assert error.cli_message == "Unclear; pass --flag."
