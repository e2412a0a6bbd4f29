"""`nearkin explain --out`: the comparables of every row."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import nearkin as nk
from nearkin.cli import main
from nearkin.workflow import explaining

RNG = np.random.default_rng(0)
N = 150
HOUSES = pd.DataFrame(
    {
        "id": [f"H-{number:03}" for number in RNG.permutation(N)],
        "sqft": RNG.integers(500, 3000, N),
        "share": np.where(np.arange(N) % 7, RNG.random(N).round(2), np.nan),
        "city": RNG.choice(["=1+1", "@Davis", "Galt"], N),
        "built": (np.datetime64("1990-01-01") + RNG.integers(0, 9000, N)).astype(str),
    }
)
PRICES = HOUSES["sqft"] * np.where(HOUSES["city"] == "Galt", 100, 150) + RNG.normal(0, 9000, N)
NEW = HOUSES[130:].reset_index(drop=True)
READERS = {
    "csv": pd.read_csv,
    "tsv": lambda path: pd.read_csv(path, sep="\t"),
    "xlsx": lambda path: pd.read_excel(path, engine="calamine"),
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.read_json(path, lines=True, precise_float=True),
}


@pytest.fixture(scope="module")
def houses(tmp_path_factory):
    """Fit a file whose first rows have no target, so that its rows differ from the ids."""
    folder = tmp_path_factory.mktemp("houses")
    HOUSES.assign(price=PRICES.mask(HOUSES.index < 5))[:130].to_csv(folder / "old.csv", index=False)
    flags = ["--target", "price", "--no-score", "--out", str(folder / "model.nk")]
    assert main(["fit", str(folder / "old.csv"), *flags]) == 0
    return folder / "model.nk"


@pytest.fixture
def explain(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(explaining, "_BLOCK_ROWS", 3)
    monkeypatch.setattr(explaining, "_TABLE_ROWS", 7)

    def explain(model, rows, *flags, out="out.parquet", code=0):
        nk.save(model, "model.nk")
        if not isinstance(rows, str):
            rows.to_csv("new.csv", index=False)
            rows = "new.csv"
        capsys.readouterr()
        status = main(["explain", "model.nk", rows, "--out", out, *flags])
        explain.printed, err = capsys.readouterr()
        assert status == code, err
        return " ".join(err.split()) if code else READERS[out.partition(".")[2]](out)

    return explain


@pytest.mark.parametrize("suffix", READERS)
def test_every_row_gets_its_answer_and_its_leading_rows(explain, houses, suffix):
    model = nk.load(houses)
    table = explain(model, NEW, out=f"out.{suffix}")
    assert table["query"].is_monotonic_increasing
    by_query = [lines for _, lines in table.groupby("query")]
    expected = zip(by_query, model.explain(NEW), model.predict_interval(NEW), strict=True)
    for lines, why, interval in expected:
        leading = np.flatnonzero(why.shares > 0)[:5] if len(why.ids) > 8 else range(len(why.ids))
        assert lines["rank"].tolist() == list(range(1, len(leading) + 1))
        assert_array_equal(lines["row"], why.ids[leading] + 5)
        assert_allclose(lines["share"], why.shares[leading])
        assert_allclose(lines["distance"], why.distances[leading])
        assert lines["differs_most_in"].tolist() == list(map(why.largest_differences, leading))
        assert_allclose(
            lines[["prediction", "lower", "upper"]].iloc[-1], [why.prediction, *interval]
        )
        assert (lines["far_out"] == why.is_far_out).all()

    assert_allclose(table["target"], PRICES[table["row"]])
    assert_array_equal(table["id"], HOUSES["id"][table["row"]])
    assert_allclose(table["share_data"], HOUSES["share"][table["row"]])
    assert_array_equal(table["built"].astype(str).str[:10], HOUSES["built"][table["row"]])
    assert_array_equal(table["id_query"], NEW["id"][table["query"]])
    # A formula would have been read back as its value, or as empty.
    escape = "'" if suffix in ("csv", "tsv") else ""
    assert {*table["city"], *table["city_query"]} == {f"{escape}=1+1", f"{escape}@Davis", "Galt"}


def test_one_row_may_be_chosen(explain, houses):
    model = nk.load(houses)
    whole = explain(model, NEW)
    table = explain(model, NEW, "--row", "11", "--json")
    pd.testing.assert_frame_equal(table, whole[whole["query"] == 11].reset_index(drop=True))
    assert json.loads(explain.printed) == {"rows": len(table), "file": "out.parquet"}
    assert "past the end" in explain(model, NEW, "--row", "20", code=2)


def test_a_row_that_was_learned_later_has_no_row_in_the_file(explain, houses):
    table = explain(nk.load(houses).partial_fit(NEW[:1], PRICES[130:131]), NEW[:1])
    assert_array_equal(table["row"].isna(), table["id"] == NEW["id"][0])
    assert table["row"].isna().any()


def test_a_classifier_gives_its_decision_and_that_probability(explain):
    labels = np.where(PRICES > 300_000, "dear", "cheap")
    model = nk.AutoClassifier(costs={"dear": 20}).fit(HOUSES[:130], labels[:130])
    table = explain(model, NEW)
    first = table[table["rank"] == 1]
    assert_array_equal(first["prediction"], model.predict(NEW))
    chosen = np.searchsorted(model.classes_, first["prediction"])
    assert_allclose(first["probability"], model.predict_proba(NEW)[np.arange(20), chosen])
    assert_array_equal(table["target"], labels[table["row"]])


def test_of_rows_with_equal_shares_the_nearest_lead(explain):
    rows = pd.DataFrame({"x": np.arange(60.0)[::-1]})
    model = nk.AutoRegressor(n_neighbors=20, weights="uniform", aggregate="mean")
    table = explain(model.fit(rows, rows["x"]), pd.DataFrame({"x": [-0.5]}))
    assert table["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("model", [nk.AutoRegressor(), nk.KNeighborsRegressor(3)])
def test_each_of_several_targets_is_explained(explain, model):
    rows, y = HOUSES[["sqft"]], np.column_stack([PRICES, -HOUSES["sqft"]])
    table = explain(model.fit(rows[:130], y[:130]), rows[130:])
    assert_allclose(table[table["rank"] == 1]["prediction"], model.predict(rows[130:]).ravel())
    assert_allclose(table["target"], y[table["row"], table["output"]])


@pytest.mark.filterwarnings("ignore:Outlier label")
def test_a_query_without_neighbours_gets_one_line(explain):
    model = nk.RadiusNeighborsClassifier(1, outlier_label=9)
    model.fit(pd.DataFrame({"x": [0, 0.5, 5]}), [1, 1, 2])
    table = explain(model, pd.DataFrame({"x": [50, 60, 70, 0.1, 80, 5]}), out="out.csv")
    assert table["query"].tolist() == [0, 1, 2, 3, 3, 4, 5]
    assert table["prediction"].tolist() == [9, 9, 9, 1, 1, 9, 2]
    assert_array_equal(table["row"], [np.nan, np.nan, np.nan, 0, 1, np.nan, 2])


def test_sparse_rows_are_listed_without_cells(explain):
    rows = sparse.csr_matrix(RNG.poisson(0.5, (60, 12)).astype(float))
    model = nk.AutoRegressor().fit(rows[:50], rows[:50, 0].toarray().ravel())
    dump_svmlight_file(rows[50:], np.zeros(10), "new.svm", zero_based=False)
    table = explain(model, "new.svm")
    assert_allclose(table[table["rank"] == 1]["prediction"], model.predict(rows[50:]))


def test_nothing_is_written_over_or_left_behind(explain, houses, tmp_path):
    model = nk.load(houses)
    assert "would be lost" in explain(model, NEW, out="new.csv", code=2)
    assert "must end in" in explain(model, NEW, out="out.txt", code=2)
    assert "no rows" in explain(model, NEW[:0], code=2)
    assert "'sqft'" in explain(model, NEW.assign(sqft=[*[900] * 19, "big"]), code=2)
    hashing = nk.LSHRegressor().fit(HOUSES[["sqft"]], PRICES)
    assert "does not keep" in explain(hashing, NEW[["sqft"]], code=2)
    assert not list(tmp_path.glob("*out*"))
