"""Weka's ARFF files."""

import pytest

from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole

HEADER = "@relation r\n@attribute w numeric\n@attribute note string\n@attribute kind {small,5%}\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "a").write_text(text, "utf-8")
        return read_whole(tmp_path / "a", Dialect())

    return read


def test_arff(read):
    chunk = read(
        "% Sizes\n@RELATION r\n@ATTRIBUTE\t'the size'\tINTEGER\n@attribute day date yyyy-MM-dd\n"
        "@attribute grade {1, 2}\n@data\n1.50,2024-01-31,2\n% Another\n?,'2024-02-01',1\n"
        "{1 2024-03-01}\n"
    )
    assert chunk.original.to_pydict() == {
        "the size": ["1.50", None, "0"],
        "day": ["2024-01-31", "2024-02-01", "2024-03-01"],
        "grade": ["2", "1", "1"],
    }
    assert [column.is_categorical for column in chunk.table.columns] == [False, False, True]
    assert list(chunk.table.columns[0].row_numbers) == [7, 9, 10]


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ('0.5 x "small"', ["0.5", "x", "small"]),
        ("0.5\tx\tsmall", ["0.5", "x", "small"]),
        ("0.5, x ,small, ", ["0.5", "x", "small"]),
        ("0.5,x,small % it's a comment", ["0.5", "x", "small"]),
        ("0.5,x,small%comment", ["0.5", "x", "small"]),
        ("0.5,x,small,{1}", ["0.5", "x", "small"]),
        ("0.5,it's,5%", ["0.5", "it's", "5%"]),
        (r"?,'a\'b, \"\u00e9\" \%\t{\\}',?", [None, 'a\'b, "é" %\t{\\}', None]),
        ("1,'?',small", ["1", "?", "small"]),
        (",,small", [None, None, "small"]),
        (", 'a,,b', ", [None, "a,,b", None]),
        ("{0 ?, 1 'a b'} % sparse", [None, "a b", "small"]),
        ("{2 5%}, {1.0}", ["0", "0", "5%"]),
    ],
)
def test_a_row_is_split_as_weka_splits_it(read, line, cells):
    (row,) = read(f"{HEADER}@data % rows\n{line}\n").original.to_pylist()
    assert list(row.values()) == cells


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("MM.dd.yyyy", "03.04.2024", "2024-03-04"),
        ("dd/MM/yy", "03/04/24", "2024-04-03"),
        ("yy-MM-dd", "24-03-04", "2024-03-04"),
        ("yyyy-dd-MM", "2024-03-04", "2024-04-03"),
        ("yyyyMMddHHmm", "202403041830", "2024-03-04T18:30:00"),
        ("EEE, d MMM yyyy 'at' h:mm a", "Mon, 4 Mar 2024 at 6:30 PM", "2024-03-04T18:30:00"),
        ("d.M.y HH:mm:ss.SSSZ", "4.3.2024 18:30:00.250+0100", "2024-03-04T18:30:00.250000+01:00"),
        ("yyyy-MM-dd_HH-mm", "2024-03-04_18-30", "2024-03-04T18:30:00"),
        ("yyyy-MM-dd hh.mm a", "2024-03-04 06.30 PM", "2024-03-04T18:30:00"),
        ("yyyy-MM-dd'T'HH:mm:ss", "2024-03-04T18:30:00", "2024-03-04T18:30:00"),
        ("mm:ss", "18:30", "00:18:30"),
    ],
)
def test_a_date_is_read_as_it_is_declared(read, pattern, cell, expected):
    chunk = read(f'@relation r\n@attribute day date "{pattern}"\n@data\n"{cell}"\n?\n')
    assert chunk.original["day"].to_pylist() == [expected, None]


def test_levels_keep_their_declared_order_and_case(read):
    (code,) = read("@relation r\n@attribute c {z,aB,Ab}\n@data\nAb\naB\n").original["c"].chunks
    assert (code.dictionary.to_pylist(), code.indices.to_pylist()) == (["z", "aB", "Ab"], [2, 1])
    assert not code.type.ordered


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("@data\n1,x,small,{0.5}", r"instance or attribute weights \(line 6\), which is not sup"),
        ("@data\n{0 1} {2}", "weights"),
        ("@attribute h numeric {2}\n@data", "weights"),
        ("@attribute bag relational\n@attribute x numeric\n@end bag\n@data", "relational"),
        ("@attribute week date yyyy-ww\n@data", "the date field 'ww'"),
        ("@attribute d date MM.dd.yyyy\n@data\n1,x,small,13.01.2024", "line 7: '13.01.2024' is"),
        ("@data\n1,x,small\n1,x,Small", "line 7: 'Small' is not as 'kind' is declared"),
        ("@data\n1,x", "line 6: it has 2 values for 3"),
        ("@data\n1,'x,small", "line 6: a quote"),
        ("@data\n{3 1}", "line 6: .* index '3'"),
        ("@data\n{0}", "line 6: a sparse row"),
        ("@horizon 6\n@data", "line 5: '@horizon'"),
        ("@attribute w real\n@data", "different names"),
    ],
)
def test_what_is_invalid_or_unsupported_is_named(read, rest, message):
    with pytest.raises(ValueError, match=message):
        read(HEADER + rest)
