"""`nearkin diagnose --out`."""

import json

import numpy as np
import pandas as pd
import pytest

from nearkin.cli import main

COMMAND = ["diagnose", "data.csv", "--target", "price", "--out"]


@pytest.fixture
def wrong_rows(tmp_path, monkeypatch):
    """Write `data.csv`, in which two prices are ten times too high, and give their rows."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    size = rng.uniform(1, 3, 300).round(6)
    price = (100 * size + rng.normal(0, 3, 300)).round(2)
    price[[17, 250]] *= 10
    ids = [f"A{row:03}" for row in range(300)]
    pd.DataFrame({"id": ids, "size": size, "price": price}).to_csv("data.csv", index=False)
    return [17, 250]


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_the_suspects_are_written_with_their_ids_and_lines(wrong_rows, capsys):
    assert main([*COMMAND, "suspects.csv"]) == 0
    suspects = pd.read_csv("suspects.csv")
    assert list(suspects) == ["id", "size", "price", "row", "line", "suggested", "score"]
    leading = suspects[:2].sort_values("row")
    assert leading["id"].tolist() == [f"A{row:03}" for row in wrong_rows]
    assert leading["line"].tolist() == [row + 2 for row in wrong_rows]
    assert f"Wrote {len(suspects)} rows to suspects.csv." in capsys.readouterr().out


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_json_stays_one_document_beside_the_file(wrong_rows, capsys):
    assert main([*COMMAND, "suspects.parquet", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["suspect_labels"]["rows"]
    assert sorted(rows[:2]) == wrong_rows
    assert pd.read_parquet("suspects.parquet")["row"].tolist() == rows


@pytest.mark.usefixtures("wrong_rows")
@pytest.mark.parametrize("flags", ["--out suspects.csv", "--target price --out data.csv"])
def test_out_needs_a_target_and_spares_the_input(flags, tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    assert main(["diagnose", "data.csv", *flags.split()]) == 2
    assert (tmp_path / "data.csv").read_bytes() == before
    assert not (tmp_path / "suspects.csv").exists()
