"""Near levels of an ordered category are near, in every distance."""

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nearkin as nk
from nearkin.tables.conversion import as_table

SIZES = ["XS", "S", "M", "L", "XL"]


def in_pandas(cells, levels=SIZES, **others):
    return pd.DataFrame({"size": pd.Categorical(cells, levels, ordered=True), **others})


def in_arrow(cells, **others):
    return pa.Table.from_pandas(in_pandas(cells, **others))


def in_polars(cells, **others):
    return pl.DataFrame({"size": pl.Series(list(cells), dtype=pl.Enum(SIZES)), **others})


def in_pandas_on_arrow(cells, **others):
    return in_arrow(cells, **others).to_pandas(types_mapper=pd.ArrowDtype)


LIBRARIES = pytest.mark.parametrize("frame", [in_pandas, in_arrow, in_polars, in_pandas_on_arrow])


@LIBRARIES
@pytest.mark.parametrize("n_rows", [3, 600])
def test_the_declared_order_reaches_the_column(frame, n_rows):
    assert as_table(frame(["L"] * n_rows)).columns[0].order == SIZES


def test_other_categories_have_no_order():
    unordered = pd.DataFrame({"size": pd.Categorical(SIZES * 120)})
    for frame in unordered, unordered[:3], pa.table(unordered), pl.from_pandas(unordered):
        assert not as_table(frame).columns[0].order


def test_chunks_that_list_some_levels_each_give_one_order():
    def table(*parts):
        chunks = [pa.DictionaryArray.from_arrays([0], levels, ordered=True) for levels in parts]
        return pa.table({"size": pa.chunked_array(chunks)})

    assert (
        as_table(table(["M", "XL"], ["XS", "S", "M"], ["M", "L", "XL"])).columns[0].order == SIZES
    )
    with pytest.raises(ValueError, match="'size' declare different orders"):
        as_table(table(SIZES, SIZES[::-1]))


@LIBRARIES
@pytest.mark.parametrize("n_rows", [40, 700])
@pytest.mark.boundscheck
def test_gowers_distance_is_that_of_the_ranks(frame, n_rows, tmp_path):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.integers(0, 6, n_rows), rng.random(n_rows)]
    table = frame([[*SIZES, None][int(rank)] for rank in rows[:, 0]], x=rows[:, 1])
    rows[rows == 5] = np.nan
    index = nk.Index(table, "gower", {"w": [3, 1]})
    ranges = 4, np.ptp(rows[:, 1])
    matrix = oracle.distances(rows, rows, "gower", categorical=[], ranges=ranges, w=[3, 1])
    nk.save(index, tmp_path / "index.nk")
    for one in index, nk.load(tmp_path / "index.nk"):
        oracle.assert_nearest(one.search(table, 30), matrix, 30)
        oracle.assert_nearest(one.search(one.get([0, 1]), 30), matrix[:2], 30)


@pytest.mark.parametrize(("levels", "other"), [(SIZES, "tall"), ([1, 2, 50, 10, 3], 7)])
def test_an_undeclared_level_differs_from_all_under_gowers_distance(levels, other):
    model = nk.KNeighborsRegressor(1, metric="gower").fit(in_pandas(levels, levels), range(5))
    model.partial_fit(pd.DataFrame({"size": [other]}), [5])
    queries = pd.DataFrame({"size": [levels[1], other]})
    distances, ids = model.kneighbors(queries, 6)
    assert distances.tolist() == [[0, 0.25, 0.25, 0.5, 0.75, 1], [0, 1, 1, 1, 1, 1]]
    assert ids[:, 0].tolist() == [1, 5]
    assert model.explain(queries)[0].query == {"size": str(levels[1])}


def test_gowers_levels_can_be_given_or_dropped():
    def distances(table, levels):
        index = nk.Index(table, "gower", {"levels": levels})
        return index.search(table[:1], 5)[0][0].tolist()

    assert distances(pd.DataFrame({"size": SIZES}), {"size": SIZES}) == [0, 0.25, 0.5, 0.75, 1]
    assert distances(np.arange(5.0)[:, None] ** 2, {0: [0, 1, 4, 9, 16]})[1] == 0.25
    assert distances(in_pandas(SIZES), {}) == [0, 1, 1, 1, 1]
    for levels in ["size"], {"size": ["S", "S"]}, {"size": "SML"}, {"other": SIZES}:
        with pytest.raises(ValueError, match=r"metric_params\['levels'\]"):
            distances(in_pandas(SIZES), levels)


@LIBRARIES
def test_an_auto_model_places_a_level_that_no_row_has(frame, tmp_path):
    rng = np.random.default_rng(0)
    ranks = rng.choice([0, 1, 4], 150)
    table = frame([SIZES[rank] for rank in ranks], x=rng.random(150))
    model = nk.AutoRegressor().fit(table, 10 * ranks + rng.normal(size=150))
    assert model.kinds_["size"] == "category"
    nk.save(model, tmp_path / "model.nk")
    queries = pd.DataFrame({"size": [*SIZES, "tall"], "x": 0.5})
    predicted = nk.load(tmp_path / "model.nk").predict(queries)
    np.testing.assert_array_equal(predicted, model.predict(queries))
    assert predicted[2] < 25 < predicted[3]
    assert as_table(model._training_data().rows).columns[0].order == [one.lower() for one in SIZES]


def test_an_auto_model_tells_many_levels_apart_whatever_their_order(tmp_path):
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(0, 100, 1200), rng.normal(size=100)
    table = in_pandas(codes, range(100), x=rng.random(1200), z=rng.random(1200))
    targets = effects[codes] + 3 * table["x"] + 3 * table["z"]
    nk.save(nk.AutoRegressor().fit(table[:900], targets[:900]), tmp_path / "model.nk")
    assert nk.load(tmp_path / "model.nk").score(table[900:], targets[900:]) > 0.95


def test_an_auto_model_learns_an_undeclared_level_later():
    rng = np.random.default_rng(0)
    ranks = rng.integers(0, 5, 200)
    table = in_pandas(np.array(SIZES)[ranks], x=rng.random(200))
    model = nk.AutoRegressor().fit(table, ranks + rng.normal(size=200) / 9)
    later = pd.DataFrame({"size": "tall", "x": rng.random(40)})
    model.partial_fit(later, np.full(40, 9.0))
    queries = pd.DataFrame({"size": ["tall", "M"], "x": 0.5})
    np.testing.assert_allclose(model.predict(queries), [9, 2], atol=0.5)


def test_intervals_and_phrases_are_levels():
    answers = ["do not agree", "neither agree nor disagree", "agree a little", "agree a lot"]
    table = in_pandas(answers, answers, age=pd.cut([15, 25, 75, 85], range(0, 100, 10)))
    table.loc[4] = "agree a lot", None
    model = nk.KNNImputer(n_neighbors=1).fit(table)
    assert model.kinds_ == {"size": "category", "age": "category"}
    assert model.transform(table)["age"][4] == pd.Interval(80, 90)
    distances, _ = nk.Index(table[["age"]], "gower").search(table[["age"]][:1], 4)
    assert distances.tolist() == [[0, 1 / 8, 6 / 8, 7 / 8]]


@LIBRARIES
def test_the_imputer_takes_near_levels_and_their_median(frame):
    fitted = frame(["XS", "XS", "XS", "S", "XL"], kg=[50.0, 51, 52, 53, 90])
    model = nk.KNNImputer(n_neighbors=1).fit(fitted)
    queries = pd.DataFrame({"size": ["L", "M", "tall"], "kg": [np.nan, np.nan, 70]})
    assert model.transform(queries).to_numpy().tolist() == [["L", 90], ["M", 53], ["tall", 70]]

    fitted = frame(["XS", "XS", "M", "XL", "L", None], kg=[50.0, 51, 52, 53, 54, 55])
    filled = nk.KNNImputer().fit_transform(fitted)
    expected = frame(["XS", "XS", "M", "XL", "L", "M"], kg=[50.0, 51, 52, 53, 54, 55])
    assert filled.equals(expected)


@LIBRARIES
def test_join_matches_the_nearest_level(frame):
    right = frame(["XS", "XL"], kg=[70.0, 70.5], name=[1.0, 1.0])
    left = frame(["L", "S"], kg=[70.2, 70.3], name=[1.0, 1.0])
    joined = as_table(nk.join(left, right, on=["size", "kg"]))
    assert joined.column("size_right").values.tolist() == ["XL", "XS"]
