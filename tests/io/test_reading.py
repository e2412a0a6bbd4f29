"""A file as people save it reads as the clean file does, or the message names the cause."""

import csv
import io

import numpy as np
import pytest
import xlsxwriter
from sample_tables import customers

from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates
from nearkin.tables.schema import Schema

pytestmark = pytest.mark.usefixtures("flags_in_messages")

FRAME = customers(60)[0]
NAMES = list(FRAME)


def as_text(delimiter=",", header=NAMES, **formats):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(header)
    formats = {"joined": lambda day: f"{day:%Y-%m-%d}", "missing": "", **formats}
    for row in FRAME.to_dict("records"):
        writer.writerow(
            [
                formats.get(name, str)(value) if value == value else formats["missing"]
                for name, value in row.items()
            ]
        )
    return text.getvalue()


def commas(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


CLEAN = as_text()
TEXTS = {
    "semicolons": as_text(";", income=commas, noise=commas, rate=commas),
    "tabs": as_text("\t"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "title": "Customers, 2024\nExported on Monday\n\n" + CLEAN,
    "padded title": "Customers;;;;;;;;\n;;;;;;;;\n" + as_text(";"),
    "empty rows and columns": "".join(f",{line},,\n,,,\n" for line in CLEAN.splitlines()),
    "padded": as_text(
        header=[f" {name} " for name in NAMES], region=" {} ".format, income=" {} ".format
    ),
    "cased": as_text(
        region=lambda name: name.upper(), member=lambda is_one: "YES" if is_one else "no"
    ),
    **{f"missing {marker}": as_text(missing=marker) for marker in ("NA", "N/A", "?")},
    "formatted": as_text(
        income="{:,}".format,
        rate="{:.0%}".format,
        noise=lambda x: f"${x:,}" if x > 0 else f"(${-x:,})",
    ),
    **{
        form: as_text(joined=f"{{:{form}}}".format)
        for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d")
    },
}


def write_workbook(path):
    with xlsxwriter.Workbook(path, {"default_date_format": "d mmm yyyy"}) as book:
        sheet = book.add_worksheet()
        book.add_worksheet()
        sheet.write(0, 0, "Customers")
        sheet.write_row(2, 1, NAMES)
        for position, row in enumerate(FRAME.to_dict("records")):
            sheet.write_row(
                3 + position, 1, [value if value == value else None for value in row.values()]
            )


WRITERS = {
    **{
        f"{name.replace('/', '-')}.csv": lambda path, text=text: path.write_bytes(text.encode())
        for name, text in TEXTS.items()
    },
    **{
        f"{name}.csv": lambda path, name=name: path.write_bytes(CLEAN.encode(name))
        for name in ("utf-8-sig", "utf-16")
    },
    "book.xlsx": write_workbook,
    "table.parquet": FRAME.to_parquet,
    "lines.jsonl": lambda path: FRAME.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


def read(tmp_path, text, expected=(), **dialect):
    (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_whole(tmp_path / "data.csv", Dialect(**dialect), expected).table


@pytest.mark.parametrize("name", WRITERS)
def test_a_saved_file_reads_as_the_frame(tmp_path, name):
    WRITERS[name](tmp_path / name)
    table, clean = read_whole(tmp_path / name, Dialect()).table, read(tmp_path, CLEAN)
    schema, expected = Schema.of(table), Schema.of(clean)
    assert schema.column_types == expected.column_types
    assert expected.encodings["branch"].levels == schema.encodings["branch"].levels
    assert {"007", "07"} < set(schema.encodings["branch"].levels)
    assert {"na", "zürich"} < set(schema.encodings["region"].levels)
    np.testing.assert_array_equal(schema.encode(table).hashes(), expected.encode(clean).hashes())
    np.testing.assert_array_equal(as_numbers(table.column("income")), FRAME["income"])
    np.testing.assert_array_equal(as_dates(table.column("joined")), FRAME["joined"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace(str(FRAME["noise"][40]), "twelve"),
            "'twelve' in row 42 of the column 'noise'",
        ),
        (CLEAN.replace(f"{FRAME['joined'][3]:%Y-%m-%d}", "2021-02-30"), "'2021-02-30' in row 5"),
        ("a,b\n1,01/02/2024\n2,03/04/2024\n", "day or the month"),
        ("a,b\n1,13/02/2024\n2,02/14/2024\n", "one order"),
        ("a;b\n1;1,234\n2;5,678\n", "decimals or thousands"),
        ("a;b\n1;1.409\n2;792\n", "decimals or thousands"),
        ("a,b\n1,24-03-15\n2,23-12-01\n", "end with the year"),
        ("a,b\n1,1 Jan 2024 10:00 EST\n2,2 Jan 2024\n", "EST"),
        ("a,b\n" + "1,2\n3,4\n" * 60 + "1,five\n" * 2, "'five' in row 122"),
        ("a;b\n1;1,25\n2;1.25\n3;2.5\n", "decimal mark"),
        ("a,b\n1,12%\n2,15\n", "among percentages"),
        ("a,b\n1,2\n3,inf\n", "infinity"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "Row 4 .* '7'"),
        ('a,b\n1,2\n3,"4\n5,6\n', "Row 3 .* quote"),
        ("a,b,a\n1,2,3\n", "two columns named 'a'"),
        ("\n\n", "empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Schema.of(read(tmp_path, text, ["a"]))


def test_the_rest_of_a_file_or_an_option_settles_an_ambiguous_cell(tmp_path):
    assert list(as_numbers(read(tmp_path, "a;b\n0,5;1.234\n2;999\n").column("b"))) == [1234, 999]
    assert list(as_numbers(read(tmp_path, "a;b\n1;1,234\n2;5\n", decimal=",").column("b"))) == [
        1.234,
        5,
    ]
    dates = read(tmp_path, "a,b\n1,01/02/2024\n", day_first=True).column("b")
    assert as_dates(dates)[0] == np.datetime64("2024-02-01")


def test_an_accent_far_into_a_file_sets_its_encoding(tmp_path):
    cell = "café"
    text = "a,b\n" + "1,plain\n" * 30_000 + f"2,{cell}\n"
    assert read(tmp_path, text.encode("cp1252")).column("b").values[-1] == cell


@pytest.mark.parametrize("cell", ["£123", "€5", "20°", "½ ± µ", "Zürich"])
def test_a_few_symbols_are_read_in_utf8_and_any_other_encoding_is_named(tmp_path, caplog, cell):
    text = "a,b\n" + f"{cell},1\n" * 100
    assert read(tmp_path, text).column("a").values[0] == cell
    assert not caplog.text
    (tmp_path / "data.csv").write_bytes(text.encode("cp1252"))
    chunk = read_whole(tmp_path / "data.csv", Dialect())
    assert f"as {chunk.file_format.encoding}; if that is wrong, pass --encoding" in caplog.text


def test_invalid_bytes_among_rows_that_are_parsed_in_bulk_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not all text in utf-8"):
        read(tmp_path, b"a,b\n" + b"1,x\n" * 30_000 + b"2,\xa3\n", encoding="utf-8")


def test_an_option_settles_the_encoding(tmp_path):
    assert read(tmp_path, b"a,b\n\xa3123,1\n", encoding="cp1252").column("a").values[0] == "£123"


def test_odd_shapes(tmp_path):
    assert read(tmp_path, "tags,y\n1;2;3,0\n4;5;6,1\n", ["y"]).column("tags").values[1] == "4;5;6"
    assert read(tmp_path, 'x\n1\n""\n\nx\n3\n').column("x").values.tolist() == ["1", "", "3"]
    assert read(tmp_path, "1,NA\n2,3\n").shape == (2, 2)
