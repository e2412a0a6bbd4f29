"""Long Arrow columns are parsed in bulk, with the results of the cell-by-cell parsers."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from nearkin.tables import arrow, kinds
from nearkin.tables.cells import as_numbers, number_style
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import as_dates
from nearkin.tables.kinds import infer_column_type
from nearkin.tables.table import Column, ParseHints, Table

N_ROWS = 600
# Each 9 stands for any digit, and each 5 for one up to 5.
NUMBERS = [
    *["9", "999", "-99", "+9", "09", "9" * 18, "9" * 25, "9.9", "-9.999", "0.999", "99.999"],
    *["9,9", "9,999", "0,999", "9,999.99", "9.999,99", "9,99,999", "9.9.9", "9e9", "9.9E-99"],
    *["9,9e+9", "9e999", "$9.99", "-€9,9", "$-9", "99%", "9.9%", "−9.9", " 9 ", "(9)", "9 999"],
    *["9.", ".9"],
    *["0x99", "1_999", "inf", "nan", "NA", "", "-"],
    *["9:59", "9:59:59", "19:59:59.99", "99:59:59", "9:99:59", "59:59", "-0", "9\t"],
]
DATES = [
    *["2099-01-15", "1999-02-25", "2024-02-29", "2024-19-19", "9999-12-31", "0000-01-01"],
    *["2024-01-15T15:59", "2024-01-15 15:59:59", "2024-01-15T25:00:00", "2024-01-15 23:59:99"],
    *["2024-01-15T15:59:59.999", "2024-01-15T15:59:59.999999999", "2024-01-15T15:59:59Z"],
    *["2024-01-15T15:59-05:30", "2024-01-15 15:59:59+0500", "2024-01-15T15:59+99:99"],
    *["2024-01", "25/01/2024", "15 Jan 2024", " 2024-01-15", "", "NA", "never"],
]
WORDS = [
    *["A-99999", "a-999", "A-999", "b 99 c", "b  99 C ", "é 999 x", "É 999 x", "ß99", "SS99"],
    *[
        "包裹999号今天",
        "one two three four 999",
        "x" * 60 + "9999",
        " ",
        "",
        "yes",
        "no",
        "a\n9999",
    ],
]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(arrow, "_BLOCK_ROWS", 256)


def random_cells(templates, rng):
    chosen = rng.choice(templates, rng.integers(1, 4))
    shares = rng.dirichlet(np.full(len(chosen), 0.4))
    digits = iter(rng.integers(60, size=64 * N_ROWS).tolist())
    return [
        "".join(str(next(digits) % (int(one) + 1)) if one in "59" else one for one in template)
        for template in rng.choice(chosen, N_ROWS, p=shares)
    ]


def outcome(function, column):
    try:
        result = function(column)
    except ValueError as error:
        # Which of two decimal marks is the stray one depends on how they are counted.
        return "two marks" if "as the decimal mark" in str(error) else str(error)
    return result.tobytes() if isinstance(result, np.ndarray) else result


@pytest.mark.parametrize(
    ("templates", "parse", "n_columns"),
    [(NUMBERS, as_numbers, 160), (DATES, as_dates, 80), (WORDS, number_style, 80)],
)
def test_bulk_and_cell_by_cell_parsing_agree(templates, parse, n_columns):
    rng = np.random.default_rng(0)
    for _ in range(n_columns):
        cells = [cell or rng.choice(["", None]) for cell in random_cells(templates, rng)]
        hints = ParseHints(rng.choice([".", ",", None]))
        chunks = pa.chunked_array([["skipped", *cells[:100]], [], cells[100:]], pa.string())[1:]
        bulk = Column("c", arrow.ArrowText(chunks), hints=hints)
        plain = Column("c", np.array(cells, object), hints=hints)
        assert outcome(infer_column_type, bulk) == outcome(infer_column_type, plain), cells[:20]
        in_bulk = outcome(parse, bulk)
        by_cell = outcome(parse, plain)
        if isinstance(by_cell, str) and any("," in (cell or "") for cell in cells):
            assert isinstance(in_bulk, str)
        else:
            assert in_bulk == by_cell, cells[:20]


@pytest.mark.parametrize(
    "make",
    [
        lambda cells: pa.chunked_array([cells]),
        pl.Series,
        lambda cells: pd.Series(cells, dtype="string"),
    ],
)
def test_a_long_series_is_parsed_without_making_objects(make):
    column = as_column(make([f"{row}.5" for row in range(N_ROWS)] + [None]), "c")
    assert infer_column_type(column).kind == "number"
    assert_array_equal(as_numbers(column), [*np.arange(N_ROWS) + 0.5, np.nan])
    assert not {"values", "cells"} & set(vars(column))
    assert column.values[-2:].tolist() == ["599.5", None]


@pytest.mark.parametrize(
    "rows", [[5, 2, 599], [2, 2, 400], [-1], [], slice(3, 9, 2), np.arange(N_ROWS) % 7 == 0]
)
def test_rows_of_arrow_text_are_taken_as_from_an_array(rows):
    cells = np.array(list(map(str, range(N_ROWS))), object)
    taken = as_column(pa.chunked_array([cells[:300], cells[300:]]), "c").take(rows)
    assert_array_equal(taken.values, cells[rows])
    assert_array_equal(taken.row_numbers, np.arange(N_ROWS)[rows])


def test_columns_inferred_on_threads_raise_in_their_order(monkeypatch):
    monkeypatch.setattr(kinds, "_MIN_THREADED_ROWS", 1)
    cells = pa.array([*(f"{row}.5" for row in range(N_ROWS)), "oops"])
    table = Table([Column(name, arrow.ArrowText(cells), hints=ParseHints()) for name in "abcd"])
    with pytest.raises(ValueError, match="'oops' in row 600 of the column 'a'"):
        kinds.infer_column_types(table, None)
    types = kinds.infer_column_types(table.take(slice(N_ROWS)), {"b": "ignore"})
    assert [one.kind for one in types.values()] == ["number", "ignore", "number", "number"]


def test_the_tables_do_not_import_the_bulk_parser():
    # scikit-learn imports pandas, and that pyarrow, where they are installed.
    code = "import sys, nearkin.tables.schema; sys.exit('nearkin.tables.arrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
