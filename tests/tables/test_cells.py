"""Parsing numbers and dates in text cells."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin._utils.messages import using_spelling
from nearkin.cli.flags import as_flag
from nearkin.tables.cells import as_numbers, parse_number
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import as_dates
from nearkin.tables.encodings import NumberEncoding
from nearkin.tables.table import Column, ParseHints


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


def test_an_arrow_date_may_be_after_the_year_9999():
    column = as_column(pa.chunked_array([[3_000_000]], pa.date32()), "when")
    assert as_dates(column)[0] == np.datetime64("10183-09-21")


@pytest.mark.parametrize("minus", "\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d")
def test_every_dash_is_a_minus_sign(minus):
    cells = [f"{minus}5.5", f"1e{minus}2", f"\u200e{minus}3", f"4{minus}", minus]
    assert_array_equal(as_numbers(as_column(cells, "c")), [-5.5, 0.01, -3, -4, np.nan])


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["59:59", "1:00:05"], [3599, 3605]),
        (["55:00", "19:30"], [3300, 1170]),
        (["1:23.5", "2:00"], [83.5, 120]),
        (["09:30", "14:05"], [34200, 50700]),
        (["09:30", "14:05:10"], [34200, 50710]),
    ],
)
def test_the_column_shows_the_unit_of_two_part_times(cells, seconds):
    assert as_numbers(as_column(cells, "time")).tolist() == seconds


@pytest.mark.parametrize("cells", [["1:00:05", "18:30"], ["40:15:30", "37:30"]])
def test_a_time_of_unknown_unit_is_an_error(cells):
    with pytest.raises(ValueError, match="row 1 of the column 'time', could be hours"):
        as_numbers(as_column(cells, "time"))


@pytest.mark.parametrize(
    ("fitted", "later", "number"),
    [
        (["55:00", "1:00:05"], "19:30", 1170),
        (["1:10:00", "1:00:05"], "59:59", 3599),
        (["55:00", "58:10"], "1:00:05", 3605),
        (["09:30", "14:05"], "25:10", 90600),
        (["1.160,5", "2,5"], "8.500", 8500),
        (["1.160,5", "2,5"], "8.5", 8.5),
    ],
)
def test_a_fitted_column_settles_later_cells(fitted, later, number):
    encoding = pickle.loads(pickle.dumps(NumberEncoding.fit(as_column(fitted, "c"))))
    assert encoding.read(as_column([later], "c")).tolist() == [number]


def test_hours_after_fitted_times_of_unknown_unit_are_an_error():
    encoding = NumberEncoding.fit(as_column(["18:30", "21:05"], "time"))
    with pytest.raises(ValueError, match="'1:00:05' in row 0"):
        encoding.read(as_column(["1:00:05"], "time"))


def test_an_encoding_without_clues_reads_hours_as_released_models_did():
    assert NumberEncoding(0.0, False, False).read(as_column(["55:00"], "c")) == [55 * 3600]


@pytest.mark.parametrize(("decimal", "number"), [(",", 8500), (".", 8.5), (None, 8500)])
def test_a_files_hints_come_before_the_fitted_mark(decimal, number):
    encoding = NumberEncoding.fit(as_column(["1.160,5", "2,5"], "c"))
    column = Column("c", np.array(["8.500"], object), hints=ParseHints(decimal))
    assert encoding.read(column).tolist() == [number]


@pytest.mark.parametrize(
    ("text", "instant"),
    [
        ("2024-01-05 12:00 CET+0100", "2024-01-05T11:00"),
        ("2024-01-05 12:00 UTC +2", "2024-01-05T10:00"),
        ("2024-01-05 12:00 utc\u221203:30", "2024-01-05T15:30"),
        ("2024-01-05 12:00 (GMT+10)", "2024-01-05T02:00"),
        ("2024-01-05 12:00:00 +0100 CET", "2024-01-05T11:00"),
        ("5 Jan 2024 1:00 pm GMT +530", "2024-01-05T07:30"),
        ("Fri, 05 Jan 2024 12:00:00 -0800", "2024-01-05T20:00"),
        ("Fri Jan 05 2024 12:00:00 GMT+0100 (CET)", "2024-01-05T11:00"),
        ("5 Jan 2024 12:00 UTC", "2024-01-05T12:00"),
        ("0001-01-01T00:00+01:00", "0000-12-31T23:00"),
        ("9999-12-31T23:30-01:00", "10000-01-01T00:30"),
    ],
)
def test_an_offset_gives_the_true_instant(text, instant):
    assert as_dates(as_column([text], "when"))[0] == np.datetime64(instant)


@pytest.mark.parametrize(
    "text",
    ["32/01/24", "01/32/24", "13/13/24", "32 Jan 24", "2024/13/01", "2024-01-05 12:00 EST+5"],
)
def test_an_impossible_or_unclear_date_is_an_error(text):
    with pytest.raises(ValueError, match="row 1 of the column 'when'") as caught:
        as_dates(as_column(["15/01/24", text], "when"))
    assert "kinds={'when': 'category'}" in str(caught.value)
    with using_spelling(as_flag), pytest.raises(ValueError, match="--kind when=category"):
        as_dates(as_column(["15/01/24", text], "when"))
