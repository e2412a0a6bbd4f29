"""Parsing numbers and dates in text cells."""

import datetime

from nearkin.tables.dates import as_dates
from nearkin.tables.frames import as_column


def test_zones_become_utc_and_two_digit_years_are_fixed():
    dates = as_dates(as_column(["1 Jan 2024 10:00 GMT+2", "15/03/70"], "when"))
    assert dates.tolist() == [datetime.datetime(2024, 1, 1, 8), datetime.datetime(1970, 3, 15)]
