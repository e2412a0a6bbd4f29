"""`nearkin impute`, as a user runs it."""

import csv
import json

import pandas as pd
import pytest

from nearkin.cli import main
from nearkin.workflow.fitting import penguins


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments, name="in.csv", code=0):
        if text is not None:
            (tmp_path / name).write_text(text)
        assert main(["impute", name, *arguments]) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def cells_of(text):
    return list(csv.reader(text.splitlines()))


def test_only_the_gaps_change(run, tmp_path):
    text = penguins().read_text()
    out, err = run(text, "--out", "out.csv")
    assert "Wrote 344 rows" in out
    assert "11 in sex" in err
    given, filled = cells_of(text), cells_of((tmp_path / "out.csv").read_text())
    assert not {"", "NA"} & {cell for row in filled for cell in row}
    for before, after in zip(given, filled, strict=True):
        assert all(old in (new, "", "NA") for old, new in zip(before, after, strict=True))


def test_a_value_is_spelled_like_its_column(run):
    text = (
        "zip;price;count;share;day\n"
        "007;1,50;10;10%;13/01/2024\n007;2,25;20;20%;14/01/2024\n;;;;15/01/2024\n"
        "900;9,00;90;90%;25/12/2024\n900;9,50;92;90%;\n"
    )
    rows = cells_of(run(text, "-k", "2", "--kind", "share=number").out)
    assert rows[3][:3] == ["007", "1,88", "15"]
    assert rows[3][3] in ("10%", "20%")
    assert rows[5][4] in ("15/01/2024", "25/12/2024")


def test_na_is_a_category_unless_it_marks_gaps_among_numbers_or_is_named(run):
    text = "x,land\n1,FR\n2,NA\n3.5,FR\n{},DE\n"
    out, err = run(text.format(9), "-k", "1")
    assert cells_of(out)[2] == ["2", "NA"]
    assert "pass --missing 'NA'" in err
    assert cells_of(run(text.format("NA"), "-k", "3").out)[2] == ["2", "FR"]
    out, _ = run(text.format(-999), "-k", "3", "--missing", "NA", "--missing", "-999")
    assert cells_of(out)[2:] == [["2", "FR"], ["3.5", "FR"], ["2.2", "DE"]]


def test_ignored_and_empty_columns_keep_their_gaps(run):
    out, err = run("x,y,z,w\n1,10,,\n2,,5,\n9,90,5,\n", "-k", "1", "--ignore", "z")
    assert cells_of(out)[1:3] == [["1", "10", "", ""], ["2", "10", "5", ""]]
    assert "Filled gaps: 1 in y.\nLeft gaps: 3 in w (empty)." in err


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl"])
def test_typed_formats_keep_their_types(run, suffix):
    frame = pd.DataFrame(
        {
            "x": [1.5, 2.5, 8.5, 9.5],
            "n": pd.array([3, None, 7, 7], "Int64"),
            "pet": ["cat", "cat", None, "dog"],
            "tame": pd.array([None, True, False, False], "boolean"),
        }
    )
    name = f"in.{suffix}"
    if suffix == "jsonl":
        frame.to_json(name, orient="records", lines=True)
    elif suffix == "xlsx":
        frame.to_excel(name, index=False, engine="xlsxwriter")
    else:
        frame.to_parquet(name)
    rows = list(map(json.loads, run(None, "-k", "1", "--json", name=name).out.splitlines()))
    assert (rows[0]["tame"], rows[1]["n"], rows[2]["pet"]) == (rows[1]["tame"], 3, "dog")


def test_a_json_column_of_mixed_types_is_filled(run):
    text = '{"x": 1, "v": 7}\n{"x": 2, "v": null}\n{"x": 8, "v": "a"}\n{"x": 9, "v": "b"}\n'
    rows = map(json.loads, run(text, "-k", "1", "--json", name="in.jsonl").out.splitlines())
    assert [row["v"] for row in rows] == [7, 7, "a", "b"]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("x,y\n1,\n2,3\n", ["--out", "in.csv"], "would be lost"),
        ("x,y\n1,\n2,3\n", ["--out", "out.txt"], "must end in"),
        ("x,y\n1,\n2,3\n", ["--weights", "rank"], "--weights must be one of uniform, distance"),
        ("x,y\n1,\n2,3\n", ["--ignore", "w"], "'w' is missing"),
        ("x,y\n1,\n2,3\n", ["--ignore", "x", "--ignore", "y"], "No column holds"),
        ("x,y\n", [], "has no rows"),
        ("1 1:0.5 3:2\n0 2:1\n", [], "LIBSVM"),
    ],
)
def test_a_mistake_gives_one_line(run, text, arguments, message):
    assert message in run(text, *arguments, code=2).err
