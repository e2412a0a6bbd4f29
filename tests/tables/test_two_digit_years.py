"""The century of a year that is written in two digits."""

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import as_times
from nearkin.tables.encodings import DateEncoding


@pytest.mark.parametrize("spelling", ["%d/%m/%y", "%d-%b-%y %H:%M", "%b-%y", "%Y-%m-%d"])
@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("month", 1959, 1997),
        ("joined", 1925, 2004),
        ("date_of_birth", 1932, 1960),
        ("DOB", 1990, 2024),
        ("born", 1930, 2029),  # These two have every year of a century, and so no gap.
        ("due", 1969, 2068),
        ("sold", 1975, 2024),
        ("matures", 2020, 2060),
    ],
)
def test_the_column_decides_the_century(name, first, last, spelling):
    dates = pd.date_range(f"{first}-01-31", f"{last}-12-31", freq="5ME")
    if "%d" not in spelling:
        dates = dates.to_period("M").to_timestamp()
    column = as_column(dates.strftime(spelling).to_numpy(object), name)
    encoding = DateEncoding.fit(column)
    assert (encoding.parse(column) == dates).all()
    assert (as_times(column) == dates).all()
    for row in 0, len(dates) - 1:  # A query of one cell is read as the whole column was.
        assert encoding.parse(column.take(slice(row, row + 1))) == dates[row].to_datetime64()


def test_one_absent_year_is_no_end_of_a_century():
    years = [year for year in range(1930, 2030) if year != 1987]
    column = as_column(np.array([f"25/03/{year % 100:02}" for year in years], object), "born")
    assert (as_times(column).astype("M8[Y]").astype(int) + 1970).tolist() == years


def test_four_digits_and_gaps_stay_as_they_are():
    column = as_column(np.array(["25/03/55", "25/03/2055", "", "29/02/48"], object), "born")
    days = DateEncoding.fit(column).parse(column).astype("M8[D]").astype(str).tolist()
    assert days == ["1955-03-25", "2055-03-25", "NaT", "1948-02-29"]


def test_a_join_matches_births_in_either_spelling():
    short = pd.DataFrame({"born": ["25/03/55", "14/07/68", "30/01/72"]})
    full = pd.DataFrame({"born": ["1955-03-25", "1968-07-14", "1972-01-30"]})
    assert nk.join(full, short)["distance"].tolist() == [0, 0, 0]
    assert nk.join(short, full)["distance"].tolist() == [0, 0, 0]


def test_the_four_digits_of_a_zone_are_no_year():
    cells = np.array(["15/03/65 10:00 +0100", "16/03/60 10:00-0500"], object)
    assert as_times(as_column(cells, "dob")).astype("M8[Y]").astype(str).tolist() == [
        "1965",
        "1960",
    ]
