"""Files that are damaged, or that would take time or memory out of proportion to their size."""

import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from fuzz_runner import count_outcomes
from parser_fuzzing import ParserFuzzer
from random_files import WRITERS, zipped

from nearkin.io import batches
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.tables.cells import as_numbers

TABLE = {"size": [1.5, 2.5, 3.5], "town": ["Ayr", "Ayr", "Bath"]}
LEVELS = ",".join(f"v{n}" for n in range(60))
NAMES = ",".join(f"c{n}" for n in range(3000))
PARQUET = pd.DataFrame(TABLE).to_parquet(compression=None, write_statistics=False)


@pytest.fixture
def read(tmp_path):
    def read(suffix, content):
        path = tmp_path / f"a.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_whole(path, Dialect())

    return read


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def workbook(suffix, old, new):
    with zipfile.ZipFile(io.BytesIO(WRITERS[suffix](TABLE, None))) as archive:
        return zipped({name: archive.read(name).replace(old, new) for name in archive.namelist()})


def with_far_cell():
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        book.add_worksheet().write("ZZ1000000", 1)
    return content.getvalue()


def arff(declaration, rows):
    return f"@relation r\n@attribute {declaration}\n@data\n{rows}\n"


def test_random_files_give_their_values_and_changed_ones_a_table_or_a_clear_error(tmp_path):
    outcomes = count_outcomes(ParserFuzzer(tmp_path), range(192))
    assert len(outcomes) == 6
    assert outcomes["valid file"] > 25


BAD_FILES = [
    ("npy", npy(np.eye(2)).replace(b"}", b"("), "cannot be read as a whole .npy"),
    ("npy", npy(np.float64(1)), r"shape \(\)"),
    ("npy", npy(np.ones((2, 2, 2))), r"shape \(2, 2, 2\)"),
    ("npy", npy(np.ones((0, 10**9))), "1,000,000,000 columns"),
    ("parquet", PARQUET[:20] + bytes(60) + PARQUET[80:], "cannot be read as a Parquet file"),
    ("parquet", PARQUET.replace(b"Bath", b"Ba\xffh"), "Parquet file: .*UTF8"),
    ("xlsx", workbook("xlsx", b"</worksheet>", b"</work>"), "cannot be read as a workbook"),
    ("xlsx", with_far_cell(), "1,000,000 rows by 702 columns"),
    (
        "xlsx",
        workbook("xlsx", b'<mergeCell ref="B3:B4"/>', b'<mergeCell ref="B3:B4"/>' * 9),
        "overlap",
    ),
    ("ods", workbook("ods", b"xmlns:text", b"xmlns:t"), "cannot be read as a workbook"),
    ("arff", arff(f"a {{{LEVELS}", "v1"), "at line 2: .* type"),
    ("arff", arff(f"a {{{LEVELS},two words}}", "two words"), "at line 4: it has 2 values"),
    ("arff", arff("", "1"), "at line 2"),
    ("arff", arff("a string", r"'\q'"), "at line 4"),
    ("arff", arff("a {x}", "y" * 5000), "line 4"),
    ("csv", NAMES + "\n" + "1,2\n" * 9000, "3,000 columns"),
    ("csv", "a,b\n" + "1,2\n" * 20_000 + "1" + "," * 20_000 + "x" * 5000, "Row 20002 .* 'xxx"),
    ("jsonl", "".join(f'{{"k{n}": 1}}\n' for n in range(9000)), "9,000 rows by 9,000 columns"),
    ("jsonl", '{"a": ' + "[" * 600 + "]" * 600 + "}", "Row 1 .* 100 levels"),
    ("json", '{"columns": ["a", "b"], "data": ["xy"]}', "Row 1"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_named_with_the_cause_in_a_short_message(read, suffix, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(suffix, content)
    assert f"a.{suffix}" in str(caught.value)
    assert len(str(caught.value)) < 500


def test_sparse_arff_has_the_limit_on_cells(read, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_CELLS", 10)
    monkeypatch.setattr(batches, "_MAX_CELLS_PER_BYTE", 0)
    assert read("arff", arff("a real", "{}\n" * 10)).table.shape == (10, 1)
    with pytest.raises(ValueError, match="11 rows by 1 columns"):
        read("arff", arff("a real", "{}\n" * 11))


PAIRS = " ".join(f"{n}:111" for n in range(1, 60))
GOOD_FILES = [
    ("csv", f"text\n1 {PAIRS} x\n" + "a\n" * 3, {"text": [f"1 {PAIRS} x", *"aaa"]}),
    (
        "csv",
        "n,dna\n" + f"1,{'ACGT' * 20_000}\n" * 2,
        {"n": ["1"] * 2, "dna": ["ACGT" * 20_000] * 2},
    ),
    ("csv", f"p,q\nc,d\n,{'a=b=c ' * 40}x\n", {"p": ["c", ""], "q": ["d", "a=b=c " * 40 + "x"]}),
    ("csv", "Sales\n\nn;v\n" + "1;(1, 2, 3)\n" * 6, {"n": ["1"] * 6, "v": ["(1, 2, 3)"] * 6}),
    ("arff", arff(f"a {{{LEVELS}}} % Levels", "v7"), {"a": ["v7"]}),
    ("arff", arff("'a b' { 'x, y' , 'z 1' }", "'z 1'\n{}"), {"a b": ["z 1", "x, y"]}),
    ("json", '{"columns": ["a", "b"], "data": [{"a": 1, "b": 2}]}', {"a": [1], "b": [2]}),
    ("jsonl", json.dumps({"v": [0.5, 2**70]}), {"v": [f"[0.5, {2**70}]"]}),
]


@pytest.mark.parametrize(("suffix", "content", "columns"), GOOD_FILES, ids=range(len(GOOD_FILES)))
def test_an_awkward_file_gives_its_cells(read, suffix, content, columns):
    assert read(suffix, content).original.to_pydict() == columns


def test_a_long_cell_is_cut_short_in_a_message(read):
    with pytest.raises(ValueError, match=r"Found 'x{57}\.\.\.' in row 3"):
        as_numbers(read("csv", "a,b\n1,2\n1," + "x" * 5000).table.column("b"))
