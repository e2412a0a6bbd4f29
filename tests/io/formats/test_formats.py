"""Compressed files, standard input, JSON, LIBSVM and workbooks."""

import bz2
import contextlib
import gzip
import io
import json
import re
import sqlite3
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from nearkin.io import source
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.reading import read_whole
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates

pytestmark = pytest.mark.usefixtures("flags_in_messages")

FRAME = pd.DataFrame({"x": [1.5, 2.5, 4.0], "kind": ["a", "é", "a"]})
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "json": FRAME.to_json,
    "parquet": FRAME.to_parquet,
    "xlsx": lambda path: FRAME.to_excel(path, index=False, engine="xlsxwriter"),
}


def records(path, expected=(), **options):
    return read_whole(path, Dialect(**options), expected).original.to_pylist()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_may_be_compressed_or_piped(tmp_path, monkeypatch, suffix):
    plain = tmp_path / f"data.{suffix}"
    WRITERS[suffix](plain)
    data = plain.read_bytes()
    packed = {
        f"data.{suffix}.gz": gzip.compress(data),
        f"data.{suffix}.bz2": bz2.compress(data),
        "data.zip": zipped({f"in/{plain.name}": data, "__MACOSX/._data": b"x"}),
    }
    for name, content in packed.items():
        (tmp_path / name).write_bytes(content)
        assert records(tmp_path / name) == records(plain)
    for content in data, gzip.compress(data), bz2.compress(data, 1):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert records(Path("-")) == records(plain)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(b"0" * 10**7), "expands to more than"),
        ("a.zip", zipped({"a.csv": b"0" * 10**7}), "expands to more than"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n")[:-9], "cannot be unpacked"),
        ("a.zip", zipped({"a.csv": b"1", "b.csv": b"2"}), "'a.csv', 'b.csv'"),
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "Line 2"),
        ("a.jsonl", b'{"a": 1}\n{"a": 1, "a": 2}\n', "'a' is repeated"),
        ("a.json", b'[{"a": 1}, 5]', "Row 2"),
        ("a.json", b'{"p": {"q": 1}}', "orient='records'"),
        ("a.arff", b"@relation r\n@attribute a {x}\n@data\nx\n5%\n", "line 5"),
        ("a.svm", b"1 1:2\n1 3:1 2:1\n1 1:2\n", "Line 2"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_for_its_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(source, "_MAX_EXPANDED_BYTES", 1 << 20)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        records(tmp_path / name)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "records", "index", "split", "table", "values"])
def test_each_orient_of_pandas(tmp_path, orient, indent):
    FRAME.to_json(tmp_path / "a.json", orient=orient, indent=indent)
    rows = [list(row.values())[-2:] for row in records(tmp_path / "a.json")]
    assert rows == FRAME.to_numpy().tolist()


@pytest.mark.parametrize(
    ("unit", "dates"),
    [
        *(
            (unit, ["2024-03-01 10:00", None, "1950-01-01 00:00"])
            for unit in ("s", "ms", "us", "ns")
        ),
        ("ms", ["1971-06-01 10:00"]),
        ("ms", ["1970-01-20"]),
        ("ms", ["9999-12-31", "1700-01-01"]),
    ],
)
def test_json_dates_in_unix_time(tmp_path, unit, dates):
    dates = np.array([one or "NaT" for one in dates], "datetime64[s]")
    counts = [None if np.isnat(one) else int(one.astype(f"M8[{unit}]").view(int)) for one in dates]
    (tmp_path / "a.json").write_text(json.dumps({"day": dict(enumerate(counts))}))
    column = read_whole(tmp_path / "a.json", Dialect()).table.column("day")
    np.testing.assert_array_equal(as_dates(column), dates)


@pytest.mark.parametrize("number", [45000, 202412311830])
def test_other_numbers_in_json_are_not_unix_time(tmp_path, number):
    (tmp_path / "a.jsonl").write_text(json.dumps({"day": number}))
    with pytest.raises(ValueError, match=f"Found '{number}'"):
        as_dates(read_whole(tmp_path / "a.jsonl", Dialect()).table.column("day"))


@pytest.mark.parametrize("levels", [[3, 1, 2], ["low", "mid", "high"]])
def test_a_json_schema_declares_categories(tmp_path, levels):
    cells = [levels[2], None, levels[0]]
    frame = pd.DataFrame({"grade": pd.Categorical(cells, levels, ordered=True)})
    frame.to_json(tmp_path / "a.json", orient="table")
    (grade,) = read_whole(tmp_path / "a.json", Dialect()).original["grade"].chunks
    assert (grade.to_pylist(), grade.dictionary.to_pylist()) == (cells, levels)
    assert grade.type.ordered


@pytest.mark.parametrize("others", [[], ["README.md", "LICENSE", "licence.txt"]])
def test_a_zipped_table_may_be_named_like_a_licence(tmp_path, others):
    members = {"licenses.csv": "a,b\n1,2\n", **dict.fromkeys(others, "Text")}
    (tmp_path / "a.zip").write_bytes(zipped(members))
    assert records(tmp_path / "a.zip") == [{"a": "1", "b": "2"}]


def write_database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        FRAME.to_sql("sizes", connection)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (FRAME.to_feather, "Feather"),
        (FRAME.to_pickle, "pickle"),
        (lambda path: FRAME.to_stata(path, version=118), "Stata"),
        (write_database, "SQLite"),
        (lambda path: path.write_text("#Two\n@problemName a\n@data\n1,2:1\n3,4:2\n"), r"\.ts"),
        (lambda path: path.write_text("@missing false\n@classLabel false\n@data\n1,2\n"), r"\.ts"),
        (lambda path: path.write_text("@relation a\n@frequency daily\n@data\nT:1,2\n"), r"\.tsf"),
    ],
)
def test_an_unsupported_format_is_refused_by_its_name(tmp_path, write, name):
    write(tmp_path / "data")
    with pytest.raises(ValueError, match=f"data is .*{name}.*not supported"):
        records(tmp_path / "data")


def test_json_arrays_of_numbers_are_lists(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"v": [1, 2], "t": ["é"]}\n{"v": [0.5, 3]}\n', "utf-8")
    assert records(tmp_path / "a.jsonl") == [
        {"v": [1, 2], "t": '["é"]'},
        {"v": [0.5, 3], "t": None},
    ]


def test_a_json_array_of_arrays_may_start_with_a_header(tmp_path):
    (tmp_path / "a.json").write_text('[["x", "y"], [1, 2], [3, 4]]')
    assert records(tmp_path / "a.json") == [{"x": 1, "y": 2}, {"x": 3, "y": 4}]


def test_libsvm_stays_sparse_and_keeps_its_first_index(tmp_path):
    path = tmp_path / "rows"
    path.write_text("# Three rows\n+1 1:0.5 3:2 \n-1\n-1 2:1 # Odd\n")
    chunk = read_whole(path, Dialect())
    assert chunk.matrix.toarray().tolist() == [[0.5, 0, 2], [0, 0, 0], [0, 1, 0]]
    assert chunk.original["label"].to_pylist() == ["+1", "-1", "-1"]
    path.write_text("1:7\n")
    from_zero = Dialect(remembered=FileFormat(first_index=0))
    assert read_whole(path, from_zero).matrix.toarray().tolist() == [[0, 7]]
    path.write_text("1 0:7\n")
    with pytest.raises(ValueError, match="counts its columns from 0"):
        read_whole(path, Dialect(remembered=chunk.file_format))


def test_merged_cells_are_filled_and_the_sheet_with_the_columns_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("Notes").write_column(0, 0, ["About", "y", "is the price"])
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "Prices")
        sheet.write_row(1, 0, ["region", "y"])
        sheet.merge_range("A3:A4", "North")
        sheet.write_column(2, 1, [1.234, 2])
    expected = [{"region": "North", "y": 1.234}, {"region": "North", "y": 2}]
    assert records(tmp_path / "a.xlsx", ["y"]) == expected
    with pytest.raises(ValueError, match="--sheet"):
        records(tmp_path / "a.xlsx")


def write_formula(path, value):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 2])
        sheet.write_column(0, 1, ["y", 5])
        sheet.write_formula("B3", "=A3*3", None, value)


def test_a_formula_is_read_only_if_it_has_a_value(tmp_path):
    path = tmp_path / "a.xlsx"
    write_formula(path, 6)
    assert records(path)[1] == {"x": 2, "y": 6}
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    path.write_bytes(zipped({k: re.sub(b"<v>6</v>", b"<v/>", v) for k, v in members.items()}))
    with pytest.raises(ValueError, match=r"B3 .* no stored value"):
        records(path)
    write_formula(path, 0)  # What XlsxWriter stores unless it is given the value.
    with pytest.raises(ValueError, match=r"B3 .* no stored value"):
        records(path)
    write_formula(path, "#DIV/0!")
    with pytest.raises(ValueError, match=r"B3 .* #DIV/0!"):
        records(path)


def test_merged_cells_of_an_ods_file_are_filled(tmp_path):
    def cell(text, span=""):
        return (
            f'<table:table-cell office:value-type="string" {span}><text:p>{text}</text:p>'
            "</table:table-cell>"
        )

    margin = '<table:table-cell table:number-columns-repeated="2"/>'
    rows = [
        cell("region") + cell("y"),
        cell("North", 'table:number-rows-spanned="2"') + cell(1),
        "<table:covered-table-cell/>" + cell(2),
    ]
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = (
        f'<office:document-content {spaces}><table:table table:name="a">'
        f'<table:table-row table:number-rows-repeated="2">{margin}</table:table-row>'
        + "".join(f"<table:table-row>{margin}{row}</table:table-row>" for row in rows)
        + "</table:table></office:document-content>"
    )
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest/>",
        "content.xml": content,
    }
    (tmp_path / "a.ods").write_bytes(zipped(members))
    assert records(tmp_path / "a.ods") == [{"region": "North", "y": y} for y in "12"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "xlsx"])
def test_text_cells_of_any_format_follow_the_files_mark_or_the_remembered_one(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"

    def first_area(remembered, **columns):
        frame = pd.DataFrame(columns)
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        elif suffix == "xlsx":
            frame.to_excel(path, index=False, engine="xlsxwriter")
        else:
            frame.to_parquet(path)
        dialect = Dialect(remembered=FileFormat(decimal=remembered))
        return as_numbers(read_whole(path, dialect).table.column("area"))[0]

    assert first_area(None, area=["8.500"], rate=[1.25]) == 8.5
    assert first_area(",", area=["8.500"], rate=[1.25]) == 8500
    assert first_area(None, area=["8.500"], rate=["1,25"]) == 8500
    assert first_area(",", area=["8.500"], rate=["1.25"]) == 8.5
    if suffix != "parquet":
        assert first_area(",", area=[1.125, "n/a"]) == 1.125


def test_named_rows_of_split_json_keep_their_names(tmp_path):
    FRAME.set_axis(["p", "q", "r"]).to_json(tmp_path / "a.json", orient="split")
    assert records(tmp_path / "a.json")[0] == {"index": "p", "x": 1.5, "kind": "a"}


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_long_keys_of_json_rows_are_kept_and_row_numbers_are_not(tmp_path, orient):
    for keys, expected in ([7, 2, 9], None), ([10**12, 10**12 + 1, 10**12 + 2], "1000000000000"):
        FRAME.set_axis(keys).to_json(tmp_path / "a.json", orient=orient)
        assert records(tmp_path / "a.json")[0].get("index") == expected
