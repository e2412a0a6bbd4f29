"""Months are dates however they are written, and other numbers are not."""

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.model_selection.splits.row_keys import column_times
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import as_dates
from nearkin.tables.kinds import infer_column_type
from nearkin.tables.schema import Schema, as_rows

MONTHS = pd.date_range("2005-03-01", periods=90, freq="MS")
QUARTERS = pd.date_range("2005-04-01", periods=40, freq="QS")
DECIMAL = np.asarray(MONTHS.year + (MONTHS.month - 1) / 12)
COMPACT = np.asarray(MONTHS.year * 100 + MONTHS.month)
RNG = np.random.default_rng(0)

FORMATS = "%Y-%m %Y/%m %m/%Y %Y%m %YM%m %b-%y %y-%b %B_%y %b%y %b_'%y %Y_%b %Y-%B %b_%Y %b%Y"
SPELLINGS = {
    **{one: list(MONTHS.strftime(one.replace("_", " "))) for one in FORMATS.split()},
    "integers": COMPACT,
    "floats": COMPACT.astype(float),
    "decimal": DECIMAL,
    "two decimals": DECIMAL.round(2),
    "three decimals as text": [f"{year:.3f}" for year in DECIMAL],
    "the middle of the month": DECIMAL + 1 / 24,
}


def kind(name, values):
    return infer_column_type(as_column(values, name)).kind


@pytest.mark.parametrize("values", SPELLINGS.values(), ids=SPELLINGS)
def test_months_are_dates_under_any_name_and_one_at_a_time(values):
    assert kind("x", values) == "date"
    np.testing.assert_array_equal(as_dates(as_column(values, "x")), MONTHS)
    assert as_dates(as_column(values[7:8], "x"))[0] == MONTHS[7]


@pytest.mark.parametrize("pattern", ["{}Q{}", "{}-Q{}", "{} q{}", "Q{1} {0}", "Q{1}/{0}"])
def test_a_quarter_is_its_first_day(pattern):
    values = [pattern.format(date.year, date.quarter) for date in QUARTERS]
    assert kind("x", values) == "date"
    np.testing.assert_array_equal(as_dates(as_column(values, "x")), QUARTERS)


@pytest.mark.parametrize("spelling", ["%b-%y", "%Y%m"])
def test_a_long_column_with_gaps_is_read_alike(spelling):
    values = pd.Series([None, *MONTHS.strftime(spelling)] * 10, dtype="string[pyarrow]")
    assert kind("x", values) == "date"
    expected = np.tile(np.append(np.datetime64("NaT", "us"), MONTHS.values), 10)
    np.testing.assert_array_equal(as_dates(as_column(values, "x")), expected)


@pytest.mark.parametrize(
    ("values", "blamed"), [([201107, 201113], "201113"), (["2011-07-03", "2011"], "2011")]
)
def test_the_error_names_the_cell_that_is_no_date(values, blamed):
    with pytest.raises(ValueError, match=f"Found '{blamed}' in row 1"):
        as_dates(as_column(values, "x"))


def test_a_name_makes_a_few_months_enough():
    assert kind("month_id", COMPACT[:4]) == kind("Period", DECIMAL[:6]) == "date"
    assert kind("time", np.arange(2000, 2010, 0.25)) == "date"
    assert kind("x", COMPACT[:4]) == kind("x", DECIMAL[:6]) == "number"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", np.arange(201001, 201400)),
        ("x", np.add.outer(100 * np.arange(2010, 2016), np.arange(1, 10)).ravel()),
        ("postcode", COMPACT),
        ("PIN", COMPACT),
        ("order_id", COMPACT),
        ("invoice no", COMPACT),
        ("SalePrice", COMPACT),
        ("rent per month", np.arange(1800, 1900, 0.25)),
        ("x", np.arange(1800, 2000, 0.25)),
        ("x", RNG.uniform(1800, 2000, 300).round(2)),
        ("time", RNG.uniform(1800, 2000, 300).round(1)),
        ("time", RNG.integers(7200, 8000, 100) / 4),
        ("year", np.arange(1950, 2020)),
        ("year built", np.append(np.arange(1950, 2020), 1975.5)),
        ("week", COMPACT[10:22]),
        ("x", list(pd.date_range("2020-01-01", "2020-12-31").strftime("%b-%d"))),
        ("x", list(pd.date_range("2021-05-01", "2021-07-31").strftime("%d-%b"))),
        ("x", [f"{year}/{year - 1999:02}" for year in range(2003, 2013)]),
    ],
)
def test_other_columns_are_not_months(name, values):
    assert kind(name, values) != "date"


def years_of(**columns):
    rows = as_rows(pd.DataFrame(columns))
    return column_times(Schema.of(rows), rows, next(iter(columns)))


@pytest.mark.parametrize(
    ("year", "month"),
    [("year", "month"), ("YrSold", "MoSold"), ("Año", "Mes"), ("sale_year", "Sale Month")],
)
@pytest.mark.parametrize("spelling", ["%m", "%b", "%B", "M%m", None])
def test_a_year_takes_the_month_beside_it(year, month, spelling):
    months = MONTHS.strftime(spelling) if spelling else MONTHS.month
    np.testing.assert_allclose(years_of(**{year: MONTHS.year, month: months}), DECIMAL)


def test_a_year_takes_a_quarter_a_week_or_a_month_and_day():
    days = pd.date_range("2011-01-03", periods=700)
    weeks = days[::7].isocalendar().astype(int)
    for years in (
        years_of(year=QUARTERS.year, quarter=[f"Q{one}" for one in QUARTERS.quarter]),
        years_of(year=weeks["year"], week_of_year=weeks["week"]),
        years_of(year=days.year, month=days.month, day=days.day, day_of_week=days.day_of_week + 1),
    ):
        assert (np.diff(years) > 0).all()


@pytest.mark.parametrize(
    ("name", "values"), [("birth_month", MONTHS.month), ("month", MONTHS.month + 5)]
)
def test_a_year_takes_no_other_month(name, values):
    np.testing.assert_array_equal(years_of(year=MONTHS.year, **{name: values}), MONTHS.year)


def seasonal_sales():
    return 10 * np.sin(2 * np.pi * DECIMAL) + DECIMAL + np.random.default_rng(1).normal(0, 0.3, 90)


@pytest.mark.parametrize("spelling", ["integers", "decimal", "%b-%y"])
def test_a_model_forecasts_alike_from_each_spelling(spelling):
    def forecast(values):
        X = pd.DataFrame({"when": values})
        return nk.AutoRegressor().fit(X[:78], seasonal_sales()[:78]).predict_interval(X[78:])

    np.testing.assert_array_equal(forecast(SPELLINGS[spelling]), forecast(SPELLINGS["%Y-%m"]))


@pytest.mark.parametrize("time", [None, "year", "month"])
def test_the_next_month_of_the_last_year_is_later(time, tmp_path):
    X, y = pd.DataFrame({"year": MONTHS.year, "month": MONTHS.strftime("%b")}), seasonal_sales()
    model = nk.AutoRegressor().fit(X[:76], y[:76], time=time)
    nk.save(model.partial_fit(X[76:78], y[76:78]).forget([76, 77]), tmp_path / "model.nk")
    model = nk.load(tmp_path / "model.nk")
    result = nk.evaluate(model, X[76:82], y[76:82], cv="prefit")
    assert (model.time_column_, result.heading) == ("year", "Later rows (by year and month)")
    assert result.scores["mae"] < 2


@pytest.mark.parametrize("dtype", [float, int])
def test_a_column_of_numbers_without_rows_is_a_constant(dtype):
    assert kind("month", np.empty(0, dtype)) == "constant"
