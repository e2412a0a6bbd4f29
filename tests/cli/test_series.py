"""``--metric dtw`` on files."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.cli import main

# The first step is constant, and no series reaches the last.
DATA = "id,kind,a,b,c,d,e,f\n7,up,0,2,0,,,\n8,up,0,1,2,3,4,\n9,down,0,0,2,2,0,\n"
SERIES = [[0, 2, 0], [0, 1, 2, 3, 4], [0, 0, 2, 2, 0]]


def warped(a, b):
    costs = np.full((len(a) + 1, len(b) + 1), np.inf)
    costs[0, 0] = 0
    for i, j in np.ndindex(len(a), len(b)):
        before = min(costs[i, j], costs[i, j + 1], costs[i + 1, j])
        costs[i + 1, j + 1] = before + (a[i] - b[j]) ** 2
    return costs[-1, -1] ** 0.5


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(DATA)

    def run(line, queries="", code=0):
        Path("queries.csv").write_text(queries)
        assert main([*line.split(), "--metric", "dtw"]) == code, capsys.readouterr().err
        return capsys.readouterr()

    return run


def distances(output):
    found = pd.read_csv(io.StringIO(output.out)).sort_values(["query", "row"])
    return found["distance"].tolist()


def test_every_step_counts_and_nothing_else(run):
    output = run("neighbors data.csv queries.csv -k 3", "a,b,c,d,e,f\n5,2,2,0,1,9\n")
    assert distances(output) == pytest.approx([warped([5, 2, 2, 0, 1, 9], one) for one in SERIES])
    assert output.err == "By dtw distance on a, b, c, d, e, f; left out id, kind (ignore).\n"


def test_series_are_joined_within_a_group_or_on_some_steps(run):
    output = run("neighbors data.csv -k 1 --same kind")
    assert distances(output)[:2] == pytest.approx([warped(*SERIES[:2])] * 2)
    output = run("neighbors data.csv queries.csv -k 3 --on a --on b", "a,b\n5,2\n")
    assert distances(output) == pytest.approx([warped([5, 2], one[:2]) for one in SERIES])


def test_a_series_is_not_cut_to_the_columns_of_the_other_file(run):
    line = "neighbors data.csv queries.csv -k 3"
    assert "'d' is only in the data" in run(line, "a,b,c\n0,2,0\n", code=2).err
    longer = "a,b,c,d,e,f,g\n5,2,2,0,1,9,3\n"
    assert "'g' is only in the queries" in run(line, longer, code=2).err
    expected = [warped([5, 2, 2, 0, 1, 9], one) for one in SERIES]
    assert distances(run(f"{line} --ignore g", longer)) == pytest.approx(expected)


def test_a_gap_inside_a_series_is_named_by_its_place_in_the_file(run):
    queries = "a,b,c,d,e,f\n0,1,2,,,\n0,,2,0,,\n"
    for line in (
        "neighbors data.csv queries.csv -k 1",
        "neighbors queries.csv -k 1",
        "diagnose queries.csv",
    ):
        assert "row 3 of the column 'b'" in run(line, queries, code=2).err
    np.save("gap.npy", [[0, np.nan, 1], [0, 1, 2]])
    assert "row 0, column 1 of the data" in run("neighbors gap.npy -k 1", code=2).err


def test_diagnose_takes_the_series_as_they_are(run):
    rng = np.random.default_rng(0)
    labels = np.tile([1, 2], 20)
    times = np.linspace(0, 1, 24) ** rng.uniform(0.4, 2.5, (40, 1))
    series = (np.sin(np.pi * labels[:, None] * times) ** 8).round(4)
    series[::3, -4:] = np.nan
    pd.DataFrame(series).add_prefix("t").assign(label=labels).to_csv("pulses.csv", index=False)
    shown = json.loads(run("diagnose pulses.csv --target label --json").out)
    expected = nk.diagnostics.concentration(series, metric="dtw")
    assert shown["concentration"]["data"]["spread"] == pytest.approx(expected.data.spread)


def test_fit_names_the_commands_that_take_the_metric(run):
    Path("short.csv").write_text(
        "a,b,y\n" + "".join(f"{n % 3},{n % 4},{n % 2}\n" for n in range(9))
    )
    assert "neighbors and diagnose" in run("fit short.csv --target y", code=2).err
