"""``nearkin neighbors`` on files."""

import io
import json
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.cli import main
from nearkin.io import batches
from nearkin.io.dialect import Dialect
from nearkin.io.reading import read_whole
from nearkin.workflow import finding_neighbors

AIRPORTS = """faa,name,state,lat,lon
ALB,Albany Intl,NY,42.75,-73.80
JFK,John F Kennedy Intl,NY,40.64,-73.78
LGA,La Guardia,NY,40.78,-73.87
ASX,John F Kennedy Memorial,WI,46.55,-90.92
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("airports.csv").write_text(AIRPORTS)

    def run(line, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert main(line.split()) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def frame(output):
    return pd.read_csv(io.StringIO(output.out))


def test_names_and_places_are_found_without_options(run):
    output = run("neighbors airports.csv - -k 1", "name\nKennedy Intl\nLa Gardia\n")
    assert frame(output)["faa"].tolist() == ["JFK", "LGA"]
    assert list(frame(output)) == [
        *["query", "rank", "row", "distance"],
        *["faa", "name", "state", "lat", "lon", "name_query"],
    ]
    assert output.err == (
        "By evidence distance on name; left out faa, state, lat, lon (not in the queries).\n"
    )
    output = run("neighbors airports.csv - -k 1", "Longitude;Latitude\n-73,78;41,64\n")
    assert frame(output)["distance"].tolist() == pytest.approx([95.9], abs=0.1)


def test_a_query_without_a_match_keeps_its_row_in_every_format(run):
    asked = "wanted,state\nKennedy Memorial,NY\nAlbany,WI\nAlbany,TX\n"
    line = "neighbors airports.csv - --on name=wanted --same state --max-distance 0.9"
    output = run(f"{line} --json", asked)
    rows = list(map(json.loads, output.out.splitlines()))
    assert [(row["wanted"], row["faa"], row["rank"]) for row in rows] == [
        ("Kennedy Memorial", "JFK", 1),
        ("Albany", None, None),
        ("Albany", None, None),
    ]
    assert output.err.endswith("No match for 2 of 3 queries.\n")
    for name in "out.csv", "out.xlsx", "out.parquet":
        run(f"{line} --out {name}", asked)
        written = read_whole(Path(name), Dialect()).table
        assert written.column("row").missing_mask().tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("queries", "on", "limit", "one_to_one"),
    [
        ("", ["name", "size"], 0.7, False),
        ("asked.parquet", ["name", "size"], 0.7, False),
        ("asked.parquet", ["name", "size"], 0.75, True),
        ("asked.parquet", ["size"], 0.03, False),
        ("asked.parquet", ["size"], 0.03, True),
        ("asked.parquet", ["size"], "auto", False),
    ],
)
def test_chunks_of_queries_get_what_join_gives(run, monkeypatch, queries, on, limit, one_to_one):
    monkeypatch.setattr(batches, "_MAX_BATCH_ROWS", 7)
    monkeypatch.setattr(finding_neighbors, "_BLOCK_CELLS", 40)
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("abcde"), 6)) for _ in range(90)]
    table = pd.DataFrame({"name": names, "size": rng.random(90), "shop": rng.integers(0, 4, 90)})
    table[:60].to_parquet("data.parquet")
    table[60:].to_parquet("asked.parquet")
    options = " ".join([*(f"--on {name}" for name in on), "--one-to-one" * one_to_one])
    options += f" --same shop -k 3 --max-distance {limit} --out found.parquet"
    run(f"neighbors data.parquet {queries} {options}")
    tables = (table[60:], table[:60]) if queries else (table[:60], None)
    expected = nk.join(*tables, on, "shop", 3, limit, one_to_one=one_to_one)
    found = pd.read_parquet("found.parquet")
    assert 0 < found["row"].isna().sum() < len(found) - 10
    results = ["query", "rank", "row", "distance"] + ["cluster"] * (not queries)
    np.testing.assert_array_equal(found[results], expected[results].astype(float))
    assert found["name_query"].tolist() == expected["name"].tolist()


def test_records_are_linked_and_clustered(run):
    asked = "name\nJohn F Kennedy\nJohn F Kenedy Intl\nHeathrow\n"
    output = run("neighbors airports.csv - --one-to-one --max-distance auto", asked)
    assert frame(output)["faa"].fillna("").tolist() == ["ASX", "JFK", ""]
    assert re.search(r"Found --max-distance 0\.\d+\. No match for 1 of 3 queries", output.err)
    output = run("neighbors - --max-distance auto", "name\nOslo Cafe\nBergen Inn\nOslo Caffe\n")
    assert frame(output)["cluster"].tolist() == [0, 1, 0]
    assert output.err.endswith("3 rows form 2 clusters.\n")


def test_a_limit_may_be_a_length_of_time(run):
    Path("times.csv").write_text("at\n2024-03-01 10:00\n2024-03-01 12:00\n")
    line = "neighbors times.csv - --max-distance 90s"
    found = frame(run(line, "at\n2024-03-01 12:01:30\n2024-03-01 10:01:31\n"))
    assert found["row"].fillna(-1).tolist() == [1, -1]
    assert "zone in the queries" in run(line, "at\n2024-03-01T12:01:30Z\n", code=2).err


def test_an_array_stays_on_disk(run):
    rows = np.random.default_rng(1).normal(size=(60_000, 64)).astype(np.float32)
    np.save("rows.npy", rows)
    np.save("few.npy", rows[:3])
    run("neighbors rows.npy few.npy")  # Compiles.
    tracemalloc.start()
    found = frame(run("neighbors rows.npy few.npy -k 2 --max-distance 1"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.values.tolist() == [[row, 1, row, 0] for row in range(3)]
    assert peak < rows.nbytes
    assert frame(run("neighbors few.npy -k 2")).groupby("query")["row"].sum().tolist() == [3, 2, 1]


def test_files_without_a_header_are_paired_by_position(run):
    Path("data.csv").write_text("0,0\n3,4\n6,9\n")
    assert frame(run("neighbors data.csv - -k 1", "3,5\n"))["distance"].tolist() == [1]
    assert "by position" in run("neighbors data.csv - -k 1", "3,5,7\n", code=2).err


def test_a_saved_model_gives_the_distance(run):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"signal": rng.random(80), "noise": 1000 * rng.random(80)})
    table.assign(y=10 * table["signal"]).to_csv("train.csv", index=False)
    table[:9].to_csv("asked.csv", index=False)
    model = nk.AutoRegressor(n_neighbors=3).fit(table, 10 * table["signal"])
    nk.save(model, "model.nk")
    found = frame(run("neighbors train.csv asked.csv --model model.nk -k 2"))
    assert found["row"].tolist() == nk.join(table[:9], table, k=2, model=model)["row"].tolist()
    assert (found["signal"] - found["signal_query"]).abs().max() < 0.1
    assert "--on or --model" in run("neighbors train.csv --model model.nk --on y", code=2).err


@pytest.mark.parametrize(
    ("options", "stdin", "message"),
    [
        ("--on nmae", "", "--on names a column that is not in the data"),
        ("- --on name", "title\nAlbany\n", "write --on DATA_COL=QUERY_COL"),
        ("--on name", "", "-k 5 is more than the 3 other rows"),
        ("--max-distance soon", "", "--max-distance must be"),
        ("--one-to-one", "", "--one-to-one needs two tables"),
        ("--max-distance -1", "", "--max-distance must be"),
        ("- -k 1", "lat,lon\n140.5,3.5\n", "--kind lat=number"),
        ("--out airports.csv", "", "input file"),
    ],
)
def test_errors_name_flags(run, options, stdin, message):
    assert message in run(f"neighbors airports.csv {options}", stdin, code=2).err
