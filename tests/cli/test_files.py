"""Commands on files that need more than their names to be read."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.cli import main
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole

SIZES = range(1000, 9000, 200)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert main(line.split()) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def column(output, name):
    return [row[name] for row in csv.DictReader(io.StringIO(output.out))]


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_a_model_remembers_its_files_decimal_mark_and_names(run):
    lines = [f"{size:,};{size // 100}.5".translate(str.maketrans(",.", ".,")) for size in SIZES]
    fitted = run("fit - --target price -k 1", "\n".join(["area;price", *lines]))
    assert "text, UTF-8, split at semicolons, a header, decimal commas.\n" in fitted.out
    for text in "area\n8.400\n", "8.400\n", "8400,0\n":
        (prediction,) = column(run("predict model.nk -", text), "prediction")
        assert float(prediction) == pytest.approx(84.5)
    output = run("predict model.nk -", "area;note\n1.000; a \n;\n\n2.000;b\n\n")
    assert column(output, "note") == [" a ", "b"]
    assert output.err.startswith("Left out 2 empty rows between others in standard input.\n")


def test_a_model_remembers_its_files_encoding(run, tmp_path):
    prices = {"Tromsø": 905, "Bodø": 578, "Zürich": 300, "Orléans": 100}
    text = "city,size,Preis\n" + "".join(
        f"{city},{size},{price}.5\n" for size in range(10) for city, price in prices.items()
    )
    (tmp_path / "houses.csv").write_text(text, "cp1252")
    run("fit houses.csv --target Preis --task regression -k 1 --no-score --encoding cp1252")
    for encoding in "cp1252", "utf-8":
        (tmp_path / "new.csv").write_text("city,size\nTromsø,3\n", encoding)
        output = run("predict houses.nk new.csv")
        assert column(output, "city") == ["Tromsø"]
        assert float(*column(output, "prediction")) == pytest.approx(905.5)


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_declared_levels_that_differ_in_case_stay_apart(run, tmp_path):
    header = "@relation r\n@attribute code {aB,Ab}\n@attribute v real\n@data\n"
    assert column(run("impute - -k 1", header + "aB,1.5\nAb,9.5\nAb,?\n"), "v")[2] == "9.5"
    header = header.replace("@data", "@attribute gene {x,X}\n@data")
    rows = "".join(f"{['aB', 'Ab'][row % 2]},{row % 7},{'xX'[row % 2]}\n" for row in range(18))
    summary = json.loads(run("fit - --target gene --json", header + rows).out)
    assert summary["evaluation"]["scores"]["accuracy"] == 1
    assert column(run("predict model.nk -", "code,v\nAb,1\naB,1\n"), "prediction") == ["X", "x"]


@pytest.mark.parametrize(
    ("delimiter", "marker", "cells"),
    [
        (",", "-999", ["-999.0", "-9.99e2", "−999"]),
        (",", "-999.00", ["-999", "-999.0", "-999"]),
        (";", "-200", ["-200,0", "-200", "-200,00"]),
    ],
)
def test_a_missing_marker_is_found_in_any_spelling(run, delimiter, marker, cells):
    value = "1.5" if delimiter == "," else "1,5"
    lines = ["a,b", *(f"{at},{{}}" for at in range(6))]
    text = "\n".join(lines).replace(",", delimiter).format(*cells, *[value] * 3)
    assert column(run(f"impute - --missing {marker}", text), "b") == [value] * 6


def test_files_without_a_suffix_get_an_output_each(run, tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1.0]})
    nk.save(nk.KNeighborsRegressor(1).fit(frame, [1, 2]), tmp_path / "model.nk")
    (tmp_path / "parts").mkdir()
    for row in range(2):
        frame[row : row + 1].to_parquet(tmp_path / "parts" / f"part.{row}")
    run("predict model.nk parts --out scored")
    assert list(pd.read_parquet(tmp_path / "scored")["prediction"]) == [1, 2]
    frame.to_parquet(tmp_path / "parts" / "part.0.parquet")
    assert "Two files" in run("predict model.nk parts --out again", code=2).err


def test_word_vectors_are_compared_by_their_numbers(run):
    text = "4 2\nThe 0 0\nthe 3 4\ncat 0 1\ndog 3 2\n"
    output = run("neighbors - -k 1", text)
    assert column(output, "word") == ["cat", "dog", "The", "the"]
    assert list(map(float, column(output, "distance"))) == [1, 2, 1, 2]


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_a_target_by_position_in_a_file_without_a_header(run):
    text = "".join(f"{'big' if size > 5000 else 'small'},{size}\n" for size in SIZES)
    summary = json.loads(run("fit - --target -2 --json", text).out)
    assert (summary["target"], summary["rows"], summary["read_as"]["header"]) == ("x0", 40, False)
    assert column(run("predict model.nk -", "1100\n8100\n"), "prediction") == ["small", "big"]
    scored = json.loads(run("evaluate model.nk - --json", "small,1100\nbig,8100\n").out)
    assert scored["scores"]["accuracy"] == 1
    assert "--names" in run("fit - --target size", text, code=2).err
    assert "-1 is the last" in run("fit - --target 2", text, code=2).err
    assert run("fit - --target 0 --weights heavy", text, code=2).err.startswith(
        "nearkin: --weights"
    )


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_libsvm_through_every_command(run, tmp_path):
    lines = [f"{2 * (row % 2) - 1:+} {1 + row % 2}:{1 + row / 100} 900:1\n" for row in range(40)]
    (tmp_path / "rows").write_text("".join(lines))
    assert json.loads(run("fit rows --json").out)["rows"] == 40
    narrow = "-1 1:1.005\n+1 2:1.005\n"
    wide = "-1 1:1 900:1 950:3\n"
    assert [int(one) for one in column(run("predict rows.nk -", narrow), "prediction")] == [-1, 1]
    assert "beyond the model's 900 columns" in run("predict rows.nk -", wide).err
    assert json.loads(run("evaluate rows.nk - --json", narrow).out)["scores"]["accuracy"] == 1
    assert json.loads(run("explain rows.nk - --json", wide).out)["neighbors"][0]["id"] % 2 == 0
    assert column(run("neighbors rows - -k 1", wide), "distance") == ["3"]
    assert "intrinsic dimension" in run("diagnose rows --target label").out


def test_partition_keys_reach_the_model(run, tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1.0, 0.0, 1.0], "year": [2023, 2023, 2024, 2024]})
    nk.save(nk.KNeighborsRegressor(1).fit(frame, [1, 2, 3, 4]), tmp_path / "model.nk")
    frame.to_parquet(tmp_path / "parts", partition_cols=["year"])
    assert column(run("predict model.nk parts"), "prediction") == ["1", "2", "3", "4"]
    run("predict model.nk parts --out scored")
    scored = pd.read_parquet(tmp_path / "scored")
    assert (list(scored["year"]), list(scored["prediction"])) == (list(frame["year"]), [1, 2, 3, 4])


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_leaves_no_partial_file(tmp_path, name):
    nk.save(nk.KNeighborsRegressor(1).fit(np.eye(2), [1, 2]), tmp_path / "model.nk")
    command = [sys.executable, "-m", "nearkin", "predict", "model.nk", "-", "--out", "out.csv"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdin=subprocess.PIPE,  # It stays open, so the command waits with its output begun.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # In case of nohup.
    ) as process:
        while len(list(tmp_path.iterdir())) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(getattr(signal, name))
        assert process.wait(120) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["model.nk"]


def test_errors_name_nothing_of_python(run, tmp_path):
    (tmp_path / "near.csv").write_text("lat,lon\n0.1,0.2\n0.3,0.4\n")
    (tmp_path / "far.csv").write_text("lat,lon\n48.9,2.4\n51.5,0.1\n")
    unknown = run("neighbors near.csv near.csv --metric flat", code=2).err
    assert unknown.startswith("nearkin: --metric must be one of")
    assert "pyfunc" not in unknown
    for files, which in ("far.csv near.csv", "data"), ("near.csv far.csv", "queries"):
        error = run(f"neighbors {files} -k 1 --metric haversine", code=2).err
        assert f"of the {which}," in error
        assert error.endswith("convert degrees to radians first.\n")
    nk.save(nk.KNeighborsRegressor(1).fit(np.eye(2), [1, 2]), tmp_path / "m.nk")
    gap = run("predict m.nk -", "1,2\n3,\n", code=2).err
    assert gap.endswith("the data; fill it in, drop the row, or use a model that takes gaps.\n")


def test_json_values_of_any_types_pass_through(run, tmp_path):
    nk.save(nk.KNeighborsRegressor(1).fit(pd.DataFrame({"x": [1, 2]}), [1, 2]), tmp_path / "m.nk")
    rows = [
        {"x": 1, "id": 2**70, "mixed": 1, "meta": {"tags": ["é"], "rate": 0.5}},
        {"x": "2", "id": 7, "mixed": "1", "meta": None},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    written = map(json.loads, run("predict m.nk rows.json --json").out.splitlines())
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    meta = '{"tags": ["é"], "rate": 0.5}'
    assert column(run("predict m.nk rows.json"), "meta") == [meta, ""]
    for name in "out.parquet", "out.xlsx":
        run(f"predict m.nk rows.json --out {name}")
        first = read_whole(tmp_path / name, Dialect()).original.to_pylist()[0]
        assert (first["id"], first["meta"]) == (str(2**70), meta)
    assert column(run("neighbors rows.json rows.json -k 1 --ignore meta"), "meta") == [meta, ""]


def test_labels_that_differ_by_a_last_full_stop_are_one_class(run):
    rows = "".join(
        f"{x},{'<=50K' if x < 10 else '>50K'}{'' if x % 3 else '.'}\n" for x in range(20)
    )
    run("fit - --target y -k 1 --no-score --out m.nk", "x,y\n" + rows)
    assert nk.load("m.nk").classes_.tolist() == ["<=50K", ">50K"]
    later = run("evaluate m.nk - --target y --json", "x,y\n2.5,<=50K.\n17.5,>50K.\n")
    assert json.loads(later.out)["scores"]["accuracy"] == 1

    # A model that has both spellings as classes keeps them apart.
    nk.save(nk.KNeighborsClassifier(1).fit(pd.DataFrame({"x": [1, 9]}), ["a", "a."]), "m.nk")
    later = run("evaluate m.nk - --target y --json", "x,y\n2,a\n3,a.\n7,a.\n8,a.\n")
    assert json.loads(later.out)["scores"]["accuracy"] == 0.75
