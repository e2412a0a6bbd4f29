"""`nearkin outliers` writes a file's odd rows as they were written, with their odd cells."""

import json

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.cli import main


@pytest.fixture(autouse=True)
def claims(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": [f"C{number:03}" for number in range(400)],
            "score": rng.integers(1, 10, 400),
            "share": [f"{number}%" for number in rng.integers(10, 60, 400)],
            "region": rng.choice(["north", "south", ""], 400),
        }
    )
    table.loc[7, "share"] = "4500%"
    table.loc[300, "region"] = "nroth"
    table.to_csv("claims.csv", index=False)
    return table


def test_the_outliers_are_written_with_their_lines_and_odd_cells(claims, capsys):
    assert main(["outliers", "claims.csv", "--out", "odd.csv"]) == 0
    odd = pd.read_csv("odd.csv")
    assert list(odd) == [*claims, "row", "line", "score_new", "odd_cells"]
    assert odd[["id", "row", "line"]].values.tolist() == [["C007", 7, 9], ["C300", 300, 302]]
    assert odd["odd_cells"][0].startswith("share: 4500%, against 5")
    assert odd["odd_cells"][1].startswith("region: nroth, against ")
    printed = capsys.readouterr()
    assert "Found 2 outliers in 400 rows" in printed.err
    assert "Left out: id (identifier)." in printed.err


def test_all_rows_have_the_scores_that_python_gives(claims):
    assert main(["outliers", "claims.csv", "--all", "--out", "all.parquet"]) == 0
    scored = pd.read_parquet("all.parquet")
    np.testing.assert_array_equal(scored["score_new"], nk.AutoOutlierDetector().fit(claims).scores_)
    assert np.flatnonzero(scored["outlier"]).tolist() == [7, 300]
    assert scored["odd_cells"].dropna().str[:5].tolist() == ["share", "regio"]


def test_diagnose_lists_the_same_outliers(capsys):
    assert main(["diagnose", "claims.csv", "--ignore", "share", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outliers"]["rows"] == [300]


@pytest.mark.parametrize(
    ("flags", "n_rows"), [("--ignore share --ignore region", 0), ("--contamination 0.05", 20)]
)
def test_the_header_is_written_with_any_number_of_rows(flags, n_rows, capsys):
    assert main(["outliers", "claims.csv", *flags.split()]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + n_rows


def test_a_sparse_file_has_outliers_and_no_odd_cells(tmp_path, capsys):
    lines = [f"0 1:{number % 7} 3:1" for number in range(1, 50)] + ["0 2:90"]
    (tmp_path / "rows.libsvm").write_text("\n".join(lines))
    assert main(["outliers", "rows.libsvm", "--json"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (first["row"], first["odd_cells"]) == (49, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--out claims.csv", "would be lost"), ("--contamination 5", "--contamination must be")],
)
def test_a_mistake_is_named(flags, message, capsys):
    assert main(["outliers", "claims.csv", *flags.split()]) == 2
    assert message in capsys.readouterr().err
