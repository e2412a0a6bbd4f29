"""`KNNImputer` on raw data frames."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nearkin as nk

DAY, HOUR = datetime.date(2024, 3, 1), datetime.timedelta(hours=1)
NOON = datetime.datetime(2024, 3, 1, 12)
UTC_NOON = NOON.replace(tzinfo=datetime.UTC)
# Two values of each type, which are those of two clusters of rows.
PAIRS = {
    "int": (pa.int16(), 3, 70),
    "float": (pa.float32(), 0.5, 9.25),
    "text": (pa.string(), "Oslo", "Rome"),
    "level": (pa.dictionary(pa.int8(), pa.string()), "low", "high"),
    "flag": (pa.bool_(), True, False),
    "day": (pa.date32(), DAY, DAY + 240 * HOUR),
    "instant": (pa.timestamp("ms"), NOON, NOON + HOUR),
    "zoned": (pa.timestamp("us", "Asia/Tokyo"), UTC_NOON, UTC_NOON + HOUR),
    "duration": (pa.duration("us"), HOUR, 5 * HOUR),
    "clock": (pa.time64("ns"), datetime.time(9, 30), datetime.time(17)),
    "price": (pa.decimal128(6, 2), Decimal("1.25"), Decimal("80.50")),
    "dollars": (pa.string(), "$1,200.50", "$7.00"),
    "iso": (pa.string(), "2024-01-31", "2024-06-30"),
}
NULLABLE = {pa.int16(): pd.Int16Dtype(), pa.bool_(): pd.BooleanDtype()}
LIBRARIES = {
    "pyarrow": lambda table: table,
    "polars": pl.from_arrow,
    "enum": lambda table: pl.from_arrow(table).cast({"level": pl.Enum(["high", "low"])}),
    "pandas": lambda table: table.to_pandas(types_mapper=NULLABLE.get).rename(index="r{}".format),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


def clusters(has_gaps, n_rows=60):
    columns = {}
    for at, (name, (kind, *pair)) in enumerate(PAIRS.items()):
        cells = [
            None if has_gaps and row // 2 == at + 1 else pair[row % 2] for row in range(n_rows)
        ]
        columns[name] = pa.array(cells, kind)
    return pa.table(columns)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected)
    else:
        assert found.schema == expected.schema
        assert found.equals(expected)


@pytest.mark.parametrize("n_rows", [60, 600])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_comes_back_with_its_types(library, n_rows, tmp_path):
    convert = LIBRARIES[library]
    frame, whole = convert(clusters(True, n_rows)), convert(clusters(False, n_rows))
    model = nk.KNNImputer(n_neighbors=3).fit(frame)
    nk.save(model, tmp_path / "model.nk")
    for one in model, nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)):
        assert_same(one.transform(frame), whole)
    assert_same(frame, convert(clusters(True, n_rows)))
    for row, name in zip(range(2, n_rows, 2), PAIRS, strict=False):  # Then a column has no value.
        if (library, name) != ("pandas", "price"):  # Nothing then shows that it holds decimals.
            assert_same(model.transform(frame[row : row + 1]), whole[row : row + 1])


def people(n_rows=200):
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 70, n_rows)
    frame = pd.DataFrame({"age": age, "pay": rng.normal(5e4, 1e4, n_rows), "years": age - 20})
    frame["job"] = np.where(age > 50, "chief", rng.choice(["clerk", "cook"], n_rows))
    return frame.mask(rng.random(frame.shape) < 0.1)


def test_numbers_are_scaled_and_a_donors_gap_counts_as_the_mean():
    frame = people()
    numbers = frame[["age", "pay", "years"]]
    scaled = ((numbers - numbers.mean()) / (2 * numbers.std(ddof=0))).to_numpy()
    filled = nk.KNNImputer().fit_transform(frame)
    for row in np.flatnonzero(frame["years"].isna() & frame["age"].notna()):
        distances = np.nansum(abs(np.nan_to_num(scaled) - scaled[row]), axis=1)
        distances += (frame["job"] != frame["job"][row]) * pd.notna(frame["job"][row])
        nearest = distances[frame["years"].notna()].nsmallest(5).index
        assert filled["years"][row] == pytest.approx(frame["years"][nearest].mean())
    assert filled.notna().all(axis=None)


def test_neither_units_nor_row_order_matter():
    frame = people()
    filled = nk.KNNImputer().fit_transform(frame)
    other = frame.assign(pay=frame["pay"] * 2.0**600).sample(frac=1, random_state=0)
    found = nk.KNNImputer().fit_transform(other).sort_index()
    pd.testing.assert_frame_equal(found, filled.assign(pay=filled["pay"] * 2.0**600), rtol=1e-14)


def test_identical_rows_with_different_gaps_are_told_apart():
    # The mean, which stands for a donor's gap, is also a value.
    frame = pd.DataFrame({"shop": list("aabbc") * 600, "sales": [None, 2, 0, 2, 4] * 600})
    assert frame["sales"].mean() == 2
    assert (nk.KNNImputer().fit_transform(frame)["sales"][::5] == 2).all()


def test_a_vote_goes_to_the_commonest_spelling_and_a_tie_to_the_nearest():
    frame = pd.DataFrame(
        {"x": [0, 1, 9, 10, 20, 30], "city": [None, "rome", "Oslo", "Rome", "Rome", "oslo"]}
    )
    assert nk.KNNImputer(n_neighbors=2).fit_transform(frame)["city"][0] == "Rome"


def test_a_row_with_no_value_gets_the_mean_and_the_commonest_level():
    frame = pd.DataFrame({"x": [1, 2, 9, None], "pet": ["cat", "dog", "dog", None]})
    assert nk.KNNImputer(n_neighbors=1).fit_transform(frame).iloc[3].tolist() == [4, "dog"]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_later_frame_may_have_new_levels_and_untyped_columns(make):
    model = nk.KNNImputer(n_neighbors=1).fit(make({"x": [1.0, 9.0], "pet": ["cat", "dog"]}))
    for given, expected in [
        ({"x": [8.0], "pet": [None]}, {"x": [8.0], "pet": ["dog"]}),
        ({"x": [8.0], "pet": [np.nan]}, {"x": [8.0], "pet": ["dog"]}),
        ({"x": [None], "pet": ["cat"]}, {"x": [1.0], "pet": ["cat"]}),
        ({"x": [None], "pet": ["eel"]}, {"x": [5.0], "pet": ["eel"]}),
    ]:
        assert_same(model.transform(make(given)), make(expected))


def test_a_categorical_gains_the_level_that_it_lacks():
    frame = pd.DataFrame({"x": [1, 9, 8], "size": pd.Categorical([10, 20, None], ordered=True)})
    later = frame.iloc[[0, 2]].assign(size=lambda own: own["size"].cat.remove_unused_categories())
    filled = nk.KNNImputer(n_neighbors=1).fit(frame).transform(later)
    pd.testing.assert_series_equal(filled["size"], frame["size"][:2].set_axis([0, 2]))


def test_identifiers_text_and_empty_columns_are_left_alone():
    frame = people(40).assign(
        id=[None, *(f"p{row}" for row in range(39))],
        note=[None, *(f"a note on row {row}" for row in range(39))],
        empty=np.nan,
        same="yes",
    )
    model = nk.KNNImputer(kinds={"pay": "ignore"}).fit(frame)
    filled = model.transform(frame.assign(same=None))
    untouched = ["pay", "id", "note", "empty"]
    pd.testing.assert_frame_equal(filled[untouched], frame[untouched])
    assert [model.kinds_[name] for name in untouched] == ["ignore", "identifier", "text", "empty"]
    assert filled.drop(columns=untouched).notna().all(axis=None)
    assert (filled["same"] == "yes").all()


def test_markers_and_indicators():
    frame = pd.DataFrame({"x": [1, -9, 4, 20], "land": ["NA", "NA", "?", "FR"], "y": [1, 2, 3, 9]})
    model = nk.KNNImputer(missing_values=[-9, "?"], n_neighbors=1, add_indicator=True)
    expected = frame.assign(
        x=[1, 1, 4, 20],
        land=["NA", "NA", "NA", "FR"],
        missingindicator_x=frame["x"] < 0,
        missingindicator_land=frame["land"] == "?",
    )
    assert_same(model.fit_transform(frame), expected)
    assert_same(model.set_output(transform="pandas").transform(frame), expected)


def test_gower_scales_rows_of_numbers_alone():
    rows = np.array([[0, 1000, 5], [1, 1010, 7], [0, 1010, np.nan], [0.5, 9000, 6]])
    assert nk.KNNImputer(n_neighbors=1).fit_transform(rows)[2, 2] == 7
    assert nk.KNNImputer(n_neighbors=1, metric="gower").fit_transform(rows)[2, 2] == 5
    filled = nk.KNNImputer(n_neighbors=1, metric="gower").fit_transform(pd.DataFrame(rows))
    assert filled.iloc[2, 2] == 5


def test_pandas_bins_and_periods_are_filled():
    bins = pd.cut([1, 1, 9, 9], [0, 5, 10])
    months = pd.PeriodIndex(["2020-01", "2020-01", "2021-03", "2021-03"], freq="M")
    whole = pd.DataFrame({"x": [1, 2, 8, 9], "bin": bins, "month": months})
    frame = whole.copy()
    frame.loc[1, "bin"] = frame.loc[2, "month"] = None
    assert_same(nk.KNNImputer(n_neighbors=1).fit_transform(frame), whole)


def test_an_ignored_column_may_hold_anything():
    frame = pd.DataFrame({"x": [1, -1, 3], "record": [{"a": 1}, None, {}]})
    model = nk.KNNImputer(missing_values=-1, kinds={"record": "ignore"})
    assert_same(model.fit_transform(frame), frame.assign(x=[1, 2, 3]))


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect it first"):
        nk.KNNImputer().fit(pl.DataFrame({"x": [1, None]}).lazy())


@pytest.mark.parametrize("dtype", ["Int64", "float64", "string"])
def test_a_day_written_as_eight_digits_is_filled_with_a_day(dtype):
    days = pd.Series([19971230, 19971231, None, 19980101], dtype="Int64")
    table = pd.DataFrame({"date": days.astype(dtype), "shop": "A"})
    filled = nk.KNNImputer().fit_transform(table)["date"]
    assert (int(filled[2]), filled.dtype) == (19971231, table["date"].dtype)


AGES = {"age": [20, 21, 22, 60, 61, 62], "plan": ["a", "a", "a", "b", "b", "b"]}


@pytest.mark.parametrize("name", ["customer_id", "CustomerID", "id", "Account No", "userid"])
@pytest.mark.parametrize("spell", [int, "C{}".format])
@pytest.mark.parametrize("n_copies", [1, 5])
def test_no_id_is_invented(name, spell, n_copies):
    frame = pd.concat([pd.DataFrame(AGES)] * n_copies, ignore_index=True)
    frame[name] = [None if row == 1 else spell(7919 * row % 1000) for row in frame.index]
    model = nk.KNNImputer().fit(frame)
    assert model.kinds_[name] == "identifier"
    pd.testing.assert_frame_equal(model.transform(frame), frame)
    assert nk.KNNImputer(kinds={name: "category"}).fit_transform(frame)[name].notna().all()


@pytest.mark.parametrize("name", ["zip", "ZipCode", "postal_code", "home postcode", "store_id"])
@pytest.mark.parametrize(("spell", "gap"), [(float, None), (str, None), (str, "NA")])
def test_a_code_is_voted_on(name, spell, gap):
    codes = [spell(code) for code in (10001, 10001, 10001, 94107, 94107, 94107)]
    frame = pd.DataFrame(AGES | {name: [codes[0], gap, *codes[2:]]})
    assert nk.KNNImputer(n_neighbors=3).fit_transform(frame)[name].tolist() == codes


@pytest.mark.parametrize("container", [list, lambda rows: np.array(rows, object)])
@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_mixed_rows_need_no_frame(container, gap):
    rows = [[4, "cat", DAY], [5, gap, DAY], [30, "dog", None], [gap, "dog", DAY], [34, "dog", DAY]]
    filled = nk.KNNImputer(n_neighbors=1).fit_transform(container(rows))
    assert filled[1:4].tolist() == [[5, "cat", DAY], [30, "dog", DAY], [34, "dog", DAY]]
    numbers = nk.KNNImputer().fit_transform(container([[1, "10"], [2, gap], [3, 30]]))
    np.testing.assert_array_equal(numbers, [[1.0, 10], [2, 20], [3, 30]], strict=True)
