"""Headers, delimiters and quotes of text files."""

import numpy as np
import pytest

from nearkin.io import text as text_module
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.reading import read_chunks, read_whole
from nearkin.tables.cells import as_numbers
from nearkin.tables.dates import as_dates

pytestmark = pytest.mark.usefixtures("flags_in_messages")

FLOWERS = "".join(f"{5 + row / 10},{3 - row / 10:.1f},{'ab'[row % 2]}\n" for row in range(12))
WORDS = "".join(f"{'pq'[row % 2]},{'uvw'[row % 3]},no\n" for row in range(12))
LONG = "a,b\n" + "1,x\n" * 1200  # More rows than the head holds, so the next are parsed in bulk.


@pytest.fixture
def read(tmp_path):
    def read(text, expected=(), name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_whole(path, Dialect(**options).checked(), expected)

    return read


def rows_of(chunk):
    return [list(row.values()) for row in chunk.original.to_pylist()]


@pytest.mark.parametrize(
    ("text", "expected", "names", "n_rows"),
    [
        (FLOWERS, [], "x0 x1 x2", 12),
        (WORDS, [], "x0 x1 x2", 12),
        ("left,right,ill\n" + WORDS, [], "left right ill", 12),
        ("Flowers\n\n" + FLOWERS, [], "x0 x1 x2", 12),
        ("Flowers\n\n" + WORDS, [], "x0 x1 x2", 12),
        ("4.4,,\n,,a\n" + FLOWERS, [], "x0 x1 x2", 14),
        ("?,2.5,rare\n" + FLOWERS, [], "x0 x1 x2", 13),
        (FLOWERS, ["a"], "x0 x1 x2", 12),
        ("1.5,ann,spam\n2.5,bob,ham\n3.5,cy,spam\n", ["spam"], "x0 x1 x2", 3),
        ("spam,win a prize now\nham,see you at ten\nspam,call us for cash\n", ["spam"], "x0 x1", 3),
        ("1.5,unknown,a\n" + FLOWERS, [], "x0 x1 x2", 13),
        ("0,1,a\n" + FLOWERS, [], "x0 x1 x2", 13),
        ('"[1.5, 2]",ann\n"[2.5, 3]",bob\n"[3.5, 4]",cy\n', [], "x0 x1", 3),
        ("yes,high\n" * 6 + "no,low\n" * 6, [], "x0 x1", 12),
        (WORDS, ["p"], "x0 x1 x2", 12),
        ("2024-01-31,2024-02-29,kind\n" + FLOWERS, [], "2024-01-31 2024-02-29 kind", 12),
        ("```csv\nx,z,kind\n" + FLOWERS + "```\n", [], "x z kind", 12),
        ("0,1,2\n" + FLOWERS, [], "0 1 2", 12),
        ("0,1,kind\n" + FLOWERS, [], "0 1 kind", 12),
        ("2019,2020,kind\n" + FLOWERS, [], "2019 2020 kind", 12),
        ("0,1,2\n3,4,5\n1,1,1\n", [], "x0 x1 x2", 3),
        ("x,,b\n" + FLOWERS, ["b"], "x unnamed_2 b", 12),
        ("Year,2024\n\nx,y\n1,2\n3,4\n5,6\n7,8\n", ["y"], "x y", 4),
        ("Sales, 2024\n\nx,y\n1,2\n3,4\n5,6\n7,8\n", [], "x y", 4),
        ("Flowers, by size, 2024\n\nx,z,kind\n" + FLOWERS, [], "x z kind", 12),
        ("# x,z,kind\n" + FLOWERS, ["x"], "x z kind", 12),
        ("| x | y |\n|:--|---|\n| 1 | 2 |\n| 3 | 4 |\n", [], "x y", 2),
        ("x    y\n---  ---\n1    2\n3    4\n5    6\n", [], "x y", 3),
        ("sep=;\nx;y\n1,5;2\n", [], "x y", 1),
        (",text,spam\n0,hello,ham\n1,buy,spam\n2,hi,ham\n", ["spam"], "unnamed_1 text spam", 3),
        ("text,spam\nhello,ham\nbuy,spam\nhi,ham\n", ["spam"], "text spam", 3),
        ('"x","y"\n"r1",1,2\n"r2",3,4\n', [], "unnamed_1 x y", 2),
        ("2024-01-05,a\n2024-01-06,b\n2024-01-07,c\n", [], "x0 x1", 3),
        ("id,400,410\n1,0.5,0.2\n2,0.1,0.3\n3,0.2,0.2\n", [], "id 400 410", 3),
    ],
)
def test_a_title_is_skipped_and_a_data_row_never(read, text, expected, names, n_rows):
    original = read(text, expected).original
    assert [name.replace(" ", "_") for name in original.column_names] == names.split()
    assert original.num_rows == n_rows


def test_options_settle_the_header(read):
    assert read("ann,red\nbob,blue\n", header=False).original.num_rows == 2
    assert read("7,3\n1,2\n", header=True).original.to_pylist() == [{"7": "1", "3": "2"}]
    for text in FLOWERS, "x,z,kind\n" + FLOWERS:
        named = read(text, names=("u", "v", "w"))
        assert (named.original.column_names, named.table.shape) == (["u", "v", "w"], (12, 3))
    with pytest.raises(ValueError, match=r"--names lists 2 names, and .* has 3 columns"):
        read(FLOWERS, names=("u", "v"))


@pytest.mark.parametrize("flags", ["\t\tclass", "\t\t", "meta\t\tc"])
def test_oranges_header_is_named(read, flags):
    text = f"x\tz\tkind\nc\tcontinuous\ta b\n{flags}\n" + FLOWERS.replace(",", "\t")
    with pytest.raises(ValueError, match=r"Orange.* --header-rows 3"):
        read(text, name="f.tab")
    chunk = read(text, name="f.tab", header_rows=3)
    assert chunk.original.equals(read("x,z,kind\n" + FLOWERS).original)
    assert read(text, name="f.tab", remembered=chunk.file_format).original.equals(chunk.original)


@pytest.mark.parametrize(
    ("text", "name", "rows"),
    [
        (" 0.5   18  2\n10.25  7.  3\n", "a.data", [["0.5", "18", "2"], ["10.25", "7.", "3"]]),
        (
            '1.5   8\t"ford pinto"\n2.5   4\t"vw"\n',
            "a",
            [["1.5", "8", "ford pinto"], ["2.5", "4", "vw"]],
        ),
        ("# a b\n1e+00 2e+00\n3e+00 4e+00\n", "a.csv", [["1e+00", "2e+00"], ["3e+00", "4e+00"]]),
        ('"x" "y"\n"1" 5 "a"\n"2" 6 "b"\n', "a.txt", [["1", "5", "a"], ["2", "6", "b"]]),
        (
            "Sizes\n\nx y\n1 2\n3 4\n5 6\n7 8\n",
            "a.txt",
            [["1", "2"], ["3", "4"], ["5", "6"], ["7", "8"]],
        ),
        ("when\n1 Jan 2024\n2 Jan 2024\n", "a.csv", [["1 Jan 2024"], ["2 Jan 2024"]]),
        ("name\tage\nAnn Lee\t30\nBo Li\t40\n", "a.txt", [["Ann Lee", "30"], ["Bo Li", "40"]]),
        ("1.5\t2\n2.5\t\t3\n3.5\t4\n", "a.txt", [["1.5", "2"], ["2.5", "3"], ["3.5", "4"]]),
        ("1.5\t2\n2.5\t\n\t4\n", "a.txt", [["1.5", "2"], ["2.5", ""], ["", "4"]]),
        ("a\tb\n1,2,3\tx,y\n4,5,6\tz,w\n", "a.tsv", [["1,2,3", "x,y"], ["4,5,6", "z,w"]]),
        ('a\tb\n1\t"Soon" he said\n2\t"ok"\n', "a.tsv", [["1", '"Soon" he said'], ["2", '"ok"']]),
        ('a\tb\n1\t"Soon\n2\t5"\n', "a.tsv", [["1", '"Soon'], ["2", '5"']]),
        ('a\tb\n1\t"x\ny"\n2\t"5"""\n', "a.tsv", [["1", "x\ny"], ["2", '5"']]),
        ("a,b\n'x, y','1'\n'z','2'\n", "a.csv", [["x, y", "1"], ["z", "2"]]),
        ("a,b\n'007,1\n'008,2\n", "a.csv", [["'007", "1"], ["'008", "2"]]),
        ("a,b\n  x , 1\ny,2 \n", "a.csv", [["  x ", " 1"], ["y", "2 "]]),
        ('a, b\n1, "x\ny"\n2, "z"\n', "a.csv", [["1", "x\ny"], ["2", "z"]]),
        ('a, b\n1, "x, y"\n2, "z"\n', "a.csv", [["1", "x, y"], ["2", "z"]]),
    ],
)
def test_cells_are_split_and_kept_as_written(read, text, name, rows):
    assert rows_of(read(text, name=name)) == rows


@pytest.mark.parametrize("header", ["v{}kind\n", ""])
@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_vector_is_not_split_at_its_commas(read, delimiter, header):
    rows = [[str([row + part / 8 for part in range(20)]), "ab"[row % 2]] for row in range(9)]
    text = header.format(delimiter) + "".join(delimiter.join(row) + "\n" for row in rows)
    assert rows_of(read(text)) == rows


def test_the_delimiter_splits_the_header_too(read):
    rows = [[";".join(str(row + part / 8) for part in range(9)), "a"] for row in range(9)]
    assert rows_of(read("v,kind\n" + "".join(",".join(row) + "\n" for row in rows))) == rows


def test_words_are_split_at_spaces_under_an_expected_name(read):
    original = read("left right ill\n" + WORDS.replace(",", " "), ["ill"]).original
    assert (original.column_names, original.num_rows) == (["left", "right", "ill"], 12)


@pytest.mark.parametrize("label", ["ham", "1,2"])
def test_libsvm_is_recognised_whatever_its_labels(read, label):
    chunk = read(f"{label} 1:0.5 3:1\n{label} 2:7\n", name="rows")
    assert chunk.original["label"].to_pylist() == [label, label]
    assert chunk.matrix.toarray().tolist() == [[0.5, 0, 1], [0, 7, 0]]


def test_times_of_day_are_not_libsvm(read):
    assert rows_of(read("1 9:30 17:05\n2 8:45 16:30\n"))[0] == ["1", "9:30", "17:05"]


@pytest.mark.parametrize("block", [9, 1 << 20])
@pytest.mark.parametrize("n_above", [2, 1200])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_backslash_may_escape_a_quote(read, monkeypatch, delimiter, n_above, block):
    monkeypatch.setattr(text_module, "_BLOCK_BYTES", block)
    cells = {
        r'"say \"no\", twice"': 'say "no", twice',
        r'"5\""': '5"',
        '"one \\"\ntwo\\" \\\\"': 'one "\ntwo" \\',
        r"\\host\new": r"\\host\new",
    }
    lines = [f"a{delimiter}b", *(f"1{delimiter}{cell}" for cell in ["x"] * n_above + list(cells))]
    assert read("\n".join(lines)).original["b"].to_pylist()[n_above:] == list(cells.values())


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a,b\n"C:\\dir\\",1\n', [["C:\\dir\\", "1"]]),
        ('a,b\n"C:\\dir\\",1\n"\\\\x\\",2\n', [["C:\\dir\\", "1"], ["\\\\x\\", "2"]]),
        ('a,b\n"{""k"": ""\\""""}",1\n', [['{"k": "\\""}', "1"]]),
        ("a,b\n'it\\'s, so',1\n'x',2\n", [["it's, so", "1"], ["x", "2"]]),
        ('"a" "b"\n"5\\" x" 1\n"y" 2\n', [['5" x', "1"], ["y", "2"]]),
    ],
)
def test_a_backslash_is_an_escape_only_where_the_quotes_show_it(read, text, rows):
    assert rows_of(read(text)) == rows


@pytest.mark.parametrize("delimiter", [None, "\x01", r"\x01", r"\001", r"\u0001"])
def test_hives_delimiter(read, delimiter):
    text = FLOWERS.replace(",", "\x01")
    assert rows_of(read(text, name="000000_0", delimiter=delimiter)) == rows_of(read(FLOWERS))


@pytest.mark.parametrize("n_repeats", [1, 600])
@pytest.mark.parametrize("end", ["", ";;"])
def test_lines_that_a_spreadsheet_padded_at_the_wrong_delimiter(read, end, n_repeats):
    body = f"1,5;2,5{end}\n3;4,5{end},\n" * n_repeats
    chunk = read(f"a;b{end},,\n{body};{end},,\n")
    assert chunk.original.to_pydict() == {
        "a": ["1,5", "3"] * n_repeats,
        "b": ["2,5", "4,5"] * n_repeats,
    }


@pytest.mark.parametrize("counts", ["6 2\n", ""])
def test_word_vectors(read, counts):
    words = ["the", '"It', ",", "#", "1999", "said."]
    chunk = read(counts + "".join(f"{word} {at}.5 -1 \n" for at, word in enumerate(words)))
    assert rows_of(chunk) == [[word, f"{at}.5", "-1"] for at, word in enumerate(words)]
    assert chunk.original.column_names[0] == ("word" if counts else "x0")


def test_a_line_of_spaces_far_into_one_column_is_no_row(read):
    assert read("a\n" + "1\n" * 1200 + "  \n2\n").original.num_rows == 1201


def test_quote_option(read):
    assert rows_of(read('a,b\n1,"x\n2,y"\n', quote="none")) == [["1", '"x'], ["2", 'y"']]
    assert rows_of(read("a,b\n1,~x,y~\n", quote="~")) == [["1", "x,y"]]


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_rows_parsed_in_bulk_keep_their_cells_and_numbers(
    read, monkeypatch, caplog, block, line_end
):
    monkeypatch.setattr(text_module, "_BLOCK_BYTES", block)
    tail = '2,"p\n\nq ""r"""\n\n,\na,b\n 3,5"\n4,NA\n\n'
    chunk = read((LONG + tail).replace("\n", line_end))
    assert rows_of(chunk)[1200:] == [["2", f'p{line_end * 2}q "r"'], [" 3", '5"'], ["4", "NA"]]
    assert list(chunk.table.columns[0].row_numbers[-3:]) == [1202, 1206, 1207]
    assert "Left out 2 empty rows" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG + "2,y,z\n3,w\n", "Row 1202 .* 'z'"),
        (LONG + '2,"y\n3,w\n', "Row 1202 .* quote"),
        (LONG + '2,"y\n3,"w"\n', "Row 1202 .* quote"),
        ("1 2 3\n" * 1200 + "4 5\n", "Row 1201 .* fewer than 3"),
        ("1 2 3\n" * 20 + "4 5\n", "Row 21 .* fewer than 3"),
        ("x,y\n1.5,2,a\n2.5,3,b\n", "Row 2 .* 'a'"),
        ("1,2\n3,4\n5,6,7\n8,9\n", "Row 3 .* '7'"),
    ],
    ids=range(7),
)
def test_an_irregular_row_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("n_above", [3, 1200])
def test_short_rows_and_repeated_headers_are_reported(read, caplog, n_above):
    text = "a,b\n" + "1,x\n" * n_above
    read(text + "2,\n")
    assert not caplog.text
    assert rows_of(read(text + "2\na,b\n3,y\n4"))[n_above:] == [["2", ""], ["3", "y"], ["4", ""]]
    assert f"too few cells in row {n_above + 2} and 1 more of" in caplog.text
    assert f"header comes again in row {n_above + 3} of" in caplog.text


def test_aligned_columns_in_bulk(read, tmp_path):
    values = np.random.default_rng(0).normal(size=(1500, 3))
    np.savetxt(tmp_path / "saved.txt", values, header="a b c")
    table = read_whole(tmp_path / "saved.txt", Dialect()).table
    np.testing.assert_array_equal([as_numbers(table.column(name)) for name in "abc"], values.T)


def test_an_earlier_file_settles_only_what_a_later_one_leaves_open(read):
    earlier = read("area;day;price\n1.160,5;25/01/2024;7\n").file_format._replace(target="price")
    remembered = FileFormat.from_dict(earlier.to_dict())

    def first_row(text, **options):
        table = read(text, ["area", "day"], remembered=remembered, **options).table
        return as_numbers(table.column("area"))[0], str(as_dates(table.column("day"))[0])[:10]

    assert first_row("area;day\n8.500;01/02/2024\n") == (8500, "2024-02-01")
    assert first_row("8,5;01/02/2024\n") == (8.5, "2024-02-01")
    assert first_row("area,day\n8.500,01/02/2024\n1.25,01/30/2024\n") == (8.5, "2024-01-02")
    assert first_row("8.500;01/02/2024\n", decimal=".", day_first=False) == (8.5, "2024-01-02")


def test_a_clear_cell_far_into_a_file_wins_in_every_chunk(tmp_path):
    path = tmp_path / "sorted.csv"
    path.write_text("area;day\n" + "8.500;01/02/2024\n" * 1500 + "1.25;01/30/2024\n")
    dialect = Dialect(remembered=FileFormat(decimal=",", day_first=True))
    area, day = next(read_chunks(path, dialect)).table.columns
    assert (as_numbers(area)[0], as_dates(day)[0]) == (8.5, np.datetime64("2024-01-02"))


def test_an_earlier_file_without_a_header_keeps_a_later_ones_first_row(read):
    remembered = read(WORDS).file_format._replace(target="x0")
    assert read("u,no\n", remembered=remembered).original.to_pylist() == [{"x1": "u", "x2": "no"}]
    assert read(",no\n", remembered=remembered).original.to_pylist() == [{"x1": "", "x2": "no"}]


@pytest.mark.parametrize(
    "stored",
    [
        {"delimiter": 3},
        {"names": ["a", "a"]},
        {"decimal": []},
        {"encoding": "hex"},
        {"header_rows": "2"},
    ],
)
def test_a_stored_format_is_validated(stored):
    with pytest.raises(ValueError, match="damaged"):
        FileFormat.from_dict(stored)


@pytest.mark.parametrize("n_above", [2, 1200])
def test_a_last_row_of_totals_is_refused_before_it_is_used(tmp_path, n_above):
    path = tmp_path / "sales.csv"
    text = "shop,sold\n" + "Ayr,1\n" * n_above
    path.write_text(text + f"Total,{n_above}\n\n")
    shops = []
    with pytest.raises(ValueError, match=f"total, by row {n_above + 2} of the column 'shop'"):
        shops.extend(chunk.original["shop"][-1].as_py() for chunk in read_chunks(path, Dialect()))
    assert "Total" not in shops
    path.write_text(text + "Total,4\nTotal,5\n")  # A shop may have that name.
    assert read_whole(path, Dialect()).original.num_rows == n_above + 2


def test_a_row_of_dashes_under_the_header_is_left_out_with_a_note(read, caplog):
    assert rows_of(read("id,x,y\n,-,-\na,1,2\nb,-,-\n")) == [["a", "1", "2"], ["b", "-", "-"]]
    assert "Left out row 2 of" in caplog.text
