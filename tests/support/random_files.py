"""Random tables, the spellings of their cells, and a plain writer for each file format."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from functools import partial
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
import xlsxwriter
from fuzz_runner import pick

_WORDS = ["Ayr", "Bath", "Cork", "two words", "a,b", "x;y", "it's", 'say "no"', "50% off", "{z}"]
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_EPOCH = datetime.datetime(1970, 1, 1)


def _number(rng):
    return int(rng.integers(-(10**7), 10**7)) // 10 ** int(rng.integers(6)) / 100


def _moment(rng):
    return _EPOCH + datetime.timedelta(seconds=int(rng.integers(3 * 10**9)))


def _clock(seconds):
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _in_zone(moment):
    return f"{moment - datetime.timedelta(hours=3, minutes=30):%Y-%m-%dT%H:%M:%S}-03:30"


# For each kind of cell: how to draw a value, and the ways in which a column may spell it.
CELLS = {
    "number": (
        _number,
        [
            repr,
            "{:.9e}".format,
            "${:,.2f}".format,
            lambda value: f"{value:,.2f} €".translate(_SWAPPED_MARKS),
            lambda value: f"{value:,.2f}".replace(",", " ").replace("-", "\u2212"),
            lambda value: f"({-value:,.2f})" if value < 0 else f"{value:,.2f}",
            "{:.0%}".format,
        ],
    ),
    "duration": (lambda rng: int(rng.integers(99 * 3600)), [_clock]),
    "lap": (
        lambda rng: int(rng.integers(4 * 3600)) / 4,
        [lambda seconds: f"{seconds // 60:.0f}:{seconds % 60:05.2f}"],
    ),
    "date": (
        _moment,
        [
            str,
            _in_zone,
            "{:%d.%m.%Y %H:%M:%S}".format,
            "{:%a, %d %b %Y %H:%M:%S} UTC".format,
            "{:%B %d, %Y %I:%M:%S %p}".format,
        ],
    ),
    "vector": (
        lambda rng: [_number(rng) for _ in range(3)],
        [
            str,
            lambda values: str(tuple(values)),
            lambda values: f"array({values}, dtype=float32)",
            lambda values: str(list(np.array(values))),
            lambda values: " ".join(map(str, values)),
        ],
    ),
}


def random_cells(kind, n_rows, rng):
    """Give a column's values, and its cells in one spelling."""
    draw, spellings = CELLS[kind]
    values = [draw(rng) for _ in range(n_rows)]
    return values, list(map(pick(spellings, rng), values))


def random_table(rng):
    """Give the cells of each column, and the values of those that are not words."""
    n_rows = int(rng.integers(6, 14))
    values = {"size": [_number(rng) for _ in range(n_rows)]}
    cells = {**values, "town": [pick(_WORDS, rng) for _ in range(n_rows)]}
    for kind in CELLS:
        if rng.random() < 0.3:
            values[kind], cells[kind] = random_cells(kind, n_rows, rng)
    return cells, values


def _rows(table):
    return [list(table), *map(list, zip(*table.values(), strict=True))]


def _delimited(table, rng):
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=pick(",;\t|", rng),
        lineterminator=pick(["\n", "\r\n", "\r"], rng),
        quoting=pick([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC], rng),
    ).writerows([*pick([[], [], [["Sales"], []], [["# Made by hand"]]], rng), *_rows(table)])
    return text.getvalue().encode(pick(["utf-8", "utf-8", "utf-8-sig", "utf-16"], rng))


def _aligned(table, rng):
    def cell(value):
        text = str(value)
        return text if text.isalpha() or value != text else '"' + text.replace('"', '""') + '"'

    pad = pick([str.ljust, str.rjust], rng)
    lines = (" ".join(pad(cell(value), 14) for value in row) for row in _rows(table))
    return "\n".join(lines).encode()


def _arff(table, rng):
    def cell(value):
        return "'" + value.replace("'", "\\'") + "'" if isinstance(value, str) else str(value)

    types = {"size": "numeric", "town": "{" + ",".join(map(cell, _WORDS)) + "}"}
    lines = ["% Made by hand", "@relation sales"]
    lines += [f"@attribute {name} {types.get(name, 'string')}" for name in table]
    lines.append("@data")
    for row in _rows(table)[1:]:
        pairs = ", ".join(f"{at} {cell(value)}" for at, value in enumerate(row))
        lines.append(pick([",".join(map(cell, row)), f"{{{pairs}}}"], rng))
    return "\n".join(lines).encode()


def _json(table, rng):
    header, *rows = _rows(table)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    layouts = [
        records,
        table,
        [header, *rows],
        {"columns": header, "data": rows},
        {"columns": header, "data": records},
        {"count": len(rows), "data": records},
        dict(enumerate(records)),
        {name: dict(enumerate(cells)) for name, cells in table.items()},
    ]
    return json.dumps(pick(layouts, rng), indent=pick([None, 0, 2], rng)).encode()


def _json_lines(table, rng):
    header, *rows = _rows(table)
    return "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows).encode()


def _merged_runs(cells):
    """Map the first row of each run of equal cells to its length."""
    starts = [at for at, cell in enumerate(cells) if not at or cell != cells[at - 1]]
    return dict(zip(starts, np.diff([*starts, len(cells)]).tolist(), strict=True))


def _xlsx(table, rng):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        book.set_properties({"created": _EPOCH})
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "Sales")
        for at, row in enumerate(_rows(table), 1):
            sheet.write_row(at, 0, row)
        sheet.write_formula("A3", "=1+1", None, table["size"][0])
        for at, length in _merged_runs(table["town"]).items():
            if length > 1:
                sheet.merge_range(at + 2, 1, at + length + 1, 1, table["town"][at])
    return content.getvalue()


def _ods(table, rng):
    def cell(value, height=1):
        if not isinstance(value, str):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return (
            f'<table:table-cell office:value-type="string" table:number-rows-spanned="{height}">'
            f"<text:p>{escape(value)}</text:p></table:table-cell>"
        )

    rows = [list(map(cell, row)) for row in _rows(table)]
    runs = _merged_runs(table["town"])
    for at, town in enumerate(table["town"]):
        rows[at + 1][1] = cell(town, runs[at]) if at in runs else "<table:covered-table-cell/>"
    margin = '<table:table-cell table:number-columns-repeated="2"/>'
    start = '<table:table-row table:number-rows-repeated="1">'
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = "".join(f"{start}{margin}{''.join(row)}</table:table-row>" for row in rows)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f'<office:document-content {spaces}><table:table table:name="a">'
            f"{body}</table:table></office:document-content>",
        }
    )


def _npy(table, rng):
    content = io.BytesIO()
    np.save(content, np.rec.fromarrays(list(table.values()), names=list(table)))
    return content.getvalue()


def _parquet(table, rng):
    frame = pd.DataFrame(table).rename_axis("row")
    return frame.to_parquet(compression=pick([None, "snappy"], rng))


def libsvm(rng):
    """Give the bytes of a LIBSVM file, and its matrix."""
    matrix = rng.integers(1, 200, (8, 9)) * (rng.random((8, 9)) < 0.5) / pick([1, 8], rng)
    matrix[0] = 11
    first = pick([0, 1], rng)
    lines = (
        pick(["+1", "-1", "2.5"], rng)
        + "".join(f" {at + first}:{value:g}" for at, value in enumerate(row) if value)
        + pick(["", " ", " # Odd"], rng)
        for row in matrix
    )
    return pick(["\n", "\r\n"], rng).join(lines).encode(), matrix


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


# Each takes a table's cells and a generator, and gives the file's bytes.
WRITERS = {
    "csv": _delimited,
    "txt": _aligned,
    "arff": _arff,
    "json": _json,
    "jsonl": _json_lines,
    "xlsx": _xlsx,
    "ods": _ods,
    "npy": _npy,
    "parquet": _parquet,
}
COMPRESSORS = {
    "gz": partial(gzip.compress, mtime=0),
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "zip": lambda data: zipped({"data": data}),
}
