"""Cells come out of every format unchanged, or are an error that names them."""

import csv
import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from python_calamine import CalamineWorkbook

from nearkin.io.writing import write_file

TEXTS = [
    *["1.10", "5.0", "007", "-0", "1e5", "123456789012345678", "0.1234567890123456789"],
    *["1900-01-01", "2024-02-30", "a\x01b\x1b", 'a,"b"\tc\r\nd', " x ", "_x0041_", "<r>a&b</r>"],
]
NANOSECONDS = 1_700_000_000_123_456_789
# Each is a column of one cell, its text, and its JSON.
TYPED = [
    (pa.array([2**63 - 1]), "9223372036854775807", "9223372036854775807"),
    (pa.array([0.1 + 0.2]), "0.30000000000000004", "0.30000000000000004"),
    (pa.array([0.1], pa.float32()), "0.1", "0.1"),
    (pa.array([Decimal("1E-10")]), "0.0000000001", "0.0000000001"),
    (pa.array([Decimal("12345678901234567.80")]), "12345678901234567.80", "12345678901234567.80"),
    (pa.array([NANOSECONDS], pa.timestamp("ns")), "2023-11-14 22:13:20.123456789", None),
    (pa.array([datetime.datetime(9999, 12, 31)]), "9999-12-31 00:00:00", None),
    (pa.array([0], pa.timestamp("ms", "Asia/Kolkata")), "1970-01-01 05:30:00+05:30", None),
    (pa.array([0], pa.timestamp("ms", "UTC")), "1970-01-01 00:00:00+00:00", None),
    (
        pa.array([-(4 * 10**12)], pa.timestamp("ms", "Europe/Paris")),
        "1843-03-31 16:53:20+00:00",
        None,
    ),
    (pa.array([1], pa.time64("ns")), "00:00:00.000000001", None),
    (pa.array([NANOSECONDS], pa.duration("ns")), "1700000000.123456789", "1700000000.123456789"),
    (pa.array([[1.5, None]]), "[1.5, null]", "[1.5, null]"),
    (
        pa.array([{"a": [datetime.date(2024, 1, 5)]}]),
        '{"a": ["2024-01-05"]}',
        '{"a": ["2024-01-05"]}',
    ),
    (
        pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        '[{"key": "k", "value": 1}]',
        '[{"key": "k", "value": 1}]',
    ),
    (pa.array(["é".encode()]), "é", None),
    (pa.array(["a"]).dictionary_encode(), "a", None),
]


def written(cells, path):
    """Write a column and read it back."""
    write_file([pa.table({"c": cells, "row": range(len(cells))})], path)
    if path.suffix == ".xlsx":
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        return [row[0] for row in sheet.to_python()[1:]]
    if path.suffix == ".parquet":
        return parquet.read_table(path)["c"].to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line)["c"] for line in file]
        return [
            row["c"]
            for row in csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")
        ]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet", "jsonl"])
def test_text_is_unchanged(suffix, tmp_path):
    assert written(TEXTS, tmp_path / f"out.{suffix}") == TEXTS


@pytest.mark.parametrize(("cells", "text", "as_json"), TYPED)
def test_typed_cells_keep_every_digit(cells, text, as_json, tmp_path):
    assert written(cells, tmp_path / "out.csv") == [text]
    write_file([pa.table({"c": cells})], tmp_path / "out.jsonl")
    expected = as_json or f'"{text}"'
    assert (tmp_path / "out.jsonl").read_text("utf-8") == f'{{"c": {expected}}}\n'


def test_a_sheet_has_numbers_and_dates_where_they_are_exact(tmp_path):
    path = tmp_path / "out.xlsx"
    cells = ["-4.5", "12", "2024-01-05", "9999-12-31 23:59:59", "=1+1"]
    dates = [datetime.date(2024, 1, 5), datetime.datetime(9999, 12, 31, 23, 59, 59)]
    assert written(cells, path) == [-4.5, 12, *dates, "=1+1"]
    assert written([0.1 + 0.2, 1e300, float("inf")], path) == [0.1 + 0.2, 1e300, "inf"]
    assert written([12, 10**17 + 1], path) == [12, "100000000000000001"]
    assert written([Decimal("1.10"), Decimal("12345678901234567.80")], path) == [
        1.1,
        "12345678901234567.80",
    ]


@pytest.mark.parametrize(
    ("cells", "suffix", "row"),
    [
        (["a", "\U0001f600" * 20_000], "xlsx", 3),
        ([b"a", b"\xff"], "csv", 3),
        ([b"a", b"\xff"], "xlsx", 3),
        ([b"a", b"\xff"], "jsonl", 2),
        ([1.0, float("inf")], "jsonl", 2),
    ],
)
def test_a_cell_that_a_format_cannot_hold_is_an_error(cells, suffix, row, tmp_path):
    with pytest.raises(ValueError, match=f"Row {row} of the column 'c'"):
        written(cells, tmp_path / f"out.{suffix}")
    assert not list(tmp_path.iterdir())


def test_nulls_differ_from_empty_text(tmp_path):
    assert written(["", None], tmp_path / "out.jsonl") == ["", None]
    written(["", None], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == b'c,row\r\n"",0\r\n,1\r\n'


def test_formulas_are_guarded_after_any_space(tmp_path):
    formulas = ["=1", "\t=1", "\u00a0@a", "\x1c+a", "-1+2"]
    cells = written([*formulas, "-1e-5", "--"], tmp_path / "out.csv")
    assert cells == ["'" + cell for cell in formulas] + ["-1e-5", "--"]


def test_floats_and_booleans_are_spelled_as_python_spells_them(tmp_path):
    rng = np.random.default_rng(0)
    powers = 10.0 ** np.arange(-8, 20)
    drawn = (rng.normal(size=(200, 1)) * powers).ravel()
    edges = [0.0, -0.0, 5e-324, 1.7e308, np.inf, -np.inf, np.nan]
    parts = [drawn, drawn.round(), drawn.round(3), powers, np.nextafter(powers, 0), edges]
    floats = [*np.concatenate(parts).tolist(), None]
    flags = [[True, False, None][at % 3] for at in range(len(floats))]
    table = pa.table({"float": pa.chunked_array([floats[:9], floats[9:]]), "flag": flags})
    write_file([table[:0], table[:5], table[5:]], tmp_path / "out.csv")
    expected = [
        f"{'' if one is None or one != one else repr(one).removesuffix('.0')},"
        f"{'' if flag is None else flag}"
        for one, flag in zip(floats, flags, strict=True)
    ]
    assert (tmp_path / "out.csv").read_text().splitlines() == ["float,flag", *expected]


def test_an_unbounded_interval_of_one_of_several_targets_is_null_in_json(tmp_path):
    write_file([pa.table({"lower_0": [-np.inf], "upper_1": [np.inf]})], tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"lower_0": None, "upper_1": None}
