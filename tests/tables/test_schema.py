"""Encoding a table as features."""

import datetime

import pytest

from nearkin.tables.frames import Table, as_column
from nearkin.tables.schema import Schema


def table(**columns):
    return Table([as_column(values, name) for name, values in columns.items()])


def test_a_model_remembers_how_its_dates_and_percentages_were_written():
    schema = Schema.of(table(day=["13/02/2024", "01/03/2024"], share=["12%", "40%"]))
    numbers = schema.encode(table(day=["01/03/2024"], share=["0.4"])).numbers[0]
    assert (numbers[0], numbers[-1]) == (
        (datetime.date(2024, 3, 1) - datetime.date(1970, 1, 1)).days,
        0.4,
    )
    with pytest.raises(ValueError, match="% signs"):
        schema.encode(table(day=["01/03/2024"], share=["40"]))
