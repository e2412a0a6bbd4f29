"""Fuzz the readers of table files, and the parsers of cells.

Run as ``python tests/support/parser_fuzzing.py SECONDS [SEED]``.

A valid file must give the values that were written. A changed one must give a table, or an error of
ours that names the file or a column. A column must be parsed alike cell by cell and in bulk.
"""

import io
import json
import logging
import re
import traceback
import warnings
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from fuzz_runner import pick, run_from_command_line
from random_files import CELLS, COMPRESSORS, WRITERS, libsvm, random_cells, random_table, zipped

import nearkin
from nearkin.io import text as text_module
from nearkin.io.detect import layout
from nearkin.io.dialect import Dialect
from nearkin.io.formats import delimited
from nearkin.io.reading import read_whole
from nearkin.tables.cells import as_numbers
from nearkin.tables.conversion import as_column
from nearkin.tables.dates import as_dates
from nearkin.tables.kinds import infer_column_type
from nearkin.tables.vectors import as_vectors

_PARSERS = {"number": as_numbers, "date": as_dates, "vector": as_vectors}
_CHARACTERS = "\"'\\,;|\t\n\r #%?:=-+.()[]{}<>/0e\0\x0c\x85\xa0\u2028\ufeff\u0663\xb2\u2212\u0130"
_WORDS = r'nan inf null true 1e999 -1 \ud800 \u0000 \9 qid: @data Total sep= 24:00 +24:00 "" [] {}'
_TOKENS = [*_CHARACTERS, *_WORDS.split(), "\n\n", "[[", "9" * 400, "0000-00-00", "9999-12-31"]
_NUMBERS = ["0", "-1", "", "1.5", "16384", "1048576", "2147483648", "9" * 20, "9" * 5000]
_JSON_VALUES = [
    None,
    True,
    2**70,
    10**400,
    0.5,
    "",
    "x",
    [],
    {},
    [[]],
    [None],
    [0.5, 2**70],
    {"": 1},
]
_BULK_ROWS = 500


def _changed(data, rng):
    """Make a few random edits to bytes."""
    for _ in range(pick([1, 1, 2, 4], rng)):
        start = int(rng.integers(len(data) + 1))
        stop = start + pick([0, 1, 1, 3, 8, 40], rng)
        part = data[start:stop]
        token = pick(_TOKENS, rng).encode()
        choice = rng.random()
        if choice < 0.15 and (numbers := list(re.finditer(rb"[0-9]+", data))):
            start, stop = pick(numbers, rng).span()
            part = pick(_NUMBERS, rng).encode()
        elif choice < 0.3:  # Repeats show where time or memory grows faster than the file.
            part = (part or token)[:10] * pick([2, 30, 600, 5000], rng)
        elif choice < 0.33:  # A long list, such as of pairs or of levels, and then a stray token.
            part = data[start : start + 12] * 12 + token
        elif choice < 0.37:
            part, stop = b"", len(data)
        elif choice < 0.45:
            part = rng.bytes(len(part))
        else:
            part = pick([token, token, b"", data[rng.integers(len(data) + 1) :][:30]], rng)
        data = data[:start] + part + data[stop:]
    return data


def _changed_json(node, rng):
    """Replace a value, so that the text stays JSON."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.2:
        return pick(_JSON_VALUES, rng)
    key = pick(list(node) if isinstance(node, dict) else range(len(node)), rng)
    node[key] = _changed_json(node[key], rng)
    return node


def _changed_file(data, suffix, rng):
    """Change a file, mostly in a way that its outer layer does not notice."""
    if suffix in ("xlsx", "ods") and rng.random() < 0.85:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        names = [name for name in members if re.search("sheet1|content|workbook|shared", name)]
        name = pick(names + [name for name in names if "sheet1" in name] * 4, rng)
        return zipped(members | {name: _changed(members[name], rng)})
    if suffix == "json" and rng.random() < 0.6:
        return json.dumps(_changed_json(json.loads(data), rng)).encode()
    if suffix in ("parquet", "npy") and rng.random() < 0.7:
        at = rng.integers(len(data) if suffix == "parquet" else 200)
        return data[:at] + rng.bytes(1) + data[at + 1 :]
    return _changed(data, rng)


def _parsed(column):
    parse = _PARSERS.get(infer_column_type(column).kind)
    return parse and parse(column)


def _assert_values(found, values):
    assert found is not None
    if found.dtype.kind == "M":
        assert found.tolist() == values
    else:
        np.testing.assert_allclose(found, values, rtol=1e-12)


def _require_clear(error, subject, names=()):
    """Raise unless the command line shows an error as a message of ours that names the subject."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(frame.filename).is_relative_to(Path(nearkin.__file__).parent)
    message = str(error)
    for name in sorted(names, key=len)[-1:]:  # A remedy needs a column's name whole.
        message = message.replace(repr(name)[1:-1], "") if len(name) > 100 else message
    is_named = subject in message or "the column" in message
    if not (is_ours and frame.line.startswith("raise") and is_named and len(message) < 1000):
        raise error


def _compare_with_plain_parser(path, rng):
    """Read a file as a long one is, by Arrow in blocks, and again with the ``csv`` module alone."""

    def cells():
        try:
            chunk = read_whole(path, Dialect())
        except ValueError as error:
            _require_clear(error, str(path))
            return None
        return chunk.original.to_pydict(), chunk.table.columns[0].row_numbers.tolist()

    with patch.object(layout, "_HEAD_RECORDS", 4):
        with patch.object(text_module, "_BLOCK_BYTES", pick([50, 200, 10**6], rng)):
            in_bulk = cells()
        with (
            patch.object(delimited._DelimitedParser, "_parse_in_bulk", return_value=None),
            patch.object(delimited._AlignedParser, "_parse_in_bulk", return_value=None),
        ):
            assert in_bulk == cells()


def _try_cells(rng):
    kind = pick(list(CELLS), rng)
    values, cells = random_cells(kind, 5, rng)
    is_valid = rng.random() < 0.1
    if not is_valid and rng.random() < 0.4:
        cells[1] = _changed(cells[1].encode(), rng).decode(errors="replace")[:5000]
    elif not is_valid:  # Another digit or mark often leaves a cell that can be parsed.
        at = rng.integers(len(cells[1]))
        cells[1] = cells[1][:at] + pick(["", *"0123456789.,:-+ e%"], rng) + cells[1][at + 1 :]
    results = []
    for n_copies in 1, _BULK_ROWS // len(cells):
        column = as_column(pa.chunked_array([cells * n_copies]), "a")
        try:
            results.append(_PARSERS.get(kind, as_numbers)(column)[: len(cells)])
        except ValueError as error:
            _require_clear(error, "'a'")
            results.append(None)
    np.testing.assert_array_equal(*results, err_msg=repr(cells))
    if is_valid:
        _assert_values(results[0], values)
        return "valid cells"
    return "cells refused" if results[0] is None else "cells read"


class ParserFuzzer:
    """Makes and tries one input for each seed. Successive seeds go through the formats."""

    formats = (*WRITERS, "svm", "csv", "txt", "json", "cells", "cells", "cells")

    def __init__(self, folder):
        self._folder = Path(folder)

    def describe(self, seed):
        return self.formats[seed % len(self.formats)]

    def _write(self, data, suffix, is_valid, rng):
        if not is_valid:
            data = _changed_file(data, suffix, rng)
        name = pick([f"data.{suffix}", "data"], rng)  # Without a suffix, the content must tell.
        if rng.random() < 0.15:
            compression = pick(list(COMPRESSORS), rng)
            name, data = f"{name}.{compression}", COMPRESSORS[compression](data)
            if not is_valid and rng.random() < 0.5:
                data = _changed(data, rng)
        (self._folder / name).write_bytes(data)
        return self._folder / name

    def _try_file(self, suffix, rng):
        is_valid = rng.random() < 0.3
        cells, values = random_table(rng)
        data, matrix = libsvm(rng) if suffix == "svm" else (WRITERS[suffix](cells, rng), None)
        path = self._write(data, suffix, is_valid, rng)
        if suffix in ("csv", "txt"):
            _compare_with_plain_parser(path, rng)
        names = []
        try:
            chunk = read_whole(path, Dialect(), pick([[], ["size"]], rng))
            names = chunk.original.column_names
            parsed = {column.name: _parsed(column) for column in chunk.table.columns}
        except (ValueError, TypeError) as error:
            if is_valid:
                raise
            _require_clear(error, str(path), names)
            return "file refused"
        if not is_valid:
            return "file read"
        if matrix is not None:
            np.testing.assert_array_equal(chunk.matrix.toarray(), matrix)
            return "valid file"
        assert [name for name in parsed if name != "row"] == list(cells), list(parsed)
        assert chunk.original["town"].to_pylist() == cells["town"], cells["town"]
        for name, expected in values.items():
            _assert_values(parsed[name], expected)
        return "valid file"

    def __call__(self, seed):
        rng = np.random.default_rng(seed)
        suffix = self.describe(seed)
        with warnings.catch_warnings(action="error"):
            return _try_cells(rng) if suffix == "cells" else self._try_file(suffix, rng)


if __name__ == "__main__":
    logging.disable()
    run_from_command_line(ParserFuzzer, max_seconds=3)
